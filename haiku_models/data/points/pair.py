"""A source cloud and its target, each with its own centre and scale.

Axes: N points, D coordinates.
"""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from haiku_models.data.points import reading
from haiku_models.errors import UsageError


@dataclasses.dataclass(frozen=True)
class PairSpec:
    """The `data` section of a point cloud recipe. docs/points.md explains each key."""

    path: str = "builtin:sphere"
    target_path: str | None = None


class Frame(NamedTuple):
    """A cloud's centre [D], and its points' root mean square distance from the centre."""

    centre: Sequence[float]
    radius: float

    @classmethod
    def of(cls, points: np.ndarray) -> Self:
        """Measures a cloud [N, D]."""
        return cls(points.mean(axis=0).tolist(), float(np.sqrt(points.var(axis=0).sum())) or 1.0)

    def into(self, points: Any) -> Any:
        """Normalises [N, D] in the file's units. Use float64: geographic coordinates need it."""
        return (points - np.array([self.centre])) / self.radius

    def out_of(self, points: Any) -> Any:
        """The inverse of `into`."""
        return points * self.radius + np.array([self.centre])


class Pair(NamedTuple):
    """Two clouds [N, D], of any sizes, in their files' units."""

    source: np.ndarray
    target: np.ndarray

    @classmethod
    def load(cls, spec: PairSpec) -> tuple[Self, list[str]]:
        """Reads both clouds, and also returns the names of the source's coordinates."""
        if spec.target_path is None and not spec.path.startswith("builtin:"):
            raise UsageError(
                f"data.target_path: expected the cloud to move {spec.path} onto, as an .npy, .xyz "
                "or .csv file."
            )
        source, columns = reading.whole("data.path", spec.path)
        target, _ = reading.whole("data.target_path", spec.target_path or "builtin:torus", columns)
        return cls(source, target), columns

    def fingerprints(self) -> dict[str, str]:
        """Hashes of the points, by the config key that named them."""
        return {
            key: hashlib.sha256(repr(points.shape).encode() + points.tobytes()).hexdigest()
            for key, points in zip(("data.path", "data.target_path"), self, strict=True)
        }
