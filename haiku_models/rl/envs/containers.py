"""The simple parts of a Dict or Tuple space, and of its values. Workers use this, so no JAX."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from haiku_models.errors import UsageError, import_extra, suggestion

if TYPE_CHECKING:
    from gymnasium import spaces as gym_spaces
else:
    gym_spaces = import_extra("gymnasium.spaces", "rl")

MASK_KEY = "action_mask"
Path = tuple[str | int, ...]
_SIMPLE = (gym_spaces.Box, gym_spaces.Discrete, gym_spaces.MultiDiscrete, gym_spaces.MultiBinary)


def parts(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields the simple spaces inside a space, each with the keys that lead to it."""
    if isinstance(space, gym_spaces.Dict | gym_spaces.Tuple):
        inner = (
            space.spaces.items() if isinstance(space, gym_spaces.Dict) else enumerate(space.spaces)
        )
        for key, part in inner:
            yield from parts(part, (*path, key))
    elif isinstance(space, _SIMPLE):
        yield path, space
    else:
        raise UsageError(
            f"{title(path)}: expected a Box, Discrete, MultiDiscrete or MultiBinary space, or a "
            f"Dict or Tuple of them; got {type(space).__name__}. Convert it with a wrapper"
            + (f", or leave it out with env.ignore={'.'.join(map(str, path))}." if path else ".")
        )


def assembled(space: Any, values: Iterator[Any]) -> Any:
    """Puts a value for each of the `parts` into the space's containers."""
    if isinstance(space, gym_spaces.Dict):
        return {key: assembled(part, values) for key, part in space.spaces.items()}
    if isinstance(space, gym_spaces.Tuple):
        return tuple(assembled(part, values) for part in space.spaces)
    return next(values)


def without(space: Any, names: Sequence[str]) -> Any:
    """Drops parts of a Dict space. "a.b" is the part "b" of the part "a"."""
    for name in names:
        kept = dict(space.spaces) if isinstance(space, gym_spaces.Dict) else {}
        key, _, inner = (name, "", "") if name in kept else name.partition(".")
        if key not in kept:
            raise UsageError(
                f"env.ignore: the observation has no part {key!r}. {suggestion(key, kept)}"
            )
        if inner:
            kept[key] = without(kept[key], [inner])
        else:
            del kept[key]
        space = gym_spaces.Dict(list(kept.items()))  # Given a dict, Gymnasium would sort the keys.
    return space


def at(value: Any, path: Path) -> Any:
    """Picks one part of a value."""
    for key in path:
        by_key = isinstance(value, Mapping) or isinstance(key, int)
        value = value[key] if by_key else getattr(value, str(key))
    return value


def shaped(array: Any, path: Path, shape: tuple[int, ...]) -> Any:
    """Gives a part of an environment's observation the shape that its space declares."""
    if array.shape == shape:
        return array
    if array.size != math.prod(shape):
        raise UsageError(
            f"{title(path)}: the environment declares shape {list(shape)}, but returns "
            f"{list(array.shape)}. Mend its observation_space."
        )
    return array.reshape(shape)


def joined(path: Path, unnamed: str) -> str:
    """Names a part's columns or port: by a Dict's keys, or else as `unnamed` with any indices."""
    return "_".join(map(str, path if path and isinstance(path[0], str) else (unnamed, *path)))


def title(path: Path) -> str:
    """Names a part in a message."""
    return f"observation{list(path) or ''}"


def entry(info: Any, key: str) -> Any:
    """Returns `info[key]`, or None. "a.b" may also stand for `info["a"]["b"]`."""
    if not isinstance(info, Mapping):
        return None
    outer, dot, inner = key.partition(".")
    return info.get(key) if key in info or not dot else entry(info.get(outer), inner)
