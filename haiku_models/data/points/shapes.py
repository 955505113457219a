"""Generated clouds, to try the recipe with."""

import numpy as np

from haiku_models.errors import check_choice

_POINTS = 5000
_TUBE = 0.3


def sphere(count: int, rng: np.random.Generator) -> np.ndarray:
    """Points [count, 3] spread evenly over the unit sphere."""
    directions = rng.normal(size=(count, 3))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def torus(count: int, rng: np.random.Generator) -> np.ndarray:
    """Points [count, 3] on a tube around the unit circle, at evenly drawn angles."""
    around, across = rng.uniform(0, 2 * np.pi, (2, count))
    radius = 1 + _TUBE * np.cos(across)
    return np.stack([radius * np.cos(around), radius * np.sin(around), _TUBE * np.sin(across)], 1)


def builtin(key: str, path: str) -> np.ndarray:
    """Returns the cloud that `builtin:NAME` stands for."""
    shapes = {"builtin:sphere": sphere, "builtin:torus": torus}
    check_choice(key or "input", path, shapes)
    return shapes[path](_POINTS, np.random.default_rng(0))
