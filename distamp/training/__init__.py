"""The compiled step, the loop around it, and checkpoints."""

from distamp.training.benchmark import benchmark
from distamp.training.evaluation import Evaluation
from distamp.training.loop import TOPICS, Loop
from distamp.training.objective import Objective
from distamp.training.run import Run
from distamp.training.storage import open_storage

__all__ = ["TOPICS", "Evaluation", "Loop", "Objective", "Run", "benchmark", "open_storage"]
