"""What every experiment on a table shares: its data, its metrics, its baselines and `predict`.

Axes: B batch, N rows, D encoded inputs, T targets, K classes.
"""

import abc
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import haiku as hk
import jax
import numpy as np

from haiku_models.data.tables import dataset
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.targets import ClassTarget, Scaling
from haiku_models.nets import registry
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import portable
from haiku_models.tasks.rows import Rows
from haiku_models.tasks.targets import baseline_scores, task_of
from haiku_models.training.definition import Exportable
from haiku_models.training.experiment import Experiment
from haiku_models.training.selection import Best
from haiku_models.training.state import PyTree, Weights


class TableExperiment(Experiment):
    """An experiment on the table that `config.data` names. A subclass says how its model learns.

    A batch is a dict of "inputs" [B, D] and "targets": scaled numbers [B, T], or class indices [B].
    """

    MODEL_FAMILY: ClassVar[str]
    """The registry entries that this experiment can train."""
    TARGET_SCALING: ClassVar[Scaling] = "standard"
    RESUMES_AS_FITTED = True

    @abc.abstractmethod
    def distribution(self, weights: Weights, inputs: jax.Array) -> PyTree:
        """Maps inputs [B, D] to `Gaussians` on the targets' scale, or to probabilities [B, K]."""

    def build_model(self) -> Any:
        """Builds the config's model for this table. Call it inside a Haiku transform."""
        return registry.build(data_info=self._fitted["data_info"], **self.config.model)

    @property
    def classifies(self) -> bool:
        """Whether the target is classes."""
        return isinstance(self.encoder.target, ClassTarget)

    @functools.cached_property
    def spec(self) -> TableSpec:
        """The config's `data` section."""
        return TableSpec.from_section(self.config.data)

    @functools.cached_property
    def dataset(self) -> dataset.TableDataset:
        """The table, split and encoded."""
        stored = None if self.stored_preprocessing is None else self.encoder
        loaded = dataset.load(self.spec, self.TARGET_SCALING, self.precision.dtype, stored)
        registry.check_fits(self.config.model.name, self.MODEL_FAMILY, loaded.encoder.target.task)
        return loaded

    @functools.cached_property
    def encoder(self) -> TableEncoder:
        """What was fitted to the training rows."""
        return TableEncoder.from_json(self._fitted)

    def training_data(self) -> PyTree:
        train = self.dataset.parts["train"]
        # Built once without numbers, so that its arguments are refused before anything is written.
        hk.transform(self.build_model).init(None)
        return {"inputs": train.inputs, "targets": self.encoder.target.encode(train.targets)}

    def data_fingerprint(self) -> dict[str, str]:
        return self.dataset.fingerprints

    def preprocessing(self) -> Any:
        return self._fitted

    def validate(self, weights: Weights) -> Mapping[str, float]:
        part = self.dataset.parts["validation"]
        return self._task.validate(self._predicted(weights, part.inputs), part.targets)

    def test(self, best: Best) -> Mapping[str, float]:
        part = self.dataset.parts.get("test")
        return self._task.score(self._pooled([best], part.inputs), part.targets) if part else {}

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        parts = {name: (part.inputs, part.targets) for name, part in self.dataset.parts.items()}
        return baseline_scores(self._task, parts)

    def test_predictions(self, bests: Sequence[Best]) -> Predictions | None:
        if (part := self.dataset.parts.get("test")) is None:
            return None
        columns = self._task.columns(self._pooled(bests, part.inputs))
        return {"id": part.rows.tolist(), **columns, **self._task.truth_columns(part.targets)}

    def predict(self, bests: Sequence[Best], path: str, keep: Sequence[str]) -> Predictions:
        self.require_stored_preprocessing()
        rows = Rows.encoded(path, keep, self.encoder, self.spec, self.precision.dtype)
        return rows.answer(self._task.columns(self._pooled(bests, rows.values)))

    def predict_in_parts(
        self, bests: Sequence[Best], path: str, keep: Sequence[str]
    ) -> Iterator[Predictions]:
        if type(self).predict is not TableExperiment.predict:  # A subclass has its own.
            yield self.predict(bests, path, keep)
            return
        self.require_stored_preprocessing()
        done = 0
        for rows in Rows.in_parts(path, keep, self.encoder, self.spec, self.precision.dtype):
            yield rows.answer(self._task.columns(self._pooled(bests, rows.values)), first_id=done)
            done += len(rows.table)

    def input_columns(self) -> Sequence[Sequence[str]]:
        return self.encoder.layouts

    def exportable(self, bests: Sequence[Best]) -> Exportable:
        self.require_stored_preprocessing()
        encoder, target = self.encoder, self.encoder.target

        def function(raw: jax.Array) -> dict[str, jax.Array]:
            inputs = portable.encode(encoder, raw)
            each = [self.distribution(best.weights, inputs) for best in bests]
            each = [
                self._task.calibrate(own, b.metrics) for own, b in zip(each, bests, strict=True)
            ]
            pooled = jax.tree.map(lambda *seeds: sum(seeds) / len(seeds), *each)
            if isinstance(target, ClassTarget):
                return portable.classes(pooled)
            return portable.numbers(target, *pooled)

        about: dict[str, Any] = {"columns": portable.columns(encoder), "targets": target.names}
        about |= {"classes": target.classes} if isinstance(target, ClassTarget) else {}
        example = np.zeros((1, len(encoder.features)), self.precision.dtype)
        return Exportable(function, (example,), about)

    @functools.cached_property
    def _fitted(self) -> dict[str, Any]:
        if self.stored_preprocessing is not None:
            return self.stored_preprocessing
        target = self.dataset.encoder.target
        outputs = (
            {"num_classes": len(target.classes)}
            if isinstance(target, ClassTarget)
            else {"num_targets": len(target.names)}
        )
        info = outputs | {"num_continuous": self.dataset.num_continuous}
        return self.dataset.encoder.to_json() | {"data_info": info}

    @functools.cached_property
    def _task(self) -> Any:
        return task_of(self.encoder.target)

    def _predicted(self, weights: Weights, inputs: np.ndarray) -> PyTree:
        predicted = self.map_examples(self.distribution, weights, inputs)
        return jax.tree.map(lambda array: array.astype(np.float64), predicted)

    def _pooled(self, bests: Sequence[Best], inputs: np.ndarray) -> PyTree:
        task = self._task
        return task.pool(
            [task.calibrate(self._predicted(b.weights, inputs), b.metrics) for b in bests]
        )
