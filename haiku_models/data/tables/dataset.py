"""Tables: from a `TableSpec` to training, validation and test arrays.

The columns that a file needs depend on which were chosen as inputs, so reading and encoding
go together here, and the examples' inputs are already numbers.

Axes: N rows of a part, D encoded inputs, T targets.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from haiku_models import findings
from haiku_models.data import copies, splits
from haiku_models.data.dataset import Dataset, Loaded
from haiku_models.data.examples import Examples
from haiku_models.data.tables import (
    choose_target,
    content,
    leaks,
    summary,
    target_means,
    target_values,
)
from haiku_models.data.tables.choose_features import (
    choose_features,
    with_directions,
    with_fewer_flags,
)
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.conventions import Conventions
from haiku_models.data.tables.encoder import Feature, TableEncoder, unreadable_error
from haiku_models.data.tables.files import read_in_parts, read_table
from haiku_models.data.tables.free_text import ScaledTargets
from haiku_models.data.tables.plain_rows import Cells, PlainRows
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.table import Table, whole
from haiku_models.data.tables.targets import (
    AnyTarget,
    ClassTarget,
    Scaling,
    SeparateTargets,
    Target,
)
from haiku_models.errors import UsageError

logger = findings.logger(__name__)

_IS_POOLED = "is_pooled"
"""The key of preprocessing.json that says whether the run learnt from the validation part too."""
_POOLING = "The ensemble learns from the validation rows too, as its members hold out other rows."
_FEWEST_UNITS_TO_POOL = 30


class Tables(Dataset):
    """The table that `config.data` names.

    With `may_pool`, what is fitted is fitted to the training and validation parts together.
    """

    NOUN = "row"
    kind = "tables"

    # Set by `load`.
    _encoder: TableEncoder
    _ignored: dict[str, str]

    def __init__(
        self,
        config: Mapping[str, Any],
        stored: Mapping[str, Any] | None = None,
        scaling: Scaling = "standard",
    ) -> None:
        super().__init__(config, stored)
        self.scaling = scaling
        self._dtype = np.float64 if config["precision"] == "float64" else np.float32

    def make_spec(self, section: Mapping[str, Any]) -> TableSpec:
        return TableSpec.from_section(section)

    @functools.cached_property
    def encoder(self) -> TableEncoder:
        """The encoder that was fitted to the training rows."""
        if self.stored:
            return TableEncoder.from_json(self.stored)
        _ = self.loaded
        return self._encoder

    def load(self) -> Loaded:
        """Fits the encoder before the other files are read, as it says which columns they need."""
        spec = self.spec
        known = self.stored or self.earlier
        conventions = Conventions.from_json(known["conventions"]) if known else None
        table = whole(read_table(spec.path, spec.read_options))
        columns = Columns(table, spec.read_options, conventions)
        files = {"train": _all_rows(columns)}
        names = self.target_names(files["train"])
        main = self.with_units(files["train"], lambda: self._held_out_tables(columns))
        pools = self._pools(main)
        assigned, target = self.split_and_fit_target(main, spec, pools=pools)
        assert not isinstance(target, SeparateTargets)
        values, usable = target_values.read(columns, target)
        rows = [np.flatnonzero((assigned == index) & usable) for index in range(len(splits.PARTS))]
        learnt = np.concatenate(rows[:2]) if pools else rows[splits.TRAIN]
        # The encoder is fitted to these examples, so their row numbers stand in for their inputs.
        train = self._examples(columns, table, learnt, learnt, values[learnt])
        scaled = target_means.scaled_targets(target, train)
        encoder, self._ignored = self._fit_encoder(columns, target, names, learnt, scaled)
        self._encoder = encoder

        # Rows are encoded in the order of the parts, so that each part is a slice and not a copy.
        inputs = _encode_or_refuse(encoder, columns, self._dtype, np.concatenate(rows))
        slices = np.split(inputs, np.cumsum([len(chosen) for chosen in rows[:-1]]))
        found = {}
        for name, chosen, encoded in zip(splits.PARTS, rows, slices, strict=True):
            if name != "train" and (path := self.paths().get(name)):
                part, given = self._read_labelled(path, encoder)
                found[name] = dataclasses.replace(part, digests=_row_hashes(encoder, given)[0])
                files[name] = _all_rows(Columns(part.table, spec.read_options))
            else:
                part = self._examples(columns, table, chosen, encoded, values[chosen])
                found[name] = dataclasses.replace(part, units=main.units)
        if len(files) > 1 or self.plan.group:  # Otherwise no two parts can share a copy.
            digests, are_copies = _row_hashes(encoder, columns)
            digests = np.where(are_copies, digests, np.arange(len(table), dtype=np.uint64))
            split_off = [name for name in found if name == "train" or name not in files]
            for name in split_off:
                found[name] = dataclasses.replace(found[name], digests=digests)
        loaded = self.check_parts(files, found, spec, target)

        train = dataclasses.replace(train, inputs=inputs[: len(train)], units=main.units)
        leaks.warn_of_giveaways(columns, encoder.features, train.rows, train.targets)
        target_means.use_out_of_fold_means(train, encoder, columns, scaled)
        if not pools:
            return loaded
        logger.info("%s: %s", spec.path, _POOLING)
        return loaded._replace(pooled=train, split=f"{loaded.split} {_POOLING}")

    def target_names(self, examples: Examples) -> list[str]:
        return choose_target.target_names(examples.table, self.spec)

    def assign(self, examples: Examples, spec: TableSpec) -> np.ndarray:
        assigned = super().assign(examples, spec)
        assert examples.columns is not None
        if not self.plan.by_position:
            names = self.target_names(examples)
            subtotals = target_values.subtotal_rows(examples.columns, names, examples.table)
            assigned[subtotals] = splits.NO_PART
        return assigned

    def describe(self, train: Examples, target: AnyTarget) -> str:
        return summary.of_columns(self._encoder, self._ignored)

    def read(self, path: str, labelled: bool) -> Examples:
        if labelled:
            return self._read_labelled(path, self.encoder)[0]
        return next(self.unlabelled(path, in_parts=False))

    def labelled(self, path: str, target: AnyTarget) -> Examples:
        return self.read(path, labelled=True)

    def unlabelled(self, path: str, in_parts: bool) -> Iterator[Examples]:
        """The conventions found in a chunk of the file also apply to its later chunks."""
        encoder = self.encoder
        options = self.spec.options_for_new_rows
        with_header = encoder.options_for_other_file(options)
        tables = read_in_parts(path, with_header) if in_parts else [read_table(path, with_header)]
        exposure = [self.weighting.exposure] if self.weighting.exposure else []
        before = None
        done = 0
        for table in tables:
            columns = encoder.open(
                table, options, with_target=False, before=before, optional=exposure
            )
            inputs = encoder.encode(columns, self._dtype)
            examples = Examples(
                path,
                inputs.values,
                np.arange(len(table)),
                columns=Columns(table, options),
                errors={row: "; ".join(why) for row, why in inputs.unreadable.items()},
                notes=inputs.notes,
                name=range(done, done + len(table)).__getitem__,
            )
            yield self.weighting.of_unlabelled(examples, columns)
            before = columns.conventions
            done += len(table)

    def read_plain(self, cells: Cells) -> Examples | None:
        """As `unlabelled`, but quickly. Returns None if any of the `cells` is not plain."""
        return self._plain_rows.read(cells) if self._plain_rows else None

    def to_json(self, target: AnyTarget) -> dict[str, Any]:
        assert not isinstance(target, SeparateTargets)
        if isinstance(target, ClassTarget):
            info = {"num_classes": len(target.classes)}
        else:
            info = {"num_targets": len(target.names)}
        info["num_continuous"] = self.encoder.num_continuous
        encoder = dataclasses.replace(self.encoder, target=target)
        pooling = {_IS_POOLED: True} if self.loaded.pooled else {}
        described = encoder.to_json() | pooling | {"data_info": info}
        return described | self.plan.to_json() | self.weighting.to_json()

    def explain(self, error: str) -> str:
        return error

    def input_columns(self) -> list[list[str]]:
        return self.encoder.layouts

    @functools.cached_property
    def _plain_rows(self) -> PlainRows | None:
        if not PlainRows.suits(self.encoder):
            return None
        options = self.spec.options_for_new_rows
        return PlainRows(self.encoder, options, self.weighting.exposure, self._dtype)

    def _pools(self, main: Examples) -> bool:
        """Whether to learn from the validation part too. A stored or `init_from` run decides."""
        if self.spec.validation_path:
            return False
        if not self.may_pool:
            if self.earlier.get(_IS_POOLED):
                logger.warning(
                    "init_from: that run learnt from its validation rows, and this run does not "
                    "cross-fit. If they share rows, validation flatters the model, and intervals "
                    "are too narrow. Leave cross_fit on, or give new rows as data.validation_path."
                )
            return False
        if self.stored or self.earlier:
            return bool((self.stored or self.earlier).get(_IS_POOLED))
        return len(np.unique(main.unit_of_each.keys)) >= _FEWEST_UNITS_TO_POOL

    def _fit_encoder(
        self,
        columns: Columns,
        target: Target,
        names: Sequence[str],
        rows: np.ndarray,
        scaled: ScaledTargets,
    ) -> tuple[TableEncoder, dict[str, str]]:
        """Returns the encoder, and why each column that is no input is ignored.

        A resumed run keeps its encoder, and a run with `init_from` keeps that run's features.
        """
        table = columns.table
        if self.stored:
            return self.encoder, dict.fromkeys(table.names, "as when the run began")
        if self.earlier:
            features = _inherited_features(TableEncoder.from_json(self.earlier), table, target)
            ignored = dict.fromkeys(table.names, "as in the run of init_from")
            if with_directions(features, table, self.spec) != features:
                raise UsageError(
                    "data.increasing and data.decreasing: expected only the monotone columns of "
                    "the run of init_from, as they shape its model."
                )
        else:
            spec = dataclasses.replace(self.spec, group=self.plan.group or None)
            features, ignored = choose_features(columns, spec, rows, names)
            features = with_directions(features, table, spec)
            if self.spec.target_encoding:
                features = target_means.with_means(features, columns, rows, scaled)
                features = with_fewer_flags(features, self.spec, len(table))
        encoder = TableEncoder(features, target, table.names, table.has_header, columns.conventions)
        return encoder, ignored

    def _read_labelled(self, path: str, encoder: TableEncoder) -> tuple[Examples, Columns]:
        """Also returns the file's columns, under the names that they had in training."""
        options = self.spec.read_options
        table = whole(encoder.read(path, options))
        columns = encoder.open(table, options, with_target=True, optional=self.weighting.names)
        values, usable = target_values.read(columns, encoder.target)
        usable[target_values.subtotal_rows(columns, encoder.target.names, table)] = False
        rows = np.flatnonzero(usable & ~self.weighting.weightless_rows(columns))
        inputs = _encode_or_refuse(encoder, columns, self._dtype, rows)
        return self._examples(columns, table, rows, inputs, values[rows]), columns

    def _held_out_tables(self, main: Columns) -> Iterator[Columns]:
        options = dataclasses.replace(self.spec.read_options, header=main.table.has_header)
        for path in list(self.paths().values())[1:]:
            yield Columns(read_table(path, options), options, main.conventions)

    def _examples(
        self,
        columns: Columns,
        table: Table,
        rows: np.ndarray,
        inputs: np.ndarray,
        values: np.ndarray,
    ) -> Examples:
        """Gives the examples fresh `Columns`, so that the parsed values can be freed."""
        fresh = Columns(table, self.spec.read_options)
        examples = Examples(table.source, inputs, rows, values, columns=fresh)
        return self.weighting.of_labelled(examples, columns)


def _all_rows(columns: Columns) -> Examples:
    table = columns.table
    rows = np.arange(len(table))
    return Examples(table.source, None, rows, columns=columns, fingerprint=table.fingerprint())


def _inherited_features(earlier: TableEncoder, table: Table, target: Target) -> list[Feature]:
    """The earlier run's features, under this table's spelling of their names."""
    features = []
    for feature in earlier.features:
        name = table.column_named("init_from: that run's model reads a column, but", feature.name)
        if name in target.names:
            raise UsageError(f"data.target: {name!r} is an input of the model of init_from.")
        features.append(dataclasses.replace(feature, name=name))
    return features


def _encode_or_refuse(
    encoder: TableEncoder, columns: Columns, dtype: Any, rows: np.ndarray
) -> np.ndarray:
    inputs = encoder.encode(columns, dtype, rows)
    if inputs.unreadable:
        raise unreadable_error(columns.table, inputs.unreadable)
    return inputs.values


def _row_hashes(encoder: TableEncoder, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
    """As `copies.whole_rows`, by the columns that the model sees and predicts."""
    kinds: dict[str, Any] = {f.name: f.kind.replace("category", "text") for f in encoder.features}
    kind: Any = "text" if isinstance(encoder.target, ClassTarget) else "number"
    target_kinds = dict.fromkeys(encoder.target.names, kind)
    of_inputs = functools.partial(content.cells, columns, kinds)
    of_targets = functools.partial(content.cells, columns, target_kinds)
    return copies.whole_rows(of_inputs, of_targets, len(columns.table))
