"""A wrapper that lets Gymnasium environments, as people write them, be stepped side by side."""

from typing import Any

import gymnasium
import numpy as np

from haiku_models.errors import UsageError

_API = (
    "reset(seed=None, options=None) returning observation and info, and step(action) returning "
    "observation, reward, terminated, truncated and info"
)


class Tidy(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives plain numbers and no info, which a vector environment may fail to merge."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        try:
            result = self.env.reset(**options)
        except TypeError as error:
            if "reset() got an unexpected keyword" not in str(error):
                raise
            result = None
        if not isinstance(result, tuple) or len(result) != 2:
            raise self._outdated()
        return result[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = self.env.step(within_bounds(self.action_space, action))
        if len(result) != 5:
            raise self._outdated()
        reward, terminated, truncated = (np.asarray(value).item() for value in result[1:4])
        return result[0], float(reward), bool(terminated), bool(truncated), {}

    def _outdated(self) -> UsageError:
        return UsageError(f"env.name: expected {type(self.unwrapped).__name__} to have {_API}.")


def within_bounds(space: Any, action: Any) -> Any:
    """Gives an action its space's dtype, and clips it: float32 may round a bound outwards."""
    action = np.asarray(action, space.dtype)
    return (
        action.clip(space.low, space.high)
        if isinstance(space, gymnasium.spaces.Box)
        else action[()]
    )
