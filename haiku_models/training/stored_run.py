"""Opening a run folder to use its weights."""

import functools
import logging
from typing import Any

from haiku_models.errors import UsageError
from haiku_models.runs import files
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.store import Series
from haiku_models.training import selection
from haiku_models.training.selection import Checkpoint

logger = logging.getLogger(__name__)

# Format 1 gave these no "kind". A key that only they have tells it.
_KINDS_BY_KEY = {"data_info": "tables", "action_space": "environments"}


class StoredRun:
    """A run folder, which need not be where it was trained. Opening it runs none of its code.

    Attributes:
      folder: where it is.
      config: the resolved config, as plain values.
      identity: what makes it this run.
    """

    def __init__(self, run: str) -> None:
        self._name = run
        self.folder = RunFolder(run)
        self.config = self.folder.read_config()
        self.identity = self.config.pop("identity")

    @functools.cached_property
    def preprocessing(self) -> Any:
        """What was fitted to its training data, if anything was."""
        file = self.folder.preprocessing
        return files.read_json(file) if file.exists() else None

    @property
    def kind(self) -> str | None:
        """What its data is, if it is one of the recipes'."""
        fitted = self.preprocessing if isinstance(self.preprocessing, dict) else {}
        if "bandit" in (self.config["experiment_kwargs"].get("config") or {}):
            return "bandits"
        told = [kind for key, kind in _KINDS_BY_KEY.items() if key in fitted]
        return fitted.get("kind", told[0] if told else None)

    @property
    def is_cross_validation(self) -> bool:
        """Whether it holds a run for each fold, and no weights of its own."""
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
