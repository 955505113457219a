"""jaxline's `eval` mode: evaluating each checkpoint that a trainer writes, or has written."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

from jaxline import train as jaxline_train

from haiku_models.compat import patches
from haiku_models.errors import UsageError
from haiku_models.hardware import hosts
from haiku_models.launch.job import Driver, Job
from haiku_models.runs import identity, metrics
from haiku_models.runs.checkpointer import DiskCheckpointer, Following, NoMoreCheckpoints
from haiku_models.runs.metrics import MetricsLog, Writer, section_of
from haiku_models.training import results

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


def evaluate_alone(job: Job, mode: str) -> dict[str, Any] | None:
    """Evaluates a run that is finished, or that another process trains.

    Returns what result.json would hold at the last checkpoint, but writes no such file.
    """
    folder = job.folder
    driver = job.driver
    wait = job.config.eval_wait_seconds
    deadline = time.monotonic() + wait

    def more_expected() -> bool:
        nonlocal deadline
        if folder.has_trainer():
            deadline = time.monotonic() + wait
            return True
        return not folder.result.exists() and time.monotonic() < deadline

    def find_run() -> None:
        nonlocal deadline
        if not folder.config.exists():
            if _has_other_weights(job):
                if job.config.one_off_evaluate:
                    deadline = 0
                return
            logger.info("Waiting up to %g s for a trainer to start in %s.", wait, folder.path)
        while not folder.config.exists():
            if not more_expected():
                raise _nothing_to_evaluate(job)
            time.sleep(_POLL_SECONDS)
        if job.experiment is not None:
            folder.check_identity(job.identity)
        # jaxline's users often give an evaluator other settings than the trainer's.
        elif changed := identity.differences(folder.read_config()["identity"], job.identity):
            logger.warning("%s was trained otherwise: %s.", folder.location, "; ".join(changed[:5]))

    hosts.from_chief(find_run)
    with contextlib.closing(driver.metrics_log(folder, evaluates=True)) as log:
        last_step = follow(job, driver, log, mode, more_expected)
    if last_step is None:
        raise _nothing_to_evaluate(job)
    if job.experiment is None:
        return None
    if job.experiment.should_run_step(last_step, job.config) and not folder.result.exists():
        logger.warning(
            "%s has not finished: these results are of its last checkpoint.", folder.location
        )
    return results.explained(job.experiment, results.conclude(job.experiment, last_step))


def follow(
    job: Job, driver: Driver, log: MetricsLog, mode: str, more_expected: Callable[[], bool]
) -> int | None:
    """Runs jaxline's evaluation loop while checkpoints come. Returns the last step, if any."""
    config = job.jaxline_config()
    checkpointer: Any
    if job.checkpointer_factory:
        checkpointer = job.checkpointer_factory(config, mode)
    else:
        keep = config.max_checkpoints_to_keep
        checkpointer = DiskCheckpointer(
            job.folder.checkpoints, keep, mode, in_memory_too=driver.saves_in_memory_too
        )
    writer = _AnnouncingWriter(log, section_of(mode))

    if not (config.one_off_evaluate and config.eval_initial_weights):
        checkpointer = Following(checkpointer, more_expected, config.eval_initial_weights)
    with contextlib.suppress(NoMoreCheckpoints):
        jaxline_train.evaluate(driver.constructor(), config, checkpointer, writer, mode)
    checkpointer.wait_for_checkpointing_to_finish()
    log.check()
    return writer.last_step


class _AnnouncingWriter(Writer):
    last_step: int | None = None

    def write_scalars(self, global_step: Any, scalars: Any) -> None:
        super().write_scalars(global_step, scalars)
        self.last_step = patches.host_step(global_step)
        shown = "  ".join(f"{k} {v:.5g}" for k, v in itertools.islice(metrics.numbers(scalars), 3))
        logger.info("evaluated step %d  %s", self.last_step, shown)


def _has_other_weights(job: Job) -> bool:
    """Whether a plain experiment can be evaluated although its folder holds no run."""
    if job.experiment is not None:
        return False
    if job.driver.saves_in_memory_too and patches.memory_checkpoint("latest") is not None:
        return True
    return job.checkpointer_factory is not None or job.config.eval_initial_weights


def _nothing_to_evaluate(job: Job) -> UsageError:
    return UsageError(
        f"{job.folder.path}: has no checkpoint to evaluate, and no trainer. Give the flags that "
        "training had, or raise eval_wait_seconds if the trainer starts later."
    )
