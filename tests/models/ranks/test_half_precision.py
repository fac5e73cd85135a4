"""Every model takes a finite step in each half precision, on one rank."""

import numpy as np
import pytest
import tensorflow as tf

import distamp
from distamp.models import BUILT_INS
from distamp.tasks import Classification
from specs import build

RANKS = [1]
SHAPES = {"alexnet": (63, 63, 3), "gpt": (8,)}
OPTIONS = {"gpt": {"depth": 2, "width": 32, "heads": 2}}


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
@pytest.mark.parametrize("name", [name for name in BUILT_INS if name != "keras_hub"])  # see test_presets.py
def test_a_step(name, mode):
    import keras

    distamp.set_precision(mode)
    shape, random = SHAPES.get(name, (8, 8, 3)), np.random.RandomState(0)
    model = build(shape, 10, name=name, **OPTIONS.get(name, {}))
    x = random.randint(10, size=(4, *shape)) if name == "gpt" else random.rand(4, *shape).astype(np.float32)
    y = random.randint(10, size=x.shape if name == "gpt" else 4)
    assert model.output.dtype == {"fp16": "float16", "bf16": "bfloat16"}[mode]

    def loss(batch):
        return tf.reduce_mean(Classification().loss(tf.cast(model(batch[0], training=True), tf.float32), batch[1]))

    optimizer = distamp.DistributedOptimizer(keras.optimizers.SGD(0.1), loss_scale=128)
    before = model.trainable_weights[0].numpy()
    distamp.TrainStep(model, optimizer, loss, eager=True)((tf.constant(x), tf.constant(y)))  # tracing takes longer
    assert optimizer.skipped_steps.numpy() == 0 and (model.trainable_weights[0].numpy() != before).any()
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
