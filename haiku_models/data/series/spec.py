"""The `data` section of a recipe that forecasts."""

import dataclasses
import functools

from haiku_models.data.tables.options import Listed, ReadKeys
from haiku_models.data.tables.spec import TableSpec
from haiku_models.errors import require

MAX_HORIZON = 2000
MAX_WINDOW = 10_080


@dataclasses.dataclass(frozen=True)
class SeriesSpec(ReadKeys):
    """Which long table to forecast, and how far. docs/forecasts.md explains each key."""

    path: str | None = None
    target: Listed = None
    time: Listed = None
    series: Listed = None
    horizon: int | None = None
    known_ahead: Listed = None
    season: int | None = None
    window: int | None = None
    validation_fraction: float = 0.1
    test_fraction: float = 0.1

    features: Listed = None
    ignore: Listed = None
    categorical: Listed = None
    numeric: Listed = None
    max_categories: int = 100

    def __post_init__(self) -> None:
        _ = self.table  # Building it checks the keys of a table.
        limits = {"horizon": MAX_HORIZON, "season": MAX_WINDOW // 2, "window": MAX_WINDOW}
        for key, most in limits.items():
            steps = getattr(self, key)
            require(steps is None or 1 <= steps <= most, f"data.{key}", f"1 to {most:,}", steps)

    @functools.cached_property
    def table(self) -> TableSpec:
        """The keys that tables have too."""
        return TableSpec.from_shared_keys(self)
