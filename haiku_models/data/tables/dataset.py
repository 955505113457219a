"""Tables: from a `TableSpec` to training, validation and test arrays.

Which columns a table has to have depends on which were chosen as inputs, so reading and encoding
go together here, and the examples' inputs are already numbers.

Axes: N rows of a part, D encoded inputs, T targets.
"""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from haiku_models.data import parts, splits
from haiku_models.data.dataset import KEYS, Dataset, Loaded
from haiku_models.data.examples import Examples
from haiku_models.data.tables import cells, leaks, target_means, targets
from haiku_models.data.tables.choose_features import choose_features
from haiku_models.data.tables.choose_target import choose_target, read_target, target_names
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.encoder import Inputs, TableEncoder
from haiku_models.data.tables.files import read_in_parts, read_table
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.table import Table, bad_rows, whole
from haiku_models.data.tables.targets import AnyTarget, ClassTarget, Scaling, Target
from haiku_models.errors import UsageError, listing

logger = logging.getLogger(__name__)

_COLUMNS_SHOWN = 40
_NOUN = "row"


@dataclasses.dataclass(frozen=True)
class TableDataset:
    """A table, split and encoded. `parts` has no "test" if none was asked for."""

    parts: Mapping[str, Examples]  # with inputs [N, D]
    encoder: TableEncoder
    num_continuous: int
    fingerprints: dict[str, str]  # of each file's content, by its key in the config


class Tables(Dataset):
    """The table that `config.data` names."""

    NOUN = _NOUN
    kind = "tables"

    def __init__(
        self,
        config: Mapping[str, Any],
        stored: Mapping[str, Any] | None = None,
        scaling: Scaling = "standard",
    ) -> None:
        super().__init__(config, stored)
        self._scaling = scaling
        self._dtype = np.float64 if config["precision"] == "float64" else np.float32

    def make_spec(self, section: Mapping[str, Any]) -> TableSpec:
        return TableSpec.from_section(section)

    @functools.cached_property
    def encoder(self) -> TableEncoder:
        """What was fitted to the training rows."""
        return TableEncoder.from_json(self.stored) if self.stored else self._table.encoder

    def load(self) -> Loaded:
        return Loaded(self._table.parts, self._table.encoder.target, self._table.fingerprints)

    def read(self, path: str, labelled: bool) -> Examples:
        if labelled:
            return _load_part(path, self.spec, self.encoder, self._dtype)
        return next(self.unlabelled(path, in_parts=False))

    def labelled(self, path: str, target: AnyTarget) -> Examples:
        return self.read(path, labelled=True)

    def unlabelled(self, path: str, in_parts: bool) -> Iterator[Examples]:
        """What one part of a file shows of its conventions holds for the later ones."""
        encoder = self.encoder
        options = self.spec.options_for_new_rows
        with_header = encoder.with_own_header(options)
        tables = read_in_parts(path, with_header) if in_parts else [read_table(path, with_header)]
        before = None
        done = 0
        for table in tables:
            columns = encoder.open(table, options, with_target=False, before=before)
            inputs = encoder.encode(columns, self._dtype)
            yield Examples(
                path,
                inputs.values,
                np.arange(len(table)),
                columns=Columns(table, options),
                errors={row: "; ".join(why) for row, why in inputs.unreadable.items()},
                notes=inputs.notes,
                name=range(done, done + len(table)).__getitem__,
            )
            before = columns.conventions
            done += len(table)

    def to_json(self, target: AnyTarget) -> dict[str, Any]:
        assert not isinstance(target, targets.SeparateTargets)
        if isinstance(target, ClassTarget):
            info = {"num_classes": len(target.classes)}
        else:
            info = {"num_targets": len(target.names)}
        info["num_continuous"] = self._table.num_continuous
        return dataclasses.replace(self.encoder, target=target).to_json() | {"data_info": info}

    def explain(self, error: str) -> str:
        return error

    def input_columns(self) -> list[list[str]]:
        return self.encoder.layouts

    @functools.cached_property
    def _table(self) -> TableDataset:
        stored = self.encoder if self.stored else None
        earlier = TableEncoder.from_json(self.earlier) if self.earlier else None
        return load(self.spec, self._scaling, self._dtype, stored, earlier)


def load(
    spec: TableSpec,
    scaling: Scaling = "standard",
    dtype: Any = np.float32,
    encoder: TableEncoder | None = None,
    earlier: TableEncoder | None = None,
) -> TableDataset:
    """Reads, splits and encodes a table, and says how each column was understood.

    A run that is under way gives the `encoder` that it has. Otherwise one is fitted, which keeps
    the inputs of an `earlier` run's.
    """
    known = encoder or earlier
    table = whole(read_table(spec.path, spec.read_options))
    columns = Columns(table, spec.read_options, known.conventions if known else None)
    everything = Examples(table.source, None, np.arange(len(table)), columns=columns)
    names = target_names(table, spec)
    assigned = parts.assign(everything, spec)
    training = np.flatnonzero(assigned == splits.TRAIN)
    parts.check_size("train", len(training), everything, spec, _NOUN)

    target = encoder.target if encoder else choose_target(columns, spec, names, training, scaling)
    values, usable = read_target(columns, target)
    training = training[usable[training]]
    numbers = target_means.as_numbers(target, values[training])
    if encoder is not None:
        ignored = dict.fromkeys(table.names, "as when the run began")
    elif earlier is not None:
        ignored = dict.fromkeys(table.names, "as in the run of init_from")
        encoder = _inherited(earlier, columns, target)
    else:
        features, ignored = choose_features(columns, spec, training, names)
        if spec.target_encoding:
            features = target_means.added(features, columns, training, numbers)
        encoder = TableEncoder(features, target, table.names, table.has_header, columns.conventions)

    # Encoded part by part, so that each part is a slice and not a copy.
    own_rows = [np.flatnonzero((assigned == index) & usable) for index in range(len(splits.PARTS))]
    inputs = _encode_whole(encoder, columns, dtype, np.concatenate(own_rows))
    own_inputs = np.split(inputs.values, np.cumsum([len(rows) for rows in own_rows[:-1]]))
    found = {}
    fingerprints = {"data.path": table.fingerprint()}
    for name, rows, encoded in zip(splits.PARTS, own_rows, own_inputs, strict=True):
        path = getattr(spec, f"{name}_path", None)
        if path:
            found[name] = _load_part(path, spec, encoder, dtype)
            fingerprints[KEYS[name]] = found[name].table.fingerprint()
        elif name != "test" or spec.test_fraction:
            found[name] = _part(table, spec, rows, encoded, values[rows])
    for name, part in found.items():
        file = dataclasses.replace(part, rows=np.arange(len(part.table)))
        parts.check_size(name, len(part), file, spec, _NOUN)

    logger.info("%s", _describe(spec, encoder, ignored, found))
    train = found["train"]
    leaks.warn_of_giveaways(columns, encoder.features, train.rows, train.targets)
    if any(spec.fractions) and not (spec.time or spec.group):
        leaks.warn_of_a_series(columns, encoder.features, train.rows, train.targets)
    parts.warn_of_copies({name: _with_digests(part) for name, part in found.items()}, _NOUN)
    target_means.leave_own_out(train.inputs, encoder, columns, training, numbers)
    return TableDataset(found, encoder, inputs.num_continuous, fingerprints)


def _inherited(earlier: TableEncoder, columns: Columns, target: Target) -> TableEncoder:
    """The earlier run's inputs, under this table's spelling of their names."""
    table = columns.table
    features = []
    for feature in earlier.features:
        name = table.column_named("init_from: that run's model reads a column, but", feature.name)
        if name in target.names:
            raise UsageError(f"data.target: {name!r} is an input of the model of init_from.")
        features.append(dataclasses.replace(feature, name=name))
    return TableEncoder(features, target, table.names, table.has_header, columns.conventions)


def _encode_whole(encoder: TableEncoder, columns: Columns, dtype: Any, rows: np.ndarray) -> Inputs:
    inputs = encoder.encode(columns, dtype, rows)
    if inputs.unreadable:
        raise bad_rows(
            columns.table,
            {row: "column " + "; column ".join(why) for row, why in inputs.unreadable.items()},
            "Correct or empty those cells. If they mean no value, list them in data.missing; "
            "if the column holds codes, list it in data.categorical.",
        )
    return inputs


def _load_part(path: str, spec: TableSpec, encoder: TableEncoder, dtype: Any) -> Examples:
    table = whole(encoder.read(path, spec.read_options))
    columns = encoder.open(table, spec.read_options, with_target=True)
    values, usable = read_target(columns, encoder.target)
    rows = np.flatnonzero(usable)
    inputs = _encode_whole(encoder, columns, dtype, rows)
    return _part(table, spec, rows, inputs.values, values[rows])


def _part(
    table: Table, spec: TableSpec, rows: np.ndarray, inputs: np.ndarray, values: np.ndarray
) -> Examples:
    """Its columns are fresh ones, so that those which were parsed need not stay in memory."""
    return Examples(table.source, inputs, rows, values, Columns(table, spec.read_options))


def _with_digests(part: Examples) -> Examples:
    digests = np.zeros(len(part.table), np.uint64)
    digests[part.rows] = leaks.row_hashes(part.inputs, part.targets)
    return dataclasses.replace(part, digests=digests)


def _limits(target: targets.NumberTargets) -> str:
    if len(target.limits) != 1:
        return ""
    sides = zip(("below", "above"), target.limits[0], strict=True)
    return "".join(f"; never predicted {side} {end:g}" for side, end in sides if end is not None)


def _describe(
    spec: TableSpec,
    encoder: TableEncoder,
    ignored: Mapping[str, str],
    found: Mapping[str, Examples],
) -> str:
    target = encoder.target
    if isinstance(target, ClassTarget):
        about = "classification: " + listing([cells.quoted(value) for value in target.classes])
    else:
        about = "regression" + ("" if target.transform == "none" else f", {target.transform} scale")
        about += _limits(target)
    roles = dict.fromkeys(target.names, ("target", about))
    roles |= {name: ("ignored", why) for name, why in ignored.items() if name not in roles}
    roles |= {feature.name: (feature.kind, feature.describe()) for feature in encoder.features}
    shown = set(list(roles)[:_COLUMNS_SHOWN])
    width = min(max(map(len, shown)), 30)
    lines = [
        f"  {name:<{width}}  {roles[name][0]:<8}  {roles[name][1]}"
        for name in encoder.columns
        if name in shown
    ]
    if len(roles) > len(shown):
        lines.append(f"  and {len(roles) - len(shown):,} more; see the run's preprocessing.json")
    return "\n".join([parts.describe(found, spec, _NOUN), *lines])
