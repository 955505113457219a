"""A crystal's graph: each site's nearest neighbours, periodic images included.

Cutting a list at the twelfth neighbour breaks ties by rounding and by order. Here a tied
shell shares the places that are left, by weights that change continuously with the distances.

Axes: N sites, C candidate neighbours of each, E edges.
"""

import dataclasses
import importlib.metadata

import numpy as np

from haiku_models.data.crystals import cif, poscar
from haiku_models.data.crystals.structure import Structure, symbol
from haiku_models.data.examples import UnreadableError
from haiku_models.data.graphs.store import Arrays, Graph
from haiku_models.errors import import_extra

TIE = 0.01
"""Distances that differ by less than this many angstroms are tied in part."""

_VERSION = 2  # of what is cached
_MOST_SKEW = 3.0
_CLOSEST = 1e-6

SAME_DISTANCE = 1e-4
"""Distances that differ by this many angstroms or less may count as equal."""


@dataclasses.dataclass(frozen=True, repr=False)
class CrystalBuilder:
    """Makes the graph of a CIF or POSCAR file, whose elements must be among `known`."""

    max_neighbors: int
    radius: float
    known: frozenset[int]
    merges_equivalent: bool = False

    def __call__(self, content: bytes) -> Graph:
        found = parse(content)
        if unknown := set(np.unique(found.elements).tolist()) - self.known - {0}:
            raise UnreadableError(
                f"holds {symbol(min(unknown))}, for which there are no atom features"
            )
        nodes = {"elements": found.elements, "occupancies": found.occupancies}
        bonds = edges(found, self.max_neighbors, self.radius)
        group = found.composition()
        lengths = np.sort(bonds["distances"]).round(3)
        if self.merges_equivalent:
            nodes, bonds = merge_equivalent(nodes, bonds)
        return Graph(nodes, bonds, group, group.encode() + lengths.tobytes())

    def __repr__(self) -> str:
        versions = [importlib.metadata.version(name) for name in ("gemmi", "pymatgen-core")]
        options = self.max_neighbors, self.radius, self.merges_equivalent
        return f"crystal {_VERSION} {versions} {options} {sorted(self.known)}"


def as_text(content: bytes) -> str:
    """Decodes to ASCII. Other characters occur only in remarks and names, and CIF forbids them."""
    is_wide = content[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").encode("ascii", "replace").decode()


def parse(content: bytes) -> Structure:
    """Reads either format, told by content."""
    text = as_text(content)
    if not text.strip():
        raise UnreadableError("is empty")
    return cif.parse(text) if cif.is_cif(text) else poscar.parse(text)


def edges(crystal: Structure, max_neighbors: int, radius: float) -> dict[str, np.ndarray]:
    """Returns "ends" [E, 2], "distances" [E] and "weights" [E], in order of the receiving site."""
    senders, distances = _candidates(crystal, max_neighbors, radius)
    last, beyond = distances[:, max_neighbors - 1, None], distances[:, max_neighbors, None]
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


def merge_equivalent(nodes: Arrays, edges: Arrays) -> tuple[Arrays, Arrays]:
    """Keeps a single site for each set of equivalent sites, and a single edge for equal edges.

    Sites are equivalent if they hold the same elements, and have equivalent neighbours at the same
    distances. Colour refinement finds them with no space group. Message passing gives such sites
    the same features. The nodes gain "counts" [N], and the edges' weights are summed.
    """
    shells = _shells(edges["distances"])
    colours = _colours(nodes, edges["ends"], shells)
    _, firsts, counts = np.unique(colours, return_index=True, return_counts=True)
    kept = {name: array[firsts] for name, array in nodes.items()}

    senders, receivers = colours[edges["ends"]].T
    keys = (receivers * len(firsts) + senders) * len(shells) + shells
    _, samples, bundles = np.unique(keys, return_index=True, return_inverse=True)
    weights = np.bincount(bundles, edges["weights"])
    distances = np.bincount(bundles, edges["weights"] * edges["distances"].astype(float)) / weights
    ends = np.stack([senders[samples], receivers[samples]], axis=1)
    bundled = {
        "ends": ends.astype(edges["ends"].dtype),
        "distances": distances.astype(np.float32),
        "weights": (weights / counts[ends[:, 1]]).astype(np.float32),
    }
    return kept | {"counts": counts.astype(np.int16)}, bundled


def _shells(distances: np.ndarray) -> np.ndarray:
    """Numbers distances [E], so that distances with equal numbers are within `SAME_DISTANCE`."""
    values, places = np.unique(distances.astype(float), return_inverse=True)
    is_first = np.diff(values, prepend=-1.0) > SAME_DISTANCE
    # A glass has no gaps, so a run of close distances is cut too.
    starts = np.maximum.accumulate(np.where(is_first, values, 0))
    cuts = (values - starts) // SAME_DISTANCE
    return (np.cumsum(is_first | (np.diff(cuts, prepend=0) != 0)) - 1)[places]


def _colours(nodes: Arrays, ends: np.ndarray, shells: np.ndarray) -> np.ndarray:
    """Numbers the sites [N] from 0, with equal numbers for equivalent sites."""
    senders, receivers = ends.T
    colours = _numbered(np.hstack([nodes["elements"], nodes["occupancies"]]))
    slots = np.arange(len(ends)) - np.searchsorted(receivers, receivers)
    neighbour_colours = np.full((len(colours), slots.max(initial=0) + 1), -1)
    while True:
        neighbour_colours[receivers, slots] = colours[senders] * len(shells) + shells
        finer = _numbered(np.hstack([colours[:, None], np.sort(neighbour_colours, axis=1)]))
        if finer.max() == colours.max():
            return colours
        colours = finer


def _numbered(rows: np.ndarray) -> np.ndarray:
    return np.unique(rows, axis=0, return_inverse=True)[1].ravel()
