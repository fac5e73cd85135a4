"""Checkpoints on disk. One is a zip of .npy arrays and a JSON record, so nothing in it is ever unpickled."""

import contextlib
import dataclasses
import functools
import json
import sys
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distamp.errors import DistampError
from distamp.run import frozen_weights
from distamp.run.deferred import Deferred, Stored
from distamp.run.progress import Progress
from distamp.run_directory import HAS_SAVED, METRICS, atomically, sync, writing

FORMAT = 2
BEST = "best.npz"
_DAMAGE = (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


class Snapshot(NamedTuple):
    progress: Progress
    arrays: dict[str, Stored]


class _Damaged(DistampError):
    pass


def name_of(examples: int) -> str:
    return f"examples-{examples:015d}.npz"


def write(folder: Path, snapshot: Snapshot, keep: int) -> None:
    """Adds a checkpoint, and only then removes those that are neither among the last `keep` nor the best."""
    progress = snapshot.progress
    with atomically(folder / name_of(progress.examples)) as scratch:
        frozen = frozen_weights.store(folder, progress, snapshot.arrays)
        arrays = {key: array for key, array in snapshot.arrays.items() if key not in frozen}
        record = json.dumps({"format": FORMAT, "progress": dataclasses.asdict(progress), "frozen": frozen})
        if (metrics := folder.parent / METRICS).exists():
            sync(metrics)  # or a power cut could leave it shorter than this checkpoint says
        np.savez(scratch, allow_pickle=False, record=np.frombuffer(record.encode(), np.uint8), **arrays)
    with writing(folder.parent / HAS_SAVED):
        (folder.parent / HAS_SAVED).touch()
    best = None if progress.best_examples is None else folder / name_of(progress.best_examples)
    if best and best.exists():
        with atomically(folder / BEST) as scratch:
            scratch.symlink_to(best.name)
    for path in _listing(folder)[:-keep]:
        if path != best:
            path.unlink()
    with contextlib.suppress(*_DAMAGE):  # a damaged checkpoint might yet be put back, and need any of them
        frozen_weights.keep_only(folder, {digest for path in folder.glob("*.npz") for digest in _frozen_in(path)})


def _frozen_in(path: Path) -> list[str]:
    with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as archive:
        return list(json.loads(archive["record"].tobytes()).get("frozen", {}).values())


def read(path: Path) -> Snapshot:
    """It checks all of the file, and keeps it open for the arrays. So they outlast the checkpoint's removal."""
    try:
        archive = np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False)
        assert archive.zip
        if broken := archive.zip.testzip():
            raise ValueError(f"{broken} fails its checksum")
        record = json.loads(archive["record"].tobytes())
        version = record["format"]
        arrays: dict[str, Stored] = {
            key: Deferred(_shape_in(archive.zip, f"{key}.npy"), functools.partial(archive.get, key))
            for key in archive
            if key != "record"
        }
        for key, digest in record.get("frozen", {}).items() if version <= FORMAT else ():
            load = functools.partial(frozen_weights.load, path.resolve().parent, digest)
            arrays[key] = Deferred(load().shape, load)
    except _DAMAGE as error:
        raise _Damaged(f"{path} is damaged ({error})") from None
    if version > FORMAT:
        raise DistampError(f"{path} has format {version}, and this distamp reads up to {FORMAT}; upgrade it")
    if version == 1:
        return _from_format_1(record["progress"], arrays)
    return Snapshot(Progress(**record["progress"]), arrays)


def _shape_in(archive: zipfile.ZipFile, name: str) -> tuple[int, ...]:
    with archive.open(name) as file:
        np.lib.format.read_magic(file)
        return np.lib.format.read_array_header_1_0(file)[0]


def _from_format_1(fields: dict[str, Any], arrays: dict[str, Stored]) -> Snapshot:
    """It had one model and one optimizer, with no names, and logged the loss alone."""
    applied = fields["step"] - int(np.asarray(arrays["skipped_steps"])) - fields.pop("applied_at_last_log")
    sums = {"loss": [fields.pop("loss_sum"), applied]}
    scores_step = None if "eval" in fields["due"] else fields["step"]
    progress = Progress(**fields, log_sums=sums, scores_step=scores_step, averages=None)
    return Snapshot(
        progress,
        {f"{'model' if key.startswith('weights/') else 'optimizer'}/{key}": array for key, array in arrays.items()},
    )


def read_newest(folder: Path) -> Snapshot | None:
    """The newest sound checkpoint, or None if there has never been one."""
    faults = []
    for path in reversed(_listing(folder)):
        try:
            snapshot = read(path)
        except _Damaged as fault:
            faults.append(str(fault))
            continue
        for fault_text in faults:
            print(f"warning: {fault_text}; using {path.name} instead", file=sys.stderr, flush=True)
        return snapshot
    if faults:
        raise DistampError(f"no checkpoint is sound: {'; '.join(faults)}; to start again, name another run_dir")
    return None


def set_aside_after(folder: Path, examples: int) -> None:
    """Renames the checkpoints beyond the one resumed from, which would otherwise count among the last."""
    for path in _listing(folder):
        if path.name > name_of(examples):
            path.rename(path.with_suffix(".damaged"))


def _listing(folder: Path) -> list[Path]:
    return sorted(folder.glob("examples-*.npz"))
