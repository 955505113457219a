"""A task: what an experiment learns from, and how its weights are judged and used."""

import hashlib
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from haiku_models.errors import UsageError
from haiku_models.runs import trees
from haiku_models.runs.predictions import Predictions
from haiku_models.training.objective import Loss
from haiku_models.training.program import Sampler
from haiku_models.training.selection import Checkpoint
from haiku_models.training.state import Context, PyTree, Weights
from haiku_models.training.streaming import Stream

_DEFAULT_STEPS = 1000


class SampleRequest(NamedTuple):
    """What `haiku-models sample` asks for.

    Attributes:
      output: the file to write, if one is named.
      seed: decides what is random.
      find_file: finds a user's `FILE.py:NAME` again, which may have moved with the run.
      text: the flags for drawing text that were given, by name, such as "prompt".
    """

    output: str | None
    seed: int
    find_file: Callable[[str], str]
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


class Task:
    """The task of an experiment that has chosen none, and the interface of those in `tasks/`.

    The harness calls these through the experiment, whose hooks they are: a subclass of
    `Experiment` may override any. Constructing a task reads no data.
    """

    required_hooks: Sequence[str] = ()
    """Those that the experiment has to override, as this task cannot."""
    TAKES_TEXTS = False
    """Whether strings that are given to a predictor in Python are inputs, and not paths."""
    RESUMES_AS_FITTED = False
    """Whether it can also train by a `stored_preprocessing`, which a resumed run then gives it."""

    def __init__(self, experiment: Any) -> None:
        self.experiment = experiment
        self.config = experiment.config

    def check_config(self) -> None:
        """Refuses impossible settings."""

    def check_model(self) -> None:
        """Refuses a model that cannot learn from the data, once that is loaded."""

    def check_new_run(self) -> None:
        """Refuses what only a run that has begun already may go on with."""

    def close(self) -> None:
        """Ends whatever it has started, such as worker processes."""

    def parts(self) -> Sequence[Any]:
        """Returns the objects whose attributes can be read from the experiment."""
        return (self,)

    # What it learns from.

    def training_data(self) -> PyTree:
        """Returns NumPy arrays [N, ...] to draw batches from, or None if they come otherwise."""
        return None

    def training_stream(self) -> Stream | None:
        """Returns examples that stay on the host, in place of `training_data`."""
        return None

    def sampler(self) -> Sampler | None:
        """Returns data for the devices that is no array of rows, in place of `training_data`."""
        return None

    def batch_source(self) -> Callable[[int], PyTree] | None:
        """Returns a function that makes a step's batch on the host, if it is the experiment's own.

        It is given each step in turn, and returns arrays [batch_size, ...] for all seeds, or
        [seeds, batch_size, ...]. The rows may be only those of `devices.share(batch_size)`.
        """
        return None

    def snapshot_source(self) -> trees.Nested:
        """Returns, for a checkpoint, whatever its `batch_source` keeps from step to step."""
        return {}

    def restore_source(self, snapshot: Mapping[str, Any]) -> None:
        """Takes up a `snapshot_source`, just before the next batch is asked for."""

    def data_fingerprint(self) -> dict[str, str]:
        """Returns hashes of the data. One named after a key, as "data.path", stands in for it."""
        digest = hashlib.sha256()
        for path, array in trees.items(trees.to_nested({"data": self.experiment.data})):
            digest.update(f"{path}{array.shape}{array.dtype}".encode())
            digest.update(np.ascontiguousarray(array).tobytes())
        return {"training data": digest.hexdigest()}

    def preprocessing(self) -> Any:
        """Returns, as JSON, whatever was fitted to the training data and is needed to predict."""
        return None

    # How long it learns.

    def count_examples(self) -> int | None:
        """Returns how many examples make an epoch, if there is a data set."""
        return self.experiment.composition.trainer.count_examples()

    def default_steps(self) -> int:
        """The run's length when the config gives none."""
        return _DEFAULT_STEPS

    def least_validation_interval(self) -> int:
        """The fewest steps between validations, unless the config gives an interval."""
        return 1

    def least_rows_per_device(self) -> int:
        """The fewest rows of a batch that are worth an accelerator, unless `--devices` says."""
        return 1

    def step_unit(self) -> tuple[str, int] | None:
        """Returns a unit for curves to go by, and how many of it make a step."""
        return None

    # Its model. All but the first two are for gradient descent.

    def build_model(self, *arguments: Any, **options: Any) -> Any:
        """Builds the config's model for this data. Call it inside a Haiku transform."""
        raise self._undefined("build_model")

    def initial_weights(self) -> Weights | None:
        """Returns modules' parameters and state to start from, in place of random ones."""
        return None

    def example_inputs(self) -> PyTree:
        """Returns a small batch of inputs, to make parameters of the right shapes."""
        return self.experiment.composition.trainer.example_batch()["inputs"]

    def forward(self, inputs: PyTree, is_training: bool) -> PyTree:
        """The model, as an untransformed Haiku function of inputs [B, ...]."""
        raise self._undefined("forward")

    def loss(self, outputs: PyTree, batch: PyTree) -> jax.Array | Loss:
        """Returns losses [B, ...], not their mean."""
        raise self._undefined("loss")

    def with_batch(
        self, batch: PyTree, ctx: Context, function: Callable[[PyTree, Context], PyTree]
    ) -> PyTree:
        """Calls `function` on a batch that was drawn, after putting it together on the device."""
        return function(batch, ctx)

    def augment(self, batch: PyTree, ctx: Context) -> PyTree:
        """Changes a training batch on the device, before the model sees it."""
        return batch

    def is_frozen(self, module: str) -> bool:
        """Whether the parameters and state of the module with this name stay as they begin."""
        return False

    def has_row_state(self, module: str) -> bool:
        """Whether a module's Haiku state is a memory [B, ...], which goes into `State.rows`.

        Each row starts as the first example's does in `init`. Evaluation is given no such state.
        """
        return False

    # How it is judged. These run on the host, and are given NumPy weights.

    def validate(self, weights: Weights) -> Mapping[str, float]:
        """Returns metrics on the validation data."""
        raise self._undefined("validate")

    def calibration(self, weights: Weights) -> Mapping[str, Any] | None:
        """Returns JSON that is fitted to a seed's best weights at the end, and saved with them."""
        return None

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        """Returns metrics on the test data, for one seed's best weights."""
        return {}

    def test_final(self, weights: Callable[[], Weights]) -> Mapping[str, float]:
        """Returns further test metrics, of one seed's last weights, which `weights` fetches."""
        return {}

    def test_on(
        self, best_checkpoints: Sequence[Checkpoint], path: str
    ) -> Sequence[Mapping[str, float]]:
        """Returns each seed's metrics on a user's labelled input, for `haiku-models evaluate`."""
        raise UsageError(
            f"{type(self.experiment).__name__} is evaluated on no INPUT. Leave that out, and "
            "change what it is tested on with --config flags."
        )

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        """Returns, by name, the metrics of simple methods, keyed as in result.json."""
        return {}

    def importances(self, best_checkpoints: Sequence[Checkpoint]) -> Mapping[str, float]:
        """Returns how much each of its inputs matters, by name."""
        return {}

    def test_predictions(self, best_checkpoints: Sequence[Checkpoint]) -> Predictions | None:
        """Returns the predictions on the test data that the run should save."""
        return None

    def illustrations(self, best_checkpoints: Sequence[Checkpoint]) -> Mapping[str, Any] | None:
        """Returns JSON for the report: "texts" or "images" by id, or reports/illustrations.py's."""
        return None

    # How it is used.

    def locate_code(self, find_file: Callable[[str], str]) -> None:
        """Finds again any `FILE.py:NAME` that testing needs, which may have moved with the run."""

    def predict(
        self, best_checkpoints: Sequence[Checkpoint], path: str, keep: Sequence[str]
    ) -> Predictions:
        """Returns predictions for a user's input, with its columns `keep` copied through."""
        raise self._undefined("predict")

    def predict_in_parts(
        self, best_checkpoints: Sequence[Checkpoint], path: str, keep: Sequence[str]
    ) -> Iterator[Predictions]:
        """Yields `predict`'s rows some at a time, for an input that need not fit in memory."""
        yield self.experiment.predict(best_checkpoints, path, keep)

    def predict_arrays(self, best_checkpoints: Sequence[Checkpoint], inputs: PyTree) -> PyTree:
        """Returns the outputs for inputs in memory, or None to have `predict` read them."""
        return None

    def input_columns(self) -> Sequence[Sequence[str]]:
        """If `predict` reads tables, the columns that an array may stand for: the usual first."""
        return ()

    def exportable(self, best_checkpoints: Sequence[Checkpoint]) -> Exportable | None:
        """Returns the model with its weights, if its inputs have a fixed shape."""
        return None

    def sample(self, best_checkpoints: Sequence[Checkpoint], request: SampleRequest) -> str:
        """Generates something with the model, and returns the text to print."""
        raise UsageError(f"{type(self.experiment).__name__} has nothing to sample. Use predict.")

    def reuse_compiled(self, other: Any) -> None:
        """Takes from a task of its own class the functions that it gives to `map_examples`."""

    def _undefined(self, hook: str) -> UsageError:
        return UsageError(f"{type(self.experiment).__name__} does not define {hook}.")
