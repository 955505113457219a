"""The base class of every experiment: a jaxline experiment that is two pure functions.

`init` and `update` are wrapped once, in training/program.py:

    jax.pmap(vmap over seeds(fori_loop over steps(update)), donate_argnums=<the state>)

An experiment calls its parts, and gives them values and functions. Only a task gets the experiment
itself, as a `Runner`: the settings, and how to run the model.
"""

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
from jaxline import experiment as jaxline_experiment
from ml_collections import ConfigDict

from haiku_models.compat import patches
from haiku_models.errors import UsageError, check_choice, require, require_positive
from haiku_models.hardware import backends
from haiku_models.runs import migrate, trees
from haiku_models.runs.metrics import mean_metrics
from haiku_models.runs.predictions import Predictions
from haiku_models.training import schedule, shuffling
from haiku_models.training.batches import Batches, BatchSource, TrainingSet
from haiku_models.training.devices import Devices
from haiku_models.training.evaluation import ExampleMapper, ServingMapper
from haiku_models.training.learner import Learner
from haiku_models.training.pacing import Pacing
from haiku_models.training.precision import Precision
from haiku_models.training.program import Program, Sampler
from haiku_models.training.seed_threads import SeedThreads
from haiku_models.training.selection import Checkpoint, Checkpoints, Selection
from haiku_models.training.sharded import ShardedDevices
from haiku_models.training.state import Context, Metrics, PyTree, State, Weights
from haiku_models.training.streaming import Stream
from haiku_models.training.task import Task
from haiku_models.training.trainer import Trainer, Validation

_PARALLELISM = {"pmap": Devices, "sharded": ShardedDevices}
_LEAST_VALIDATION_INTERVAL = 10


class Composition(NamedTuple):
    """The parts of an experiment that is training."""

    task: Task
    learner: Learner
    trainer: Trainer


class Experiment(jaxline_experiment.AbstractExperiment):
    """A subclass chooses its parts with `make_task` and `make_learner`, or overrides the hooks.

    Constructing an experiment checks its settings, but reads no data and compiles nothing.

    Args:
      mode: jaxline's mode; or "predict" or "evaluate", for a finished run.
      init_rng: not used. Every key derives from `random_seed`, so that seeds can be run together.
      config: the recipe's `experiment_kwargs.config`.
      devices: how many to use; by default, the most that divide the batch.
      stored_preprocessing: a run's preprocessing.json, in place of fitting that to the data.
    """

    TIES_GO_TO_LATER: ClassVar[bool] = False
    """Whether later weights replace the best weights when their validation scores are equal."""
    VALIDATIONS_PER_RUN: int = 50
    """How many validations there are, unless the config gives an interval."""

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
        self.precision = Precision.from_config(config)
        self.seeds = range(config.random_seed, config.random_seed + config.seeds)
        self._first_horizon: int | None = None
        self._compiled_as: Self | None = None
        self.task: Task = self.make_task()
        missing = [name for name in self._required_hooks() if not self.overrides(name)]
        if missing:
            raise UsageError(f"experiment: {type(self).__name__} must define {', '.join(missing)}.")
        self.check_config()
        parallelism = config.get("parallelism", "pmap")
        check_choice("parallelism", parallelism, _PARALLELISM)
        parts = config.get("accumulation_steps", 1)
        # Sharding is for memory, so it takes all the devices that it can.
        least = self.task.least_rows_per_device() if parallelism == "pmap" else 1
        self.devices = _PARALLELISM[parallelism].for_batch(config.batch_size, parts, devices, least)

    # Hooks: the parts and the settings.

    def make_task(self) -> Task:
        """Returns the `Task`: what the experiment learns from, and how it is judged."""
        return Task(self)

    def make_learner(self) -> Learner:
        """Returns the rule by which the experiment learns. Only training calls this."""
        return Learner()

    def check_config(self) -> None:
        """Refuses impossible settings."""
        config = self.config
        require_positive(config, "seeds", "batch_size", "eval_batch_size", "training_steps")
        require_positive(config, "epochs", "validation_interval", "early_stopping_patience")
        patience = config.early_stopping_patience
        is_judged = patience is None or bool(config.best_model_eval_metric)
        require(is_judged, "early_stopping_patience", "None, as no metric picks a best", patience)
        decay = config.ema_decay
        require(decay is None or 0 <= decay < 1, "ema_decay", "0 to below 1, or None", decay)
        schedule.check(config.optimizer)
        self.task.check_config()

    def default_steps(self) -> int:
        """Returns the run's length, for a config that gives none."""
        return self.task.default_steps()

    def hyperparameters(self) -> dict[str, Any]:
        """Returns what `update` finds in `ctx.hyper`: numbers, or functions of the step."""
        optimizer = self.config.optimizer
        hyper = schedule.hyperparameters(optimizer, self.horizon, self.config.batch_size)
        optional = {"clip_norm": optimizer.clip_norm, "ema_decay": self.config.ema_decay}
        hyper |= {name: value for name, value in optional.items() if value is not None}
        return hyper | self.learner.hyperparameters()

    # Hooks: learning.

    def init(self, key: jax.Array) -> State:
        """Returns one seed's first state. It must be pure."""
        return self.learner.init(key)

    def update(self, state: State, batch: PyTree, ctx: Context) -> tuple[State, Metrics]:
        """Takes one step on this device's rows of the batch. It is pure, and `state` is donated."""
        return self.learner.update(state, batch, ctx)

    def weights(self, shared: PyTree) -> Weights:
        """Picks, from the shared state, the weights to evaluate."""
        return self.learner.weights(shared)

    def initial_weights(self) -> Weights | None:
        """Returns modules' parameters and state to start from, in place of random ones."""
        return self.task.initial_weights()

    def outputs(self, weights: Weights, inputs: PyTree) -> PyTree:
        """Runs the model for evaluation, on inputs [B, ...]. Pass it to `map_examples`."""
        raise UsageError(f"{type(self).__name__} does not define outputs.")

    # Hooks: the training data, in any one of four forms.

    def training_data(self) -> PyTree:
        """Returns NumPy arrays [N, ...] to keep on the devices, and to draw batches from."""
        return self.task.training_set.arrays

    def training_stream(self) -> Stream | None:
        """Returns examples that stay on the host."""
        return self.task.training_set.stream

    def sampler(self) -> Sampler | None:
        """Returns data for the devices that is not an array of rows, with a way to draw a batch."""
        return self.task.training_set.sampler

    def batch_source(self) -> BatchSource | None:
        """Returns a function that makes each step's batch on the host, one step after another.

        It returns arrays [batch_size, ...] for all seeds, or [seeds, batch_size, ...]. The rows may
        be only this host's, `devices.share(batch_size)`.
        """
        return self.task.training_set.source

    def data_fingerprint(self) -> dict[str, str]:
        """Returns hashes of the data. A hash under a config key, as "data.path", replaces it."""
        known = self.task.data_fingerprint()
        return {"training data": self.batches.digest()} if known is None else known

    # Hooks: judging and predicting. These run on the host, and are given NumPy weights.

    def validate(self, weights: Weights) -> Mapping[str, float]:
        """Returns metrics on the validation data."""
        return self.task.validate(weights)

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        """Returns metrics on the test data, for one seed's best `weights`."""
        return self.task.test(best)

    def test_on(self, best_checkpoints: Checkpoints, path: str) -> Sequence[Mapping[str, float]]:
        """Returns each seed's metrics on a user's labelled input, for `haiku-models evaluate`."""
        return self.task.test_on(best_checkpoints, path)

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        """Returns, by name, the metrics of simple methods, keyed as in result.json."""
        return self.task.baselines()

    def predict(self, best_checkpoints: Checkpoints, path: str, keep: Sequence[str]) -> Predictions:
        """Returns columns of predictions for a user's input, with its columns `keep` copied."""
        return self.task.predict(best_checkpoints, path, keep)

    def illustrations(self, best_checkpoints: Checkpoints) -> Mapping[str, Any] | None:
        """Returns JSON for the report: "texts" or "images" by id, or reports/illustrations.py's."""
        return self.task.illustrations(best_checkpoints)

    def write_summaries(self, writer: Any, step: int, weights: Weights) -> None:
        """Called at each validation with the first seed's weights, to write to TensorBoard.

        The writer has `write_images(step, arrays)` and `write_histograms(step, arrays)`, by name.
        """
        if self.config.get("log_histograms"):
            named = trees.items(trees.to_nested({"params": weights.params}))
            writer.write_histograms(step, {"/".join(path): array for path, array in named})

    # jaxline's interface.

    def step(self, *, global_step: Any, rng: Any = None, writer: Any = None) -> dict[str, Any]:
        """Takes exactly one step, so that jaxline's loop can drive the experiment."""
        return self.trainer.step(patches.host_step(global_step), self._validation(), writer)

    def train_loop(
        self, config: ConfigDict, state: Any, periodic_actions: Sequence[Any], writer: Any = None
    ) -> None:
        """Takes many steps a dispatch, with the same result as `step` would give."""
        pacing = Pacing(config, self.validation_interval, self.training_steps)
        should_run = functools.partial(self.should_run_step, config=config)
        self.trainer.loop(state, periodic_actions, writer, self._validation(), pacing, should_run)

    def should_run_step(self, global_step: int, config: ConfigDict) -> bool:
        """Whether the run goes on after `global_step` steps."""
        return global_step < self.training_steps and not self.trainer.has_stopped_early

    def evaluate(self, *, global_step: Any, rng: Any = None, writer: Any = None) -> dict[str, Any]:
        """Returns the validation metrics of the current weights."""
        validated = self.trainer.validate(patches.host_step(global_step), self.validate)
        return mean_metrics("validation", [checkpoint.metrics for checkpoint in validated])

    def snapshot_state(self) -> trees.Nested:
        """Returns all that a resumed run needs, as nested dicts."""
        return self.trainer.snapshot() | {"horizon": self.horizon}

    def restore_from_snapshot(self, snapshot_state: Mapping[str, Any]) -> None:
        """Restores a snapshot from any number of devices."""
        self._first_horizon = int(snapshot_state["horizon"])
        self.trainer.restore(migrate.snapshot(snapshot_state, self.config))

    # The parts that only training needs. Each is made when it is first used.

    @functools.cached_property
    def learner(self) -> Learner:
        """`make_learner()`."""
        learner = self.make_learner()
        learner.check_config()
        return learner

    @functools.cached_property
    def data(self) -> PyTree:
        """`training_data()`, read once."""
        return self.training_data()

    @functools.cached_property
    def batches(self) -> Batches:
        """The training data, in whichever form the hooks give it."""
        given = self.data, self.training_stream(), self.sampler(), self.batch_source()
        training_set = TrainingSet(*given, size=self.task.training_set.size)
        return Batches(training_set, self.seeds, self.config.batch_size)

    @functools.cached_property
    def trainer(self) -> Trainer:
        """Holds the compiled program with its state, and each seed's best weights."""
        return self.trainer_on(self.batches, self._compiled_as and self._compiled_as.trainer)

    def trainer_on(
        self, batches: Batches, compiled_as: Trainer | None, start: Sequence[Weights] = ()
    ) -> Trainer:
        """Returns a fresh trainer, which may share the programs of another with the same shapes.

        It begins with each seed's weights in `start`, or else with the `initial_weights`.
        """
        platform = self.devices.list[0].platform
        is_one_cpu = platform == "cpu" and len(self.devices) == 1 and type(self.devices) is Devices
        with self.precision.scope():
            program = Program(
                self.init,
                self.update,
                batches.on_devices,
                self.seeds,
                self.config.batch_size,
                self.devices,
                functools.partial(self._warm_start, start),
                in_blocks=platform == "gpu" and not backends.is_deterministic(),
                threads=SeedThreads(self.precision.scope) if is_one_cpu else None,
                compiled_as=compiled_as.compiled if compiled_as else None,
            )
        selection = Selection.from_config(
            self.config, self.stopping_patience, self.TIES_GO_TO_LATER
        )
        return Trainer(
            program, batches, selection, self.precision, self.weights, self.hyperparameters
        )

    @property
    def composition(self) -> Composition:
        """The three parts together."""
        return Composition(self.task, self.learner, self.trainer)

    # Lengths.

    @property
    def training_steps(self) -> int:
        """The run's length."""
        steps = self.config.training_steps
        epochs = self.config.epochs
        if steps is None and epochs is not None:
            count = self.batches.size
            require(bool(count), "epochs", "None, as there is no data set", epochs)
            steps = math.ceil(epochs * count / self.config.batch_size)
        steps = steps or self.default_steps()
        most = min(shuffling.MAX_EXAMPLES_SEEN // self.config.batch_size, 2**31 - 1)
        require(steps <= most, "training_steps", f"at most {most:,} at this batch_size", steps)
        return steps

    @property
    def horizon(self) -> int:
        """The step at which the schedule ends. A run that is lengthened keeps its first horizon."""
        return self.config.optimizer.decay_steps or self._first_horizon or self.training_steps

    @property
    def validation_interval(self) -> int:
        """Steps between validations: by default, a share of the schedule or of a longer run."""
        if self.config.validation_interval:
            return self.config.validation_interval
        share = max(self.horizon, self.training_steps) // self.VALIDATIONS_PER_RUN
        return max(share, self.task.least_validation_interval(), _LEAST_VALIDATION_INTERVAL)

    @property
    def stopping_patience(self) -> int | None:
        """How many validations without a new best end a seed's training, if any number does."""
        return self.config.early_stopping_patience

    def steps_of_epochs(self, epochs: float, least: int, most: int, digits: int = -2) -> int:
        """A round number of steps for `default_steps`."""
        return schedule.round_steps(
            epochs * self.batches.size / self.config.batch_size, least, most, digits
        )

    # For subclasses and the launcher to call.

    @functools.cached_property
    def mapper(self) -> ExampleMapper:
        """Runs functions of the weights over many examples, on the devices."""
        serves = self.mode == "predict" and not isinstance(self.devices, ShardedDevices)
        cls = ServingMapper if serves else ExampleMapper
        return cls(self.devices, self.precision, self.config.eval_batch_size)

    def map_examples(
        self, function: Callable[[Weights, PyTree], PyTree], weights: Weights, inputs: PyTree
    ) -> PyTree:
        """Applies a method of weights and a batch to each of `inputs` [N, ...] exactly once."""
        return self.mapper.map(function, weights, inputs)

    def weight_shapes(self) -> Weights:
        """Returns the shapes of the weights, without making them."""
        with self.precision.scope():
            return jax.eval_shape(lambda: self.weights(self.init(jax.random.key(0)).shared))

    def prepare_training(self) -> None:
        """Reads the data and makes the learner, so that their errors are raised now."""
        _ = self.batches, self.learner
        if self.task.start and type(self.learner).start_from is Learner.start_from:
            raise UsageError(
                f"{self.task.start.key}: this experiment's learner cannot start from trained "
                "weights. Define its method start_from(shared, weights), or unset that key."
            )
        self.task.check_model(self.weight_shapes)

    def overrides(self, hook: str) -> bool:
        """Whether a subclass has replaced a hook of the base class that introduced it."""
        owners = [base for base in type(self).__mro__ if hook in vars(base)]
        return len(owners) > 1

    def eval_copy(self) -> Self:
        """Returns an experiment that shares this one's data, but has a separate trainer."""
        evaluator = copy.copy(self)
        evaluator.mode = "eval"
        evaluator.__dict__.pop("trainer", None)
        return evaluator

    def frozen(self) -> Self | None:
        """Returns a copy whose `snapshot_state` can be taken while training goes on, or None."""
        is_usual = type(self).snapshot_state is Experiment.snapshot_state
        trainer = self.trainer.frozen() if is_usual and not self.CHECKPOINT_ATTRS else None
        if trainer is None:
            return None
        experiment = copy.copy(self)
        experiment.trainer = trainer
        return experiment

    def reuse_compiled(self, other: Self) -> None:
        """Takes the programs of an experiment that differs only in its seeds and its data's values.

        Call it before any step or prediction. Whatever is fitted to data must be an argument of
        those programs, as it is for tables.
        """
        self.mapper = other.mapper
        self.task.reuse_compiled(other.task)
        self._compiled_as = other

    def close(self) -> None:
        """Ends whatever the experiment has started, such as threads and worker processes."""
        for part in ("trainer", "batches", "task"):
            if part in vars(self):
                vars(self)[part].close()

    def _required_hooks(self) -> list[str]:
        learning = [] if self.overrides("make_learner") else ["init", "update", "weights"]
        return sorted([*learning, *self.task.REQUIRED_HOOKS])

    def _validation(self) -> Validation:
        return Validation(self.validation_interval, self.validate, self.write_summaries)

    def _warm_start(self, start: Sequence[Weights], seeds: list[PyTree]) -> list[PyTree]:
        given = None if start else self.initial_weights()
        start = start if given is None else [given] * len(seeds)
        return list(map(self.learner.start_from, seeds, start)) or seeds
