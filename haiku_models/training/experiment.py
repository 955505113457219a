"""The base class of every experiment: a jaxline experiment, made of a task and a learner."""

import copy
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

import jax
import numpy as np
from jaxline import experiment as jaxline_experiment
from ml_collections import ConfigDict

from haiku_models.compat import patches
from haiku_models.errors import UsageError, check_choice, require
from haiku_models.runs import trees
from haiku_models.training import schedule, shuffling
from haiku_models.training.devices import Devices
from haiku_models.training.evaluation import ExampleMapper
from haiku_models.training.learner import Learner
from haiku_models.training.precision import Precision
from haiku_models.training.program import Program
from haiku_models.training.selection import Selection
from haiku_models.training.sharded import ShardedDevices
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.task import Task
from haiku_models.training.trainer import Trainer

_PARALLELISM = {"pmap": Devices, "sharded": ShardedDevices}
_LEAST_VALIDATION_INTERVAL = 10
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Composition(NamedTuple):
    """The parts of an experiment."""

    task: Task
    learner: Learner
    trainer: Trainer


def hook(
    method: Callable[Concatenate[Any, _Arguments], _Result],
) -> Callable[Concatenate[Any, _Arguments], _Result]:
    """Turns a method of `Task`, `Learner` or `Trainer` into one that calls an experiment's own."""
    find = operator.attrgetter(f"composition.{method.__qualname__.lower()}")

    @functools.wraps(method)
    def call(experiment: Any, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return find(experiment)(*args, **kwargs)

    vars(call)["is_hook"] = True
    return call


class Experiment(jaxline_experiment.AbstractExperiment):
    """A subclass chooses its parts with `make_task` and `make_learner`, or overrides their hooks.

    The task's own attributes, such as a recipe's `dataset`, can be read from the experiment.
    Constructing one checks its settings, but reads no data and compiles nothing.

    Args:
      mode: jaxline's mode.
      init_rng: not used. Every key derives from `random_seed`, so that seeds can be run together.
      config: the recipe's `experiment_kwargs.config`.
      devices: how many to use; by default, the most that divide the batch.
      stored_preprocessing: an earlier run's `preprocessing()`, for predicting without its data.
    """

    TIES_GO_TO_LATER: ClassVar[bool] = False
    """Whether, of weights with equal validation scores, the later count as the best."""
    VALIDATIONS_A_RUN: int = 50
    """How many there are, unless the config gives an interval."""
    TAKES_TEXTS: bool  # These two are the task's, unless a subclass sets them.
    RESUMES_AS_FITTED: bool

    def __init__(
        self,
        mode: str,
        init_rng: jax.Array | None = None,
        *,
        config: ConfigDict,
        devices: int | None = None,
        stored_preprocessing: Any = None,
    ) -> None:
        patches.apply()
        self.mode = mode
        self.config = config
        self.stored_preprocessing = stored_preprocessing
        self.precision = Precision(config.precision, config.get("matmul_precision"))
        self.seeds = range(config.random_seed, config.random_seed + config.seeds)
        self._mappers: dict[Callable[..., Any], ExampleMapper] = {}
        self.composition = Composition(self.make_task(), self.make_learner(), Trainer(self))
        self._require_hooks()
        self.check_config()
        parallelism = config.get("parallelism", "pmap")
        check_choice("parallelism", parallelism, _PARALLELISM)
        parts = config.get("accumulation_steps", 1)
        # Sharding is for memory, so it takes all the devices that it can.
        least = self.composition.task.least_rows_per_device() if parallelism == "pmap" else 1
        self.devices = _PARALLELISM[parallelism].for_batch(config.batch_size, parts, devices, least)

    def make_task(self) -> Task:
        """Returns what it learns from and is judged by."""
        task = Task(self)
        task.required_hooks = ("validate",)
        return task

    def make_learner(self) -> Learner:
        """Returns the rule by which it learns."""
        learner = Learner()
        learner.required_hooks = ("init", "update", "weights")
        return learner

    # The hooks. Each is documented where its default is, and a subclass may override any.

    init = hook(Learner.init)
    update = hook(Learner.update)
    weights = hook(Learner.weights)
    warm_start = hook(Learner.warm_start)
    gradients = hook(Learner.gradients)

    training_data = hook(Task.training_data)
    training_stream = hook(Task.training_stream)
    sampler = hook(Task.sampler)
    batch_source = hook(Task.batch_source)
    data_fingerprint = hook(Task.data_fingerprint)
    preprocessing = hook(Task.preprocessing)
    default_steps = hook(Task.default_steps)
    step_unit = hook(Task.step_unit)
    build_model = hook(Task.build_model)

    validate = hook(Task.validate)
    test = hook(Task.test)
    test_final = hook(Task.test_final)
    test_on = hook(Task.test_on)
    baselines = hook(Task.baselines)
    test_predictions = hook(Task.test_predictions)
    illustrations = hook(Task.illustrations)

    predict = hook(Task.predict)
    predict_in_parts = hook(Task.predict_in_parts)
    input_columns = hook(Task.input_columns)
    exportable = hook(Task.exportable)
    sample = hook(Task.sample)

    def check_config(self) -> None:
        """Refuses impossible settings."""
        self.require_positive("seeds", "batch_size", "eval_batch_size", "training_steps", "epochs")
        self.require_positive("validation_interval", "early_stopping_patience")
        patience = self.config.early_stopping_patience
        is_judged = patience is None or bool(self.config.best_model_eval_metric)
        require(is_judged, "early_stopping_patience", "None, as no metric picks a best", patience)
        decay = self.config.ema_decay
        require(decay is None or 0 <= decay < 1, "ema_decay", "0 to below 1, or None", decay)
        schedule.check(self.config.optimizer)
        self.composition.learner.check_config()
        self.composition.task.check_config()

    def hyperparameters(self) -> dict[str, Any]:
        """Returns what `update` finds in `ctx.hyper`: numbers, or functions of the step."""
        optimizer = self.config.optimizer
        hyper = schedule.hyperparameters(optimizer, self.horizon, self.config.batch_size)
        optional = {"clip_norm": optimizer.clip_norm, "ema_decay": self.config.ema_decay}
        hyper |= {name: value for name, value in optional.items() if value is not None}
        return hyper | self.composition.learner.hyperparameters()

    def write_summaries(self, writer: Any, step: int, weights: Weights) -> None:
        """Called at each validation with the first seed's weights, to write to TensorBoard.

        The writer has `write_images(step, arrays)` and `write_histograms(step, arrays)`, by name.
        """
        if self.config.get("log_histograms"):
            named = trees.items(trees.to_nested({"params": weights.params}))
            writer.write_histograms(step, {"/".join(path): array for path, array in named})

    def close(self) -> None:
        """Ends whatever the experiment has started, such as threads and worker processes."""
        self.composition.trainer.close()
        self.composition.task.close()

    # jaxline's interface, and the state on the devices.

    should_run_step = hook(Trainer.should_run_step)
    step = hook(Trainer.step)
    train_loop = hook(Trainer.train_loop)
    evaluate = hook(Trainer.evaluate)
    snapshot_state = hook(Trainer.snapshot_state)
    restore_from_snapshot = hook(Trainer.restore_from_snapshot)
    run_steps = hook(Trainer.run_steps)
    host_batch = hook(Trainer.host_batch)
    candidates = hook(Trainer.candidates)

    @property
    def program(self) -> Program:
        """The compiled program, which holds the state on the devices."""
        return self.composition.trainer.program

    @property
    def selection(self) -> Selection:
        """Each seed's best weights so far."""
        return self.composition.trainer.selection

    def twin(self, mode: str) -> Self:
        """Returns an experiment that shares this one's loaded data, but has a state of its own."""
        twin = copy.copy(self)
        twin.mode = mode
        twin.composition = self.composition._replace(trainer=Trainer(twin))
        return twin

    def reuse_compiled(self, other: Self) -> None:
        """Takes the programs of one that differs only in its seeds and its data's values.

        Call it before any step or prediction. Whatever is fitted to data must be an argument of
        those programs, as it is for tables.
        """
        self._mappers = other._mappers
        self.composition.task.reuse_compiled(other.composition.task)
        self.composition.trainer.compiled_as = other.composition.trainer

    # Lengths.

    @functools.cached_property
    def data(self) -> PyTree:
        """`training_data()`, read once."""
        data = self.training_data()
        sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(data)}
        if data is not None and (len(sizes) != 1 or sizes & {(), (0,)}):
            shapes = jax.tree.map(np.shape, data)
            raise ValueError(f"training_data: expected arrays [N, ...] of one N, got {shapes}.")
        return data

    @property
    def num_examples(self) -> int | None:
        """How many training examples there are, if there is training data."""
        return self.composition.task.count_examples()

    @property
    def training_steps(self) -> int:
        """The run's length."""
        steps = self.config.training_steps
        epochs = self.config.epochs
        if steps is None and epochs is not None:
            require(bool(self.num_examples), "epochs", "None, as there is no data set", epochs)
            steps = math.ceil(epochs * (self.num_examples or 0) / self.config.batch_size)
        steps = steps or self.default_steps()
        most = min(shuffling.MAX_EXAMPLES_SEEN // self.config.batch_size, 2**31 - 1)
        require(steps <= most, "training_steps", f"at most {most:,} at this batch_size", steps)
        return steps

    @property
    def horizon(self) -> int:
        """The step at which the schedule ends. A run that is lengthened keeps its first one."""
        first = self.composition.trainer.first_horizon
        return self.config.optimizer.decay_steps or first or self.training_steps

    @property
    def validation_interval(self) -> int:
        """Steps between validations: by default, a share of the schedule or of a longer run."""
        if self.config.validation_interval:
            return self.config.validation_interval
        share = max(self.horizon, self.training_steps) // self.VALIDATIONS_A_RUN
        least = self.composition.task.least_validation_interval()
        return max(share, least, _LEAST_VALIDATION_INTERVAL)

    # For subclasses and parts to use.

    def steps_of_epochs(self, epochs: float, least: int, most: int, digits: int = -2) -> int:
        """A round number of steps for `default_steps`."""
        steps = epochs * (self.num_examples or 0) / self.config.batch_size
        return min(max(int(round(steps, digits)), least), most)

    def require_positive(self, *keys: str) -> None:
        """Refuses any of these dotted keys that is set, and is not above 0."""
        for key in keys:
            value = self.config[key]
            require(value is None or value > 0, key, "more than 0", value)

    @property
    def is_finished(self) -> bool:
        """Whether it was opened from a run folder to use its weights, and not to train."""
        return self.mode in ("predict", "evaluate")

    def require_stored_preprocessing(self) -> None:
        """Refuses to predict from a run folder that has lost what was fitted to its data."""
        if self.stored_preprocessing is None and self.is_finished:
            raise UsageError("The run's preprocessing.json is missing. Copy the whole run folder.")

    def map_examples(
        self, function: Callable[[Weights, PyTree], PyTree], weights: Weights, inputs: PyTree
    ) -> PyTree:
        """Applies a method of weights and a batch to each of `inputs` [N, ...] exactly once."""
        if function not in self._mappers:
            size = self.config.eval_batch_size
            self._mappers[function] = ExampleMapper(function, self.devices, size)
        with self.precision.scope():
            return self._mappers[function](weights, inputs)

    def on_devices(self, weights: Weights) -> Weights:
        """Uploads weights once, for many calls of `map_examples`, which alone can use them."""
        with self.precision.scope():
            return self.devices.put_weights(weights)

    def weight_shapes(self) -> Weights:
        """Returns the shapes of the weights, without making them."""
        with self.precision.scope():
            return jax.eval_shape(lambda: self.weights(self.init(jax.random.key(0)).shared))

    def overrides_hook(self, name: str) -> bool:
        """Whether a subclass has taken a hook from its part."""
        return not hasattr(getattr(type(self), name), "is_hook")

    def __getattr__(self, name: str) -> Any:
        is_public = not name.startswith("_") and not hasattr(type(self), name)
        if is_public and "composition" in vars(self):
            for part in self.composition.task.parts():
                if hasattr(type(part), name) or name in vars(part):
                    return getattr(part, name)
        return object.__getattribute__(self, name)  # A property's own error is raised again.

    def _require_hooks(self) -> None:
        task, learner, _ = self.composition
        required = sorted([*task.required_hooks, *learner.required_hooks])
        missing = [name for name in required if not self.overrides_hook(name)]
        if missing:
            raise UsageError(f"experiment: {type(self).__name__} must define {', '.join(missing)}.")
