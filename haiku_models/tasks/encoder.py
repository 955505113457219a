"""An encoder: one kind of input, from what a dataset reads to what a model takes.

Axes: N examples, B batch, D features.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from haiku_models.data.examples import Examples
from haiku_models.tasks.unseen_values import Blank
from haiku_models.training.batches import TrainingSet
from haiku_models.training.devices import Devices
from haiku_models.training.evaluation import ExampleMapper, Function
from haiku_models.training.objective import ROW_WEIGHTS
from haiku_models.training.precision import Precision
from haiku_models.training.servable import TRIAL_ROWS, Inputs, no_onnx, ports_of
from haiku_models.training.state import Context, PyTree, Weights

_MOST_LINEAR_FEATURES = 2048


class Encoder:
    """A subclass overrides `fit` and `encode`. The other defaults suit arrays that fit in memory.

    An encoder knows nothing of the target. `inputs` are a dataset's `Examples.inputs`.

    Attributes:
      config: the experiment's config.
      fitted: the run's preprocessing.json, which has what `fit` returned. It is set after `fit`.
      train: the training examples, with targets on the model's scale. It is set when training
        loads them, and so never for predicting.
    """

    SUITS_TREES = False
    """Whether gradient boosting on the `linear_features` is a baseline worth having."""
    TRAINS_QUICKLY = False
    """Whether a run on few examples may be repeated a few times, to calibrate its intervals."""

    TRIAL_EXAMPLES = TRIAL_ROWS
    """How many held-out examples an ONNX file is proved on."""

    fitted: Mapping[str, Any]
    train: Examples

    def __init__(self, config: ConfigDict) -> None:
        self.config = config
        self.precision = Precision.from_config(config)

    def check_config(self) -> None:
        """Refuses impossible settings."""

    def fit(self, inputs: Any) -> dict[str, Any]:
        """Returns, as JSON, whatever is fitted to the training inputs."""
        return {}

    def refit(self, inputs: Any, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """As `fit`, for a run that starts from weights which were trained with `earlier`."""
        return {key: earlier[key] for key in self.fit(inputs)}

    def encode(self, inputs: Any) -> PyTree:
        """Maps N inputs to arrays [N, ...], each row by itself."""
        return np.asarray(inputs)

    def notes(self, encoded: Any) -> Mapping[int, Sequence[str]]:
        """Returns, by index, why an input's prediction deserves less trust."""
        return {}

    def fingerprints(self) -> dict[str, str]:
        """Returns hashes of any files that the encoder reads, by the config key that names each."""
        return {}

    # The model.

    def data_info(self) -> dict[str, Any]:
        """Returns what a model has to know of its inputs, such as "vocab_size"."""
        return {}

    def example_inputs(self) -> PyTree:
        """Returns a small batch of what the model takes, or None to `prepare` a training batch."""
        return None

    def prepare(self, batch: PyTree) -> PyTree:
        """Makes the model's inputs from encoded ones [B, ...], on the device."""
        return batch

    # Training.

    def training_set(self, devices: Devices) -> TrainingSet:
        """Encodes the `train` examples, as "inputs" beside their `labels`."""
        return TrainingSet({"inputs": self.encode(self.train.inputs), **self.labels})

    @property
    def labels(self) -> dict[str, np.ndarray]:
        """The arrays [N, ...] that a batch has beside its inputs: "targets", and any weights."""
        weights = self.train.weights
        return {"targets": self.train.targets} | ({} if weights is None else {ROW_WEIGHTS: weights})

    def with_batch(
        self, batch: PyTree, ctx: Context, function: Callable[[PyTree, Context], PyTree]
    ) -> PyTree:
        """As `Task.with_batch`."""
        return function(batch, ctx)

    def augment(self, batch: PyTree, ctx: Context) -> PyTree:
        """Makes a training batch what the model and the loss take, on the device."""
        return batch | {"inputs": self.prepare(batch["inputs"])}

    @property
    def fits_temperature(self) -> bool:
        """Whether a classifier's probabilities are rescaled, because `augment` softens labels."""
        return False

    def least_validation_interval(self, num_validation: int) -> int:
        """As `Task.least_validation_interval`."""
        return 1

    def least_rows_per_device(self) -> int:
        """As `Task.least_rows_per_device`. Called before any data is read."""
        return 1

    # Evaluation.

    def encode_for_reuse(self, inputs: Any) -> Any:
        """As `encode`, for inputs that are to be evaluated many times."""
        return self.encode(inputs)

    def evaluate(self, model: Function, weights: Weights, batch: PyTree) -> PyTree:
        """Runs `model` on an encoded batch [B, ...], on the device."""
        return model(weights, self.prepare(batch))

    def map(
        self, mapper: ExampleMapper, model: Function, seeds: Sequence[Weights], encoded: Any
    ) -> Iterator[list[PyTree]]:
        """Yields each seed's results, for one chunk of the examples after another."""
        yield [mapper.map(model, weights, encoded) for weights in seeds]

    def linear_features(self, parts: Mapping[str, Any]) -> dict[str, Any] | None:
        """Returns each part's inputs as [N, D], for a linear baseline, or None to have none."""
        features = {}
        for name, inputs in parts.items():
            arrays = jax.tree.leaves(self.encode(inputs))
            if sum(array[0].size for array in arrays) > _MOST_LINEAR_FEATURES:
                return None
            features[name] = np.hstack([array.reshape(len(array), -1) for array in arrays])
        return features

    def inputs_by_column(self) -> Mapping[str, Sequence[int]]:
        """For encoded inputs [N, D], the indices that each column makes. Importances need them."""
        return {}

    def directions(self) -> Sequence[int]:
        """For encoded inputs [N, D]: 1 or -1 where the prediction must rise or fall, and else 0."""
        return ()

    def background(self) -> np.ndarray | None:
        """For encoded inputs [N, D], the few rows [K, D] that `explain` compares a row with."""
        return None

    def cells(self, column: str, examples: Examples) -> pd.Series | None:
        """Returns the examples' [N] numbers, dates or categories in one of `inputs_by_column`."""
        return None

    def blanks(self) -> Sequence[Blank]:
        """For encoded inputs [N, D], what each column gives for a value that training never saw."""
        return ()

    def illustrate(self, examples: Examples, indices: Sequence[int]) -> dict[str, Any]:
        """Shows some of the examples in the report: "images" or "texts", by id."""
        return {}

    # Exporting.

    def to_json(self, inputs: Any) -> dict[str, Any]:
        """Returns what preprocessing.json gains once `fitted` can be read: the encoded shapes."""
        encoded = self.encode(inputs[:1])
        named = encoded if isinstance(encoded, Mapping) else {"": encoded}
        return {"encoded": {name: [x.shape[1:], x.dtype.name] for name, x in named.items()}}

    def export_inputs(self) -> tuple[PyTree, dict[str, Any]] | None:
        """Returns an example [1, ...] of what an exported program takes, and JSON that explains it.

        None means that there can be no exported program.
        """
        shapes = self.fitted["encoded"]
        arrays = {name: np.zeros((1, *shape), dtype) for name, (shape, dtype) in shapes.items()}
        return arrays.get("", arrays), {"encoder": f"give what {type(self).__name__}.encode makes"}

    def export_shapes(self) -> PyTree:
        """Returns `Exportable.shapes`, if more axes than the batch's are symbolic."""
        return None

    def from_export(self, given: PyTree) -> PyTree:
        """Maps what an exported program takes to an encoded batch."""
        return given

    def check_servable(self) -> None:
        """Refuses inputs that an ONNX file cannot take, before any data is read."""
        if "encoded" not in self.fitted:
            raise no_onnx(self.fitted["kind"])

    def served_inputs(self, held_out: Examples | None) -> Inputs:
        """Returns the inputs of an ONNX file. By default they are what `encode` makes."""
        rng = np.random.default_rng(0)
        generated = {
            name: rng.uniform(0, 2, (TRIAL_ROWS, *shape)).astype(dtype)
            for name, (shape, dtype) in self.fitted["encoded"].items()
        }
        encoded = self.encode(held_out.inputs) if held_out else generated.get("", generated)
        ports, joined = ports_of(encoded, f"what {type(self).__name__}.encode makes")
        return Inputs(ports, joined, encoded=encoded)
