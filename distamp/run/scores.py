"""Picks the best evaluation, and counts those since."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from distamp.config import schema
from distamp.errors import DistampError, suggest
from distamp.run.progress import Progress


def as_scores(values: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers, and lists for tables."""
    return {str(name): np.asarray(value).tolist() for name, value in values.items()}


def judge(progress: Progress, config: schema.Eval) -> bool:
    """Returns whether the last evaluation is the best so far. It ends a run whose patience is over."""
    score = _score(progress.scores, config)
    if score is None:
        return False
    if math.isfinite(score) and (progress.best_score is None or score > progress.best_score):
        progress.best_score, progress.best_examples, progress.evaluations_without_gain = score, progress.examples, 0
        return True
    progress.evaluations_without_gain += 1
    if config.patience and progress.evaluations_without_gain >= config.patience:
        progress.finished_early = f"after {progress.evaluations_without_gain} evaluations without gain"
    return False


def _score(scores: Mapping[str, Any], config: schema.Eval) -> float | None:
    numbers = {name: value for name, value in scores.items() if not isinstance(value, list)}
    usual = "max accuracy" if "accuracy" in numbers and "perplexity" not in numbers else "min loss"
    direction, name = (config.best or usual).split()
    if name in numbers:
        return float(numbers[name] if direction == "max" else -numbers[name])
    if config.best or config.patience:
        raise DistampError(f"eval.best: the evaluation has no single number named {name}; {suggest(name, numbers)}")
    return None
