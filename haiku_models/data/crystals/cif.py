"""Reading a CIF file's structure, with its symmetry expanded."""

import math
import re
from typing import Any

import numpy as np

from haiku_models.data.crystals import cif_text, structure, symmetry
from haiku_models.data.crystals.structure import Structure
from haiku_models.data.examples import UnreadableError
from haiku_models.errors import listing

_CELL_TAGS = ("length_a", "length_b", "length_c", "angle_alpha", "angle_beta", "angle_gamma")


def is_cif(text: str) -> bool:
    """Whether a text has a data block, and a tag after it."""
    return (
        re.search(r"(?im)^\s*data_", text) is not None and re.search(r"(?m)^\s*_", text) is not None
    )


def parse(text: str) -> Structure:
    """Reads the one block that has atoms. Hydrogens that are given only as a count are left out."""
    block = _block(cif_text.undotted(text))
    lattice, atoms = _lattice(block), _atoms(block)
    labels = [label for label, *_ in atoms]
    numbers = _elements(labels, block)
    if not numbers.all():
        raise UnreadableError(f"has the atom {labels[numbers.argmin()]!r}, which is no element")
    structure.check_cell(lattice)
    structure.check_count(len(atoms))
    values = np.array([values for _, *values in atoms])
    listed, shares = values[:, :3], values[:, 3]
    operations = symmetry.operations(block, lattice)
    if len(operations) == 1:
        return Structure.of_atoms(lattice, listed, numbers, shares)

    orbits: list[np.ndarray] = []
    for position in listed:
        orbits.append(_orbit(lattice, operations[:, :, :3] @ position + operations[:, :, 3]))
        structure.check_count(sum(map(len, orbits)))
    positions = np.vstack(orbits)
    origin = np.repeat(np.arange(len(orbits)), list(map(len, orbits)))  # each image's listed atom
    places = structure.first_at_place(lattice, positions)
    listed_at = structure.first_at_place(lattice, listed)[origin]
    kept = _distinct_atoms(places, listed_at, numbers[origin], shares[origin])
    return Structure.of_atoms(lattice, positions[kept], numbers[origin[kept]], shares[origin[kept]])


def _block(text: str) -> Any:
    try:
        blocks = _with_atoms(text)
    except UnreadableError:  # The fault may be in a list of authors or of bonds.
        blocks = _with_atoms(cif_text.structure_only(text))
    if not blocks:
        raise UnreadableError("has no atoms with _atom_site_fract_x")
    if len(blocks) > 1:
        raise UnreadableError(
            f"holds {len(blocks)} structures ({listing([block.name for block in blocks])}): "
            f"choose one by writing #{blocks[0].name} after the file's name"
        )
    return blocks[0]


def _with_atoms(text: str) -> list[Any]:
    try:
        blocks = structure.gemmi().cif.read_string(text)
    except (ValueError, RuntimeError) as error:
        cause = re.sub(r"^(string|data):(\d+)(:\d+\(\d+\))?", r"line \2", str(error))
        raise UnreadableError(f"is no valid CIF: {cause}") from error
    return [block for block in blocks if block.find_values("_atom_site_fract_x")]


def _distinct_atoms(
    places: np.ndarray, listed_at: np.ndarray, numbers: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """Masks N images, given their places, their listed atoms' places, elements and occupancies.

    Some programs list every atom of the cell and the symmetry too, and so each atom many times.
    Equal atoms that are listed at one place, as Fe2+ and Fe3+ may be, both count if there is room.
    """
    _, first, which = np.unique(np.column_stack([places, numbers, shares]), True, True, axis=0)
    which = which.ravel()  # NumPy 2.0.0 gives it a second axis.
    is_listed_there = listed_at == listed_at[first[which]]
    has_room = np.bincount(which, is_listed_there)[which] * shares <= 1
    return (first[which] == np.arange(len(which))) | (is_listed_there & has_room)


def _elements(labels: list[str], block: Any) -> np.ndarray:
    """A label such as HO1 is holmium, unless the block's formula has hydrogen and no holmium."""
    stated = [*block.find_values("_atom_type_symbol"), *block.find_values("_chemical_formula_sum")]
    present = set(map(structure.atomic_number, re.findall("[A-Za-z]+", " ".join(stated))))

    def element(label: str) -> int:
        whole, initial = structure.atomic_number(label), structure.atomic_number(label[:1])
        is_initial = label[1:2].isupper() and whole not in present and initial in present
        return initial if is_initial else whole

    return np.array([element(label) for label in labels])


def _orbit(lattice: np.ndarray, images: np.ndarray) -> np.ndarray:
    """The distinct images of an atom. Images that nearly coincide are averaged."""
    first = structure.first_at_place(lattice, images)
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
            raise UnreadableError(f"has no usable _cell_{tag}" + (f": got {text}" if text else ""))
    return np.array(gemmi.UnitCell(*cell).orth.mat.tolist()).T


def _atoms(block: Any) -> list[tuple[Any, ...]]:
    """Each atom's element as text, its coordinates and its occupancy. Dummy atoms are dropped."""
    optional = ["?type_symbol", "?label", "?occupancy", "?calc_flag"]
    table, atoms = block.find("_atom_site_", ["fract_x", "fract_y", "fract_z", *optional]), []
    for row in table:
        kind, label, occupancy, flag = (row.str(i) if row.has(i) else "" for i in range(3, 7))
        share = _number(occupancy) if occupancy else 1.0
        if not share >= 0:
            raise UnreadableError(f"gives the atom {label or kind} the occupancy {occupancy}")
        if share and flag != "dum":
            place = [0.0 if row[axis] == "." else _number(row[axis]) for axis in range(3)]
            atoms.append((kind or label, *place, share))
            if not math.isfinite(sum(place)):
                raise UnreadableError(
                    f"gives the atom {label or kind} coordinates that are no numbers"
                )
    return atoms


def _number(text: str) -> float:
    """Reads "5.38(2)" as 5.38."""
    try:
        return float(text.strip("'\"").partition("(")[0])
    except ValueError:
        return np.nan
