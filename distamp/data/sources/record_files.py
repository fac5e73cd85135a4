"""Chooses each split's TFRecord files by their names, and refuses a set with a shard missing, spare or left out."""

import collections
import fnmatch
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from distamp.data import image_files
from distamp.data.sources import record_format
from distamp.data.sources.file_names import (
    NOTES,
    TEST_NAMES,
    TEST_WORDS,
    copies_among,
    listing,
    refuse_dead_link,
    split_words,
)
from distamp.errors import DistampError

_SEARCHED_DEPTH = 4  # Files are taken from two levels, and deeper ones are only looked for, to report them.
_N_OF_M = re.compile(r"(\d+)[-_]?of[-_]?(\d+)")
_UNFINISHED = (".tmp", ".temp", ".part", ".partial", ".crdownload", ".bak", "~")


class Shards(NamedTuple):
    train: list[Path]
    test: list[Path]
    test_origin: str


def find_shards(root: Path, train_files: str | None, test_files: str | None) -> Shards:
    files = [] if train_files and test_files else list(_files_under(root))
    words = {path: split_words(str(path.relative_to(root))) for path in files}
    near = [path for path in files if root in path.parents[:2] and not path.name.lower().endswith(NOTES)]

    def split(pattern: str | None, key: str, choices: Sequence[str]) -> list[Path]:
        by_word = ([path for path in near if word in words[path]] for word in choices)
        found = _matching(root, pattern) if pattern else next(filter(None, by_word), [])
        if not found:
            raise DistampError(f"data.path: {root} has no files like {pattern or f'{choices[0]}-*'}; set data.{key}")
        return found

    train, test = split(train_files, "train_files", ["train"]), split(test_files, "test_files", TEST_WORDS)
    if shared := set(train) & set(test):
        raise DistampError(f"{min(shared)} is among both splits' files; set data.train_files and data.test_files")
    _refuse_copies(root, train + test)
    _refuse_gaps(dict.fromkeys(train, train_files) | dict.fromkeys(test, test_files))

    unused = [path for path in sorted(set(files) - {*train, *test}) if _holds_records(path)]
    has_validation = not words.get(test[0], set()).isdisjoint(TEST_NAMES[:-1])
    for path in unused:
        is_for_testing = bool(words[path] - {"train"})
        is_chosen_against = test_files if is_for_testing else train_files
        if not (is_chosen_against or (has_validation and words[path] == {"test"})):
            raise DistampError(
                f"{path} holds records that would be left out; move or rename it, "
                "or choose the files with data.train_files and data.test_files"
            )
    origin = _in_brief(root, test)
    return Shards(train, test, f"{origin} (not used: {_in_brief(root, unused)})" if unused else origin)


def _files_under(folder: Path, depth: int = 1) -> Iterator[Path]:
    for entry in listing(folder):
        if not entry.is_dir():
            if not image_files.has_image_ending(entry.name):
                yield Path(entry)
        elif depth < _SEARCHED_DEPTH:
            yield from _files_under(Path(entry), depth + 1)


def _matching(root: Path, pattern: str) -> list[Path]:
    listing(root)  # It reports a folder that cannot be read, where glob would find nothing.
    for parent in Path(pattern).parents[:-1]:
        for folder in root.glob(str(parent)):
            refuse_dead_link(folder)
    found = sorted(path for path in root.glob(pattern) if not path.name.startswith("."))
    for path in found:
        refuse_dead_link(path)
    return [path for path in found if path.is_file()]


def _holds_records(path: Path) -> bool:
    if path.name.lower().endswith(NOTES) or not path.is_file():
        return False
    if _N_OF_M.search(path.name) or "tfrec" in path.name.lower():  # It may be compressed or damaged.
        return True
    try:
        with path.open("rb") as file:
            return record_format.is_header(file.read(record_format.HEADER_BYTES))
    except OSError as error:
        raise DistampError(f"cannot read {path}: {error.strerror}") from None


def _in_brief(root: Path, paths: Sequence[Path]) -> str:
    first = f"{root.name}/{paths[0].relative_to(root)}"
    return f"{first} and {len(paths) - 1} more" if len(paths) > 1 else first


def _refuse_copies(root: Path, paths: Sequence[Path]) -> None:
    names = [str(path.relative_to(root)) for path in paths]
    for name in [*copies_among(names), *(name for name in names if name.lower().endswith(_UNFINISHED))]:
        raise DistampError(f"{root / name} looks like a stray copy or an unfinished file; remove or rename it")


def _refuse_gaps(patterns: dict[Path, str | None]) -> None:
    """Takes the pattern that chose each file, if one did. A shard that it would not match is not missed."""
    series = collections.defaultdict(list)
    for path in patterns:
        stem, has_total = _N_OF_M.subn(r"#of\2", path.name)
        series[stem if has_total else re.sub(r"\d+", "#", stem)].append(path)
    _refuse_two_totals(series)
    for paths in series.values():
        # One series may be dealt out over train/ and val/, or each folder may number its own.
        folders = collections.defaultdict(list)
        for path in paths:
            folders[path.parent].append(path)
        counters = _counters(paths)
        is_one_series = len({int(match[1]) for match in counters}) == len(paths)
        for group in [paths] if is_one_series else folders.values():
            for name in _missing(_counters(group)):
                wanted = {Path(patterns[path] or "*").name for path in group}
                if any(fnmatch.fnmatchcase(name, pattern) for pattern in wanted):
                    raise DistampError(
                        f"the shard {name} is missing beside {group[0]}; restore it, or to go without it, give "
                        "data.train_files or data.test_files a pattern that does not match its name"
                    )


def _refuse_two_totals(series: dict[str, list[Path]]) -> None:
    """Writing the data again with another number of shards leaves the earlier files in place."""
    seen: dict[Path, Path] = {}
    for stem, (path, *_) in series.items():
        other = seen.setdefault(path.with_name(re.sub(r"#of\d+", "#of", stem)), path)
        if other != path:
            raise DistampError(f"{other} and {path.name} are from two different sets of shards; remove the stale set")


def _counters(paths: Sequence[Path]) -> list[re.Match[str]]:
    """The shard's number in each name: the N of N-of-M, or else the first number that differs between them."""
    if _N_OF_M.search(paths[0].name):
        return [match for path in paths if (match := _N_OF_M.search(path.name))]
    columns = zip(*(re.finditer(r"(\d+)", path.name) for path in paths), strict=False)
    return next((list(column) for column in columns if len({match[1] for match in column}) > 1), [])


def _missing(counters: Sequence[re.Match[str]]) -> Iterator[str]:
    if not counters:
        return
    numbers, example = {int(match[1]) for match in counters}, min(counters, key=lambda match: len(match[1]))
    if example.re is _N_OF_M:
        total = int(example[2])
        expected = range(1, total + 1) if total in numbers and 0 not in numbers else range(total)
    elif max(numbers) <= 4 * len(numbers):
        expected = range(1, max(numbers))
    else:  # Numbers so far apart are dates or sizes, and count no shards.
        return
    before, after = example.string[: example.start(1)], example.string[example.end(1) :]
    yield from (f"{before}{number:0{len(example[1])}d}{after}" for number in expected if number not in numbers)
