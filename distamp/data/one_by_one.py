"""Reads the inputs of single examples as evaluation sees them. Unlike in the pipeline, one may fail alone."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distamp.config.schema import Augment
from distamp.data.decoding import Decoder
from distamp.data.source import Array, EncodedImages, read_checked
from distamp.structure import map_leaves


def input_reader(source: Any, augment: Augment) -> Callable[[int], Any]:
    """From an example's index to its inputs. Ask in rising order, since a tf.data pipeline cannot go back."""
    if isinstance(source, EncodedImages):
        return Decoder(source, augment, training=False).decode_one
    if hasattr(source, "read"):
        return lambda index: map_leaves(lambda rows: rows[0], read_checked(source, np.array([index]))[0])
    numbered = source.records.enumerate().map(lambda i, record: (i, source.example(record, None, i)[0]))
    stream = numbered.as_numpy_iterator()
    return lambda index: next(itertools.dropwhile(lambda pair: pair[0] < index, stream))[1]


def stacked(examples: Sequence[Any]) -> Any:
    """One batch, with zeros after those that are shorter than the longest."""

    def stack(*rows: Array) -> Array:
        if isinstance(rows[0], str | bytes):
            return np.array(rows, object)
        largest: Array = np.max([np.shape(row) for row in rows], axis=0)
        return np.stack([np.pad(r, [(0, n) for n in largest - np.shape(r)]) if np.ndim(r) else r for r in rows])

    return map_leaves(stack, *examples)
