"""CGCNN's features of each element: a user's atom_init.json, or one-hot groups of properties."""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from haiku_models.errors import UsageError, import_extra

HEAVIEST = 118
Features = dict[str, list[float]]
"""By atomic number, as atom_init.json has them."""

_BINS = 10


def read(path: Path) -> Features:
    """Reads and checks an atom_init.json."""
    try:
        stored = json.loads(path.read_bytes())
        table, numbers = np.array(list(stored.values()), float), [int(key) for key in stored]
        if table.ndim != 2 or not table.size or not np.isfinite(table).all():
            raise ValueError("they are no lists of numbers")
        if not 1 <= min(numbers) <= max(numbers) <= HEAVIEST:
            raise ValueError(f"its keys go from {min(numbers)} to {max(numbers)}")
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UsageError(
            f'{path}: expected equally long lists by atomic number, as {{"1": [0, 1], ...}}'
            f" ({error}). Mend it, or remove it to use the built-in features."
        ) from error
    return {str(number): row for number, row in sorted(zip(numbers, table.tolist(), strict=True))}


def built_in() -> Features:
    """92 features from pymatgen's data, in the nine groups of Xie and Grossman (2018).

    A property that is not known leaves its group at zero.
    """
    element = import_extra("pymatgen.core.periodic_table", "crystals").Element
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pymatgen warns of each value that it lacks.
        return {str(z): _features(element.from_Z(z)) for z in range(1, HEAVIEST + 1)}


def _features(element: Any) -> list[float]:
    def binned(value: Any, low: float, high: float, log: bool = False) -> int | None:
        if value is None or not np.isfinite(float(value)):
            return None
        x, low, high = np.log([value, low, high]) if log else (float(value), low, high)
        return int(np.clip((x - low) / (high - low) * _BINS, 0, _BINS - 1))

    is_inner = element.is_lanthanoid or element.is_actinoid
    # The place in its series tells one lanthanide or actinide from the next.
    valence = (element.Z - (57 if element.is_lanthanoid else 89)) % 12
    if not is_inner:
        valence = 1 if element.Z == 2 else element.group - (1 if element.group <= 12 else 11)
    radius = import_extra("gemmi", "crystals").Element(element.Z).covalent_r
    groups = [
        (19, 0 if is_inner else element.group),
        (7, element.row - 1),
        (_BINS, binned(element.X, 0.5, 4.0)),
        (_BINS, binned(radius, 0.25, 2.5)),
        (12, valence),
        (_BINS, binned(element.ionization_energy, 3.7, 27.0, log=True)),
        (_BINS, binned(element.data.get("Electron affinity"), -1.0, 3.7)),
        (4, "spdf".index(element.block)),
        (_BINS, binned(element.molar_volume, 4.4, 74.0, log=True)),
    ]
    return [float(place == index) for size, index in groups for place in range(size)]
