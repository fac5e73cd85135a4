"""The learning rate over a run: a linear warm-up, then a decay."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distamp.config import schema
from distamp.config.imports import construct
from distamp.config.schema import CHOICES
from distamp.scaling import Plan

# Maps the share of the decay that lies behind, from 0 to 1, to a share of the peak rate.
Decay = Callable[[tf.Tensor], tf.Tensor]


@keras.saving.register_keras_serializable("distamp")
class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """Update number t, counted from 1, has t / warmup_steps of the peak. The decay starts after that.

    All lengths, those in `options` too, are counts of actual updates. `offset` is added to the step, for a
    run whose earlier steps had another global batch.
    """

    def __init__(
        self, name: str, peak: float, steps: int, warmup_steps: int, options: dict[str, Any], offset: float = 0.0
    ) -> None:
        self.name, self.peak, self.options = name, peak, options
        self.steps, self.warmup_steps, self.offset = steps, warmup_steps, offset
        self.plan: Plan | None = None  # that it was made from
        built_ins = {name: getattr(self, f"_{name}") for name in CHOICES["schedule"].built_ins}
        self._decay: Decay = construct("schedule", name, built_ins, **options)

    @property
    def _decay_steps(self) -> int:
        return max(self.steps - self.warmup_steps, 1)

    def updates_wasted(self, updates: int) -> int:
        """How many of that many updates would come after its end, at a rate of 0."""
        late = updates + round(self.offset) - self.steps
        return late if late > 0 and self.peak and float(self(updates)) <= 1e-12 * self.peak else 0

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        done = tf.cast(step, tf.float64) + self.offset  # float32 stops counting at 16 million
        warmth = tf.minimum((done + 1) / max(self.warmup_steps, 1), 1)
        progress = tf.clip_by_value((done - self.warmup_steps) / self._decay_steps, 0, 1)
        return tf.cast(self.peak * warmth * tf.cast(self._decay(progress), tf.float64), tf.float32)

    def get_config(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("name", "peak", "steps", "warmup_steps", "options", "offset")}

    def _constant(self) -> Decay:
        return tf.ones_like

    def _cosine(self, end: float) -> Decay:
        return lambda progress: end + (1 - end) * (1 + tf.cos(np.pi * progress)) / 2

    def _polynomial(self, end: float, power: float) -> Decay:
        return lambda progress: end + (1 - end) * (1 - progress) ** power

    def _inverse_time(self, half_life: int) -> Decay:
        return lambda progress: 1 / (1 + progress * self._decay_steps / half_life)

    def _step(self, milestones: list[int], factor: float) -> Decay:
        # Half a step early, so that rounding cannot move a drop.
        points = (np.array(milestones, np.float64) - 0.5 - self.warmup_steps) / self._decay_steps
        return lambda progress: factor ** tf.reduce_sum(tf.cast(progress >= points, tf.float64))


def build_schedule(config: schema.Schedule, plan: Plan) -> Schedule:
    options = config.options("warmup")
    if isinstance(config, schema.Step):
        options["milestones"] = [plan.steps_in(milestone) for milestone in config.milestones]
    if isinstance(config, schema.InverseTime):
        options["half_life"] = plan.steps_in(config.half_life)
    offset = plan.examples_done / plan.global_batch - plan.steps_done
    made = Schedule(config.name, plan.learning_rate, plan.steps_in(plan.duration), plan.warmup_steps, options, offset)
    made.plan = plan
    return made
