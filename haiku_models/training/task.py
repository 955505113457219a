"""A task: what an experiment learns from, and how its weights are judged and used."""

import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np
from ml_collections import ConfigDict

from haiku_models.errors import UsageError
from haiku_models.runs.predictions import Predictions
from haiku_models.training import transfer
from haiku_models.training.batches import TrainingSet
from haiku_models.training.evaluation import ExampleMapper
from haiku_models.training.precision import Precision
from haiku_models.training.selection import Checkpoint, Checkpoints, Selection
from haiku_models.training.servable import Servable, Serving, no_onnx
from haiku_models.training.state import Context, PyTree, Weights

_DEFAULT_STEPS = 1000


class SampleRequest(NamedTuple):
    """What `haiku-models sample` asks for.

    Attributes:
      output: the file to write, if one is named.
      seed: decides what is random.
      text: the flags for drawing text that were given, by name, such as "prompt".
    """

    output: str | None
    seed: int
    text: Mapping[str, Any] = types.MappingProxyType({})


class Exportable(NamedTuple):
    """A model for `haiku-models export`.

    Attributes:
      function: a pure function of arrays [B, ...] that treats each row by itself.
      inputs: examples of its arguments.
      about: JSON that tells a user what they mean.
      shapes: if more than B is free, theirs, as `jax.export.symbolic_args_specs` takes them.
    """

    function: Callable[..., PyTree]
    inputs: tuple[PyTree, ...]
    about: Mapping[str, Any] = types.MappingProxyType({})
    shapes: PyTree = None


def by_row(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Traces a function of batches for one row, and vmaps that, so the batch size can be symbolic.

    A model may call `len`, which fails on a symbolic size.
    """

    def one_row(*row: PyTree) -> PyTree:
        batch = function(*jax.tree.map(lambda array: array[None], row))
        return jax.tree.map(lambda array: array[0], batch)

    return jax.vmap(one_row)


class Refit(NamedTuple):
    """The `weights` of a run that was repeated without the training rows `held_out` [N].

    With None, they are the weights of `training_set_for_test`, which holds out the test part.
    """

    held_out: np.ndarray | None
    weights: Weights


class Runner(Protocol):
    """All that a task knows of its experiment: the settings, and how to run the model."""

    mode: str
    config: ConfigDict
    stored_preprocessing: Any

    @property
    def mapper(self) -> ExampleMapper:
        """Runs a function of the weights over many examples, on the devices."""

    def outputs(self, weights: Weights, inputs: PyTree) -> PyTree:
        """Runs the model for evaluation, on inputs [B, ...]."""


class Task:
    """The task of an experiment that has chosen none, and the base of those in tasks/.

    Constructing a task reads no data. A method with the name of one of `Experiment`'s hooks is
    that hook's default, and is documented there.
    """

    REQUIRED_HOOKS: ClassVar[Sequence[str]] = ("validate",)
    """The hooks that the experiment has to override, as this task has no default for them."""
    RESUMES_AS_FITTED: ClassVar[bool] = False
    """Whether the task can train with a `stored_preprocessing`, as a resumed run then does."""

    kind: str | None = None
    """What the data is. `init_from` takes a run of the same kind, and None takes no run."""
    takes_texts = False
    """Whether strings that are given to a predictor in Python are inputs, and not paths."""
    head: Any
    """What the model's outputs mean, in a task that has a head."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.config = runner.config
        self.precision = Precision.from_config(runner.config)
        self.stored = runner.stored_preprocessing
        self.is_finished = runner.mode in ("predict", "evaluate")

    def check_config(self) -> None:
        """Refuses impossible settings."""

    def check_new_run(self) -> None:
        """Checks that apply to new runs only."""

    def close(self) -> None:
        """Ends whatever the task has started, such as worker processes."""

    def require_stored(self) -> None:
        """Refuses to predict from a run folder that has lost what was fitted to its data."""
        if self.stored is None and self.is_finished:
            raise UsageError("The run's preprocessing.json is missing. Copy the whole run folder.")

    # The training data.

    @functools.cached_property
    def training_set(self) -> TrainingSet:
        """`load_training_set()`, once."""
        return self.load_training_set()

    def load_training_set(self) -> TrainingSet:
        """Reads and encodes the training examples."""
        return TrainingSet()

    def training_set_for_test(self) -> TrainingSet | None:
        """Returns later data, of the training set's shapes, if the tested weights are to know it.

        The best weights then train on that data, for half as many steps again.
        """
        return None

    def training_set_after_test(self) -> TrainingSet | None:
        """As `training_set_for_test`, for the weights that the run ends with."""
        return None

    def history(self) -> Mapping[str, np.ndarray] | None:
        """Returns the arrays that the run should keep of its data, to predict what follows it."""
        return None

    def fingerprints(self) -> dict[str, str] | None:
        """Returns hashes of the data by config key, or None to have the training arrays hashed."""
        return None

    def data_fingerprint(self) -> dict[str, str] | None:
        hashes = self.fingerprints()
        return hashes | self.start.fingerprint if self.start and hashes is not None else hashes

    def preprocessing(self) -> Any:
        """Returns, as JSON, whatever was fitted to the training data and is needed to predict."""
        return None

    def build_model(self) -> Any:
        """Builds the config's model for this data. Call it inside a Haiku transform."""
        raise NotImplementedError

    def example_inputs(self) -> PyTree:
        """Returns a small batch of the model's inputs, or None to `prepare` a training batch's."""
        return None

    def prepare(self, inputs: PyTree) -> PyTree:
        """Makes the model's inputs from a batch's "inputs"."""
        return inputs

    def with_batch(
        self, batch: PyTree, ctx: Context, function: Callable[[PyTree, Context], PyTree]
    ) -> PyTree:
        """Calls `function` on a batch that was drawn, after putting it together on the device."""
        return function(batch, ctx)

    def augment(self, batch: PyTree, ctx: Context) -> PyTree:
        return batch

    # Lengths and sizes.

    def default_steps(self) -> int:
        return _DEFAULT_STEPS

    def least_validation_interval(self) -> int:
        """The fewest steps between validations, unless the config gives an interval."""
        return 1

    def least_rows_per_device(self) -> int:
        """The fewest rows of a batch that are worth an accelerator, unless `--devices` says."""
        return 1

    def step_unit(self) -> tuple[str, int] | None:
        """Returns a unit for curves to go by, and how many of that unit make a step."""
        return None

    # `init_from`.

    @functools.cached_property
    def start(self) -> transfer.Start | None:
        """The trained weights that a new or resumed run starts from."""
        return None if self.is_finished else self.open_start()

    def open_start(self) -> transfer.Start | None:
        """Opens the run that `init_from` names, if any."""
        run = self.config.get("init_from")
        return transfer.earlier_run(run, self.kind) if run and self.kind else None

    def starts_afresh(self, module: str) -> bool:
        """Whether a module starts from random weights, and not from the trained weights."""
        return False

    def initial_weights(self) -> Weights | None:
        return self.start and transfer.without(self.start.weights, self.starts_afresh)

    def is_frozen(self, module: str) -> bool:
        return False

    def check_model(self, weight_shapes: Callable[[], Weights]) -> None:
        """Refuses a model that the trained weights do not fit, once the data is loaded."""
        if self.start:
            self.start.require_fit(weight_shapes(), self.starts_afresh)

    # Judging weights.

    def validate(self, weights: Weights) -> Mapping[str, float]:
        raise NotImplementedError

    def calibration_folds(self) -> Sequence[np.ndarray]:
        """Returns masks [N] of the training arrays. The run is repeated without each one's rows."""
        return ()

    def calibration(
        self, weights: Weights, refits: Sequence[Refit] = ()
    ) -> Mapping[str, Any] | None:
        """Returns JSON that is fitted to a seed's best weights at the end, and saved with them."""
        return None

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        return {}

    def test_on(self, best_checkpoints: Checkpoints, path: str) -> Sequence[Mapping[str, float]]:
        raise UsageError(
            f"{self._name} is evaluated on no INPUT. Leave that out, and change what it is tested "
            "on with --config flags."
        )

    def final_metrics(self, test_last: Callable[[], Mapping[str, float]]) -> Mapping[str, float]:
        """Returns further test metrics. `test_last` tests a seed's last weights."""
        return {}

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        return {}

    def split(self) -> str:
        """Says how large the parts of the data are and how they were made, if there are parts."""
        return ""

    def diagnosis(self, best_checkpoints: Checkpoints) -> Mapping[str, Any]:
        """Returns further keys of result.json, such as the inputs' "importances"."""
        return {}

    def test_predictions(self, best_checkpoints: Checkpoints) -> Predictions | None:
        """Returns the predictions on the test data that the run should save."""
        return None

    def illustrations(self, best_checkpoints: Checkpoints) -> Mapping[str, Any] | None:
        return None

    # Using weights.

    def best_weights(self, best_checkpoints: Checkpoints) -> Weights:
        """Returns the weights of the seed that validated best."""
        return Selection.from_config(self.config).best_seed(best_checkpoints).weights

    def predict(self, best_checkpoints: Checkpoints, path: str, keep: Sequence[str]) -> Predictions:
        raise UsageError(f"{self._name} does not define predict.")

    def predict_in_parts(
        self, best_checkpoints: Checkpoints, path: str, keep: Sequence[str]
    ) -> Iterator[Predictions]:
        """Yields `predict`'s rows some at a time, for an input that need not fit in memory."""
        yield self.predict(best_checkpoints, path, keep)

    def explain(self, best_checkpoints: Checkpoints, path: str) -> Iterator[Predictions]:
        """Yields, some rows at a time, what each column of a table adds to each prediction."""
        raise UsageError(f"explain: the inputs of {self._name} are no columns of a table.")

    def predict_arrays(self, best_checkpoints: Checkpoints, inputs: PyTree) -> PyTree:
        """Returns the outputs for inputs in memory, or None to have `predict` read them."""
        return None

    def input_columns(self) -> Sequence[Sequence[str]]:
        """For tables, the lists of columns that an array may stand for, the usual list first."""
        return ()

    def at_level(self, best_checkpoints: Checkpoints, level: float) -> Checkpoints:
        """Returns the checkpoints, calibrated for intervals that hold this share of targets."""
        raise UsageError("level: this model predicts no intervals. Leave it out.")

    def exportable(self, best_checkpoints: Checkpoints) -> Exportable | None:
        """Returns the model with its weights, if its inputs have a fixed shape."""
        return None

    def servable(self, best_checkpoints: Checkpoints, serving: Serving) -> Servable:
        """Returns the model as an ONNX file is to have it."""
        raise no_onnx(f"what {self._name} reads")

    def sample(self, best_checkpoints: Checkpoints, request: SampleRequest) -> str:
        """Generates something with the model, and returns the text to print."""
        raise UsageError(f"{self._name} has nothing to sample. Use predict.")

    def record(self, best_checkpoints: Checkpoints, output: str, steps: int, seed: int) -> str:
        """Writes an agent's episodes to a folder, and returns the text to print."""
        raise UsageError(f"record: {self._name} is no agent, so it has no episodes.")

    def find_code_with(self, find: Callable[[str], str]) -> None:
        """Has any code that the stored run names for the task go through `RunCode.find`."""

    def reuse_compiled(self, other: Any) -> None:
        """Takes from a task of the same class the functions that it gives to the mapper."""

    @property
    def _name(self) -> str:
        return type(self.runner).__name__
