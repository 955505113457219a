"""The `data` section of a recipe for crystals or molecules."""

import dataclasses

from haiku_models.data.spec import DataSpec
from haiku_models.errors import require


@dataclasses.dataclass(frozen=True)
class GraphSpec(DataSpec):
    """docs/reference-graphs.md explains the keys that tables lack."""

    train_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        size = self.train_size
        require(size is None or size >= 2, "data.train_size", "2 or more", size)
