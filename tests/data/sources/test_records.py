"""TFRecords and `distamp pack`, against TensorFlow's own writer and reader."""

import zlib

import numpy as np
import pytest
import tensorflow as tf

from distamp import DistampError
from distamp.cli.pack import pack
from distamp.data.sources.image_folder import load_image_folder
from distamp.data.sources.tfrecord import load_tfrecord
from launching import ROOT, succeed
from pictures import encoded, evaluated, picture, write_files, write_folder

IMAGES = [encoded(picture(seed)) for seed in range(6)]
LABELS = [0, 1, 2, 2, 1, 0]


def write(path, labels=LABELS, keys=("image/encoded", "image/class/label"), compression=""):
    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for image, label in zip(IMAGES, labels, strict=True):
            kind = "float_list" if np.asarray(label).dtype.kind == "f" else "int64_list"
            features = {keys[0]: {"bytes_list": {"value": [image]}}, keys[1]: {kind: {"value": np.ravel(label)}}}
            features["image/height"] = {"int64_list": {"value": [48]}}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())


def examples_of(source):
    return [source.example(index) for index in range(len(source))]


@pytest.mark.parametrize(
    ("names", "written", "options"),
    [
        (("train-00000-of-00001", "validation-00000-of-00001"), {}, {}),
        (("train/a.tfrecord", "Val/a.tfrecord"), {"labels": np.eye(3, dtype=np.float32)[LABELS]}, {}),
        (("flowers_training.tfrecords", "flowers_test.tfrecords"), {"labels": np.add(LABELS, 1)}, {"label_offset": 1}),
        (("a", "b"), {"keys": "xy"}, {"image_key": "x", "label_key": "y", "train_files": "a*", "test_files": "b"}),
    ],
)
def test_records_as_people_have_them(tmp_path, names, written, options):
    for name in names:
        write(tmp_path / name, **written)
    for clutter in ("._train-00000-of-00001", "train-00000-of-00001.idx"):
        (tmp_path / clutter).write_text("junk")
    data = load_tfrecord(str(tmp_path), size=8, **options)
    assert examples_of(data.train) == examples_of(data.test) == list(zip(IMAGES, LABELS, strict=True))
    assert data.num_outputs == 3 and evaluated(data)[1].tolist() == LABELS


def damaged(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (damaged(lambda content: content[:-9]), "record 5 of .*train-1: it is cut short"),
        (damaged(lambda content: content + b"\0" * 5), "record 6 of .*train-1: it is cut short"),
        (damaged(lambda content: content[:99] + b"??" + content[101:]), "record 0 of .*train-1: it fails its checksum"),
        (damaged(lambda content: b""), "train-1 is empty"),
        (lambda path: write(path, compression="GZIP"), "train-1: the file is compressed.*without compression"),
        (lambda path: write(path, compression="ZLIB"), "train-1: the file is compressed"),
        (lambda path: write(path, keys="xy"), "no image under image/encoded; set data.image_key to one of .*x, y"),
        (lambda path: write(path, [0, 1, 2, -1, 0, 0]), "train-1 has the label -1"),
        (lambda path: write(path, [0.5] * 6), "neither a class nor one-hot"),
    ],
)
def test_a_bad_file_is_named_though_it_was_indexed_before(tmp_path, spoil, message):
    for shift, name in enumerate(("train-0", "train-1", "val-0")):
        write(tmp_path / name, np.roll(LABELS, shift))
    assert len(load_tfrecord(str(tmp_path)).train) == 12
    spoil(tmp_path / "train-1")
    with pytest.raises(DistampError, match=message):
        load_tfrecord(str(tmp_path))


def test_labels_from_1_need_an_offset_and_every_read_is_checked(tmp_path):
    for name in ("train-0", "val-0"):
        write(tmp_path / name, np.add(LABELS, 1))
    with pytest.raises(DistampError, match=r"start at 1 \(in .*train-0\).*data\.label_offset=1"):
        load_tfrecord(str(tmp_path), classes=3)
    data = load_tfrecord(str(tmp_path), size=8, label_offset=0)
    assert data.num_outputs == 4
    damaged(lambda content: content[:-50] + b"??" + content[-48:])(tmp_path / "val-0")
    with pytest.raises(DistampError, match=r"record 5 of .*val-0: it fails its checksum"):
        evaluated(data)


def test_pack_keeps_every_byte_and_tensorflow_reads_the_result(tmp_path):
    folder = load_image_folder(str(write_folder(tmp_path / "images")))
    output = succeed(["distamp", "pack", "images", "my records", "--shard-size", "4"], cwd=tmp_path)
    assert "100%" in output and "'data.path=my records'" in output
    packed = load_tfrecord(str(tmp_path / "my records"))
    assert packed.class_names == folder.class_names
    assert sorted(examples_of(packed.test)) == sorted(examples_of(folder.test))
    assert sorted(examples_of(packed.train)) == sorted(examples_of(folder.train))
    assert examples_of(packed.train) != examples_of(folder.train)

    shards = sorted(map(str, tmp_path.glob("my records/train-*-of-00004")))
    features = [tf.train.Example.FromString(r.numpy()).features.feature for r in tf.data.TFRecordDataset(shards)]
    read = [(f["image/encoded"].bytes_list.value[0], f["image/class/label"].int64_list.value[0]) for f in features]
    assert read == examples_of(packed.train)
    with pytest.raises(DistampError, match="exists already"):
        pack(tmp_path / "images", tmp_path / "my records")


def test_a_packed_file_that_is_cut_between_records_is_named(tmp_path):
    pack(write_folder(tmp_path / "images"), tmp_path / "records")
    first = tmp_path / "records/train-00000-of-00001"
    damaged(lambda content: content[: 16 + int.from_bytes(content[:8], "little")])(first)
    with pytest.raises(DistampError, match=r"train-00000-of-00001 has 1 records, but shards\.json says 15"):
        load_tfrecord(str(tmp_path / "records"))


def test_pack_leaves_out_no_folder_unless_it_is_told_to(tmp_path, capsys):
    images = write_files(write_folder(tmp_path / "images"), {"extra/cat/0.jpg": IMAGES[0]})
    with pytest.raises(DistampError, match=r"extra/ would be left out.*--train-folder=train --test-folder=val"):
        pack(images, tmp_path / "records")
    pack(images, tmp_path / "records", train_folder="train", test_folder="extra")
    assert "test set: images/extra" in capsys.readouterr().out
    assert examples_of(load_tfrecord(str(tmp_path / "records")).test) == [(IMAGES[0], 0)]


def test_the_checksum_covers_every_label_in_order(tmp_path):
    for shift, name in enumerate(("train-0", "train-1", "val-0")):
        write(tmp_path / name, np.roll(LABELS, shift))
    for _ in ("indexing", "from the index"):
        data = load_tfrecord(str(tmp_path))
        for source in (data.train, data.test):
            assert source.labels_checksum == zlib.crc32(source.read(np.arange(len(source)))[1])


def test_a_pack_that_fails_leaves_nothing(tmp_path):
    load_image_folder(str(write_folder(tmp_path / "images")))
    (tmp_path / "elsewhere.jpg").write_bytes(IMAGES[0])
    (tmp_path / "images/val/owl/link.jpg").symlink_to(tmp_path / "elsewhere.jpg")
    load_image_folder(str(tmp_path / "images"))
    (tmp_path / "elsewhere.jpg").unlink()
    with pytest.raises(DistampError, match=r"cannot read .*link\.jpg"):
        pack(tmp_path / "images", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["images"]


def test_packed_data_of_format_1_opens_whole():
    data = load_tfrecord(str(ROOT / "tests/fixtures/packed-1"), size=8)
    assert (len(data.train), data.class_names) == (6, ["cat", "dog", "owl"])
    images, labels = evaluated(data)
    assert sorted(labels) == [0, 1, 2] and images.mean(axis=(1, 2)).argmax(axis=1).tolist() == labels.tolist()
