"""Where a run stands: all of its state that is not an array."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    """Checkpoints store these fields by name. A new one needs a default, and none may change its meaning."""

    config: dict[str, Any]  # empty under `fit`
    data: str = ""  # the data set's fingerprint
    first_duration: str = ""  # what a warm-up in percent refers to, also once the run is made longer
    precision: str = ""
    step: int = 0  # updates made, skipped ones included
    examples: int = 0  # consumed by all ranks; the run's clock
    due: list[str] = field(default_factory=list)  # periodic work of this step that is not done yet
    finished_early: str = ""  # why
    log_sums: dict[str, list[float]] = field(default_factory=dict)  # a total and a count, since the last log line
    timed_examples: int = 0
    timed_seconds: float = 0.0
    scores: dict[str, Any] = field(default_factory=dict)  # of the last evaluation
    scores_step: int | None = None
    best_score: float | None = None  # negated if lower is better
    best_examples: int | None = None
    evaluations_without_gain: int = 0
    hook_states: dict[str, Any] = field(default_factory=dict)
    fit: dict[str, Any] = field(default_factory=dict)  # where `model.fit` stands
    # These describe the arrays.
    averages: dict[str, str] | None = field(default_factory=dict)  # the key of each weight's EMA; None in format 1
    trained: dict[str, list[str]] = field(default_factory=dict)  # by optimizer, the keys of its variables
    trainable: dict[str, list[bool]] = field(default_factory=dict)  # by model, if that has changed during the run
    models: dict[str, Any] = field(default_factory=dict)  # their fingerprints
