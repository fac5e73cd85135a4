"""The peer: Horovod's DistributedGradientTape with stock Keras, as Horovod's TensorFlow 2 example has it.

It passes `.value` where Horovod wants TensorFlow's variables, without which it does not run under Keras 3.
"""

import pkgutil
import time

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

import workloads

workload, precision, arrays, folder = workloads.from_command_line()
hvd.init()
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")
keras.config.set_dtype_policy({"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}[precision])

model = pkgutil.resolve_name(workload.model)(workload.shape, 10)
optimizer = keras.optimizers.AdamW(workloads.LEARNING_RATE, workloads.WEIGHT_DECAY)
optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
if precision == "fp16":
    optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
compression = hvd.Compression.fp16 if precision == "fp16" else hvd.Compression.none
hvd.broadcast_variables([variable.value for variable in model.weights], root_rank=0)
options = tf.data.Options()
options.autotune.enabled = False  # its thread only costs time here
batches = iter(
    tf.data.Dataset.from_tensor_slices(arrays)
    .shard(hvd.size(), hvd.rank())
    .shuffle(workloads.EXAMPLES)
    .repeat()
    .batch(workload.batch, drop_remainder=True)
    .map(lambda x, y: (tf.cast(x, tf.float32) / 255, y))
    .prefetch(2)
    .with_options(options)
)


@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        logits = tf.cast(model(x, training=True), tf.float32)
        loss = optimizer.scale_loss(tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)))
    tape = hvd.DistributedGradientTape(tape, compression=compression)
    optimizer.apply(tape.gradient(loss, [v.value for v in model.trainable_weights]), model.trainable_weights)


step(*next(batches))
started = time.perf_counter()
for _ in range(workload.steps):
    step(*next(batches))
optimizer.iterations.numpy()  # waits for a GPU
if hvd.rank() == 0:
    workloads.report(folder, workload.steps * workload.batch * hvd.size(), time.perf_counter() - started)
