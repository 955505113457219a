"""The fenced blocks of the README and the manual."""

import re
from typing import NamedTuple

from support import ROOT

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_MARK = "<!-- Not run in CI: .+ -->\n"


class Block(NamedTuple):
    page: str
    language: str
    code: str
    is_excused: bool  # by a mark on the line before it, or by one that stands alone above it


def text(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page):
    found = []
    for match in _FENCED.finditer(text(page)):
        is_excused = re.search(f"{_MARK}(\n|\\Z)", match.string[: match.start()])
        found.append(Block(page, match[1], match[2], bool(is_excused)))
    return found


def block(page, words):
    """The code of a page's one block that has `words`. Give both as literals: see `taken`."""
    (code,) = [own.code for own in blocks(page) if words in own.code]
    return code


def taken():
    """The code of each block that a test asks for by name."""
    sources = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("tests/test_*.py"))
    calls = re.findall(r'\b(?:block|commands)\("(\w+\.md)", "([^"]+)"\)', sources)
    return {block(page, words) for page, words in calls}


def lines(code):
    """The commands of a shell block."""
    return code.replace("\\\n", "").splitlines()
