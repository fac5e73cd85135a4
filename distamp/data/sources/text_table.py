"""Texts with their classes, or prompts with their answers, as the rows of a CSV or JSON Lines file."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from distamp.data.source import Array, ArraySource, DataSet
from distamp.errors import DistampError

Rows = Iterator[tuple[int, list[object]]]  # each with the number of its line


def load_labelled_text(
    path: str,
    test_path: str | None = None,
    test_share: float = 0.1,
    split_seed: int = 0,
    input_column: str = "text",
    target_column: str = "label",
) -> DataSet:
    splits, origin = _splits(path, test_path, test_share, split_seed, (input_column, target_column))
    train, test = ([label.strip() for label in rows[:, 1]] for rows in splits)
    classes = sorted({*train} if test_path else {*train, *test})
    if unknown := {*test} - {*classes}:
        raise DistampError(f"{test_path} has the {target_column} {min(unknown)!r}, which {path} lacks")
    if len(classes) < 2:
        raise DistampError(f"{path} has one {target_column} only, {classes[0]!r}")
    spellings: dict[str, str] = {}
    for name in classes:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (other := spellings.setdefault(plain, name)) != name:
            raise DistampError(f"{path} has both {other!r} and {name!r} as a {target_column}; spell them alike")
    numbers = {name: number for number, name in enumerate(classes)}
    sources = [
        ArraySource(rows[:, 0], np.array([numbers[name] for name in labels]))
        for rows, labels in zip(splits, (train, test), strict=True)
    ]
    return DataSet(sources[0], sources[1], len(classes), classes, test_origin=origin)


def load_prompts(
    path: str,
    test_path: str | None = None,
    test_share: float = 0.1,
    split_seed: int = 0,
    input_column: str = "prompt",
    target_column: str = "answer",
) -> DataSet:
    """It has no number of outputs, since the model's vocabulary decides that."""
    (train, test), origin = _splits(path, test_path, test_share, split_seed, (input_column, target_column))
    return DataSet(ArraySource(*train.T), ArraySource(*test.T), 0, test_origin=origin)


def _splits(
    path: str, test_path: str | None, share: float, seed: int, columns: Sequence[str]
) -> tuple[list[Array], str]:
    rows = read_table(path, columns)
    if test_path:
        return [rows, read_table(test_path, columns)], test_path
    if len(rows) < 2:
        raise DistampError(f"{path} has one row, and so none to test on")
    count = min(max(round(len(rows) * share), 1), len(rows) - 1)
    is_test = np.random.RandomState(seed).permutation(len(rows)) < count
    return [rows[~is_test], rows[is_test]], f"{100 * share:g}% of the rows, held out"


def read_table(name: str, columns: Sequence[str]) -> Array:
    """The strings in these columns. Only the first may be empty."""
    path = Path(name).expanduser()
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise DistampError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise DistampError(f"{name} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    read = _json_rows if path.suffix.lower() in (".jsonl", ".ndjson", ".json") else _csv_rows
    rows = []
    for line, values in read(text, name, columns):
        for column, value in zip(columns, values, strict=True):
            if not isinstance(value, str | int) or (column != columns[0] and not str(value).strip()):
                raise DistampError(f"{name}, line {line}: {column} should be text, not {value!r:.40}")
        rows.append([str(value) for value in values])
    if not any(row[0].strip() for row in rows):
        raise DistampError(f"{name} has no rows with a {columns[0]}")
    return np.array(rows, object)


def _json_rows(text: str, name: str, columns: Sequence[str]) -> Rows:
    for line, content in enumerate(text.split("\n"), 1):
        if content.strip():
            try:
                record = json.loads(content)
                yield line, [record[column] for column in columns]
            except ValueError, TypeError, KeyError:
                raise DistampError(
                    f"{name}, line {line}: each line should be one JSON object with {' and '.join(columns)}"
                ) from None


def _csv_rows(text: str, name: str, columns: Sequence[str]) -> Rows:
    """The header is the first line that names the columns, and it shows the delimiter."""
    wanted, stream = [column.casefold() for column in columns], io.StringIO(text)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    for above, content in enumerate(stream, 1):  # noqa: B007
        headers = {d: [cell.strip().casefold() for cell in next(csv.reader([content], delimiter=d))] for d in "\t;,"}
        if fitting := [d for d, header in headers.items() if {*wanted} <= {*header}]:
            break
    else:
        raise DistampError(
            f"{name} has no header with {' and '.join(columns)}, but starts with {text.partition(chr(10))[0]!r:.80}; "
            "set data.input_column and data.target_column"
        )
    header, reader = headers[fitting[0]], csv.reader(stream, delimiter=fitting[0], strict=True)
    if repeated := [column for column in wanted if header.count(column) > 1]:
        raise DistampError(f"{name} has two columns named {repeated[0]}; rename one")
    try:
        for cells in reader:
            line, stripped = above + reader.line_num, [cell.strip().casefold() for cell in cells]
            if any(stripped[len(header) :]):
                raise DistampError(f"{name}, line {line}: has more cells than the header; put its text in quotes")
            if any(stripped) and stripped != header:  # files that were joined repeat their header
                cells += [""] * len(header)
                yield line, [cells[header.index(column)] for column in wanted]
    except csv.Error as error:
        raise DistampError(
            f"{name}, line {above + reader.line_num}: {error}; a quote in a cell is written twice"
        ) from None
