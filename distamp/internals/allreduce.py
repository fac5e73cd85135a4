"""Horovod's own op, without the scaling and the generated names that its public call wraps around it."""

import horovod.tensorflow as hvd
import tensorflow as tf


def named_sum(tensor: tf.Tensor, name: str) -> tf.Tensor:
    return hvd.mpi_ops._allreduce(tensor, name=name, op=hvd.Sum, ignore_name_scope=True)
