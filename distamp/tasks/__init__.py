"""A task turns a model's outputs into a loss and metrics, with a value for each example, token or pixel."""

from distamp.config.fields import Named
from distamp.config.imports import construct
from distamp.tasks.classification import Classification
from distamp.tasks.language_model import LanguageModel
from distamp.tasks.regression import Regression
from distamp.tasks.task import Task

BUILT_INS = {"classification": Classification, "language_model": LanguageModel, "regression": Regression}


def build_task(config: Named) -> Task:
    return Task(construct("task", config.name, BUILT_INS, **config.options()))
