"""Finding the pictures in an observation, the order of their axes, and any stacked frames.

Axes: T steps, K frames of a stack, H and W a picture's height and width, C channels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from haiku_models.rl.envs.containers import gym_spaces

Axes = tuple[int, ...]
"""The order of a picture's axes that puts its height and width first. The rest are channels."""

_LEAST_SIDE = 3
_LEAST_SIDE_OF_GREY_BYTES = 8
_LEAST_SIDE_OF_GREY = 32  # Smaller matrices are mostly tables of features.


class Stack(NamedTuple):
    """Frames along one axis of a part, oldest first. At each step they move up by one."""

    axis: int
    frames: int


def axes_of(part: Any, channels: str | None = None, stack: Stack | None = None) -> Axes | None:
    """Returns a picture's `Axes`, or None for another space. `channels` is "first" or "last"."""
    shape = part.shape
    if not isinstance(part, gym_spaces.Box) or not 2 <= len(shape) <= 4:
        return None
    if len(shape) == 2:
        least = _LEAST_SIDE_OF_GREY_BYTES if part.dtype == np.uint8 else _LEAST_SIDE_OF_GREY
        return (0, 1) if min(shape) >= least else None
    if channels is None and stack is not None and len(shape) == 3:
        channels = "last" if stack.axis else "first"
    is_first = _has_channels_first(shape[-3:]) if channels is None else channels == "first"
    order = (1, 2, 0) if is_first else (0, 1, 2)
    axes = order if len(shape) == 3 else (order[0] + 1, order[1] + 1, 0, order[2] + 1)
    return axes if min(shape[axes[0]], shape[axes[1]]) >= _LEAST_SIDE else None


def sides_of(parts: Sequence[Any], axes: Sequence[Axes | None]) -> list[int]:
    """The smaller of the height and the width, for each of the `parts` that is a picture."""
    pairs = zip(parts, axes, strict=True)
    return [min(part.shape[order[0]], part.shape[order[1]]) for part, order in pairs if order]


def as_grid(pictures: Any, axes: Axes) -> Any:
    """Maps pictures [B, ...] to [B, H, W, C]."""
    turned = pictures.transpose(0, *(axis + 1 for axis in axes))
    return turned.reshape(*turned.shape[:3], -1)


def stack_of(before: np.ndarray, after: np.ndarray) -> Stack | None:
    """Finds a stack in some steps' observations [T, ...] and their next observations."""
    if before.ndim < 4 or np.array_equal(before, after):
        return None
    for axis in (0, before.ndim - 2):
        size = before.shape[axis + 1]
        if before.ndim == 4 and size > min(before.shape[1:]):  # The picture may be scrolling.
            continue
        for frames in (count for count in range(size, 1, -1) if size % count == 0):
            stack = Stack(axis, frames)
            if np.array_equal(as_frames(before, stack)[:, 1:], as_frames(after, stack)[:, :-1]):
                return stack
    return None


def as_frames(stacks: Any, stack: Stack) -> Any:
    """Maps [T, ...] to [T, K, the numbers of a frame]."""
    return stacks.swapaxes(1, stack.axis + 1).reshape(len(stacks), stack.frames, -1)


def from_frames(frames: Any, stack: Stack, shape: tuple[int, ...]) -> Any:
    """The inverse of `as_frames`, for a part of that shape."""
    swapped = list(shape)
    swapped[0] = shape[stack.axis]
    swapped[stack.axis] = shape[0]
    return frames.reshape(len(frames), *swapped).swapaxes(1, stack.axis + 1)


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    leading, height, width = shape
    return 2 * leading <= min(height, width) or leading < height == width
