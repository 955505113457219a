"""A crystal as sites in a periodic cell.

Axes: N sites, K elements of a site.
"""

import functools
import re
from typing import Any, NamedTuple, Self

import numpy as np

from haiku_models.data.examples import UnreadableError
from haiku_models.errors import import_extra

MAX_SITES = 10_000
MAX_LENGTH = 1000.0
_SAME_PLACE = 0.1  # Rounded coordinates, such as 0.333, put an atom's images this far apart.
_LEAST_VOLUME_OF_A_SITE = 0.5
_MOST_OCCUPANCY = 1.05  # Rounded shares, and refinements, add up to a little over 1.


class Structure(NamedTuple):
    """Lengths are in angstroms.

    Attributes:
      lattice: [3, 3], a cell vector in each row.
      positions: [N, 3], as fractions of the cell vectors.
      elements: [N, K], atomic numbers; 0 fills a row.
      occupancies: [N, K].
    """

    lattice: np.ndarray
    positions: np.ndarray
    elements: np.ndarray
    occupancies: np.ndarray

    @classmethod
    def of_atoms(
        cls, lattice: np.ndarray, positions: np.ndarray, numbers: np.ndarray, shares: np.ndarray
    ) -> Self:
        """Checks atoms, and joins atoms at the same place into a site."""
        check_cell(lattice)
        check_count(len(positions))
        if not np.isfinite(positions).all():
            raise UnreadableError("has an atom whose coordinates are no numbers")
        first = first_at_place(lattice, positions)
        places, site = np.unique(first, return_inverse=True)
        if abs(np.linalg.det(lattice)) < _LEAST_VOLUME_OF_A_SITE * len(places):
            raise UnreadableError("is far too dense: lengths must be in angstroms")
        order = np.lexsort((numbers, site))
        column = np.arange(len(order)) - np.searchsorted(site[order], site[order])
        elements = np.zeros((len(places), column.max() + 1), np.uint8)
        occupancies = np.zeros(elements.shape, np.float32)
        elements[site[order], column] = numbers[order]
        occupancies[site[order], column] = shares[order]
        for full in np.flatnonzero(occupancies.sum(axis=1) > _MOST_OCCUPANCY)[:1]:
            held = " + ".join(
                f"{o:.3g} {symbol(z)}"
                for z, o in zip(elements[full], occupancies[full], strict=True)
                if z
            )
            where = ", ".join(f"{x:.4g}" for x in positions[places[full]])
            raise UnreadableError(f"has more than one atom at ({where}): {held}")
        return cls(lattice, positions[places] % 1, elements, occupancies)

    def contents(self) -> dict[str, float]:
        """How many atoms of each element the cell holds."""
        amounts = np.bincount(self.elements.ravel(), self.occupancies.ravel())
        return {symbol(number): float(amounts[number]) for number in np.flatnonzero(amounts)}

    def composition(self) -> str:
        """The elements' shares, which are the same for any cell of any polymorph."""
        amounts = self.contents()
        # The nudge keeps a share such as 1/16 off the edge at which it would round either way.
        return " ".join(f"{s}{x / sum(amounts.values()) + 1e-6:.3f}" for s, x in amounts.items())


def gemmi() -> Any:
    """The library that parses CIF, and knows space groups."""
    return import_extra("gemmi", "crystals")


@functools.cache
def symbol(number: int) -> str:
    """An element's symbol."""
    return str(gemmi().Element(int(number)).name)


@functools.lru_cache(maxsize=4096)
def atomic_number(label: str) -> int:
    """Reads "Fe", "FE2+", "Fe_pv", "O12" or "D"; 0 if no element begins the label."""
    letters = re.match("[A-Za-z]*", label)[0]  # type: ignore[index]
    if letters.lower() in ("wat", "water"):
        return 8
    if letters == "NH":  # Ammonium or an amine, and not nihonium.
        return 7
    return next(filter(None, (gemmi().Element(letters[:n]).atomic_number for n in (2, 1))), 0)


def check_cell(lattice: np.ndarray) -> None:
    """Refuses a cell that is flat or too large."""
    lengths = np.linalg.norm(lattice, axis=1)
    if not np.isfinite(lattice).all() or abs(np.linalg.det(lattice)) <= 1e-6 * lengths.prod():
        raise UnreadableError("has no cell with a volume")
    if lengths.max() > MAX_LENGTH:
        raise UnreadableError(
            f"has a cell edge of {lengths.max():,.0f} A; the limit is {MAX_LENGTH:,.0f}"
        )


def check_count(atoms: int) -> None:
    """Refuses a cell with no atom, or with too many."""
    if not 1 <= atoms <= MAX_SITES:
        raise UnreadableError(f"has {atoms:,} atoms in its cell; expected 1 to {MAX_SITES:,}")


def first_at_place(lattice: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """For each of `positions` [N, 3], the index of the first at the same place, in any cell."""
    first = np.empty(len(positions), int)
    for start in range(0, len(positions), 256):
        gaps = positions[start : start + 256, None] - positions[None, : start + 256]
        gaps = (gaps - gaps.round()) @ lattice
        is_near = np.einsum("ijk,ijk->ij", gaps, gaps) < _SAME_PLACE**2
        first[start : start + 256] = is_near.argmax(axis=1)
    while (first[first] != first).any():
        first = first[first]
    return first
