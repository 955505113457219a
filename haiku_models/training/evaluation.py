"""Running a model over a whole data set, with each example exactly once on any device count."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from haiku_models.training.devices import Devices
from haiku_models.training.precision import Precision
from haiku_models.training.state import PyTree, Weights

Function = Callable[[Weights, PyTree], PyTree]
"""Maps weights and inputs [B, ...] to results [B, ...], each row by itself."""


class ExampleMapper:
    """Applies functions of (weights, batch) to every example, and caches their compilations.

    The last batch is padded and its padding cut off again, and results come to the host for each
    example. So there is no mask to get wrong, and no collective to entangle with a trainer's.

    Args:
      devices: to divide a batch over.
      precision: the run's precision.
      batch_size: the most examples to evaluate at once.
    """

    def __init__(self, devices: Devices, precision: Precision, batch_size: int) -> None:
        self.devices = devices
        self._precision = precision
        self._batch_size = batch_size
        self._compiled: dict[Function, Any] = {}

    def upload(self, weights: Weights) -> Weights:
        """Puts weights on the devices once, for many calls of `map`. Only `map` can use them."""
        with self._precision.scope():
            return self.devices.put_weights(weights)

    def map(
        self, function: Function, weights: Weights, inputs: PyTree, batch_size: int | None = None
    ) -> PyTree:
        """Maps host arrays [N, ...] to host arrays [N, ...]."""
        devices = self.devices
        if function not in self._compiled:
            self._compiled[function] = devices.pmap(
                lambda *given: function(*devices.usable(given)), in_axes=(None, 0)
            )
        count = len(jax.tree.leaves(inputs)[0])
        # A power of two, so that parts of similar size share one compilation.
        wanted = min(batch_size or self._batch_size, 2 ** (count - 1).bit_length())
        size = -(-wanted // len(devices)) * len(devices)
        on_devices = self.upload(weights)

        def run(start: int) -> PyTree:
            rows = np.minimum(np.arange(start, start + size), count - 1)
            batch = devices.split(jax.tree.map(lambda array: array[rows], inputs))
            return devices.join(self._compiled[function](on_devices, batch))

        def concatenate(*batches: Any) -> np.ndarray:
            return np.concatenate(batches)[:count]

        with self._precision.scope():
            return jax.tree.map(concatenate, *map(run, range(0, count, size)))
