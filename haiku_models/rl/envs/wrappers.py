"""What is known of the wrappers around a Gymnasium environment."""

from collections.abc import Sequence
from typing import Any

from haiku_models.errors import UsageError, import_extra

_ATARI_STACK = 4
_KEYS = {"NormalizeObservation": "normalize_observations", "NormalizeReward": "normalize_rewards"}


def kinds_around(environment: Any) -> list[type]:
    """The classes of its wrappers, from the outside in."""
    found = []
    while isinstance(environment, import_extra("gymnasium", "rl").Wrapper):
        found.append(type(environment))
        environment = environment.env
    return found


def may_change_rewards(kinds: Sequence[type]) -> bool:
    """Whether any is not known to pass rewards on as they are."""
    gymnasium = import_extra("gymnasium", "rl")
    names = "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "FrameStackObservation"
    harmless = [getattr(gymnasium.wrappers, name) for name in names]
    harmless += [gymnasium.ObservationWrapper, gymnasium.ActionWrapper]
    return any(all(kind.step is not other.step for other in harmless) for kind in kinds)  # type: ignore[attr-defined]


def require_no_statistics(kinds: Sequence[type], name: str) -> None:
    """Each copy of an environment would keep its own, which no checkpoint or policy has."""
    known = import_extra("gymnasium.wrappers", "rl")
    used = [own for own in _KEYS if any(issubclass(kind, getattr(known, own)) for kind in kinds)]
    if used:
        flags = " ".join(f"--config.{_KEYS[own]}=True" for own in used)
        raise UsageError(
            f"env.name: {name} is wrapped in {' and '.join(used)}, whose statistics would be "
            f"neither saved nor frozen for evaluation. Take that off, and use {flags}, which is."
        )


def for_atari(environment: Any) -> Any:
    """The preprocessing of Mnih et al. (2015), around a game that skips no frames itself.

    That is up to 30 no-ops, 4 frames a step, 84 by 84 in grey, 4 of those stacked, and rewards
    clipped to -1 to 1. A lost life ends no episode, as Machado et al. (2018) advise.
    """
    import_extra("cv2", "atari")
    known = import_extra("gymnasium.wrappers", "rl")
    stacked = known.FrameStackObservation(known.AtariPreprocessing(environment), _ATARI_STACK)
    return known.ClipReward(stacked, -1, 1)
