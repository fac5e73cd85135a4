"""Where a run stands: all of its state that is not an array."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    """Checkpoints store these fields by name. A new one needs a default, and none may change its meaning."""

    config: dict[str, Any]
    data: str  # the data set's fingerprint
    first_duration: str  # what a warm-up in percent refers to, also once the run is made longer
    precision: str = ""
    step: int = 0  # updates made, skipped ones included
    examples: int = 0  # consumed by all ranks; the run's clock
    due: list[str] = field(default_factory=list)  # periodic work of this step that is not done yet
    loss_sum: float = 0.0  # since the last log line
    applied_at_last_log: int = 0
    timed_examples: int = 0
    timed_seconds: float = 0.0
    scores: dict[str, float] = field(default_factory=dict)  # of the last evaluation
    best_score: float | None = None
    best_examples: int | None = None
    hook_states: dict[str, Any] = field(default_factory=dict)
