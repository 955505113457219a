"""Reading NumPy's .npz: an array [N] is a column, and [N, D] is NAME_0 to NAME_(D-1)."""

import math
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np
import pandas as pd

from haiku_models.data.tables import typed
from haiku_models.data.tables.table import Table, check_size, check_width, unique_names
from haiku_models.errors import UsageError, listing


def read(source: str, archive: zipfile.ZipFile) -> Table:
    """Reads an open archive."""
    members = {name.removesuffix(".npy"): name for name in archive.namelist()}
    try:
        _check(source, {name: _header(archive, member) for name, member in members.items()})
        arrays = {name: _array(archive, member) for name, member in members.items()}
    except UsageError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{source}: cannot be read. It is damaged ({error}).") from error
    return of_arrays(source, arrays)


def of_arrays(source: str, arrays: Mapping[str, np.ndarray]) -> Table:
    """Makes a table of arrays by name."""
    _check(source, {name: (array.shape, array.dtype) for name, array in arrays.items()})
    columns: list[tuple[str, np.ndarray]] = []
    for name, array in arrays.items():
        if array.dtype.names and array.ndim == 1:
            columns += [(field, array[field]) for field in array.dtype.names]
        elif array.shape[1:] in ((), (1,)):
            columns.append((name, array.reshape(-1)))
        else:
            columns += [(f"{name}_{index}", column) for index, column in enumerate(array.T)]
    names = unique_names(source, [name for name, _ in columns])
    series = [_to_pandas(source, name, column) for name, column in columns]
    return typed.from_columns(source, dict(zip(names, series, strict=True)))


def _header(archive: zipfile.ZipFile, member: str) -> tuple[tuple[int, ...], np.dtype]:
    with archive.open(member) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return shape, dtype


def _array(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    with archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _check(source: str, headers: dict[str, tuple[tuple[int, ...], np.dtype]]) -> None:
    if any(dtype.hasobject for _, dtype in headers.values()):
        raise UsageError(
            f"{source}: cannot be read. It holds Python objects, which are never unpickled: save "
            "text with dtype=str."
        )
    shapes = {name: shape for name, (shape, _) in headers.items()}
    has_one_length = len({shape[:1] for shape in shapes.values()}) == 1
    if not has_one_length or any(len(shape) not in (1, 2) for shape in shapes.values()):
        found = listing([f"{name} {list(shape)}" for name, shape in shapes.items()])
        raise UsageError(
            f"{source}: expected arrays of shape [rows] or [rows, columns], all with the same "
            f"rows; got {found or 'no arrays'}. Save other parts as files of their own."
        )
    check_width(source, sum(math.prod(shape[1:]) for shape in shapes.values()))
    check_size(source, sum(math.prod(shape) * dtype.itemsize for shape, dtype in headers.values()))


def _to_pandas(source: str, name: str, array: np.ndarray) -> pd.Series:
    if array.dtype.kind in "cV" or array.ndim != 1:
        raise UsageError(
            f"{source}: expected real numbers, text or dates in {name!r}, got {array.dtype}."
        )
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "replace")
    return pd.Series(array.astype(array.dtype.newbyteorder("=")))
