"""Starts real processes, and never leaves one behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
TRAIN = ROOT / "train.py"
TINY = ("data={name: synthetic, size: 8, examples: 96, test_examples: 20}", "batch.per_rank=8", "batch.reference=8")


def environment(**extra):
    return {
        **os.environ,
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([f"{ROOT}/tests/support", f"{ROOT}/tests/support/lean"]),
        "CUDA_VISIBLE_DEVICES": "-1",
        # Each rank of each launch would otherwise compile distamp again, and load plug-ins that it does not use.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        **extra,
    }


def python(*arguments, ranks=None, launcher=()):
    prefix = ["horovodrun", *launcher, "-np", str(ranks)] if ranks else []
    return [*prefix, sys.executable, *map(str, arguments)]


@contextlib.contextmanager
def started(command, cwd=ROOT, output=subprocess.PIPE, **extra_environment):
    process = subprocess.Popen(
        command, cwd=cwd, env=environment(**extra_environment), stdout=output, stderr=subprocess.STDOUT, text=True
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process)
        process.wait()


def kill_tree(process):
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGKILL)


def run(command, timeout=180, **options):
    """The exit status and all output. A hang fails the test."""
    with started(command, **options) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            kill_tree(process)
            raise AssertionError(f"{command} hung:\n{process.communicate()[0]}") from None
    return process.returncode, output


def succeed(command, **options):
    status, output = run(command, **options)
    assert status == 0, output
    return output


def fail(command, **options):
    status, output = run(command, **options)
    assert status != 0, output
    return output


def summary_of(run_dir):
    return json.loads((Path(run_dir) / "summary.json").read_text())


def metrics_of(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def weights_of(run_dir, name="model"):
    import h5py

    found = {}
    with h5py.File(Path(run_dir) / f"{name}.weights.h5") as file:
        file.visititems(lambda key, item: found.update({key: item[()].tobytes()} if hasattr(item, "shape") else {}))
    assert found
    return found


def history_of(run_dir):
    """The metrics that do not depend on the clock."""
    return [{key: value for key, value in line.items() if key != "examples_per_second"} for line in metrics_of(run_dir)]


def wait_for(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert process.poll() is None, "the job has ended"
        assert time.monotonic() < deadline, "the job did not get there"
        time.sleep(0.05)
    return result


def announced(folder, rank):
    """What mishaps.Announce has last said of a rank."""
    note = Path(folder, f"rank{rank}.json")
    return json.loads(note.read_text()) if note.exists() else {}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
