"""The built-in models as plain Keras. scripts/check_reference_models.py compares two with their public weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from distamp import DistampError
from specs import build

RANDOM = np.random.RandomState(0)
MOBILENET = {"name": "keras.applications:MobileNet", "alpha": 0.25}


@pytest.mark.parametrize(
    ("name", "shape", "outputs", "parameters"),
    [
        ("alexnet", (224, 224, 3), 1000, 61_100_840),
        ("googlenet", (224, 224, 3), 1000, 6_998_552),
        ("resnet20", (32, 32, 3), 10, 269_722),
        ("resnet50", (224, 224, 3), 1000, 25_557_032),
        ("gpt", (1024,), 50_257, 124_439_808),
    ],
)
def test_parameter_counts(name, shape, outputs, parameters):
    with keras.StatelessScope(initialize_variables=False):  # shapes alone
        model = build(shape, outputs, name=name)
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == parameters
    if name == "resnet50":
        norms = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
        zeroed = [norm for norm in norms if isinstance(norm.gamma_initializer, keras.initializers.Zeros)]
        assert len(zeroed) == 16 and {norm.gamma.shape[0] for norm in zeroed} == {256, 512, 1024, 2048}
    keras.backend.clear_session()


def test_gpt_sees_the_past_and_not_the_future():
    model, tokens = build((8,), 11, name="gpt", depth=2, width=16, heads=2), RANDOM.randint(10, size=(1, 8))
    changed = np.where(np.arange(8) == 4, 10, tokens)
    assert (np.abs(model(tokens) - model(changed)).max(axis=(0, 2)) > 0).tolist() == [False] * 4 + [True] * 4


@pytest.mark.parametrize("include_top", [False, True])
def test_an_application_with_its_weights_scaling_and_a_new_head(tmp_path, include_top):
    published = keras.applications.MobileNet((32, 32, 3), 0.25, include_top=include_top, weights=None)
    published.set_weights([RANDOM.uniform(0.5, 1, w.shape) if w.ndim == 1 else w for w in published.get_weights()])
    published.save_weights(tmp_path / "a.weights.h5")
    model = build((32, 32, 3), 7, **MOBILENET, weights=str(tmp_path / "a.weights.h5"), freeze="conv_pw_12_relu")
    assert len(model.trainable_weights) == 2 * 3 + 2  # the last block's two convolutions and norms, and the head

    images = RANDOM.rand(2, 32, 32, 3).astype(np.float32)
    features = keras.Model(published.input, published.get_layer("conv_pw_13_relu").output)(images * 2 - 1)
    expected = model.layers[-1](tf.reduce_mean(features, axis=(1, 2)))
    np.testing.assert_allclose(model(images), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"name": "alexnet"}, "needs images of 63 pixels"),
        ({"name": "gpt"}, "needs rows of tokens"),
        ({"name": "keras.applications:Resnet50"}, "did you mean"),
        ({"name": "keras.applications:Xception"}, "Xception cannot be built: Input size must be at least 71"),
        ({**MOBILENET, "freeze": "conv_pw_12_rel"}, "did you mean conv_pw_12_relu"),
        ({**MOBILENET, "weights": "gone.weights.h5"}, "model.weights: cannot load gone"),
    ],
)
def test_a_model_that_does_not_fit_is_explained(config, message):
    with pytest.raises(DistampError, match=message):
        build((32, 32, 3), 10, **config)
