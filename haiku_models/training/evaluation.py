"""Running a model over a whole data set, with each example exactly once on any device count."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from haiku_models.training.devices import Devices
from haiku_models.training.state import PyTree, Weights


class ExampleMapper:
    """Applies a function of weights and a batch to every example.

    The last batch is padded and its padding cut off again, and results come to the host for each
    example. So there is no mask to get wrong, and no collective to entangle with a trainer's.

    Args:
      function: maps weights and inputs [B, ...] to results [B, ...], each row by itself.
      devices: those to divide a batch over.
      batch_size: the most examples to evaluate at once.
    """

    def __init__(
        self, function: Callable[[Weights, PyTree], PyTree], devices: Devices, batch_size: int
    ) -> None:
        self._mapped = devices.pmap(
            lambda *given: function(*devices.usable(given)), in_axes=(None, 0)
        )
        self._devices = devices
        self._batch_size = batch_size

    def __call__(self, weights: Weights, inputs: PyTree) -> PyTree:
        """Maps host arrays [N, ...] to host arrays [N, ...]."""
        count = len(jax.tree.leaves(inputs)[0])
        # A power of two, so that parts of similar size share one compilation.
        wanted = min(self._batch_size, 2 ** (count - 1).bit_length())
        size = -(-wanted // len(self._devices)) * len(self._devices)
        on_devices = self._devices.put_weights(weights)

        def run(start: int) -> PyTree:
            rows = np.minimum(np.arange(start, start + size), count - 1)
            batch = self._devices.split(jax.tree.map(lambda array: array[rows], inputs))
            return self._devices.join(self._mapped(on_devices, batch))

        def concatenate(*batches: Any) -> np.ndarray:
            return np.concatenate(batches)[:count]

        return jax.tree.map(concatenate, *map(run, range(0, count, size)))
