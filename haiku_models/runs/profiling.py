"""Recording a few steps with JAX's profiler."""

import logging
from pathlib import Path

import jax
from ml_collections import ConfigDict

logger = logging.getLogger(__name__)

_USUAL_START, _USUAL_STEPS = 10, 5


def window(config: ConfigDict) -> tuple[int, int] | None:
    """How many steps are done when recording starts and when it stops, if it is asked for."""
    start, steps = config.get("profile_start"), config.get("profile_steps")
    if start is None and steps is None:
        return None
    start = _USUAL_START if start is None else start
    return start, start + (steps or _USUAL_STEPS)


class Profiler:
    """Records the config's `window` into `folder`, as it is told how many steps are done."""

    def __init__(self, config: ConfigDict, folder: Path) -> None:
        self._window, self._last_step = window(config), config.training_steps or 2**31
        self._folder, self._is_on = folder, False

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
