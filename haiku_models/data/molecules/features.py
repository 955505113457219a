"""A SMILES string to a molecular graph, through RDKit.

Axes: N heavy atoms, E bonds in both directions, F features.
"""

import dataclasses
import re
from typing import Any

import numpy as np

from haiku_models.data.examples import UnreadableError
from haiku_models.data.graphs.store import Graph
from haiku_models.errors import import_extra

MAX_ATOMS = 2000
MAX_CHARACTERS = 20_000
_VERSION = 2  # of what is cached

# Each list is a one-hot group, with a last place for any other value.
_GROUPS: dict[str, tuple[Any, ...]] = {
    "GetSymbol": (
        *("C", "N", "O", "S", "F", "Cl", "Br", "I", "P", "Si", "B", "Se", "As", "H"),
        *("Li", "Na", "K", "Mg", "Ca", "Al", "Fe", "Co", "Ni", "Cu", "Zn", "Sn", "Hg", "Pt"),
    ),
    "GetDegree": (0, 1, 2, 3, 4),
    "GetTotalNumHs": (0, 1, 2, 3),
    "GetFormalCharge": (-1, 0, 1),
    "GetHybridization": (2, 3, 4),  # RDKit's numbers for sp, sp2 and sp3
}
_PLACES = [{value: place for place, value in enumerate(values)} for values in _GROUPS.values()]
_STARTS = np.cumsum([0, *(len(values) + 1 for values in _GROUPS.values())])
_RING_SIZES = (3, 4, 5, 6, 7)
SIZE = int(_STARTS[-1]) + 5 + len(_RING_SIZES) + 3
"""F: the groups, the flags and the mass, the rings, and the shares in three descriptors."""


@dataclasses.dataclass(frozen=True, repr=False)
class MoleculeBuilder:
    """Makes a SMILES string's graph, with node "features" [N, F].

    Attributes:
      with_scaffold: whether the graph's group is its Murcko scaffold.
      ignores_maps: whether atom-map numbers are left out of the scaffold and the identity.
    """

    with_scaffold: bool = False
    ignores_maps: bool = True

    def __call__(self, content: bytes) -> Graph:
        molecule = parse(content.decode(errors="replace"))
        atoms = [molecule.GetAtomWithIdx(index) for index in range(molecule.GetNumAtoms())]
        ends = np.argwhere(_rdkit().GetAdjacencyMatrix(molecule))[:, ::-1].astype(np.int16)
        elements = np.array([atom.GetAtomicNum() for atom in atoms], np.uint8)
        nodes = {"elements": elements, "features": _features(molecule, atoms)}
        if self.ignores_maps and any(atom.GetAtomMapNum() for atom in atoms):
            molecule = _unmapped(molecule)
        graph = Graph(nodes, {"ends": ends}, identity=_rdkit().MolToSmiles(molecule).encode())
        if not self.with_scaffold:
            return graph
        scaffolds = import_extra("rdkit.Chem.Scaffolds.MurckoScaffold", "molecules")
        return graph._replace(group=scaffolds.MurckoScaffoldSmiles(mol=molecule))

    def __repr__(self) -> str:
        version = import_extra("rdkit", "molecules").__version__
        return f"molecule {_VERSION} {version} {self.with_scaffold} {self.ignores_maps}"


def parse(smiles: str) -> Any:
    """Returns RDKit's molecule, or raises `UnreadableError`."""
    chem, text = _rdkit(), smiles.strip()
    if not text:
        raise UnreadableError("is empty")
    if len(text) > MAX_CHARACTERS:
        raise UnreadableError(f"has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    # RDKit would stop at a space or such a character, and read only the part before it.
    if odd := re.search(r"[^!-~]", re.sub(r" \|.*\|$", "", text)):
        raise UnreadableError(f"is no SMILES: it holds {odd[0]!r}")
    with import_extra("rdkit.rdBase", "molecules").BlockLogs():
        raw = chem.MolFromSmiles(text, sanitize=False)
        if raw is None:
            raise UnreadableError("is no SMILES: RDKit cannot parse it")
        if raw.GetNumAtoms() > MAX_ATOMS:
            raise UnreadableError(f"has {raw.GetNumAtoms():,} atoms; the limit is {MAX_ATOMS:,}")
        if (molecule := chem.MolFromSmiles(text)) is None:
            problems = [problem.Message() for problem in chem.DetectChemistryProblems(raw)]
            raise UnreadableError(f"is no possible molecule: {'; '.join(problems[:2]).strip()}")
    return molecule


def symbol(number: int) -> str:
    """An element's symbol."""
    return str(_rdkit().GetPeriodicTable().GetElementSymbol(int(number)))


def _unmapped(molecule: Any) -> Any:
    """Removes atom-map numbers. Parsing again also frees the mapped atoms' hydrogen counts."""
    for atom in molecule.GetAtoms():
        atom.SetAtomMapNum(0)
    return _rdkit().MolFromSmiles(_rdkit().MolToSmiles(molecule)) or molecule


def _rdkit() -> Any:
    return import_extra("rdkit.Chem", "molecules")


def _features(molecule: Any, atoms: list[Any]) -> np.ndarray:
    """The one-hot groups, flags, and each atom's share in logP, refractivity and polar surface."""
    descriptors = import_extra("rdkit.Chem.rdMolDescriptors", "molecules")
    groups = np.zeros((len(atoms), _STARTS[-1]))
    for getter, places, start in zip(_GROUPS, _PLACES, _STARTS, strict=False):
        found = [places.get(getattr(atom, getter)(), len(places)) for atom in atoms]
        groups[np.arange(len(atoms)), start + np.array(found)] = 1
    flags = [
        [
            *(atom.GetIsAromatic(), atom.IsInRing(), atom.GetChiralTag() != 0),
            *(atom.GetNumRadicalElectrons() > 0, atom.GetMass() / 100),
            *map(atom.IsInRingSize, _RING_SIZES),
        ]
        for atom in atoms
    ]
    crippen = np.array(descriptors._CalcCrippenContribs(molecule)) / [[1, 5]]
    surface = np.array(descriptors._CalcTPSAContribs(molecule))[:, None] / 20
    return np.hstack([groups, flags, crippen, surface]).astype(np.float16)
