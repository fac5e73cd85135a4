"""Measures what matters to a model that barely fits, on 2 ranks through train.py.

python benchmarks/large_models.py [saves] [embedding] [--folder ON_THE_DISK_TO_TEST]
"""

import argparse
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
DEFAULT_INTERVAL = 600  # seconds
ROWS, WIDTH, LOOKUPS, BATCH, STEPS = 10**6, 16, 8, 256, 40


def peak_since_last_call():
    """In GB. Linux lets a process reset its own high-water mark."""
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    Path("/proc/self/clear_refs").write_text("5")
    return peak * 1024 / 1e9


class Saves:
    """Between one step and the next lie the comparison of replicas and the save."""

    def on_start(self, run):
        self.gaps, self.ended, self.peaks = [], None, {"start": peak_since_last_call(), "step": 0, "save": 0}

    def note_peak(self, name):
        self.peaks[name] = max(self.peaks[name], peak_since_last_call())

    def after_step(self, run):
        self.note_peak("step")
        self.ended = time.perf_counter()

    def before_step(self, run):
        if self.ended:
            self.gaps.append(time.perf_counter() - self.ended)
            self.note_peak("save")

    def on_exit(self, run):
        self.note_peak("save")  # which covers the final weights
        slots = sum(math.prod(slot.shape) for slot in run.optimizer.inner_optimizer.variables)
        shares = run.cluster.gather(round(slots / (2 * run.model.count_params()), 3))
        if run.cluster.rank == 0:
            seconds = statistics.median(self.gaps)
            peaks = ", ".join(f"{name} {peak:.2f}" for name, peak in self.peaks.items())
            print(
                f"result: peak GB at the {peaks}; shares of the optimizer's state {shares}; a save takes "
                f"{seconds:.1f} s, which is {seconds / DEFAULT_INTERVAL:.1%} of the default interval"
            )


class Steps:
    def __init__(self):
        self.times = []

    def after_step(self, run):
        self.times.append(time.perf_counter())
        if len(self.times) == STEPS and (run is None or run.cluster.rank == 0):
            print(f"result: a step takes {1000 * np.median(np.diff(self.times)):.0f} ms")


def recommender(input_shape, num_outputs):
    import keras

    table, layers = keras.layers.Embedding(ROWS, WIDTH), keras.layers
    return keras.Sequential(
        [keras.Input(input_shape, dtype="int64"), table, layers.Flatten(), layers.Dense(num_outputs)]
    )


def lookups():
    random = np.random.RandomState(0)
    return random.randint(ROWS, size=(2 * BATCH * STEPS, LOOKUPS)), random.randint(2, size=2 * BATCH * STEPS)


def plain_keras():
    """One process on all cores, with the same global batch."""
    import keras

    model, steps = recommender((LOOKUPS,), 2), Steps()
    model.compile(keras.optimizers.AdamW(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    timing = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: steps.after_step(None))
    model.fit(*lookups(), batch_size=2 * BATCH, callbacks=[timing], verbose=0)


def report(title, *command):
    output = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(HERE)}, capture_output=True, text=True)
    if output.returncode:
        sys.exit(output.stdout + output.stderr)
    print(f"{title}: {re.search('result: (.*)', output.stdout)[1]}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["saves", "embedding"])
    parser.add_argument("--folder")
    options = parser.parse_args()
    train = ["horovodrun", "-np", "2", sys.executable, HERE.parent / "train.py", "optimizer={name: adamw, lr: 0.0001}"]
    for shard in (False, True) if "saves" in options.cases else ():
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            recipe = [f"run_dir={folder}", f"optimizer.shard={shard}", f"model={{name: mlp, hidden: {[4096] * 13}}}"]
            recipe += ["data={name: synthetic, size: 8, test_examples: 8}", "batch={per_rank: 8, reference: 16}"]
            recipe += ["checkpoint={every: 1 steps, keep: 1}", "hooks=[{name: 'large_models:Saves'}]"]
            report(f"200M parameters, shard={shard}", *train, *recipe, "train.duration=3 steps")
            report("  resumed", *train, *recipe, "train.duration=5 steps")
    if "embedding" in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            x, y = lookups()
            np.savez(f"{folder}/data.npz", x_train=x, y_train=y, x_test=x[:8], y_test=y[:8])
            recipe = [f"data={{name: npz, path: {folder}/data.npz}}", "model={name: 'large_models:recommender'}"]
            recipe += [f"batch={{per_rank: {BATCH}, reference: {2 * BATCH}}}", "train.duration=1 epochs"]
            recipe += ["optimizer.weight_decay=0.004", "precision.mode=fp32", "hooks=[{name: 'large_models:Steps'}]"]
            for shard in (False, True):
                report(
                    f"embedding, shard={shard}",
                    *train,
                    *recipe,
                    f"run_dir={folder}/{shard}",
                    f"optimizer.shard={shard}",
                )
        report("embedding, plain Keras", sys.executable, "-c", "import large_models; large_models.plain_keras()")


if __name__ == "__main__":
    main()
