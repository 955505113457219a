"""Something that is wrong with an installation."""

from typing import NamedTuple


class Finding(NamedTuple):
    """What is wrong, and what to do. One that is not `serious` is a warning."""

    text: str
    advice: str
    serious: bool = True
