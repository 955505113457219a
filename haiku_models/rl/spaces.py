"""Gymnasium's spaces: their parts, their stored form, and what a network is given for a value.

An observation is held as a list with an array for each of its space's `parts`, whatever containers
the environment uses. `...` stands for any leading axes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.errors import UsageError, import_extra

if TYPE_CHECKING:
    from gymnasium import spaces as kinds
else:
    kinds = import_extra("gymnasium.spaces", "rl")

Observation = list[Any]
MAX_FEATURES = 1_000_000
_SIMPLE = (kinds.Box, kinds.Discrete, kinds.MultiDiscrete, kinds.MultiBinary)


def parts(space: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields the simple spaces inside a space, each with the keys that lead to it."""
    if isinstance(space, kinds.Dict | kinds.Tuple):
        inner = space.spaces.items() if isinstance(space, kinds.Dict) else enumerate(space.spaces)
        for key, part in inner:
            yield from parts(part, (*path, key))
    elif isinstance(space, _SIMPLE):
        yield path, space
    else:
        raise UsageError(
            f"observation{list(path) or ''}: expected a Box, Discrete, MultiDiscrete or "
            f"MultiBinary space, or a Dict or Tuple of them; got {type(space).__name__}. Convert "
            "it with a wrapper."
        )


def dtype_of(part: Any) -> np.dtype:
    """The dtype in which a simple space's values are kept."""
    if not isinstance(part, kinds.Box):
        return np.dtype(np.int32)
    return np.dtype(np.uint8) if part.dtype == np.uint8 else jax.dtypes.canonicalize_dtype(float)


def split(space: Any, value: Any, leading: tuple[int, ...] = ()) -> Observation:
    """Turns an environment's own observation, with `leading` axes, into a list of arrays."""
    arrays = []
    for path, part in parts(space):
        item = value
        for key in path:
            by_key = isinstance(item, Mapping) or isinstance(key, int)
            item = item[key] if by_key else getattr(item, key)
        item = item if isinstance(item, jax.Array) else np.array(item)
        if item.size != math.prod((*leading, *part.shape)):
            raise UsageError(
                f"observation{list(path) or ''}: the environment declares shape "
                f"{list(part.shape)}, but returns {list(item.shape[len(leading) :])}. Mend its "
                "observation_space."
            )
        arrays.append(item.reshape((*leading, *part.shape)).astype(dtype_of(part)))
    return arrays


def preprocess(space: Any, values: Any) -> Any:
    """Maps values [B, ...] to what an approximator's function takes, in the same containers."""
    if isinstance(space, kinds.Dict):
        return {key: preprocess(part, values[key]) for key, part in space.spaces.items()}
    if isinstance(space, kinds.Tuple):
        return tuple(preprocess(*pair) for pair in zip(space.spaces, values, strict=True))
    values = jnp.asarray(values)
    if isinstance(space, kinds.Discrete):
        return jax.nn.one_hot(values - int(space.start), int(space.n))
    if isinstance(space, kinds.MultiDiscrete):
        flat = values.reshape(len(values), -1) - space.start.reshape(1, -1)
        return [jax.nn.one_hot(flat[:, i], int(size)) for i, size in enumerate(space.nvec.flat)]
    values = values.astype(float)
    if isinstance(space, kinds.Box) and np.isfinite([space.low, space.high]).any():
        return jnp.clip(values, *(x[None].astype(values.dtype) for x in (space.low, space.high)))
    return values


def features(space: Any, observation: Sequence[Any]) -> jax.Array:
    """Maps an observation [B, ...] to one array: a grid [B, H, W, C] if it is one, else [B, D].

    Values are not clipped, as many environments leave the bounds that they declare.
    """
    blocks = []
    for (_, part), values in zip(parts(space), observation, strict=True):
        if isinstance(part, kinds.Box):
            blocks.append(
                values.astype(float) / (_byte_range(part) if part.dtype == np.uint8 else 1)
            )
        else:
            blocks += jax.tree.leaves(preprocess(part, values))
    if len(blocks) == 1 and blocks[0].ndim == 4:
        return blocks[0]
    return jnp.concatenate([block.reshape(len(block), -1) for block in blocks], axis=1)


def _byte_range(part: Any) -> int:
    return max(int(part.high.max()), 1)


def blank(space: Any, *leading: int) -> Observation:
    """An observation of zeros."""
    return [jnp.zeros((*leading, *part.shape), dtype_of(part)) for _, part in parts(space)]


def feature_space(space: Any) -> Any:
    """The unbounded Box that `features` maps into."""
    shape = jax.eval_shape(lambda: features(space, blank(space, 1))).shape[1:]
    if not 0 < math.prod(shape) <= MAX_FEATURES:
        raise UsageError(
            f"observation: expected 1 to {MAX_FEATURES:,} numbers once categories are one-hot, got "
            f"{math.prod(shape):,}. Shrink it with a wrapper."
        )
    return kinds.Box(-np.inf, np.inf, shape)


def to_json(space: Any) -> dict[str, Any]:
    """Returns plain data that `from_json` reads back."""
    if isinstance(space, kinds.Dict):
        return {"dict": [[key, to_json(part)] for key, part in space.spaces.items()]}
    if isinstance(space, kinds.Tuple):
        return {"tuple": [to_json(part) for part in space.spaces]}
    if isinstance(space, kinds.Discrete):
        return {"discrete": int(space.n), "start": int(space.start)}
    if isinstance(space, kinds.MultiDiscrete):
        return {"multi_discrete": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, kinds.MultiBinary):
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
        return kinds.Dict([(key, from_json(part)) for key, part in stored["dict"]])
    if "tuple" in stored:
        return kinds.Tuple(map(from_json, stored["tuple"]))
    if "discrete" in stored:
        return kinds.Discrete(stored["discrete"], start=stored["start"])
    if "multi_discrete" in stored:
        return kinds.MultiDiscrete(stored["multi_discrete"], start=stored["start"])
    if "multi_binary" in stored:
        return kinds.MultiBinary(stored["multi_binary"])
    shape, dtype = tuple(stored["box"]), np.dtype(stored["dtype"])
    low, high = (np.resize(np.array(stored[key], np.float64), shape) for key in ("low", "high"))
    if dtype.kind != "f":  # float64 rounds the widest integers upwards.
        low, high = (np.clip(bound, -(2**62), 2**62) for bound in (low, high))
    return kinds.Box(low.astype(dtype), high.astype(dtype), shape, dtype.type)
