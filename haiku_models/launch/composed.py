"""Driving one of this project's experiments."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, Self

from ml_collections import ConfigDict

from haiku_models.config import own_models, resolve, sources
from haiku_models.hardware import hosts
from haiku_models.runs import files, predictions
from haiku_models.runs.checkpointer import DiskCheckpointer
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.identity import Identity
from haiku_models.runs.metrics import MetricsLog
from haiku_models.runs.progress import opening
from haiku_models.runs.store import Series
from haiku_models.training import results, selection
from haiku_models.training.experiment import Experiment
from haiku_models.training.selection import Checkpoint, Selection

logger = logging.getLogger(__name__)


class ComposedDriver:
    """A `Driver`. Constructing it loads the data, so that whatever is wrong with that shows now."""

    saves_in_memory_too = False

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        experiment.prepare_training()
        self.devices: Sequence[Any] = experiment.devices.list

    @functools.cached_property
    def data_fingerprint(self) -> dict[str, str]:
        return self.experiment.data_fingerprint()

    def settings(self, config: ConfigDict) -> dict[str, Any]:
        settings = resolve.short_keys(files.plain(config))
        if own_models.is_own(settings.get("model.name")):  # Its file may be moved.
            settings["model.name"] = ":" + settings["model.name"].rpartition(":")[2]
        return settings

    def source_hashes(self, config: ConfigDict) -> dict[str, str]:
        name = resolve.short_keys(files.plain(config)).get("model.name")
        return sources.hashes(type(self.experiment), own_models.file_of(name))

    def adapt(self, config: ConfigDict) -> None:
        config.best_model_eval_metric = ""  # It picks its best weights itself, while it trains.

    def constructor(self) -> Callable[..., Any]:
        return lambda mode, init_rng, **kwargs: self.experiment

    def metrics_log(self, folder: RunFolder, *, evaluates: bool) -> MetricsLog:
        return MetricsLog(folder, self.experiment.task.step_unit())

    def close(self) -> None:
        self.experiment.close()

    # Training.

    def check_new_run(self) -> None:
        Selection.from_config(self.experiment.config).check_direction()
        self.experiment.task.check_new_run()

    def describe(self, folder: RunFolder) -> None:
        fitted = self.experiment.task.preprocessing()
        if fitted is not None:
            files.write_json(folder.preprocessing, fitted)

    def begin(self, step: int, config: ConfigDict, folder: RunFolder, log: MetricsLog) -> str:
        experiment = self.experiment
        log.cut_back(step)
        if experiment.should_run_step(step, config):
            folder.forget_ending()
        if experiment.trainer.selection.all_stopped:
            return (
                f"{folder.location} stopped early at step {step:,}, so there is nothing to train. "
                "To go further, raise early_stopping_patience, which starts a new run."
            )
        how = f" of batch {experiment.config.batch_size:,} on {experiment.devices}"
        text = opening(folder.location, step, config.training_steps, how)
        return text + self._horizon(config.training_steps) * (step < config.training_steps)

    def allow_saving(self, context: Callable[[], Any]) -> None:
        self.experiment.trainer.while_validating = context

    def stop(self) -> None:
        self.experiment.trainer.is_stopped = True

    def before_save(self, step: int) -> None:
        self.experiment.trainer.check_state(step)

    def after_save(self, checkpointer: DiskCheckpointer, folder: RunFolder) -> None:
        # A finished run's best may be from its very last step, which its selection does not hold.
        if self.experiment.trainer.selection.best and not folder.result.exists():
            _save_best(checkpointer, self.experiment.trainer.selection.best)

    def is_between_steps(self) -> bool:
        return not self.experiment.trainer.has_unlogged_step

    def conclude(
        self, step: int, folder: RunFolder, checkpointer: DiskCheckpointer, log: MetricsLog
    ) -> dict[str, Any]:
        outcome = results.conclude(self.experiment, step)
        predicted = self.experiment.task.test_predictions(outcome.best_checkpoints)
        if hosts.is_chief():
            folder.lock.check()
            if any(
                best.calibration for best in outcome.best_checkpoints
            ):  # An earlier save lacks that.
                checkpointer.series("best").outdate()
            _save_best(checkpointer, outcome.best_checkpoints)
            for row in outcome.closing_rows:
                log.write(step, row)
            if outcome.closing_seeds and len(outcome.best_checkpoints) > 1:
                log.write_seeds(step, outcome.closing_seeds)
            log.check()
            if predicted is not None:
                with files.replacing(folder.test_predictions) as file:
                    predictions.write_csv(file, predicted)
            checkpointer.wait_for_checkpointing_to_finish()
            # Last, as it says that the run is complete.
            files.write_json(folder.result, outcome.result)
        return outcome.result

    def illustrate(self, folder: RunFolder) -> None:
        best_checkpoints = selection.from_nested(Series(folder.checkpoints / "best").load()[1])
        shown = self.experiment.illustrations(best_checkpoints)
        if shown is not None:
            files.write_json(folder.illustrations, shown)

    # Evaluating checkpoints.

    def evaluator(self) -> Self:
        return type(self)(self.experiment.eval_copy())

    def needs_trainer(self, config: ConfigDict, has_own_checkpointer: bool) -> bool:
        return True

    def check_trained_as(self, folder: RunFolder, run_identity: Identity) -> None:
        folder.check_identity(run_identity)

    def evaluated(self, step: int, config: ConfigDict, folder: RunFolder) -> dict[str, Any]:
        if self.experiment.should_run_step(step, config) and not folder.result.exists():
            logger.warning(
                "%s has not finished: these results are of its last checkpoint.", folder.location
            )
        return results.conclude(self.experiment, step).result

    def _horizon(self, total: int) -> str:
        """Says what the schedule does in a run of another length than it was made for."""
        horizon = self.experiment.horizon
        optimizer = self.experiment.config.optimizer
        if horizon == total or optimizer.schedule == "constant":
            return ""
        text = f" The learning rate's schedule keeps its horizon, step {horizon:,}"
        if horizon > total:
            return text + "."
        if optimizer.final_fraction:
            return text + ", and stays at its final value after that."
        return (
            text
            + ", and is 0 after that, so nothing more is learned. To learn for longer, --restart."
        )


def _save_best(checkpointer: DiskCheckpointer, best_checkpoints: list[Checkpoint]) -> None:
    # Patience is left out: it would make the content depend on when the save happened.
    stored = selection.to_nested([best._replace(stale=0) for best in best_checkpoints])
    if hosts.is_chief():
        checkpointer.series("best").save(max(best.step for best in best_checkpoints), stored)
