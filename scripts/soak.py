"""Kills, freezes and resizes one run many times, then checks that it ends as an unbroken one does.

python scripts/soak.py [--mishaps 50] [--seed 0]
"""

import argparse
import collections
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests/support"))
import launching  # noqa: E402

EXAMPLES, GLOBAL_BATCH, EPOCHS_PER_MISHAP = 101, 12, 12
MISHAPS = ("kill a rank", "kill everything", "freeze a rank", "warn a rank", "terminate the launcher")


def data():
    """Each example's input is its own index, one-hot."""
    from distamp.data import ArraySource, DataSet

    source = ArraySource(np.eye(EXAMPLES, dtype=np.float32), np.arange(EXAMPLES) % 3)
    return DataSet(source, source, 3)


def model(input_shape, num_outputs):
    import keras

    class Census(keras.Layer):
        """Counts how often each example has been trained on."""

        def build(self, shape):
            self.counts = self.add_weight((EXAMPLES,), "zeros", trainable=False)

        def call(self, x, training=False):
            if training:
                self.counts.assign_add(keras.ops.sum(x, axis=0))
            return x

    layers = [Census(), keras.layers.Dense(8, "tanh"), keras.layers.Dense(num_outputs)]
    return keras.Sequential([keras.Input(input_shape), *layers])


class Pace:
    def before_step(self, run):
        time.sleep(0.01)


def command(run_dir, ranks, epochs, *hooks, launcher="--mpi"):
    recipe = {
        "run_dir": run_dir,
        "data": {"name": "soak:data"},
        "model": {"name": "soak:model"},
        "batch": {"global": GLOBAL_BATCH, "per_rank": 4, "reference": GLOBAL_BATCH},
        "train": {"duration": f"{epochs} epochs"},
        "optimizer": {"lr": 0.002},
        "precision": {"mode": "fp32"},
        "log": {"every": "5 steps"},
        "eval": {"every": "3 epochs"},
        "checkpoint": {"every": "3 steps"},  # so that many kills land in a save
        "cluster": {"timeout": "3 seconds"},
        "hooks": [{"name": name} for name in hooks],
    }
    overrides = [f"{key}={json.dumps(value)}" for key, value in recipe.items()]
    return launching.python(launching.TRAIN, *overrides, ranks=ranks, launcher=[launcher])


def strike(mishap, job, pid):
    if mishap == "kill everything":
        launching.kill_tree(job)
    elif mishap == "terminate the launcher":
        job.terminate()
    else:
        os.kill(pid, {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "warn": signal.SIGUSR1}[mishap.split()[0]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mishaps", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, epochs = random.Random(options.seed), options.mishaps * EPOCHS_PER_MISHAP
    folder = Path(tempfile.mkdtemp(prefix="distamp-soak-"))
    place = {"cwd": folder, "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parent / "tests/support")])}

    tally = collections.Counter()
    for count in range(1, options.mishaps + 1):
        mishap, ranks, launcher = chance.choice(MISHAPS), chance.randint(1, 3), chance.choice(["--mpi", "--gloo"])
        ranks = max(ranks, 2) if mishap == "freeze a rank" else ranks  # a lone rank has no one to notice
        victim = chance.randrange(ranks)
        for note in folder.glob("rank*"):
            note.unlink()
        with (
            (folder / f"{count}.log").open("w") as log,
            launching.started(
                command("run", ranks, epochs, "soak:Pace", "mishaps:Announce", launcher=launcher), output=log, **place
            ) as job,
        ):
            note = launching.wait_for(lambda victim=victim: launching.announced(folder, victim), job)
            time.sleep(chance.random())
            strike(mishap, job, note["pid"])
            job.wait(timeout=60)
        tally[mishap] += 1
        print(f"{count}: from step {note['step'] - 1} on {ranks} ranks ({launcher[2:]}), {mishap}", flush=True)

    launching.succeed(command("run", 2, epochs), timeout=3600, **place)
    launching.succeed(command("unbroken", 1, epochs), timeout=3600, **place)
    with h5py.File(folder / "run/model.weights.h5") as ours, h5py.File(folder / "unbroken/model.weights.h5") as theirs:
        counts = ours["layers/census/vars/0"][()]
        gap = max(
            np.abs(ours[name][()] - theirs[name][()]).max()
            for name in launching.weights_of(folder / "run")
            if "census" not in name
        )
    lines = [
        [(line["step"], "eval" in line) for line in launching.metrics_of(folder / name)] for name in ("run", "unbroken")
    ]
    print(dict(tally))
    print(f"each example was trained on {counts.min():g} to {counts.max():g} times in {epochs} epochs")
    print(f"the weights are within {gap:.1e} of the unbroken run's")
    print(f"metrics.jsonl has {len(lines[0])} lines, and the unbroken run's {len(lines[1])}")
    if not (np.allclose(counts, epochs, atol=0.1, rtol=0) and gap < 1e-4 and lines[0] == lines[1]):
        sys.exit(f"something was lost; see {folder}")


if __name__ == "__main__":
    main()
