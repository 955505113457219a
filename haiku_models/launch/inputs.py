"""Data that is in memory, as the files that a recipe reads. So both take one path to a model."""

import contextlib
import json
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from haiku_models.data import in_memory
from haiku_models.errors import UsageError, listing


def as_file(value: Any, layouts: Sequence[Sequence[str]], folder: Path) -> Path:
    """Writes a DataFrame, an array, or a list of rows, texts or records into `folder`.

    Args:
      value: the inputs.
      layouts: the columns that an array may have; none, for a model that does not read tables.
      folder: a scratch folder.
    """
    if not hasattr(value, "__len__") or not len(value):
        raise UsageError(f"predict: expected a path, or one input or more; got {value!r:.60}.")
    if layouts:
        _frame(value, layouts).to_parquet(file := folder / "inputs.parquet", index=False)
    elif isinstance(value, pd.DataFrame | Mapping):
        raise UsageError("predict: this model takes no table. Give paths, an array or a list.")
    elif all(isinstance(item, Mapping) for item in value):
        (file := folder / "inputs.jsonl").write_text("\n".join(map(json.dumps, value)))
    elif any(isinstance(item, str) for item in value):
        other = [index for index, text in enumerate(value) if not isinstance(text, str)]
        if other:
            raise UsageError(f"predict: expected texts, but input {other[0]} is none.")
        broken = [index for index, text in enumerate(value) if {"\n", "\r"} & {*text}]
        if broken:
            raise UsageError(f"predict: scores lines, but text {broken[0]} has a line break.")
        (file := folder / "inputs.txt").write_text("\n".join(value) + "\n", "utf-8")
    else:
        file = folder / "inputs.npy"
        array = in_memory.as_array("predict", value)
        if array.dtype == object:
            raise UsageError("predict: expected paths, or an array of numbers.")
        np.save(file, array)
    return file


def as_labelled_file(value: Any, folder: Path, what: str) -> Path:
    """Writes a DataFrame, or a dict of arrays, into `folder`. `what` names it in errors."""
    if not isinstance(value, pd.DataFrame | Mapping):
        raise UsageError(
            f"{what}: expected a DataFrame or a dict of arrays, got {type(value).__name__}."
        )
    if isinstance(value, Mapping):
        arrays = {
            str(name): in_memory.as_array(f"{what}[{name!r}]", column)
            for name, column in value.items()
        }
        if any(array.ndim > 1 for array in arrays.values()):
            return _as_npz(arrays, folder)
        lengths = {name: list(array.shape) for name, array in arrays.items()}
        if len({array.shape for array in arrays.values()}) != 1 or [] in lengths.values():
            raise UsageError(f"{what}: expected arrays of one length, got the shapes {lengths}.")
        # A list keeps its mix of types, which NumPy would make text. A Series' index is not used.
        value = pd.DataFrame(
            {k: v if isinstance(v, list) else arrays[str(k)] for k, v in value.items()}
        )
    if value.empty:
        raise UsageError(f"{what}: expected one row or more, got the shape {list(value.shape)}.")
    file = folder / f"{in_memory.FILE_STEM}.parquet"
    _plain(value, what).to_parquet(file, index=False)
    return file


@contextlib.contextmanager
def scratch_file(value: Any, what: str) -> Iterator[str]:
    """`as_labelled_file` for a while. Errors inside call it by the name `what`."""
    with tempfile.TemporaryDirectory() as scratch:
        file = str(as_labelled_file(value, Path(scratch), what))
        try:
            yield file
        except UsageError as error:
            raise UsageError(str(error).replace(file, what)) from None


def numbered_categories(value: Any) -> list[str]:
    """Names the categorical columns whose values would pass for quantities in a file."""
    return [
        str(name)
        for name, column in value.items()
        if isinstance(getattr(column, "dtype", None), pd.CategoricalDtype)
        and column.dtype.categories.dtype.kind in "iuf"
    ]


def _as_npz(arrays: dict[str, np.ndarray], folder: Path) -> Path:
    named: dict[str, Any] = {
        k: v.astype(str) if v.dtype == object else v for k, v in arrays.items()
    }
    file = folder / f"{in_memory.FILE_STEM}.npz"
    with zipfile.ZipFile(file, "w") as archive:  # np.savez could not take an array called "file".
        for name, array in named.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return file


def _frame(value: Any, layouts: Sequence[Sequence[str]]) -> pd.DataFrame:
    if isinstance(value, Mapping) and all(np.ndim(cell) == 0 for cell in value.values()):
        frame = pd.DataFrame([value])
    elif isinstance(value, pd.DataFrame | Mapping) or isinstance(next(iter(value)), Mapping):
        frame = pd.DataFrame(value)
    else:
        rows = np.asarray(value, None if hasattr(value, "dtype") else object)
        frame = pd.DataFrame(rows.reshape(len(rows), -1))
    if list(frame.columns) == list(range(frame.shape[1])):
        fitting = [names for names in layouts if len(names) == frame.shape[1]]
        if not fitting:
            raise UsageError(
                f"predict: expected a row for each input, of {len(layouts[0])} values: "
                f"{listing(layouts[0])}. Got the shape {list(frame.shape)}."
            )
        frame = frame.set_axis(list(fitting[0]), axis="columns")
    return _plain(frame, "predict")


def _plain(frame: pd.DataFrame, what: str) -> pd.DataFrame:
    """With only such names and types as Parquet holds."""
    frame = frame.rename(columns=str)
    repeated = frame.columns[frame.columns.duplicated()]
    if len(repeated):
        raise UsageError(f"{what}: more than one column is called {repeated[0]!r}.")
    wrapped = (pd.CategoricalDtype, pd.SparseDtype)
    unwrapped = [name for name, dtype in frame.dtypes.items() if isinstance(dtype, wrapped)]
    frame = frame.assign(**{name: np.asarray(frame[name]) for name in unwrapped}).infer_objects()
    mixed = [name for name, dtype in frame.dtypes.items() if not _is_plain(dtype)]
    return frame.astype(dict.fromkeys(mixed, "str"))


def _is_plain(dtype: Any) -> bool:
    """Whether it is numbers, truth values or times. A period is the text that CSV would have."""
    return dtype.kind in "iufbMm"
