"""Explaining a model by its table's columns: for each row, and for the run's result.

Axes: N rows, D encoded inputs, C columns, O targets or classes.
"""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np
import pandas as pd

from haiku_models import findings
from haiku_models.data.dataset import Loaded
from haiku_models.data.examples import Examples
from haiku_models.data.split_plan import Plan
from haiku_models.data.tables.targets import AnyTarget, ClassTarget
from haiku_models.data.weighting import Weighting
from haiku_models.errors import UsageError, counted
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import diagnosis, shapley
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.heads.regression import Regression
from haiku_models.tasks.scorer import Scorer
from haiku_models.tasks.validating import Validator
from haiku_models.training.selection import Checkpoints

logger = findings.logger(__name__)

BASE = "base"
_LEADING_COLUMNS = 6
_LEADING_CATEGORIES = 2
_ROWS_FOR_VALUES = 2048


@dataclasses.dataclass
class Explainer:
    """A task's parts, with the weights to explain."""

    scorer: Scorer
    encoder: Encoder
    head: Any
    target: AnyTarget
    best_checkpoints: Checkpoints

    def of_rows(self, examples: Examples) -> Predictions:
        """Returns `explain`'s columns: the input table's, apart from targets, and `BASE`."""
        columns = self.encoder.inputs_by_column()
        background = self.encoder.background()
        if background is None:
            raise UsageError("explain: this model's inputs are no columns of a table.")
        if len(columns) > shapley.MOST_COLUMNS:
            raise UsageError(
                f"explain: the model has {len(columns):,} columns, and the limit is "
                f"{shapley.MOST_COLUMNS}. Train on fewer, with data.features."
            )
        is_readable = examples.is_readable
        for row in sorted(examples.errors)[:1]:
            rows = counted(len(examples.errors), "row")
            logger.warning(
                "Left %s empty. %s: %s.", rows, examples.locate(row), examples.errors[row]
            )
        inputs = np.where(is_readable[:, None], examples.inputs, background[:1])
        added, base = shapley.values(self._points, inputs, background, [*columns.values()])
        totals = added.sum(axis=1) + base[None]
        found: dict[str, Any] = {}
        for suffix, outputs in self._explained_outputs(totals).items():
            parts = dict(zip(columns, added[np.arange(len(added)), :, outputs].T, strict=True))
            named = self._by_given_name(parts, examples) | {BASE: base[outputs]}
            found |= {
                k + suffix: np.where(is_readable, v, np.nan).tolist() for k, v in named.items()
            }
        return found

    def of_run(self, validator: Validator, loaded: Loaded, plan: Plan) -> dict[str, Any]:
        """Returns `Task.diagnosis`."""
        columns = self.encoder.inputs_by_column()
        score = functools.partial(validator.scorer.score, self.best_checkpoints)
        ranked = diagnosis.importances(
            lambda examples: score(examples)["loss"],
            validator.examples,
            columns,
            len(loaded.parts["validation"]),
        )
        found: dict[str, Any] = {"importances": ranked} if ranked else {}
        if ranked and not (isinstance(self.target, ClassTarget) and len(self.target.classes) > 2):
            found["dependence"] = self._dependence([*ranked], loaded.learnt_from)
        if test := loaded.parts.get("test"):
            predicted, _ = self.scorer.tested(self.best_checkpoints, loaded)
            cells = {k: v for k in ranked if (v := self.encoder.cells(k, test)) is not None}
            dates = {k: v for k, v in cells.items() if v.dtype.kind == "M"}
            groups = {k: v for k, v in cells.items() if pd.api.types.is_string_dtype(v)}
            leading = dict(itertools.islice(groups.items(), _LEADING_CATEGORIES))
            found |= diagnosis.errors(self.head, predicted, loaded, plan, leading | dates)
        return found

    def _points(self, inputs: np.ndarray) -> np.ndarray:
        """Maps inputs [N, D] to what is explained, [N, O]."""
        predicted = self.scorer.as_if_seen(self.best_checkpoints, inputs)
        return self.head.points(predicted) if isinstance(self.head, Regression) else predicted

    def _explained_outputs(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        """By the suffix of its columns, which of `totals` [N, O] each row explains, [N]."""
        if isinstance(self.head, Regression):
            return {
                end: np.full(len(totals), index) for index, end in enumerate(self.head.suffixes)
            }
        return {"": np.ones(len(totals), int) if totals.shape[1] == 2 else totals.argmax(axis=1)}

    def _by_given_name(self, parts: dict[str, np.ndarray], examples: Examples) -> dict[str, Any]:
        """Orders the `parts` [N] as the input table is ordered. Its other columns add 0."""
        table = examples.table
        exposure = Weighting.stored_in(self.encoder.fitted).exposure
        if exposure and examples.exposure is not None:
            with np.errstate(divide="ignore", invalid="ignore"):
                parts = parts | {exposure: parts.get(exposure, 0) + np.log(examples.exposure)}
        targets = {*map(table.find, self.target.names)}
        given = [name for name in table.names if name not in targets] if table.has_header else []
        named = dict.fromkeys(given, 0.0) | {
            (table.find(name) if given else None) or name: part for name, part in parts.items()
        }
        return {f"input_{k}" if k == BASE else k: part for k, part in named.items()}

    def _dependence(self, ranked: list[str], train: Examples) -> dict[str, Any]:
        """Partial dependence of the first target, or of the second class, at an exposure of 1."""

        def predict(inputs: np.ndarray) -> np.ndarray:
            predicted = self.scorer.as_if_seen(self.best_checkpoints, inputs)
            if isinstance(self.head, Regression):
                return self.head.quantities(predicted)["prediction"][:, 0]
            return predicted[:, -1]

        sample = train.sample(_ROWS_FOR_VALUES)
        order = sample.unit_of_each.shuffled(1)
        places = self.encoder.inputs_by_column()
        cells = ((name, self.encoder.cells(name, sample)) for name in ranked)
        plain = ((name, column) for name, column in cells if column is not None and column.count())
        return {
            name: diagnosis.dependence(
                predict, sample.inputs[order], places[name], column[order].reset_index(drop=True)
            )
            for name, column in itertools.islice(plain, _LEADING_COLUMNS)
        }
