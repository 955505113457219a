"""jaxline's `train` mode, with a run folder around it."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from jaxline import train as jaxline_train

from haiku_models import hosts
from haiku_models.errors import DivergedError
from haiku_models.launch.agreement import Agreement
from haiku_models.launch.job import Job
from haiku_models.launch.stopping import StopRequest
from haiku_models.runs import environment, files, predictions, profiling
from haiku_models.runs.checkpointer import DiskCheckpointer
from haiku_models.runs.metrics import MetricsLog, Writer
from haiku_models.runs.progress import Progress
from haiku_models.training import results, selection
from haiku_models.training.experiment import Experiment
from haiku_models.training.selection import Best

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def claimed_folder(job: Job, restart: bool) -> Iterator[MetricsLog]:
    """Takes the job's folder for training, unless it holds another run, and describes the run."""
    folder = job.folder

    def claim() -> None:
        if job.experiment is not None and (restart or not folder.is_run()):
            job.experiment.selection.check_direction()
        stack.enter_context(folder.locked())
        folder.claim(job.config, job.identity, restart=restart)
        described = environment.describe(job.devices, job.data_fingerprint)
        files.write_json(folder.environment, described)
        if job.experiment is not None and (fitted := job.experiment.preprocessing()) is not None:
            files.write_json(folder.preprocessing, fitted)

    with contextlib.ExitStack() as stack:
        hosts.from_chief(claim)
        yield stack.enter_context(contextlib.closing(job.metrics_log()))


def train(job: Job, log: MetricsLog, stop: StopRequest) -> dict[str, Any] | None:
    """Trains, or resumes, to the end. Returns result.json's content, if the experiment has one."""
    config, experiment = job.jaxline_config(), job.experiment
    own_checkpointer = _Checkpointer(job, log)
    profiler = profiling.Profiler(config, job.folder.tensorboard)
    factory = job.checkpointer_factory
    checkpointer = factory(config, "train") if factory else own_checkpointer
    agreement, first_step = Agreement(stop, job.agreed_save_seconds), 0
    # Asked for once: jaxline's checkpointers give each thread its own, and another hears a stop.
    state = checkpointer.get_experiment_state("latest")
    is_foreign = not isinstance(checkpointer, DiskCheckpointer)

    def last_step() -> int:
        return int(state.global_step)

    def saved(step: int) -> str:
        checkpointer.wait_for_checkpointing_to_finish()
        if is_foreign:
            return f"Step {step:,} was left to the script's own checkpointer_factory."
        is_there = step and (
            factory or own_checkpointer.series("latest").steps() or not hosts.is_chief()
        )
        where = f"Step {step:,} is saved in {job.folder.path}" if is_there else "No step was taken"
        return f"{where}: the same command, without --restart, resumes."

    def if_nothing_is_new() -> str | None:
        return saved(first_step) if last_step() == first_step else None

    def save() -> str:
        checkpointer.save("latest")
        return saved(last_step())

    def begin(step: int) -> None:
        nonlocal first_step
        log.cut_back(step, keep_tests=experiment is None)
        if hosts.is_chief() and (experiment is None or experiment.should_run_step(step, config)):
            for stale in (job.folder.result, job.folder.test_predictions, job.folder.illustrations):
                stale.unlink(missing_ok=True)
        logger.info("%s", _opening(job, step))
        first_step = step
        stop.allow(if_nothing_is_new)  # The first step is mostly compiling.
        profiler.begin(step)

    def after_steps(step: int) -> None:
        stop.allow(if_nothing_is_new)
        log.check()
        own_checkpointer.check()
        progress.show(step)
        profiler.after(step)
        must_stop, must_save = agreement.at(step)
        if must_stop:
            raise stop.error(save())
        if must_save:
            checkpointer.save("latest")

    # Several hosts can only save together, and a script's own checkpointer only from this thread.
    if experiment is not None and hosts.count() == 1 and not is_foreign:
        experiment.while_validating = lambda: stop.allowing(save)
    cls = job.constructor(experiment, own_checkpointer.follows)
    hooks = (_Hooks(begin, after_steps),)
    try:
        with Progress(config.training_steps, log) as progress, contextlib.closing(profiler):
            jaxline_train.train(cls, config, checkpointer, Writer(log, "train"), hooks)
    except DivergedError as error:
        from haiku_models.launch import divergence  # It brings the battery, which few runs need.

        stop.allow(lambda error=error: str(error))  # type: ignore[misc]
        raise divergence.explained(error, job, checkpointer, stop) from None
    finally:  # Even after a crash, the last good checkpoint may still be on its way to the disk.
        checkpointer.wait_for_checkpointing_to_finish()
    stop.allow(lambda: saved(last_step()))
    log.check()
    return experiment and _conclude(job, experiment, last_step(), own_checkpointer, log)


def _conclude(
    job: Job, experiment: Experiment, step: int, checkpointer: "_Checkpointer", log: MetricsLog
) -> dict[str, Any]:
    outcome = results.conclude(experiment, step)
    predicted = experiment.test_predictions(outcome.bests)
    if hosts.is_chief():
        job.folder.lock.check()
        checkpointer.save_best(outcome.bests)
        for row in outcome.closing_rows:
            log.write(step, row)
        if outcome.closing_seeds and len(outcome.bests) > 1:
            log.write_seeds(step, outcome.closing_seeds)
        log.check()
        if predicted is not None:
            with files.replacing(job.folder.test_predictions) as file:
                predictions.write_csv(file, predicted)
        checkpointer.wait_for_checkpointing_to_finish()
        files.write_json(job.folder.result, outcome.result)  # Last: it says the run is complete.
    return outcome.result


class _Checkpointer(DiskCheckpointer):
    """Never gets ahead of the log, and also writes the best weights for `predict` to load."""

    def __init__(self, job: Job, log: MetricsLog) -> None:
        keep = job.config.max_checkpoints_to_keep
        super().__init__(job.folder.checkpoints, keep, in_memory_too=job.is_foreign_script)
        self._job, self._log = job, log
        self.follows: list[Any] = []
        """Periodic actions that may still be logging in the background."""

    def save(self, ckpt_series: str) -> None:
        experiment = self._job.experiment
        for action in self.follows:
            action.wait_to_finish()
        self._log.sync()
        self._job.folder.lock.check()
        if experiment:
            experiment.check_state(self.get_experiment_state(ckpt_series).global_step)
        super().save(ckpt_series)
        # A finished run's best may be from its very last step, which its selection does not hold.
        if experiment and experiment.selection.best and not self._job.folder.result.exists():
            self.save_best(experiment.selection.best)

    def restore(self, ckpt_series: str) -> None:
        super().restore(ckpt_series)
        if self._job.experiment and self._job.experiment.is_amid_a_step:
            self.series(ckpt_series).outdate()

    def save_best(self, bests: list[Best]) -> None:
        # Patience is left out: it would make the content depend on when the save happened.
        stored = selection.to_nested([best._replace(stale=0) for best in bests])
        if hosts.is_chief():
            self.series("best").save(max(best.step for best in bests), stored)


class _Hooks:
    """Stands among jaxline's periodic actions, to hear of the first step and of each later one."""

    def __init__(self, begin: Callable[[int], None], after_steps: Callable[[int], None]) -> None:
        self._begin, self._after_steps = begin, after_steps

    def update_time(self, t: float, step: int) -> None:
        self._begin(step)

    def __call__(self, t: float, step: int, scalar_outputs: Any) -> None:
        self._after_steps(step)

    def wait_to_finish(self) -> None:
        """Nothing here runs in the background."""


def _opening(job: Job, step: int) -> str:
    """Says what is about to happen, from `step` on."""
    experiment, total, where = job.experiment, job.config.training_steps, job.folder.path
    if experiment is not None and experiment.selection.all_stopped:
        return (
            f"{where} stopped early at step {step:,}, so there is nothing to train. To go further, "
            "raise early_stopping_patience, which starts a new run."
        )
    if total is None:  # Then the experiment's own `should_run_step` ends it.
        return f"Resuming {where} at step {step:,}." if step else f"Training {where}."
    if step >= total:
        return f"{where} has already trained for {step:,} steps. --restart starts it afresh."
    text = f"Resuming {where} at step {step:,} of" if step else f"Training {where} for"
    text += f" {total:,} steps"
    if experiment is None:
        return text + "."
    text += f" of batch {experiment.config.batch_size:,} on {experiment.devices}."
    if experiment.horizon != total and experiment.config.optimizer.schedule != "constant":
        text += f" The learning rate's schedule keeps its horizon, step {experiment.horizon:,}"
        if experiment.horizon > total:
            return text + "."
        if experiment.config.optimizer.final_fraction:
            return text + ", and stays at its final value after that."
        text += ", and is 0 after that, so nothing more is learned. To learn for longer, --restart."
    return text
