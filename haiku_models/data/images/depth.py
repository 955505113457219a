"""Which values are black and white in an image of more than 8 bits.

Unsigned 16-bit files use their type's full range. Signed, 32-bit and float samples often hold
narrower data, so the narrowest usual span that holds the values is taken.
"""

from typing import NamedTuple

Span = tuple[float, float]  # black, white

BYTE: Span = (0, 255)
_OVERSHOOT = 0.25  # Resizing takes floats a little beyond black and white.
_SPANS: dict[str, list[Span]] = {
    "uint12": [(0, 2**12 - 1)],
    "uint16": [(0, 2**16 - 1)],
    "int16": [(0, 2**15 - 1), (-(2**15), 2**15 - 1)],
    "uint32": [BYTE, (0, 2**16 - 1), (0, 2**32 - 1)],
    "int32": [BYTE, (0, 2**16 - 1), (-(2**15), 2**15 - 1), (0, 2**31 - 1), (-(2**31), 2**31 - 1)],
}


class Levels(NamedTuple):
    """The `kind` of some samples, such as "int16" or "float", and their range."""

    kind: str
    low: float
    high: float

    def joined(self, other: "Levels") -> "Levels":
        """The range that covers both, which must have the same kind."""
        return Levels(self.kind, min(self.low, other.low), max(self.high, other.high))

    @property
    def span(self) -> Span:
        """The narrowest of the kind's usual spans that holds the range."""
        if self.kind == "float":
            return (0, 1) if self.low >= -_OVERSHOOT and self.high <= 1 + _OVERSHOOT else BYTE
        spans = _SPANS[self.kind]
        return next((s for s in spans if s[0] <= self.low and self.high <= s[1]), spans[-1])
