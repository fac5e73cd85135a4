"""One step of SGD on a whole batch by KerasHub's own preprocessing and Keras's own `train_on_batch`."""

import keras
import numpy as np

from distamp.data.sources.presets import load_keras_hub

RATE = 0.1


def without_dropout(model):
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    return model


def plain_classifier(kind, preset, classes, **options):
    return getattr(load_keras_hub().models, kind).from_preset(preset, num_classes=classes, activation=None, **options)


def plain_language_model(preset, rank):
    model = load_keras_hub().models.CausalLM.from_preset(preset)
    model.backbone.enable_lora(rank)
    return model


def answers_batch(model, prompts, answers):
    """KerasHub's tokens of the whole texts, with weights that make Keras's loss the mean over the answers' tokens."""
    preprocessor = model.preprocessor
    preprocessor.sequence_length = 48
    x, y, weights = preprocessor([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)])
    starts = np.array([len(tokens) for tokens in preprocessor.tokenizer(list(prompts))])
    weights = np.asarray(weights) * (np.arange(48) >= starts[:, None])
    model.preprocessor = None
    return x, y, np.float32(weights * weights.size / weights.sum())


def error_of_update(plain, before, after, *batch):
    """How far `after` is from the plain model's step away from `before`, as a share of that step."""
    without_dropout(plain).set_weights(before)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    plain.compile(keras.optimizers.SGD(RATE), loss, weighted_metrics=None, metrics=None, jit_compile=False)
    plain.train_on_batch(*batch)
    triples = [each for v, *each in zip(plain.weights, before, after, plain.get_weights(), strict=True) if v.trainable]
    frozen = [(a, b) for v, a, b in zip(plain.weights, before, after, strict=True) if not v.trainable]
    assert all(np.array_equal(a, b) for a, b in frozen if a.ndim > 1)
    off, moved = (sum(np.sum(np.square(each[i] - each[2], dtype=float)) for each in triples) for i in (1, 0))
    return np.sqrt(off / moved)


class Record:
    """A hook that turns dropout off, and keeps the weights from before and after the run."""

    before = after = None

    def on_start(self, run):
        Record.before = without_dropout(run.model).get_weights()

    def on_end(self, run, record):
        Record.after = run.model.get_weights()


ONE_STEP = {
    "train": {"duration": "1 steps", "sync_batch_norm": True},
    "optimizer": {"name": "sgd", "lr": RATE, "momentum": 0},
    "schedule": {"name": "constant", "warmup": 0},
    "hooks": [{"name": "first_update:Record"}],
}
