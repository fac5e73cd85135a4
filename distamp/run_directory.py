"""The files that a run leaves. Only rank 0 touches them, so only its host needs to see the folder."""

import contextlib
import fcntl
import itertools
import json
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from distamp.errors import DistampError

CONFIG, METRICS, CHECKPOINTS = "config.yaml", "metrics.jsonl", "checkpoints"
WEIGHTS = ".weights.h5"  # after the name of the model
SUMMARY, STOPPED, INPUTS = "summary.json", "stopped.json", "inputs.json"
TENSORBOARD, TIMELINE, GRADIENTS = "tensorboard", "timeline.json", "gradients.jsonl"
HAS_SAVED = ".has-saved"  # tells a run whose checkpoints are gone from one that was killed before its first
_CONFIG_HEADER = "# The resolved config of this run. distamp writes it anew at each start.\n"
_LOCK_WAIT = 5  # seconds for the ranks of a job that has just been killed to go


def create(run_dir: str | None, config_name: str) -> Path:
    try:
        if run_dir is None:
            return _create_fresh(f"runs/{config_name}-{time.strftime('%Y%m%d-%H%M%S')}")
        Path(run_dir).expanduser().mkdir(parents=True, exist_ok=True)
        return Path(run_dir).expanduser()
    except OSError as error:
        raise DistampError(f"run_dir: cannot create {error.filename}: {error.strerror}") from None


def _create_fresh(stem: str) -> Path:
    for attempt in itertools.count(1):  # the jobs of an array start within one second
        directory = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        with contextlib.suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    return directory


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """The kernel drops the lock with its process, so a dead job never blocks the next."""
    with writing(directory / ".lock"):
        lock = (directory / ".lock").open("a+")
    with lock:
        deadline = time.monotonic() + _LOCK_WAIT
        while not _try_lock(lock.fileno(), directory):
            if time.monotonic() > deadline:
                lock.seek(0)
                raise DistampError(f"run_dir: {directory} is in use by {lock.read()}; stop it, or name another")
            time.sleep(0.1)
        lock.truncate(0)
        with contextlib.suppress(OSError):  # on a full disk, a later write gives the clearer error
            os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield


def _try_lock(descriptor: int, directory: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:  # Lustre may be mounted without locks
        print(f"warning: cannot lock {directory} against a second job: {error.strerror}", file=sys.stderr)
    return True


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise DistampError(f"cannot write {path}: {cause}; what was saved before is whole") from None


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A scratch path that takes the place of `path` once it is whole and on the disk."""
    # One name for each kind of file, so that what a killed job leaves is soon written over.
    scratch = path.with_name(f".partial{''.join(path.suffixes)}")
    with writing(path):
        try:
            path.parent.mkdir(exist_ok=True)
            scratch.unlink(missing_ok=True)
            yield scratch
            sync(scratch)
            scratch.replace(path)
            sync(path.parent)
        finally:
            scratch.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def append(path: Path, content: bytes) -> None:
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(content)


def read_records(path: Path) -> list[dict[str, Any]]:
    """The lines of a .jsonl file that a run has written."""
    return list(filter(None, map(_record_in, path.read_bytes().splitlines() if path.is_file() else [])))


def keep_records(path: Path, is_kept: Callable[[dict[str, Any]], bool]) -> None:
    """Lines that somebody else has added stay. One of ours that a kill has torn goes."""
    if path.exists():
        lines = path.read_bytes().splitlines()
        kept = [x for x in lines if (is_kept(record) if (record := _record_in(x)) else not _is_torn(x))]
        with atomically(path) as scratch:
            scratch.write_bytes(b"".join(line + b"\n" for line in kept))


def _record_in(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        record = json.loads(line)
        if isinstance(record, dict) and type(record.get("step")) is int:
            return record if isinstance(record.get("eval"), dict) or "loss_scale" in record else None
    return None


def _is_torn(line: bytes) -> bool:
    return (line[:8] == b'{"step":'[: len(line)] and not line.endswith(b"}")) or b"\0" in line


def is_in_its_run(config: Path) -> bool:
    return (
        config.name == CONFIG
        and is_our_config(config)
        and any((config.parent / name).exists() for name in (CHECKPOINTS, METRICS, INPUTS))
    )


def note_stop(directory: Path, record: dict[str, Any]) -> None:
    write_text(directory / STOPPED, to_json(record, 2))
    if marker := os.environ.get("DISTAMP_STOP_FILE"):  # for a job script, which does not know the run directory
        with writing(Path(marker)):
            Path(marker).write_text(record["reason"])


def is_our_config(path: Path) -> bool:
    return path.exists() and path.read_text(errors="replace").startswith(_CONFIG_HEADER)


def write_config(directory: Path, text: str) -> None:
    path = directory / CONFIG
    if path.exists() and not is_our_config(path):  # people keep the file they wrote in the run's folder
        path.rename(directory / f"config.before-{time.strftime('%Y%m%d-%H%M%S')}.yaml")
    write_text(path, _CONFIG_HEADER + text)


def to_json(record: dict[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN, so it becomes null."""

    def finite(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(finite, value))
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(record), indent=indent) + "\n"
