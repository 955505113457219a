"""Reading a CIF file's structure, with its symmetry expanded."""

import functools
import re
from typing import Any

import numpy as np

from haiku_models.data.crystals import structure
from haiku_models.data.crystals.structure import Structure
from haiku_models.data.graphs.store import BadEntryError

# Rounded coordinates, as 0.333 is, put an atom's own images this close, in angstroms.
_SAME_IMAGE = 0.1
_CELL_TAGS = ("length_a", "length_b", "length_c", "angle_alpha", "angle_beta", "angle_gamma")
_MOST_OPERATIONS = 10_000


def is_cif(text: str) -> bool:
    """Whether a text has a data block, and a tag after it."""
    return (
        re.search(r"(?im)^\s*data_", text) is not None and re.search(r"(?m)^\s*_", text) is not None
    )


def parse(text: str) -> Structure:
    """Reads the one block that has atoms. Hydrogens that are given only as a count are left out."""
    gemmi = structure.gemmi()
    try:
        blocks = [b for b in gemmi.cif.read_string(text) if b.find_values("_atom_site_fract_x")]
    except (ValueError, RuntimeError) as error:
        cause = re.sub(r"^(string|data):(\d+)(:\d+\(\d+\))?", r"line \2", str(error))
        raise BadEntryError(f"is no valid CIF: {cause}") from error
    if len(blocks) != 1:
        raise BadEntryError(
            f"holds {len(blocks)} structures: give each a file"
            if blocks
            else "has no atoms with _atom_site_fract_x"
        )
    block = blocks[0]
    lattice, atoms = _lattice(block), _atoms(block)
    labels = [label for label, *_ in atoms]
    numbers = np.array([structure.atomic_number(label) for label in labels])
    if not numbers.all():
        raise BadEntryError(f"has the atom {labels[numbers.argmin()]!r}, which is no element")
    values = np.array([values for _, *values in atoms]).reshape(-1, 4)
    structure.check_cell(lattice, len(values))
    operations = _operations(block)
    if len(operations) == 1:
        return Structure.of_atoms(lattice, values[:, :3], numbers, values[:, 3])

    orbits: list[np.ndarray] = []
    for position in values[:, :3]:
        orbits.append(_orbit(lattice, operations[:, :, :3] @ position + operations[:, :, 3]))
        if (total := sum(map(len, orbits))) > structure.MAX_SITES:
            structure.check_cell(lattice, total)
    origin, positions = np.repeat(np.arange(len(orbits)), list(map(len, orbits))), np.vstack(orbits)
    # Some programs list every atom of the cell and the symmetry too, and so each atom many times.
    places = structure.first_at_place(lattice, positions, _SAME_IMAGE)
    facts = np.column_stack([places, numbers[origin], values[origin, 3]])
    _, first, which, copies = np.unique(facts, True, True, True, axis=0)
    kept = (first[which] == np.arange(len(which))) | (copies[which] * facts[:, 2] <= 1)
    return Structure.of_atoms(lattice, positions[kept], numbers[origin[kept]], facts[kept, 2])


def _orbit(lattice: np.ndarray, images: np.ndarray) -> np.ndarray:
    """The distinct images of an atom. Those that nearly coincide give their mean."""
    first = structure.first_at_place(lattice, images, _SAME_IMAGE)
    distinct, which, counts = np.unique(first, return_inverse=True, return_counts=True)
    gaps, shifts = images - images[first], np.zeros((len(distinct), 3))
    np.add.at(shifts, which, gaps - gaps.round())
    return images[distinct] + shifts / counts[:, None]


def _lattice(block: Any) -> np.ndarray:
    gemmi, cell = structure.gemmi(), []
    for tag in _CELL_TAGS:
        text = block.find_value(f"_cell_{tag}")
        cell.append(90.0 if text is None and "angle" in tag else _number(text or "?"))
        if not 0 < cell[-1] < (180 if "angle" in tag else np.inf):
            raise BadEntryError(f"has no usable _cell_{tag}" + (f": got {text}" if text else ""))
    return np.array(gemmi.UnitCell(*cell).orth.mat.tolist()).T


def _atoms(block: Any) -> list[tuple[Any, ...]]:
    """Each atom's element as text, its coordinates and its occupancy. Dummy atoms are dropped."""
    optional = ["?type_symbol", "?label", "?occupancy", "?calc_flag"]
    table, atoms = block.find("_atom_site_", ["fract_x", "fract_y", "fract_z", *optional]), []
    for row in table:
        *position, kind, label, occupancy, flag = (
            row.str(i) if row.has(i) else "" for i in range(7)
        )
        share = _number(occupancy) if occupancy else 1.0
        if not share >= 0:
            raise BadEntryError(f"gives the atom {label or kind} the occupancy {occupancy}")
        if share and flag != "dum":
            atoms.append((kind or label, *map(_number, position), share))
            if not np.isfinite(sum(atoms[-1][1:])):
                raise BadEntryError(
                    f"gives the atom {label or kind} coordinates that are no numbers"
                )
    return atoms


def _number(text: str) -> float:
    """Reads "5.38(2)" as 5.38."""
    try:
        return float(text.strip("'\"").partition("(")[0])
    except ValueError:
        return np.nan


def _operations(block: Any) -> np.ndarray:
    """The symmetry as matrices [operations, 3, 4]: those listed, or else the named group's."""
    gemmi = structure.gemmi()

    def values(*tags: str) -> list[str]:
        found = (map(gemmi.cif.as_string, block.find_values(tag)) for tag in tags)
        return next(filter(None, (list(filter(None, texts)) for texts in found)), [])

    listed = values(
        "_space_group_symop_operation_xyz",
        "_symmetry_equiv_pos_as_xyz",
        "_space_group_symop.operation_xyz",
    )
    hall = values("_space_group_name_Hall", "_symmetry_space_group_name_Hall")
    name = values("_space_group_name_H-M_alt", "_symmetry_space_group_name_H-M")
    number = values("_space_group_IT_number", "_symmetry_Int_Tables_number")
    try:
        if len(listed) > _MOST_OPERATIONS:
            raise ValueError(f"it lists {len(listed):,} operations")
        if listed:
            return np.array([_matrix(text) for text in listed])
        if hall:
            group = gemmi.symops_from_hall(hall[0])
        else:
            cell = (
                _number(block.find_value(f"_cell_angle_{a}") or "90") for a in ("alpha", "gamma")
            )
            named = gemmi.find_spacegroup_by_name(wanted := (name or number or ["P 1"])[0], *cell)
            if named is None:
                raise ValueError(f"{wanted!r} is no known space group")
            if named.ext in ("1", "2") and ":" not in wanted:
                raise ValueError(
                    f"{wanted!r} has two origins: list the operations, or add :1 or :2"
                )
            group = named.operations()
    except (ValueError, RuntimeError) as error:
        raise BadEntryError(f"has a symmetry that cannot be read: {error}") from error
    return np.array([operation.float_seitz()[:3] for operation in group])


@functools.lru_cache(maxsize=4096)
def _matrix(operation: str) -> list[list[float]]:
    return structure.gemmi().Op(operation).float_seitz()[:3]
