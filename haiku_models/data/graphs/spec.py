"""The `data` section of a recipe for crystals or molecules."""

import dataclasses
import functools

from haiku_models.data.tables.spec import Listed, TableSpec
from haiku_models.errors import UsageError, require


@dataclasses.dataclass(frozen=True)
class GraphSpec:
    """Which entries to learn from, and how. docs/graphs.md explains the keys that tables lack."""

    path: str | None = None
    validation_path: str | None = None
    test_path: str | None = None
    column: str | None = None

    target: Listed = None
    task: str | None = None
    target_transform: str | None = None
    target_bounds: tuple[float, ...] | None = None

    split: str = "random"
    validation_fraction: float = 0.1
    test_fraction: float = 0.1
    split_seed: int = 0
    group: Listed = None
    time: Listed = None
    train_size: int | None = None

    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    decimal: str | None = None
    date_order: str | None = None
    missing: Listed = None
    not_missing: Listed = None

    skip_corrupt: bool = False
    workers: int | None = None

    folds: int | None = None
    fold: int | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        _ = self.table
        size, workers = self.train_size, self.workers
        require(size is None or size >= 2, "data.train_size", "2 or more", size)
        require(workers is None or 1 <= workers <= 1024, "data.workers", "1 to 1024", workers)
        if self.split != "random" and (self.group is not None or self.time is not None):
            raise UsageError(f"data.split={self.split} cannot go with data.group or data.time.")

    @functools.cached_property
    def table(self) -> TableSpec:
        """The keys that a table has too."""
        return TableSpec.sharing(self)
