"""What hooks see of a run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

from distamp.cluster.collectives import Cluster
from distamp.optim.distributed import DistributedOptimizer
from distamp.precision.report import PrecisionReport
from distamp.scaling import Plan
from distamp.training.progress import Progress

# The methods that a hook may have. Each takes the run, and the last four a record as well.
EVENTS = ("on_start", "before_step", "after_step", "on_exit", "on_log", "on_eval", "on_stop", "on_end")


@dataclass
class Run:
    cluster: Cluster
    plan: Plan
    model: keras.Model
    optimizer: DistributedOptimizer
    directory: Path
    progress: Progress
    report: PrecisionReport | None = None  # from the first step on, unless that is eager
    usage: dict[str, Any] = field(default_factory=dict)  # of the last log interval

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def epoch(self) -> float:
        return self.progress.examples / self.plan.examples_per_epoch

    @property
    def seed(self) -> int:
        """New at each step and the same on all ranks, so that a random change to weights keeps them equal."""
        entropy = [self.progress.config["seed"], self.progress.examples]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1)
