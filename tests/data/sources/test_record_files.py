"""Which files become each split's shards."""

import gzip
import re
import shutil

import pytest

from distamp import DistampError
from distamp.data.sources.tfrecord import load_tfrecord
from stand_ins import write_shards


def files_of(source):
    return [source.example(index)[0].decode() for index in range(0, len(source), 2)]


@pytest.mark.parametrize(
    ("train", "test", "unused", "options"),
    [
        ("a-train.tfrecord-00000-of-00002 a-train.tfrecord-00001-of-00002", "a-test.tfrecord-00000-of-00001", "", {}),
        ("train-1-of-2 train-2-of-2", "eval-1-of-1", "", {}),
        ("trainset_1 trainset_2", "devSet_1", "", {}),
        ("train/00-224x224-798.tfrec train/01-224x224-793.tfrec", "val/00-224x224-232.tfrec", "", {}),
        ("train/part-0-of-3 train/part-2-of-3", "val/part-1-of-3", "", {}),
        ("train-2017 train-2019", "testing-2020", "", {}),
        ("cats_train-0-of-1 dogs_train-0-of-2 dogs_train-1-of-2", "val(1)", "", {}),
        ("train-0", "val-0", "test-0", {}),
        ("train-0", "test-0", "val-0", {"test_files": "test-*"}),
        ("train-0-of-4 train-1-of-4", "val-0", "train-3-of-4", {"train_files": "train-[01]-*"}),
        ("fold-0 fold-2", "fold-1", "", {"train_files": "fold-[02]", "test_files": "fold-1"}),
    ],
)
def test_whole_sets_of_shards(tmp_path, train, test, unused, options):
    data = load_tfrecord(write_shards(tmp_path / "r", f"{train} {test} {unused}".split()), **options)
    assert (files_of(data.train), files_of(data.test)) == (train.split(), [test])
    assert data.test_origin == (f"r/{test} (not used: r/{unused})" if unused else f"r/{test}")


@pytest.mark.parametrize(
    ("names", "missing", "options"),
    [
        ("train-00000-of-00003 train-00002-of-00003 val", "train-00001-of-00003", {}),
        ("train-00001-of-00003 train-00002-of-00003 val", "train-00000-of-00003", {}),
        ("train-00000-of-00003 train-00001-of-00003 val", "train-00002-of-00003", {}),
        ("train_1_of_3.tfrecord train_3_of_3.tfrecord val", "train_2_of_3.tfrecord", {}),
        ("train val-0-of-2", "val-1-of-2", {}),
        ("train/a-0-of-2 val/a-0-of-2 val/a-1-of-2", "a-1-of-2", {}),
        ("train-000.tfrecord train-002.tfrecord val", "train-001.tfrecord", {}),
        ("train_2 train_3 val", "train_1", {}),
        ("train/224-0 train/224-2 val/224-0 val/224-1", "224-1", {}),
        ("train00-2071.tfrec train02-2061.tfrec val", "train01-2071.tfrec", {}),
        ("a-0-of-2 b", "a-1-of-2", {"train_files": "a-*", "test_files": "b"}),
    ],
)
def test_a_missing_shard_is_named(tmp_path, names, missing, options):
    with pytest.raises(DistampError, match=f"the shard {missing} is missing"):
        load_tfrecord(write_shards(tmp_path, names.split()), **options)


@pytest.mark.parametrize("options", [{}, {"train_files": "*train*"}])
@pytest.mark.parametrize(
    "stray",
    [
        "train-0 (1).rec",
        "train-0 copy.rec",
        "Copy of train-0.rec",
        "train-0.rec.bak",
        "train-1.rec.tmp",
        "train-0.rec~",
        "train-0.rec.1",
        "train-0 2.rec",
    ],
)
def test_a_stray_file_is_named_whatever_it_holds(tmp_path, stray, options):
    with pytest.raises(DistampError, match=f"{re.escape(stray)} looks like a stray copy"):
        load_tfrecord(write_shards(tmp_path, ["train-0.rec", "val", stray]), **options)


@pytest.mark.parametrize("copy", ["train-1", "train-2", "train_final", "val-0"])
def test_the_same_content_under_two_names_is_refused(tmp_path, copy):
    load_tfrecord(write_shards(tmp_path, ["train-0", "train-1", "val-0"]))
    shutil.copy(tmp_path / "train-0", tmp_path / copy)
    with pytest.raises(DistampError, match=f"{copy} has the same content as .*train-0"):
        load_tfrecord(str(tmp_path))


def test_two_sets_of_shards_are_refused(tmp_path):
    with pytest.raises(DistampError, match="from two different sets of shards"):
        load_tfrecord(write_shards(tmp_path, ["train-0-of-1", "train-0-of-2", "train-1-of-2", "val"]))


@pytest.mark.parametrize("name", ["extra", "trian-1", "validation-0", "eval-0", "train/2020/a", "more.tfrecord.gz"])
def test_records_that_would_be_left_out_are_named(tmp_path, name):
    write_shards(tmp_path, ["train-0", "val-0"])
    (tmp_path / "LICENSE").write_text("no records")
    assert len(load_tfrecord(str(tmp_path)).train) == 2
    write_shards(tmp_path, [name])
    if name.endswith(".gz"):
        (tmp_path / name).write_bytes(gzip.compress((tmp_path / name).read_bytes()))
    with pytest.raises(DistampError, match=f"{name} holds records that would be left out"):
        load_tfrecord(str(tmp_path))


@pytest.mark.parametrize("options", [{}, {"train_files": "train/*/*", "test_files": "val"}])
@pytest.mark.parametrize("link", ["train/a/1", "train/b"])
def test_a_dead_link_is_named(tmp_path, link, options):
    write_shards(tmp_path, ["train/a/0", "val"])
    (tmp_path / link).symlink_to("gone")
    with pytest.raises(DistampError, match=f"{link} is a dead link"):
        load_tfrecord(str(tmp_path), **options)
