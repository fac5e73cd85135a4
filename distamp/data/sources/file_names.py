"""What the names in a data folder say: which are clutter, which stand for a split, and which are stray copies."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path

from distamp.errors import DistampError

TEST_NAMES = ("val", "valid", "validation", "test")  # Where several are there, the first is the test set.
TEST_WORDS = (*TEST_NAMES, "eval", "evaluation", "dev", "holdout", "heldout")
NOTES = tuple(".idx .index .json .jsonl .txt .csv .tsv .xml .md .md5 .pdf .py .ipynb .yaml .yml .pbtxt".split())  # noqa: SIM905
_CLUTTER = ("__MACOSX", "@eaDir", "__pycache__", "lost+found", "Thumbs.db", "desktop.ini")
_FILLER = "set|data|dataset|images?|imgs?|pictures|photos|samples|files|split|dir|folder"
_SPLIT_WORD = re.compile(rf"(train|{'|'.join(TEST_WORDS)})(?:ing)?(?:{_FILLER})?")
_COPY_MARKS = (
    r"^copy of ",
    r" ?\((\d+|[^()]*copy[^()]*)\)",  # "x (1)", "x (another copy)"
    r"[ ._-]+(copy( ?\d+)?|bak|backup|old|orig|tmp)(?![a-z])",
    r" \d(?=\.\w+$|$)",  # the Finder's "x 2"
    r"(\.\d|~)$",  # wget's and editors'
)
_COPY_MARK = re.compile("|".join(_COPY_MARKS), re.IGNORECASE)


def listing(folder: str | Path, *, with_dead_links: bool = False) -> list[os.DirEntry[str]]:
    """Without what file managers and notebooks leave behind, and in one order on any system."""
    try:
        entries = [entry for entry in os.scandir(folder) if entry.name[0] != "." and entry.name not in _CLUTTER]
    except OSError as error:
        raise DistampError(f"data.path: cannot list {folder}: {error.strerror}") from None
    for entry in entries:
        if entry.is_symlink() and not (with_dead_links or entry.name.lower().endswith(NOTES)):
            refuse_dead_link(Path(entry))
    return sorted(entries, key=lambda entry: composed(entry.name))


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS writes é as two characters


def refuse_dead_link(path: Path) -> None:
    if os.path.islink(path) and not os.path.exists(path):  # noqa: PTH110, PTH114  (Path's raise on EACCES)
        raise DistampError(f"{path} is a dead link to {path.readlink()}; restore its target, or remove the link")


def split_words(name: str) -> set[str]:
    """Its words that name a split, in their short form: {"train"} for seg_train, TrainingSet and trainimages."""
    return {match[1] for word in _words(name) if (match := _SPLIT_WORD.fullmatch(word))}


def other_words(name: str) -> list[str]:
    """Its words that say something else: none for test_images, and ["tube"] for test_tube."""
    return [word for word in _words(name) if not (_SPLIT_WORD.fullmatch(word) or re.fullmatch(_FILLER, word))]


def _words(name: str) -> list[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall("[a-z]+", re.sub("(h[eo]ld)[ _-]out", r"\1out", spaced))


def copies_among(names: Iterable[str]) -> dict[str, str]:
    """Each name like "x (1)", "x copy" or "x.bak" whose original is there too, with that original."""
    names = set(names)
    originals = {name: _COPY_MARK.sub("", name) for name in names}
    return {name: original for name, original in sorted(originals.items()) if original != name and original in names}


def refuse_same_content(train: Mapping[str, object], test: Mapping[str, object]) -> None:
    """Takes each file's digest by its name. Testing on exactly the training set is no accident, and passes."""
    is_one_set = list(train.values()) == list(test.values())
    seen: dict[object, str] = {}
    for name, digest in train.items() if is_one_set else [*train.items(), *test.items()]:
        if digest in seen:
            raise DistampError(f"{name} has the same content as {seen[digest]}; remove the copy, or restore the file")
        seen[digest] = name
