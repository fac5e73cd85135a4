"""A generative adversarial network (Goodfellow et al. 2014): two models, two optimizers and two steps.

horovodrun -np 2 python examples/gan.py
"""

import math
from pathlib import Path

import distamp  # isort: skip  (first, since TensorFlow reads its settings as it is imported)

import keras
import tensorflow as tf
from keras import layers


class Config(distamp.Config):
    latents: int = 32


def build_generator(latents, shape):
    stack = [layers.Dense(256, use_bias=False), layers.BatchNormalization(momentum=0.9), layers.LeakyReLU()]
    stack += [layers.Dense(math.prod(shape), "sigmoid"), layers.Reshape(shape)]
    return keras.Sequential([keras.Input((latents,)), *stack], name="generator")


def build_critic(shape):
    stack = [layers.Flatten(), layers.Dense(256), layers.LeakyReLU(), layers.Dropout(0.3), layers.Dense(1)]
    return keras.Sequential([keras.Input(shape), *stack], name="critic")


def train(run):
    config = run.config
    data = distamp.load_data(config.data)
    plan = run.plan(examples=len(data.train))

    generator, critic = build_generator(config.latents, data.input_shape), build_critic(data.input_shape)
    for_generator, for_critic = (
        distamp.DistributedOptimizer(distamp.build_optimizer(config.optimizer, plan)) for _ in range(2)
    )

    def judge(images):
        return tf.cast(critic(images, training=True), tf.float32)

    def fakes_for(batch):
        return generator(tf.random.normal((len(batch.inputs), config.latents)), training=True)

    def critic_loss(batch):
        real, fake = judge(distamp.augment(batch, config.data.augment).inputs), judge(fakes_for(batch))
        return tf.nn.softplus(-real) + tf.nn.softplus(fake), {"real_passed": real > 0, "fakes_passed": fake > 0}

    def generator_loss(batch):
        return tf.nn.softplus(-judge(fakes_for(batch)))

    critic_step = distamp.TrainStep(critic, for_critic, critic_loss)
    generator_step = distamp.TrainStep(generator, for_generator, generator_loss, name="generator")
    run.track(generator=generator, critic=critic, for_generator=for_generator, for_critic=for_critic)

    for batch in run.batches(data.train):
        run.log(critic_step(batch))
        run.log(generator_step(batch))
        if run.is_due("eval"):
            fakes = tf.cast(generator(keras.random.normal((256, config.latents), seed=0)), tf.float32)
            run.report({"variety": tf.reduce_mean(tf.math.reduce_std(fakes, axis=0))})  # near 0 after a collapse


if __name__ == "__main__":
    distamp.main(train, Config, Path(__file__).with_suffix(".yaml"))
