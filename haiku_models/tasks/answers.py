"""`predict`'s rows: one for each example, readable or not."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from haiku_models.data.dataset import Dataset
from haiku_models.data.examples import Examples
from haiku_models.data.tables.numeric import Numeric
from haiku_models.errors import UsageError
from haiku_models.runs.predictions import Column, Predictions, with_notes
from haiku_models.tasks.encoder import Encoder


def of(
    examples: Examples,
    keep: Sequence[str],
    dataset: Dataset,
    encoder: Encoder,
    columns_of: Callable[[Any, np.ndarray | None], Predictions],
    column_names: Callable[[], Sequence[str]],
) -> Predictions:
    """Predicts for the readable examples, and gives each unreadable example a note.

    Args:
      examples: what `dataset` read.
      keep: the input columns to copy through.
      dataset: explains why an example is unreadable.
      encoder: encodes the inputs, and may add notes.
      columns_of: maps encoded inputs and any exposure to their predictions.
      column_names: returns the predictions' column names, for when no example is readable.
    """
    kept = _kept_columns(examples, keep, dataset.NOUN)
    readable = examples.is_readable
    usable = examples.take(readable)
    indices = np.flatnonzero(readable)
    notes = {index: [*parts] for index, parts in _by_index(examples, examples.notes).items()}
    predicted: Predictions
    if len(usable):
        encoded = encoder.encode(usable.inputs)
        predicted = columns_of(encoded, usable.exposure)
        for place, encoder_notes in encoder.notes(encoded).items():
            notes.setdefault(int(indices[place]), []).extend(encoder_notes)
    else:
        predicted = dict.fromkeys(column_names(), ())
    if len(usable) < len(examples):
        predicted = {name: _scattered(x, indices, len(examples)) for name, x in predicted.items()}
    # Only now are all errors known: an image is not decoded until it is needed.
    errors = _by_index(examples, examples.errors)
    unreadable = {index: [dataset.explain(error)] for index, error in errors.items()}
    return with_notes(examples.ids, predicted, unreadable, notes, kept)


def of_numbers(rows: Numeric, columns: Predictions) -> Predictions:
    """As `of`, given the predictions for every row of a table of plain numbers."""
    kept = {name: rows.table.text(name).tolist() for name in rows.kept}
    return with_notes(range(len(rows.table)), columns, rows.unreadable, kept=kept)


def _kept_columns(examples: Examples, keep: Sequence[str], noun: str) -> Predictions:
    if not keep:
        return {}
    if examples.columns is None:
        raise UsageError(f"--keep: {noun}s have no columns. Each row's id is its file's name.")
    table = examples.table
    names = table.columns_named("--keep", keep)
    return {name: table.text(name).iloc[examples.rows].tolist() for name in names}


def _by_index(examples: Examples, by_row: Mapping[int, Any]) -> dict[int, Any]:
    """Keys what is known of some of the file's rows by those rows' places among the examples."""
    indices = np.flatnonzero(np.isin(examples.rows, list(by_row))).tolist() if by_row else []
    return {index: by_row[int(examples.rows[index])] for index in indices}


def _scattered(values: Column, indices: np.ndarray, count: int) -> list[Any]:
    cells: list[Any] = [None] * count
    for index, value in zip(indices, values, strict=True):
        cells[index] = value
    return cells
