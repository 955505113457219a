"""The `data` sections of the recipes for text. docs/reference-text.md explains each key."""

import dataclasses

from haiku_models.data.tables.options import CellKeys
from haiku_models.data.tables.spec import PathKeys, TargetKeys
from haiku_models.errors import require


@dataclasses.dataclass(frozen=True)
class TextSpec(PathKeys):
    """The keys that every text recipe has."""

    encoding: str | None = None

    tokenizer: str = "words_and_marks"
    lowercase: bool = False
    min_count: int | None = None
    max_vocabulary: int = 50_000

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(min_count=1, max_vocabulary=5)

    def _require_at_least(self, **bounds: int) -> None:
        for key, least in bounds.items():
            value = getattr(self, key)
            require(value is None or value >= least, f"data.{key}", f"{least} or more", value)


@dataclasses.dataclass(frozen=True)
class CorpusSpec(TextSpec):
    """Running text."""

    tokenizer: str = "characters"
    validation_fraction: float = 0.05
    max_held_out: int = 2_000_000
    stream: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(max_held_out=1)


@dataclasses.dataclass(frozen=True)
class TriplesSpec(TextSpec):
    """Texts that each describe a graph."""

    split_seed: int = 0
    max_nodes: int = 64
    max_edges: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(max_nodes=1, max_edges=1)


@dataclasses.dataclass(frozen=True)
class LabelledSpec(TextSpec, CellKeys, TargetKeys):
    """A table with a column of texts and one of classes or scores."""

    lowercase: bool = True
    max_vocabulary: int = 20_000
    column: str | None = None
    max_length: int = 400

    skip_corrupt = True  # Not a config key: a row with no text is always left out.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(max_length=1)
