"""Joins the job on a machine that TensorFlow believes has GPUs, and builds the libraries of a faked driver."""

import json
import subprocess
import sys
from pathlib import Path

import distamp  # before TensorFlow
from distamp.cluster import network
from launching import python

_LIBRARIES = """
#include <cstdio>
#include <cstdlib>
#include <cstring>
static int number(const char* name) { return atoi(getenv(name)); }
extern "C" {
int cuDriverGetVersion(int* version) { *version = number("FAKE_CUDA"); return 0; }
size_t cudnnGetVersion() { return number("FAKE_CUDNN"); }
void* ibv_get_device_list(int* count) { *count = number("FAKE_ADAPTERS"); return nullptr; }
int ncclCommInitAll(void**, int, const int*) {
  if (strcmp(getenv("NCCL_DEBUG"), "INFO")) return 1;
  return printf("host:1:1 [0] NCCL INFO Using network %s\\n", number("FAKE_ADAPTERS") ? "IB" : "Socket") < 0;
}
}
"""


def fake_driver(folder):
    """The environment in which CUDA, cuDNN, NCCL and the verbs library answer as its FAKE_ variables say."""
    build = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", folder / "fake.so"]
    subprocess.run(build, input=_LIBRARIES, text=True, check=True)
    for name in ("libcuda.so.1", "libcudnn.so.9", "libnccl.so.2", "libibverbs.so.1"):
        (folder / name).symlink_to("fake.so")
    return {"LD_LIBRARY_PATH": str(folder), "FAKE_CUDA": "12090", "FAKE_CUDNN": "91002", "FAKE_ADAPTERS": "0"}


def with_gpus(count, *arguments, name="A100", capability=(8, 0), has_nccl=False, **launch):
    """The command that joins the job there, or with arguments runs the `distamp` command."""
    return python(__file__, json.dumps([count, name, capability, has_nccl]), *arguments, **launch)


def _pretend(count, name, capability, has_nccl):
    import tensorflow as tf

    real = tf.config.list_physical_devices
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(count)]
    details = {"device_name": name, "compute_capability": tuple(capability)}
    tf.config.list_physical_devices = lambda kind=None: gpus if kind == "GPU" else real(kind)
    tf.config.set_visible_devices = lambda gpu, kind: print(f"pinned {gpu.name}", flush=True)
    tf.config.experimental.set_memory_growth = lambda gpu, enable: None
    tf.config.experimental.get_device_details = lambda gpu: details
    network.ADAPTERS = Path("infiniband")

    import horovod.tensorflow as hvd

    hvd.nccl_built = lambda: has_nccl  # whichever build the tests run on


if __name__ == "__main__":
    _pretend(*json.loads(sys.argv.pop(1)))
    if sys.argv[1:]:
        from distamp.cli import main

        main()
    else:
        distamp.init()
