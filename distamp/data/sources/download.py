"""Fetches a public data set once, and checks it."""

import functools
import gzip
import http.client
import urllib.request
import zlib
from collections.abc import Mapping
from pathlib import Path

import pooch  # type: ignore[import-untyped]

from distamp.data.sources.cache import cache_folder, exclusively, whole_or_absent
from distamp.errors import DistampError

MAX_BYTES = 200_000_000
TIMEOUT_SECONDS = 30


def fetch(name: str, url: str, checksums: Mapping[str, str], *, gunzip: bool = False) -> Path:
    """The cache folder that holds each file from `url`. With `gunzip`, it is served as file.gz and kept unpacked."""
    folder = cache_folder(name)
    if all((folder / file).exists() and pooch.file_hash(str(folder / file)) == checksums[file] for file in checksums):
        return folder
    ending, downloader = ".gz" if gunzip else "", functools.partial(_download, gunzip=gunzip)
    try:
        with exclusively(folder / "download"):
            for file, checksum in checksums.items():
                pooch.retrieve(f"{url.rstrip('/')}/{file}{ending}", checksum, file, folder, downloader=downloader)
    except (OSError, EOFError, ValueError, zlib.error, http.client.HTTPException) as error:
        raise DistampError(
            f"cannot download {name} from {url} to {folder}: {error}; "
            "run with --dry-run once on a machine that has a network, or set data.path"
        ) from None
    return folder


def _download(url: str, output: str, _: object, *, gunzip: bool) -> None:
    """Unpacks before pooch takes the checksum. Unlike pooch's own downloader, it also reads a file:// mirror."""
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, whole_or_absent(Path(output)) as file:
        file.write((gzip.GzipFile(fileobj=response) if gunzip else response).read(MAX_BYTES))
