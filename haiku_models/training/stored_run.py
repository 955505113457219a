"""Opening a run folder to use its weights."""

import functools
import logging
from typing import Any

from haiku_models.errors import UsageError
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.store import Series
from haiku_models.runs.trust import RunCode
from haiku_models.training import selection
from haiku_models.training.selection import Checkpoint

logger = logging.getLogger(__name__)


class StoredRun:
    """A run folder, which need not be where it was trained. Opening it runs none of its code.

    Attributes:
      folder: the run folder.
      config: the resolved config, as plain values.
      identity: the settings, data and code that make it this run.
      code: finds the Python that the run names, if the user trusts that code.
    """

    def __init__(self, run: str, *, trust_run_code: bool = False) -> None:
        self._name = run
        self.folder = RunFolder(run)
        self.config = self.folder.read_config()
        self.identity = self.config.pop("identity")
        del self.config["format_version"]
        self.code = RunCode(self.folder, is_trusted=trust_run_code)

    @functools.cached_property
    def preprocessing(self) -> Any:
        """What was fitted to the training data, if anything was."""
        return self.folder.read_preprocessing()

    @property
    def kind(self) -> str | None:
        """What the data is, if the run is a recipe's."""
        if "bandit" in (self.config["experiment_kwargs"].get("config") or {}):
            return "bandits"
        return self.preprocessing.get("kind") if isinstance(self.preprocessing, dict) else None

    @property
    def is_cross_validation(self) -> bool:
        """Whether the folder holds a run for each fold, and no weights at its top."""
        return self.folder.fold(0).config.exists()

    def best_checkpoints(self) -> list[Checkpoint]:
        """Returns each seed's best weights."""
        if self.is_cross_validation:
            raise UsageError(
                f"{self._name}: is a cross-validation, with a model for each fold. Give one, such "
                f"as {self.folder.fold(0).location}, or train on all rows without data.folds."
            )
        best = Series(self.folder.checkpoints / "best")
        if not best.steps():
            raise UsageError(f"{self._name}: has no validated weights yet. Let it train further.")
        step, tree = best.load(
            advice="Launching its train command again rebuilds the best weights."
        )
        if not self.folder.result.exists():
            logger.warning(
                "%s has not finished. Using its best weights so far, of step %d.", self._name, step
            )
        return selection.from_nested(tree)
