"""jaxline's `train` mode, with a run folder around it."""

import contextlib
import importlib.metadata
import logging
import os
import platform
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxline import train as jaxline_train

from haiku_models import findings
from haiku_models.errors import DivergedError
from haiku_models.hardware import hosts
from haiku_models.launch.callbacks import Listeners
from haiku_models.launch.job import Job
from haiku_models.launch.saving import RunCheckpointer
from haiku_models.launch.stopping import Agreement, StopRequest
from haiku_models.rl.envs import watchdog
from haiku_models.runs import files, predictions, profiling, trust
from haiku_models.runs.checkpointer import DiskCheckpointer
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.metrics import MetricsLog, Writer
from haiku_models.runs.progress import Progress
from haiku_models.training import results
from haiku_models.training.experiment import Experiment
from haiku_models.training.selection import Selection

logger = logging.getLogger(__name__)

_PACKAGES = (
    *("haiku-models", "jax", "jaxlib", "dm-haiku", "jaxline", "optax", "orbax-checkpoint"),
    *("numpy", "pandas", "scikit-learn"),
)


@contextlib.contextmanager
def claimed_folder(job: Job, restart: bool) -> Iterator[MetricsLog]:
    """Takes the job's folder for training, unless it holds another run, and describes the run."""
    folder = job.folder
    driver = job.driver
    experiment = job.experiment

    def claim() -> None:
        if experiment is not None and (restart or not folder.is_run()):
            Selection.from_config(experiment.config).check_direction()
            experiment.task.check_new_run()
        stack.enter_context(folder.locked())
        folder.claim(job.config, job.identity, restart=restart)
        if experiment is not None and (fitted := experiment.task.preprocessing()) is not None:
            files.write_json(folder.preprocessing, fitted)
        if experiment is not None and (history := experiment.task.history()) is not None:
            files.write_arrays(folder.history, history)
        described = _describe_machine(driver.devices, driver.data_fingerprint)
        files.write_json(folder.environment, described | {"code_hashes": trust.code_hashes(folder)})
        trust.record_training(folder)

    with contextlib.ExitStack() as stack:
        hosts.from_chief(claim)
        yield stack.enter_context(contextlib.closing(driver.metrics_log(folder, evaluates=False)))


def train(job: Job, log: MetricsLog, stop: StopRequest) -> dict[str, Any] | None:
    """Trains, or resumes, to the end. Returns result.json's content, if the experiment has one."""
    config = job.jaxline_config()
    driver = job.driver
    experiment = job.experiment
    listeners = Listeners(job.callbacks, log)
    folder_checkpointer = RunCheckpointer(job, log)
    profiler = profiling.Profiler(config, job.folder.tensorboard)
    factory = job.checkpointer_factory
    checkpointer = factory(config, "train") if factory else folder_checkpointer
    agreement = Agreement(stop, job.agreed_save_seconds)
    first_step = 0
    # Fetched once: jaxline's checkpointers keep a state for each thread, and a stop uses another.
    state = checkpointer.get_experiment_state("latest")
    is_foreign = not isinstance(checkpointer, DiskCheckpointer)
    # Several hosts can only save together, and a script's own checkpointer only from this thread.
    can_save_alone = hosts.count() == 1 and not is_foreign
    thread = threading.get_ident()

    def last_step() -> int:
        return int(state.global_step)

    def resume_advice(step: int) -> str:
        checkpointer.wait_for_checkpointing_to_finish()
        if is_foreign:
            return f"Step {step:,} was left to the script's own checkpointer_factory."
        where = "No step was taken"
        is_saved = factory or folder_checkpointer.series("latest").steps() or not hosts.is_chief()
        if step and is_saved:
            where = f"Step {step:,} is saved in {job.folder.location}"
        return f"{where}: the same command, without --restart, resumes."

    def end_if_idle() -> str | None:
        """Ends a run that has taken no step, or whose thread is stuck in an environment."""
        if can_save_alone and watchdog.is_abandoned(thread):
            return save()
        return resume_advice(first_step) if steps_taken() == first_step else None

    def steps_taken() -> int:
        """The last step, also in the middle of a dispatch that waits for an environment."""
        return (experiment and experiment.trainer.awaited_step) or last_step()

    def save() -> str:
        state.global_step = steps_taken()
        checkpointer.save("latest")
        return resume_advice(last_step())

    def begin(step: int) -> None:
        nonlocal first_step
        logger.info("%s", driver.begin(step, config, job.folder, log))
        first_step = step
        stop.allow(end_if_idle)  # The first step is mostly compiling.
        profiler.begin(step)

    def after_steps(step: int) -> None:
        stop.allow(end_if_idle)
        log.check()
        folder_checkpointer.check()
        progress.show(step)
        profiler.after(step)
        if listeners.deliver():
            logger.info("A callback has stopped the run at step %s.", f"{step:,}")
            driver.stop()
        must_stop, must_save = agreement.at(step)
        if must_stop:
            raise stop.error(save())
        if must_save:
            checkpointer.save("latest")

    if experiment is not None and can_save_alone:
        experiment.trainer.while_validating = lambda: stop.allowing(save)
    if experiment is not None:  # A user's code must find the state of the step that it is given.
        has_own_end = type(experiment).should_run_step is not Experiment.should_run_step
        experiment.trainer.runs_ahead = not (job.callbacks or factory or has_own_end)
    hooks = (_Hooks(begin, after_steps),)
    try:
        with (
            Progress(config.training_steps, log) as progress,
            contextlib.closing(profiler),
            contextlib.ExitStack() as at_end,
        ):
            # Even after a crash, the last checkpoint may be on its way, or find a divergence.
            at_end.callback(checkpointer.wait_for_checkpointing_to_finish)
            jaxline_train.train(
                driver.constructor(), config, checkpointer, Writer(log, "train"), hooks
            )
    except DivergedError as error:
        from haiku_models.launch import divergence  # Imports the battery, which few runs need.

        stop.allow(lambda error=error: str(error))  # type: ignore[misc]
        raise divergence.explained(error, job, checkpointer, stop) from None
    except watchdog.EnvironmentLost as lost:
        if hosts.count() > 1:
            raise
        stop.allow(None)
        raise stop.error(save(), lost) from lost
    stop.allow(lambda: resume_advice(last_step()))
    log.check()
    result = None
    if experiment is not None:
        result = _conclude(experiment, last_step(), job.folder, folder_checkpointer, log)
    listeners.deliver()
    return result


def _conclude(
    experiment: Experiment,
    step: int,
    folder: RunFolder,
    checkpointer: RunCheckpointer,
    log: MetricsLog,
) -> dict[str, Any]:
    """Tests the best weights, and writes a finished run's files. Returns result.json's content."""
    outcome = results.conclude(experiment, step)
    best_checkpoints = outcome.best_checkpoints
    predicted = None
    with findings.optional(folder.test_predictions.name):
        predicted = experiment.task.test_predictions(outcome.tested)
    if not hosts.is_chief():
        return results.explained(experiment, outcome)
    folder.lock.check()
    if any(best.calibration for best in best_checkpoints):  # An earlier save has no calibration.
        checkpointer.series("best").outdate()
    checkpointer.save_best(best_checkpoints)
    for row in outcome.final_rows:
        log.write(step, row)
    if outcome.final_by_seed and len(best_checkpoints) > 1:
        log.write_seeds(step, outcome.final_by_seed)
    log.check()
    if predicted is not None:
        with files.replacing(folder.test_predictions) as file:
            predictions.write_csv(file, predicted)
    checkpointer.wait_for_checkpointing_to_finish()
    # The result marks the run as complete. It is safe before a baseline can exhaust the memory.
    files.write_json(folder.result, outcome.result)
    result = results.explained(experiment, outcome)
    files.write_json(folder.result, result)
    return result


class _Hooks:
    """A jaxline periodic action, which calls back before the first step and after each dispatch."""

    def __init__(self, begin: Callable[[int], None], after_steps: Callable[[int], None]) -> None:
        self._begin = begin
        self._after_steps = after_steps

    def update_time(self, t: float, step: int) -> None:
        self._begin(step)

    def __call__(self, t: float, step: int, scalar_outputs: Any) -> None:
        self._after_steps(step)

    def wait_to_finish(self) -> None:
        """Nothing here runs in the background."""


def _describe_machine(
    devices: Sequence[Any], data_fingerprint: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the content of environment.json."""
    return {
        "python": platform.python_version(),
        "system": platform.platform(),
        "versions": {name: _version(name) for name in _PACKAGES},
        "devices": [device.device_kind for device in devices],
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "git_commit": _git_commit(),
        "data_fingerprint": dict(data_fingerprint),
    }


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _git_commit() -> str | None:
    """The commit of the working folder, ending in "-dirty" if it has uncommitted changes."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, text=True, timeout=5
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return None
