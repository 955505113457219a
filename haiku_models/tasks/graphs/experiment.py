"""An experiment on crystals or molecules: its data, starting weights, metrics and `predict`.

Axes: G graphs, B graphs of a batch, O outputs.
"""

import abc
import collections
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from haiku_models.data.graphs import building, dataset
from haiku_models.data.graphs.listings import Listing
from haiku_models.data.graphs.spec import GraphSpec
from haiku_models.data.graphs.store import Graphs
from haiku_models.data.tables.targets import TARGET_KINDS, Target
from haiku_models.errors import UsageError, check_choice
from haiku_models.nets import registry
from haiku_models.runs import files
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.graphs.batches import PackedExperiment
from haiku_models.tasks.graphs.heads import LOSSES, Heads, Predicted
from haiku_models.tasks.rows import Rows
from haiku_models.training import transfer
from haiku_models.training.experiment import mean_metrics
from haiku_models.training.gradient import Loss
from haiku_models.training.selection import Best
from haiku_models.training.state import PyTree, Weights

logger = logging.getLogger(__name__)


class GraphExperiment(PackedExperiment):
    """An experiment on the entries that `config.data` names. A subclass says what they are."""

    NOUN: ClassVar[str]
    """What an entry is, and the registry's family of models for it."""
    SPLITS: ClassVar[tuple[str, ...]]
    EXAMPLE: ClassVar[str]
    """The flags to give, for a user who has given none."""
    VALIDATIONS_A_RUN = 25
    RESUMES_AS_FITTED = True

    @abc.abstractmethod
    def list_entries(self, path: str, *, labelled: bool) -> Listing:
        """Finds the entries at a path."""

    @abc.abstractmethod
    def builder(self) -> building.Builder:
        """Returns what makes their graphs."""

    @abc.abstractmethod
    def symbol(self, atomic_number: int) -> str:
        """An element's symbol."""

    def fit_featurisation(self) -> dict[str, Any]:
        """Returns, as JSON, what `builder` and `model_inputs` will find as `featurisation`."""
        return {}

    def model_section(self, inputs: PyTree) -> Mapping[str, Any]:
        """The name and arguments of the model that takes these inputs."""
        return self.config.model

    def check_config(self) -> None:
        super().check_config()
        check_choice("data.split", self.spec.split, self.SPLITS)
        check_choice("regression_loss", self.config.regression_loss, LOSSES)
        registry.check_fits(self.config.model.name, self.NOUN, "regression")
        if self.config.freeze_backbone and not self.config.init_from:
            raise UsageError("freeze_backbone needs trained weights: set init_from.")
        if self.spec.path is None:
            raise UsageError(f"This recipe needs {self.NOUN}s: give {self.EXAMPLE}.")

    @functools.cached_property
    def spec(self) -> GraphSpec:
        """The config's `data` section."""
        return GraphSpec(**self.config.data)

    @functools.cached_property
    def featurisation(self) -> dict[str, Any]:
        """This run's own, or that of the run which it starts from."""
        stored = self.stored_preprocessing or (self._earlier and self._earlier.preprocessing)
        return stored["featurisation"] if stored else self.fit_featurisation()

    @functools.cached_property
    def dataset(self) -> dataset.GraphDataset:
        """The graphs, checked and split."""
        entries = functools.partial(self.list_entries, labelled=True)
        stored = None if self.stored_preprocessing is None else self._targets()
        return dataset.load(self.spec, entries, self.builder(), self.NOUN, stored)

    @functools.cached_property
    def heads(self) -> Heads:
        """What the outputs mean."""
        return Heads(self._targets())

    @functools.cached_property
    def fitted(self) -> dict[str, Any]:
        """What the run saves as preprocessing.json."""
        if self.stored_preprocessing is not None:
            return self.stored_preprocessing
        data = self.dataset
        seen = set(np.unique(data.parts["train"].graphs.nodes["elements"]).tolist())
        seen.update(self._earlier.preprocessing["elements"] if self._earlier else ())
        columns = [dataclasses.asdict(target) for target in data.targets]
        return {
            "kind": f"{self.NOUN}s",
            "model": files.plain(self.config.model),
            "column": data.column,
            "targets": {"task": data.targets[0].task, "columns": columns},
            "elements": sorted(seen),
            "featurisation": self.featurisation,
        }

    # How it learns.

    def forward(self, inputs: PyTree, is_training: bool) -> jax.Array:
        info = {"num_outputs": self.heads.num_outputs}
        model = registry.build(data_info=info, **self.model_section(inputs))
        return model(inputs, is_training and not self.config.freeze_backbone)

    def loss(self, outputs: jax.Array, batch: PyTree) -> Loss:
        kind = self.config.regression_loss
        return self.heads.loss(outputs, batch["targets"], batch["weights"], kind)

    def training_graphs(self) -> tuple[Graphs, np.ndarray]:
        train = self.dataset.parts["train"]
        return train.graphs, self.heads.encode(train.targets)

    def training_data(self) -> PyTree:
        wanted = transfer.without(self.weight_shapes(), _is_output)
        if self._earlier and (given := self.initial_weights()):
            advice = transfer.that_run_has(self._earlier.preprocessing["model"])
            transfer.require_fit("init_from", given, wanted, advice)
        plan = self.strata.plan(len(self.devices))
        shapes = " or ".join(f"{room.nodes:,}" for room in plan.rooms)
        logger.info(
            "Each device gets room for %s atoms a step: %.0f%% is padding.",
            shapes,
            100 * plan.padding,
        )
        return None

    def initial_weights(self) -> Weights | None:
        return self._earlier and transfer.without(self._earlier.weights, _is_output)

    def is_frozen(self, module: str) -> bool:
        is_head = module.rpartition("/")[2].startswith(("hidden", "output"))
        return self.config.freeze_backbone and not is_head

    def data_fingerprint(self) -> dict[str, str]:
        found = self.dataset.fingerprints | {
            "featurisation": building.digest([repr(self.featurisation).encode()])
        }
        return found | ({"init_from": self._earlier.digest} if self._earlier else {})

    def preprocessing(self) -> Any:
        return self.fitted

    # How it is judged.

    @property
    def validation_interval(self) -> int:
        """By default, long enough that validating takes about a tenth of the time at most."""
        least = 3 * len(self.dataset.parts["validation"].ids) // self.config.batch_size
        return self.config.validation_interval or max(super().validation_interval, least)

    def validate(self, weights: Weights) -> Mapping[str, float]:
        part = self.dataset.parts["validation"]
        return self.heads.metrics(
            self._predicted(weights, part.graphs), part.targets, validates=True
        )

    def test(self, best: Best) -> Mapping[str, float]:
        if (part := self.dataset.parts.get("test")) is None:
            return {}
        return self.heads.metrics(self._pooled([best], part.graphs), part.targets, validates=False)

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        parts, task = self.dataset.parts, self.heads
        guesses = {k: task.constant(parts["train"].targets, len(p.ids)) for k, p in parts.items()}
        fitted = task.metrics(guesses["validation"], parts["validation"].targets, validates=True)
        scores = mean_metrics("validation", [fitted])
        if "test" in parts:
            guess = task.calibrate(guesses["test"], fitted)
            scores |= mean_metrics(
                "test", [task.metrics(guess, parts["test"].targets, validates=False)]
            )
        return {"constant": scores}

    def test_predictions(self, bests: Sequence[Best]) -> Predictions | None:
        if (part := self.dataset.parts.get("test")) is None:
            return None
        columns = self.heads.columns(self._pooled(bests, part.graphs))
        return {"id": part.ids, **columns, **self.heads.truth_columns(part.targets)}

    def predict(self, bests: Sequence[Best], path: str, keep: Sequence[str]) -> Predictions:
        self.require_stored_preprocessing()
        entries = self.list_entries(path, labelled=False)
        kept, count = entries.table.columns_named("--keep", keep), len(entries.table)
        columns: dict[str, list[Any]] = collections.defaultdict(list)
        unreadable, notes, row = {}, {}, 0
        seen = set(self.fitted["elements"])
        for graphs in building.chunks(
            self.builder(), entries.contents(), count, self.spec.workers, cached=False
        ):
            for name, values in self.heads.columns(self._pooled(bests, graphs)).items():
                columns[name] += values
            for error, elements in zip(graphs.errors, graphs.elements(), strict=True):
                if error:
                    unreadable[row] = [f"the entry {error}"]
                elif unseen := [self.symbol(z) for z in elements.tolist() if z not in seen]:
                    notes[row] = [f"no training {self.NOUN} has {', '.join(unseen)}"]
                row += 1
        rows = Rows(entries.table, kept, np.empty((count, 0)), unreadable, notes)
        return {**rows.answer(columns), "id": entries.ids}

    def exportable(self, bests: Sequence[Best]) -> None:
        return None

    @functools.cached_property
    def _earlier(self) -> transfer.Earlier | None:
        run = self.config.init_from
        return transfer.earlier_run(run, f"{self.NOUN}s") if run else None

    def _targets(self) -> list[Target]:
        stored = self.fitted["targets"]
        return [TARGET_KINDS[stored["task"]](**each) for each in stored["columns"]]

    def _predicted(self, weights: Weights, graphs: Graphs) -> Predicted:
        return self.heads.predicted(self.graph_outputs(weights, graphs, self.heads.num_outputs))

    def _pooled(self, bests: Sequence[Best], graphs: Graphs) -> Predicted:
        task = self.heads
        return task.pool(
            [task.calibrate(self._predicted(b.weights, graphs), b.metrics) for b in bests]
        )


def _is_output(module: str) -> bool:
    return module.endswith("/output")
