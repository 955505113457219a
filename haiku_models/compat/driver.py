"""Driving a plain jaxline experiment, which jaxline constructs, and which has a loop of its own."""

import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any, Self

from ml_collections import ConfigDict

from haiku_models.compat import absl_flags, memory_checkpoints
from haiku_models.config import resolve, sources
from haiku_models.errors import UsageError
from haiku_models.runs import files, identity
from haiku_models.runs.checkpointer import DiskCheckpointer
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.metrics import MetricsLog
from haiku_models.runs.progress import opening

logger = logging.getLogger(__name__)


class PlainDriver:
    """A `Driver` of launch/driver.py. Nothing is known of its data, and it has no result.json.

    Args:
      experiment_class: the experiment's.
      devices: all local ones, which it uses.
      device_count: how many were asked for.
    """

    experiment = None

    def __init__(
        self, experiment_class: type, devices: Sequence[Any], device_count: int | None = None
    ) -> None:
        if device_count not in (None, len(devices)):
            raise UsageError(
                f"--devices={device_count}: a plain jaxline experiment uses all {len(devices)} "
                "local devices. Hide the others, as with CUDA_VISIBLE_DEVICES."
            )
        self._class = experiment_class
        self.devices = devices
        self.data_fingerprint: dict[str, str] = {}
        self.saves_in_memory_too = absl_flags.were_parsed()  # A script's own `main` launched it.
        self._actions: list[Any] = []  # jaxline's periodic ones, which log in the background
        self._is_stopped = False

    def settings(self, config: ConfigDict) -> dict[str, Any]:
        return resolve.short_keys(files.plain(config)) | files.plain(absl_flags.given_by_user())

    def source_hashes(self, config: ConfigDict) -> dict[str, str]:
        return sources.hashes(self._class, None)

    def adapt(self, config: ConfigDict) -> None:
        """It means what it does in jaxline."""

    def constructor(self) -> Callable[..., Any]:
        """Its experiment logs before it saves, and can be stopped."""

        def construct(*arguments: Any, **kwargs: Any) -> Any:
            experiment = self._class(*arguments, **kwargs)
            loop = experiment.train_loop
            goes_on = experiment.should_run_step

            def train_loop(config: Any, state: Any, periodic: Any, writer: Any = None) -> None:
                self._actions.extend(periodic)
                loop(config, state, periodic[::-1], writer)

            def should_run_step(*arguments: Any, **kwargs: Any) -> bool:
                return not self._is_stopped and goes_on(*arguments, **kwargs)

            experiment.train_loop = train_loop
            experiment.should_run_step = should_run_step
            return experiment

        # jaxline looks there for `init_rng`.
        vars(construct)["__signature__"] = inspect.signature(self._class)
        return construct

    def metrics_log(self, folder: RunFolder, *, evaluates: bool) -> MetricsLog:
        log = MetricsLog(folder)
        log.by_value = evaluates  # Each evaluator may have data of its own.
        return log

    def close(self) -> None:
        """jaxline's experiments have nothing to close."""

    # Training.

    def check_new_run(self) -> None:
        """jaxline has checked the config."""

    def describe(self, folder: RunFolder) -> None:
        """It has no files of its own."""

    def begin(self, step: int, config: ConfigDict, folder: RunFolder, log: MetricsLog) -> str:
        log.cut_back(step, keep_tests=True)
        folder.forget_ending()
        return opening(folder.location, step, config.training_steps)

    def allow_saving(self, context: Callable[[], Any]) -> None:
        """It does not validate while it trains."""

    def stop(self) -> None:
        self._is_stopped = True

    def before_save(self, step: int) -> None:
        for action in self._actions:
            action.wait_to_finish()

    def after_save(self, checkpointer: DiskCheckpointer, folder: RunFolder) -> None:
        """Its evaluator saves the best."""

    def is_between_steps(self) -> bool:
        return True

    def conclude(
        self, step: int, folder: RunFolder, checkpointer: DiskCheckpointer, log: MetricsLog
    ) -> None:
        return None

    def illustrate(self, folder: RunFolder) -> None:
        """Its report has only curves."""

    # Evaluating checkpoints.

    def evaluator(self) -> Self:
        return type(self)(self._class, self.devices)

    def needs_trainer(self, config: ConfigDict, has_own_checkpointer: bool) -> bool:
        """Not if it has weights from elsewhere, or is to evaluate its first ones."""
        is_given = self.saves_in_memory_too and memory_checkpoints.given("latest") is not None
        return not (is_given or has_own_checkpointer or config.eval_initial_weights)

    def check_trained_as(self, folder: RunFolder, run_identity: identity.Identity) -> None:
        """jaxline's users often give an evaluator settings of its own."""
        changed = identity.differences(folder.read_config()["identity"], run_identity)
        if changed:
            logger.warning("%s was trained otherwise: %s.", folder.location, "; ".join(changed[:5]))

    def evaluated(self, step: int, config: ConfigDict, folder: RunFolder) -> None:
        return None
