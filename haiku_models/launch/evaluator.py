"""jaxline's `eval` mode: evaluating each checkpoint that a trainer writes, or has written."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

from jaxline import train as jaxline_train

from haiku_models import compat, hosts
from haiku_models.errors import UsageError
from haiku_models.launch.job import Job
from haiku_models.runs import identity, in_memory, metrics
from haiku_models.runs.checkpointer import DiskCheckpointer, Following, NoMoreCheckpoints
from haiku_models.runs.metrics import MetricsLog, Writer, section_of
from haiku_models.training import results
from haiku_models.training.experiment import Experiment

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


def evaluate_alone(job: Job, mode: str) -> dict[str, Any] | None:
    """Evaluates a run that is finished, or that another process trains.

    Returns what result.json would hold at the last checkpoint, but writes no such file.
    """
    folder, wait = job.folder, job.config.eval_wait_seconds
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
            if _needs_no_trainer(job):
                deadline = 0 if job.config.one_off_evaluate else deadline
                return
            logger.info("Waiting up to %g s for a trainer to start in %s.", wait, folder.path)
        while not folder.config.exists():
            if not more_expected():
                raise _nothing_to_evaluate(job)
            time.sleep(_POLL_SECONDS)
        if job.experiment is not None:
            folder.check_identity(job.identity)
        elif changed := identity.differences(folder.read_config()["identity"], job.identity):
            # jaxline's users often give an evaluator settings of its own.
            logger.warning("%s was trained otherwise: %s.", folder.path, "; ".join(changed[:5]))

    hosts.from_chief(find_run)
    with contextlib.closing(job.metrics_log()) as log:
        log.by_value = job.experiment is None
        last_step = follow(job, job.experiment, log, mode, more_expected)
    if last_step is None:
        raise _nothing_to_evaluate(job)
    if job.experiment is None:
        return None
    if job.experiment.should_run_step(last_step, job.config) and not folder.result.exists():
        logger.warning(
            "%s has not finished: these results are of its last checkpoint.", folder.path
        )
    return results.conclude(job.experiment, last_step).result


def follow(
    job: Job,
    experiment: Experiment | None,
    log: MetricsLog,
    mode: str,
    more_expected: Callable[[], bool],
) -> int | None:
    """Runs jaxline's evaluation loop while checkpoints come. Returns the last step, if any."""
    config = job.jaxline_config()
    factory = job.checkpointer_factory
    checkpointer: Any = (
        factory(config, mode)
        if factory
        else DiskCheckpointer(
            job.folder.checkpoints,
            config.max_checkpoints_to_keep,
            mode,
            in_memory_too=job.is_foreign_script,
        )
    )
    writer = _AnnouncingWriter(log, section_of(mode))

    if not (config.one_off_evaluate and config.eval_initial_weights):
        checkpointer = Following(checkpointer, more_expected, config.eval_initial_weights)
    with contextlib.suppress(NoMoreCheckpoints):
        jaxline_train.evaluate(
            job.constructor(experiment),
            config,
            checkpointer,
            writer,
            mode,
        )
    checkpointer.wait_for_checkpointing_to_finish()
    log.check()
    return writer.last_step


class _AnnouncingWriter(Writer):
    last_step: int | None = None

    def write_scalars(self, global_step: Any, scalars: Any) -> None:
        super().write_scalars(global_step, scalars)
        self.last_step = compat.host_step(global_step)
        shown = "  ".join(f"{k} {v:.5g}" for k, v in itertools.islice(metrics.numbers(scalars), 3))
        logger.info("evaluated step %d  %s", self.last_step, shown)


def _needs_no_trainer(job: Job) -> bool:
    """Whether a plain experiment has weights from elsewhere, or is to evaluate its first ones."""
    is_given = job.is_foreign_script and in_memory.given("latest") is not None
    has_weights = is_given or job.checkpointer_factory or job.config.eval_initial_weights
    return job.experiment is None and bool(has_weights)


def _nothing_to_evaluate(job: Job) -> UsageError:
    return UsageError(
        f"{job.folder.path}: has no checkpoint to evaluate, and no trainer. Give the flags that "
        "training had, or raise eval_wait_seconds if the trainer starts later."
    )
