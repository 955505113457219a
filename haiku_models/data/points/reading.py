"""One cloud from its file.

Axes: N points, D coordinates.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from haiku_models import findings, stores
from haiku_models.data import decoding
from haiku_models.data.in_memory import InMemory
from haiku_models.data.points import shapes
from haiku_models.data.tables import files, numeric
from haiku_models.data.tables.numeric import Numeric
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.table import Table, check_rows, check_size, check_width
from haiku_models.errors import UsageError, counted, listing

logger = findings.logger(__name__)

MAX_POINTS = 2_000_000
AXES = ("x", "y", "z")
_MOLECULE = re.compile(r"\s*[0-9]+[\s,;]*\n[^\n]*\n\s*[A-Za-z]\w{0,3}(\s+\S+){3}")
_COUNT = re.compile(r"\s*[0-9]+[\s,;]*\n")
_START_BYTES = 2**16


class _Preamble(NamedTuple):
    lines_to_skip: int = 0
    has_elements: bool = False


def read(
    key: str, path: str, like: Sequence[str] = (), *, keep_rows: bool = False
) -> tuple[Numeric, list[str]]:
    """Returns a file's points [N, D] as float64 with any unreadable rows, and the columns' names.

    Args:
      key: the config key that gave the path, or "".
      path: a table, an .npy file or `builtin:NAME`.
      like: the D columns of the cloud that these points are paired with. Otherwise D is 3, or 2
        where the file has no more.
      keep_rows: whether an empty row counts.
    """
    array = shapes.builtin(key, path) if path.startswith("builtin:") else _array(path)
    preamble = _preamble(path) if array is None else _Preamble()
    header = False if preamble.has_elements else None
    options = ReadOptions(
        skip_rows=preamble.lines_to_skip, header=header, keep_rows=keep_rows, max_rows=MAX_POINTS
    )
    if array is None:
        table = files.read_table(path, options)
    else:
        table = Table(path, pd.DataFrame(array).rename(columns=str), has_header=False)
    names = _coordinates(table, table.names[preamble.has_elements :], like)
    return numeric.of_columns(table, names, options), names


def whole(key: str, path: str, like: Sequence[str] = ()) -> tuple[np.ndarray, list[str]]:
    """As `read`, for a cloud to learn from: refuses a file with an unreadable row."""
    found, names = read(key, path, like)
    if rows := sorted(found.unreadable):
        raise UsageError(
            f"{key}: {path}, {found.table.locate(rows)}: {found.unreadable[rows[0]][0]}. Mend or "
            f"remove {'that row' if len(rows) == 1 else f'those {len(rows):,} rows'}."
        )
    return found.values, names


def _coordinates(table: Table, names: list[str], like: Sequence[str]) -> list[str]:
    """The columns `like`; or those called x, y and z, as also in "//X" or "x (m)"; or the first."""
    is_named = table.has_header and not any(name.isdigit() for name in like)
    if like and is_named and None not in (same := [table.find(name) for name in like]):
        return list(map(str, same))
    named = [[n for n in names if re.fullmatch(rf"(?i)\W*{x}(\s*[(\[].*)?", n)] for x in AXES]
    if named[0] and named[1] and max(map(len, named)) == 1:
        chosen = [found[0] for found in named if found]
        if not named[2] and not like and (rest := [n for n in names if n not in chosen]):
            logger.warning(
                "%s: has no column z, so its points are flat. If one of %s is that, rename it.",
                *(table.source, listing(rest)),
            )
    else:
        chosen = [name for name in names if not name.startswith("Unnamed: ")][: len(AXES)]
        if len(chosen) < len(names):
            logger.warning(
                "%s: has %s, and none called x, y and z. The coordinates are taken to be %s.",
                *(table.source, counted(len(names), "column"), listing(chosen)),
            )
    if len(chosen) < 2 or (like and len(chosen) != len(like)):
        raise UsageError(
            f"{table.source}: expected {len(like) or '2 or 3'} coordinates on each row, got "
            f"{len(chosen)}. Save one point a row, with columns called x, y and z."
        )
    return chosen


def _array(path: str) -> np.ndarray | None:
    """The points [N, D], if `path` holds a single array and not a table."""
    array = path.value if isinstance(path, InMemory) else _npy_file(path)
    return _as_points(path, array) if isinstance(array, np.ndarray) else None


def _npy_file(path: str) -> np.ndarray | None:
    with decoding.explained(path):
        file = stores.local(path)
        if file.is_dir() or not file.stat().st_size:  # A pipe has no size.
            return None
        with file.open("rb") as raw:
            if not raw.peek(6).startswith(b"\x93NUMPY"):
                return None
    check_size(path, file.stat().st_size)
    try:
        return np.load(file, mmap_mode="r", allow_pickle=False)
    except ValueError as error:
        raise UsageError(
            f"{path}: is cut short, or holds objects, which are never unpickled. Save the points "
            "as numbers, with np.save."
        ) from error


def _as_points(path: str, array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim != 2 or not array.size or array.dtype.kind not in "uif":
        raise UsageError(
            f"{path}: expected numbers [points, 3] or [points, 2], got {array.dtype} "
            f"{list(array.shape)}."
        )
    is_transposed = len(array) in (2, 3) and array.shape[1] > 4 * len(AXES)
    array = array.T if is_transposed else array
    check_rows(path, len(array), ReadOptions(max_rows=MAX_POINTS))
    check_width(path, array.shape[1])
    return np.array(array, np.float64)


def _preamble(path: str) -> _Preamble:
    """A scanner's file may open with a count. A chemist's .xyz adds a comment, and elements."""
    if isinstance(path, InMemory):
        return _Preamble()
    if not (file := stores.local(path)).is_file():  # A pipe can be read only once.
        return _Preamble()
    with decoding.explained(path), file.open("rb") as raw:
        start = decoding.unpacked(raw).read(_START_BYTES)
    # Only ASCII matters here, so this serves for UTF-16 too.
    text = re.sub(r"\r\n?", "\n", start.replace(b"\0", b"").decode("ascii", "ignore"))
    if text.startswith("ply\n"):
        raise UsageError(f"{path}: is a PLY file. Save its points as .xyz, .csv or .npy.")
    return _Preamble(2, True) if _MOLECULE.match(text) else _Preamble(bool(_COUNT.match(text)))
