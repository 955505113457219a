"""What hosts must do at the same step, though only one may see the reason: stop, or save."""

import time

from haiku_models.errors import UsageError
from haiku_models.hardware import hosts
from haiku_models.launch.job import Job
from haiku_models.launch.stopping import StopRequest
from haiku_models.runs import identity

_SECONDS_BETWEEN_TALKS = 0.25
_ALSO_THE_SAME = ("training_steps", "log_train_data_interval", "save_checkpoint_interval")


def check_same_job(job: Job) -> None:
    """Refuses hosts that were given other settings or data than the chief: they would hang."""
    own = job.identity | {key: job.config[key] for key in _ALSO_THE_SAME}
    if job.experiment is not None:
        own["validation_interval"] = job.experiment.validation_interval
    chiefs, *others = hosts.gathered(own) if hosts.count() > 1 else [own]
    for number, other in enumerate(others, 1):
        if different := identity.differences(chiefs, other):
            raise UsageError(
                f"Process {number} was launched otherwise than process 0 (there): "
                f"{'; '.join(different[:5])}. Give all of them the same command, files and data."
            )


class Agreement:
    """Has the hosts talk a few times a second, at steps that the chief picks.

    Args:
      stop: is set on every host, once it is on any.
      save_seconds: between saves, by the chief's clock; None if jaxline does the timing.
    """

    def __init__(self, stop: StopRequest, save_seconds: float | None) -> None:
        self._stop, self._save_seconds = stop, save_seconds
        self._saved = self._talked = time.monotonic()
        self._last_step = self._next_step = 0

    def at(self, step: int) -> tuple[bool, bool]:
        """Returns whether to stop after this step, and whether to save."""
        if hosts.count() == 1:
            return self._stop.signal_number is not None, False
        if step < self._next_step:
            return False, False
        now, taken = time.monotonic(), step - self._last_step if self._next_step else 1
        ahead = min(int(taken * _SECONDS_BETWEEN_TALKS / max(now - self._talked, 1e-6)), 2 * taken)
        is_due = self._save_seconds is not None and now - self._saved >= self._save_seconds
        each = hosts.gathered([self._stop.signal_number, is_due, step + ahead])
        _, is_due, self._next_step = each[0]
        self._last_step, self._talked, self._saved = step, now, now if is_due else self._saved
        if number := next((number for number, *_ in each if number), None):
            self._stop.set(number)
        return number is not None, is_due
