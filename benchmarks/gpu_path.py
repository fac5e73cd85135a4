"""Measures the GPU's step on the stand-in for CUDA, beside Horovod's tape with stock Keras. No kernel runs.

make gpu-path && source build/gpu/activate
python benchmarks/gpu_path.py [CASE ...]    counts and bytes: quickstart, resnet50, gpt, gpt-long
python benchmarks/gpu_path.py host link     times: the host's for a step, and the overlap on two CPU hosts (needs root)
DISTAMP_CUDNN_ATTENTION=1 python benchmarks/gpu_path.py gpt --contenders train.py
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests/support"))
import clusters  # noqa: E402
import cuda_log  # noqa: E402
from launching import TRAIN, python, succeed  # noqa: E402

# The model, an example's shape, the outputs, and the batch of a rank.
CASES = {
    "quickstart": ("cnn", (28, 28, 1), 10, 32),
    "resnet50": ("resnet50", (224, 224, 3), 1000, 256),
    "gpt": ("gpt", (1024,), 50257, 16),
    "gpt-long": ("gpt", (4096,), 50257, 2),
}
CONTENDERS = ("train.py", "tape", "tape+XLA")
COUNTED_STEPS, TIMED_STEPS = 5, 1000
_NO_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


def examples_of(case):
    name, shape, outputs, batch = CASES[case]
    inputs = np.zeros((8 * batch, *shape), np.int64 if name == "gpt" else np.uint8)
    return inputs, np.zeros(inputs.shape if name == "gpt" else len(inputs), np.int64), outputs


def data_set(case):
    from distamp.data.source import ArraySource, DataSet
    from distamp.internals import cudnn_attention

    cudnn_attention.is_proved = lambda *shapes: True  # for DISTAMP_CUDNN_ATTENTION=1, which no stand-in could prove
    inputs, targets, outputs = examples_of(case)
    return DataSet(ArraySource(inputs, targets), ArraySource(inputs[:2] + 1, targets[:2]), outputs)


class Recorder:
    """Told of each step, it writes its readings after the last. It is also a hook for train.py."""

    def __init__(self, folder, steps):
        self.folder, self.steps, self.times = Path(folder), steps, []

    def tick(self, rank):
        import tensorflow as tf

        cuda_log.mark()
        self.times.append(time.perf_counter())
        if rank == 0 and len(self.times) == self.steps:
            peak = tf.config.experimental.get_memory_info("GPU:0")["peak"]
            seconds = (self.times[-1] - self.times[self.steps // 5]) / (self.steps - 1 - self.steps // 5)
            (self.folder / "result").write_text(json.dumps({"peak": peak, "seconds": seconds}))

    def after_step(self, run):
        from distamp.errors import Stopped

        self.tick(run.cluster.rank)
        if len(self.times) == self.steps:
            raise Stopped


def tape(case, contender, folder, steps):
    """The peer, as in horovod_tape.py. It reads nothing from its GPU but what its loss scale needs."""
    import horovod.tensorflow as hvd
    import keras
    import tensorflow as tf

    import keras_peer
    from distamp.internals import attention
    from distamp.models import BUILT_INS

    hvd.init()
    tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[hvd.local_rank()], "GPU")
    keras.config.set_dtype_policy("mixed_float16")
    attention.BLOCK = math.inf  # the plain formula, as in stock Keras
    name, shape, outputs, batch = CASES[case]
    model = BUILT_INS[name](shape, outputs)
    inner = keras.optimizers.AdamW() if name == "gpt" else keras.optimizers.SGD(momentum=0.9)
    optimizer = keras.optimizers.LossScaleOptimizer(inner)
    optimizer.build(model.trainable_weights)
    compiled = tf.function(jit_compile=True) if "XLA" in contender else lambda function: function
    variables = [variable.value for variable in model.trainable_weights]

    @compiled
    def gradients_of(x, y):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(keras_peer.loss_of(model, x, y))
        return [tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, variables)]

    update = compiled(lambda gradients: optimizer.apply(gradients, model.trainable_weights))

    @tf.function
    def step(x, y):  # the allreduces of DistributedGradientTape, outside XLA
        update([hvd.allreduce(each, compression=hvd.Compression.fp16) for each in gradients_of(x, y)])

    with tf.device("/CPU:0"):
        batches = tf.data.Dataset.from_tensor_slices(examples_of(case)[:2]).batch(batch, True).cache().repeat()
        batches = batches.take(int(steps)).apply(tf.data.experimental.prefetch_to_device("/GPU:0", 2))
    recorder = Recorder(folder, int(steps))
    for x, y in batches:
        step(x, y)
        recorder.tick(hvd.rank())


def launch(case, contender, ranks, folder, steps, **settings):
    name, _, _, batch = CASES[case]
    if contender == "train.py":
        config = {
            "data": {"name": "gpu_path:data_set", "case": case},
            "model": {"name": name},
            "optimizer": {"name": "adamw" if name == "gpt" else "sgd"},
            "batch": {"per_rank": batch, "reference": ranks * batch},
            "train": {"duration": f"{steps + 1} steps"},
            "hooks": [{"name": "gpu_path:Recorder", "folder": str(folder), "steps": steps}],
            "run_dir": str(folder / "run"),
            **{section: {"every": "1000000 steps"} for section in ("log", "eval", "checkpoint")},
        }
        (folder / "config.yaml").write_text(json.dumps(config))
        command = python(TRAIN, folder / "config.yaml", ranks=ranks)
    else:
        call = f"import gpu_path; gpu_path.tape(*{[case, contender, str(folder), steps]})"
        command, settings = python("-c", call, ranks=ranks), {"HOROVOD_CYCLE_TIME": "0.1", **settings}
    if "NULL_CUDA_LOG" in settings:  # each rank's programs go to a folder of its own
        dump = f'XLA_FLAGS="$XLA_FLAGS --xla_dump_to={folder}/xla$OMPI_COMM_WORLD_RANK" exec "$@"'
        command[3:3] = ["sh", "-c", dump, "sh"]
    succeed(command, cwd=HERE, timeout=1800, CUDA_VISIBLE_DEVICES="0,1", PYTHONPATH=str(HERE), **settings)
    return json.loads((folder / "result").read_text())


def bytes_moved(program):
    """The sizes of the operands and the result of each kernel. One that reads a slice counts for the whole."""
    sizes, total = {}, 0
    lines = re.findall(r"%(\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)", program[program.index("\nENTRY ") :])
    for name, result, kind, operands, _ in lines:
        arrays = re.findall(r"([a-z]+)(\d*)\[([\d,]*)\]", result)
        if kind == "custom-call" and arrays[-1][:2] in (("s", "8"), ("u", "8")):  # a library's scratch space
            arrays.pop()
        sizes[name] = sum(int(bits or 8) // 8 * math.prod(json.loads(f"[{shape}]")) for _, bits, shape in arrays)
        if kind not in _NO_KERNEL:
            total += sizes[name] + sum(sizes.get(each, 0) for each in set(re.findall(r"%([\w.-]+)", operands)))
    return total


def count(case, contender, ranks):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        result = launch(case, contender, ranks, folder, COUNTED_STEPS, NULL_CUDA_LOG=f"{folder}/calls")
        step = cuda_log.steps_in((folder / "calls.0").read_text())[-1]
        moved = sum(bytes_moved(path.read_text()) for path in folder.glob("xla0/*gpu_after_optimizations.txt"))
    # The peers cast each gradient in a kernel of its own, so the log does not show where their backward pass ends.
    sent = sum(bucket.size for bucket in step.buckets) if contender == "train.py" else 0
    figures = (
        *(step.kernels, step.copies_to_host, step.waits, f"{step.early_bytes / sent:.0%}" if sent else ""),
        *(f"{result['peak'] / 1e9:.2f}", "" if contender == "tape" else f"{moved / 1e9:.1f}"),
    )
    print("|", " | ".join(map(str, (case, contender, *figures))), "|", flush=True)
    if sent:
        print("  buckets:", *(f"{each.size / 1e6:.1f} MB after kernel {each.ready_after};" for each in step.buckets))


def time_the_host(contenders, ranks):
    for contender in contenders:
        with tempfile.TemporaryDirectory() as scratch:
            seconds = launch("quickstart", contender, ranks, Path(scratch), TIMED_STEPS)["seconds"]
        print(f"{contender}: the quickstart's step takes the host {1000 * seconds:.2f} ms", flush=True)


def time_the_link():
    """XLA on the CPU, with real values. The backward pass takes about as long as 76 MB take at 1 Gbit/s."""
    model, data = {"name": "mlp", "hidden": [2048] * 10}, {"name": "synthetic", "size": 8, "examples": 8192}
    overrides = [f"model={json.dumps(model)}", f"data={json.dumps(data)}", "batch.per_rank=896", "train.xla=true"]
    overrides += ["precision={mode: fp32, wire: fp16}", "optimizer.lr=1e-4"]
    with tempfile.TemporaryDirectory() as scratch, clusters.two_hosts(Path(scratch)) as inside:
        limit = ["qdisc", "add", "dev", "eth0", "root", "tbf", "rate", "1gbit", "burst", "256kb", "latency", "50ms"]
        for host in ([], ["-n", "b"]):
            subprocess.run(inside(scratch, "tc", *host, *limit), check=True)
        command = python(TRAIN, "--benchmark", *overrides, ranks=2, launcher=["-H", "a:1,b:1"])
        # One thread computes, and the second hands the buckets to Horovod meanwhile.
        one_core_each = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "2"}
        output = succeed(inside(scratch, *command), LD_LIBRARY_PATH="", timeout=600, **one_core_each)
    print(*re.findall(r"(?:step time|a step's time|scaling) .*", output), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--ranks", type=int, default=2, choices=(1, 2))
    options = parser.parse_args()
    if "NULL_CUDA_GPUS" not in os.environ:
        parser.error("run `make gpu-path && source build/gpu/activate` first")
    if CASES.keys() & options.cases:
        print("| case | contender | kernels | copies to the host | waits | sent early | peak, GB | moved, GB |")
    for case in options.cases:
        if case == "host":
            time_the_host(options.contenders, options.ranks)
        elif case == "link":
            time_the_link()
        else:
            for contender in options.contenders:
                count(case, contender, options.ranks)


if __name__ == "__main__":
    main()
