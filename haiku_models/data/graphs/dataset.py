"""A labelled set of crystals or molecules: built, checked, and divided into parts.

Axes: G graphs of a part, T targets.
"""

import dataclasses
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from haiku_models.data import splits
from haiku_models.data.graphs import building, labels
from haiku_models.data.graphs.listings import Listing
from haiku_models.data.graphs.spec import GraphSpec
from haiku_models.data.graphs.store import Graphs
from haiku_models.data.tables import dataset as tables
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.targets import Target
from haiku_models.errors import UsageError, counted, listing

logger = logging.getLogger(__name__)

_MOST_NAMED = 100


class Part(NamedTuple):
    """Graphs with their ids and `targets` [G, T]: values or class indices, NaN if missing."""

    graphs: Graphs
    ids: Sequence[str | int]
    targets: np.ndarray


@dataclasses.dataclass(frozen=True)
class GraphDataset:
    """What `load` found. `parts` has no "test" if none was asked for."""

    parts: Mapping[str, Part]
    targets: Sequence[Target]  # one for each column
    column: str
    fingerprints: dict[str, str]


class _File(NamedTuple):
    listing: Listing
    graphs: Graphs
    fingerprint: str


def load(
    spec: GraphSpec,
    list_entries: Callable[[str], Listing],
    builder: building.Builder,
    noun: str,
    targets: Sequence[Target] | None = None,
) -> GraphDataset:
    """Builds the graphs of each file that `spec` names, and splits off the parts that it lacks.

    A run that is under way gives the `targets` that it has. Otherwise they are fitted.
    """
    paths = {"train": spec.path, "validation": spec.validation_path, "test": spec.test_path}
    listings = {part: list_entries(path) for part, path in paths.items() if path is not None}
    names = labels.names(listings["train"], spec)
    files = {part: _build(entries, builder, spec) for part, entries in listings.items()}
    _report_unreadable(list(files.values()), noun, spec.skip_corrupt)

    main = files["train"]
    columns = Columns(main.listing.table, spec.table.read_options)
    assigned = _assign_parts(main.graphs, columns, names, spec)
    training = _require_rows(assigned == splits.TRAIN, "train", spec)
    targets = targets or labels.choose(columns, spec, names, training)
    values = labels.read(columns, targets, names)
    parts = {}
    for index, name in enumerate(splits.PARTS):
        if index and name in files:
            file, table = files[name], files[name].listing.table
            own = Columns(table, spec.table.read_options, columns.conventions)
            own_names = labels.names(file.listing, spec)
            if table.has_header and main.listing.table.has_header:  # Then the names must agree.
                own_names = table.columns_named("data.target", names)
            found = labels.read(own, targets, own_names)
            parts[name] = _part(file, found, file.graphs.errors == "", name, spec)
        elif name != "test" or spec.test_fraction:
            parts[name] = _part(main, values, assigned == index, name, spec)
    _report_copies(parts, noun, spec.path)

    how = "by group" if spec.group else "by time" if spec.time else f"by {spec.split}"
    logger.info(
        "%s: %s %ss%s. %s",
        *(spec.path, ", ".join(f"{len(part.ids):,} {name}" for name, part in parts.items()), noun),
        f", split {how}".replace("by random", "at random") if any(spec.table.fractions) else "",
        labels.describe(targets),
    )
    keys = {"train": "data.path", "validation": "data.validation_path", "test": "data.test_path"}
    fingerprints = {keys[part]: file.fingerprint for part, file in files.items()}
    return GraphDataset(parts, targets, main.listing.column, fingerprints)


def _build(entries: Listing, builder: building.Builder, spec: GraphSpec) -> _File:
    digest = hashlib.sha256(entries.table.fingerprint().encode())

    def hashed(content: building.Content) -> building.Content:
        digest.update(hashlib.sha256(content if isinstance(content, bytes) else b"").digest())
        return content

    contents = map(hashed, entries.contents())
    chunks = building.chunks(builder, contents, len(entries.table), spec.workers, cached=True)
    return _File(entries, Graphs.joined(list(chunks)), digest.hexdigest())


def _report_unreadable(files: Sequence[_File], noun: str, skip: bool) -> None:
    bad = [(file, row) for file in files for row in np.flatnonzero(file.graphs.errors != "")]
    named = "".join(
        f"\n  {file.listing.table.source}, {file.listing.place(int(row))} {file.graphs.errors[row]}"
        for file, row in bad[:_MOST_NAMED]
    )
    named += f"\n  and {len(bad) - _MOST_NAMED:,} more" if len(bad) > _MOST_NAMED else ""
    count = f"{len(bad):,} of {counted(sum(len(file.graphs) for file in files), noun)}"
    if not all(file.graphs.num_nodes.any() for file in files):
        raise UsageError(f"Cannot use {count}:{named}\nCheck data.column.")
    if bad and not skip:
        raise UsageError(
            f"Cannot use {count}:{named}\nMend or remove them, or give --config.data.skip_corrupt "
            "to leave them out."
        )
    if bad:
        logger.warning("Leaving out %s:%s", count, named)


def _report_copies(parts: Mapping[str, Part], noun: str, source: str | None) -> None:
    """Copies are kept, as public benchmarks have them, but they flatter a score."""
    train = dict(zip(parts["train"].graphs.digests, parts["train"].ids, strict=True))
    for name in list(parts)[1:]:
        graphs, ids, _ = parts[name]
        pairs = zip(ids, graphs.digests, strict=True)
        copies = [f"{own} = {train[digest]}" for own, digest in pairs if digest in train]
        if copies:
            logger.warning(
                "%s: the training part has copies of %s, by id: %s.",
                *(source, counted(len(copies), f"{name} {noun}"), listing(copies, 5)),
            )


def _assign_parts(
    graphs: Graphs, columns: Columns, targets: Sequence[str], spec: GraphSpec
) -> np.ndarray:
    """Returns each row's index into `splits.PARTS`, or -1."""
    readable, fractions = graphs.errors == "", spec.table.fractions
    groups = pd.factorize(graphs.groups[readable])[0]
    assigned = np.full(len(graphs), -1)
    if spec.split == "scaffold" and not spec.folds:
        assigned[readable] = splits.largest_groups_first(groups, fractions)
    elif spec.split in ("scaffold", "composition"):
        assigned[readable] = tables.assign_groups(groups, spec.table)
    else:
        assigned[readable] = tables.assign_parts(columns, spec.table)[readable]
    if spec.train_size is not None:
        has_label = np.any(
            [columns.text(name, classes=not columns.holds_numbers(name)) != "" for name in targets],
            axis=0,
        )
        train = np.flatnonzero((assigned == splits.TRAIN) & has_label)
        order = np.random.PCG64(spec.split_seed + 1).random_raw(len(train)).argsort()
        assigned[train[order[spec.train_size :]]] = -1
    return assigned


def _part(file: _File, values: np.ndarray, chosen: np.ndarray, name: str, spec: GraphSpec) -> Part:
    rows = _require_rows(chosen & ~np.isnan(values).all(axis=1), name, spec)
    return Part(file.graphs.take(rows), [file.listing.ids[row] for row in rows], values[rows])


def _require_rows(chosen: np.ndarray, part: str, spec: GraphSpec) -> np.ndarray:
    if len(rows := np.flatnonzero(chosen)) < (2 if part == "train" else 1):
        raise UsageError(
            f"{spec.path}: the {part} part gets {counted(len(rows), 'usable row')} of "
            f"{len(chosen):,}. Give more, or change data.split, data.validation_fraction and "
            "data.test_fraction."
        )
    return rows
