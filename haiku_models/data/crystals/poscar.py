"""Reading VASP's POSCAR and CONTCAR files.

pymatgen's reader takes no three scale factors, and invents elements for a file that names none.
"""

import itertools
import re

import numpy as np

from haiku_models.data.crystals import structure
from haiku_models.data.crystals.structure import Structure
from haiku_models.data.examples import UnreadableError


def parse(text: str) -> Structure:
    """Elements are named above their counts, or else after each position, or in the first line."""
    title, *rest = text.split("\n")
    lines = [words for line in rest if (words := re.split("[!#]", line)[0].split())]
    try:
        scale = np.array([float(word) for word in itertools.takewhile(_is_number, lines[0][:3])])
        lattice = _vectors(lines[1:4], 3)
        if len(scale) not in (1, 3):
            raise ValueError(
                f"expected a scale in its second line, got {' '.join(lines[0])[:40]!r}"
            )
        named = list(itertools.takewhile(lambda words: not words[0].isdigit(), lines[4:]))
        counted = list(
            itertools.takewhile(lambda words: words[0].isdigit(), lines[4 + len(named) :])
        )
        counts = [
            int(word) for words in counted for word in itertools.takewhile(str.isdigit, words)
        ]
        structure.check_count(sum(counts))
        body = lines[4 + len(named) + len(counted) :]
        mode, *rows = body[1:] if body[0][0][0] in "sS" else body
        positions = _vectors(rows[: sum(counts)], sum(counts))
    except UnreadableError:
        raise
    except (IndexError, ValueError) as error:
        cause = "it ends too soon" if isinstance(error, IndexError) else error
        raise UnreadableError(f"is neither a CIF nor a POSCAR file: {cause}") from error

    structure.check_cell(lattice / max(np.abs(lattice).max(), 1))
    if mode[0][0] in "cCkK":
        positions = np.linalg.solve(lattice.T, positions.T).T
    if scale[0] < 0:  # A negative scale is the cell's volume.
        scale = np.cbrt(-scale[:1] / abs(np.linalg.det(lattice)))
    names = [word for words in named for word in words]
    numbers = _numbers(names, counts, [row[-1] for row in rows[: len(positions)]], title)
    return Structure.of_atoms(lattice * scale[None], positions, numbers, np.ones(len(numbers)))


def _numbers(names: list[str], counts: list[int], last_words: list[str], title: str) -> np.ndarray:
    def elements(words: list[str]) -> list[int]:
        letters = [re.split("[^A-Za-z]", word)[0].capitalize() for word in words]
        found = [structure.atomic_number(word) for word in letters]
        exact = all(
            z and w in (structure.symbol(z), "D") for z, w in zip(found, letters, strict=True)
        )
        return found if exact else []

    if names and len(elements(names)) != len(counts):
        raise UnreadableError(
            f"should name {len(counts)} elements, and has {' '.join(names)[:40]!r}"
        )
    if not names and "F" not in last_words and (each := elements(last_words)):
        return np.array(each)
    if len(found := elements(names or title.split())) != len(counts):
        # A last word "F" may be fluorine, or a flag of selective dynamics.
        if "T" not in last_words and set(last_words) != {"F"} and (each := elements(last_words)):
            return np.array(each)
        raise UnreadableError("names no elements: add them in a line above their counts")
    return np.repeat(found, counts)


def _vectors(lines: list[list[str]], count: int) -> np.ndarray:
    if len(lines) < count or any(len(words) < 3 for words in lines):
        raise ValueError(f"expected {count} lines of three numbers")
    return np.array(
        [[float(word.lower().replace("d", "e")) for word in words[:3]] for words in lines]
    )


def _is_number(word: str) -> bool:
    return re.fullmatch(r"[-+]?[0-9.]+([eE][-+]?[0-9]+)?", word) is not None
