"""Driving one of this package's experiments. compat/driver.py does the same for a plain one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

from ml_collections import ConfigDict

from haiku_models.config import own_models, sources
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.metrics import MetricsLog
from haiku_models.runs.progress import opening
from haiku_models.training.experiment import Experiment


class ExperimentDriver:
    """The steps of a launch that differ from a plain jaxline experiment's.

    Constructing a driver loads the data, so that bad data is refused before anything is written.

    Attributes:
      experiment: with its data loaded.
      devices: the devices that the experiment runs on.
      saves_in_memory_too: whether a script may look for checkpoints in jaxline's in-memory store.
    """

    saves_in_memory_too = False

    def __init__(self, experiment: Experiment) -> None:
        experiment.prepare_training()
        self.experiment = experiment
        self.devices: Sequence[Any] = experiment.devices.list

    @functools.cached_property
    def data_fingerprint(self) -> dict[str, str]:
        """Hashes of the data."""
        return self.experiment.data_fingerprint()

    def identifying(self, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the settings for the run's identity, and hashes of the user's source files."""
        model = settings.get("model.name")
        if own_models.is_own(model):  # The model's file may be moved, so its path is left out.
            settings = settings | {"model.name": ":" + str(model).rpartition(":")[2]}
        return settings, sources.hashes(type(self.experiment), own_models.file_of(model))

    def constructor(self) -> Callable[..., Any]:
        """Returns the function that jaxline calls to get its experiment."""
        return lambda mode, init_rng, **kwargs: self.experiment

    def metrics_log(self, folder: RunFolder, *, evaluates: bool) -> MetricsLog:
        """Opens a folder's metrics."""
        return MetricsLog(folder, self.experiment.task.step_unit())

    def begin(self, step: int, config: ConfigDict, folder: RunFolder, log: MetricsLog) -> str:
        """Drops what was written after `step`, and says what is about to happen."""
        experiment = self.experiment
        log.cut_back(step)
        if experiment.should_run_step(step, config):
            folder.forget_ending()
        if experiment.trainer.selection.all_stopped:
            advice = "raise early_stopping_patience, which starts a new run"
            if experiment.config.early_stopping_patience is None:
                advice = "give --config.regression_patience=None"
            return (
                f"{folder.location} stopped early at step {step:,}, so there is nothing to train. "
                f"To go further, {advice}."
            )
        how = f" of batch {experiment.config.batch_size:,} on {experiment.devices}"
        text = opening(folder.location, step, config.training_steps, how)
        if step < config.training_steps:
            text += self._horizon_note(config.training_steps)
        return text

    def stop(self) -> None:
        """Ends training after the current step."""
        self.experiment.trainer.is_stopped = True

    def before_save(self, experiment: Experiment, step: int) -> None:
        """Refuses a state that must not be saved. The `experiment` may be a frozen copy."""
        experiment.trainer.check_state(step)

    def evaluator(self) -> Self:
        """Returns a driver for an evaluator that runs beside the trainer."""
        return type(self)(self.experiment.eval_copy())

    def _horizon_note(self, total: int) -> str:
        """Says what the schedule does in a run of another length than it was made for."""
        horizon = self.experiment.horizon
        optimizer = self.experiment.config.optimizer
        if horizon == total or optimizer.schedule == "constant":
            return ""
        text = f" The learning rate's schedule keeps its horizon, step {horizon:,}"
        if horizon > total:
            return f"{text}."
        if optimizer.final_fraction:
            return f"{text}, and stays at its final value after that."
        advice = "To learn for longer, --restart."
        return f"{text}, and is 0 after that, so nothing more is learned. {advice}"
