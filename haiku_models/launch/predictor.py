"""Predicting from a run folder, which need not be where it was trained or have its data."""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

from haiku_models.config import loading, resolve, sources
from haiku_models.errors import UsageError, require
from haiku_models.launch import job
from haiku_models.runs import files, identity, outputs, user_code
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.predictions import Predictions
from haiku_models.runs.store import Series
from haiku_models.training import selection
from haiku_models.training.definition import SampleRequest
from haiku_models.training.experiment import Experiment
from haiku_models.training.selection import Best

logger = logging.getLogger(__name__)


def predict(
    run: str, path: str, keep: Sequence[str] = (), *, trust_run_code: bool = False
) -> Predictions:
    """Returns the predictions of a run's best weights for the input at `path`."""
    experiment, bests = _open(run, trust_run_code)
    return experiment.predict(bests, path, keep)


def predict_in_parts(
    run: str, path: str, keep: Sequence[str] = (), *, trust_run_code: bool = False
) -> Iterator[Predictions]:
    """As `predict`, some rows at a time where the experiment can."""
    experiment, bests = _open(run, trust_run_code)
    return experiment.predict_in_parts(bests, path, keep)


def _open(run: str, trust_run_code: bool) -> tuple[Experiment, list[Best]]:
    if run.startswith("hub:") or run.lower().endswith(".safetensors"):
        return open_pretrained(run)
    return open_run(run, trust_run_code=trust_run_code)


def sample(
    run: str, output: str | None = None, seed: int = 0, *, trust_run_code: bool = False, **text: Any
) -> str:
    """Generates something with a run's best weights, and returns the text to print.

    For a language model, `text` may hold prompt, graph, length, temperature, top_k and top_p.
    """
    experiment, bests = open_run(run, trust_run_code=trust_run_code)
    return sample_from(run, experiment, bests, output, seed, trust_run_code=trust_run_code, **text)


def sample_from(
    run: str,
    experiment: Experiment,
    bests: Sequence[Best],
    output: str | None,
    seed: int,
    *,
    trust_run_code: bool = False,
    **text: Any,
) -> str:
    """As `sample`, for a run that is open."""
    require(0 <= seed < 2**31, "--seed", "0 to 2**31 - 1", seed)
    given = {name: value for name, value in text.items() if value is not None}
    if output is not None:
        outputs.check(output, run, [given["graph"]] if "graph" in given else [])
    find_file = functools.partial(user_code.find, RunFolder(run).path, trusted=trust_run_code)
    return experiment.sample(bests, SampleRequest(output, seed, find_file, given))


def open_pretrained(weights: str) -> tuple[Experiment, list[Best]]:
    """An image experiment with no run behind it, which then predicts with the weights' own head."""
    config = resolve.resolve("image_finetune", {"pretrained": weights})
    return job.build(loading.load_class(config.experiment), "predict", config), []


def open_run(run: str, *, trust_run_code: bool = False) -> tuple[Experiment, list[Best]]:
    """Returns a run's experiment, without its data, and each seed's best weights."""
    folder = RunFolder(run)
    stored = folder.read_config()
    run_identity = stored.pop("identity")
    if folder.fold(0).config.exists():
        raise UsageError(
            f"{run}: is a cross-validation, with a model for each fold. Give one, such as "
            f"{folder.fold(0).path}, or train on all rows without data.folds."
        )
    cls, model_file = job.load_code(folder, stored, trust_run_code)
    if not issubclass(cls, Experiment):
        raise UsageError(f"{run}: {cls.__name__} is a plain jaxline experiment, with no predict.")
    if edited := identity.edited_sources(run_identity, sources.hashes(cls, model_file)):
        logger.warning("%s has changed since this run was trained.", ", ".join(edited))
    best = Series(folder.checkpoints / "best")
    if not best.steps():
        raise UsageError(f"{run}: has no validated weights yet. Let it train further.")
    fitted = files.read_json(folder.preprocessing) if folder.preprocessing.exists() else None
    experiment = job.build(cls, "predict", ConfigDict(stored), stored_preprocessing=fitted)
    step, tree = best.load(advice="Launching its train command again rebuilds the best weights.")
    if not folder.result.exists():
        logger.warning("%s has not finished. Using its best weights so far, of step %d.", run, step)
    return experiment, selection.from_nested(tree)
