"""Driving a plain jaxline experiment, which jaxline constructs and which has its own loop."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

from ml_collections import ConfigDict

from haiku_models.compat import absl_flags
from haiku_models.config import sources
from haiku_models.errors import UsageError
from haiku_models.runs import files
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.metrics import MetricsLog
from haiku_models.runs.progress import opening


class PlainDriver:
    """Has the methods of launch/driver.py's `ExperimentDriver`, which documents them.

    Nothing is known of a plain experiment's data, and its run has no result.json.

    Args:
      experiment_class: a jaxline `AbstractExperiment`.
      devices: all local devices, as the experiment uses them all.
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
        self.saves_in_memory_too = absl_flags.were_parsed()  # A script's `main` launched the run.
        self._actions: list[Any] = []  # jaxline's periodic actions, which log in the background
        self._is_stopped = False

    def identifying(self, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        return settings | files.plain(absl_flags.given_by_user()), sources.hashes(self._class)

    def constructor(self) -> Callable[..., Any]:
        """Patches the experiment so that it logs before it saves, and can be stopped."""

        def construct(*arguments: Any, **kwargs: Any) -> Any:
            experiment = self._class(*arguments, **kwargs)
            loop = experiment.train_loop
            should_run = experiment.should_run_step

            def train_loop(config: Any, state: Any, periodic: Any, writer: Any = None) -> None:
                self._actions.extend(periodic)
                loop(config, state, periodic[::-1], writer)

            def should_run_step(*arguments: Any, **kwargs: Any) -> bool:
                return not self._is_stopped and should_run(*arguments, **kwargs)

            experiment.train_loop = train_loop
            experiment.should_run_step = should_run_step
            return experiment

        # jaxline looks for `init_rng` in the signature.
        vars(construct)["__signature__"] = inspect.signature(self._class)
        return construct

    def metrics_log(self, folder: RunFolder, *, evaluates: bool) -> MetricsLog:
        return MetricsLog(folder, by_value=evaluates)  # Each evaluator may have other data.

    def begin(self, step: int, config: ConfigDict, folder: RunFolder, log: MetricsLog) -> str:
        log.cut_back(step, keep_tests=True)
        folder.forget_ending()
        return opening(folder.location, step, config.training_steps)

    def stop(self) -> None:
        self._is_stopped = True

    def before_save(self, experiment: Any, step: int) -> None:
        for action in self._actions:
            action.wait_to_finish()

    def evaluator(self) -> Self:
        return type(self)(self._class, self.devices)
