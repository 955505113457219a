"""The task of predicting a target from an input: any dataset and encoder, with the head that fits.

Axes: B batch, N examples.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from haiku_models.data.dataset import Dataset, Loaded
from haiku_models.data.examples import Examples
from haiku_models.data.tables import targets
from haiku_models.errors import UsageError, check_choice, require
from haiku_models.nets import members, registry
from haiku_models.runs import files
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import answers, baselines
from haiku_models.tasks.encoder import Encoder, Model
from haiku_models.tasks.heads import head as heads
from haiku_models.tasks.heads import regression
from haiku_models.tasks.models import Models, WarmStart
from haiku_models.tasks.scorer import Scorer
from haiku_models.training import transfer
from haiku_models.training.objective import Loss
from haiku_models.training.program import Sampler
from haiku_models.training.selection import Checkpoint
from haiku_models.training.state import Context, PyTree, Weights
from haiku_models.training.streaming import Stream
from haiku_models.training.task import Exportable, Task

_MOST_STEPS = 100_000
_ANY_MODEL = Models()


class Supervised(Task):
    """Puts the parts together. None of them knows another.

    An experiment may define `distribution`, `columns`, `model_section` or `needs_start` itself.

    Args:
      experiment: whose task it is.
      dataset: a `Dataset`'s class.
      encoder: an `Encoder`'s class.
      models: what it has to know of the network.
    """

    RESUMES_AS_FITTED = True

    def __init__(
        self,
        experiment: Any,
        dataset: Callable[[Any, Any], Dataset],
        encoder: Callable[[Any], Encoder],
        models: Models = _ANY_MODEL,
    ) -> None:
        super().__init__(experiment)
        self.dataset = dataset(self.config, experiment.stored_preprocessing)
        self.encoder = encoder(experiment)
        self.spec = self.dataset.spec
        self.TAKES_TEXTS = self.dataset.TAKES_TEXTS
        self._models = models
        self._regression_loss = self.config.get("regression_loss") or models.regression_loss
        beta = self.config.get("nll_beta")
        self._beta = regression.USUAL.beta if beta is None else beta
        self._num_members = self.config.get("num_members") if models.has_members else None
        self._fitted = experiment.stored_preprocessing
        self.level = regression.USUAL.level
        """The share of targets that intervals hold. Set it before the head is first used."""

    def parts(self) -> Sequence[Any]:
        return self, self.encoder

    def check_config(self) -> None:
        self.encoder.check_config()
        check_choice("regression_loss", self._regression_loss, regression.LOSSES)
        require(0 <= self._beta <= 1, "nll_beta", "0 to 1", self._beta)
        count = self._num_members
        require(count is None or count >= 2, "num_members", "2 or more, or None", count)
        if "model" in self.config and self._models.family:
            registry.check_fits(self.config.model.name, self._models.family, None)
        why = None if self.has_start() else self.experiment.needs_start()
        if why:
            raise UsageError(why)
        if self.spec.path is None and not self.experiment.is_finished:
            raise UsageError(f"This recipe needs {self.dataset.kind}: give {self.dataset.EXAMPLE}.")

    # What is fitted.

    @functools.cached_property
    def loaded(self) -> Loaded:
        """The data, in parts."""
        self.dataset.earlier = self.start.preprocessing if self.start else {}
        return self.dataset.loaded

    @property
    def fitted(self) -> dict[str, Any]:
        """What the run saves as preprocessing.json."""
        if self._fitted is None:
            self.experiment.require_stored_preprocessing()
            inputs = self.loaded.parts["train"].inputs
            earlier = self.dataset.earlier
            own = self.encoder.refit(inputs, earlier) if earlier else self.encoder.fit(inputs)
            shared = {
                "kind": self.dataset.kind,
                "model": self.model,
                "regression_loss": self._regression_loss,
                **({"num_members": self._num_members} if self._num_members else {}),
                **self.dataset.to_json(self.target),
            }
            clashing = sorted({*own} & {*shared})
            if clashing:
                raise UsageError(
                    f"{type(self.encoder).__name__}.fit: preprocessing.json has {clashing} "
                    "already. Use other keys."
                )
            self._fitted = files.plain(shared | own)
            self._fitted |= files.plain(self.encoder.to_json(inputs))
        return self._fitted

    @functools.cached_property
    def target(self) -> targets.AnyTarget:
        """What is predicted. A last layer that is kept keeps the scale of its numbers too."""
        if self.experiment.stored_preprocessing is not None:
            return targets.from_json(self.experiment.stored_preprocessing)
        self.experiment.require_stored_preprocessing()
        warm = self._warm_start
        if warm and warm.target.task == "regression" and warm.keeps_last_layer:
            return targets.from_json(warm.start.preprocessing)
        return self.loaded.target

    @functools.cached_property
    def head(self) -> heads.Head:
        """What the outputs mean."""
        options = regression.Options(self._regression_loss, self._beta, self.level)
        return heads.for_target(self.target, options)

    @property
    def classifies(self) -> bool:
        """Whether the target is classes."""
        return self.target.task == "classification"

    def preprocessing(self) -> Any:
        return self.fitted

    def data_fingerprint(self) -> dict[str, str]:
        start = self.start.fingerprint if self.start else {}
        return self.loaded.fingerprints | self.encoder.fingerprints() | start

    # The model.

    def model_section(self) -> Mapping[str, Any]:
        """The registry entry's name and arguments: the config's, or else the trained weights'."""
        return self.config.model if "model" in self.config else self.inherited_model()

    @functools.cached_property
    def model(self) -> Mapping[str, Any]:
        """`model_section()`, once."""
        return self.experiment.model_section()

    def inherited_model(self) -> Mapping[str, Any]:
        """That of the weights which this run starts from."""
        stored = self.experiment.stored_preprocessing
        return (stored or (self.start and self.start.preprocessing) or self.config)["model"]

    def build_model(self, with_head: bool = True, **changes: Any) -> Any:
        """Without its head, an image model gives features. `changes` are to the `model` keys."""
        info = self.head.data_info() if with_head else {"num_outputs": None, "num_classes": None}
        section = {**self.model, **changes}
        build = functools.partial(
            registry.build, data_info=info | self.encoder.data_info(), **section
        )
        return members.ensemble(build, self._num_members) if self._num_members else build()

    def example_inputs(self) -> PyTree:
        return self.encoder.example_inputs()

    def forward(self, inputs: PyTree, is_training: bool) -> PyTree:
        learns = is_training and not self.config.get("freeze_backbone")
        return self.experiment.build_model()(inputs, learns)

    def loss(self, outputs: PyTree, batch: PyTree) -> jax.Array | Loss:
        return self.head.loss(outputs, batch)

    def distribution(self, weights: Weights, inputs: PyTree) -> PyTree:
        """Maps the model's inputs [B, ...] to what the head calls predicted, on the device."""
        return self.head.distribution(self.experiment.outputs(weights, inputs))

    # Its first weights.

    def has_start(self) -> bool:
        """Whether the config names trained weights."""
        return any(self.config.get(key) for key in self._models.start_keys)

    def needs_start(self) -> str | None:
        """Says why the config must name trained weights, if it must."""
        is_frozen = self.config.get("freeze_backbone")
        if "model" in self.config and not is_frozen:
            return None
        keys = " or ".join(
            sorted((k for k in self._models.start_keys if k in self.config), reverse=True)
        )
        why = "freeze_backbone" if is_frozen else "This recipe"
        return f"{why} needs trained weights: set {keys}."

    @functools.cached_property
    def start(self) -> transfer.Start | None:
        """Those weights."""
        for key in self._models.start_keys:
            if self.config.get(key) and not self.experiment.is_finished:
                return self._models.open_start(self.config[key], self.dataset.kind, key)
        return None

    def initial_weights(self) -> Weights | None:
        return self._warm_start.weights() if self._warm_start else None

    def is_frozen(self, module: str) -> bool:
        return bool(self.config.get("freeze_backbone")) and self._models.is_backbone(module)

    def check_model(self) -> None:
        """Refuses a model that cannot be built, or that the trained weights do not fit."""
        name = self.model["name"]
        family = self._models.family
        if family and self.start and ":" not in name and registry.entry(name).family != family:
            raise UsageError(
                f"{self.start.key}: that run's model, {name}, needs another recipe. Give it to the "
                "recipe that trained it, as init_from."
            )
        if family:
            registry.check_fits(name, family, self.target.task)
        if self.start:
            theirs = self.start.preprocessing.get("num_members")
            wanted = f"{theirs}, as the run of {self.start.key} has"
            require(self._num_members == theirs, "num_members", wanted, self._num_members)
        shapes = self.experiment.weight_shapes()
        if self._warm_start:
            self._warm_start.check(shapes, bool(self.config.get("freeze_backbone")))

    # What it learns from.

    def training_data(self) -> PyTree:
        for key, (usual, instead) in self._models.for_numbers.items():
            if not self.classifies and self.config[key] == usual:
                self.config.update_from_flattened_dict({key: instead})
        return self.encoder.training_data(self._train)

    def training_stream(self) -> Stream | None:
        return self.encoder.training_stream(self._train)

    def sampler(self) -> Sampler | None:
        return self.encoder.sampler(self._train)

    def with_batch(
        self, batch: PyTree, ctx: Context, function: Callable[[PyTree, Context], PyTree]
    ) -> PyTree:
        return self.encoder.with_batch(batch, ctx, function)

    def augment(self, batch: PyTree, ctx: Context) -> PyTree:
        return self.encoder.augment(batch, ctx)

    def default_steps(self) -> int:
        """30 epochs from scratch and 10 from trained weights, within limits."""
        epochs, least = (10, 100) if self.has_start() else (30, 500)
        return self.experiment.steps_of_epochs(epochs, least, _MOST_STEPS)

    def least_validation_interval(self) -> int:
        return self.encoder.least_validation_interval(len(self.loaded.parts["validation"]))

    def least_rows_per_device(self) -> int:
        return self.encoder.least_rows_per_device()

    # How it is judged and used.

    def validate(self, weights: Weights) -> Mapping[str, float]:
        return self._scorer.validate(weights, self._validation_inputs, self.loaded)

    def calibration(self, weights: Weights) -> Mapping[str, Any] | None:
        if self.classifies or not self._is_judged_by_head:
            return None
        return self._scorer.calibration(weights, self._validation_inputs, self.loaded)

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        return self._scorer.test(best, self.loaded)

    def test_on(
        self, best_checkpoints: Sequence[Checkpoint], path: str
    ) -> Sequence[Mapping[str, float]]:
        examples = self.dataset.labelled(path, self.target)
        if not len(examples):
            raise UsageError(f"{path}: has no usable {self.dataset.NOUN} with a target.")
        return [self._scorer.score(best, examples) for best in best_checkpoints]

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        return baselines.scores(self.encoder, self.head, self.loaded.parts)

    def importances(self, best_checkpoints: Sequence[Checkpoint]) -> Mapping[str, float]:
        if not self._is_judged_by_head:
            return {}
        return self._scorer.importances(best_checkpoints, self.loaded.parts["validation"])

    def columns(self, predicted: PyTree) -> Predictions:
        """The columns that `predict` writes."""
        return self.head.columns(predicted)

    def test_predictions(self, best_checkpoints: Sequence[Checkpoint]) -> Predictions | None:
        part = self.loaded.parts.get("test")
        if part is None:
            return None
        columns = self.experiment.columns(self._scorer.tested(best_checkpoints, self.loaded)[0])
        return {"id": part.ids, **columns, **self.head.truth_columns(part.targets)}

    def illustrations(self, best_checkpoints: Sequence[Checkpoint]) -> Mapping[str, Any] | None:
        return self._scorer.illustrations(self.loaded)

    def predict(
        self, best_checkpoints: Sequence[Checkpoint], path: str, keep: Sequence[str]
    ) -> Predictions:
        chunks = list(self._answers(best_checkpoints, path, keep, in_parts=False))
        return {name: [cell for chunk in chunks for cell in chunk[name]] for name in chunks[0]}

    def predict_in_parts(
        self, best_checkpoints: Sequence[Checkpoint], path: str, keep: Sequence[str]
    ) -> Iterator[Predictions]:
        if self.experiment.overrides_hook("predict"):
            return super().predict_in_parts(best_checkpoints, path, keep)
        return self._answers(best_checkpoints, path, keep, in_parts=True)

    def predicted_columns(
        self, best_checkpoints: Sequence[Checkpoint], encoded: Any
    ) -> Predictions:
        """Returns `columns` for encoded inputs."""
        return self.experiment.columns(self._scorer.predicted(best_checkpoints, encoded))

    def distributions(self, best_checkpoints: Sequence[Checkpoint], encoded: Any) -> PyTree:
        """Returns what the head calls predicted for encoded inputs, once it is calibrated."""
        return self._scorer.distributions(best_checkpoints, encoded)

    def input_columns(self) -> Sequence[Sequence[str]]:
        self.experiment.require_stored_preprocessing()
        return self.dataset.input_columns()

    def exportable(self, best_checkpoints: Sequence[Checkpoint]) -> Exportable | None:
        self.experiment.require_stored_preprocessing()
        found = self.encoder.export_inputs()
        if found is None:
            return None
        example, about = found

        def function(given: PyTree) -> dict[str, jax.Array]:
            return self._scorer.exported(best_checkpoints, self.encoder.from_export(given))

        about |= self.head.about()
        return Exportable(function, (example,), about, self.encoder.export_shapes())

    def reuse_compiled(self, other: Any) -> None:
        self._on_device = other._on_device

    def _answers(
        self, best_checkpoints: Sequence[Checkpoint], path: str, keep: Sequence[str], in_parts: bool
    ) -> Iterator[Predictions]:
        self.experiment.require_stored_preprocessing()
        columns_of = functools.partial(self.predicted_columns, best_checkpoints)
        names = functools.partial(self._column_names, best_checkpoints[0])
        for examples in self.dataset.unlabelled(path, in_parts):
            yield answers.of(examples, keep, self.dataset, self.encoder, columns_of, names)

    def _column_names(self, best: Checkpoint) -> Sequence[str]:
        outputs = np.zeros((1, self.head.num_outputs), np.float32)
        predicted = jax.tree.map(np.asarray, self.head.distribution(outputs))  # type: ignore[arg-type]
        calibrated = self.head.calibrate(predicted, best.metrics)
        return list(self.experiment.columns(self.head.summarise(calibrated, None)))

    @property
    def _is_judged_by_head(self) -> bool:
        """An experiment that scores itself may have outputs that the head cannot read."""
        return not any(map(self.experiment.overrides_hook, ("validate", "test")))

    @functools.cached_property
    def _on_device(self) -> Model:
        return functools.partial(self.encoder.evaluate, self.experiment.distribution)

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.encoder, self.head, self._on_device)

    @functools.cached_property
    def _train(self) -> Examples:
        train = self.loaded.parts["train"]
        return dataclasses.replace(train, targets=self.target.encode(train.targets))

    @functools.cached_property
    def _validation_inputs(self) -> Any:
        return self.encoder.held(self.loaded.parts["validation"].inputs)

    @functools.cached_property
    def _warm_start(self) -> WarmStart | None:
        if self.start is None:
            return None
        return WarmStart(self.start, self._models, self.loaded.target, self._regression_loss)
