"""Predicting from a run folder, which need not be where it was trained or have its data."""

import logging
from collections.abc import Sequence

from ml_collections import ConfigDict

from haiku_models.config import loading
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
    cls = loading.load_class(stored["experiment"])
    if not issubclass(cls, Experiment):
        raise UsageError(f"{run}: {cls.__name__} is a plain jaxline experiment, with no predict.")
    if edited := identity.edited_sources(run_identity, loading.users_sources(cls)):
        logger.warning("%s has changed since this run was trained.", ", ".join(edited))
    best = Series(folder.checkpoints / "best")
    if not best.steps():
        raise UsageError(f"{run}: has no validated weights yet. Let it train further.")
    fitted = files.read_json(folder.preprocessing) if folder.preprocessing.exists() else None
    experiment = job.build(cls, "predict", ConfigDict(stored), stored_preprocessing=fitted)
    step, tree = best.load()
    if not folder.result.exists():
        logger.warning("%s has not finished. Using its best weights so far, of step %d.", run, step)
    return experiment.predict(selection.from_nested(tree), path, keep)
