"""Fetches a public data set once, however many ranks ask at the same time."""

import fcntl
import gzip
import hashlib
import http.client
import os
import urllib.request
import zlib
from collections.abc import Mapping
from pathlib import Path

from distamp.errors import DistampError

MAX_BYTES = 200_000_000
TIMEOUT_SECONDS = 30


def fetch_gzipped(name: str, url: str, checksums: Mapping[str, str]) -> Path:
    """The cache folder that holds each file, unpacked from `url`/file.gz. Only checked files get their name."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "distamp", name)
    if all((folder / file).exists() for file in checksums):
        return folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for file, checksum in checksums.items():
                if not (folder / file).exists():
                    _fetch(f"{url.rstrip('/')}/{file}.gz", checksum, folder / file)
    except (OSError, EOFError, ValueError, zlib.error, http.client.HTTPException) as error:
        raise DistampError(
            f"cannot download {name} from {url} to {folder}: {error}; "
            "run with --dry-run once on a machine that has a network, or set data.path"
        ) from None
    return folder


def _fetch(url: str, checksum: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        content = gzip.GzipFile(fileobj=response).read(MAX_BYTES)
    if hashlib.sha256(content).hexdigest() != checksum:
        raise ValueError(f"{path.name} has the wrong checksum")
    partial = path.with_suffix(".partial")
    partial.write_bytes(content)
    partial.replace(path)
