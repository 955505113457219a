"""What an experiment says about itself. `Experiment` makes a jaxline experiment of that."""

import abc
import functools
import hashlib
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from haiku_models.errors import UsageError
from haiku_models.runs import trees
from haiku_models.runs.predictions import Predictions
from haiku_models.training import streaming
from haiku_models.training.program import Sampler
from haiku_models.training.selection import Best
from haiku_models.training.state import Context, Metrics, PyTree, State, Weights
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
    """

    function: Callable[..., PyTree]
    inputs: tuple[PyTree, ...]
    about: Mapping[str, Any] = types.MappingProxyType({})


class Definition(abc.ABC):
    """The methods that an experiment fills in: two pure functions, its data and its evaluation."""

    TAKES_TEXTS: ClassVar[bool] = False
    """Whether strings that are given to a predictor in Python are inputs, and not paths."""
    RESUMES_AS_FITTED: ClassVar[bool] = False
    """Whether it can also train by a `stored_preprocessing`, which a resumed run then gives it."""

    # How it learns.

    @abc.abstractmethod
    def init(self, key: jax.Array) -> State:
        """Returns one seed's first state. It must be pure."""

    @abc.abstractmethod
    def update(self, state: State, batch: PyTree, ctx: Context) -> tuple[State, Metrics]:
        """Takes one step, on this device's rows of the batch. It must be pure.

        The shared state and the scalar metrics must come out the same on every device.
        """

    @abc.abstractmethod
    def weights(self, shared: PyTree) -> Weights:
        """Picks, from the shared state, the weights to evaluate."""

    def warm_start(self, shared: PyTree) -> PyTree:
        """Changes a fresh shared state on the host, where large arrays need no compiling."""
        return shared

    def gradients(self, state: State, batch: PyTree, ctx: Context) -> PyTree:
        """Returns the gradients that `update` would descend, if it has any, for `check --run`."""
        return None

    # What it learns from.

    def training_data(self) -> PyTree:
        """Returns NumPy arrays [N, ...] to draw batches from, or None if they come otherwise."""
        return None

    @functools.cached_property
    def data(self) -> PyTree:
        """`training_data()`, read once."""
        data = self.training_data()
        sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(data)}
        if data is not None and (len(sizes) != 1 or sizes & {(), (0,)}):
            shapes = jax.tree.map(np.shape, data)
            raise ValueError(f"training_data: expected arrays [N, ...] of one N, got {shapes}.")
        return data

    def training_stream(self) -> Stream | None:
        """Returns examples that stay on the host, in place of `training_data`."""
        return None

    @functools.cached_property
    def _given_stream(self) -> Stream | None:
        """`training_stream()`, asked for once. It may also be a pair of a size and a function."""
        given = self.training_stream()
        return None if given is None else streaming.as_stream(given)

    def sampler(self) -> Sampler | None:
        """Returns data for the devices that is no array of rows, in place of `training_data`."""
        return None

    def batch_source(self) -> Callable[[int], PyTree] | None:
        """Returns a function that makes a step's batch on the host, if it is the experiment's own.

        It is given each step in turn, and returns arrays [batch_size, ...] for all seeds, or
        [seeds, batch_size, ...]. The rows may be only those of `devices.share(batch_size)`.
        """
        return None

    def step_unit(self) -> tuple[str, int] | None:
        """Returns a unit for curves to go by, and how many of it make a step."""
        return None

    def data_fingerprint(self) -> dict[str, str]:
        """Returns hashes of the data. One named after a key, as "data.path", stands in for it."""
        digest = hashlib.sha256()
        for path, array in trees.items(trees.to_nested({"data": self.data})):
            digest.update(f"{path}{array.shape}{array.dtype}".encode())
            digest.update(np.ascontiguousarray(array).tobytes())
        return {"training data": digest.hexdigest()}

    def preprocessing(self) -> Any:
        """Returns, as JSON, whatever was fitted to the training data and is needed to predict."""
        return None

    def default_steps(self) -> int:
        """The run's length when the config gives none."""
        return _DEFAULT_STEPS

    # How it is judged. These run on the host, and are given NumPy weights.

    @abc.abstractmethod
    def validate(self, weights: Weights) -> Mapping[str, float]:
        """Returns metrics on the validation data."""

    def test(self, best: Best) -> Mapping[str, float]:
        """Returns metrics on the test data, for one seed's best weights."""
        return {}

    def test_final(self, weights: Callable[[], Weights]) -> Mapping[str, float]:
        """Returns further test metrics, of one seed's last weights, which `weights` fetches."""
        return {}

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        """Returns, by name, the metrics of simple methods, keyed as in result.json."""
        return {}

    def test_predictions(self, bests: Sequence[Best]) -> Predictions | None:
        """Returns the predictions on the test data that the run should save."""
        return None

    def predict(self, bests: Sequence[Best], path: str, keep: Sequence[str]) -> Predictions:
        """Returns predictions for a user's input, with its columns `keep` copied through."""
        raise UsageError(f"{type(self).__name__} does not define predict.")

    def predict_in_parts(
        self, bests: Sequence[Best], path: str, keep: Sequence[str]
    ) -> Iterator[Predictions]:
        """Yields `predict`'s rows some at a time, for an input that need not fit in memory."""
        yield self.predict(bests, path, keep)

    def input_columns(self) -> Sequence[Sequence[str]]:
        """If `predict` reads tables, the columns that an array may stand for: the usual first."""
        return ()

    def exportable(self, bests: Sequence[Best]) -> Exportable | None:
        """Returns the model with its weights, if its inputs have a fixed shape."""
        return None

    def illustrations(self, bests: Sequence[Best]) -> Mapping[str, Any] | None:
        """Returns JSON for the report: "texts" or "images" by id, or reports/illustrations.py's."""
        return None

    def sample(self, bests: Sequence[Best], request: SampleRequest) -> str:
        """Generates something with the model, and returns the text to print."""
        raise UsageError(f"{type(self).__name__} has nothing to sample. Use predict.")
