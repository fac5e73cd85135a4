"""Times and checks distamp's XLA-compiled step on a machine that has JAX but no TensorFlow.

python benchmarks/compiled_step.py export FOLDER [--batch N] [--reference] [MODEL ...]    with distamp
python benchmarks/compiled_step.py run FOLDER                                             with JAX alone
python benchmarks/compiled_step.py compile FOLDER                    for an H100, with JAX's CUDA plug-in and no GPU

The step is that of one rank, as StableHLO: forward, backward, the wire's cast, the overflow test and the update. It has
no input pipeline and no exchange. Large arguments are made again from a seed, so the files are small.
"""

import argparse
import gzip
import json
import os
import re
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from workloads import FULL_SIZE

MODES = ("fp32", "fp16", "bf16")  # on a GPU since Ampere, fp32 is TF32
TOLERANCE = 0.03
_LARGEST_STORED = 4096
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


def make_argument(number, spec):
    random, shape = np.random.RandomState(number), spec["shape"]
    if "values" in spec:
        return np.array(spec["values"], spec["dtype"]).reshape(shape)
    values = random.randint(spec["below"], size=shape) if "below" in spec else random.normal(0, spec["std"], shape)
    return values.astype(spec["dtype"])


def describe(array):
    spec = {"shape": array.shape, "dtype": array.dtype.name}
    if array.size <= _LARGEST_STORED:
        return spec | {"values": array.ravel().tolist()}
    return spec | ({"std": float(array.std())} if array.dtype.kind == "f" else {"below": int(array.max()) + 1})


def full_size_step(name, mode, batch):
    """The step that train.py makes on a GPU."""
    import distamp
    from distamp.config.schema import Augment
    from distamp.models import BUILT_INS
    from distamp.step.optimizers import SGD, AdamW
    from distamp.tasks.classification import Classification
    from distamp.tasks.task import Task

    distamp.set_precision(mode)
    model, task = BUILT_INS[name](*FULL_SIZE[name][:2]), Task(Classification())

    def loss(batch):
        batch = distamp.augment(batch, Augment(flip=name != "gpt"))
        outputs = model(batch.inputs, training=True)
        return task.loss(outputs, batch.targets), task.metrics(outputs, batch.targets)

    inner = AdamW(1e-4, weight_decay=0.1) if name == "gpt" else SGD(1e-4, 0.9, weight_decay=1e-4)
    optimizer = distamp.DistributedOptimizer(inner, 128 if mode == "fp16" else None)  # no steps lost to finding a scale
    step = distamp.TrainStep(model, optimizer, loss, xla=True)
    step._full_batch = batch
    return step


def export(folder, name, mode, batch, with_reference):
    import distamp

    distamp.init()
    import tensorflow as tf

    from distamp.data.augment import DRAWS

    shape, outputs, usual_batch = FULL_SIZE[name]
    batch, random, is_text = batch or usual_batch, np.random.RandomState(0), name == "gpt"
    step = full_size_step(name, mode, batch)

    def whole(inputs, targets, draws):
        buckets = step._send_batch(distamp.Batch(inputs, targets, draws=draws))
        norm = tf.linalg.global_norm([tf.cast(bucket, tf.float32) for bucket in buckets[:-1]])
        norm /= step.optimizer.loss_scale.value
        loss = step._update.receive(buckets, step._sent.state, step._sent.missing, branchless=True)[3]
        return tf.stack([tf.cast(loss, tf.float32), norm, tf.cast(step.optimizer.skipped_steps, tf.float32)])

    inputs = random.randint(outputs if is_text else 256, size=(batch, *shape), dtype=np.int64 if is_text else np.uint8)
    arrays = [
        inputs,
        random.randint(outputs, size=inputs.shape if is_text else batch),
        np.float32(random.rand(batch, DRAWS)),
    ]
    specs = [describe(array) for array in arrays]
    arrays = [tf.constant(make_argument(number, spec)) for number, spec in enumerate(specs)]
    function = tf.function(whole, jit_compile=True, autograph=False)
    trace = function.get_concrete_function(*arrays)
    variables = {id(variable.handle): variable for variable in trace.variables}
    for captured in trace.captured_inputs:
        variable = variables.get(id(captured))
        specs.append(describe(np.asarray(captured if variable is None else variable.numpy())))
        if variable is not None:  # seeded by the shape, since the modes capture their variables in different orders
            variable.assign(make_argument(0, specs[-1]))
    program = function.experimental_get_compiler_ir(*arrays)(stage="stablehlo")
    program = as_stablehlo(program)
    reference = function(*arrays).numpy().tolist() if with_reference else None
    content = {"program": program, "arguments": specs, "batch": batch, "reference": reference}
    (folder / f"{name}-{mode}.json.gz").write_bytes(gzip.compress(json.dumps(content).encode()))


def as_stablehlo(program):
    """TensorFlow leaves copies in an older dialect, which JAX's CUDA plug-in refuses."""
    program = re.sub(r"mhlo\.copy\b", "stablehlo.convert", program)
    assert not re.search(r'= "?mhlo\.', program), "the program holds an op that is not StableHLO's"
    return program


def run(path, seconds):
    """The first step's loss and gradient norm, TensorFlow's own if they were kept, and the examples a second."""
    import jax
    import jax.extend
    from jaxlib import xla_client

    jax.config.update("jax_enable_x64", True)
    exported, device = json.loads(gzip.decompress(path.read_bytes())), jax.devices()[0]
    program = exported["program"]
    executable = jax.extend.backend.get_backend().compile_and_load(program, xla_client.DeviceList((device,)))
    arguments = [
        jax.device_put(make_argument(n * (n < 3), spec), device) for n, spec in enumerate(exported["arguments"])
    ]
    # A variable comes in as an argument, and its new value goes out as the result that shares its memory.
    aliases = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", program)
    updates = [(int(argument), int(result)) for argument, result in aliases]
    assert updates, "the program updates no variable"

    def step():
        results = executable.execute(arguments)
        for argument, result in updates:
            arguments[argument] = results[result]
        return np.asarray(results[0])

    first, times = step(), []
    while len(times) < 2 or sum(times) < seconds:
        started = time.perf_counter()
        skipped = step()[2]
        times.append(time.perf_counter() - started)
    assert not skipped, f"{path.name} overflowed"
    return first[:2], exported["reference"], exported["batch"] / statistics.median(times), device.device_kind


def run_all(folder, seconds):
    are_right = []
    for name in FULL_SIZE:
        found = {mode: run(path, seconds) for mode in MODES if (path := folder / f"{name}-{mode}.json.gz").exists()}
        for mode, (first, reference, rate, device) in found.items():
            line = f"{name} {mode} on {device}: {rate:,.1f} examples/s, compiled step only"
            line += f", {rate / found['fp32'][2]:.2f}x fp32" if "fp32" in found else ""
            line += f"; loss {first[0]:.4f}, gradient norm {first[1]:.4f}"
            expected, origin = (reference[:2], "TensorFlow") if reference else (found["fp32"][0], "fp32")
            error = np.abs(first / expected - 1).max()
            are_right.append(error < TOLERANCE)
            print(f"{line}, within {error:.1e} of {origin}", flush=True)
    sys.exit(not (are_right and all(are_right)))


def compile_all(folder):
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    from jax.experimental import topologies
    from jax.extend.mlir import ir
    from jax.interpreters import mlir
    from jaxlib import xla_client

    (device,) = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices
    for path in sorted(folder.glob("*.json.gz")):
        program = json.loads(gzip.decompress(path.read_bytes()))["program"]
        module = ir.Module.parse(program, mlir.make_ir_context())
        device.client.compile(module, xla_client.DeviceList((device,)), xla_client.CompileOptions())
        print(f"{path.name} compiles for an H100", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["export", "run", "compile"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(FULL_SIZE))
    parser.add_argument("--batch", type=int, help="default: 256 images, or 16 sequences")
    parser.add_argument("--reference", action="store_true", help="keep TensorFlow's result; for small batches")
    parser.add_argument("--seconds", type=float, default=3, help="to time each step for")
    options = parser.parse_intermixed_args()
    if options.action == "run":
        run_all(options.folder, options.seconds)
    if options.action == "compile":
        compile_all(options.folder)
        return
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        for mode in MODES:
            export(options.folder, name, mode, options.batch, options.reference)


if __name__ == "__main__":
    main()
