"""A job that cannot be right ends at once, on all ranks, with its cause."""

import textwrap

import pytest

from launching import TINY, TRAIN, fail, python, succeed

QUICKLY = {"timeout": 90}


@pytest.mark.parametrize("argument", ["optimizer.lrr=1", "data={name: npz, path: gone.npz}", "--dry-run=1"])
def test_a_config_error_is_one_line_and_loads_no_tensorflow(argument):
    lines = fail(python("-X", "importtime", TRAIN, argument)).splitlines()
    (message,) = [line for line in lines if not line.startswith("import time:")]
    assert message.startswith("error: ")
    assert any("pydantic" in line for line in lines) and not any("tensorflow" in line for line in lines)


def test_a_config_error_is_reported_by_one_rank():
    output = fail(python(TRAIN, "optimizer.lrr=1", ranks=3), **QUICKLY)
    assert output.count("did you mean lr?") == 1 and "Traceback" not in output


@pytest.mark.parametrize(("launcher", "rank"), [("--mpi", 1), ("--gloo", 0)])
def test_an_exception_on_one_rank(tmp_path, launcher, rank):
    hooks = f"hooks=[{{name: 'user_code:Raise', rank: {rank}}}]"
    output = fail(python(TRAIN, *TINY, hooks, ranks=2, launcher=[launcher]), cwd=tmp_path, **QUICKLY)
    assert f"rank {rank} on " in output and output.count("OSError: the disk is on fire") == 1


@pytest.mark.parametrize(("fails_at", "hooks"), [("null", "[{name: 'user_code:Raise'}]"), (12, "[]")])
def test_a_lone_process_exits_after_an_error_though_it_was_reading_ahead(tmp_path, fails_at, hooks):
    data = f"data={{name: 'user_code:FailingData', fails_at: {fails_at}}}"
    output = fail(python(TRAIN, data, f"hooks={hooks}", "model={name: mlp, hidden: []}"), cwd=tmp_path, **QUICKLY)
    assert output.endswith("OSError: the disk is on fire\n")


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("model.fit(x[: 4 + 4 * rank], x[: 4 + 4 * rank], batch_size=2, epochs=2)", "the same number of batches"),
        ("rank == 1 or model.fit(x, x)", "another rank has exited"),
    ],
)
def test_ranks_that_take_different_steps_under_fit(ending, message):
    script = """
        import distamp
        rank = distamp.init().rank
        import keras, numpy
        x = numpy.ones((8, 1))
        model = keras.Sequential([keras.layers.Dense(1)])
        distamp.compile(model, "sgd", loss="mse")
    """
    assert message in fail(python("-c", textwrap.dedent(script) + ending, ranks=2), **QUICKLY)


def test_a_dry_run_needs_no_cluster(tmp_path):
    output = succeed(python("-X", "importtime", TRAIN, "--dry-run", "seed=1", "--ranks", 512), cwd=tmp_path)
    assert "16384 = 32 per rank x 512 ranks" in output and "warm-up is too short" in output
    assert "421,930 parameters" in output and "1.7 MB of gradients, 1.7 MB of optimizer state" in output
    assert "horovod.tensorflow" not in output and "E0000" not in output and not list(tmp_path.iterdir())
