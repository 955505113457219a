"""Building a stored run's experiment, which needs neither its data nor its original folder."""

import logging
from typing import Any

from haiku_models.config import loading, own_models, resolve, sources
from haiku_models.errors import UsageError
from haiku_models.launch import job
from haiku_models.runs import identity
from haiku_models.training import transfer
from haiku_models.training.experiment import Experiment
from haiku_models.training.selection import Checkpoint
from haiku_models.training.stored_run import StoredRun

logger = logging.getLogger(__name__)


def open_run(run: str, *, trust_run_code: bool = False) -> tuple[Experiment, list[Checkpoint]]:
    """Returns a run's experiment, without its data, and each seed's best weights."""
    stored = StoredRun(run, trust_run_code=trust_run_code)
    return for_predicting(stored), stored.best_checkpoints()


def for_predicting(stored: StoredRun) -> Experiment:
    """Returns a run's experiment, without its data."""
    cls = load_code(stored)
    config = resolve.from_stored(stored.config)
    experiment = job.build(cls, "predict", config, stored_preprocessing=stored.preprocessing)
    experiment.task.find_code_with(stored.code.find)
    return experiment


def open_pretrained(weights: str) -> tuple[Experiment, list[Checkpoint]]:
    """An image experiment with no run behind it, which predicts with the weights' own head."""
    from haiku_models.tasks.images import models  # Imports the image libraries.

    config = resolve.resolve("image_finetune", {"pretrained": weights})
    start = models.pretrained(weights, with_names=True)
    cls = loading.load_class(config.experiment)
    experiment = job.build(cls, "predict", config, stored_preprocessing=start.preprocessing)
    advice = "The file may be incomplete."
    transfer.require_fit("pretrained", start.weights, experiment.weight_shapes(), advice)
    return experiment, [Checkpoint(0, start.weights, {})]


def load_code(stored: StoredRun) -> type[Experiment]:
    """Loads a run's experiment class, and its user's network, as far as they are trusted."""
    reference = stored.code.experiment()
    model_file = None
    for name in _users_models(stored):
        found = stored.code.find(name)
        own_models.register(name, found)
        model_file = model_file or own_models.file_of(found)
    cls = loading.load_class(reference)
    if not issubclass(cls, Experiment):
        raise UsageError(
            f"{stored.folder.location}: {cls.__name__} is a plain jaxline experiment, with no "
            "predict, and no steps to replay. The command that launched it resumes it, and "
            "--jaxline_mode=eval evaluates it."
        )
    edited = identity.edited_sources(stored.identity, sources.hashes(cls, model_file))
    if edited:
        logger.warning("%s has changed since this run was trained.", ", ".join(edited))
    return cls


def _users_models(stored: StoredRun) -> list[str]:
    """The user's networks that a run names. With `init_from`, the preprocessing names one too."""
    fitted: Any = stored.preprocessing
    inherited = fitted.get("model") if isinstance(fitted, dict) else None
    names = [resolve.short_keys(stored.config).get("model.name")]
    names += [inherited.get("name")] if isinstance(inherited, dict) else []
    return [str(name) for name in dict.fromkeys(names) if own_models.is_own(name)]
