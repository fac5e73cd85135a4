"""Rescales a recipe, written for one batch size, to the global batch that a job really has. Pure."""

import functools
import math
from dataclasses import dataclass

from distamp.config.durations import Duration
from distamp.config.schema import Batch, Config
from distamp.errors import DistampError

# Below this many updates, a warm-up no longer protects a raised learning rate.
SHORTEST_WARMUP = 20
_EXPONENTS = {"linear": 1.0, "sqrt": 0.5, "none": 0.0, "auto": 1.0}  # auto: until the optimizer is known


@dataclass(frozen=True)
class Plan:
    ranks: int
    per_rank: int
    accumulate: int
    reference_batch: int
    examples_per_epoch: int
    duration: Duration
    warmup: Duration
    reference_rate: float
    scaling: str
    # Of a resumed run.
    first_duration: Duration | None = None
    steps_done: int = 0
    examples_done: int = 0

    @property
    def global_batch(self) -> int:
        return self.per_rank * self.ranks * self.accumulate

    @property
    def learning_rate(self) -> float:
        """The peak rate, reached at the end of the warm-up."""
        return self.reference_rate * (self.global_batch / self.reference_batch) ** _EXPONENTS[self.scaling]

    @property
    def total_examples(self) -> int:
        return self._examples_in(self.duration)

    @functools.cached_property  # the loop asks at every step
    def steps(self) -> int:
        return self.steps_done + max(math.ceil((self.total_examples - self.examples_done) / self.global_batch), 0)

    @property
    def warmup_steps(self) -> int:
        return self.steps_in(self.warmup, whole=self.first_duration)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples_per_epoch / self.global_batch)

    def steps_in(self, duration: Duration, whole: Duration | None = None) -> int:
        """The updates that consume as many examples as `duration` does at the reference batch."""
        return math.ceil(self._examples_in(duration, self._examples_in(whole or self.duration)) / self.global_batch)

    def _examples_in(self, duration: Duration, whole: int = 0) -> int:
        return math.ceil(duration.examples(step=self.reference_batch, epoch=self.examples_per_epoch, whole=whole))

    def __str__(self) -> str:
        epochs = (self.examples_done + (self.steps - self.steps_done) * self.global_batch) / self.examples_per_epoch
        lines = [
            f"global batch   {self.global_batch} = {self.per_rank} per rank x {self.ranks} ranks"
            f" x {self.accumulate} accumulated",
            f"learning rate  {self.learning_rate:.6g}, from {self.reference_rate:g} at batch"
            f" {self.reference_batch} (scaling: {self.scaling})",
            f"steps          {self.steps}, which are {epochs:.4g} epochs of {self.examples_per_epoch} examples",
            f"warm-up        {self.warmup_steps} steps",
        ]
        if self.learning_rate > self.reference_rate and self.warmup_steps < SHORTEST_WARMUP:
            lines.append(
                f"warning: the warm-up is too short for a rate {self.learning_rate / self.reference_rate:.3g}"
                f" times the recipe's; lengthen schedule.warmup and train.duration until it has"
                f" {SHORTEST_WARMUP} steps, or use a smaller global batch"
            )
        if self.steps_done:
            lines.append(f"resuming       after step {self.steps_done}, with {self.examples_done} examples consumed")
        if self.first_duration and self._examples_in(self.first_duration) < self.total_examples:
            lines.append(f"longer run     {self.duration}, from {self.first_duration}: same warm-up, decay recomputed")
        if self.warmup_steps > self.steps_in(self.duration):
            lines.append("warning: the run ends before its warm-up does, and never reaches the rate above")
        return "\n".join(lines)


def make_plan(config: Config, *, ranks: int, examples: int) -> Plan:
    batch, optimizer, duration, warmup = config.batch, config.optimizer, config.train.duration, config.schedule.warmup
    per_rank, accumulate = _split(batch, ranks)
    scaling: str = optimizer.scaling
    if scaling == "auto":
        scaling = "sqrt" if optimizer.name in ("adamw", "lamb") else "linear"
    return Plan(ranks, per_rank, accumulate, batch.reference, examples, duration, warmup, optimizer.lr, scaling)


def _split(batch: Batch, ranks: int) -> tuple[int, int]:
    """The micro-batch's size and the number of them in an update."""
    if batch.global_ is None:
        return batch.per_rank, batch.accumulate
    share, left_over = divmod(batch.global_, ranks)
    if left_over:
        nearest = " or ".join(str(size * ranks) for size in (share, share + 1) if size)
        raise DistampError(f"batch.global={batch.global_} cannot be split over {ranks} ranks; use {nearest}")
    limit = max(min(batch.per_rank, share // batch.accumulate), 1)
    divisors = (d for low in range(1, math.isqrt(share) + 1) if share % low == 0 for d in (low, share // low))
    per_rank = max(divisor for divisor in divisors if divisor <= limit)
    return per_rank, share // per_rank
