"""A table of texts and their classes or scores, divided into parts."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from haiku_models.data import splits
from haiku_models.data.tables import choose_target
from haiku_models.data.tables import dataset as tables
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.spec import items
from haiku_models.data.tables.table import ReadOptions, Table, loose_name
from haiku_models.data.tables.targets import ClassTarget, Target
from haiku_models.data.text import reading, sources
from haiku_models.data.text.spec import LabelledSpec
from haiku_models.errors import UsageError, counted, listing

logger = logging.getLogger(__name__)

_RECORDS_NAME = re.compile(r"(?i)\.(jsonl?|ndjson|arff)(\.(gz|bz2|xz))?$")


class Part(NamedTuple):
    """N texts, with their rows in their table and their class indices [N] or scores [N, 1]."""

    rows: np.ndarray
    texts: Sequence[str]
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class LabelledTexts:
    """What `load` found. `column` is the texts' name in a header, if there was one."""

    parts: Mapping[str, Part]
    target: Target
    column: str | None
    fingerprints: dict[str, str]


def load(spec: LabelledSpec, target: Target | None = None) -> LabelledTexts:
    """Reads each table that `spec` names, and splits off the parts that it lacks.

    A run that is under way gives the `target` that it has. Otherwise one is fitted.
    """
    paths = sources.by_part(spec.path or "", spec.validation_path, spec.test_path)
    if several := [own for own in paths.values() if len(own) > 1]:
        raise UsageError(f"{spec.path}: expected one table a part, got {listing(several[0])}.")
    own_paths = {f"{part}_path": own[0] for part, own in paths.items() if part != "train"}
    table_spec = dataclasses.replace(spec.table, **own_paths)  # type: ignore[arg-type]
    options = with_column(table_spec.read_options, spec.column)
    found = {part: tables.whole(read_table(own[0], options)) for part, own in paths.items()}

    main = Columns(found["train"], options)
    column, name = _columns(main.table, spec)
    assigned = tables.assign_parts(main, table_spec)
    training = np.flatnonzero(assigned == splits.TRAIN)
    if target is None:
        with_task = dataclasses.replace(table_spec, task=spec.task or _evident_task(main, name))
        target = choose_target.choose_target(main, with_task, [name], training, "standard")
    whole, parts = _labelled(main, column, target), {}
    for index, part in enumerate(splits.PARTS):
        if index and part in found:
            own = Columns(found[part], options, main.conventions)
            names = _columns(own.table, spec)
            if own.table.has_header and main.table.has_header:  # Then the names must agree.
                names = (
                    own.table.column_named("data.column", column),
                    own.table.column_named("data.target", name),
                )
            parts[part] = _labelled(own, names[0], dataclasses.replace(target, names=names[1:]))
        elif part != "test" or spec.test_fraction:
            chosen = np.flatnonzero(assigned[whole.rows] == index)
            texts = [whole.texts[row] for row in chosen.tolist()]
            parts[part] = Part(whole.rows[chosen], texts, whole.labels[chosen])
    for part, loaded in parts.items():
        tables.check_part(table_spec, part, loaded.rows, found.get(part, main.table))
    _describe(parts, column, target, main.table.source)
    digests = {part: table.fingerprint() for part, table in found.items()}
    named = column if main.table.has_header else None
    return LabelledTexts(parts, target, named, sources.fingerprints(digests, spec))


def to_predict(path: str, spec: LabelledSpec, column: str | None) -> tuple[Table, list[str]]:
    """Reads a table with the `column` that training had, or else a file with a text a line."""
    options = dataclasses.replace(spec.table.options_for_new_rows, header=None, expected=())
    lines: list[str] = []
    with contextlib.suppress(UsageError):  # If it is not text, the reader of tables says so.
        documents = reading.documents([path], spec.encoding)
        lines = [line for document in documents for line in reading.lines(*document)]
    if column and lines and loose_name(lines[0]).strip('"') == loose_name(column):
        options = dataclasses.replace(options, delimiter="," if _is_csv(path) else "\t")
    elif lines and not _is_table(path, lines, column):
        frame = pd.DataFrame({column or "text": lines}, dtype="str")
        table = Table(path, frame, False, np.arange(len(lines)) + 1)
        return table, texts_of(table, table.names[0])
    table = read_table(path, with_column(options, column))
    return table, texts_of(table, (column and table.find(column)) or wordiest(table, table.names))


def _evident_task(columns: Columns, name: str) -> str:
    """Texts often have many numbered classes, so only fractions show that a target is scores."""
    if not columns.holds_numbers(name):
        return "classification"
    values = columns.numbers(name).values
    return "regression" if (np.floor(values) < values).any() else "classification"


def _is_csv(path: str) -> bool:
    return ".csv" in Path(path).name.lower()


def _is_table(path: str, lines: Sequence[str], column: str | None) -> bool:
    """Sentences have commas too, so a table shows by its name, its tabs or its header."""
    header = map(loose_name, re.split('[,;|"]', lines[0]))
    has_tabs = 2 * sum("\t" in line.strip() for line in lines) > len(lines)
    is_named = _is_csv(path) or _RECORDS_NAME.search(path) is not None
    return is_named or has_tabs or bool(column and loose_name(column) in header)


def with_column(options: ReadOptions, column: str | None) -> ReadOptions:
    """The options for a table whose cells are prose, in the column of this name."""
    return dataclasses.replace(options, expected=(*options.expected, *items(column)), prose=True)


def texts_of(table: Table, column: str) -> list[str]:
    """A column's cells, each on one line."""
    return [" ".join(text.split()) for text in table.text(column)]


def wordiest(table: Table, among: Sequence[str]) -> str:
    """The column whose cells have the most words, or else the most characters."""

    def length(name: str) -> tuple[int, int]:
        sample = " ".join(table.text(name).head(1000))
        return round(len(sample.split()) / min(len(table), 1000)), len(sample)

    return max(among, key=length)


def _columns(table: Table, spec: LabelledSpec) -> tuple[str, str]:
    """The texts' column, and the classes': by default the only other one, or "label"."""
    names = [name for name in table.names if not name.startswith("Unnamed: ")]
    asked = table.columns_named("data.target", items(spec.target))
    if len(asked) > 1 or len(names) < 2:
        raise UsageError(
            f"{table.source}: expected a column of texts and one target, got "
            f"{listing(asked if len(asked) > 1 else names)}. Check data.target and data.delimiter."
        )
    column = (
        table.column_named("data.column", spec.column)
        if spec.column
        else wordiest(table, [name for name in names if name not in asked])
    )
    others = [name for name in names if name != column]
    likely = [name for name in others if len(others) == 1 or loose_name(name) == "label"]
    (name,) = asked or likely[:1] or choose_target.target_names(table, spec.table)
    if name == column:
        raise UsageError(f"data.target: {name!r} holds the texts. Choose from {listing(others)}.")
    return column, name


def _labelled(columns: Columns, column: str, target: Target) -> Part:
    labels, usable = choose_target.read_target(columns, target)
    table, texts = columns.table, texts_of(columns.table, column)
    has_text = np.array([bool(text) for text in texts])
    if len(empty := np.flatnonzero(usable & ~has_text)):
        count = counted(len(empty), "row")
        logger.warning("%s: dropped %s with no text: %s.", table.source, count, table.locate(empty))
    rows = np.flatnonzero(usable & has_text)
    return Part(rows, [texts[row] for row in rows], labels[rows])


def _describe(parts: Mapping[str, Part], column: str, target: Target, source: str) -> None:
    about = f"Regression of column {target.names[0]!r}"
    if isinstance(target, ClassTarget):
        about = f"Classes of column {target.names[0]!r}: {listing(target.classes)}"
    logger.info(
        "%s: %s texts in column %r. %s.",
        *(source, ", ".join(f"{len(own.rows):,} {part}" for part, own in parts.items()), column),
        about,
    )
    train = set(parts["train"].texts)
    for part, own in list(parts.items())[1:]:
        if repeats := sum(text in train for text in own.texts):
            count = counted(repeats, f"{part} text")
            logger.warning("%s: the training part has copies of %s.", source, count)
