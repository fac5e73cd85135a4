"""Which folders become the splits and the classes. A layout is written as a shell would expand it."""

import re
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

from distamp import DistampError
from distamp.data.sources.image_folder import load_image_folder
from pictures import encoded, picture, write_files

PNG = encoded(picture(height=2, width=2), "PNG")


def expand(pattern):
    if not (braces := re.search("{(.*?)}", pattern)):
        return [pattern]
    return [name for part in braces[1].split(",") for name in expand(pattern.replace(braces[0], part, 1))]


@pytest.fixture
def photos(tmp_path):
    def write(layout):
        """Puts two images into each folder. A name with a dot is a file, and one that ends in / an empty folder."""
        root = tmp_path / "photos"
        for name in (name for pattern in layout.split(";") for name in expand(pattern.strip())):
            if name.endswith("/"):
                (root / name).mkdir(parents=True)
            else:
                files = [name] if "." in name else [f"{name}/0.png", f"{name}/1.png"]
                write_files(root, {file: PNG + file.encode() for file in files})
        return root

    return write


def folders_of(source, root):
    """Each image's folder, with its label."""
    indices = range(len(source))
    return [(str(Path(source.name_of(i)).parent.relative_to(root)), source.example(i)[1]) for i in indices]


def twice_each(pattern):
    return [(folder, label) for label, folder in enumerate(expand(pattern)) for _ in range(2)]


@pytest.mark.parametrize(
    ("train", "test", "origin"),
    [
        ("training_set/{cat,dog}", "test_set/{cat,dog}", "test_set"),
        ("training/{cat,dog}", "testing/{cat,dog}", "testing"),
        ("Train/{cat,dog}", "Test/{cat,dog}", "Test"),
        ("TrainingData/{cat,dog}", "Validation Data/{cat,dog}", "Validation Data"),
        ("trainset/{cat,dog}", "valset/{cat,dog}", "valset"),
        ("train_images/{cat,dog}", "test_images/{cat,dog}", "test_images"),
        ("train2017/{cat,dog}", "val2017/{cat,dog}", "val2017"),
        ("train/{cat,dog}", "eval/{cat,dog}", "eval"),
        ("train/{cat,dog}", "dev/{cat,dog}", "dev"),
        ("train/{cat,dog}", "hold-out/{cat,dog}", "hold-out"),
        ("pets_train/{cat,dog}", "final_test/{cat,dog}", "final_test"),
        ("seg_train/seg_train/{cat,dog}", "seg_test/seg_test/{cat,dog}", "seg_test"),
        ("train/train/{cat,dog}", "test/test/{cat,dog}", "test"),
        ("train/images/{cat,dog}", "val/images/{cat,dog}", "val"),
        ("archive/pets/train/{cat,dog}", "archive/pets/val/{cat,dog}", "archive/pets/val"),
        ("training_data/train/{cat,dog}", "training_data/val/{cat,dog}", "training_data/val"),
        ("{cat,dog}/train", "{cat,dog}/test", "*/test"),
        ("pets/{cat,dog}/cat_train", "pets/{cat,dog}/cat_val", "pets/*/cat_val"),
    ],
)
def test_splits_in_every_spelling(photos, train, test, origin):
    root = photos(f"{train}; {test}; README.md")
    for _ in ("scanning", "from the index"):
        data = load_image_folder(str(root))
        assert (data.class_names, data.test_origin) == (["cat", "dog"], f"photos/{origin}")
        assert (folders_of(data.train, root), folders_of(data.test, root)) == (twice_each(train), twice_each(test))


@pytest.mark.parametrize(
    ("layout", "options", "classes"),
    [
        ("{bus,car,train}", {}, "bus car train"),
        ("{beaker,test_tube}", {}, "beaker test_tube"),
        ("{bullet_train,test_tube}", {}, "bullet_train test_tube"),
        ("{bullet,bullet_train}/images", {}, "bullet bullet_train"),
        ("train/{test,train}", {}, "test train"),
        ("{animal/cat,vehicle/car,vehicle/train}", {}, "animal vehicle"),
        ("{cat,dog}/{day,night}", {}, "cat dog"),
        ("{0,1,2}/{0,1}", {}, "0 1 2"),
        ("{car,car_old}", {}, "car car_old"),
        ("pets/{cat,dog}", {}, "cat dog"),
        ("{cat,dog}; annotations/all.csv", {}, "cat dog"),
        ("{invalid,valid}", {"train_folder": "."}, "invalid valid"),
        ("{car,train}/{new,used}", {"train_folder": "."}, "car train"),
    ],
)
def test_classes_that_only_look_like_splits(photos, layout, options, classes):
    root = photos(layout)
    data = load_image_folder(str(root), **options)
    assert (data.class_names, data.test_origin) == (classes.split(), "10% of each class, held out")
    assert len(data.train) + len(data.test) == len(list(root.rglob("*.png")))


@pytest.mark.parametrize(
    ("layout", "options", "origin", "counts"),
    [
        ("{train,val,test}/{a,b}", {}, "photos/val (not used: photos/test)", (4, 4)),
        ("{train,val}/{a,b}; test", {}, "photos/val (not used: photos/test)", (4, 4)),
        ("{a,b}/{train,val,test}", {}, "photos/*/val (not used: photos/*/test)", (4, 4)),
        ("{train,val}/{a,b}; cover.png", {}, "photos/val (not used: photos/cover.png)", (4, 4)),
        ("train/{a,b}; val/a/{day,night}; val/b/", {}, "photos/val", (4, 4)),
        ("{train,val,test}/{a,b}", {"test_folder": "test"}, "photos/test (not used: photos/val)", (4, 4)),
        ("{learn,val}/{a,b}", {"train_folder": "learn"}, "photos/val", (4, 4)),
        ("{learn,check,more}/{a,b}", {"train_folder": "learn", "test_folder": "check"}, "photos/check", (4, 4)),
        ("{a,b}; val/a", {"train_folder": ".", "test_folder": "val"}, "photos/val", (4, 2)),
    ],
)
def test_the_origin_says_which_folder_is_the_test_set(photos, layout, options, origin, counts):
    data = load_image_folder(str(photos(layout)), **options)
    assert (data.class_names, data.test_origin, (len(data.train), len(data.test))) == (["a", "b"], origin, counts)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("{train,val,extra}/{a,b}", "extra/ would be left out.*train_folder=train data.test_folder=val"),
        ("x/{train,val,extra}/{a,b}", "train_folder=x/train data.test_folder=x/val"),
        ("{fold1,fold2}/{train,test}/{a,b}", "fold1 looks like a data set"),
        ("{train,check}/{a,b}", "check/ would be left out"),
        ("{train,train_more,val}/{a,b}", "train_more/ would be left out"),
        ("{train,val,testing}/{a,b}", "testing/ would be left out"),
        ("{train,test1,test2}/{a,b}", "test2/ would be left out"),
        ("{seg_train,seg_test}/{a,b}; seg_pred", "seg_pred/ would be left out"),
        ("{train,val}/{a,b}; {0,1,2,3}.png", "the images that lie directly in"),
        ("{a,b}/{train,test}; a/extra", "a/extra/ would be left out"),
        ("{a,b}/{train,test}; c", "photos/c has a test set but no train/"),
        ("{a,b}; {a,b}/test", "has test/ but no train/"),
        ("{a,b}; testing/{a,b}", "has testing/ but no train/"),
        ("{a,b,testing}", r"has testing/ but no train/.*train_folder=\."),
        ("{a,b,a_test,b_test}", "has a_test/, b_test/ but no train/"),
        ("{a,b}_{train,test}", "would be left out"),
        ("test/{a,b}", "has test/ but no train/"),
        ("{training_set,test_set}", "training_set/0.png is in no class"),
        ("{a,b}; again/{a,b}", "again holds the classes a, b again"),
        ("train/{a,b}; train/val/{a,b}", "val holds the classes a, b again"),
        ("{a,c}; b/", "photos/b holds no file with an image's ending"),
        ("a/{x,y}; b/", "photos/b holds no file"),
        ("{a,c}; b/0.dcm", "photos/b holds no file"),
        ("train/{a,c}; train/b/{.DS_Store,notes.txt}", "train/b holds no file"),
        ("{train,val}/a; train/b; val/b/images.zip", "val/b holds no file"),
        ("train/{a,b}; val/", "val holds no images"),
    ],
)
def test_a_layout_in_doubt_is_refused(photos, layout, message):
    with pytest.raises(DistampError, match=message):
        load_image_folder(str(photos(layout)))


def test_the_test_folder_is_never_trained_on(photos):
    with pytest.raises(DistampError, match=r"data\.test_folder lies in a class"):
        load_image_folder(str(photos("x/{a,b,check/a}")), train_folder=".", test_folder="x/check")


@pytest.mark.parametrize("link", ["train/b", "train/a/more", "val/b", "val", "train"])
def test_a_link_that_dies_is_named(photos, tmp_path, link):
    root = photos("{train,val}/{a,b,c}; train/a/more")
    (root / link).rename(tmp_path / "target")
    (root / link).symlink_to(tmp_path / "target")
    assert len(load_image_folder(str(root)).train) == 8
    shutil.rmtree(tmp_path / "target")
    with pytest.raises(DistampError, match=f"photos/{link} is a dead link"):
        load_image_folder(str(root))


@pytest.mark.parametrize(
    ("original", "copy"),
    [("a", "a copy"), ("a", "a (1)"), ("a", "a.bak"), ("a/0.png", "a/0 - Copy.png"), ("a/0.png", "a/Copy of 0.png")],
)
def test_a_stray_copy_is_named(photos, original, copy):
    root = photos("{a,b}; a/0 (1).png")
    assert len(load_image_folder(str(root)).train) == 3
    (shutil.copy if original.endswith("png") else shutil.copytree)(root / original, root / copy)
    with pytest.raises(DistampError, match=rf"{re.escape(copy)} .* stray copy"):
        load_image_folder(str(root))


@pytest.mark.parametrize("layout", ["{a,b,c}/{x,y}", "train/{a,b,c}; val/{a,c}"])
def test_the_checksum_covers_every_label_in_order(photos, layout):
    data = load_image_folder(str(photos(layout)))
    for source in (data.train, data.test):
        assert source.labels_checksum == zlib.crc32(source.read(np.arange(len(source)))[1])
