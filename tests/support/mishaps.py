"""Hooks and sources that make things go wrong at a chosen moment."""

import json
import os
import resource
import signal
import time
from pathlib import Path

import keras
import numpy as np

import distamp
from distamp.data import DataSet
from distamp.data.sources.synthetic import make_synthetic

RECIPE = (
    "data={name: synthetic, size: 8, examples: 100, test_examples: 20, augment: [flip, crop]}",
    "model={widths: [4], hidden: 8, dropout: 0.2}",
    "batch={per_rank: 4, reference: 12}",
    "train={duration: 4 epochs, ema: 0.9}",
    "optimizer={name: adamw, lr: 0.01, weight_decay: 0.1}",
    "precision.mode=fp16",
    "log.every=3 steps",
    "checkpoint.every=5 steps",
)


def hook(name, **options):
    return {"name": f"mishaps:{name}", **options}


def hooks(*each):
    return f"hooks={json.dumps(each)}"


class _At:
    def __init__(self, step, rank=0):
        self.step, self.rank = step, rank

    def after_step(self, run):
        if (run.step, run.cluster.rank) == (self.step, self.rank):
            self.strike(run)


class Signal(_At):
    def __init__(self, step, rank=0, kind="SIGUSR1"):
        super().__init__(step, rank)
        self.kind = kind

    def strike(self, run):
        os.kill(os.getpid(), signal.Signals[self.kind])


class KillInSave(_At):
    def strike(self, run):
        def save_half(path, **_):
            Path(path).write_bytes(b"PK\x03\x04 and no more")
            with (run.directory / "metrics.jsonl").open("a") as metrics:
                metrics.write('{"step": 1')
            os.kill(os.getpid(), signal.SIGKILL)

        np.savez = save_half


class FillDisk(_At):
    def strike(self, run):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))


class FillDiskAtTheEnd:
    def on_end(self, run, summary):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))


class Stick(_At):
    def strike(self, run):
        time.sleep(3600)


class Sleep:
    def __init__(self, seconds, rank=None):
        self.seconds, self.rank = seconds, rank

    def before_step(self, run):
        if self.rank in (None, run.cluster.rank):
            time.sleep(self.seconds)


class SlowSave:
    def __init__(self, seconds):
        self.seconds = seconds

    def on_start(self, run):
        pass

    def get_state(self):
        time.sleep(self.seconds)
        self.seconds = 0

    def set_state(self, state):
        pass


class Tally:
    """Has a state on which the weights depend."""

    def __init__(self):
        self.count = 0

    def after_step(self, run):
        self.count += 1
        run.model.trainable_weights[-1].assign_add(np.full(10, self.count * 1e-3) * np.arange(10))

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = state["count"]


class Forget:
    def __init__(self, after):
        self.after = after

    def after_step(self, run):
        if run.step > self.after:
            run.model.set_weights([weight * 0 for weight in run.model.get_weights()])


class WaitUnlessHurried:
    def before_step(self, run):
        if not Path("hurry").exists():
            time.sleep(0.2)


class Announce:
    """Leaves each rank's process id, step and job size where a test can read them."""

    def after_step(self, run):
        note = Path(f"rank{run.cluster.rank}.json")
        scratch = note.with_suffix(f".{os.getpid()}")
        scratch.write_text(json.dumps({"pid": os.getpid(), "step": run.step, "size": run.cluster.size}))
        scratch.replace(note)


class SlowToCompile(keras.Model):
    """Keeps TensorFlow's only worker thread busy in its first step, as XLA would, and is slow to evaluate."""

    def __init__(self, input_shape, num_outputs, seconds):
        super().__init__()
        self.flatten, self.head, self.waits = keras.layers.Flatten(), keras.layers.Dense(num_outputs), iter([seconds])
        self.seconds = seconds

    def call(self, x, training=False):
        import tensorflow as tf

        def wait():
            time.sleep(next(self.waits, 0) if training else self.seconds / 6)

        if distamp.init().rank == 1:
            tf.numpy_function(wait, [], [])
        return self.head(self.flatten(x))


class _SignalWhenRead:
    def __init__(self, source, index):
        self.source, self.index = source, index

    def __len__(self):
        return len(self.source)

    def read(self, indices):
        if self.index in indices and len(indices) != 64 and os.environ.get("SIGNAL_IN_EVALUATION"):
            os.kill(os.getpid(), signal.SIGUSR1)
        return self.source.read(indices)


def signalling_data():
    data = make_synthetic(100, 200, 8, 3, 10)
    return DataSet(data.train, _SignalWhenRead(data.test, 100), 10)
