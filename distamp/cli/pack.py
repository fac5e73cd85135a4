"""`distamp pack`: an image folder as a few large TFRecord files, which a shared file system serves far faster."""

import concurrent.futures
import json
import math
import re
import shlex
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich.progress import Progress

from distamp.data.source import EncodedImages
from distamp.data.sources import record_format, tfrecord
from distamp.data.sources.image_folder import FILE_READERS, load_image_folder
from distamp.errors import DistampError

_READ_AHEAD = 64


def pack(
    folder: Path, out: Path, shard_size: int = 2000, train_folder: str | None = None, test_folder: str | None = None
) -> None:
    if shard_size < 1:
        raise DistampError(f"--shard-size should be 1 or more, not {shard_size}")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise DistampError(f"{out} exists already; name a new folder")
    try:
        data = load_image_folder(str(folder), train_folder=train_folder, test_folder=test_folder)
    except DistampError as error:  # The same choices are options here, and not config keys.
        message = re.sub(r"data\.(train|test)_folder", r"--\1-folder", str(error))
        raise DistampError(message.replace("data.path", "IMAGE_FOLDER")) from None
    counts = {}
    # Under another name until it is whole, since half of the files would pass for a data set.
    scratch = out.resolve().with_name(f".{uuid.uuid4().hex}.partial")
    try:
        scratch.mkdir(parents=True)
        with Progress() as progress:
            for split, source in (("train", data.train), ("validation", data.test)):
                assert isinstance(source, EncodedImages)
                # Shuffled, so that data.shuffle_block does not give batches of one class.
                order = np.random.RandomState(0).permutation(len(source))
                shards = np.array_split(order, math.ceil(len(order) / shard_size))
                bar = progress.add_task(split, total=len(order))
                for number, indices in enumerate(shards):
                    name = f"{split}-{number:05d}-of-{len(shards):05d}"
                    counts[name] = len(indices)
                    with (scratch / name).open("wb") as file:
                        file.writelines(_records(source, indices.tolist()))
                    progress.advance(bar, len(indices))
        (scratch / tfrecord.CLASS_NAMES).write_text(json.dumps(data.class_names, indent=0) + "\n")
        (scratch / tfrecord.RECORD_COUNTS).write_text(json.dumps(counts, indent=0) + "\n")
        scratch.rename(out.resolve())
    except OSError as error:
        raise DistampError(f"cannot write {out}: {error.strerror}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    print(
        f"packed {len(data.train):,} + {len(data.test):,} images of {data.num_outputs} classes\n"
        f"test set: {data.test_origin}\n"
        f"train with data.name=tfrecord {shlex.quote(f'data.path={out}')}"
    )


def _records(source: EncodedImages, indices: list[int]) -> Iterator[bytes]:
    """Each file's bytes as they are, so that packing changes no pixel."""
    with concurrent.futures.ThreadPoolExecutor(FILE_READERS) as pool:
        for first in range(0, len(indices), _READ_AHEAD):
            for content, label in pool.map(source.example, indices[first : first + _READ_AHEAD]):
                example = record_format.serialize_example({tfrecord.IMAGE_KEY: content, tfrecord.LABEL_KEY: label})
                yield record_format.framed(example)
