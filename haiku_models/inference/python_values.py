"""Converts what a `Predictor` is given in Python to paths, and its columns to a DataFrame.

Tasks read only paths. An `InMemory` is the path that stands for data in memory.
"""

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from haiku_models import stores
from haiku_models.data import frames, in_memory
from haiku_models.data.labels import Label
from haiku_models.errors import UsageError
from haiku_models.runs.predictions import Column, Predictions
from haiku_models.tasks.supervised import Supervised
from haiku_models.training.task import Task

INPUT = "the input"


def check_path(path: str | os.PathLike[str], task: Task) -> None:
    """Refuses a string that names no file, if it may have been meant as a text to predict for."""
    if not (isinstance(path, str) and task.takes_texts):
        return
    if not (path.startswith(("~", "builtin:")) or stores.is_url(path) or os.path.lexists(path)):
        raise UsageError(f"predict: there is no file {path[:60]!r}. Give texts in a list.")


def are_paths(given: Any, task: Task) -> bool:
    """For a model of texts only a `Path` is a path, as a text may equal a file's name."""
    if not (isinstance(given, list | tuple) and given):
        return False
    kinds = os.PathLike if task.takes_texts else str | os.PathLike
    return all(isinstance(item, kinds) for item in given)


def labelled_path(given: Any, name: str) -> str | None:
    """Returns the path of a file or of labelled data in memory, which messages call `name`."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    return None if given is None else in_memory.labelled(given, name)


def inputs_path(given: Any, task: Task) -> str:
    """Returns the path of a file or of inputs in memory."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    layouts = task.input_columns()
    lists_files = isinstance(task, Supervised) and not layouts
    if lists_files and (isinstance(given, pd.DataFrame | Mapping) or frames.are_records(given)):
        return in_memory.labelled(given, INPUT)
    return in_memory.inputs(given, layouts, INPUT)


def as_rows(given: Any, task: Task) -> Any:
    """Makes a DataFrame of a Series that is one row of the table. Any other value stays."""
    layouts = isinstance(given, pd.Series) and task.input_columns()
    return given.to_frame().T if layouts and set(layouts[0]) <= set(given.index) else given


def as_frame(columns: Predictions, given: Any = None) -> pd.DataFrame:
    """The frame has the index of what was `given`, if that has one."""
    frame = pd.DataFrame(dict(enumerate(map(_with_label_type, columns.values()))), copy=False)
    frame.columns = _names(*columns).view()
    if isinstance(given, pd.DataFrame | pd.Series):
        frame.index = given.index
    return frame


@functools.lru_cache
def _names(*names: str) -> pd.Index:
    """Cached: making an index of texts is a tenth of the work of predicting for one row."""
    return pd.Index(names)


def _with_label_type(column: Column) -> Any:
    """Gives classes the type that they had in the training data. It is nullable if any is None."""
    if isinstance(column, np.ndarray) or Label not in set(map(type, column)):
        return column
    values = [None if cell is None else cell.value for cell in column]
    return pd.array(values) if None in values else values
