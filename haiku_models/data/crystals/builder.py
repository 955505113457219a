"""From a CIF or POSCAR file's bytes to its structure and its graph."""

import dataclasses
import importlib.metadata

import numpy as np

from haiku_models.data.crystals import cif, equivalence, neighbors, poscar
from haiku_models.data.crystals.structure import Structure, symbol
from haiku_models.data.examples import UnreadableError
from haiku_models.data.graphs.store import Graph

_VERSION = 2  # of what is cached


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
        bonds = neighbors.edges(found, self.max_neighbors, self.radius)
        group = found.composition()
        lengths = np.sort(bonds["distances"]).round(3)
        if self.merges_equivalent:
            nodes, bonds = equivalence.merge(nodes, bonds)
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
