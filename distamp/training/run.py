"""What hooks see of a run."""

from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np

from distamp.cluster.collectives import Cluster
from distamp.optim.distributed import DistributedOptimizer
from distamp.scaling import Plan

# The methods that a hook may have. Each takes the run; those that report something take a record too.
EVENTS = ("on_start", "before_step", "after_step", "on_log", "on_eval", "on_end")


@dataclass
class Run:
    cluster: Cluster
    plan: Plan
    model: keras.Model
    optimizer: DistributedOptimizer
    directory: Path
    config_seed: int
    step: int = 0  # updates made, skipped ones included
    examples: int = 0  # consumed by all ranks

    @property
    def epoch(self) -> float:
        return self.examples / self.plan.examples_per_epoch

    @property
    def seed(self) -> int:
        """New at each step and the same on all ranks, so that a random change to weights keeps them equal."""
        return int(np.random.SeedSequence([self.config_seed, self.examples]).generate_state(1)[0] >> 1)
