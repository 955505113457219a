"""The symmetry that a CIF block states: as operations, a Hall symbol, a name or a number.

Axes: S operations.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from haiku_models.data.crystals.structure import gemmi
from haiku_models.data.examples import UnreadableError

_MOST_OPERATIONS = 10_000
_MOST_MISFIT = 0.02  # of the cell's metric, as a share of the product of two edges
_USUAL_TAGS = ("_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz")
_ICSD_ENDINGS = {"S": ":1", "Z": ":2", "H": ":H", "R": ":R"}


def operations(block: Any, lattice: np.ndarray) -> np.ndarray:
    """Returns matrices [S, 3, 4] that act on fractional coordinates."""
    usual = next(filter(None, (_values(block, tag) for tag in _USUAL_TAGS)), [])
    tags = {} if usual else _symmetry_tags(block)

    def stated(ending: str) -> list[list[str]]:
        return [values for tag, values in tags.items() if re.search(f"({ending})$", tag)]

    listed = usual or next(iter(stated("(symop_operation|equiv_pos_as)_xyz")), [])
    if len(listed) > _MOST_OPERATIONS:
        raise _unreadable(f"it lists {len(listed):,} operations")
    if listed:
        try:
            return np.array([_matrix(text) for text in listed])
        except (ValueError, RuntimeError) as error:
            raise _unreadable(error) from error
    problems: list[object] = []
    readers = {"name_hall": _by_hall, r"name_h-?m\w*": _by_name, "(it|tables)_number": _by_number}
    for ending, reader in readers.items():
        for text, *_ in stated(ending):
            try:
                return _only_fitting(reader(text), lattice, text)
            except (ValueError, RuntimeError) as error:
                problems.append(error)
    if problems or tags:
        raise _unreadable(problems[0] if problems else f"{next(iter(tags))} is not understood")
    return np.eye(3, 4)[None]


def _unreadable(cause: object) -> UnreadableError:
    return UnreadableError(f"has a symmetry that cannot be read: {cause}")


def _values(block: Any, tag: str) -> list[str]:
    return list(filter(None, map(gemmi().cif.as_string, block.find_values(tag))))


def _symmetry_tags(block: Any) -> dict[str, list[str]]:
    """The tags about symmetry that have values, in one spelling."""
    found = {}
    for item in block:
        for tag in item.pair[:1] if item.pair else item.loop.tags if item.loop else ():
            name = tag.lower().replace(".", "_")
            is_about = re.match("_(space_group|symmetry)", name)
            if is_about and not name.endswith(("_setting", "_system", "_id")):
                found[name] = _values(block, tag)
    return {name: values for name, values in found.items() if values}


def _by_hall(text: str) -> Iterator[Any]:
    yield gemmi().symops_from_hall(text)


def _by_name(text: str) -> Iterator[Any]:
    """Yields every setting that fits a name, which may leave the origin or the axes open."""
    name = re.sub(r"(?<!:)\s+([SZHR])$", lambda ending: _ICSD_ENDINGS[ending[1]], text.strip())
    if name.isdecimal():
        yield from _by_number(name)
    elif (group := gemmi().find_spacegroup_by_name(name)) is None:
        raise ValueError(f"{text!r} is no known space group")
    elif ":" in name or group.ext not in "12HR":
        yield group.operations()
    else:
        yield from (g.operations() for g in gemmi().spacegroup_table_itb() if g.hm == group.hm)


def _by_number(text: str) -> Iterator[Any]:
    groups = [group for group in gemmi().spacegroup_table_itb() if str(group.number) == text]
    if not groups:
        raise ValueError(f"{text!r} is no known space group")
    yield from (group.operations() for group in groups)


def _only_fitting(settings: Iterable[Any], lattice: np.ndarray, text: str) -> np.ndarray:
    """The one setting whose rotations keep the cell's lengths and angles."""
    metric, lengths = lattice @ lattice.T, np.linalg.norm(lattice, axis=1)
    fitting = []
    for setting in settings:
        matrices = np.array([operation.float_seitz()[:3] for operation in setting])
        turns = matrices[:, :, :3]
        misfit = np.abs(turns.mT @ metric @ turns - metric) / np.outer(lengths, lengths)
        if misfit.max() <= _MOST_MISFIT:
            fitting.append(matrices)
    if not fitting:
        raise ValueError(f"the space group {text!r} does not fit the cell's lengths and angles")
    if len(fitting) > 1:
        raise ValueError(
            f"{text!r} leaves the origin or the axes open: list the operations, or give the full "
            "name, with :1 or :2 for the origin"
        )
    return fitting[0]


@functools.lru_cache(maxsize=4096)
def _matrix(operation: str) -> list[list[float]]:
    return gemmi().Op(operation).float_seitz()[:3]
