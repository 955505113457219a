"""Starting from weights that were trained before."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from haiku_models import findings
from haiku_models.errors import UsageError, listing
from haiku_models.runs import trees
from haiku_models.training.state import Weights
from haiku_models.training.stored_run import StoredRun

logger = findings.logger(__name__)


class Start(NamedTuple):
    """Trained weights with their hash and their `preprocessing()`, and the key that named them."""

    weights: Weights
    digest: str
    preprocessing: dict[str, Any]
    key: str = "init_from"

    @property
    def fingerprint(self) -> dict[str, str]:
        """The weights' part of a run's identity."""
        return {self.key: self.digest}

    def require_fit(self, shapes: Weights, is_fresh: Callable[[str], bool]) -> None:
        """Refuses a model whose weights have other names or `shapes`, except in fresh modules."""
        if self.key == "pretrained":
            advice = (
                "--config=image_finetune takes the model from the weights, if the file is whole."
            )
        elif "model" in self.preprocessing:
            model = [f"model.{key}={value}" for key, value in self.preprocessing["model"].items()]
            advice = f"That run has {listing(model, 20)}."
        else:
            advice = "Give the `model` keys that its config.json has, and data of the same shape."
        given, wanted = (without(weights, is_fresh) for weights in (self.weights, shapes))
        require_fit(self.key, given, wanted, advice)


def earlier_run(run: str, kind: str, key: str = "init_from") -> Start:
    """Opens the run that `key` names, which must be on data of this `kind`."""
    try:
        stored = StoredRun(run)
        if stored.kind != kind and not stored.is_cross_validation:
            raise UsageError(
                f"expected a run on {kind}; {run} is a run of {stored.config['recipe']}."
            )
        weights, *others = (seed.weights for seed in stored.best_checkpoints())
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from error
    if others:
        logger.warning("%s: %s has several seeds. Only the first one's weights are used.", key, run)
    digest = hashlib.sha256()
    for path, array in trees.items(trees.to_nested(weights)):
        digest.update(repr(path).encode() + np.ascontiguousarray(array).tobytes())
    return Start(weights, digest.hexdigest(), stored.preprocessing or {}, key)


def without(weights: Weights, leave_out: Callable[[str], bool]) -> Weights:
    """Drops the modules whose names `leave_out` picks."""
    return Weights(*({k: v for k, v in part.items() if not leave_out(k)} for part in weights))


def require_fit(key: str, given: Weights, wanted: Weights, advice: str) -> None:
    """Refuses `given` weights unless they have exactly the names and shapes of `wanted`."""
    have, need = (
        {
            "/".join(path[1:]): list(array.shape)
            for path, array in trees.items(trees.to_nested(weights))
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
