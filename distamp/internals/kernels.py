"""TensorFlow's fused update kernels. Keras 3 spells each update as a chain of small ops instead.

Each function here updates all variables, so that what they share enters the graph once.
"""

import types
from collections.abc import Sequence

import keras
import tensorflow as tf

from distamp.internals.layers import tf_variable

Tensors = Sequence[tf.Tensor]
Variables = Sequence[keras.Variable]


def adam(
    optimizer: keras.optimizers.Adam,
    gradients: Tensors,
    variables: Variables,
    rate: tf.Tensor,
    *,
    as_paper: bool = False,
) -> None:
    """Keras and the kernel add epsilon before the bias correction, and the paper after it."""
    beta_1_power, beta_2_power = beta_powers(optimizer)
    epsilon = optimizer.epsilon * (tf.sqrt(1 - beta_2_power) if as_paper else 1.0)
    shared = {"lr": rate, "beta1": optimizer.beta_1, "beta2": optimizer.beta_2, "epsilon": epsilon}
    shared = {name: tf.cast(value, tf.float32) for name, value in shared.items()}
    for gradient, variable in zip(gradients, variables, strict=True):
        index = optimizer._get_variable_index(variable)
        tf.raw_ops.ResourceApplyAdam(
            var=tf_variable(variable).handle,
            m=optimizer._momentums[index].value.handle,
            v=optimizer._velocities[index].value.handle,
            beta1_power=beta_1_power,
            beta2_power=beta_2_power,
            grad=gradient,
            **shared,
        )


def beta_powers(optimizer: keras.optimizers.Adam) -> tuple[tf.Tensor, tf.Tensor]:
    count = tf.cast(optimizer.iterations.value + 1, tf.float32)
    return tf.cast(optimizer.beta_1, tf.float32) ** count, tf.cast(optimizer.beta_2, tf.float32) ** count


def momentum(
    optimizer: keras.optimizers.SGD,
    gradients: Tensors,
    variables: Variables,
    rate: tf.Tensor,
    *,
    rate_in_buffer: bool = True,
) -> None:
    rate, inertia = tf.cast(rate, tf.float32), tf.cast(optimizer.momentum, tf.float32)
    kernel = tf.raw_ops.ResourceApplyKerasMomentum if rate_in_buffer else tf.raw_ops.ResourceApplyMomentum
    for gradient, variable in zip(gradients, variables, strict=True):
        handle = tf_variable(variable).handle
        if optimizer.momentum:
            buffer = optimizer.momentums[optimizer._get_variable_index(variable)].value.handle
            kernel(var=handle, accum=buffer, lr=rate, grad=gradient, momentum=inertia, use_nesterov=optimizer.nesterov)
        else:
            tf.raw_ops.ResourceApplyGradientDescent(var=handle, alpha=rate, delta=gradient)


def decay(optimizer: keras.Optimizer, variables: Variables) -> None:
    """Decoupled from the gradient, and in proportion to the learning rate."""
    if optimizer.weight_decay:
        shrink(list(filter(optimizer._use_weight_decay, variables)), optimizer.learning_rate, optimizer.weight_decay)


def shrink(variables: Variables, rate: tf.Tensor, weight_decay: float) -> None:
    factor = 1 - tf.cast(rate, tf.float32) * weight_decay
    for variable in map(tf_variable, variables):
        variable.assign(tf.multiply(variable, factor), read_value=False)


def use_fused_kernel(optimizer: keras.Optimizer) -> None:
    """Gives a stock SGD, Adam or AdamW the kernel that computes its formula. Subclasses keep their own."""
    if type(optimizer) is keras.optimizers.SGD:
        optimizer._backend_update_step = types.MethodType(momentum, optimizer)
    elif type(optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW) and not optimizer.amsgrad:
        optimizer._backend_update_step = types.MethodType(adam, optimizer)
        optimizer._apply_weight_decay = types.MethodType(decay, optimizer)
