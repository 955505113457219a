"""The task of a user's `GradientExperiment`, of which only `forward` and `loss` are known.

Axes: N examples.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models import stores
from haiku_models.data import frames, in_memory
from haiku_models.data.images import arrays
from haiku_models.data.tables import files, numeric
from haiku_models.data.tables.options import ReadOptions
from haiku_models.errors import UsageError, listing
from haiku_models.runs import trees
from haiku_models.runs.predictions import Predictions, with_notes
from haiku_models.training import broadcasting
from haiku_models.training.selection import Checkpoints
from haiku_models.training.servable import Servable, Serving, as_columns, named_arrays, ports_of
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.task import Exportable, Runner, Task

MAX_OUTPUT_COLUMNS = 20_000
_TRIAL_ROWS = 32
_NUMPY = (".npy", ".npz")


class ArrayTask(Task):
    """Predicts and exports with the seed that validated best: arbitrary outputs have no mean."""

    REQUIRED_HOOKS = ("forward", "loss", "validate")

    def __init__(
        self,
        runner: Runner,
        loss: Callable[[PyTree, PyTree], Any],
        example_inputs: Callable[[], PyTree],
    ) -> None:
        super().__init__(runner)
        self._loss = loss
        self._example_inputs = example_inputs

    def predict_arrays(self, best_checkpoints: Checkpoints, inputs: PyTree) -> PyTree:
        as_array = functools.partial(frames.as_array, "predict")
        return self._outputs(
            best_checkpoints, jax.tree.map(as_array, inputs, is_leaf=_is_one_array)
        )

    def predict(self, best_checkpoints: Checkpoints, path: str, keep: Sequence[str]) -> Predictions:
        if not _holds_arrays(path, _NUMPY):
            return self._predict_table(best_checkpoints, path, keep)
        if keep:
            raise UsageError(f"--keep: {path} holds arrays, which have no columns.")
        named = _arrays(path)
        inputs = next(iter(named.values())) if len(named) == 1 else named.get("inputs", named)
        columns = _columns(self._outputs(best_checkpoints, inputs))
        return with_notes(range(len(jax.tree.leaves(inputs)[0])), columns)

    def test_on(self, best_checkpoints: Checkpoints, path: str) -> Sequence[Mapping[str, float]]:
        """The mean of `loss`, on arrays like a batch's."""
        batch = _arrays(path) if _holds_arrays(path, [".npz"]) else {}
        if "inputs" not in batch:
            raise UsageError(
                f'{path}: expected an .npz file with a batch\'s arrays: "inputs", and what else '
                f"`loss` reads. For other files, define {self._name}.test_on."
            )
        by_seed = [
            self._map_examples(self._row_losses, best.weights, batch) for best in best_checkpoints
        ]
        return [
            {"loss": totals.sum(dtype=float) / weights.sum(dtype=float), "count": len(totals)}
            for totals, weights in by_seed
        ]

    def exportable(self, best_checkpoints: Checkpoints) -> Exportable:
        function = functools.partial(self.runner.outputs, self.best_weights(best_checkpoints))
        return Exportable(function, (self._example_inputs(),))

    def servable(self, best_checkpoints: Checkpoints, serving: Serving) -> Servable:
        """Which rows are held out is not known here, so the trial is noisy copies of an example."""
        weights = self.best_weights(best_checkpoints)
        rng = np.random.default_rng(0)

        def varied(example: Any) -> np.ndarray:
            rows = np.asarray(example)[np.arange(_TRIAL_ROWS) % len(example)]
            noise = rng.normal(0, 1, rows.shape) * (rows.std() or 1) / 2
            return (rows + noise).astype(rows.dtype) if rows.dtype.kind == "f" else rows

        trial = jax.tree.map(varied, self._example_inputs())
        ports, joined = ports_of(trial, "as in training")

        def function(given: Mapping[str, Any]) -> dict[str, jax.Array]:
            named = named_arrays("prediction", self.runner.outputs(weights, joined(given)))
            return {k: v for pair in named.items() for k, v in as_columns(*pair).items()}

        predicted = named_arrays("prediction", self._outputs(best_checkpoints, trial))
        return Servable(function, ports, predicted)

    def _predict_table(
        self, best_checkpoints: Checkpoints, path: str, keep: Sequence[str]
    ) -> Predictions:
        """The inputs [N, columns] are all the table's columns, except those in `keep`."""
        table = files.read_table(path, ReadOptions(keep_rows=True))
        kept = table.columns_named("--keep", keep)
        rows = numeric.read(path, [name for name in table.names if name not in kept], keep)
        columns = _columns(self._outputs(best_checkpoints, rows.values))
        copied = {name: rows.table.text(name).tolist() for name in rows.kept}
        return with_notes(range(len(table)), columns, rows.unreadable, kept=copied)

    def _outputs(self, best_checkpoints: Checkpoints, inputs: PyTree) -> PyTree:
        weights = self.best_weights(best_checkpoints)
        return self._map_examples(self.runner.outputs, weights, inputs)

    def _row_losses(self, weights: Weights, batch: PyTree) -> tuple[jax.Array, jax.Array]:
        """Each row's weighted sum of losses, and the sum of its weights."""
        outputs = self.runner.outputs(weights, batch["inputs"])
        broadcasting.check(self._loss, outputs, batch, len(jax.tree.leaves(batch)[0]))
        result = self._loss(outputs, batch)
        values, mask = result if isinstance(result, tuple) else (result, jnp.ones_like(result))
        axes = tuple(range(1, values.ndim))
        return (jnp.where(mask > 0, values, 0) * mask).sum(axes), mask.sum(axes)

    def _map_examples(self, function: Any, weights: Weights, given: PyTree) -> PyTree:
        shapes = jax.tree.map(lambda array: f"{array.dtype}{list(array.shape)}", given)
        leaves = jax.tree.leaves(given)
        counts = {array.shape[:1] for array in leaves}
        is_numbers = all(array.dtype.kind not in "OSUMm" for array in leaves)
        if len(counts) != 1 or counts & {(), (0,)} or not is_numbers:
            raise UsageError(f"Expected arrays of numbers [N, ...] of one N; got {shapes}.")
        try:
            return self.runner.mapper.map(function, weights, given)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UsageError(
                f"{self._name} cannot take {shapes}: {error!r}. Give a batch "
                "like those that it was trained on, with a row for each example."
            ) from error


def _is_one_array(value: Any) -> bool:
    """Lists are rows. Dicts and tuples hold several arrays."""
    return not isinstance(value, Mapping | tuple)


def _holds_arrays(path: str, suffixes: Sequence[str]) -> bool:
    if isinstance(path, in_memory.InMemory):
        return path.holds_arrays
    return Path(path).suffix.lower() in suffixes


def _arrays(path: str) -> dict[str, np.ndarray]:
    if isinstance(path, in_memory.InMemory):
        return dict(arrays.load(path))
    file = stores.local(path)
    if not file.is_file():
        raise UsageError(f"there is no file {path!r}.")
    return dict(arrays.load(file))


def _columns(outputs: PyTree) -> dict[str, list[Any]]:
    """A column for each number of a row: "prediction", then its key and index if it needs them."""
    named = list(trees.items(trees.to_nested({"prediction": outputs})))
    if sum(array[0].size for _, array in named) > MAX_OUTPUT_COLUMNS:
        raise UsageError(
            f"predict: outputs of {listing([list(array.shape[1:]) for _, array in named])} a row "
            f"are over {MAX_OUTPUT_COLUMNS:,} columns. Use haiku_models.load(RUN).predict(array)."
        )
    columns = {}
    for path, array in named:
        flat = array.reshape(len(array), -1)
        for index, column in enumerate(flat.T):
            suffix = f"_{index}" if flat.shape[1] > 1 else ""
            columns["_".join(path) + suffix] = column.tolist()
    return columns
