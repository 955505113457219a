"""Graphs of any sizes, concatenated into flat arrays.

Axes: G graphs, N nodes, E edges.
"""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

Arrays = dict[str, np.ndarray]
_LISTS = ("num_nodes", "num_edges", "groups", "digests", "errors")


class Graph(NamedTuple):
    """One graph.

    Attributes:
      nodes: arrays [N, ...], with the atomic numbers as "elements".
      edges: arrays [E, ...], with "ends" [E, 2]: the sender and the receiver among these nodes.
      group: its composition or scaffold, which a split can keep together.
      identity: equal for copies of one crystal or molecule, however they are written.
    """

    nodes: Arrays
    edges: Arrays
    group: str = ""
    identity: bytes = b""


@dataclasses.dataclass(frozen=True)
class Graphs:
    """G entries. An unreadable entry has its reason in `errors`, and no node."""

    nodes: Arrays
    edges: Arrays
    num_nodes: np.ndarray
    num_edges: np.ndarray
    groups: np.ndarray
    digests: np.ndarray  # of each identity
    errors: np.ndarray

    def __len__(self) -> int:
        return len(self.num_nodes)

    @classmethod
    def of(cls, entries: Sequence[Graph | str]) -> Self:
        """Packs graphs, and reasons in place of graphs."""
        graphs = [Graph({}, {}) if isinstance(entry, str) else entry for entry in entries]
        return cls(
            _joined([graph.nodes for graph in graphs]),
            _joined([graph.edges for graph in graphs]),
            np.array([len(graph.nodes.get("elements", ())) for graph in graphs], np.int32),
            np.array([len(graph.edges.get("ends", ())) for graph in graphs], np.int32),
            np.array([graph.group for graph in graphs], str),
            np.array([hashlib.sha256(graph.identity).digest() for graph in graphs], "S12"),
            np.array([entry if isinstance(entry, str) else "" for entry in entries], str),
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenates the parts' graphs."""
        lists = (np.concatenate([getattr(part, name) for part in parts]) for name in _LISTS)
        return cls(_joined([p.nodes for p in parts]), _joined([p.edges for p in parts]), *lists)

    def take(self, rows: np.ndarray) -> Self:
        """The entries at these indices."""
        nodes, edges = (_members(counts, rows) for counts in (self.num_nodes, self.num_edges))
        return type(self)(
            {name: array[nodes] for name, array in self.nodes.items()},
            {name: array[edges] for name, array in self.edges.items()},
            *(getattr(self, name)[rows] for name in _LISTS),
        )

    __getitem__ = take

    def elements(self) -> list[np.ndarray]:
        """Each entry's atomic numbers."""
        numbers = self.nodes.get("elements", np.zeros(0, np.uint8))
        return [np.unique(x[x > 0]) for x in np.split(numbers, np.cumsum(self.num_nodes)[:-1])]

    def to_arrays(self) -> Arrays:
        """The inverse of `from_arrays`."""
        named = {
            f"{kind}.{k}": v for kind in ("nodes", "edges") for k, v in getattr(self, kind).items()
        }
        return named | {name: getattr(self, name) for name in _LISTS}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Reads a flat dict, as a cache holds."""
        nodes, edges = (
            {k.removeprefix(kind): v for k, v in arrays.items() if k.startswith(kind)}
            for kind in ("nodes.", "edges.")
        )
        return cls(nodes, edges, *(arrays[name] for name in _LISTS))


def _members(counts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Where the nodes or edges of the graphs `rows` are."""
    shifts = (np.cumsum(counts) - counts)[rows] - (np.cumsum(counts[rows]) - counts[rows])
    return np.repeat(shifts, counts[rows]) + np.arange(counts[rows].sum())


def _joined(parts: Sequence[Arrays]) -> Arrays:
    """Narrower arrays get columns of zeros: some crystals have more elements on a site."""
    present = [part for part in parts if part]

    def column(name: str) -> np.ndarray:
        arrays = [part[name] for part in present]
        shapes = {array.shape[1:] for array in arrays}
        if len(shapes) > 1:
            arrays = [np.pad(a, ((0, 0), (0, max(shapes)[0] - a.shape[1]))) for a in arrays]
        return np.concatenate(arrays)

    return {name: column(name) for name in (present[0] if present else ())}
