"""Data that a user gives in Python. It reaches the readers in place of a path, with no file."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from haiku_models import stores
from haiku_models.data import frames
from haiku_models.data.frames import as_array
from haiku_models.data.tables import cells, typed
from haiku_models.errors import UsageError, listing

TRAINING_DATA = "in-memory data"
"""The name to give data that a run trains on. config.json stores it as `data.path`."""

Value: TypeAlias = pa.Table | dict[str, np.ndarray] | np.ndarray | str


class InMemory(str):
    """A `value` that stands where a path would. The string is its name in messages.

    Copies and `str()` keep the value. JSON and pickle give only the `name`, so no stored config or
    pickled estimator holds the data. The name is not a path: check for this class before calling
    `Path` or `stores.local`, which raise a TypeError for it.
    """

    value: Value

    def __new__(cls, name: str, value: Value) -> Self:
        """Names a table, arrays by name, a single array, or lines of text."""
        self = super().__new__(cls, name)
        self.value = value
        return self

    def __str__(self) -> Self:
        return self  # A ConfigDict calls `str` on what is assigned to a key of that type.

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (self.name,)

    @property
    def name(self) -> str:
        """The plain string, without the value."""
        return super().__str__()

    @property
    def holds_table(self) -> bool:
        """Whether the value is named columns."""
        return isinstance(self.value, pa.Table)

    @property
    def holds_arrays(self) -> bool:
        """Whether the value is what an .npy or .npz file would hold."""
        return isinstance(self.value, np.ndarray | dict)

    def refusal(self, expected: str) -> UsageError:
        """The error for a reader that cannot take this kind of value."""
        got = "a table" if self.holds_table else "arrays" if self.holds_arrays else "text"
        return UsageError(f"{self}: expected {expected}, got {got}.")


def labelled(value: Any, name: str) -> InMemory:
    """Wraps a table that `frames.of` takes, or a dict of arrays, such as images and their labels.

    For training, the `name` is `TRAINING_DATA`.
    """
    if isinstance(value, Mapping):
        arrays = {str(key): as_array(f"{name}[{key!r}]", rows) for key, rows in value.items()}
        if any(array.ndim > 1 for array in arrays.values()):
            as_text = {k: v.astype(str) if v.dtype == object else v for k, v in arrays.items()}
            return InMemory(name, as_text)
    frame = frames.of(value, name)
    if frame is None:
        raise UsageError(
            f"{name}: expected a DataFrame or a dict of arrays, got {type(value).__name__}. A "
            "frame of any library will do, and so will a list of records."
        )
    return _of_frame(frame, name, are_records=frames.are_records(value))


def inputs(value: Any, layouts: Sequence[Sequence[str]], name: str) -> InMemory:
    """Wraps what `predict` is given: a DataFrame, an array, or a list of rows, texts or records.

    Args:
      value: the inputs.
      layouts: the columns that an array may stand for; empty if the model reads no table.
      name: what messages call the inputs.
    """
    value = frames.collected(value, name)
    if not hasattr(value, "__len__") or not len(value):
        raise UsageError(f"predict: expected a path, or one input or more; got {value!r:.60}.")
    if layouts:
        return _of_frame(_as_frame(value, layouts), name, are_records=frames.are_records(value))
    if isinstance(value, pd.DataFrame | Mapping):
        raise UsageError("predict: this model takes no table. Give paths, an array or a list.")
    if all(isinstance(item, Mapping) for item in value):
        return InMemory(name, _as_lines([json.dumps(record) for record in value]))
    if any(isinstance(item, str) for item in value):
        return InMemory(name, _as_lines(value))
    array = as_array("predict", value)
    if array.dtype == object:
        raise UsageError("predict: expected paths, or an array of numbers.")
    return InMemory(name, array)


def numbered_categories(value: Any) -> list[str]:
    """Names the categorical columns whose values a reader would take for quantities."""
    if not isinstance(value, pd.DataFrame | Mapping):
        return []
    return [
        str(name)
        for name, column in value.items()
        if isinstance(getattr(column, "dtype", None), pd.CategoricalDtype)
        and column.dtype.categories.dtype.kind in "iuf"
    ]


def was_in_memory(stored_path: object) -> bool:
    """Whether the `data.path` in a run's config.json means that it trained on data in memory."""
    return stored_path == TRAINING_DATA


def is_folder(path: str) -> bool:
    """Whether `path` names a folder. Data in memory never does."""
    return not isinstance(path, InMemory) and stores.local(path).is_dir()


def folder_of(table: str) -> Path:
    """The folder that a table's file names are relative to: in memory, the working folder."""
    return Path() if isinstance(table, InMemory) else stores.parent(table)


def _as_lines(texts: Sequence[Any]) -> str:
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise UsageError(f"predict: expected texts, but input {index} is none.")
        if "\n" in text or "\r" in text:
            raise UsageError(f"predict: scores lines, but text {index} has a line break.")
    return "\n".join(texts) + "\n"


def _as_frame(value: Any, layouts: Sequence[Sequence[str]]) -> pd.DataFrame:
    """Columns that have no names get those of the layout that is as wide."""
    frame = frames.of(value, "predict")
    # A named tuple or a Series has an order too, which serves if its names are not the model's.
    has_order = isinstance(value, Sequence) and isinstance(value[0], tuple | pd.Series)
    if frame is None or (has_order and not set(layouts[0]) <= set(frame.columns)):
        rows = np.asanyarray(value, None if hasattr(value, "dtype") else object)
        frame = pd.DataFrame(rows.reshape(len(rows), -1))
    places = list(range(frame.shape[1]))
    if set(frame.columns) != set(places):
        return frame
    fitting = [names for names in layouts if len(names) == frame.shape[1]]
    if not fitting:
        raise UsageError(
            f"predict: expected a row for each input, of {len(layouts[0])} values: "
            f"{listing(layouts[0])}. Got the shape {list(frame.shape)}."
        )
    return frame[places].set_axis(list(fitting[0]), axis="columns")


def _of_frame(frame: pd.DataFrame, name: str, *, are_records: bool) -> InMemory:
    if frame.empty:
        raise UsageError(f"{name}: expected one row or more, got the shape {list(frame.shape)}.")
    repeated = [label for label, count in Counter(map(str, frame.columns)).items() if count > 1]
    if repeated:
        raise UsageError(f"{name}: more than one column is called {repeated[0]!r}.")
    columns = {str(label): _as_arrow(column) for label, column in frame.items()}
    return InMemory(name, pa.table(columns, metadata=typed.RECORDS if are_records else None))


def _as_arrow(column: pd.Series) -> pa.Array | pa.ChunkedArray:
    """Keeps numbers, booleans and times. Other columns become the text that CSV would have."""
    is_category = isinstance(column.dtype, pd.CategoricalDtype)
    if is_category or isinstance(column.dtype, pd.SparseDtype):
        column = pd.Series(np.asarray(column))
    column = column.infer_objects()
    if column.dtype.kind not in "iufbMm":
        text = pa.array(cells.as_text(column))
        return text.dictionary_encode() if is_category else text
    array = pa.array(column)
    # Parquet has no unit of seconds. A frame and its Parquet file must have one fingerprint.
    is_seconds = pa.types.is_timestamp(array.type) and array.type.unit == "s"
    return array.cast(pa.timestamp("ms", array.type.tz)) if is_seconds else array
