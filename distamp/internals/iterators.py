"""Takes elements from a tf.data pipeline with little work in Python."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import structure
from tensorflow.python.eager import context
from tensorflow.python.ops import gen_dataset_ops


def elements(dataset: tf.data.Dataset) -> Iterator[Any]:
    """As `iter(dataset)`, which studies the elements' structure anew for each, at a tenth of a small model's step."""
    iterator, pack = iter(dataset), _packer(dataset.element_spec)
    while True:
        try:
            with context.execution_mode(context.SYNC):
                tensors = gen_dataset_ops.iterator_get_next(
                    iterator._iterator_resource, iterator._flat_output_types, iterator._flat_output_shapes
                )
        except tf.errors.OutOfRangeError:
            return
        yield pack(iter(tensors))


def _packer(spec: Any) -> Callable[[Iterator[tf.Tensor]], Any]:
    if isinstance(spec, tf.TensorSpec):
        return next
    if type(spec) is tuple:
        parts = [_packer(part) for part in spec]
        return lambda tensors: tuple([pack(tensors) for pack in parts])
    count = len(structure.get_flat_tensor_specs(spec))
    return lambda tensors: structure.from_compatible_tensor_list(spec, [next(tensors) for _ in range(count)])
