"""Deciding how many steps to fuse into one dispatch."""

import itertools
import time
from collections.abc import Iterator

from ml_collections import ConfigDict

from haiku_models.hardware import hosts
from haiku_models.runs import profiling

# Signals, timed checkpoints and the progress bar wait for at most two dispatches.
_SECONDS_A_DISPATCH = 0.5
_MOST_GROWTH = 16


class Pacing:
    """Ends a dispatch wherever something is due, and otherwise keeps it to about half a second.

    Args:
      config: the jaxline config, whose intervals in steps are honoured exactly.
      validation_interval: steps between validations.
      last_step: where the run ends.
    """

    def __init__(self, config: ConfigDict, validation_interval: int, last_step: int) -> None:
        self._ratios = config.periodic_action_growth_ratios or ()
        self._state_intervals = [validation_interval]
        self._marks = last_step, *(profiling.window(config) or ())
        self._logging_intervals = []
        self._size = 1
        self._is_size_fixed = False
        self._under_way: dict[int, tuple[int, float]] = {}  # by last step: the length and the time
        self._last_end = 0.0
        self.logging_steps = 1
        """How many steps a logged training metric is the mean of."""
        if config.log_all_train_data:
            self._logging_intervals.append(1)
        elif (config.logging_interval_type or config.interval_type) == "steps":
            self.logging_steps = min(int(config.log_train_data_interval), 2**31 - 1)
            self._logging_intervals.append(self.logging_steps)
        saves_by_steps = (config.checkpoint_interval_type or config.interval_type) == "steps"
        if saves_by_steps and config.save_checkpoint_interval > 0:
            self._state_intervals.append(int(config.save_checkpoint_interval))

    def take_single_steps(self) -> None:
        """For a dispatch that waits for its batches. A longer one would delay the previous log."""
        self._is_size_fixed = True

    def begin(self, step: int) -> int:
        """Returns the step at which the dispatch that starts now, at `step`, should end."""
        logs = (_next_multiple(step, interval) for interval in self._logging_intervals)
        stop = min(step + self._size, *logs, *self._uses_of_state(step))
        self._under_way[stop] = stop - step, time.perf_counter()
        return stop

    def end(self, stop: int) -> None:
        """Sizes later dispatches by the time of the dispatch that has just reached `stop`."""
        if stop not in self._under_way:  # A checkpoint has brought the step.
            return
        steps, began = self._under_way.pop(stop)
        if self._is_size_fixed:
            return
        now = time.perf_counter()
        seconds = hosts.gathered(now - max(began, self._last_end))[0]
        self._last_end = now
        fitting = int(steps * _SECONDS_A_DISPATCH / max(seconds, 1e-9))
        self._size = max(1, min(fitting, _MOST_GROWTH * self._size))

    def needs_state(self, step: int) -> bool:
        """Whether more than logging is due, such as a validation or a checkpoint."""
        return step in self._uses_of_state(step - 1)

    def _uses_of_state(self, after: int) -> Iterator[int]:
        """Yields, for each action that needs the state, a next step at which the action is due."""
        yield from (_next_multiple(after, interval) for interval in self._state_intervals)
        powers = (10**exponent for exponent in range(len(str(after)) + 1))
        growth = (round(ratio * power) for power, ratio in itertools.product(powers, self._ratios))
        yield from (step for step in (*growth, *self._marks) if step > after)


def _next_multiple(step: int, interval: int) -> int:
    return step - step % interval + interval
