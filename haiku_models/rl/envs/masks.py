"""Finding and checking the action masks that environments give. This imports no JAX."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from haiku_models.errors import UsageError
from haiku_models.rl.envs import containers
from haiku_models.rl.envs.containers import MASK_KEY


class MaskError(UsageError):
    """An action mask has the wrong size or values."""


def mask_parts(space: Any) -> list[int]:
    """The indices of an observation's parts that lie under a Dict's key "action_mask"."""
    return [index for index, (path, _) in enumerate(containers.parts(space)) if MASK_KEY in path]


def as_mask(given: Any, heads: Sequence[int], where: str) -> np.ndarray:
    """Reads a flag for each choice: in one array, or in one for each head."""
    is_by_head = isinstance(given, list | tuple) and len(given) and np.ndim(given[0])
    mask = np.concatenate([np.ravel(head) for head in given]) if is_by_head else np.ravel(given)
    if len(mask) != sum(heads) or mask.dtype.kind not in "biuf" or not np.all(mask**2 == mask):
        layout = f" ({' + '.join(map(str, heads))}, head by head)" if len(heads) > 1 else ""
        raise MaskError(
            f"{where}: expected an action mask of {sum(heads)} flags{layout}, true or 1 where a "
            f"choice is legal; got {given!r:.120}."
        )
    return mask.astype(bool)


def has_choice(mask: np.ndarray, heads: Sequence[int]) -> bool:
    """Whether a mask leaves every head a legal choice."""
    if len(heads) == 1:
        return bool(mask.any())
    return bool(np.logical_or.reduceat(mask, np.cumsum([0, *heads[:-1]])).all())
