"""Gymnasium's spaces: their stored form, and what a network is given for a value.

An observation is held as a list with an array for each of its space's `parts`, whatever containers
the environment uses. `...` stands for any leading axes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.rl.envs import containers
from haiku_models.rl.envs.containers import gym_spaces, parts

Observation = list[Any]


def dtype_of(part: Any) -> np.dtype:
    """The dtype in which a simple space's values are kept."""
    if not isinstance(part, gym_spaces.Box):
        return np.dtype(np.int32)
    return np.dtype(np.uint8) if part.dtype == np.uint8 else jax.dtypes.canonicalize_dtype(float)


def split(space: Any, value: Any) -> Observation:
    """Turns an observation as the environment gives it, in NumPy or JAX, into a list of arrays."""
    arrays = []
    for path, part in parts(space):
        item = containers.at(value, path)
        item = item if isinstance(item, jax.Array) else np.asarray(item)
        arrays.append(containers.shaped(item, path, part.shape).astype(dtype_of(part)))
    return arrays


def preprocess(space: Any, values: Any) -> Any:
    """Maps values [B, ...] to what an approximator's function takes, in the same containers."""
    if isinstance(space, gym_spaces.Dict):
        return {key: preprocess(part, values[key]) for key, part in space.spaces.items()}
    if isinstance(space, gym_spaces.Tuple):
        return tuple(preprocess(*pair) for pair in zip(space.spaces, values, strict=True))
    values = jnp.asarray(values)
    if isinstance(space, gym_spaces.Discrete):
        return jax.nn.one_hot(values - int(space.start), int(space.n))
    if isinstance(space, gym_spaces.MultiDiscrete):
        flat = values.reshape(len(values), -1) - space.start.reshape(1, -1)
        return [jax.nn.one_hot(flat[:, i], int(size)) for i, size in enumerate(space.nvec.flat)]
    values = values.astype(float)
    if isinstance(space, gym_spaces.Box) and np.isfinite([space.low, space.high]).any():
        return jnp.clip(values, *(x[None].astype(values.dtype) for x in (space.low, space.high)))
    return values


def floats(part: Any, values: Any) -> Any:
    """Returns a Box's values as floats, with bytes scaled to 0 to 1. Nothing is clipped."""
    return values.astype(float) / (max(int(part.high.max()), 1) if part.dtype == np.uint8 else 1)


def features(space: Any, observation: Sequence[Any]) -> jax.Array:
    """Maps an observation [B, ...] to one array [B, D]."""
    blocks = []
    for (_, part), values in zip(parts(space), observation, strict=True):
        if isinstance(part, gym_spaces.Box):
            blocks.append(floats(part, values))
        else:
            blocks += jax.tree.leaves(preprocess(part, values))
    return jnp.concatenate([block.reshape(len(block), -1) for block in blocks], axis=1)


def to_json(space: Any) -> dict[str, Any]:
    """Returns plain data that `from_json` reads back."""
    if isinstance(space, gym_spaces.Dict):
        return {"dict": [[key, to_json(part)] for key, part in space.spaces.items()]}
    if isinstance(space, gym_spaces.Tuple):
        return {"tuple": [to_json(part) for part in space.spaces]}
    if isinstance(space, gym_spaces.Discrete):
        return {"discrete": int(space.n), "start": int(space.start)}
    if isinstance(space, gym_spaces.MultiDiscrete):
        return {"multi_discrete": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, gym_spaces.MultiBinary):
        return {"multi_binary": np.asarray(space.n).tolist()}
    # As text, since JSON has no infinity; and as one entry if all are the same, as an image's are.
    low, high = (
        [repr(float(x)) for x in (bound.flat[:1] if len(np.unique(bound)) == 1 else bound.flat)]
        for bound in (space.low, space.high)
    )
    return {"box": list(space.shape), "dtype": space.dtype.name, "low": low, "high": high}


def from_json(stored: Mapping[str, Any]) -> Any:
    """Rebuilds the space that `to_json` described."""
    if "dict" in stored:
        return gym_spaces.Dict([(key, from_json(part)) for key, part in stored["dict"]])
    if "tuple" in stored:
        return gym_spaces.Tuple(map(from_json, stored["tuple"]))
    if "discrete" in stored:
        return gym_spaces.Discrete(stored["discrete"], start=stored["start"])
    if "multi_discrete" in stored:
        return gym_spaces.MultiDiscrete(stored["multi_discrete"], start=stored["start"])
    if "multi_binary" in stored:
        return gym_spaces.MultiBinary(stored["multi_binary"])
    shape = tuple(stored["box"])
    dtype = np.dtype(stored["dtype"])
    low, high = (np.resize(np.array(stored[key], np.float64), shape) for key in ("low", "high"))
    if dtype.kind != "f":  # float64 rounds the widest integers upwards.
        low, high = np.clip([low, high], -(2**62), 2**62)
    return gym_spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), shape, dtype.type)
