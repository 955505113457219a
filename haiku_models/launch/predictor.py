"""Predicting from a run folder, which need not be where it was trained or have its data."""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

from haiku_models.config import loading, resolve, sources
from haiku_models.errors import UsageError, require
from haiku_models.launch import job
from haiku_models.runs import identity, outputs, user_code
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.supervised import Supervised
from haiku_models.training import transfer
from haiku_models.training.experiment import Experiment
from haiku_models.training.selection import Checkpoint
from haiku_models.training.stored_run import StoredRun
from haiku_models.training.task import SampleRequest

logger = logging.getLogger(__name__)


def predict(
    run: str, path: str, keep: Sequence[str] = (), *, trust_run_code: bool = False
) -> Predictions:
    """Returns the predictions of a run's best weights for the input at `path`."""
    experiment, best_checkpoints = _open(run, trust_run_code)
    return experiment.predict(best_checkpoints, path, keep)


def predict_in_parts(
    run: str,
    path: str,
    keep: Sequence[str] = (),
    *,
    trust_run_code: bool = False,
    level: float | None = None,
) -> Iterator[Predictions]:
    """As `predict`, some rows at a time where the experiment can, with intervals of any `level`."""
    experiment, best_checkpoints = _open(run, trust_run_code)
    experiment = at_level(experiment, level)
    return experiment.predict_in_parts(best_checkpoints, path, keep)


def at_level(experiment: Experiment, level: float | None) -> Experiment:
    """Returns an opened experiment like this one, whose intervals have that `level`, if any."""
    if level is None:
        return experiment
    require(0 < level < 1, "level", "a share, such as 0.95", level)
    task = experiment.composition.task
    if not isinstance(task, Supervised) or task.classifies:
        raise UsageError("level: this model predicts no intervals. Leave it out.")
    stored = experiment.stored_preprocessing
    other: Any = type(experiment)(
        experiment.mode, config=experiment.config, stored_preprocessing=stored
    )
    other.composition.task.level = level
    other.reuse_compiled(experiment)
    return other


def _open(run: str, trust_run_code: bool) -> tuple[Experiment, list[Checkpoint]]:
    if run.startswith("hub:") or run.lower().endswith(".safetensors"):
        return open_pretrained(run)
    return open_run(run, trust_run_code=trust_run_code)


def sample(
    run: str, output: str | None = None, seed: int = 0, *, trust_run_code: bool = False, **text: Any
) -> str:
    """Generates something with a run's best weights, and returns the text to print.

    For a language model, `text` may hold prompt, graph, length, temperature, top_k and top_p.
    """
    experiment, best_checkpoints = open_run(run, trust_run_code=trust_run_code)
    return sample_from(
        run, experiment, best_checkpoints, output, seed, trust_run_code=trust_run_code, **text
    )


def sample_from(
    run: str,
    experiment: Experiment,
    best_checkpoints: Sequence[Checkpoint],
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
    return experiment.sample(best_checkpoints, SampleRequest(output, seed, find_file, given))


def open_pretrained(weights: str) -> tuple[Experiment, list[Checkpoint]]:
    """An image experiment with no run behind it, which predicts with the weights' own head."""
    from haiku_models.tasks.images import starting  # It brings the image libraries.

    config = resolve.resolve("image_finetune", {"pretrained": weights})
    start = starting.pretrained(weights, with_names=True)
    cls = loading.load_class(config.experiment)
    experiment = job.build(cls, "predict", config, stored_preprocessing=start.preprocessing)
    advice = "The file may be incomplete."
    transfer.require_fit("pretrained", start.weights, experiment.weight_shapes(), advice)
    return experiment, [Checkpoint(0, start.weights, {})]


def open_run(run: str, *, trust_run_code: bool = False) -> tuple[Experiment, list[Checkpoint]]:
    """Returns a run's experiment, without its data, and each seed's best weights."""
    stored = StoredRun(run)
    cls = experiment_class(stored, trust_run_code)
    best_checkpoints = stored.best_checkpoints()
    config = ConfigDict(stored.config)
    return job.build(
        cls, "predict", config, stored_preprocessing=stored.preprocessing
    ), best_checkpoints


def experiment_class(stored: StoredRun, trust_run_code: bool) -> type[Experiment]:
    """Loads a run's code."""
    cls, model_file = job.load_code(stored, trust_run_code)
    if not issubclass(cls, Experiment):
        raise UsageError(
            f"{stored.folder.location}: {cls.__name__} is a plain jaxline experiment, with no "
            "predict. --jaxline_mode=eval evaluates it."
        )
    edited = identity.edited_sources(stored.identity, sources.hashes(cls, model_file))
    if edited:
        logger.warning("%s has changed since this run was trained.", ", ".join(edited))
    return cls
