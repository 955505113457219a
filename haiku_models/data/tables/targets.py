"""What a model predicts, and the scale on which it learns it.

Axes: N rows, T targets.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import scipy  # SciPy imports `special` on first use.

from haiku_models.errors import listing

Scaling = Literal["standard", "range"]
"""To mean 0 and variance 1, or from the training range to [-1, 1]."""

LOG_LINKS = ("poisson", "gamma", "tweedie")
"""The values of `regression_loss` with which a model gives the logarithm of the mean."""
CLASS = "class"  # The name of a target that comes from folders and not a column.
EDGE = 0.005  # Values at a bound move this far inside, where their logit is finite.
_SHARE_AT_A_LIMIT = 0.02
_LEAST_AT_A_LIMIT = 10


class Transform(NamedTuple):
    """A rising map from a target's possible values to the whole line."""

    forward: Callable[[np.ndarray], np.ndarray]
    inverse: Callable[[np.ndarray], np.ndarray]
    slope: Callable[[np.ndarray], np.ndarray]
    allows: Callable[[np.ndarray], np.ndarray]
    domain: str


def _inside(share: np.ndarray) -> np.ndarray:
    return EDGE + (1 - 2 * EDGE) * share


TRANSFORMS = {
    "none": Transform(np.asarray, np.asarray, np.ones_like, np.isfinite, "finite"),
    "log": Transform(np.log, np.exp, np.reciprocal, lambda y: y > 0, "above 0 (log1p allows 0)"),
    "log1p": Transform(
        np.log1p,
        lambda z: np.expm1(np.maximum(z, 0)),
        lambda y: 1 / (1 + y),
        lambda y: y >= 0,
        "0 or more",
    ),
    "logit": Transform(
        lambda y: scipy.special.logit(_inside(y)),
        lambda z: np.clip((scipy.special.expit(z) - EDGE) / (1 - 2 * EDGE), 0, 1),
        lambda y: (1 - 2 * EDGE) / (_inside(y) * (1 - _inside(y))),
        lambda y: (y >= 0) & (y <= 1),
        "within data.target_bounds",
    ),
}


@dataclasses.dataclass(frozen=True)
class NumberTargets:
    """One or more numbers to predict: mapped from their bounds, transformed, then scaled."""

    task: ClassVar[str] = "regression"

    names: Sequence[str]
    transform: str
    bounds: Sequence[float]  # mapped to 0 and 1 before the transform
    center: Sequence[float] = ()  # [T]
    scale: Sequence[float] = ()  # [T]
    std: Sequence[float] = ()  # [T], of the training values in their own units
    limits: Sequence[Sequence[float | None]] = ()  # [T, 2] or none, which predictions stay within
    allows_gaps: bool = False  # whether a row may lack some of the targets, which are then NaN

    def fit(self, values: np.ndarray, scaling: Scaling) -> Self:
        """Returns a copy that is scaled to the training `values` [N, T]."""
        line = TRANSFORMS[self.transform].forward(self._share(values))
        lowest, highest = np.nanmin(line, axis=0), np.nanmax(line, axis=0)
        if scaling == "range":
            center = (highest + lowest) / 2
            scale = (highest - lowest) / 2
        else:
            center = np.nanmean(line, axis=0)
            scale = np.nanstd(line, axis=0)
        spreads = scale, np.nanstd(values, axis=0)
        scale, std = (np.where(lowest == highest, 1.0, spread).tolist() for spread in spreads)
        return dataclasses.replace(self, center=center.tolist(), scale=scale, std=std)

    def with_limits(self, values: np.ndarray, *, finds_piles: bool = True) -> Self:
        """Keeps predictions to the sign of the training `values` [N, T], if all have one sign.

        With `finds_piles`, the lowest or the highest value is a limit if many equal it. That is
        how a count of zero or a cap shows. Elsewhere a model is free to extrapolate.
        """

        def lower_limit(with_gaps: np.ndarray) -> float | None:
            column = with_gaps[~np.isnan(with_gaps)]
            least = max(_SHARE_AT_A_LIMIT * len(column), _LEAST_AT_A_LIMIT)
            lowest = float(column.min())
            if lowest == column.max() or (finds_piles and np.sum(column == lowest) >= least):
                return lowest
            has_one_sign = lowest >= 0 and len(column) >= _LEAST_AT_A_LIMIT
            return lowest / 2 if has_one_sign and self.transform == "none" else None

        limits = []
        for column in values.T:
            upper = lower_limit(-column)
            limits.append([lower_limit(column), None if upper is None else 0.0 - upper])
        return dataclasses.replace(self, limits=limits)

    def for_log_link(self, means: np.ndarray) -> Self:
        """Returns a copy that is scaled to the training `means` [T], and is never below 0."""
        return dataclasses.replace(
            self, center=[0.0] * len(means), scale=means.tolist(), limits=[[0.0, None]] * len(means)
        )

    def column(self, index: int) -> Self:
        """One of the targets, by itself."""
        fields = ("names", "center", "scale", "std", "limits")
        picked: dict[str, Any] = {name: getattr(self, name)[index : index + 1] for name in fields}
        return dataclasses.replace(self, **picked)

    @functools.cached_property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper limits, each [T] in their own units, and infinite for none."""
        limits = np.array(self.limits or [[None, None]] * len(self.names), float)
        return np.nan_to_num(limits[:, 0], nan=-np.inf), np.nan_to_num(limits[:, 1], nan=np.inf)

    @functools.cached_property
    def encoded_ends(self) -> tuple[np.ndarray, np.ndarray]:
        """`ends` on the model's scale."""
        ends = np.stack(self.ends)
        with np.errstate(invalid="ignore"):
            lower, upper = np.where(np.isfinite(ends), self.encode(ends), ends)
        return lower, upper

    def allows(self, values: np.ndarray) -> np.ndarray:
        """Marks the values [N, T] that the transform can take."""
        return TRANSFORMS[self.transform].allows(self._share(values))

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Maps values [N, T] in their own units to the model's scale."""
        return (TRANSFORMS[self.transform].forward(self._share(values)) - self.center) / self.scale

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        """Maps [..., T] on the model's scale back to the targets' own units."""
        low, high = self.bounds
        line = encoded * np.array(self.scale) + self.center
        with np.errstate(over="ignore"):  # An infinite bound is a true answer for a wild input.
            values = low + (high - low) * TRANSFORMS[self.transform].inverse(line)
        return values.clip(*self.ends)

    def log_slope(self, values: np.ndarray) -> np.ndarray:
        """The log of `encode`'s derivative, [N, T], which carries a density between the scales."""
        slope = TRANSFORMS[self.transform].slope(self._share(values))
        return np.log(slope / (self.bounds[1] - self.bounds[0]) / self.scale)

    def _share(self, values: np.ndarray) -> np.ndarray:
        return (values - self.bounds[0]) / (self.bounds[1] - self.bounds[0])


@dataclasses.dataclass(frozen=True)
class ClassTarget:
    """One column of classes: the values that the training rows hold."""

    task: ClassVar[str] = "classification"

    names: Sequence[str]
    classes: Sequence[str]
    label_type: str | None = None  # as in `data.labels`; None infers it from the classes

    def encode(self, labels: np.ndarray) -> np.ndarray:
        """Class indices [N] need no encoding."""
        return labels


Target = NumberTargets | ClassTarget
TARGET_KINDS: dict[str, type[Target]] = {"regression": NumberTargets, "classification": ClassTarget}


@dataclasses.dataclass(frozen=True)
class SeparateTargets:
    """T columns of one task, each fitted separately, so that any label may be missing.

    Their values are [N, T]: numbers or class indices, and NaN where there is none.
    """

    columns: Sequence[Target]

    @property
    def task(self) -> str:
        """The task, which all columns share."""
        return self.columns[0].task

    @property
    def names(self) -> list[str]:
        """The columns' names."""
        return [column.names[0] for column in self.columns]

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Maps values [N, T] to the model's scale."""
        return np.hstack([c.encode(values[:, [index]]) for index, c in enumerate(self.columns)])

    def for_log_link(self, means: np.ndarray) -> Self:
        """As `NumberTargets.for_log_link`."""
        numbers = [column for column in self.columns if isinstance(column, NumberTargets)]
        return type(self)([c.for_log_link(means[[index]]) for index, c in enumerate(numbers)])


AnyTarget = Target | SeparateTargets


def to_json(target: AnyTarget) -> dict[str, Any]:
    """Returns the keys of preprocessing.json that describe a target."""
    if isinstance(target, SeparateTargets):
        return {"targets": {"task": target.task, **dataclasses.asdict(target)}}
    return {"task": target.task, "target": dataclasses.asdict(target)}


def from_json(stored: Mapping[str, Any]) -> AnyTarget:
    """Reads the target from any run's preprocessing.json."""
    if "targets" in stored:
        kind = TARGET_KINDS[stored["targets"]["task"]]
        return SeparateTargets([kind(**column) for column in stored["targets"]["columns"]])
    if "target" not in stored:  # Pretrained weights come with only their classes.
        return ClassTarget([CLASS], stored["classes"], stored.get("label_type", "text"))
    fields = dict(stored["target"])
    task = fields.pop("kind", None) or stored["task"]
    return TARGET_KINDS[task](**fields)


def with_gaps_of(target: AnyTarget, earlier: AnyTarget) -> AnyTarget:
    """Returns an `earlier` run's target, which allows gaps if this run's `target` does."""
    if isinstance(target, NumberTargets) and isinstance(earlier, NumberTargets):
        return dataclasses.replace(earlier, allows_gaps=target.allows_gaps)
    return earlier


def are_alike(target_a: AnyTarget, target_b: AnyTarget) -> bool:
    """Whether two targets have the same classes, or the same columns of numbers on any scale."""
    if isinstance(target_a, ClassTarget) and isinstance(target_b, ClassTarget):
        return list(target_a.classes) == list(target_b.classes)
    if isinstance(target_a, NumberTargets) and isinstance(target_b, NumberTargets):
        first, second = (
            [*target.names, target.transform, *target.bounds] for target in (target_a, target_b)
        )
        return first == second
    return False


def describe(target: AnyTarget) -> str:
    """Says what is predicted."""
    named = listing([repr(name) for name in target.names], 12)
    if len(target.names) > 1:
        return f"{target.task.capitalize()} of the columns {named}."
    only = target.columns[0] if isinstance(target, SeparateTargets) else target
    if isinstance(only, ClassTarget):
        return f"Classes of column {named}: {listing(only.classes)}."
    return f"Regression of column {named}."
