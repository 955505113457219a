"""Recording a few steps with JAX's profiler."""

import logging
from pathlib import Path

import jax
from ml_collections import ConfigDict

logger = logging.getLogger(__name__)

_DEFAULT_START = 10
_DEFAULT_STEPS = 5


def window(config: ConfigDict) -> tuple[int, int] | None:
    """The steps at which recording starts and stops, if a profile is asked for."""
    start = config.get("profile_start")
    steps = config.get("profile_steps")
    if start is None and steps is None:
        return None
    start = _DEFAULT_START if start is None else start
    return start, start + (steps or _DEFAULT_STEPS)


class Profiler:
    """Records the config's `window` into `folder`, as it is told how many steps are done."""

    def __init__(self, config: ConfigDict, folder: Path) -> None:
        self._window = window(config)
        self._last_step = config.training_steps or 2**31
        self._folder = folder
        self._is_on = False

    def begin(self, step: int) -> None:
        """Call it before the first step of a launch."""
        if self._window and not step <= self._window[0] < self._last_step:
            logger.warning(
                "No profile is taken: profile_start is %d, and this launch takes steps %d to %d.",
                *(self._window[0], step, self._last_step),
            )
        self.after(step)

    def after(self, step: int) -> None:
        """Call it whenever the devices have finished some steps."""
        if self._window and step == self._window[0] < self._last_step and not self._is_on:
            jax.profiler.start_trace(self._folder, create_perfetto_trace=True)
            self._is_on = True
        elif self._window and step >= self._window[1]:
            self.close()

    def close(self) -> None:
        """Writes what has been recorded, if anything."""
        if self._is_on:
            self._is_on = False
            jax.profiler.stop_trace()
            logger.info("Wrote a profile to %s.", self._folder / "plugins" / "profile")
