"""A CIF file's text, cut down before gemmi parses it: to one block, or to the structure's items."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from haiku_models.data.examples import UnreadableError
from haiku_models.errors import listing

_STRUCTURE = re.compile(
    r"(?i)(?<!\S)_(cell_(length|angle)_|atom_site_(?!aniso)|chemical_formula_sum"
    r"|symmetry|space_group)"
)
_HAS_ATOMS = re.compile(r"(?i)_atom_site[_.]fract_x")


class _Block(NamedTuple):
    name: str
    lines_before: int
    lines: list[str]


def undotted(text: str) -> str:
    """Spells the newer dictionaries' `_cell.length_a` as `_cell_length_a`."""
    if not re.search(r"(?i)_(cell\.length_a|atom_site\.fract_x)", text):
        return text
    return re.sub(r"(?<!\S)(_\w+)\.(?=\w)", r"\1_", text)


def chosen(text: str, wanted: str) -> str:
    """The text of the block whose name, or index from 0, is `wanted`.

    Blank lines before it keep the file's numbering.
    """
    found = _structures(text)
    named = [block for block in found if block.name.lower() == wanted.lower()]
    if len(named) == 1:
        block = named[0]
    elif wanted.isdecimal() and int(wanted) < len(found):
        block = found[int(wanted)]
    else:
        names = listing([block.name for block in found]) or "none"
        raise UnreadableError(
            f"has {len(named)} structures called {wanted!r}; its blocks are {names}"
        )
    return "\n" * block.lines_before + "".join(block.lines)


def _structures(text: str) -> list[_Block]:
    blocks: list[_Block] = []
    for number, (line, word) in enumerate(_lines(text)):
        if word.lower().startswith("data_"):
            blocks.append(_Block(word[5:], number, []))
        if blocks:
            blocks[-1].lines.append(line)
    return [block for block in blocks if any(map(_HAS_ATOMS.search, block.lines))]


def structure_only(text: str) -> str:
    """Blanks the items and loops that say nothing of the cell, the atoms or the symmetry."""
    items: list[list[str]] = [[]]
    is_wanted = [True]
    in_loop_header = False
    for line, word in _lines(text):
        is_tag = word.startswith("_")
        in_loop_header &= not is_tag or all(token[0] in "_#" for token in line.split()[:2])
        is_loop = word.lower() == "loop_"
        is_block = word.lower().startswith("data_")
        if is_loop or is_block or (is_tag and not in_loop_header):
            items.append([])
            is_wanted.append(is_block)
        items[-1].append(line)
        if is_tag or is_loop:
            is_wanted[-1] |= _STRUCTURE.search(line) is not None
        if word:
            in_loop_header = is_loop or (is_tag and in_loop_header)
    kept = zip(items, is_wanted, strict=True)
    return "".join("".join(lines) if wanted else "\n" * len(lines) for lines, wanted in kept)


def _lines(text: str) -> Iterator[tuple[str, str]]:
    """Each line with its first word: none in a comment, and ";" in a field of several lines."""
    in_field = False
    for line in text.splitlines(keepends=True):
        is_edge = line.startswith(";")
        words = [";"] if in_field or is_edge else line.partition("#")[0].split()
        in_field ^= is_edge
        yield line, words[0] if words else ""
