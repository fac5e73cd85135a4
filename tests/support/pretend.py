"""Runs train.py on a machine that TensorFlow believes has GPUs, as far as joining the job is concerned."""

import runpy
import sys

import distamp  # noqa: F401  (before TensorFlow)
from launching import TRAIN


def pretend_gpus(count):
    import tensorflow as tf

    real = tf.config.list_physical_devices
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(count)]
    tf.config.list_physical_devices = lambda kind=None: gpus if kind == "GPU" else real(kind)
    tf.config.set_visible_devices = lambda gpu, kind: print(f"pinned {gpu.name}", flush=True)
    tf.config.experimental.set_memory_growth = lambda gpu, enable: None
    tf.config.experimental.get_device_details = lambda gpu: {"compute_capability": (8, 0)}

    import horovod.tensorflow as hvd

    hvd.nccl_built = lambda: False  # also where the tests run on a GPU build


if __name__ == "__main__":
    pretend_gpus(int(sys.argv.pop(1)))
    runpy.run_path(str(TRAIN), run_name="__main__")
