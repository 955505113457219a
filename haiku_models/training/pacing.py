"""Deciding how many steps to fuse into one dispatch."""

import itertools

from ml_collections import ConfigDict

from haiku_models.runs import profiling

_SECONDS_A_DISPATCH = 0.5  # Signals, timed checkpoints and the progress bar wait at most this long.
_MOST_GROWTH = 16


class Pacing:
    """Ends a dispatch wherever something is due, and otherwise keeps it to about half a second.

    Args:
      config: the jaxline config, whose intervals in steps are honoured exactly.
      validation_interval: steps between validations.
      last_step: where the run ends.
    """

    def __init__(self, config: ConfigDict, validation_interval: int, last_step: int) -> None:
        self._last_step = last_step
        self._ratios = config.periodic_action_growth_ratios or ()
        self._intervals = [validation_interval]
        self._marks = profiling.window(config) or ()
        self._size = 1
        self.logging_steps = 1
        """How many steps a logged training metric is the mean of."""
        if config.log_all_train_data:
            self._intervals.append(1)
        elif (config.logging_interval_type or config.interval_type) == "steps":
            self.logging_steps = min(int(config.log_train_data_interval), 2**31 - 1)
            self._intervals.append(self.logging_steps)
        saves_by_steps = (config.checkpoint_interval_type or config.interval_type) == "steps"
        if saves_by_steps and config.save_checkpoint_interval > 0:
            self._intervals.append(int(config.save_checkpoint_interval))

    def next_stop(self, step: int) -> int:
        """Returns the step at which the dispatch that starts at `step` should end."""
        due = [step - step % interval + interval for interval in self._intervals]
        powers = (10**exponent for exponent in range(len(str(step)) + 1))
        growth = (round(ratio * power) for power, ratio in itertools.product(powers, self._ratios))
        marks = (*growth, *self._marks)
        return min(self._last_step, step + self._size, *due, *(s for s in marks if s > step))

    def record(self, steps: int, seconds: float) -> None:
        """Sizes later dispatches by how long this one took."""
        fitting = int(steps * _SECONDS_A_DISPATCH / max(seconds, 1e-9))
        self._size = max(1, min(fitting, _MOST_GROWTH * self._size))
