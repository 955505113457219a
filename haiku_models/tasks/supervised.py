"""The task of predicting a target from an input: any dataset and encoder, with the head that fits.

Axes: B batch, N examples.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from haiku_models import findings
from haiku_models.data.dataset import Dataset, Loaded
from haiku_models.data.examples import Examples
from haiku_models.data.tables import plain_rows, targets
from haiku_models.data.tables.dataset import Tables
from haiku_models.errors import UsageError, require
from haiku_models.nets import members, monotone, registry
from haiku_models.runs import files
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks import answers, baselines, cross_fitting, loss_choice
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.explaining import Explainer
from haiku_models.tasks.exported_model import ExportedModel
from haiku_models.tasks.heads import head as heads
from haiku_models.tasks.heads import regression
from haiku_models.tasks.heads.losses import RegressionLoss
from haiku_models.tasks.models import Models
from haiku_models.tasks.scorer import Scorer
from haiku_models.tasks.validating import Validator
from haiku_models.training import schedule, transfer
from haiku_models.training.batches import TrainingSet
from haiku_models.training.evaluation import Function
from haiku_models.training.objective import HELD_OUT
from haiku_models.training.selection import Checkpoint, Checkpoints
from haiku_models.training.servable import Servable, Serving
from haiku_models.training.state import Context, PyTree, Weights
from haiku_models.training.task import Exportable, Refit, Runner, Task

_MOST_STEPS = 100_000
_ANY_MODEL = Models()


class Supervised(Task):
    """Puts a dataset, an encoder and the target's head together. The three are independent.

    Args:
      runner: has the config and runs the model. An experiment passes itself.
      dataset: a subclass of `Dataset`.
      encoder: a subclass of `Encoder`.
      models: what the task has to know of the network.
    """

    REQUIRED_HOOKS: ClassVar[Sequence[str]] = ()
    RESUMES_AS_FITTED = True

    def __init__(
        self,
        runner: Runner,
        dataset: Callable[[Any, Any], Dataset],
        encoder: Callable[[ConfigDict], Encoder],
        models: Models = _ANY_MODEL,
    ) -> None:
        super().__init__(runner)
        self.dataset = dataset(self.config, self.stored)
        self.kind = self.dataset.kind
        self.takes_texts = self.dataset.TAKES_TEXTS
        self._encoder = encoder(self.config)
        self._models = models
        if models.follows_head:
            self.dataset.keeps_gaps = True
        self.dataset.may_pool = models.cross_fits
        self._num_members = self.config.get("num_members") if models.has_members else None

    def check_config(self) -> None:
        self._encoder.check_config()
        loss_choice.check_config(self.config)
        count = self._num_members
        require(count is None or count >= 2, "num_members", "2 or more, or None", count)
        if "model" in self.config and self._models.family:
            registry.check_fits(self.config.model.name, self._models.family, None)
        if not self._has_start:
            self.check_without_start()
        if self.dataset.spec.path is None and not self.is_finished:
            raise UsageError(f"This recipe needs {self.kind}: give {self.dataset.EXAMPLE}.")

    # What is fitted.

    @functools.cached_property
    def loaded(self) -> Loaded:
        """The data, in parts."""
        self.dataset.earlier = self.start.preprocessing if self.start else {}
        return self.dataset.loaded

    @functools.cached_property
    def fitted(self) -> dict[str, Any]:
        """What the run saves as preprocessing.json."""
        self.require_stored()
        if self.stored is not None:
            return self.stored
        encoder = self._encoder
        inputs = self.loaded.learnt_from.inputs
        earlier = self.dataset.earlier
        of_encoder = encoder.refit(inputs, earlier) if earlier else encoder.fit(inputs)
        shared = {
            "kind": self.kind,
            "model": self.model,
            "regression_loss": self._loss.name,
            **({"num_members": self._num_members} if self._num_members else {}),
            **self.dataset.to_json(self.target),
        }
        clashing = sorted({*of_encoder} & {*shared})
        if clashing:
            raise UsageError(
                f"{type(encoder).__name__}.fit: preprocessing.json has {clashing} already. Use "
                "other keys."
            )
        encoder.fitted = files.plain(shared | of_encoder)
        return {**encoder.fitted, **files.plain(encoder.to_json(inputs))}

    @functools.cached_property
    def encoder(self) -> Encoder:
        """The encoder, fitted."""
        self._encoder.fitted = self.fitted
        return self._encoder

    @functools.cached_property
    def target(self) -> targets.AnyTarget:
        """What is predicted. If the last layer is kept, so is the earlier run's target scaling."""
        self.require_stored()
        if self.stored is not None:
            return targets.from_json(self.stored)
        target = loss_choice.scaled(self.loaded, self._loss)
        if self.start and target.task == "regression" and self._keeps_last_layer:
            return targets.with_gaps_of(target, targets.from_json(self.start.preprocessing))
        return target

    @functools.cached_property
    def head(self) -> heads.Head:
        """What the outputs mean: their loss, their distribution and their metrics."""
        return heads.for_target(self.target, self._loss)

    @property
    def classifies(self) -> bool:
        """Whether the target is classes."""
        return self.target.task == "classification"

    def preprocessing(self) -> Any:
        return self.fitted

    def fingerprints(self) -> dict[str, str]:
        return self.loaded.fingerprints | self.encoder.fingerprints()

    # The model.

    @functools.cached_property
    def model(self) -> Mapping[str, Any]:
        """The registry entry's name and arguments: the config's, or else the trained weights'."""
        return self.config.model if "model" in self.config else self.inherited_model()

    def inherited_model(self) -> Mapping[str, Any]:
        """The `model` section of the weights that this run starts from."""
        return (self.stored or (self.start and self.start.preprocessing) or self.config)["model"]

    def build_model(self, with_head: bool = True, **changes: Any) -> Any:
        """Builds the config's Haiku module, sized for the encoder's inputs and the head's outputs.

        Without its head, an image model gives features. `changes` override the `model` keys.
        """
        info = self.head.data_info() if with_head else {"num_outputs": None, "num_classes": None}
        info |= self.encoder.data_info()
        build = functools.partial(registry.build, **{**self.model, **changes})
        if any(directions := self.encoder.directions()):
            return monotone.around(build, info, directions, self.head.output_directions())
        build = functools.partial(build, data_info=info)
        return members.ensemble(build, self._num_members) if self._num_members else build()

    def example_inputs(self) -> PyTree:
        return self.encoder.example_inputs()

    def prepare(self, inputs: PyTree) -> PyTree:
        return self.encoder.prepare(jax.tree.map(jnp.asarray, inputs))

    def distribution(self, weights: Weights, inputs: PyTree) -> PyTree:
        """Maps the model's inputs [B, ...] to the head's predictive distribution, on the device."""
        return self.head.distribution(self.runner.outputs(weights, inputs))

    # Trained weights to start from.

    def check_without_start(self) -> None:
        """Refuses a config that names no trained weights, if it needs some."""
        is_frozen = self.config.get("freeze_backbone")
        if "model" not in self.config or is_frozen:
            keys = sorted((k for k in self._models.start_keys if k in self.config), reverse=True)
            subject = "freeze_backbone" if is_frozen else "This recipe"
            raise UsageError(f"{subject} needs trained weights: set {' or '.join(keys)}.")

    def open_start(self) -> transfer.Start | None:
        for key in self._models.start_keys:
            if self.config.get(key):
                return self._models.open_start(self.config[key], self.dataset.kind, key)
        return None

    def starts_afresh(self, module: str) -> bool:
        return self._models.is_last(module) and not self._keeps_last_layer

    def is_frozen(self, module: str) -> bool:
        return bool(self.config.get("freeze_backbone")) and self._models.is_backbone(module)

    def check_model(self, weight_shapes: Callable[[], Weights]) -> None:
        """Refuses a model that cannot be built, or that the trained weights do not fit."""
        name = self.model["name"]
        start = self.start
        if start:
            self._models.check_start(start, name, self._num_members)
        if self._models.family:
            registry.check_fits(name, self._models.family, self.target.task)
        shapes = weight_shapes()
        if any(self.encoder.directions()):
            monotone.require_among(shapes.params)
        if start:
            is_new_target = self._models.keeps_last_layer and not self._keeps_last_layer
            if is_new_target or self.config.get("freeze_backbone"):
                self._models.require_last_layer(start.key, shapes)
        super().check_model(lambda: shapes)

    # The training data.

    def load_training_set(self) -> TrainingSet:
        train = self.loaded.learnt_from.as_rates()
        self.encoder.train = dataclasses.replace(train, targets=self.target.encode(train.targets))
        training_set = self.encoder.training_set(self.runner.mapper.devices)
        if count := self._num_cross_fitted:
            training_set.arrays[HELD_OUT] = cross_fitting.mask(self.loaded, count)
        return training_set

    def with_batch(
        self, batch: PyTree, ctx: Context, function: Callable[[PyTree, Context], PyTree]
    ) -> PyTree:
        return self.encoder.with_batch(batch, ctx, function)

    def augment(self, batch: PyTree, ctx: Context) -> PyTree:
        return self.encoder.augment(batch, ctx)

    def default_steps(self) -> int:
        """30 epochs from scratch and 10 from trained weights, within limits."""
        epochs, least = (10, 100) if self._has_start else (30, 500)
        steps = epochs * len(self.loaded.parts["train"]) / self.config.batch_size
        return schedule.round_steps(steps, least, _MOST_STEPS)

    def least_validation_interval(self) -> int:
        return self.encoder.least_validation_interval(len(self.loaded.parts["validation"]))

    def least_rows_per_device(self) -> int:
        return self._encoder.least_rows_per_device()

    # Judging and using weights.

    @functools.cached_property
    def validator(self) -> Validator:
        """Validates and calibrates, on the rows that the model does not learn from."""
        count = self._num_cross_fitted
        model = self._of_holders if count else self._on_device
        scorer = Scorer(self.encoder, self.head, self.runner.mapper, model)
        return Validator(scorer, self.encoder, self.head, self.target, self.loaded, count)

    def explainer(self, best_checkpoints: Checkpoints) -> Explainer:
        """Explains these weights by the input's columns."""
        return Explainer(self._scorer, self.encoder, self.head, self.target, best_checkpoints)

    def validate(self, weights: Weights) -> Mapping[str, float]:
        return self.validator.validate(weights)

    def calibration_folds(self) -> Sequence[np.ndarray]:
        # Trained weights to start from may have learnt from any training row.
        can_refit = self.encoder.TRAINS_QUICKLY and not self.classifies and not self.start
        return self.validator.folds_to_refit() if can_refit else ()

    def calibration(
        self, weights: Weights, refits: Sequence[Refit] = ()
    ) -> Mapping[str, Any] | None:
        if self.classifies:
            is_needed = self.encoder.fits_temperature
            return self.validator.class_calibration(weights) if is_needed else None
        return self.validator.calibration(weights, refits, needs_many=self._loss.has_log_link)

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        return self._scorer.test(best, self.loaded)

    def test_on(self, best_checkpoints: Checkpoints, path: str) -> Sequence[Mapping[str, float]]:
        examples = self.dataset.labelled(path, self.target)
        if not len(examples):
            raise UsageError(f"{path}: has no usable {self.dataset.NOUN} with a target.")
        loss_choice.check_targets(examples, self.target, self._loss)
        return [self.score([best], examples) for best in best_checkpoints]

    def score(self, best_checkpoints: Checkpoints, examples: Examples) -> Mapping[str, float]:
        """Returns the metrics of the seeds' mean prediction for labelled `examples`."""
        return self._scorer.score(best_checkpoints, examples)

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        return baselines.scores(self.encoder, self.head, self.loaded)

    def split(self) -> str:
        return self.loaded.split

    def diagnosis(self, best_checkpoints: Checkpoints) -> Mapping[str, Any]:
        explainer = self.explainer(best_checkpoints)
        with findings.muted():  # Reading columns again would repeat what has been said of them.
            return explainer.of_run(self.validator, self.loaded, self.dataset.plan)

    def columns(self, predicted: PyTree) -> Predictions:
        """The columns that `predict` writes."""
        return self.head.columns(predicted)

    def test_predictions(self, best_checkpoints: Checkpoints) -> Predictions | None:
        part = self.loaded.parts.get("test")
        if part is None:
            return None
        columns = self.columns(self._scorer.tested(best_checkpoints, self.loaded)[0])
        return self._scorer.test_columns(columns, part)

    def illustrations(self, best_checkpoints: Checkpoints) -> Mapping[str, Any] | None:
        return self._scorer.illustrations(self.loaded)

    def predict(self, best_checkpoints: Checkpoints, path: str, keep: Sequence[str]) -> Predictions:
        self.require_stored()
        parts = self.dataset.unlabelled(path, in_parts=False)
        chunks = [self._answers(best_checkpoints, examples, keep) for examples in parts]
        if len(chunks) == 1:  # The columns stay arrays, which are quick to make a frame of.
            return chunks[0]
        return {name: [cell for chunk in chunks for cell in chunk[name]] for name in chunks[0]}

    def predict_in_parts(
        self, best_checkpoints: Checkpoints, path: str, keep: Sequence[str]
    ) -> Iterator[Predictions]:
        self.require_stored()
        for examples in self.dataset.unlabelled(path, in_parts=True):
            yield self._answers(best_checkpoints, examples, keep)

    def predict_plain(self, best_checkpoints: Checkpoints, given: Any) -> Predictions | None:
        """Returns `predict`'s columns quickly if `given` is a few plain table rows, or None."""
        self.require_stored()
        if isinstance(self.dataset, Tables) and (cells := plain_rows.cells_of(given)):
            examples = self.dataset.read_plain(cells)
            return self._answers(best_checkpoints, examples, ()) if examples else None
        return None

    def predicted_columns(
        self, best_checkpoints: Checkpoints, encoded: Any, exposure: Any = None
    ) -> Predictions:
        """Returns `columns` for encoded inputs."""
        return self.columns(self._scorer.predicted(best_checkpoints, encoded, exposure=exposure))

    def distributions(
        self, best_checkpoints: Checkpoints, encoded: Any, exposure: Any = None
    ) -> PyTree:
        """Returns the head's calibrated distributions for encoded inputs."""
        return self._scorer.distributions(best_checkpoints, encoded, exposure)

    def explain(self, best_checkpoints: Checkpoints, path: str) -> Iterator[Predictions]:
        if not self.encoder.inputs_by_column():
            return super().explain(best_checkpoints, path)
        return map(self.explainer(best_checkpoints).of_rows, self.dataset.unlabelled(path, True))

    def input_columns(self) -> Sequence[Sequence[str]]:
        self.require_stored()
        return self.dataset.input_columns()

    def at_level(self, best_checkpoints: Checkpoints, level: float) -> Checkpoints:
        if self.classifies:
            return super().at_level(best_checkpoints, level)
        return regression.at_level(best_checkpoints, level)

    def exportable(self, best_checkpoints: Checkpoints) -> Exportable | None:
        return self._exported(best_checkpoints).exportable()

    def servable(self, best_checkpoints: Checkpoints, serving: Serving) -> Servable:
        return self._exported(best_checkpoints).servable(serving)

    def reuse_compiled(self, other: Any) -> None:
        self._on_device = other._on_device
        self._of_holders = other._of_holders

    def _answers(
        self, best_checkpoints: Checkpoints, examples: Examples, keep: Sequence[str]
    ) -> Predictions:
        columns_of = functools.partial(self.predicted_columns, best_checkpoints)

        def names() -> list[str]:
            return list(self.columns(self._scorer.blank(best_checkpoints[0])))

        return answers.of(examples, keep, self.dataset, self.encoder, columns_of, names)

    def _exported(self, best_checkpoints: Checkpoints) -> ExportedModel:
        parts = self._scorer, self.encoder, self.head
        return ExportedModel(*parts, best_checkpoints, self.dataset.weighting.exposure)

    @property
    def _has_start(self) -> bool:
        return any(self.config.get(key) for key in self._models.start_keys)

    @functools.cached_property
    def _on_device(self) -> Function:
        return functools.partial(self.encoder.evaluate, self.distribution)

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.encoder, self.head, self.runner.mapper, self._on_device)

    @property
    def _num_cross_fitted(self) -> int | None:
        return self.model["num_members"] if self.loaded.pooled else None

    @functools.cached_property
    def _of_holders(self) -> Function:
        return functools.partial(cross_fitting.of_holders, self.runner.outputs, self.head)

    @functools.cached_property
    def _loss(self) -> RegressionLoss:
        name = loss_choice.given(self.config) or (self.stored or {}).get("regression_loss")
        if name is None and self.stored is None and "regression_loss" in self.config:
            name = loss_choice.suggested(self.loaded, finds_counts=self._models.follows_head)
        return loss_choice.from_config(self.config, name or self._models.regression_loss)

    @functools.cached_property
    def _keeps_last_layer(self) -> bool:
        if not self.start:
            return False
        target = self.loaded.target
        return self._models.can_keep_last_layer(self.start, target, self._loss.name)
