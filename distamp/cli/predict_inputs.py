"""What `distamp predict` is asked to label: image files, a table of texts, or a split of the run's data."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from distamp.cli.trained_model import TrainedModel
from distamp.data import image_files
from distamp.data.one_by_one import input_reader
from distamp.data.source import Array, ArraySource, EncodedImages
from distamp.data.sources.file_names import listing
from distamp.data.sources.text_table import read_table
from distamp.data.tokenized import Tokenized, Tokenizer, as_strings, is_text
from distamp.errors import DistampError
from distamp.structure import leaves


class Inputs(NamedTuple):
    origin: str
    total: int
    read: Callable[[int], Any]  # for the model
    name_of: Callable[[int], str | int] = int
    text_of: Callable[[int], str] | None = None


def find_inputs(name: str, trained: TrainedModel) -> Inputs:
    path, augment = Path(name).expanduser(), trained.config.data.augment
    if not os.path.lexists(path):
        if name not in ("train", "test"):
            raise DistampError(f"there is no {name}; name a folder, a file, or the split train or test")
        return _of_source(getattr(trained.data, name), f"the run's {name} split", trained)
    specs, preset = trained.input_specs, trained.config.data.paired_preset()
    is_tokenized = preset and isinstance(specs, dict) and "token_ids" in specs
    if is_tokenized or is_text(specs):
        texts = read_table(name, [getattr(trained.config.data, "input_column", "text")])[:, 0]
        table = ArraySource(texts, np.zeros(len(texts)))
        return _of_source(Tokenized(table, Tokenizer(preset, has_answers=False)) if preset else table, name, trained)
    if not trained.image_side:
        shapes = [spec.shape for spec in leaves(specs)]
        raise DistampError(f"the model takes inputs of shape {shapes}, not square images; name the split train or test")
    source = _Files(path, trained.image_side)
    decode, shape = input_reader(source, augment), specs.shape

    def read(index: int) -> Array:
        pixels = decode(index)
        return pixels if shape[2:] == (3,) else np.asarray(Image.fromarray(pixels).convert("L")).reshape(shape)

    return Inputs(name, len(source), read, source.names.__getitem__)


def _of_source(source: Any, origin: str, trained: TrainedModel) -> Inputs:
    augment = trained.config.data.augment
    inputs = Inputs(origin, len(source), input_reader(source, augment))
    if isinstance(source, EncodedImages):
        return inputs._replace(name_of=source.name_of)
    if isinstance(source, Tokenized) or (hasattr(source, "read") and is_text(trained.input_specs)):
        raw = input_reader(getattr(source, "texts", source), augment)

        def text_of(index: int) -> str:
            return as_strings(np.array([raw(index)], object))[0]

        # A language model takes the prompt itself.
        return inputs._replace(text_of=text_of, read=inputs.read if trained.num_outputs else text_of)
    return inputs


class _Files(EncodedImages):
    """One file, or the images anywhere below a folder. A damaged one shows only when it is read."""

    def __init__(self, path: Path, size: int) -> None:
        self.size, self._root = size, path if path.is_dir() else path.parent
        paths = _images_under(path, set()) if path.is_dir() else [path]
        self.names = [str(each.relative_to(self._root)) for each in paths]
        if not self.names:
            raise DistampError(f"{path} holds no images")

    def __len__(self) -> int:
        return len(self.names)

    def name_of(self, index: int) -> str:
        return str(self._root / self.names[index])

    def example(self, index: int) -> tuple[bytes, int]:
        try:
            return (self._root / self.names[index]).read_bytes(), 0
        except OSError as error:
            raise DistampError(f"cannot read {self.name_of(index)}: {error.strerror}") from None


def _images_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    for entry in listing(folder, with_dead_links=True):
        if not os.path.isdir(entry):  # noqa: PTH112  (Path's raises for a link into a closed folder)
            yield from [Path(entry)] if image_files.has_image_ending(entry.name) else []
        elif Path(entry).resolve() not in seen:  # a link may lead back up
            yield from _images_under(Path(entry), seen)
