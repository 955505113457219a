"""jaxline's three modes."""

import contextlib
import contextvars
import queue
import re
import signal
import threading
from collections.abc import Callable
from typing import Any

from haiku_models import console
from haiku_models.config.flags import MODES
from haiku_models.errors import UsageError, check_choice
from haiku_models.hardware import hosts
from haiku_models.launch import evaluator, trainer
from haiku_models.launch.job import Job
from haiku_models.launch.stopping import StopRequest
from haiku_models.runs import identity
from haiku_models.runs.metrics import MetricsLog

_SAME_ON_ALL_HOSTS = ("training_steps", "log_train_data_interval", "save_checkpoint_interval")


def check_mode(mode: str, restart: bool) -> None:
    """Refuses an unknown mode. As in jaxline, any that starts with "eval_" evaluates."""
    if not re.fullmatch(r"eval_[\w.-]*", mode):
        check_choice("--jaxline_mode", mode, MODES)
    if restart and mode.startswith("eval"):
        raise UsageError("--restart starts training afresh, so it cannot go with an eval mode.")


def run(
    job: Job, mode: str = "train", *, restart: bool = False, stop: StopRequest | None = None
) -> dict[str, Any] | None:
    """Runs a job. Returns result.json's content, if its experiment has one."""
    check_mode(mode, restart)
    stop = stop or StopRequest()
    with contextlib.closing(job):
        _check_same_job(job)
        if mode.startswith("eval"):
            return evaluator.evaluate_alone(job, mode)
        if mode != "train" and hosts.count() > 1:
            raise UsageError(
                f"--jaxline_mode={mode}: two threads cannot keep several hosts in step. Use train, "
                "and if you need one, an evaluator beside it."
            )
        stop.before_exit = job.folder.lock.release
        with trainer.claimed_folder(job, restart) as log, stop.on_signals():
            if mode == "train":
                return trainer.train(job, log, stop)
            return _train_and_evaluate(job, log, stop)


def _check_same_job(job: Job) -> None:
    """Refuses hosts that were given other settings or data than the chief: they would hang."""
    local = job.identity | {key: job.config[key] for key in _SAME_ON_ALL_HOSTS}
    if job.experiment is not None:
        local["validation_interval"] = job.experiment.validation_interval
    chief, *others = hosts.gathered(local)
    for number, other in enumerate(others, 1):
        if different := identity.differences(chief, other):
            raise UsageError(
                f"Process {number} was launched otherwise than process 0 (there): "
                f"{'; '.join(different[:5])}. Give all of them the same command, files and data."
            )


def _train_and_evaluate(job: Job, log: MetricsLog, stop: StopRequest) -> dict[str, Any] | None:
    """Runs both in threads, and raises the first error of either without waiting for the other."""
    outcomes: queue.SimpleQueue[tuple[str, Any, BaseException | None]] = queue.SimpleQueue()
    has_ended = threading.Event()
    driver = job.driver.evaluator()

    def start(name: str, work: Callable[[], Any]) -> None:
        def report() -> None:
            try:
                outcomes.put((name, work(), None))
            except BaseException as error:
                outcomes.put((name, None, error))

        thread_name = console.WORKER_THREAD_PREFIX + name
        in_context = contextvars.copy_context().run  # so that the run's findings are gathered
        threading.Thread(target=in_context, args=(report,), name=thread_name, daemon=True).start()

    start("train", lambda: trainer.train(job, log, stop))
    start(
        "eval", lambda: evaluator.follow(job, driver, log, "eval", lambda: not has_ended.is_set())
    )
    returned: dict[str, Any] = {}
    try:
        while len(returned) < 2:
            name, returned[name], error = outcomes.get()
            if error is not None:
                raise error
            if name == "train":
                has_ended.set()
    finally:
        stop.set(stop.signal_number or signal.SIGTERM)
        has_ended.set()
    return returned["train"]
