"""Predicting from a run folder, which need not be where it was trained or have its data."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from haiku_models.config import loading, sources
from haiku_models.errors import UsageError
from haiku_models.launch import job
from haiku_models.runs import files, identity
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.predictions import Predictions
from haiku_models.runs.store import Series
from haiku_models.training import selection
from haiku_models.training.experiment import Experiment

logger = logging.getLogger(__name__)


def predict(run: str, path: str, keep: Sequence[str] = ()) -> Predictions:
    """Returns the predictions of a run's best weights for the input at `path`."""
    folder = RunFolder(run)
    stored = folder.read_config()
    run_identity = stored.pop("identity")
    cls = loading.load_class(_follow_move(stored["experiment"], folder))
    if not issubclass(cls, Experiment):
        raise UsageError(f"{run}: {cls.__name__} is a plain jaxline experiment, with no predict.")
    if edited := identity.edited_sources(run_identity, sources.hashes(cls)):
        logger.warning("%s has changed since this run was trained.", ", ".join(edited))
    best = Series(folder.checkpoints / "best")
    if not best.steps():
        raise UsageError(f"{run}: has no validated weights yet. Let it train further.")
    fitted = files.read_json(folder.preprocessing) if folder.preprocessing.exists() else None
    experiment = job.build(cls, "predict", ConfigDict(stored), stored_preprocessing=fitted)
    step, tree = best.load(advice="Launching its train command again rebuilds the best weights.")
    if not folder.result.exists():
        logger.warning("%s has not finished. Using its best weights so far, of step %d.", run, step)
    return experiment.predict(selection.from_nested(tree), path, keep)


def _follow_move(reference: str, folder: RunFolder) -> str:
    """Finds a user's experiment file that has moved, in the working folder or the run folder."""
    where, _, name = reference.rpartition(":")
    if not where.endswith(".py"):
        return reference
    file = Path(where)
    for place in (file, Path(file.name), folder.path / file.name):
        if place.is_file():
            return f"{place}:{name}"
    raise UsageError(
        f"{folder.path}: needs its experiment's file, which was {file}. "
        f"Put {file.name} in the working folder or in the run folder."
    )
