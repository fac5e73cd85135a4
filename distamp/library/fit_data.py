"""Makes sure that under `fit` each example is on one rank only."""

import zlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distamp.cluster.collectives import Cluster
from distamp.data.source import Array
from distamp.errors import DistampError
from distamp.internals import trainer
from distamp.library.sharding import shard

KERAS_BATCH_SIZE = 32


def shard_arrays(cluster: Cluster, arguments: dict[str, Any]) -> None:
    """Replaces the arrays among `fit`'s arguments by shards, unless each rank has been given a part of its own."""
    get = arguments.get
    arrays = get("x"), get("y"), get("sample_weight")
    batch_size = get("batch_size") or KERAS_BATCH_SIZE
    if _is_the_same_everywhere(cluster, arrays):
        if get("validation_split") and get("validation_data") is None:
            arrays, arguments["validation_data"] = trainer.train_validation_split(
                arrays, arguments.pop("validation_split")
            )
        x, y, weights = arrays
        if get("class_weight") and weights is None:
            weights = trainer.class_weight_to_sample_weights(y, arguments.pop("class_weight"))
        if get("steps_per_epoch") and not get("batch_size"):
            batch_size = -(-len(tf.nest.flatten(x)[0]) // (arguments["steps_per_epoch"] * cluster.size))
        sharded = shard(_packed(x, y, weights), batch_size, shuffle=bool(get("shuffle", True)))
        arguments.update(x=sharded, y=None, sample_weight=None, batch_size=None)
        arguments["validation_batch_size"] = get("validation_batch_size") or batch_size
    if isinstance(get("validation_data"), tuple | list):
        arrays = keras.utils.unpack_x_y_sample_weight(get("validation_data"))
        if _is_the_same_everywhere(cluster, arrays) and len(tf.nest.flatten(arrays)[0]) >= cluster.size:
            arguments["validation_data"] = shard(
                _packed(*arrays), get("validation_batch_size") or batch_size, shuffle=False
            )


def is_on_all_ranks(cluster: Cluster, batch: Any) -> bool:
    """Whether every rank has these very examples, in this order."""
    return (
        cluster.size > 1
        and len(set(cluster.gather(zlib.crc32(repr([zlib.crc32(rows.data) for rows in _rows(batch)]).encode())))) == 1
    )


def _is_the_same_everywhere(cluster: Cluster, arrays: Any) -> bool:
    are_plain = arrays[0] is not None and trainer.are_arrays(arrays) and all(map(_is_dense, tf.nest.flatten(arrays)))
    if not all(cluster.gather(are_plain)):
        return False
    if cluster.size == 1 or is_on_all_ranks(cluster, arrays):
        return True
    if len(set(cluster.gather(sum(zlib.crc32(row.data) for rows in _rows(arrays) for row in rows)))) == 1:
        raise DistampError(
            "each rank has all examples, in an order of its own; give them one order, and fit will shard them"
        )
    return False


def _is_dense(array: Any) -> bool:
    return array is None or (hasattr(array, "__array__") and not isinstance(array, tf.RaggedTensor))


def _rows(arrays: Any) -> Iterator[Array]:
    """Each array as bytes, with a row for each example."""
    for array in tf.nest.flatten(arrays, expand_composites=True):
        content = np.atleast_1d([] if array is None else array)
        if content.size:
            content = np.array(list(map(repr, content.tolist()))) if content.dtype == object else content
            yield np.ascontiguousarray(content).reshape(len(content), -1).view(np.uint8)


def _packed(x: Any, y: Any, weights: Any) -> Any:
    """As Keras's own adapter would hand them on."""

    def converted(values: Any) -> Any:
        if isinstance(values, dict):
            return {key: converted(value) for key, value in values.items()}
        if isinstance(values, list | tuple):
            return tuple(map(converted, values))
        array = np.asarray(values)
        array = array[:, np.newaxis] if type(values).__name__ == "Series" else array
        return array.astype(keras.config.floatx()) if array.dtype == np.float64 else array

    if weights is not None and not tf.nest.is_nested(weights):
        weights = tf.nest.map_structure(lambda _: weights, y)
    return keras.utils.pack_x_y_sample_weight(*(None if part is None else converted(part) for part in (x, y, weights)))
