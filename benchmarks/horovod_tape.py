"""A peer: Horovod's DistributedGradientTape with stock Keras, as Horovod's TensorFlow 2 example has it.

It passes `.value` where Horovod wants TensorFlow's variables, without which it does not run under Keras 3. Options:
`xla` compiles the model's passes and the update, and `fp16-wire` compresses the gradients.
"""

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

import keras_peer
import workloads

trial = workloads.Trial.from_command_line()
hvd.init()
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")

model, optimizer = keras_peer.model_and_optimizer(trial)
if trial.precision == "fp16":
    optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
optimizer.build(model.trainable_weights)
is_compressed = trial.precision == "fp16" or "fp16-wire" in trial.options
compression = hvd.Compression.fp16 if is_compressed else hvd.Compression.none
compiled = tf.function(jit_compile=True) if "xla" in trial.options else lambda function: function
batches = iter(keras_peer.batches(trial.workload, trial.data, hvd.rank(), hvd.size()))
loss_of = compiled(lambda x, y: optimizer.scale_loss(keras_peer.loss_of(model, x, y)))
update = compiled(lambda gradients: optimizer.apply(gradients, model.trainable_weights))


@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = loss_of(x, y)
    tape = hvd.DistributedGradientTape(tape, compression=compression, sparse_as_dense=True)
    update(tape.gradient(loss, [variable.value for variable in model.trainable_weights]))
    return loss


hvd.broadcast_variables([variable.value for variable in model.weights], root_rank=0)
trial.time(lambda: step(*next(batches)).numpy(), hvd.rank(), hvd.size())
