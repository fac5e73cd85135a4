"""Augmentation on the device, against NumPy."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from distamp.batch import Batch, current
from distamp.config.schema import Augment
from distamp.data import augment
from distamp.tasks import Classification, Task

RANDOM = np.random.RandomState(0)
pytestmark = pytest.mark.parametrize("xla", [False, True])


def seen_by_the_model(images, labels, draws, xla, **config):
    """Its inputs, and the loss when its logits are fixed at 0, 1 and 2."""

    def step(batch):
        current.batch = batch  # as a TrainStep does
        batch = augment.augment(batch, Augment(**config))
        loss = Task(Classification()).loss(tf.tile([[0.0, 1.0, 2.0]], [len(images), 1]), batch.targets)
        current.batch = None
        return loss, batch.inputs

    loss, inputs = tf.function(step, jit_compile=xla)(Batch(images, labels, draws=np.float32(draws)))
    return inputs.numpy(), float(loss)


@pytest.mark.parametrize(("flip", "crop"), [(True, 0), (False, 2), (True, 2)])
def test_crop_and_flip(flip, crop, xla):
    side = 2 * crop + 1
    choices = list(itertools.product(range(side), range(side), (0, 1)))
    images = RANDOM.randint(1, 256, size=(len(choices), 5, 7, 3), dtype=np.uint8)
    draws = ((np.array(choices) + 0.999) / [side, side, 2]).astype(np.float32)
    found = tf.function(augment.crop_and_flip, jit_compile=xla)(images, draws, Augment(flip=flip, crop=crop))
    for image, result, (top, left, upright) in zip(images, found.numpy(), choices, strict=True):
        expected = np.pad(image, [(crop, crop), (crop, crop), (0, 0)])[top : top + 5, left : left + 7]
        np.testing.assert_array_equal(result, expected[:, ::-1] if flip and not upright else expected)


@pytest.mark.parametrize("config", [{"flip": True}, {"crop": 2}, {"cutmix": 1}, {"flip": True, "crop": 2, "cutmix": 1}])
def test_what_belongs_to_a_pixel_moves_with_it(config, xla):
    masks = RANDOM.randint(1, 9, (6, 5, 7))
    inputs = {"image": np.uint8(masks[..., None]), "age": np.uint8(np.arange(6))}
    targets = {"mask": masks, "depth": np.float32(masks[..., None] / 2), "label": np.arange(6)}
    batch = Batch(inputs, targets, np.float32(masks + 1), draws=np.float32(RANDOM.rand(6, augment.DRAWS)))
    found = tf.function(lambda batch: augment.augment(batch, Augment(**config)), jit_compile=xla)(batch)
    moved = np.round(found.inputs["image"][..., 0] * 255)
    assert (moved != masks).any() and np.array_equal(found.inputs["age"], np.arange(6))
    np.testing.assert_array_equal(found.targets["mask"], moved)
    np.testing.assert_array_equal(found.targets["depth"][..., 0], moved / 2)
    np.testing.assert_array_equal(
        found.weights["mask"] if isinstance(found.weights, dict) else found.weights, (moved + 1) * (moved > 0)
    )
    if "cutmix" in config:  # a label of the whole image is mixed in the loss
        assert found.partner_share["mask"] is None and found.partner_share["label"].shape == [6]


def test_normalize_then_cutout(xla):
    images, draws = RANDOM.randint(256, size=(2, 6, 8, 3), dtype=np.uint8), np.zeros((2, augment.DRAWS))
    draws[1, 3:5] = 0.5
    normalize = {"mean": [0.1, 0.2, 0.3], "std": 0.5}
    found, _ = seen_by_the_model(images, np.zeros(2, int), draws, xla, cutout=4, normalize=normalize)
    expected = (images / 255 - [0.1, 0.2, 0.3]) / 0.5
    expected[0, :2, :2] = expected[1, 1:5, 2:6] = 0
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("config", [{"mixup": 0.4}, {"cutmix": 1}, {"mixup": 0.4, "cutmix": 1}])
def test_the_loss_is_mixed_in_the_share_that_the_image_is(xla, config):
    labels = np.arange(2001) % 2  # black images of class 0, white ones of class 1, and the last without a partner
    images = np.broadcast_to(np.uint8(255 * labels)[:, None, None, None], (len(labels), 12, 16, 1))
    found, loss = seen_by_the_model(images, labels, RANDOM.rand(len(labels), augment.DRAWS), xla, **config)
    whiteness = found.mean(axis=(1, 2, 3))
    assert loss == pytest.approx(np.log(np.exp([0, 1, 2]).sum()) - whiteness.mean(), abs=1e-4) and whiteness[-1] == 0

    share, is_patch = np.abs(whiteness - labels), np.ptp(found, axis=(1, 2, 3)) == 1
    assert is_patch.mean() == pytest.approx(("cutmix" in config) / len(config), abs=0.04)
    if "cutmix" not in config:
        assert (share.mean(), share.var()) == pytest.approx((0.5, 1 / (8 * 0.4 + 4)), abs=0.02)  # those of Beta
    for patch in np.abs(found - labels[:, None, None, None])[is_patch, ..., 0]:
        assert patch.sum() == patch.any(axis=0).sum() * patch.any(axis=1).sum()  # a rectangle
