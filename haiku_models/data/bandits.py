"""Contextual bandit problems: the wheel, and a table's classes (Riquelme et al. 2018).

Axes: N contexts, D features, A actions, K classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haiku_models.errors import UsageError, listing

WHEEL = "builtin:wheel"
WHEEL_COLUMNS = ("x", "y")
_WHEEL_SIZES = {"train": 100_000, "validation": 2000}
_MUSHROOM_CLASSES = (["e", "p"], ["edible", "poisonous"])


class Payoffs(NamedTuple):
    """What each action pays in each class of context.

    Attributes:
      actions: the actions' names.
      means: [K, A].
      spreads: [K, A], the standard deviations.
      normal: whether a reward is normal about its mean, or else the mean ± the spread.
    """

    actions: list[str]
    means: np.ndarray
    spreads: np.ndarray
    normal: bool = False

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest reward, ignoring a normal's tails."""
        return float((self.means - self.spreads).min()), float((self.means + self.spreads).max())


class Contexts(NamedTuple):
    """Contexts with their classes."""

    inputs: np.ndarray  # [N, D]
    classes: np.ndarray  # [N]


def wheel_payoffs() -> Payoffs:
    """Class 4 is the disc's middle. Classes 0 to 3, the quadrants of its rim, each have a prize."""
    means, spreads = np.tile([1, 1, 1, 1, 1.2], (5, 1)), np.full((5, 5), 0.05)
    rim = np.arange(4)
    means[rim, rim], spreads[rim, rim] = 50, 0.01
    return Payoffs([str(action) for action in range(5)], means, spreads, normal=True)


def wheel_contexts(delta: float, seed: int) -> dict[str, Contexts]:
    """Points that are uniform in the unit disc, whose rim starts at radius `delta`."""
    rng, parts = np.random.default_rng(seed), {}
    for name, size in _WHEEL_SIZES.items():
        radius, angle = np.sqrt(rng.uniform(size=size)), rng.uniform(0, 2 * np.pi, size)
        x, y = radius * np.cos(angle), radius * np.sin(angle)
        classes = np.where(radius >= delta, 2 * (x < 0) + (y < 0), 4)
        parts[name] = Contexts(wheel_features(np.stack([x, y], axis=1)), classes)
    return parts


def wheel_features(points: np.ndarray) -> np.ndarray:
    """Standardises points [N, 2] of the disc, whose coordinates have a spread of a half."""
    return 2 * points


def class_payoffs(classes: Sequence[str], rewards: str | None) -> Payoffs:
    """Returns a table's payoffs: "classes", "mushroom", or None to choose by the class names."""
    is_mushroom = [name.casefold() for name in classes] in _MUSHROOM_CLASSES
    if rewards == "classes" or (rewards is None and not is_mushroom):
        return Payoffs(list(classes), np.eye(len(classes)), np.zeros((len(classes),) * 2))
    if not is_mushroom:
        raise UsageError(
            f"bandit.rewards: 'mushroom' needs the classes e and p, or edible and poisonous; got "
            f"{listing(classes)}. Check data.target."
        )
    # Eating a poisonous mushroom pays 5 or -35.
    return Payoffs(
        ["abstain", "eat"], np.array([[0, 5], [0, -15.0]]), np.array([[0, 0], [0, 20.0]])
    )
