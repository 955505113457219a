"""What the launcher needs of an experiment, be it one of ours or a plain jaxline one."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

from ml_collections import ConfigDict

from haiku_models.runs.checkpointer import DiskCheckpointer
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.identity import Identity
from haiku_models.runs.metrics import MetricsLog


class Driver(Protocol):
    """launch/composed.py and compat/driver.py have one each.

    Attributes:
      experiment: the `Experiment`, with its data loaded. jaxline constructs a plain one itself.
      devices: those that it runs on.
      saves_in_memory_too: whether a script may look for its checkpoints in jaxline's own store.
    """

    experiment: Any
    devices: Sequence[Any]
    saves_in_memory_too: bool

    @property
    def data_fingerprint(self) -> dict[str, str]:
        """Hashes of its data."""

    def settings(self, config: ConfigDict) -> dict[str, Any]:
        """Returns what tells this run from others, by dotted key."""

    def source_hashes(self, config: ConfigDict) -> dict[str, str]:
        """Returns hashes of the user's own code."""

    def adapt(self, config: ConfigDict) -> None:
        """Changes a copy of the config for jaxline's loops."""

    def constructor(self) -> Callable[..., Any]:
        """Returns what jaxline calls to get its experiment."""

    def metrics_log(self, folder: RunFolder, *, evaluates: bool) -> MetricsLog:
        """Opens a folder's metrics."""

    def close(self) -> None:
        """Ends whatever the experiment has started."""

    # Training.

    def check_new_run(self) -> None:
        """Refuses what a run that is under way may keep."""

    def describe(self, folder: RunFolder) -> None:
        """Writes its own files into a folder that has been claimed."""

    def begin(self, step: int, config: ConfigDict, folder: RunFolder, log: MetricsLog) -> str:
        """Drops what was written after `step`, and says what is about to happen."""

    def allow_saving(self, context: Callable[[], Any]) -> None:
        """Has a validation run in this context, inside which another thread may save."""

    def stop(self) -> None:
        """Ends training after the present step."""

    def before_save(self, step: int) -> None:
        """Waits for what has to be logged first, and refuses a state that must not be saved."""

    def after_save(self, checkpointer: DiskCheckpointer, folder: RunFolder) -> None:
        """Saves what goes with a checkpoint."""

    def is_between_steps(self) -> bool:
        """Whether a restored checkpoint has its step validated and logged."""

    def conclude(
        self, step: int, folder: RunFolder, checkpointer: DiskCheckpointer, log: MetricsLog
    ) -> dict[str, Any] | None:
        """Ends the run. Returns result.json's content, if it has one."""

    def illustrate(self, folder: RunFolder) -> None:
        """Writes what the report shows beside the metrics."""

    # Evaluating checkpoints.

    def evaluator(self) -> Self:
        """Returns a driver for an evaluator beside this one's trainer."""

    def needs_trainer(self, config: ConfigDict, has_own_checkpointer: bool) -> bool:
        """Whether there is nothing to evaluate without a run in the folder."""

    def check_trained_as(self, folder: RunFolder, run_identity: Identity) -> None:
        """Compares the folder's run with the one that is to be evaluated."""

    def evaluated(self, step: int, config: ConfigDict, folder: RunFolder) -> dict[str, Any] | None:
        """Returns what result.json would hold at the last checkpoint."""
