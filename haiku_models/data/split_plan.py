"""Choosing what must stay in one part of the split, and finding those units among the examples.

Axes: N examples, R rows of their file.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from haiku_models import findings
from haiku_models.data import copies, hashing
from haiku_models.data.examples import Examples
from haiku_models.data.splits import NO_UNIT, Units
from haiku_models.data.tables import content, individuals, series
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.options import items
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.table import warn_of_dropped
from haiku_models.errors import UsageError, counted, listing

logger = findings.logger(__name__)

KEY = "data_split"
"""Where preprocessing.json has the plan."""
_TO_FORECAST = "A row sees no earlier target here: to forecast, use the recipe series_mlp"
_FEW_REPEATS = 0.05


@dataclasses.dataclass(frozen=True)
class Plan:
    """What keeps a run's examples in one part. The run stores its plan, and resumes by it.

    Attributes:
      group: the columns that name groups, such as individuals.
      time: the column in which the rows are a series, or a calendar's columns.
      content: for a table of inputs, the columns that tell its rows apart.
      seed: `data.split_seed`, or that of the `init_from` run.
      is_given: whether the user chose the split.
      by_position: whether the parts go by the rows' places in the file, and copies count as rows.
    """

    group: Sequence[str] = ()
    time: Sequence[str] = ()
    content: Sequence[str] = ()
    seed: int = 0
    is_given: bool = False
    by_position: bool = False

    @classmethod
    def stored_in(cls, preprocessing: Mapping[str, Any] | None) -> Self | None:
        """The plan of the run that wrote `preprocessing`."""
        return cls(**preprocessing[KEY]) if preprocessing and KEY in preprocessing else None

    def to_json(self) -> dict[str, Any]:
        """Returns the plan's key of preprocessing.json."""
        return {KEY: dataclasses.asdict(self)}

    def fits(self, examples: Examples) -> bool:
        """Whether `examples` have the columns that the plan names."""
        named = {*self.group, *self.time, *self.content}
        return named <= {*(examples.table.names if examples.columns else ())}

    def splits_like(self, other: "Plan") -> bool:
        """Whether both plans give every row the same part."""
        mine, theirs = ([[*p.group], [*p.time], [*p.content], p.seed] for p in (self, other))
        return mine == theirs

    def with_seed(self, split_seed: int) -> Self:
        """Takes `data.split_seed`, unless that is left at 0."""
        return dataclasses.replace(self, seed=split_seed or self.seed)

    def with_keys(self, spec: TableSpec, examples: Examples) -> Self:
        """Returns the plan with whatever seed, group or time the user's keys give."""
        plan = self.with_seed(spec.split_seed)
        if not (spec.split or spec.group or spec.time) or examples.columns is None:
            return plan
        group = examples.table.columns_named("data.group", items(spec.group))
        times = examples.table.columns_named("data.time", items(spec.time))
        if len(times) > 1:
            raise UsageError(f"data.time: expected one column, got {listing(times)}.")
        return dataclasses.replace(plan, group=group, time=times, is_given=True)


def choose(
    examples: Examples,
    spec: TableSpec,
    targets: Sequence[str],
    held_out: Callable[[], Iterable[Columns]],
    earlier: Plan | None,
) -> Plan:
    """Looks for individuals or a series among `examples`. Their order has no effect.

    Args:
      examples: all of `data.path`. With no `inputs`, their table's columns are the inputs.
      spec: the user's keys.
      targets: the target columns.
      held_out: reads the validation and test tables that the user gave. They show what new rows are
        like, so the plan never contradicts them.
      earlier: the plan of the `init_from` run. Following it keeps that run's rows out of the test.
    """
    columns = examples.columns
    if earlier and earlier.fits(examples):
        plan = earlier
    elif columns and examples.inputs is None:
        with findings.muted():
            plan = Plan(content=content.distinguishing_columns(columns.afresh, targets))
    else:
        plan = Plan()
    plan = plan.with_keys(spec, examples)
    if earlier and (plan.by_position or (earlier.content and not plan.splits_like(earlier))):
        logger.warning(
            "init_from: that run split its examples %s. If it learnt from any of these, the test "
            "part may hold some.",
            "by their order" if plan.by_position else "by other columns or keys",
        )
    if columns is None or plan.is_given or plan.by_position or plan.group or plan.time:
        return plan
    with findings.muted():
        try:
            suggested = _suggested(examples, spec, plan, targets)
        except UsageError:  # The table is read again for training, which reports the error.
            suggested = None
        if suggested is None:
            return plan
        shares = [_share_among(suggested, columns.afresh, other) for other in held_out()]
    if max(shares, default=0) < 0.5:
        return suggested
    among = "the same period" if suggested.time else "the same individuals"
    logger.warning(
        "%s: by column %r, the held-out file is of %s as the training file. So the scores are for "
        "%s, and others may be predicted far worse.",
        *(examples.source, (suggested.time or suggested.group)[0], among, among),
    )
    return plan


def units(
    examples: Examples, spec: TableSpec, plan: Plan, targets: Sequence[str], keeps_gaps: bool
) -> Units:
    """Returns the units of all R rows of the examples' file. `keeps_gaps` is the dataset's."""
    if examples.groups is not None:
        return Units(hashing.of_texts(examples.groups), None, plan.by_position)
    with findings.muted():
        keys = _copy_keys(examples, spec, plan, targets)
    columns = examples.columns
    if columns and plan.time:
        times = series.read_times(columns, plan.time)
        known = ~np.isnan(times)
        found = Units(keys, np.where(known, times, -np.inf), plan.by_position)
        if not plan.by_position:  # The latest rows may be waiting for their targets.
            keys[_lack_targets(examples, targets, keeps_gaps)] = NO_UNIT
    elif columns and plan.group:
        labels = [content.labels(columns, name) for name in plan.group]
        known = np.all([column != "" for column in labels], axis=0)
        groups = hashing.of_rows(map(hashing.of_texts, labels), len(keys))
        found = Units(copies.joined(np.where(known, groups, keys), keys), None, plan.by_position)
    else:
        return Units(keys, None, plan.by_position)
    if plan.is_given:  # A split that the run chose costs no row.
        found.keys[~known] = NO_UNIT
        why = f"with no {'time' if plan.time else 'group'} to split by"
        warn_of_dropped(columns.table, np.flatnonzero(~known), why)
    return found


def describe(plan: Plan, parts: Collection[Examples], noun: str) -> tuple[str, bool]:
    """Says how the `parts` were split, and whether that is likely to surprise their user."""
    if plan.is_given and (plan.group or plan.time):
        return "by group" if plan.group else "by time", False
    undo = "data.split=random undoes that"
    if plan.time:
        names = ", ".join(map(repr, plan.time))
        return f"by time, as they are a series in {names}; {undo}. {_TO_FORECAST}", True
    repeats = sum(len(part) - len(np.unique(part.unit_of_each.keys)) for part in parts)
    repeated = repr(plan.group[0]) if plan.group else noun
    if plan.group and repeats > _FEW_REPEATS * sum(map(len, parts)):
        return f"by the individuals that {repeated} names, so it is no input; {undo}", True
    together = f", keeping each repeated {repeated} in one part ({counted(repeats, 'repeat')})"
    return "at random" + (together if repeats else ""), False


def _suggested(
    examples: Examples, spec: TableSpec, plan: Plan, targets: Sequence[str]
) -> Plan | None:
    """Adds to the `plan` the surest column of individuals or times, if the table has any."""
    assert examples.columns is not None
    columns = examples.columns.afresh
    # An ignored column still says what belongs together.
    names = [name for name in columns.table.names if name not in (*targets, examples.column)]
    times = series.time_candidates(content.kinds_of(columns, names))
    kinds = content.kinds_of(columns, plan.content)
    inputs = content.inputs_among(plan.content, columns.table, spec)
    others = [name for name in names if [name] not in times and [name] != inputs]
    # New rows of a table of patients are other patients, but those of a sensor are its future.
    if named := individuals.named_as_individuals(columns, others, targets):
        return dataclasses.replace(plan, group=named[:1])
    if time := series.best_time(columns, times, kinds, targets):
        return dataclasses.replace(plan, time=time)
    categories = columns.table.columns_named("data.categorical", items(spec.categorical))
    others = [name for name in others if name not in categories]
    ids = individuals.named_as_ids(columns, others, targets)
    ids = ids or individuals.serial_numbers(columns, others, kinds, targets)
    return dataclasses.replace(plan, group=ids[:1]) if ids else None


def _share_among(plan: Plan, main: Columns, other: Columns) -> float:
    """The share of the `other` table's rows whose individual, or whose period, `main` has too."""
    found = [*filter(None, map(other.table.find, plan.time or plan.group))]
    if len(found) < len(plan.time or plan.group):
        return 0.0
    if plan.group:
        known = content.labels(main, plan.group[0])
        return float(pd.Series(content.labels(other, found[0])).isin(known).mean())
    with contextlib.suppress(UsageError):
        latest = np.nanmax(series.read_times(main, plan.time))
        return float(np.mean(series.read_times(other, found) < latest))
    return 0.0


def _lack_targets(examples: Examples, targets: Sequence[str], keeps_gaps: bool) -> np.ndarray:
    """Marks the [R] rows that lack a target, or with `keeps_gaps` lack every target."""
    assert examples.columns is not None
    columns = examples.columns.afresh
    with findings.muted():
        gaps = [
            np.isnan(columns.numbers(name).values)
            if kind == "number"
            else columns.text(name, classes=True) == ""
            for name, kind in content.kinds_of(columns, targets).items()
        ]
    return np.all(gaps, axis=0) if keeps_gaps else np.any(gaps, axis=0)


def _copy_keys(
    examples: Examples, spec: TableSpec, plan: Plan, targets: Sequence[str]
) -> np.ndarray:
    """Returns [R] keys that only copies share."""
    columns = examples.columns
    rows = examples.rows
    count = len(columns.table) if columns else int(rows.max(initial=-1)) + 1
    keys = np.arange(count, dtype=np.uint64)
    if plan.by_position:
        return keys
    if examples.digests is not None:
        keys[rows] = copies.keys_of_examples(hashing.of_texts(examples.digests[rows]))
        return keys
    if columns is None:
        return keys
    # A dataset that has inputs but no digests is known by its table alone.
    names = plan.content if examples.inputs is None else sorted({*columns.table.names} - {*targets})

    def keys_by(inputs: Sequence[str]) -> np.ndarray:
        kinds = (content.kinds_of(columns.afresh, some) for some in (inputs, targets))
        of_inputs, of_targets = (functools.partial(content.cells, columns.afresh, k) for k in kinds)
        return copies.keys_of_rows(of_inputs, of_targets, count)

    keys = keys_by(names)
    inputs = [n for n in content.inputs_among(names, columns.table, spec) if n not in plan.group]
    if len(inputs) == len(names):
        return keys
    # Ignoring a column keeps the split, so that runs can be compared, but it may uncover copies.
    return pd.Series(keys).groupby(keys_by(inputs)).transform("min").to_numpy(copy=True)
