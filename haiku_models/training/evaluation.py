"""Running a model over a whole data set, with each example exactly once on any device count."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from haiku_models.training.devices import Devices
from haiku_models.training.precision import Precision
from haiku_models.training.state import AXIS, PyTree, Weights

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
        compiled = self._compiled[function]
        # A power of two, so that parts of similar size share one compilation.
        wanted = min(batch_size or self._batch_size, 2 ** (_count(inputs) - 1).bit_length())
        size = -(-wanted // len(devices)) * len(devices)
        with self._precision.scope():
            on_devices = devices.put_weights(weights)
            return _in_batches(
                lambda batch: devices.join(compiled(on_devices, devices.split(batch))), inputs, size
            )


class ServingMapper(ExampleMapper):
    """For a finished run, whose weights stay on the first device from call to call.

    Any number of examples goes in batches of one of three sizes, so little is ever compiled. Only
    the largest batches are divided over several devices.
    """

    def __init__(self, devices: Devices, precision: Precision, batch_size: int) -> None:
        super().__init__(devices, precision, batch_size)
        self._jitted: dict[Function, Any] = {}
        self._resident: dict[int, jax.Array] = {}  # by the id of each host array, while that lives

    def upload(self, weights: Weights) -> Weights:
        return weights

    def map(
        self, function: Function, weights: Weights, inputs: PyTree, batch_size: int | None = None
    ) -> PyTree:
        most = self._batch_size
        count = _count(inputs)
        if batch_size or (len(self.devices) > 1 and 2 * count > most):
            return super().map(function, weights, inputs, batch_size)
        size = next((n for n in (most, most // 16) if 0 < n < 2 * count), most // 256 or 1)
        if function not in self._jitted:  # The vmap only names the axis.
            self._jitted[function] = jax.jit(jax.vmap(function, None, None, AXIS, axis_size=1))
        leaves, structure = jax.tree.flatten(weights)
        with self._precision.scope():
            on_device = jax.tree.unflatten(structure, map(self._on_device, leaves))
            return _in_batches(functools.partial(self._jitted[function], on_device), inputs, size)

    def _on_device(self, leaf: Any) -> Any:
        key = id(leaf)
        if key not in self._resident and isinstance(leaf, np.ndarray):
            self._resident[key] = jax.device_put(leaf, may_alias=False)
            weakref.finalize(leaf, self._resident.pop, key, None)
        return self._resident.get(key, leaf)


def _count(inputs: PyTree) -> int:
    return len(jax.tree.leaves(inputs)[0])


def _in_batches(run: Callable[[PyTree], PyTree], inputs: PyTree, size: int) -> PyTree:
    """Pads the last batch with copies of the last example, and cuts their results off again."""
    count = _count(inputs)

    def batch(start: int) -> PyTree:
        rows = np.minimum(np.arange(start, start + size), count - 1)
        return jax.tree.map(lambda array: array[rows], inputs)

    def concatenate(*batches: Any) -> np.ndarray:
        return np.concatenate(list(map(np.asarray, batches)))[:count]

    return jax.tree.map(concatenate, *(run(batch(start)) for start in range(0, count, size)))
