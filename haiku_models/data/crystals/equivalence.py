"""Merging a crystal's equivalent sites, which makes its graph smaller and changes no output.

Axes: N sites, E edges.
"""

import numpy as np

from haiku_models.data.graphs.store import Arrays

SAME_DISTANCE = 1e-4
"""Distances that differ by this many angstroms or less may count as equal."""


def merge(nodes: Arrays, edges: Arrays) -> tuple[Arrays, Arrays]:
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
