"""The columns of `predict`'s output, and writing columns as CSV that is safe in a spreadsheet."""

import contextlib
import csv
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from haiku_models import redaction, stores
from haiku_models.errors import UsageError, printable
from haiku_models.runs import files

Column = Sequence[Any] | np.ndarray
Predictions = Mapping[str, Column]
"""Columns of equal length, by name. None or NaN is an empty cell."""

MISTAKES_SHOWN = 12  # how many of a classifier's surest mistakes its report shows
_FORMULA = re.compile(r"[\t\r]|\s*[=@]|\s*[+-](?![0-9.,]*(?:[eE][+-]?[0-9]+)?%?\s*$)")


@contextlib.contextmanager
def destination(output: str | None) -> Iterator[TextIO]:
    """Opens the file `output`, which is written whole or not at all, or else stdout, as UTF-8."""
    if output is None:
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(encoding="utf-8")
        yield sys.stdout
        return
    stores.require_local("--output", output)
    path = Path(output).expanduser()
    try:
        # A pipe or a device, as /dev/stdout is, must be written to and not replaced.
        special = path.exists() and not path.is_file()
        with (
            path.open("w", encoding="utf-8") if special else files.replacing(path.resolve()) as file
        ):
            yield file
    except OSError as error:
        raise UsageError(f"--output: cannot write {output}: {error.strerror}.") from error


def write_csv(file: TextIO, predictions: Predictions, *, header: bool = True) -> None:
    """Writes a header and the rows. Nothing in them is run by a spreadsheet or a terminal."""
    writer = csv.writer(file, lineterminator="\n")
    if header:
        writer.writerow(map(_cell, predictions))
    lists = (
        each.tolist() if isinstance(each, np.ndarray) else each for each in predictions.values()
    )
    writer.writerows(zip(*(map(_cell, column) for column in lists), strict=True))


def with_notes(
    ids: Column,
    columns: Predictions,
    unreadable: Mapping[int, Sequence[str]] | None = None,
    notes: Mapping[int, Sequence[str]] | None = None,
    kept: Predictions | None = None,
) -> dict[str, Column]:
    """Puts `predict`'s output together.

    Args:
      ids: one for each row.
      columns: the predictions.
      unreadable: by row, why it has no prediction. Its cells are emptied.
      notes: by row, why its prediction deserves less trust.
      kept: the input's columns to copy through.
    """
    unreadable = unreadable or {}
    output: dict[str, Column] = {"id": ids, **columns}
    for name, values in columns.items() if unreadable else ():
        output[name] = [None if row in unreadable else value for row, value in enumerate(values)]
    texts = output["note"] = [""] * len(ids)
    for row, parts in {**(notes or {}), **unreadable}.items():
        texts[row] = redaction.text("; ".join(parts))
    for name, values in (kept or {}).items():
        label = name
        while label in output:
            label = f"input_{label}"
        output[label] = values
    return output


def unguarded(cell: str) -> str:
    """A cell's text without the apostrophe that `write_csv` may have put first."""
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell, 1) else cell


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return printable("'" + value if _FORMULA.match(value) else value)
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.12g}"
    return value
