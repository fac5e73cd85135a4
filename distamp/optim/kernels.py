"""TensorFlow's fused update kernels. Keras 3 spells each update as a chain of small ops instead."""

import types
from collections.abc import Sequence

import keras
import tensorflow as tf

from distamp.optim.inspection import tf_variable


def adam(
    optimizer: keras.optimizers.Adam,
    gradient: tf.Tensor,
    variable: tf.Variable,
    learning_rate: tf.Tensor,
    epsilon: tf.Tensor | None = None,
) -> None:
    index = optimizer._get_variable_index(variable)
    beta_1_power, beta_2_power = beta_powers(optimizer)
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=optimizer._momentums[index].value.handle,
        v=optimizer._velocities[index].value.handle,
        beta1_power=beta_1_power,
        beta2_power=beta_2_power,
        lr=tf.cast(learning_rate, tf.float32),
        beta1=tf.cast(optimizer.beta_1, tf.float32),
        beta2=tf.cast(optimizer.beta_2, tf.float32),
        epsilon=tf.cast(optimizer.epsilon if epsilon is None else epsilon, tf.float32),
        grad=gradient,
    )


def beta_powers(optimizer: keras.optimizers.Adam) -> tuple[tf.Tensor, tf.Tensor]:
    count = tf.cast(optimizer.iterations.value + 1, tf.float32)
    return tf.cast(optimizer.beta_1, tf.float32) ** count, tf.cast(optimizer.beta_2, tf.float32) ** count


def momentum(
    optimizer: keras.optimizers.SGD,
    gradient: tf.Tensor,
    variable: tf.Variable,
    learning_rate: tf.Tensor,
    rate_in_buffer: bool = True,
) -> None:
    rate = tf.cast(learning_rate, tf.float32)
    if not optimizer.momentum:
        tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=rate, delta=gradient)
        return
    kernel = tf.raw_ops.ResourceApplyKerasMomentum if rate_in_buffer else tf.raw_ops.ResourceApplyMomentum
    kernel(
        var=variable.handle,
        accum=optimizer.momentums[optimizer._get_variable_index(variable)].value.handle,
        lr=rate,
        grad=gradient,
        momentum=tf.cast(optimizer.momentum, tf.float32),
        use_nesterov=optimizer.nesterov,
    )


def decay(variable: tf.Variable, learning_rate: tf.Tensor, weight_decay: float) -> None:
    variable.assign(variable * (1 - tf.cast(learning_rate, tf.float32) * weight_decay))


def _decay_all(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
    for variable in filter(optimizer._use_weight_decay, variables if optimizer.weight_decay else []):
        decay(tf_variable(variable), optimizer.learning_rate, optimizer.weight_decay)


def use_fused_kernel(optimizer: keras.Optimizer) -> None:
    """Gives a stock SGD, Adam or AdamW the kernel that computes its formula. Subclasses keep their own."""
    if type(optimizer) is keras.optimizers.SGD:
        optimizer.update_step = types.MethodType(momentum, optimizer)
    elif type(optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW) and not optimizer.amsgrad:
        optimizer.update_step = types.MethodType(adam, optimizer)
        optimizer._apply_weight_decay = types.MethodType(_decay_all, optimizer)
