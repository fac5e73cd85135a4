"""Horovod's own ops, without the scaling and the generated names that its public calls wrap around them."""

import horovod.tensorflow as hvd
import tensorflow as tf


def named_sum(tensor: tf.Tensor, name: str) -> tf.Tensor:
    return hvd.mpi_ops._allreduce(tensor, name=name, op=hvd.Sum, ignore_name_scope=True)


def named_gather(tensor: tf.Tensor, name: str) -> tf.Tensor:
    return hvd.mpi_ops.allgather(tensor, name=name, ignore_name_scope=True)
