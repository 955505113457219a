"""The `data` section of a recipe whose examples are listed in a table."""

import dataclasses

from haiku_models.data.tables.options import ReadKeys
from haiku_models.data.tables.spec import TargetKeys
from haiku_models.errors import require


@dataclasses.dataclass(frozen=True)
class DataSpec(ReadKeys, TargetKeys):
    """Which examples to learn from, and how. docs/tables.md explains the inherited keys."""

    column: str | None = None
    skip_corrupt: bool = False
    workers: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        workers = self.workers
        require(workers is None or 1 <= workers <= 1024, "data.workers", "1 to 1024", workers)
