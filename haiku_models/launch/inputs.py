"""Inputs that are in memory, as the files that `predict` reads. So both take one way to a model."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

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
        if other := [index for index, text in enumerate(value) if not isinstance(text, str)]:
            raise UsageError(f"predict: expected texts, but input {other[0]} is none.")
        if broken := [index for index, text in enumerate(value) if {"\n", "\r"} & {*text}]:
            raise UsageError(f"predict: scores lines, but text {broken[0]} has a line break.")
        (file := folder / "inputs.txt").write_text("\n".join(value) + "\n", "utf-8")
    else:
        np.save(file := folder / "inputs.npy", np.asarray(value), allow_pickle=False)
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
    frame = frame.rename(columns=str)
    if len(repeated := frame.columns[frame.columns.duplicated()]):
        raise UsageError(f"predict: more than one column is called {repeated[0]!r}.")
    wrapped = (pd.CategoricalDtype, pd.SparseDtype)
    unwrapped = [name for name, dtype in frame.dtypes.items() if isinstance(dtype, wrapped)]
    frame = frame.assign(**{name: np.asarray(frame[name]) for name in unwrapped}).infer_objects()
    mixed = [name for name, dtype in frame.dtypes.items() if not _is_plain(dtype)]
    return frame.astype(dict.fromkeys(mixed, "str"))


def _is_plain(dtype: Any) -> bool:
    """Whether it is numbers, truth values or times. A period is the text that CSV would have."""
    return dtype.kind in "iufbMm"
