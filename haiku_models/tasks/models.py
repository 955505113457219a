"""The models of a supervised task, and which of their weights come from an earlier run."""

import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from haiku_models.data.tables import targets
from haiku_models.errors import UsageError
from haiku_models.tasks.heads import regression
from haiku_models.training import transfer
from haiku_models.training.state import Weights

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Models:
    """The models that an experiment trains, and how they start from trained weights.

    Attributes:
      family: the registry's, or None for any.
      regression_loss: one of `regression.LOSSES`, unless the config has that key.
      last_layer: a pattern for the last part of that module's name.
      unfrozen: likewise, for the modules that learn under `freeze_backbone`; by default the last.
      keeps_last_layer: whether `init_from` keeps it, where the target is the same.
      needs_last_layer: whether a model without one is refused, where it would have to be new.
      for_numbers: by key, the recipe's value for classes, and what replaces it if the target turns
        out to be numbers. The run's config.json has the latter.
      has_members: whether the config's `num_members` makes an ensemble of the network.
      start_keys: the config keys that can name trained weights. The first that is set counts.
      open_start: maps such a key's value, the kind of data and the key to those weights.
    """

    family: str | None = None
    regression_loss: str = "nll"
    last_layer: str = "logits|output"
    unfrozen: str | None = None
    keeps_last_layer: bool = True
    needs_last_layer: bool = True
    for_numbers: Mapping[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    has_members: bool = False
    start_keys: Sequence[str] = ("init_from",)
    open_start: Callable[[str, str, str], transfer.Start] = transfer.earlier_run

    def is_last(self, module: str) -> bool:
        """Whether a module is the last layer."""
        return _is_named(module, self.last_layer)

    def is_backbone(self, module: str) -> bool:
        """Whether `freeze_backbone` freezes a module."""
        return not _is_named(module, self.unfrozen or self.last_layer)


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """Trained weights, for a model that is to predict `target` by `regression_loss`."""

    start: transfer.Start
    models: Models
    target: targets.AnyTarget
    regression_loss: str

    @functools.cached_property
    def keeps_last_layer(self) -> bool:
        """Whether that layer's outputs still mean the same."""
        if not self.models.keeps_last_layer:
            return False
        earlier = self.start.preprocessing
        had_variance = earlier.get("regression_loss", "nll") in regression.WITH_SCALE
        has_variance = self.regression_loss in regression.WITH_SCALE
        is_as_wide = self.target.task != "regression" or had_variance == has_variance
        keeps = is_as_wide and targets.are_alike(targets.from_json(earlier), self.target)
        if not keeps and earlier.get("target"):
            logger.info(
                "%s: the last layer is new, as that run has another target, data.target_transform "
                "or regression_loss.",
                self.start.key,
            )
        return keeps

    def weights(self) -> Weights:
        """Returns those that are kept."""
        return transfer.without(self.start.weights, self._is_fresh)

    def check(self, shapes: Weights, freezes_backbone: bool) -> None:
        """Refuses a model whose weights, of these `shapes`, they do not fit."""
        is_new_target = self.models.keeps_last_layer and not self.keeps_last_layer
        needs_last = self.models.needs_last_layer and (is_new_target or freezes_backbone)
        if needs_last and not any(map(self.models.is_last, shapes.params)):
            last = self.models.last_layer.partition("|")[0]
            raise UsageError(
                f'{self.start.key}: expected a network whose last layer is called "{last}", to '
                f'tell it from the backbone. Give that layer name="{last}", or keep the target.'
            )
        self.start.require_fit(shapes, self._is_fresh)

    def _is_fresh(self, module: str) -> bool:
        return self.models.is_last(module) and not self.keeps_last_layer


def _is_named(module: str, pattern: str) -> bool:
    return re.fullmatch(pattern, module.rpartition("/")[2]) is not None
