"""A peer: Keras on JAX, in one process that has all the cores and the whole global batch. Its option is the ranks."""

import keras
from keras import layers, ops

import keras_peer
import workloads


class Gpt(keras.Model):
    """The layers of keras_models.gpt, whose own attention and GELU are written in TensorFlow."""

    def __init__(self, input_shape, num_outputs, depth=4, width=256, heads=4):
        super().__init__()
        self.heads, self.norm = heads, layers.LayerNormalization(epsilon=1e-5)
        self.tokens, self.positions = (self.add_weight((rows, width), "normal") for rows in (num_outputs, *input_shape))

        def normed(*stack):
            return keras.Sequential([layers.LayerNormalization(epsilon=1e-5), *stack])

        self.before = [normed(layers.Dense(3 * width)) for _ in range(depth)]
        self.after = [layers.Dense(width) for _ in range(depth)]
        self.feed_forward = [normed(layers.Dense(4 * width, ops.gelu), layers.Dense(width)) for _ in range(depth)]

    def call(self, x):
        x = ops.take(self.tokens, x, axis=0) + self.positions
        for before, after, feed_forward in zip(self.before, self.after, self.feed_forward, strict=True):
            by_head = ops.unstack(ops.reshape(before(x), (*x.shape[:2], 3, self.heads, -1)), axis=2)
            x += after(ops.reshape(ops.dot_product_attention(*by_head, is_causal=True), x.shape))
            x += feed_forward(x)
        return ops.einsum("btw,vw->btv", self.norm(x), self.tokens)


trial = workloads.Trial.from_command_line()
workload = trial.workload._replace(batch=trial.workload.batch * int(trial.options[0]))
model, optimizer = keras_peer.model_and_optimizer(trial, Gpt if trial.name == "gpt" else None)
model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=True)
clock = workloads.Clock(trial.result, workload.steps)


def tick(batch, logs):
    float(logs["loss"])  # JAX returns before the step is done
    clock.tick(0, workload.batch)


model.fit(
    keras_peer.batches(workload, trial.data, scaled=True),
    steps_per_epoch=workloads.WARM_UP_STEPS + workload.steps,
    callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=tick)],
    shuffle=False,
    verbose=0,
)
