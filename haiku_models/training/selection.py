"""Keeping each seed's best weights, and deciding when a seed has stopped improving.

This lives on the host, where validation metrics are computed, and so takes no device memory.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from haiku_models import findings
from haiku_models.errors import UsageError, nearest, suggestion
from haiku_models.runs import directions, trees
from haiku_models.training.state import Weights

logger = findings.logger(__name__)


class Checkpoint(NamedTuple):
    """One seed's validated weights."""

    step: int
    weights: Weights
    metrics: Mapping[str, float]  # on validation data, at that step
    stale: int = 0  # validations since then
    calibration: Mapping[str, Any] | None = None  # `Task.calibration`, once the run has ended


Checkpoints = Sequence[Checkpoint]
"""A checkpoint for each seed."""


class Selection:
    """Each seed's best checkpoint. Once a seed has stopped, its best no longer changes.

    Args:
      metric: the validation metric to go by. With "", the newest weights are always the best.
      higher_is_better: the metric's direction; None infers the direction from its name.
      patience: validations without improvement after which a seed stops, or None.
      ties_go_to_later: whether weights that only equal the best replace it. That is no improvement.
    """

    def __init__(
        self,
        metric: str | None,
        higher_is_better: bool | None,
        patience: int | None,
        ties_go_to_later: bool = False,
    ) -> None:
        self._ties_go_to_later = ties_go_to_later
        self._metric = (metric or "").removeprefix("validation/")
        if higher_is_better is None:
            higher_is_better = directions.is_higher_better(self._metric)
        self._has_direction = higher_is_better is not None
        self._sign = 1 if higher_is_better else -1
        self._patience = math.inf if patience is None else patience
        self.best: list[Checkpoint] = []
        self.step = 0
        """The last step whose weights were considered."""

    @classmethod
    def from_config(
        cls, config: Any, patience: int | None = None, ties_go_to_later: bool = False
    ) -> Self:
        """Reads an experiment's keys for the best model."""
        return cls(
            config.best_model_eval_metric,
            config.best_model_eval_metric_higher_is_better,
            patience,
            ties_go_to_later,
        )

    def check_direction(self) -> None:
        """Refuses a metric whose direction is given by neither its name nor the config."""
        if self._metric and not self._has_direction:
            close = nearest(self._metric, directions.KNOWN)
            raise UsageError(
                f"best_model_eval_metric: is a higher or a lower {self._metric!r} better? Set "
                "best_model_eval_metric_higher_is_better to True or False."
                + (f" Did you mean {close!r}?" if close else "")
            )

    @property
    def all_stopped(self) -> bool:
        """Whether no seed is left to train."""
        return bool(self.best) and all(map(self.has_stopped, range(len(self.best))))

    def has_stopped(self, seed_index: int) -> bool:
        """Whether a seed has run out of patience."""
        return bool(self.best) and self.best[seed_index].stale >= self._patience

    def running(self, seeds: int) -> list[int]:
        """The indices, below `seeds`, of the seeds that have not stopped."""
        return [index for index in range(seeds) if not self.has_stopped(index)]

    def after(self, candidates: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Returns what `best` would be after seeing one candidate for each seed."""
        if self._metric and self._metric not in candidates[0].metrics:
            raise UsageError(
                f"best_model_eval_metric: validation has no metric {self._metric!r}. "
                + suggestion(self._metric, candidates[0].metrics)
            )
        if not self.best and self._metric and self._score(candidates[0]) == -math.inf:
            logger.warning(
                "validation/%s is not finite. While it stays so, the newest weights count as best.",
                self._metric,
            )
        if not self.best or not self._metric:
            return list(candidates)
        chosen = []
        for index, (old, new) in enumerate(zip(self.best, candidates, strict=True)):
            if self.has_stopped(index):
                chosen.append(old)
            elif self._score(new) > self._score(old) or self._score(old) == -math.inf:
                chosen.append(new)
            else:
                tied = self._ties_go_to_later and self._score(new) == self._score(old)
                chosen.append((new if tied else old)._replace(stale=old.stale + 1))
        return chosen

    def best_seed(self, best_checkpoints: Sequence[Checkpoint]) -> Checkpoint:
        """The checkpoint of the seed that validated best; with no metric, the first seed's."""
        return max(best_checkpoints, key=self._score) if self._metric else best_checkpoints[0]

    def _score(self, best: Checkpoint) -> float:
        score = self._sign * best.metrics[self._metric]
        return -math.inf if math.isnan(score) else score


def to_nested(best_checkpoints: Sequence[Checkpoint]) -> trees.Nested:
    """Returns the stored form of each seed's best."""
    stored = {}
    for index, best in enumerate(best_checkpoints):
        as_text = {"metrics": json.dumps(best.metrics)}
        if best.calibration:
            as_text["calibration"] = json.dumps(best.calibration)
        stored[str(index)] = trees.to_nested(best._replace(metrics={}, calibration=None)) | as_text
    return stored


def from_nested(stored: trees.Nested) -> list[Checkpoint]:
    """The inverse of `to_nested`."""
    best_checkpoints = []
    for index in range(len(stored)):
        entry = stored[str(index)]
        weights = Weights(*(entry.get("weights", {}).get(part, {}) for part in Weights._fields))
        metrics = json.loads(entry["metrics"])
        calibration = json.loads(entry.get("calibration", "null"))
        best_checkpoints.append(
            Checkpoint(entry["step"], weights, metrics, entry["stale"], calibration)
        )
    return best_checkpoints
