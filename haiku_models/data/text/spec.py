"""The `data` sections of the recipes for text. docs/text.md explains each key."""

import dataclasses
import functools

from haiku_models.data.tables.spec import Listed, TableSpec
from haiku_models.errors import require


@dataclasses.dataclass(frozen=True)
class TextSpec:
    """The keys that all of them have."""

    path: str | None = None
    validation_path: str | None = None
    test_path: str | None = None
    validation_fraction: float = 0.1
    test_fraction: float = 0.1
    encoding: str | None = None

    tokenizer: str = "words_and_marks"
    lowercase: bool = False
    min_count: int | None = None
    max_vocabulary: int = 50_000

    def __post_init__(self) -> None:
        _ = self.table
        self._require_at_least(min_count=1, max_vocabulary=5)

    @functools.cached_property
    def table(self) -> TableSpec:
        """The keys that a table has too."""
        return TableSpec.sharing(self)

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
class LabelledSpec(TextSpec):
    """A table with a column of texts and one of classes or scores."""

    lowercase: bool = True
    max_vocabulary: int = 20_000
    column: str | None = None
    target: Listed = None
    max_length: int = 400

    split_seed: int = 0
    group: Listed = None
    time: Listed = None

    delimiter: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    date_order: str | None = None
    missing: Listed = None
    not_missing: Listed = None
    sheet: str | None = None
    task: str | None = None
    target_transform: str | None = None
    target_bounds: tuple[float, ...] | None = None
    folds: int | None = None
    fold: int | None = None

    skip_corrupt = True  # It is no key: a row with no text is always left out.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(max_length=1)
