import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distamp
from distamp.config import load_config
from distamp.scaling import make_plan
from launching import ROOT


@given(st.integers(1, 2048), st.integers(1, 512), st.integers(1, 8), st.integers(1, 10**7), st.integers(1, 100))
def test_steps_cover_the_duration_and_no_more(ranks, per_rank, accumulate, examples, epochs):
    plan = distamp.plan(
        examples=examples,
        learning_rate=0.1,
        per_rank=per_rank,
        accumulate=accumulate,
        duration=f"{epochs} epochs",
        warmup="1 epochs",
        ranks=ranks,
    )
    batch = ranks * per_rank * accumulate
    assert plan.global_batch == batch
    assert (plan.steps - 1) * batch < epochs * examples <= plan.steps * batch
    assert (plan.warmup_steps - 1) * batch < examples <= plan.warmup_steps * batch
    assert plan.learning_rate == pytest.approx(0.1 * batch / 64)


@given(st.integers(1, 64), st.integers(1, 500), st.integers(1, 128))
def test_a_fixed_global_batch_gives_one_recipe_on_any_rank_count(ranks, share, limit):
    one, many = (
        distamp.plan(examples=5000, learning_rate=0.1, global_batch=ranks * share, per_rank=limit, ranks=count)
        for count in (1, ranks)
    )
    for name in ("global_batch", "learning_rate", "steps", "warmup_steps"):
        assert getattr(one, name) == getattr(many, name)
    assert many.global_batch == ranks * share
    assert many.per_rank == max(size for size in range(1, limit + 1) if share % size == 0)


def test_a_global_batch_that_does_not_divide_is_refused():
    with pytest.raises(distamp.DistampError, match=r"batch\.global=100 cannot be split over 8 ranks; use 96 or 104"):
        distamp.plan(examples=5000, learning_rate=0.1, global_batch=100, ranks=8)


@pytest.mark.parametrize(
    ("override", "factor"),
    [
        ("name=sgd", 16),
        ("name=lars", 16),
        ("name=adamw", 4),
        ("name=lamb", 4),
        ("scaling=none", 1),
        ("scaling=sqrt", 4),
    ],
)
def test_the_rate_and_step_counts_follow_the_batch(override, factor):
    overrides = [f"optimizer.{override}", "train.duration=600 steps", "schedule.warmup=40 steps"]
    config = load_config(ROOT / "configs/quickstart.yaml", overrides)
    plan = make_plan(config, ranks=16, examples=1000)
    assert (plan.learning_rate, plan.steps, plan.warmup_steps) == (pytest.approx(config.optimizer.lr * factor), 38, 3)
    assert ("warm-up is too short" in str(plan)) == (factor > 1)


def test_a_tenth_of_an_epoch_is_exact():
    assert distamp.plan(examples=30, learning_rate=0.1, per_rank=3, duration="0.1 epochs", ranks=1).steps == 1


@pytest.mark.parametrize(
    ("name", "options", "after_warmup"),
    [
        ("constant", {}, lambda t: 1),
        ("cosine", {"end": 0.1}, lambda t: 0.1 + 0.9 * (1 + math.cos(math.pi * t / 45)) / 2),
        ("polynomial", {"power": 3}, lambda t: (1 - t / 45) ** 3),
        ("step", {"milestones": ["2 epochs", "80%"], "factor": 0.5}, lambda t: 0.5 ** ((t >= 15) + (t >= 35))),
        ("inverse_time", {"half_life": "20 steps"}, lambda t: 1 / (1 + t / 10)),
    ],
)
def test_each_schedule_at_twice_the_reference_batch(name, options, after_warmup):
    plan = distamp.plan(examples=1280, learning_rate=0.1, duration="100 steps", warmup="10%", ranks=2)
    schedule = distamp.schedule(plan, name, **options)
    expected = [0.2 * t / 5 for t in range(1, 6)] + [0.2 * after_warmup(t) for t in range(45)]
    np.testing.assert_allclose([schedule(step) for step in range(50)], expected, rtol=1e-6)
