"""Makes any network's outputs monotone in some of its inputs, by construction.

The network sees only the other inputs, and gives the biases of a small second network on the
monotone inputs. The second has positive weights and rising activations, half of them convex and
half concave, so it can take any monotone shape (Runje and Shankaranarayana 2023).

Axes: B batch, D inputs, M monotone inputs, K ramps, E members, H hidden units, O outputs.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.errors import UsageError
from haiku_models.nets import mlp

NAME = "monotone"
WIDTH = 64
"""H. The inner network has this many outputs beyond the usual O."""
_KNOTS = np.linspace(-2.5, 2.5, 21)


class PositiveLinear(hk.Module):
    """E linear maps with positive weights and no bias, [E, B, D] to [E, B, O]."""

    def __init__(self, output_size: int, name: str) -> None:
        super().__init__(name=name)
        self._output_size = output_size

    def __call__(self, x: jax.Array) -> jax.Array:
        members, _, size = x.shape
        shape = members, size, self._output_size
        logs = hk.get_parameter("scale", shape, x.dtype, hk.initializers.RandomNormal(mean=-0.5))
        return jnp.matmul(x, jnp.exp(logs) / size)


class Monotone(hk.Module):
    """Maps standardised inputs [B, D] to [B, E, O].

    Args:
      inner: maps inputs [B, D] to [B, O + H], or to [B, E, O + H].
      input_signs: [D], 1 or -1 for an input with which the outputs rise or fall, and else 0.
      output_signs: [O], 1 for an output that does so, -1 for the opposite, and 0 for a free output.
      name: the module's name.
    """

    def __init__(
        self,
        inner: Callable[[jax.Array, bool], jax.Array],
        input_signs: Sequence[int],
        output_signs: Sequence[int],
        name: str = NAME,
    ) -> None:
        super().__init__(name=name)
        self._inner = inner
        self._input_signs = np.array(input_signs)
        self._output_signs = np.array(output_signs)

    def __call__(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        count = len(self._output_signs)
        places = np.flatnonzero(self._input_signs)
        free = self._inner(jnp.where(self._input_signs[None] == 0, inputs, 0), is_training)
        free = free.reshape(len(inputs), -1, count + WIDTH).swapaxes(0, 1)  # [E, B, O + H]
        rising = inputs[:, places, None] * self._input_signs[None, places, None].astype(free.dtype)
        knots = _KNOTS[None, None].astype(free.dtype)
        ramps = jnp.clip((rising - knots[..., :-1]) / np.diff(knots), 0, 1) - (knots[..., :-1] < 0)
        x = jnp.concatenate([rising, 2 * ramps], axis=-1).reshape(1, len(inputs), -1)  # [1, B, MK]
        x = jnp.broadcast_to(x, (len(free), *x.shape[1:]))
        x = _rising(PositiveLinear(WIDTH, "hidden_0")(x) + free[..., count:])
        bias = hk.get_parameter("b", (len(free), WIDTH), x.dtype, hk.initializers.RandomNormal())
        x += _rising(PositiveLinear(WIDTH, "hidden_1")(x) + bias[:, None])
        signs = self._output_signs[None, None].astype(x.dtype)
        outputs = free[..., :count] + signs * PositiveLinear(count, "output")(x) / 2
        if not signs.all():
            with hk.name_scope("free"):
                outputs += jnp.where(signs == 0, mlp.EnsembleLinear(count, name="output")(x), 0)
        return outputs.swapaxes(0, 1)


def around(
    build: Callable[..., Any],
    data_info: Mapping[str, Any],
    input_signs: Sequence[int],
    output_signs: Sequence[int],
) -> Monotone:
    """Wraps the model that `build` makes of a `data_info`, which gets `WIDTH` more outputs."""
    sizes = {
        key: len(output_signs) + WIDTH for key in ("num_outputs", "num_classes") if key in data_info
    }
    return Monotone(build(data_info={**data_info, **sizes}), input_signs, output_signs)


def require_among(modules: Iterable[str]) -> None:
    """Refuses a network in which no module is `Monotone`."""
    if not any(NAME in module.split("/") for module in modules):
        raise UsageError(
            "data.increasing and data.decreasing: this experiment's forward does not call "
            "self.task.build_model(), so nothing makes its outputs monotone. Call that."
        )


def _rising(x: jax.Array) -> jax.Array:
    """Neither half is ever flat, and both are monotone in floating point too."""
    convex, concave = jnp.split(x, 2, axis=-1)
    return jnp.concatenate(
        [jnp.maximum(convex, convex / 16), jnp.minimum(concave, concave / 16)], -1
    )
