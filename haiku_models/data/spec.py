"""The `data` section of a recipe whose examples are listed in a table."""

import dataclasses
import functools

from haiku_models.data.tables.spec import Listed, TableSpec
from haiku_models.errors import require


@dataclasses.dataclass(frozen=True)
class DataSpec:
    """Which examples to learn from, and how. docs/tables.md explains the keys that a table has."""

    path: str | None = None
    validation_path: str | None = None
    test_path: str | None = None
    column: str | None = None

    target: Listed = None
    task: str | None = None
    target_transform: str | None = None
    target_bounds: tuple[float, ...] | None = None

    validation_fraction: float = 0.1
    test_fraction: float = 0.1
    split_seed: int = 0
    group: Listed = None
    time: Listed = None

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
        workers = self.workers
        require(workers is None or 1 <= workers <= 1024, "data.workers", "1 to 1024", workers)

    @functools.cached_property
    def table(self) -> TableSpec:
        """The keys that a table has too."""
        return TableSpec.sharing(self)
