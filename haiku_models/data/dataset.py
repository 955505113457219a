"""A dataset: one kind of data, from a user's paths to examples in parts.

Axes: N examples.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from haiku_models import findings
from haiku_models.data import parts, split_plan, splits
from haiku_models.data.examples import Examples
from haiku_models.data.spec import DataSpec
from haiku_models.data.split_plan import Plan
from haiku_models.data.tables import choose_target, target_values, targets
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.conventions import Conventions
from haiku_models.data.tables.options import items
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.table import Table
from haiku_models.data.tables.targets import AnyTarget, Scaling
from haiku_models.data.weighting import Weighting
from haiku_models.errors import UsageError, check_choice, listing

logger = findings.logger(__name__)

KEYS = {"train": "data.path", "validation": "data.validation_path", "test": "data.test_path"}


class Loaded(NamedTuple):
    """What `Dataset.load` found.

    Attributes:
      parts: by their names in `splits.PARTS`. There is no "test" if none was asked for.
      target: fitted to the training part.
      fingerprints: hashes of the content, by the config key that named it.
      unseen: test examples of classes that training leaves out.
      split: the parts' sizes and how they were made, in words.
      pooled: the training and validation parts together, if a model is to learn from both.
    """

    parts: Mapping[str, Examples]
    target: AnyTarget
    fingerprints: dict[str, str]
    unseen: Examples | None = None
    split: str = ""
    pooled: Examples | None = None

    @property
    def learnt_from(self) -> Examples:
        """The examples that a model learns from."""
        return self.pooled or self.parts["train"]


class Dataset(abc.ABC):
    """A subclass says how to `read` one path. Targets, splitting and the checks are done here.

    The constructor checks the settings, and reads nothing.

    Args:
      config: the experiment's config. The dataset reads its `data` section.
      stored: the preprocessing.json of a resumed or finished run.
    """

    NOUN: ClassVar[str] = "example"
    SPEC: ClassVar[type] = DataSpec
    EXAMPLE: ClassVar[str] = "--config.data.path=PATH"
    """The flags to give, for a user who has given none."""
    SPLITS: ClassVar[tuple[str, ...]] = ("random",)
    """What `data.split` may be."""
    TAKES_TEXTS: ClassVar[bool] = False
    """Whether strings that are given to a predictor in Python are inputs, and not paths."""

    keeps_gaps = False
    """Whether the model can learn from an example that has only some of several targets."""
    may_pool = False
    """Whether the model can validate on examples that it learns from, by cross-fitting."""

    def __init__(self, config: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> None:
        self.config = config
        self.spec = self.make_spec(_with_evident_task(config))
        if self.spec.table.split is not None:
            check_choice("data.split", self.spec.table.split, self.SPLITS)
        self.stored = stored
        self.plan = Plan()
        """What keeps examples in one part. `load` sets it."""
        self.weighting = Weighting.stored_in(stored)
        """The columns of weights and of exposure. `load` sets them."""
        self.scaling: Scaling = "standard"
        self.layout: dict[str, Any] = dict(stored or {})
        """The training file's layout, which later files are read by. The run saves it."""
        self.earlier: Mapping[str, Any] = {}
        """The preprocessing.json of the run that `init_from` names."""

    @abc.abstractmethod
    def read(self, path: str, labelled: bool) -> Examples:
        """Returns every example at `path`. If `labelled`, their table has the targets."""

    # What a task calls.

    @property
    def kind(self) -> str:
        """What the data is. `init_from` takes a run of the same kind."""
        return f"{self.NOUN}s"

    @functools.cached_property
    def loaded(self) -> Loaded:
        """The cached result of `load`."""
        return self.load()

    @property
    def parts(self) -> Mapping[str, Examples]:
        """The training, validation and test examples."""
        return self.loaded.parts

    def load(self) -> Loaded:
        """Reads each path of the config, and splits off the parts that have no path."""
        files = self.read_parts()
        self._report_unreadable(files)
        given: dict[str, Any] = {f"{k}_path": v.source for k, v in files.items() if k != "train"}
        spec = dataclasses.replace(self.spec.table, **given)
        held_out = [files[name].columns for name in files if name != "train"]
        main = self.with_units(files["train"], lambda: filter(None, held_out))
        assigned, target = self.split_and_fit_target(main, spec)
        whole, usable = self._with_targets(main, target)
        if main.columns is not None:
            self.layout.setdefault("conventions", dataclasses.asdict(main.columns.conventions))
        found = {}
        for index, name in enumerate(splits.PARTS):
            if name != "train" and name in files:
                found[name] = self._usable_with_targets(files[name], target)
            else:
                part = whole.take(usable & (assigned == index))
                found[name] = self.weighting.of_labelled(part, part.columns)
        return self.check_parts(files, found, spec, target)

    def labelled(self, path: str, target: AnyTarget) -> Examples:
        """Returns the usable examples at `path`, with their targets, to test a finished run on."""
        examples = self.read(path, labelled=True)
        self._report_unreadable({"test": examples})
        return self._usable_with_targets(examples, target)

    def unlabelled(self, path: str, in_parts: bool) -> Iterator[Examples]:
        """Yields the examples to predict for, in chunks. A table is whole unless `in_parts`."""
        examples = self.read(path, labelled=False)
        yield self.weighting.of_unlabelled(examples, examples.columns)

    def to_json(self, target: AnyTarget) -> dict[str, Any]:
        """Returns the dataset's keys of preprocessing.json."""
        described = self.layout | targets.to_json(target)
        return described | self.plan.to_json() | self.weighting.to_json()

    # What a subclass may change.

    def make_spec(self, section: Mapping[str, Any]) -> Any:
        """Checks the `data` section. The result has the keys of a table as its `table`."""
        return self.SPEC(**section)

    def paths(self) -> dict[str, str]:
        """Returns the paths that the config gives, by part, with the training part first."""
        named = {part: getattr(self.spec, key.removeprefix("data.")) for part, key in KEYS.items()}
        return {part: path for part, path in named.items() if path is not None}

    def read_parts(self) -> dict[str, Examples]:
        """Reads each of `paths`."""
        files = {}
        for part, path in self.paths().items():
            files[part] = self.read(path, labelled=True)
            self.note_layout(files["train"])
        return files

    def fingerprints(self, files: Mapping[str, Examples]) -> dict[str, str]:
        """Returns each part's hash, by the config key that names it."""
        return {KEYS[part]: examples.fingerprint for part, examples in files.items()}

    def assign(self, examples: Examples, spec: TableSpec) -> np.ndarray:
        """Returns [N] indices into `splits.PARTS`, or `splits.NO_PART`, for examples with units."""
        assert examples.units is not None
        # A listed example that cannot be read still holds its place among the rows of its table.
        is_listed = examples.columns is not None and examples.groups is None
        rows = examples.rows if is_listed else examples.rows[examples.is_readable]
        rows = rows[examples.units.keys[rows] != splits.NO_UNIT]
        fold = splits.Fold(spec.fold or 0, spec.folds) if spec.folds else None
        assigned = np.full(len(examples.units.keys), splits.NO_PART)
        assigned[rows] = examples.units.take(rows).parts(spec.fractions, self.plan.seed, fold)
        return np.where(examples.is_readable, assigned[examples.rows], splits.NO_PART)

    def target_names(self, examples: Examples) -> list[str]:
        """The target columns: `data.target`, or else the only column beside the inputs."""
        table = examples.table
        no_targets = examples.column, *self.weighting.names
        others = [n for n in table.names if n not in no_targets and not table.is_blank(n)]
        unindexed = [name for name in others if not name.startswith("Unnamed: ")] or others
        if not items(self.spec.target) and len(unindexed) == 1:
            return unindexed
        found = choose_target.target_names(table, self.spec.table)
        if examples.column in found:
            raise UsageError(
                f"data.target: {examples.column!r} holds the inputs. Choose from {listing(others)}."
            )
        return found

    def stored_target(self) -> AnyTarget | None:
        """The target of a resumed or finished run."""
        return targets.from_json(self.stored) if self.stored else None

    def fit_target(self, examples: Examples, rows: np.ndarray) -> AnyTarget:
        """Decides what is predicted, and fits the target to the training `rows`."""
        assert examples.columns is not None
        names = self.target_names(examples)
        return choose_target.choose_target(
            examples.columns, self.spec.table, names, rows, self.scaling, self.keeps_gaps
        )

    def read_targets(self, examples: Examples, target: AnyTarget) -> tuple[np.ndarray, np.ndarray]:
        """Returns the examples' targets [N, ...], and [N] whether each is usable."""
        columns = self.columns_of(examples.table) if self._conventions else examples.columns
        assert columns is not None
        table = examples.table
        has_all = all(map(table.find, target.names))
        if table.has_header and self.layout.get("has_header", has_all):
            names = table.columns_named("data.target", target.names)
        else:
            names = self.target_names(examples)
        if len(names) != len(target.names):
            raise UsageError(
                f"{examples.source}: expected the targets {listing(target.names)}, got "
                f"{listing(names)}. Give it the columns that training had."
            )
        values, usable = target_values.read_named(columns, target, names)
        return values[examples.rows], usable[examples.rows]

    def describe(self, train: Examples, target: AnyTarget) -> str:
        """Says what was loaded, apart from the parts' sizes."""
        return targets.describe(target)

    def explain(self, error: str) -> str:
        """Words a value of `Examples.errors` as a note for `predict`."""
        return f"the {self.NOUN} {error}"

    def input_columns(self) -> list[list[str]]:
        """If `predict` reads its inputs from a table, the columns that an array may stand for."""
        return []

    # For a subclass to use.

    def with_units(self, main: Examples, held_out: Callable[[], Iterable[Columns]]) -> Examples:
        """Finds what belongs together among the examples of `data.path`."""
        spec = self.spec.table
        if main.columns:
            self.weighting = Weighting.of(main.table, spec)
        names = self.target_names(main) if main.columns else []
        if both := {*names} & {*self.weighting.names}:
            raise UsageError(f"data.target: {min(both)!r} is also the weight or the exposure.")
        stored = Plan.stored_in(self.stored)
        if stored:
            self.plan = stored.with_keys(spec, main)
            if not self.plan.fits(main):
                raise UsageError(
                    f"{main.source}: lacks columns that it had in training, so the run's split "
                    "cannot be made again. Restore the file, or give another as INPUT."
                )
        else:
            self.plan = split_plan.choose(main, spec, names, held_out, Plan.stored_in(self.earlier))
        units = split_plan.units(main, spec, self.plan, names, self.keeps_gaps)
        is_chosen = not (stored or spec.group or spec.time) and (self.plan.group or self.plan.time)
        if is_chosen and not units.can_fill(spec.fractions):  # as with a single patient's rows
            self.plan = dataclasses.replace(self.plan, group=(), time=())
            units = split_plan.units(main, spec, self.plan, names, self.keeps_gaps)
        if main.columns:
            units.keys[self.weighting.weightless_rows(main.columns)] = splits.NO_UNIT
        return dataclasses.replace(main, units=units)

    def split_and_fit_target(
        self, main: Examples, spec: TableSpec, *, pools: bool = False
    ) -> tuple[np.ndarray, AnyTarget]:
        """Returns [N] indices into `splits.PARTS`, and the target of the examples to learn from."""
        assigned = self.assign(main, spec)
        training = main.rows[assigned == splits.TRAIN]
        parts.check_size("train", len(training), main, spec, self.NOUN)
        if pools:
            training = np.append(training, main.rows[assigned == splits.VALIDATION])
        return assigned, self.stored_target() or self.fit_target(main, training)

    def check_parts(
        self,
        files: Mapping[str, Examples],
        found: Mapping[str, Examples],
        spec: TableSpec,
        target: AnyTarget,
    ) -> Loaded:
        """Checks and describes the parts `found` in `files`. Drops a test part nobody asked for."""
        has_test = "test" in files or spec.test_fraction
        kept = {name: part for name, part in found.items() if name != "test" or has_test}
        for name, part in kept.items():
            parts.check_size(name, len(part), files.get(name, files["train"]), spec, self.NOUN)
        kept = parts.without_copies(kept, self.NOUN)
        sizes = ", ".join(f"{len(part):,} {name}" for name, part in kept.items())
        how, is_surprising = split_plan.describe(self.plan, kept.values(), self.NOUN)
        if spec.split not in (None, "random"):
            how = f"by {spec.split}"
        split = f"{sizes} {self.NOUN}s" + (f", split {how}." if any(spec.fractions) else ".")
        (logger.warning if is_surprising else logger.info)("%s: %s", spec.path, split)
        logger.info("%s", self.describe(kept["train"], target))
        if self.plan.group and not spec.folds:
            parts.warn_of_few_groups(kept)
        return Loaded(kept, target, self.fingerprints(files), split=split)

    def note_layout(self, train: Examples) -> None:
        """Records which column of the training table holds the inputs."""
        if train.columns is not None:
            self.layout.setdefault("column", train.column)
            self.layout.setdefault("has_header", train.table.has_header)

    def columns_of(self, table: Table) -> Columns:
        """Reads a table's numbers and dates by the training table's conventions."""
        return Columns(table, self.spec.table.read_options, self._conventions)

    @property
    def _conventions(self) -> Conventions | None:
        stored = self.layout.get("conventions")
        return Conventions.from_json(stored) if stored else None

    def _report_unreadable(self, files: Mapping[str, Examples]) -> None:
        parts.report_unreadable(files.values(), self.NOUN, self.spec.skip_corrupt)

    def _with_targets(self, examples: Examples, target: AnyTarget) -> tuple[Examples, np.ndarray]:
        values, usable = self.read_targets(examples, target)
        return dataclasses.replace(examples, targets=values), usable & examples.is_readable

    def _usable_with_targets(self, examples: Examples, target: AnyTarget) -> Examples:
        examples, usable = self._with_targets(examples, target)
        return self.weighting.of_labelled(examples.take(usable), examples.columns)


def _with_evident_task(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the `data` section, with the task set to regression if another key implies that.

    A count that never passes 1 would otherwise be taken for two classes.
    """
    section = config["data"]
    keys = section.get("exposure"), config.get("quantile"), config.get("tweedie_power")
    is_number = any(keys) or config.get("regression_loss") in (*targets.LOG_LINKS, "quantile")
    return {**section, "task": section.get("task") or "regression"} if is_number else section
