"""Records with features of the user's own."""

import sys
import types

import numpy as np
import pytest
import tensorflow as tf

from distamp import DistampError
from distamp.config.schema import Tfrecord
from distamp.data.sources.tfrecord import load_tfrecord
from pictures import evaluated

FEATURES = {
    "x": tf.io.FixedLenFeature([2], tf.float32),
    "tokens": tf.io.VarLenFeature(tf.int64),
    "y": tf.io.FixedLenFeature([], tf.int64),
}


def record(number, width=2):
    features = {
        "x": {"float_list": {"value": [number / 2] * width}},
        "tokens": {"int64_list": {"value": range(number % 4)}},
        "y": {"int64_list": {"value": [number % 3]}},
    }
    return tf.train.Example(features={"feature": features}).SerializeToString()


def write(path, records):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for message in records:
            writer.write(message)


@pytest.fixture
def load(tmp_path, monkeypatch):
    for first, name in ((0, "train-0"), (5, "train-1"), (10, "val-0")):
        write(tmp_path / name, map(record, range(first, first + 5)))

    def load(function, **options):
        monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(parse=function))
        config = Tfrecord(**{"name": "tfrecord", "path": str(tmp_path), "parse": "mine:parse", "outputs": 3} | options)
        return load_tfrecord(**config.options("augment"))

    return load


def plain(message):
    features = tf.io.parse_single_example(message, FEATURES)
    return features["x"], features["y"]


def plain_in_numpy(message):
    features = tf.train.Example.FromString(message).features.feature
    return np.reshape(features["x"].float_list.value, 2), features["y"].int64_list.value[0]


def nested(message):
    features = tf.io.parse_single_example(message, FEATURES)
    weight = 2.0 if features["y"] == 0 else 1.0
    return {"x": features["x"], "tokens": features["tokens"]}, (features["y"], features["x"][0]), weight


def nested_in_numpy(message):
    x, y = plain_in_numpy(message)
    tokens = list(tf.train.Example.FromString(message).features.feature["tokens"].int64_list.value)
    inputs = {"x": x, "tokens": tokens} if y else {"tokens": tokens, "x": x}
    return inputs, (y, x[0]), 2.0 if y == 0 else 1.0


@pytest.mark.parametrize("function", [plain, plain_in_numpy])
def test_parsed_records_go_through_the_pipeline(load, function):
    data = load(function)
    inputs, targets = evaluated(data)
    assert (len(data.train), data.num_outputs, inputs.dtype) == (10, 3, np.float32)
    assert (inputs.tolist(), targets.tolist()) == ([[n / 2] * 2 for n in range(10, 15)], [1, 2, 0, 1, 2])


@pytest.mark.parametrize("function", [nested, nested_in_numpy])
def test_structures_and_lengths(load, function):
    source = load(function).train
    inputs, (labels, values), weights = source.read(np.array([7, 0, 2]))
    np.testing.assert_array_equal(inputs["x"], np.float32([[3.5, 3.5], [0, 0], [1, 1]]), strict=True)
    np.testing.assert_array_equal(labels, np.int64([1, 0, 2]), strict=True)
    np.testing.assert_array_equal(values, np.float32([3.5, 0, 1]), strict=True)
    np.testing.assert_array_equal(weights, np.float32([1, 2, 1]), strict=True)
    assert [(row.dtype, row.tolist()) for row in inputs["tokens"]] == [
        (np.int64, row) for row in ([0, 1, 2], [], [0, 1])
    ]
    np.testing.assert_array_equal(source.read(np.array([2, 6]))[0]["tokens"], np.int64([[0, 1]] * 2), strict=True)


def test_a_parser_in_tensorflow_is_traced_once(load):
    calls = []
    data = load(lambda message: calls.append(message) or plain(message))
    for count in (1, 3, 10):
        assert data.train.read(np.arange(count))[1].tolist() == [number % 3 for number in range(count)]
    assert len(calls) == 2  # once on the first record, and once to trace it


@pytest.mark.parametrize(("function", "cause"), [(plain, "Key: x"), (plain_in_numpy, "cannot reshape")])
@pytest.mark.parametrize(("file", "place"), [("train-0", 0), ("train-1", 3)])
def test_an_error_names_the_record(load, tmp_path, function, cause, file, place):
    write(tmp_path / file, [record(20 + number, width=3 if number == place else 2) for number in range(5)])
    with pytest.raises(DistampError, match=rf"data\.parse fails on record {place} of .*{file}: .*{cause}"):
        load(function).train.read(np.arange(10))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda message: tf.io.parse_single_example(message, FEATURES), {}, r"should return \(inputs, targets\)"),
        (lambda message: (plain(message)[0] + tf.random.normal([2]), 0), {}, "draws random numbers"),
        (plain, {"outputs": None}, r"needs data\.outputs"),
        (plain, {"label_offset": 1}, "reads the features itself"),
        (plain, {"parse": "mine:prase"}, r"data\.parse: mine has no prase"),
        (plain, {"parse": "mine.parse"}, "should be an import path"),
        (plain, {"parse": None}, r"data\.outputs goes with data\.parse"),
    ],
)
def test_a_parser_that_cannot_work_is_refused(load, function, options, message):
    with pytest.raises(DistampError, match=message):
        load(function, **options).train.read(np.arange(2))


def test_the_checksum_covers_every_record(load, tmp_path):
    before = load(plain).train.labels_checksum
    write(tmp_path / "train-1", map(record, [5, 6, 7, 9, 8]))
    assert load(plain).train.labels_checksum != before
