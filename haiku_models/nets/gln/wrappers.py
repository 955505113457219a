"""Modules that change what a GLN takes or returns. They nest in either order."""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from haiku_models.nets.gln.network import Update


class _Wrapper(hk.Module):
    def __init__(self, network_factory: Callable[[], Any], name: str) -> None:
        super().__init__(name=name)
        self._network = network_factory()
        self.output_sizes: tuple[int, ...] = self._network.output_sizes
        self.num_heads: int | None = self._network.num_heads


class LastNeuronAggregator(_Wrapper):
    """Keeps only the last neuron's prediction and loss; every neuron still learns."""

    def __init__(self, network_factory: Callable[[], Any], name: str = "last_neuron") -> None:
        super().__init__(network_factory, name)
        if self.output_sizes[-1] != 1:
            raise ValueError(
                f"output_sizes: expected a last layer of one neuron, got {self.output_sizes}."
            )
        self._neuron_axis = 0 if self.num_heads is None else 1

    def inference(self, *args: Any, **kwargs: Any) -> jax.Array:
        """The network's `inference`, without the neuron axis."""
        return _last(self._network.inference(*args, **kwargs), self._neuron_axis)

    def update(self, *args: Any, **kwargs: Any) -> Update:
        """The network's `update`, without the neuron axis."""
        params, predictions, losses = self._network.update(*args, **kwargs)
        return params, _last(predictions, self._neuron_axis), losses[..., -1]

    def batch_update(self, *args: Any, **kwargs: Any) -> Update:
        """The network's `batch_update`, without the neuron axis."""
        params, predictions, losses = self._network.batch_update(*args, **kwargs)
        return params, _last(predictions, self._neuron_axis + 1), losses[..., -1]


class ConstantInputSigma(_Wrapper):
    """Lets a Gaussian GLN take plain inputs [d], by pairing each with a constant variance."""

    def __init__(
        self,
        network_factory: Callable[[], Any],
        input_sigma_sq: float,
        name: str = "constant_input_sigma",
    ) -> None:
        super().__init__(network_factory, name)
        self._input_sigma_sq = input_sigma_sq

    def inference(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        """The network's `inference`, on inputs [d]."""
        return self._network.inference(self._paired(inputs), *args, **kwargs)

    def update(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> Update:
        """The network's `update`, on inputs [d]."""
        return self._network.update(self._paired(inputs), *args, **kwargs)

    def batch_update(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> Update:
        """The network's `batch_update`, on inputs [B, d]."""
        return self._network.batch_update(self._paired(inputs), *args, **kwargs)

    def _paired(self, inputs: jax.Array) -> jax.Array:
        variances = jnp.full_like(inputs, self._input_sigma_sq, jnp.result_type(inputs, float))
        return jnp.stack([inputs, variances], axis=-1)


def _last(array: jax.Array, axis: int) -> jax.Array:
    return jax.lax.index_in_dim(array, array.shape[axis] - 1, axis, keepdims=False)
