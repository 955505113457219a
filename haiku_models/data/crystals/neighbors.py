"""A crystal's graph: each site's nearest neighbours, periodic images included.

Cutting a list at the twelfth neighbour breaks ties by rounding and by order. Here a tied
shell shares the places that are left, by weights that change continuously with the distances.

Axes: N sites, C candidate neighbours of each, E edges.
"""

import numpy as np

from haiku_models.data.crystals.structure import Structure
from haiku_models.data.examples import UnreadableError
from haiku_models.errors import import_extra

TIE = 0.01
"""Distances that differ by less than this many angstroms are tied in part."""

_MOST_SKEW = 3.0
_CLOSEST = 1e-6


def edges(crystal: Structure, max_neighbors: int, radius: float) -> dict[str, np.ndarray]:
    """Returns "ends" [E, 2], "distances" [E] and "weights" [E], in order of the receiving site."""
    senders, distances = _candidates(crystal, max_neighbors, radius)
    last, beyond = distances[:, max_neighbors - 1, None], distances[:, max_neighbors, None]
    # An edge's weight lies between these bounds. Tied edges share what the lower bounds leave.
    surely = np.clip((beyond - distances) / TIE, 0, 1)
    possibly = np.clip(1 - (distances - last) / TIE, 0, 1)
    left, tied = max_neighbors - surely.sum(axis=1), (possibly - surely).sum(axis=1)
    weights = surely + (possibly - surely) * (left / np.maximum(tied, 1e-12))[:, None]
    weights *= np.clip(1 + (radius - distances) / TIE, 0, 1)
    receivers, slots = kept = np.nonzero(weights > 0)
    return {
        "ends": np.stack([senders[receivers, slots], receivers], axis=1).astype(np.int16),
        "distances": distances[kept].astype(np.float32),
        "weights": weights[kept].astype(np.float32),
    }


def _candidates(crystal: Structure, count: int, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Senders and distances [N, C] in rising order, out to where no weight is left."""
    search = import_extra("pymatgen.optimization.neighbors", "crystals").find_points_in_spheres
    lattice, points = _compact(crystal)
    sites, farthest = len(points), radius + 3 * TIE
    # Most sites have their neighbours in a sphere that would hold twice as many on average.
    reach = np.cbrt(2 * count * abs(np.linalg.det(lattice)) / sites / (4 / 3 * np.pi))
    while True:
        reach = min(max(reach, 1.0), farthest)
        receivers, senders, _, found = search(points, points, reach, np.ones(3, np.int64), lattice)
        order = np.lexsort((found, receivers))
        order = order[found[order] > _CLOSEST]
        receivers, senders, found = receivers[order], senders[order], found[order]
        slots = np.arange(len(order)) - np.searchsorted(receivers, receivers)
        distances = np.full((sites, max(slots.max(initial=0), count) + 1), farthest + TIE)
        distances[receivers, slots] = found
        if reach == farthest or distances[:, count - 1].max() + TIE < reach:
            table = np.zeros(distances.shape, int)
            table[receivers, slots] = senders
            return table, distances
        reach *= 1.3


def _compact(crystal: Structure) -> tuple[np.ndarray, np.ndarray]:
    """The lattice and the sites' places in it, with a skewed cell replaced by its reduced cell."""
    lattice, points = crystal.lattice, crystal.positions @ crystal.lattice
    if np.linalg.norm(lattice, axis=1).prod() > _MOST_SKEW * abs(np.linalg.det(lattice)):
        lattice = import_extra("pymatgen.core.lattice", "crystals").Lattice(lattice).lll_matrix
        points = np.linalg.solve(lattice.T, points.T).T % 1 @ lattice
    if np.linalg.norm(lattice, axis=1).min() < 0.5:
        raise UnreadableError("repeats itself within half an angstrom: check its cell")
    return np.array(lattice, order="C"), np.ascontiguousarray(points)
