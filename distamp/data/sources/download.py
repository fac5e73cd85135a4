"""Fetches a public data set once, and checks it."""

import gzip
import hashlib
import http.client
import urllib.request
import zlib
from collections.abc import Mapping
from pathlib import Path

from distamp.data.sources.cache import cache_folder, exclusively, whole_or_absent
from distamp.errors import DistampError

MAX_BYTES = 200_000_000
TIMEOUT_SECONDS = 30


def fetch(name: str, url: str, checksums: Mapping[str, str], *, gunzip: bool = False) -> Path:
    """The cache folder that holds each file from `url`. With `gunzip`, it is served as file.gz and kept unpacked."""
    folder = cache_folder(name)
    if all((folder / file).exists() for file in checksums):
        return folder
    try:
        with exclusively(folder / "download"):
            for file, checksum in checksums.items():
                if not (folder / file).exists():
                    _fetch(f"{url.rstrip('/')}/{file}{'.gz' * gunzip}", checksum, folder / file, gunzip)
    except (OSError, EOFError, ValueError, zlib.error, http.client.HTTPException) as error:
        raise DistampError(
            f"cannot download {name} from {url} to {folder}: {error}; "
            "run with --dry-run once on a machine that has a network, or set data.path"
        ) from None
    return folder


def _fetch(url: str, checksum: str, path: Path, gunzip: bool) -> None:
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        content = (gzip.GzipFile(fileobj=response) if gunzip else response).read(MAX_BYTES)
    if hashlib.sha256(content).hexdigest() != checksum:
        raise ValueError(f"{path.name} has the wrong checksum")
    with whole_or_absent(path) as file:
        file.write(content)
