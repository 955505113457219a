"""What an experiment's two pure functions, `init` and `update`, take and return."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

AXIS = "i"
"""The name of the device axis. Nets name no axis: the harness hands them this one."""

PyTree = Any
Metrics = Mapping[str, Any]


class IfAny(NamedTuple):
    """A metric that only some steps have. It is averaged over those steps, if there are any."""

    value: jax.Array
    is_present: jax.Array


class State(NamedTuple):
    """Everything that training changes.

    Attributes:
      shared: the same on every device, such as parameters and optimiser state.
      rows: leaves with one entry for each row of the batch, such as a recurrent memory. `init`
        returns all `batch_size` rows; `update` sees this device's.
    """

    shared: PyTree
    rows: PyTree = None


class Weights(NamedTuple):
    """What a model needs to predict: Haiku parameters and state, as nested dicts."""

    params: PyTree
    state: PyTree


class Context(NamedTuple):
    """What `update` may know besides its state and batch. None of it depends on the device count.

    Attributes:
      step: how many updates came before this one.
      key: this seed's key for this step, the same on every device. For noise that differs between
        examples, fold in their `rows`, as `nets.row_dropout` does.
      rows: [rows on this device], the place of each in the global batch.
      hyper: the experiment's `hyperparameters`, as traced scalars.
    """

    step: jax.Array
    key: jax.Array
    rows: jax.Array
    hyper: Mapping[str, jax.Array]

    def mean(self, values: jax.Array) -> jax.Array:
        """The mean of `values` over all its entries on all devices."""
        return device_mean(jnp.mean(values))


def device_mean(tree: PyTree) -> PyTree:
    """`pmean` over the devices. On one device it is skipped, as XLA would still copy and wait."""
    return jax.lax.pmean(tree, AXIS) if jax.lax.axis_size(AXIS) > 1 else tree
