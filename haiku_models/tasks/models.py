"""The models of a supervised task, and which of their weights come from an earlier run."""

import dataclasses
import re
from collections.abc import Callable, Sequence

from haiku_models import findings
from haiku_models.data.tables import targets
from haiku_models.errors import UsageError, require
from haiku_models.nets import registry
from haiku_models.tasks.heads import losses
from haiku_models.training import transfer
from haiku_models.training.state import Weights

logger = findings.logger(__name__)


@dataclasses.dataclass(frozen=True)
class Models:
    """The models that an experiment trains, and how they start from trained weights.

    Attributes:
      family: the models' family in the registry, or None for any.
      regression_loss: one of `losses.NAMES`, unless the config has that key.
      last_layer: a pattern for the last part of the last layer's module name.
      unfrozen: such a pattern for what learns under `freeze_backbone`; by default `last_layer`.
      keeps_last_layer: whether `init_from` keeps the last layer, if the target is the same.
      needs_last_layer: whether to refuse a model with no such layer, when a new one is needed.
      has_members: whether the config's `num_members` makes an ensemble of the network.
      follows_head: whether the experiment's `forward` and `loss` suit any head. Only then is a rare
        count's loss Poisson's by default, and is a row kept that lacks one of several targets.
      cross_fits: whether the model is `config.model.num_members` networks that share nothing, so
        that each can hold out other rows.
      start_keys: the config keys that can name trained weights. The first that is set counts.
      open_start: opens trained weights, given such a key's value, the kind of data and the key.
    """

    family: str | None = None
    regression_loss: str = "nll"
    last_layer: str = "logits|output"
    unfrozen: str | None = None
    keeps_last_layer: bool = True
    needs_last_layer: bool = True
    has_members: bool = False
    follows_head: bool = False
    cross_fits: bool = False
    start_keys: Sequence[str] = ("init_from",)
    open_start: Callable[[str, str, str], transfer.Start] = transfer.earlier_run

    def is_last(self, module: str) -> bool:
        """Whether a module is the last layer."""
        return _is_named(module, self.last_layer)

    def is_backbone(self, module: str) -> bool:
        """Whether `freeze_backbone` freezes a module."""
        return not _is_named(module, self.unfrozen or self.last_layer)

    def can_keep_last_layer(
        self, start: transfer.Start, target: targets.AnyTarget, loss: str
    ) -> bool:
        """Whether the outputs of `start` have the right meaning for this `target` and `loss`."""
        if not self.keeps_last_layer:
            return False
        earlier = start.preprocessing
        both = earlier.get("regression_loss", self.regression_loss), loss
        meanings = {(name in losses.WITH_SCALE, name in targets.LOG_LINKS) for name in both}
        mean_the_same = target.task != "regression" or len(meanings) == 1
        keeps = mean_the_same and targets.are_alike(targets.from_json(earlier), target)
        if not keeps and earlier.get("target"):
            logger.info(
                "%s: the last layer is new, as that run has another target, data.target_transform "
                "or regression_loss.",
                start.key,
            )
        return keeps

    def check_start(self, start: transfer.Start, name: str, num_members: int | None) -> None:
        """Refuses trained weights of another family, or of another size of ensemble."""
        if self.family and ":" not in name and registry.entry(name).family != self.family:
            raise UsageError(
                f"{start.key}: that run's model, {name}, needs another recipe. Give it to the "
                "recipe that trained it, as init_from."
            )
        earlier = start.preprocessing.get("num_members")
        wanted = f"{earlier}, as the run of {start.key} has"
        require(num_members == earlier, "num_members", wanted, num_members)

    def require_last_layer(self, key: str, shapes: Weights) -> None:
        """Refuses a network whose last layer cannot be told from its backbone."""
        if self.needs_last_layer and not any(map(self.is_last, shapes.params)):
            last = self.last_layer.partition("|")[0]
            raise UsageError(
                f'{key}: expected a network whose last layer is called "{last}", to tell it from '
                f'the backbone. Give that layer name="{last}", or keep the target.'
            )


def _is_named(module: str, pattern: str) -> bool:
    return re.fullmatch(pattern, module.rpartition("/")[2]) is not None
