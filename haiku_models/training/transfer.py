"""Starting from weights that were trained before."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from haiku_models.errors import UsageError, listing
from haiku_models.runs import files, trees
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.store import Series
from haiku_models.training import selection
from haiku_models.training.state import Weights

logger = logging.getLogger(__name__)


class Earlier(NamedTuple):
    """A run's best weights, of its first seed, with their hash and its `preprocessing()`."""

    weights: Weights
    digest: str
    preprocessing: dict[str, Any]


def earlier_run(run: str, kind: str, key: str = "init_from") -> Earlier:
    """Opens the run that `key` names, whose preprocessing must say that it is for `kind`."""
    folder = RunFolder(run)
    try:
        recipe = folder.read_config()["recipe"]
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from error
    fitted = files.read_json(folder.preprocessing) if folder.preprocessing.exists() else {}
    if fitted.get("kind") != kind:
        raise UsageError(f"{key}: expected a run on {kind}; {run} is a run of {recipe}.")
    best = Series(folder.checkpoints / "best")
    if not best.steps():
        raise UsageError(f"{key}: {run} has no validated weights yet. Let it train further.")
    weights, *others = (seed.weights for seed in selection.from_nested(best.load()[1]))
    if others:
        logger.warning("%s: %s has several seeds. Only the first one's weights are used.", key, run)
    if not folder.result.exists():
        logger.warning("%s: %s has not finished. Its best weights so far are used.", key, run)
    digest = hashlib.sha256()
    for path, array in trees.items(trees.to_nested(weights)):
        digest.update(repr(path).encode() + np.ascontiguousarray(array).tobytes())
    return Earlier(weights, digest.hexdigest(), fitted)


def without(weights: Weights, leave_out: Callable[[str], bool]) -> Weights:
    """Drops the modules whose names `leave_out` picks."""
    return Weights(*({k: v for k, v in part.items() if not leave_out(k)} for part in weights))


def that_run_has(model: Mapping[str, Any]) -> str:
    """Advice for `require_fit`, from an earlier run's `model` section."""
    return f"That run has {listing([f'model.{key}={value}' for key, value in model.items()], 20)}."


def require_fit(key: str, given: Weights, wanted: Weights, advice: str) -> None:
    """Refuses `given` weights unless they have exactly the names and shapes of the `wanted`."""
    have, need = (
        {
            f"{module}/{name}": list(array.shape)
            for part in weights
            for module, arrays in part.items()
            for name, array in arrays.items()
        }
        for weights in (given, wanted)
    )
    differences = [
        f"{name} is {have.get(name, 'missing')} there and {need.get(name, 'missing')} here"
        for name in sorted({*have, *need})
        if have.get(name) != need.get(name)
    ]
    if differences:
        raise UsageError(f"{key}: does not fit the model: {listing(differences, 2)}. {advice}")
