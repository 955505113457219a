"""Generated clips whose class is the direction of motion, which no single frame shows."""

import numpy as np

DIRECTIONS = ("down", "left", "right", "up")
_STEPS = ((1, 0), (0, -1), (0, 1), (-1, 0))


def clips(
    count: int = 1200, frames: int = 16, side: int = 32, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Returns uint8 clips [count, frames, side, side, 3], and indices into `DIRECTIONS`.

    A patterned square moves over a patterned ground. It starts anywhere, and comes back in where it
    leaves, so at every moment all places are equally likely for all classes.
    """
    rng = np.random.default_rng(seed)
    labels, made = rng.integers(0, len(DIRECTIONS), count), []
    for label in labels:
        ground, square = (
            rng.integers(0, 256, (2, side // 4, side // 4, 3)).repeat(4, 1).repeat(4, 2)
        )
        size, speed = rng.integers(side // 4, side // 2 + 1), rng.integers(1, 3)
        is_inside = (np.indices((side, side, 1)).max(axis=0) < size).astype(int)
        places = rng.integers(0, side, 2) + np.outer(np.arange(frames) * speed, _STEPS[label])
        layers = np.concatenate([square, is_inside], axis=-1)
        moved = np.stack([np.roll(layers, tuple(place), (0, 1)) for place in places])
        made.append(np.where(moved[..., 3:], moved[..., :3], ground[None] // 2).astype(np.uint8))
    return np.stack(made), labels
