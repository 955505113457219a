"""What the registry knows of a model."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from haiku_models.nets.cases import Cases

DataInfo = Mapping[str, Any]
"""What a model must know of its data: "num_classes" to classify, else "num_targets" (default 1).

"num_outputs", where it is given, is the size of the last layer.
"""

OWN = "own"
"""The family of a user's network, which any experiment that uses gradients may train."""
REGRESSION = ("regression",)
CLASSIFICATION = ("classification",)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A model.

    Attributes:
      summary: one line for `haiku-models list`.
      family: the kind of model, by which an experiment says which models it can train.
      tasks: "regression", "classification" or both; "control"; "embedding"; or "text", "triples"
        or both.
      build: called inside a Haiku transform with a `DataInfo` and every argument; returns a
        function of inputs and `is_training`.
      defaults: its arguments, with their default values.
      cases: makes small cases for the battery, by name, from a function that builds the model.
      python_arguments: further arguments, which are not config keys.
    """

    summary: str
    family: str
    tasks: tuple[str, ...]
    build: Callable[..., Any]
    defaults: Mapping[str, Any]
    cases: Cases = lambda build: {}
    python_arguments: Collection[str] = ()

    @property
    def arguments(self) -> dict[str, Any]:
        """A fresh copy of the defaults."""
        return dict(self.defaults)


def num_point_outputs(info: DataInfo) -> int:
    """The size of a last layer that gives one number for each class or target, with no scale."""
    return info.get("num_outputs") or info.get("num_classes") or info.get("num_targets", 1)


def num_outputs(info: DataInfo) -> Any:
    """The size of a last layer that is linear. None asks for the features before it."""
    for key in ("num_outputs", "num_classes"):
        if key in info:
            return info[key]
    return 2 * info.get("num_targets", 1)  # a mean and a raw scale for each
