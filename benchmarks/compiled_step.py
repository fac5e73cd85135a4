"""Times and checks distamp's XLA-compiled step on a machine that has JAX but no TensorFlow.

python benchmarks/compiled_step.py export FOLDER [--batch N] [--reference] [MODEL ...]    with distamp
python benchmarks/compiled_step.py run FOLDER [MODEL ...]                                 with JAX alone
python benchmarks/compiled_step.py compile FOLDER                    for an H100, with JAX's CUDA plug-in and no GPU

The step is a chain of StableHLO programs: forward, backward, the wire's cast, the overflow test and the update. It has
no input pipeline and no exchange. Large arguments are made again from a seed, so the files are small. Its variants:
  whole   that of a single rank
  cut     that of one rank among several, with a program for each bucket
  cudnn   the same with cuDNN's attention, for gpt in half precision
  stock   a tape with stock Keras, which is timed but not checked
"""

import argparse
import gzip
import itertools
import json
import os
import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from workloads import FULL_SIZE

LOSS_SCALES = {"fp32": 1, "fp16": 128.0, "bf16": 1}  # on a GPU since Ampere, fp32 is TF32
VARIANTS = ("whole", "cut", "cudnn", "stock")
TOLERANCE = 0.03  # for the loss and the gradient's norm
H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98 device_memory_size: 85899345920
  registers_per_core_limit: 65536 registers_per_block_limit: 65536 cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } device_description_str: "NVIDIA H100 80GB HBM3"
"""


def make_argument(spec):
    random, shape = np.random.default_rng(spec["seed"]), spec["shape"]
    if "values" in spec:
        return np.array(spec["values"], spec["dtype"]).reshape(shape)
    if "below" in spec:
        return random.integers(spec["below"], size=shape, dtype=spec["dtype"])
    return (spec["std"] * random.standard_normal(shape, np.float32)).astype(spec["dtype"])


class Replay:
    """An exported step, compiled for JAX's first device."""

    def __init__(self, path):
        import jax.extend
        from jaxlib import xla_client

        self.exported = json.loads(gzip.decompress(path.read_bytes()))
        self._arguments = {name: make_argument(spec) for name, spec in self.exported["arguments"].items()}
        self._programs, devices = [], xla_client.DeviceList(tuple(jax.devices()[:1]))
        for program in self.exported["programs"]:
            text, inputs = program["text"], program["inputs"]
            # A variable comes in as an argument, and its new value goes out as the result that shares its memory.
            aliases = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", text)
            outputs = dict(enumerate(program["outputs"])) | {int(new): inputs[int(old)] for old, new in aliases}
            self._programs.append((jax.extend.backend.get_backend().compile_and_load(text, devices), inputs, outputs))
        assert aliases, "the last program updates no variable"

    def run(self, seconds):
        """The first step's loss and scaled gradient, and the median seconds of a later step."""
        import jax

        values = jax.device_put(self._arguments, jax.devices()[0])

        def step():
            for executable, inputs, outputs in self._programs:
                results = executable.execute([values[name] for name in inputs])
                values.update({name: results[position] for position, name in outputs.items()})
            return [values[name] for name in self.exported["results"]]

        (loss, _), *gradients = jax.device_get(step())
        ends, running = [], step()[0]
        while len(ends) < 2 or ends[-1] - ends[0] < seconds:
            queued = step()[0]  # the host is a step ahead of the device, as in training
            assert not np.asarray(running)[1], "the gradient overflowed"
            ends.append(time.perf_counter())
            running = queued
        running.block_until_ready()
        return loss, np.concatenate(gradients, axis=None, dtype=np.float32), statistics.median(np.diff(ends))


def run_all(paths, seconds):
    """Each is checked against TensorFlow's result if that was kept, and else against its model's first."""
    import jax

    jax.config.update("jax_enable_x64", True)
    print(f"the compiled step alone, on {jax.devices()[0].device_kind} with JAX {jax.__version__}")
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        replays = list(threads.map(Replay, paths.values()))
    errors, firsts = [], {}
    for (name, mode, variant), replay in zip(paths, replays, strict=True):
        loss, gradient, took = replay.run(seconds)
        gradient /= LOSS_SCALES[mode]
        found = np.array([loss, _norm(gradient)])
        line = f"{name} {mode} {variant}: {1000 * took:.2f} ms, {replay.exported['batch'] / took:,.1f} examples/s"
        line += f"; loss {found[0]:.4f}, gradient norm {found[1]:.4f}"
        if reference := replay.exported.get("reference"):
            errors.append(np.abs(found / reference - 1).max())
            line += f", within {errors[-1]:.1e} of TensorFlow"
        elif variant != "stock" and name in firsts:
            origin, expected, whole_gradient = firsts[name]
            errors.append(np.abs(found / expected - 1).max())
            distance = _norm(gradient - whole_gradient) / expected[1]
            line += f", within {errors[-1]:.1e} of {origin}; the gradients differ by {distance:.1e}"
        elif variant != "stock":
            firsts[name] = f"{mode} {variant}", found, gradient
        print(line, flush=True)
    if not errors:
        sys.exit("nothing was checked; export a second precision or variant, or with --reference")
    if not np.max(errors) < TOLERANCE:
        sys.exit(f"a result is off by {np.max(errors):.1e}")


def _norm(vector):
    return np.sqrt(np.square(vector).sum(dtype=np.float64))


def compile_all(paths):
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    from jax.experimental import topologies
    from jax.extend.mlir import ir
    from jax.interpreters import mlir
    from jaxlib import xla_client

    (device,) = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices
    for path in paths.values():
        for program in json.loads(gzip.decompress(path.read_bytes()))["programs"]:
            module = ir.Module.parse(program["text"], mlir.make_ir_context())
            device.client.compile(module, xla_client.DeviceList((device,)), xla_client.CompileOptions())
        print(f"{path.name} compiles for an H100", flush=True)


def export_all(paths, batch, with_reference):
    import distamp
    from step_export import export

    distamp.init()
    for (name, mode, variant), path in paths.items():
        if variant != "cudnn" or (name == "gpt" and mode != "fp32"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(gzip.compress(json.dumps(export(name, mode, variant, batch, with_reference)).encode()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["export", "run", "compile"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(FULL_SIZE))
    parser.add_argument("--precisions", nargs="+", choices=LOSS_SCALES, default=list(LOSS_SCALES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--batch", type=int, help="default: 256 images, or 16 sequences")
    parser.add_argument("--reference", action="store_true", help="keep TensorFlow's result; for small batches")
    parser.add_argument("--seconds", type=float, default=3, help="to time each step for")
    options = parser.parse_intermixed_args()
    kinds = itertools.product(options.models, options.precisions, options.variants)
    paths = {kind: options.folder / f"{'-'.join(kind)}.json.gz" for kind in kinds}
    exported = {kind: path for kind, path in paths.items() if path.exists()}
    if options.action == "export":
        export_all(paths, options.batch, options.reference)
    elif options.action == "run":
        run_all(exported, options.seconds)
    else:
        compile_all(exported)


if __name__ == "__main__":
    main()
