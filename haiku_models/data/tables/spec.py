"""The `data` section of a table recipe, and the groups of keys that other recipes share."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

from haiku_models.data.tables import targets
from haiku_models.data.tables.options import DATE_ORDERS, Listed, ReadKeys, ReadOptions, items
from haiku_models.errors import UsageError, check_choice, require


@dataclasses.dataclass(frozen=True)
class PathKeys:
    """Where each part's data is, or how large a share of `path` it gets."""

    path: str | None = None
    validation_path: str | None = None
    test_path: str | None = None
    validation_fraction: float = 0.1
    test_fraction: float = 0.1

    def __post_init__(self) -> None:
        _ = self.table  # Building it checks the keys.

    @functools.cached_property
    def table(self) -> "TableSpec":
        """This section as a table's, with a table's defaults for the keys that it lacks."""
        return TableSpec.from_shared_keys(self)


@dataclasses.dataclass(frozen=True)
class TargetKeys(PathKeys):
    """Adds which columns to predict, how much each row counts, and how to split the rows."""

    target: Listed = None
    task: str | None = None
    target_transform: str | None = None
    target_bounds: tuple[float, ...] | None = None
    weight: str | None = None
    exposure: str | None = None

    split: str | None = None
    split_seed: int = 0
    group: Listed = None
    time: Listed = None
    folds: int | None = None
    fold: int | None = None


@dataclasses.dataclass(frozen=True)
class TableSpec(ReadKeys, TargetKeys):
    """Which table to learn from, and how. docs/tables.md explains each key."""

    path: str = "builtin:diabetes"

    features: Listed = None
    ignore: Listed = None
    categorical: Listed = None
    numeric: Listed = None
    dates: Listed = None
    text: Listed = None
    increasing: Listed = None
    decreasing: Listed = None
    max_categories: int = 100
    target_encoding: bool | None = None
    target_limits: bool | None = None

    def __post_init__(self) -> None:
        for key, choices in {
            "task": ("regression", "classification"),
            "target_transform": tuple(targets.TRANSFORMS),
            "decimal": (".", ","),
            "date_order": DATE_ORDERS,
        }.items():
            if getattr(self, key) is not None:
                check_choice(f"data.{key}", getattr(self, key), choices)
        for key in ("skip_rows", "split_seed"):
            require(getattr(self, key) >= 0, f"data.{key}", "0 or more", getattr(self, key))
        require(self.max_categories >= 1, "data.max_categories", "1 or more", self.max_categories)
        validation, test = self.fractions
        require(
            self.validation_path is not None or 0 < validation < 1,
            "data.validation_fraction",
            "a share above 0 and below 1, as validation picks the checkpoint and the intervals",
            validation,
        )
        require(0 <= test < 1 - validation, "data.test_fraction", "0 to below the rest", test)
        if (bounds := self.target_bounds) is not None:
            ordered = len(bounds) == 2 and bounds[0] < bounds[1]
            require(ordered, "data.target_bounds", "a lower and a higher number", bounds)
            transform = self.target_transform
            require(transform in (None, "logit"), "data.target_transform", "logit", transform)
        if self.folds is not None or self.fold is not None:
            require(2 <= (self.folds or 0) <= 100, "data.folds", "2 to 100", self.folds)
            last = (self.folds or 0) - 1
            require(0 <= (self.fold or 0) <= last, "data.fold", f"0 to {last}", self.fold)
            is_unused = self.test_path is None and self.test_fraction > 0
            keys = "data.test_path and data.test_fraction"
            require(is_unused, keys, "neither, with folds", self.test_path or self.test_fraction)
        if self.split not in (None, "random") and (self.group, self.time) != (None, None):
            raise UsageError(f"data.split={self.split} cannot go with data.group or data.time.")
        if self.group is not None and self.time is not None:
            raise UsageError(
                "data.group and data.time are both set, but a split follows one of them. Unset "
                "one, or split the rows yourself with data.validation_path and data.test_path."
            )

    @classmethod
    def from_section(cls, section: Mapping[str, Any]) -> Self:
        """Reads a config's `data` section, and refuses a key that is none of these."""
        try:
            return cls(**section)
        except TypeError as error:
            raise UsageError(f"data: {str(error).partition('() ')[2] or error}.") from error

    @classmethod
    def from_shared_keys(cls, section: Any) -> Self:
        """Takes the keys that another recipe's `section`, a dataclass, shares with tables."""
        return cls.from_section(_shared_keys(section, cls) | {"path": section.path or ""})

    @property
    def table(self) -> Self:
        """Itself, so that any section's `table` is a `TableSpec`."""
        return self

    @property
    def fractions(self) -> tuple[float, float]:
        """The shares of `path` to split off for validation and for the test."""
        return (
            0.0 if self.validation_path else self.validation_fraction,
            0.0 if self.test_path else self.test_fraction,
        )

    @property
    def read_options(self) -> ReadOptions:
        """The keys that say how to read a file."""
        return ReadOptions(**_shared_keys(self, ReadKeys), expected=tuple(items(self.target)))

    @property
    def options_for_new_rows(self) -> ReadOptions:
        """As `read_options`, without the keys that describe the training file's layout."""
        return dataclasses.replace(self.read_options, delimiter=None, skip_rows=0, keep_rows=True)

    @property
    def options_for_new_listing(self) -> ReadOptions:
        """As `options_for_new_rows`, for a table that may have another header, or none."""
        return dataclasses.replace(self.options_for_new_rows, header=None, expected=())


def _shared_keys(section: Any, other: type) -> dict[str, Any]:
    """The fields of the dataclass `section` that the dataclass `other` has too."""
    shared = {field.name for field in dataclasses.fields(other)}
    names = [field.name for field in dataclasses.fields(section)]
    return {name: getattr(section, name) for name in names if name in shared}
