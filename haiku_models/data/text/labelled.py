"""A table of texts and their classes or scores."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from haiku_models import findings
from haiku_models.data.dataset import Dataset
from haiku_models.data.examples import Examples
from haiku_models.data.tables import choose_target
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.options import ReadOptions, items
from haiku_models.data.tables.table import Table, loose_name, whole
from haiku_models.data.tables.targets import Target
from haiku_models.data.text import reading, sources
from haiku_models.data.text.spec import LabelledSpec
from haiku_models.errors import UsageError, listing

logger = findings.logger(__name__)

_RECORDS_NAME = re.compile(r"(?i)\.(jsonl?|ndjson|arff)(\.(gz|bz2|xz))?$")
_EMPTY = "has no text"


class LabelledTexts(Dataset):
    """The examples' inputs are a list of texts, each on one line."""

    NOUN = "text"
    SPEC = LabelledSpec
    EXAMPLE = "--config.data.path=TABLE, with a column of texts and one of classes or scores"
    TAKES_TEXTS = True
    kind = "labelled texts"

    def read(self, path: str, labelled: bool) -> Examples:
        column = self.layout.get("column")
        if not labelled:
            table, texts = to_predict(path, self.spec, column)
        else:
            options = _with_column(self.spec.table.read_options, self.spec.column)
            table = whole(read_table(path, options))
            if column and table.has_header:
                column = table.column_named("data.column", column)
            else:
                column = _columns(table, self.spec)[0]
            texts = _texts_of(table, column)
        errors = {row: _EMPTY for row, text in enumerate(texts) if not text}
        return Examples(
            table.source,
            texts,
            np.arange(len(texts)),
            columns=self.columns_of(table),
            column=column if table.has_header else None,
            fingerprint=table.fingerprint() if labelled else "",
            digests=np.array(texts, object),
            errors=errors | table.broken,
        )

    def paths(self) -> dict[str, str]:
        spec = self.spec
        paths = sources.by_part(spec.path or "", spec.validation_path, spec.test_path)
        for names_of_part in paths.values():
            if len(names_of_part) > 1:
                raise UsageError(
                    f"{spec.path}: expected one table a part, got {listing(names_of_part)}."
                )
        return {part: names_of_part[0] for part, names_of_part in paths.items()}

    def fingerprints(self, files: Mapping[str, Examples]) -> dict[str, str]:
        digests = {part: examples.fingerprint for part, examples in files.items()}
        return sources.fingerprints(digests, self.spec)

    def target_names(self, examples: Examples) -> list[str]:
        return [_columns(examples.table, self.spec)[1]]

    def fit_target(self, examples: Examples, rows: np.ndarray) -> Target:
        columns = examples.columns
        assert columns is not None
        names = self.target_names(examples)
        is_scaled = self.spec.target_transform or self.spec.target_bounds
        task = self.spec.task or ("regression" if is_scaled else _evident_task(columns, names[0]))
        spec = dataclasses.replace(self.spec.table, task=task)
        return choose_target.choose_target(columns, spec, names, rows, "standard")

    def explain(self, error: str) -> str:
        return "there is no text" if error == _EMPTY else error

    def input_columns(self) -> list[list[str]]:
        return [[self.layout["column"] or "text"]]


def to_predict(path: str, spec: LabelledSpec, column: str | None) -> tuple[Table, list[str]]:
    """Reads a table with the `column` that training had, or else a file with a text a line."""
    options = spec.table.options_for_new_listing
    lines: list[str] = []
    with contextlib.suppress(UsageError):  # A file that is not text may be a table.
        documents = reading.documents([path], spec.encoding)
        lines = [line for document in documents for line in reading.lines(*document)]
    if column and lines and loose_name(lines[0]).strip('"') == loose_name(column):
        options = dataclasses.replace(options, delimiter="," if _is_csv(path) else "\t")
    elif lines and not _is_table(path, lines, column):
        frame = pd.DataFrame({column or "text": lines}, dtype="str")
        table = Table(path, frame, False, np.arange(len(lines)) + 1)
        return table, _texts_of(table, table.names[0])
    table = read_table(path, _with_column(options, column))
    return table, _texts_of(table, (column and table.find(column)) or _wordiest(table, table.names))


def _evident_task(columns: Columns, name: str) -> str:
    """Texts often have many numbered classes, so whole numbers are classes if they can be."""
    if not columns.holds_numbers(name):
        return "classification"
    values = columns.numbers(name).values
    distinct = np.unique(values[~np.isnan(values)])
    if (distinct % 1).any():
        return "regression"
    is_named = loose_name(name) in choose_target.CLASS_NAMES
    if is_named or len(distinct) <= 2:
        return "classification"
    counts_up = distinct[0] in (0, 1) and distinct[-1] <= len(distinct) < len(values) / 2
    if len(distinct) > choose_target.FEW_VALUES and not counts_up:
        return "regression"
    logger.info("%r is read as numbered classes. For scores, set data.task=regression.", name)
    return "classification"


def _is_csv(path: str) -> bool:
    return ".csv" in path.rpartition("/")[2].lower()


def _is_table(path: str, lines: Sequence[str], column: str | None) -> bool:
    """Sentences have commas too, so a table is recognised by its name, its tabs or its header."""
    header = map(loose_name, re.split('[,;|"]', lines[0]))
    has_tabs = 2 * sum("\t" in line.strip() for line in lines) > len(lines)
    is_named = _is_csv(path) or _RECORDS_NAME.search(path) is not None
    return is_named or has_tabs or bool(column and loose_name(column) in header)


def _with_column(options: ReadOptions, column: str | None) -> ReadOptions:
    """The options for a table whose cells are prose, in the column of this name."""
    return dataclasses.replace(options, expected=(*options.expected, *items(column)), prose=True)


def _texts_of(table: Table, column: str) -> list[str]:
    """A column's cells, each on one line."""
    return [" ".join(text.split()) for text in table.text(column)]


def _wordiest(table: Table, among: Sequence[str]) -> str:
    """The column whose cells have the most words, or else the most characters."""

    def length(name: str) -> tuple[int, int]:
        sample = " ".join(table.text(name).head(1000))
        return round(len(sample.split()) / min(len(table), 1000)), len(sample)

    return max(among, key=length)


def _columns(table: Table, spec: LabelledSpec) -> tuple[str, str]:
    """The text column and the target column: by default the only other column, or "label"."""
    weighting = {*map(table.find, filter(None, (spec.weight, spec.exposure)))}
    names = [n for n in table.names if not n.startswith("Unnamed: ") and n not in weighting]
    asked = table.columns_named("data.target", items(spec.target))
    if len(asked) > 1 or len(names) < 2:
        raise UsageError(
            f"{table.source}: expected a column of texts and one target, got "
            f"{listing(asked if len(asked) > 1 else names)}. Check data.target and data.delimiter."
        )
    column = (
        table.column_named("data.column", spec.column)
        if spec.column
        else _wordiest(table, [name for name in names if name not in asked])
    )
    others = [name for name in names if name != column]
    likely = [name for name in others if len(others) == 1 or loose_name(name) == "label"]
    (name,) = asked or likely[:1] or choose_target.target_names(table, spec.table)
    if name == column:
        raise UsageError(f"data.target: {name!r} holds the texts. Choose from {listing(others)}.")
    return column, name
