"""Finds the splits and the classes in a folder of images. What is in doubt, or would be left out, is an error."""

import collections
import dataclasses
import filecmp
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distamp.data import image_files
from distamp.data.sources.cache import Index, cached_index, stamp_of
from distamp.data.sources.file_names import NOTES, TEST_NAMES, composed, copies_among, listing, other_words, split_words
from distamp.errors import DistampError

MAX_DEPTH = 20
_PREVIEWS = 3  # So many images beside the splits are taken for illustrations, and more for data.
_AS_CLASSES = "If the folders in data.path are all classes, set data.train_folder=."

Classes = list[tuple[str, str]]  # each one's name and folder


class Layout(NamedTuple):
    train: Classes
    test: Classes  # empty if it is to be held out
    test_origin: str
    unused: list[str]


@dataclasses.dataclass
class _Tree:
    path: Path
    folders: list[_Tree]
    images: list[Path]  # the first few that lie directly in it
    other_files: set[str]  # at any depth: "notes", "unknown", both or neither
    has_images: bool  # at any depth

    @property
    def name(self) -> str:
        return composed(self.path.name)

    @property
    def filled(self) -> list[_Tree]:
        return [folder for folder in self.folders if folder.has_images]

    @property
    def is_notes(self) -> bool:
        return not self.has_images and self.other_files == {"notes"}


_Named = list[tuple[str, _Tree]]  # each class's name and folder


def find_layout(root: Path, train_folder: str | None, test_folder: str | None) -> Layout:
    def build() -> Index:
        stamps: dict[str, list[int]] = {}
        train, test = (_walk(root / name, stamps) if name else None for name in (train_folder, test_folder))
        layout = _layout(root, train, test, stamps)
        return Index(np.empty(0), layout._asdict(), stamps)

    return Layout(**cached_index(("folder_layout", str(root), train_folder, test_folder), build).facts)


def _walk(path: Path, stamps: dict[str, list[int]], depth: int = 0) -> _Tree:
    if depth > MAX_DEPTH + 1:
        raise DistampError(f"{path} is more than {MAX_DEPTH} folders deep; does a link lead back up?")
    if path.is_dir():
        stamps[str(path)] = stamp_of(path)
    folders, other_files = [], set()
    images: list[Path] = []
    for entry in listing(path):
        if entry.is_dir():
            folders.append(_walk(Path(entry), stamps, depth + 1))
            other_files |= folders[-1].other_files
        elif not image_files.has_image_ending(entry.name):
            other_files.add("notes" if entry.name.lower().endswith(NOTES) else "unknown")
        elif len(images) <= _PREVIEWS:
            images.append(Path(entry))
    has_images = bool(images) or any(folder.has_images for folder in folders)
    return _Tree(path, folders, images, other_files, has_images)


def _layout(root: Path, train: _Tree | None, test: _Tree | None, stamps: dict[str, list[int]]) -> Layout:
    """`train` and `test` are the folders that the config names."""
    is_named = train is not None
    unused: list[Path] = []
    if not (train and (test or train.path == root)):
        top = _walk(root, stamps)
        if not (train or test):
            top, unused = _unwrapped(top)
        if train or test or _splits_in(top):
            train, test, beside = _choose(top, train, test, root)
            unused += beside
        else:
            train = top
    assert train
    if test and train.path in test.path.parents:
        if test.path.parent != train.path:
            raise DistampError(f"data.test_folder lies in a class of {train.path}; correct data.train_folder")
        train.folders = [folder for folder in train.folders if folder.path != test.path]
    is_top = train.path == root or not split_words(train.name)
    train, previews = _unwrapped(train)
    classes = _classes_in(train, notes_allowed=is_top)

    pairs = [(folder.name, folder) for folder in classes]
    test_pairs = _test_classes(test, train) if test else []
    origins = {_short(test.path, root)} if test else set()
    if not is_named:
        _refuse_nested_data_set(classes)
        if not test and any(_test_splits_in(folder) for folder in classes):  # as in cat/train and cat/test
            pairs, test_pairs, beside = _splits_inside(classes)
            origins = {_short(train.path / "*" / inner.name, root) for _, inner in test_pairs}
            unused += [train.path / "*" / path.name for path in beside]
    return Layout(
        [(name, str(folder.path)) for name, folder in pairs],
        [(name, str(folder.path)) for name, folder in test_pairs],
        " and ".join(sorted(origins)),
        sorted({_short(path, root) for path in unused + previews}),
    )


def _short(path: Path, root: Path) -> str:
    return str(path.relative_to(root.parent))


def _unwrapped(tree: _Tree, classes: Sequence[str] = ()) -> tuple[_Tree, list[Path]]:
    """Goes into a folder that only wraps others, as unpacking an archive leaves it. Also gives the images passed."""
    folders = [folder for folder in tree.folders if not folder.is_notes]
    if len(folders) != 1 or not folders[0].filled or folders[0].name in classes or len(tree.images) > _PREVIEWS:
        return tree, []
    inner_splits = [split for split in _splits_in(folders[0]) if not split.images]
    if _splits_in(tree) and not split_words(tree.name) and len(inner_splits) < 2:
        return tree, []  # It is a split on its own, and no wrapper.
    inner, previews = _unwrapped(folders[0], classes)
    return inner, tree.images + previews


def _splits_in(tree: _Tree) -> list[_Tree]:
    """A name like test_tube is a class, unless the folder holds classes or has a twin like train_tube."""
    folders = [folder for folder in tree.folders if folder.has_images or folder.name.lower() in ("train", *TEST_NAMES)]
    twins = collections.defaultdict(list)
    for folder in folders:
        twins[tuple(other_words(folder.name))].append(split_words(folder.name))
    splits = []
    for folder in folders:
        if words := split_words(folder.name):
            rest = tuple(other_words(folder.name))
            # cat_test beside cat is a split, but bullet_train beside bullet is not.
            has_twin = any(twin != words and (twin or "train" not in words) for twin in twins[rest])
            if not rest or has_twin or (len(folder.filled) > 1 and not folder.images):
                splits.append(folder)
    is_vehicle = len(splits) == 1 and splits[0].name.lower() == "train" and not splits[0].filled and len(folders) > 2
    return [] if is_vehicle else splits


def _test_splits_in(tree: _Tree) -> list[_Tree]:
    return [split for split in _splits_in(tree) if "train" not in split_words(split.name)]


def _choose(
    top: _Tree, train: _Tree | None, test: _Tree | None, root: Path | None
) -> tuple[_Tree, _Tree | None, list[Path]]:
    """Completes the two splits from the folders in `top`, and also gives what is knowingly left unused.

    `root` is what the config's keys are relative to, and None inside a class, where they cannot choose.
    """
    named = [tree.path for tree in (train, test) if tree]
    free = [folder for folder in top.folders if not any(path.is_relative_to(folder.path) for path in named)]
    splits = [split for split in _splits_in(top) if split in free]
    trains = [split for split in splits if "train" in split_words(split.name)]
    tests = spare = [split for split in splits if split not in trains]
    train = train or min(trains, key=lambda split: len(split.name), default=None)
    if not train:
        names = ", ".join(f"{split.name}/" for split in tests) or "a test set"
        fix = "rename the training images' folder, or name it in data.train_folder" if root else "add one to each class"
        raise DistampError(f"data.path: {top.path} has {names} but no train/ beside it; {fix}. {_AS_CLASSES}")
    if not test:
        spare = [split for name in TEST_NAMES for split in tests if split.name.lower() == name]
        test = next(iter(spare + tests), None)
    beside = [folder for folder in free if folder.has_images and folder not in (train, test)]
    lost = [f"{folder.path}/" for folder in beside if folder not in spare]
    if len(top.images) > _PREVIEWS:
        lost.append(f"the images that lie directly in {top.path}")
    if lost:
        fix = "move those images"
        if root:
            keys = [tree.path.relative_to(root) if tree else "NAME" for tree in (train, test)]
            fix += f", or name both splits, as in data.train_folder={keys[0]} data.test_folder={keys[1]}"
        raise DistampError(
            f"data.path: {', '.join(lost[:5])} would be left out, beside {train.name}/; {fix}. {_AS_CLASSES}"
        )
    return train, test, [folder.path for folder in beside] + top.images


def _splits_inside(classes: Sequence[_Tree]) -> tuple[_Named, _Named, list[Path]]:
    trains, tests, unused = [], [], []
    for folder in classes:
        train, test, beside = _choose(folder, None, None, root=None)
        if len(train.filled) > 1 and not train.images:  # as in fold1/train/cat
            raise DistampError(f"{folder.path} looks like a data set, and no class; set data.path to it. {_AS_CLASSES}")
        trains.append((folder.name, train))
        if test:
            tests.append((folder.name, test))
        unused += beside
    return trains, tests, unused


def _classes_in(tree: _Tree, *, notes_allowed: bool, may_be_empty: Sequence[str] = ()) -> list[_Tree]:
    if tree.images:
        raise DistampError(f"{tree.images[0]} is in no class; move each image into a folder named for its class")
    if not tree.has_images:
        raise DistampError(f"data.path: {tree.path} holds no images; it should have a folder of them for each class")
    for folder in tree.folders:
        is_lacking = folder.name in may_be_empty and "unknown" not in folder.other_files
        if not (folder.has_images or is_lacking or (notes_allowed and folder.is_notes)):
            raise DistampError(
                f"{folder.path} holds no file with an image's ending, so its class would be lost; "
                "restore its images, or move the folder away"
            )
    for copy, original in copies_among(folder.name for folder in tree.filled).items():
        if _share_a_file(tree.path / copy, tree.path / original):
            raise DistampError(f"{tree.path / copy} looks like a stray copy of the class {original}; move it away")
    return tree.filled


def _share_a_file(folder: Path, other: Path) -> bool:
    pairs = ((path, other / path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file())
    return any(twin.is_file() and filecmp.cmp(path, twin, shallow=False) for path, twin in pairs)


def _test_classes(test: _Tree, train: _Tree) -> _Named:
    names = [folder.name for folder in train.filled]
    classes = _classes_in(_unwrapped(test, names)[0], notes_allowed=True, may_be_empty=names)
    if unknown := sorted({folder.name for folder in classes}.difference(names)):
        raise DistampError(f"{test.path} has the class {unknown[0]}, which {train.path} lacks; rename or remove it")
    return [(folder.name, folder) for folder in classes]


def _refuse_nested_data_set(classes: Sequence[_Tree]) -> None:
    """Some archives hold their classes twice, once at the top and once more in a folder beside them."""
    plain = {folder.name for folder in classes if folder.images}
    for folder in classes:
        inner = {tree.name for tree in folder.filled}
        if len(inner) > 1 and inner <= plain and not folder.images:
            raise DistampError(
                f"{folder.path} holds the classes {', '.join(sorted(inner)[:3])} again, and would be a class itself; "
                "move it away. If it is a class, name the folder of the classes in data.train_folder"
            )
