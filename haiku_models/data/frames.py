"""The one entry for tables that are given in Python, whatever library made them.

Columns keep their names and types. No library is imported: each hands over its columns through
Arrow's stream interface, or through a method of its own.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from haiku_models.data.tables import json_files, typed
from haiku_models.errors import UsageError

# For Polars' and Dask's lazy frames; a query's result; pyarrow's datasets; Spark; then the others.
# Spark has `collect` too, so Polars is known by `collect_schema`, though `collect` is then called.
_CONVERTERS = (
    *("collect_schema", "compute", "fetchdf", "fetch_arrow_table", "to_table"),
    *("toPandas", "to_pandas", "_to_pandas"),
)


def collected(value: Any, name: str) -> Any:
    """Makes a pandas DataFrame of any library's frame. Any other value is returned as it is."""
    kind = type(value)
    if isinstance(value, np.ndarray | np.void) and value.dtype.names and value.ndim <= 1:
        rows = np.atleast_1d(value)
        return of({field: rows[field] for field in value.dtype.names}, name)
    is_array = hasattr(kind, "__array__") and not hasattr(kind, "columns")
    if isinstance(value, pd.DataFrame) or is_array:
        return value
    if hasattr(kind, "__arrow_c_stream__"):
        return _of_stream(value, name)
    method = next((method for method in _CONVERTERS if hasattr(kind, method)), None)
    if method is None:
        return value
    return collected(getattr(value, method.removesuffix("_schema"))(), name)


def of(value: Any, name: str) -> pd.DataFrame | None:
    """Returns the table of a frame, of a dict of columns or of records; None if nothing is named.

    A dict in a cell gives further columns, named like `address.town`.
    """
    value = collected(value, name)
    if hasattr(value, "ndim") and not isinstance(value, pd.DataFrame):
        return None  # SciPy's sparse `dok_array` is a dict too.
    if are_records(value):
        records = [value] if isinstance(value, Mapping) else list(map(_as_dict, value))
        value = pd.DataFrame(records, dtype=object)
    elif isinstance(value, Mapping):
        value = _of_columns(value, name)
    if not isinstance(value, pd.DataFrame):
        return None
    if value.columns.has_duplicates or not (value.dtypes == np.dtype(object)).any():
        return value
    return pd.DataFrame(dict(json_files.flattened(value)), value.index, copy=False).infer_objects()


def are_records(value: Any) -> bool:
    """Whether `value` is rows that each name their cells, or one such row."""
    if isinstance(value, Mapping):
        cells = list(value.values())
        inner = [list(cell) for cell in cells if isinstance(cell, Mapping)]
        is_by_label = len(inner) == len(cells) > 1 and inner.count(inner[0]) == len(inner)
        is_cell = (isinstance(c, str | bytes | Mapping) or not np.iterable(c) for c in cells)
        return bool(cells) and all(is_cell) and not is_by_label  # `DataFrame.to_dict()`
    is_list = isinstance(value, Sequence) and len(value) > 0
    return is_list and all(_as_dict(row) is not None for row in value)


def as_array(name: str, value: Any) -> np.ndarray:
    """Converts rows to an array, and refuses rows of different shapes."""
    try:
        return np.asarray(value)
    except ValueError as error:
        raise UsageError(
            f"{name}: expected rows that all have one shape, to make an array."
        ) from error


def _as_dict(row: Any) -> Mapping[str, Any] | None:
    if isinstance(row, Mapping | pd.Series):
        return dict(row)
    if isinstance(row, np.void) and row.dtype.names:
        return {field: row[field] for field in row.dtype.names}
    if dataclasses.is_dataclass(row) and not isinstance(row, type):
        return dataclasses.asdict(row)
    return row._asdict() if hasattr(row, "_asdict") else None


def _of_columns(columns: Mapping[Any, Any], name: str) -> pd.DataFrame:
    """Makes a frame of a dict of columns. Rows go by position, whatever index a Series has."""
    if columns and all(isinstance(cells, Mapping) for cells in columns.values()):
        return pd.DataFrame(columns)
    arrays = {key: _column(f"{name}[{key!r}]", cells) for key, cells in columns.items()}
    shapes = {str(key): list(array.shape) for key, array in arrays.items()}
    if len({*map(tuple, shapes.values())}) != 1 or any(len(s) != 1 for s in shapes.values()):
        raise UsageError(f"{name}: expected arrays of one length, got the shapes {shapes}.")
    return pd.DataFrame(arrays, copy=False)


def _column(name: str, cells: Any) -> Any:
    if isinstance(getattr(cells, "dtype", None), pd.CategoricalDtype):
        return pd.Categorical(cells)
    if isinstance(cells, np.ma.MaskedArray):
        return cells
    array = as_array(name, cells)
    if isinstance(cells, list | tuple) and array.ndim == 1:
        return pd.Series(cells)  # A list keeps its mix of types, which NumPy would make text.
    return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array


def _of_stream(value: Any, name: str) -> pd.DataFrame:
    try:
        arrow = pa.table(value)
    except (pa.ArrowException, OSError) as error:
        raise UsageError(
            f"{name}: cannot read this {type(value).__name__} as a table ({error}). Expected named "
            "columns of numbers, texts, truth values or times."
        ) from error
    arrow = arrow.drop_columns([n for n in arrow.column_names if typed.is_row_label(n)])
    while any(map(pa.types.is_struct, arrow.schema.types)):
        arrow = arrow.flatten()
    series = [_to_series(typed.with_plain_layout(column)) for column in arrow.columns]
    return pd.DataFrame(dict(enumerate(series)), copy=False).set_axis(arrow.column_names, axis=1)


def _to_series(column: pa.ChunkedArray) -> pd.Series:
    if pa.types.is_decimal(column.type) and column.type.scale > 0:
        column = column.cast(pa.string()).cast(pa.float64())  # A direct cast may round wrongly.
    if pa.types.is_integer(column.type) and column.null_count:
        return column.to_pandas(types_mapper=pd.ArrowDtype)  # Floats would lose a long id's digits.
    return column.to_pandas(date_as_object=False)
