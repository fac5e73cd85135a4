"""`distamp.SaveAndResume`, with stops by real signals."""

import json
import os
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import distamp
import reference
from comparing import bits_of
from distamp import DistampError

RANKS = [2]
IS_SLOW = True
X, Y = reference.examples(45)  # 6 batches of 4 on each rank


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.norm, self.decoder = layers.Dense(3), layers.BatchNormalization(), layers.Dense(X.shape[1])
        self.seeds, self.error = keras.random.SeedGenerator(1337), keras.metrics.Mean(name="error")

    def train_step(self, data):
        with tf.GradientTape() as tape:
            code = self.norm(self.encoder(data[0]), training=True)
            loss = tf.reduce_mean(
                tf.square(self.decoder(code + keras.random.normal(tf.shape(code), seed=self.seeds)) - data[0])
            )
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.error.update_state(loss)
        return {"loss": self.error.result()}


class SignalAt(keras.callbacks.Callback):
    def __init__(self, batch, kind):
        super().__init__()
        self.left, self.kind = batch, kind

    def on_train_batch_begin(self, batch, logs=None):
        self.left -= 1
        if self.left == 0 and distamp.init().rank == 1:
            os.kill(os.getpid(), self.kind)


def fit(run_dir, form, stop=None, kind=signal.SIGUSR1, epochs=4, rows=45):
    """A whole program. Returns its model and its history."""
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(3)]
    model = Autoencoder() if form == "own step" else keras.Sequential(stack)
    optimizer = distamp.DistributedOptimizer(keras.optimizers.Adam(0.02), accumulate=4 if form == "accumulated" else 1)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    distamp.compile(model, optimizer, **{} if form == "own step" else {"loss": loss, "metrics": ["accuracy"]})

    def noisy(x, y):
        return x + tf.random.normal(x.shape, stddev=0.1), y

    data = {"x": X[:rows], "y": Y[:rows], "batch_size": 4}
    if form in ("dataset", "repeated"):
        examples = tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda *_: True)
        data = {"x": distamp.shard(examples, 4, transform=noisy)}
    if form == "repeated":
        data = {"x": data["x"].repeat(), "steps_per_epoch": 5}
    callbacks = [
        distamp.SaveAndResume(run_dir, every="4 steps"),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.7),
        keras.callbacks.EarlyStopping("loss", mode="max", patience=3, restore_best_weights=form == "arrays"),
        keras.callbacks.CSVLogger(f"{run_dir}.csv"),
        *([SignalAt(stop, kind)] if stop else []),
    ]
    return model, model.fit(**data, epochs=epochs, callbacks=callbacks, verbose=0).history


@pytest.mark.parametrize("form", ["arrays", "dataset", "repeated", "accumulated", "own step"])
def test_a_fit_that_is_stopped_ends_as_an_unbroken_one(cluster, shared_path, monkeypatch, form):
    monkeypatch.setenv("DISTAMP_STOP_FILE", str(shared_path / "marker"))
    unbroken, history = fit(shared_path / "unbroken", form)
    for stop, kind in [(9, signal.SIGUSR1), (3, signal.SIGTERM)]:  # in an epoch, and at the end of one
        with pytest.raises(SystemExit) as stopped:
            fit(shared_path / "run", form, stop, kind)
        assert stopped.value.code == 0 and (shared_path / "marker").read_text() == kind.name
        assert json.loads((shared_path / "run/stopped.json").read_text())["reason"] == kind.name
    for _ in range(2):  # the second time, it has finished already
        model, found = fit(shared_path / "run", form)
        assert bits_of(model.weights) == bits_of(unbroken.weights) and found == history
    assert (shared_path / "run.csv").read_text() == (shared_path / "unbroken.csv").read_text()
    assert signal.getsignal(signal.SIGTERM) is not None and not (shared_path / "run/stopped.json").exists()


def test_a_finished_fit_can_be_made_longer_but_not_given_other_data(shared_path):
    fit(shared_path / "run", "dataset", epochs=1)
    assert fit(shared_path / "run", "dataset", epochs=2)[1] == fit(shared_path / "whole", "dataset", epochs=2)[1]
    with pytest.raises(DistampError, match="the data was 45 examples"):
        fit(shared_path / "run", "other", rows=44)


def test_data_in_which_it_cannot_find_its_place_is_refused(cluster, shared_path):
    model = keras.Sequential([layers.Dense(1)])
    distamp.compile(model, "sgd", loss="mse")
    own_part = tf.data.Dataset.from_tensor_slices((X, np.float32(Y))).shard(2, cluster.rank).batch(4)
    with pytest.raises(DistampError, match="can find its place again only in"):
        model.fit(own_part, callbacks=[distamp.SaveAndResume(shared_path)], verbose=0)
