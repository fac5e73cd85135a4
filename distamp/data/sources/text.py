"""Text as its bytes, or a file of token numbers, cut into windows in which each token predicts the next."""

import codecs
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distamp.data.source import Array, DataSet
from distamp.errors import DistampError

_SNIFFED_BYTES = 2**16


@dataclass(frozen=True)
class Windows:
    tokens: Array
    context: int
    vocabulary: int
    origin: str

    def __len__(self) -> int:
        return max(len(self.tokens) - 1, 0) // self.context

    def read(self, indices: Array) -> tuple[Array, Array]:
        places = indices.astype(np.int64)[:, np.newaxis] * self.context + np.arange(self.context + 1)
        windows = self.tokens[places].astype(np.int64)
        if (outside := windows[(windows < 0) | (windows >= self.vocabulary)]).size:
            raise DistampError(
                f"{self.origin} has the token {outside[0]}, but data.vocabulary is {self.vocabulary}; "
                "raise that, or correct data.dtype"
            )
        return windows[:, :-1], windows[:, 1:]


def load_text(
    path: str,
    context: int = 256,
    test_path: str | None = None,
    test_share: float = 0.1,
    vocabulary: int | None = None,
    dtype: str = "uint16",
) -> DataSet:
    train = _read(path, vocabulary, dtype)
    if test_path:
        test = _read(test_path, vocabulary, dtype)
    else:  # the end, since neighbouring windows have much in common
        train, test = np.split(train, [round(len(train) * (1 - test_share))])
    classes = vocabulary or 256
    sources = Windows(train, context, classes, path), Windows(test, context, classes, test_path or path)
    for split, source in zip(("training", "testing"), sources, strict=True):
        if not len(source):
            raise DistampError(
                f"{source.origin} leaves {len(source.tokens)} tokens for {split}, too few for data.context={context}"
            )
    origin = test_path or f"the last {100 * test_share:g}% of {path}"
    return DataSet(*sources, classes, readers=4, test_origin=origin)


def _read(name: str, vocabulary: int | None, dtype: str) -> Array:
    path = Path(name).expanduser()
    try:
        if not vocabulary:
            return _bytes_of(path)
        tokens = np.load(path, mmap_mode="r") if path.suffix.lower() == ".npy" else np.memmap(path, dtype, "r")
    except (OSError, EOFError, ValueError) as error:
        raise DistampError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
    if tokens.ndim != 1 or tokens.dtype.kind not in "ui":
        raise DistampError(f"{name} should hold one row of whole numbers, not {tokens.dtype} of shape {tokens.shape}")
    return np.asarray(tokens)


def _bytes_of(path: Path) -> Array:
    content = np.asarray(np.memmap(path, np.uint8, "r"))
    start = content[:_SNIFFED_BYTES].tobytes()
    is_utf_16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if path.suffix.lower() in (".bin", ".npy") or (b"\0" in start and not is_utf_16):
        raise ValueError("it is not text; unpack it, or for a file of tokens set data.vocabulary")
    if is_utf_16 or start.startswith(codecs.BOM_UTF8) or b"\r\n" in start:  # as Windows saves it
        text = path.read_text("utf-16" if is_utf_16 else "utf-8-sig", errors="surrogateescape")
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)
    return content
