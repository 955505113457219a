"""The rows that a model has not learnt from. They pick its weights, and calibrate its intervals.

With cross-fitting, every training row is such a row for some member. Otherwise there is the
validation part. A few such rows say little of the errors, and have picked the weights besides, so
the run is then repeated without some training rows.

Axes: N examples.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from haiku_models.data.dataset import Loaded
from haiku_models.data.examples import Examples
from haiku_models.data.tables.targets import AnyTarget, NumberTargets
from haiku_models.tasks import cross_fitting, unseen_values
from haiku_models.tasks.encoder import Encoder
from haiku_models.tasks.heads import temperature
from haiku_models.tasks.heads.head import Head, exposed
from haiku_models.tasks.scorer import Scorer
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.task import Refit

_ENOUGH_UNITS = 50
_FOLDS = 5
_ROWS_TO_CHOOSE_BY = 4096
_ROWS_TO_CALIBRATE = 50_000
_INPUTS_TO_CALIBRATE = 2**25  # for rare events, whose total shows only in very many rows
_PROBABILITIES_TO_CALIBRATE = 2**22  # rows times classes


@dataclasses.dataclass
class Validator:
    """Validates and calibrates one seed's weights.

    Attributes:
      scorer: runs the model. With cross-fitting, it takes `cross_fitting.with_holders`' inputs.
      num_members: how many members cross-fit, or None.
    """

    scorer: Scorer
    encoder: Encoder
    head: Head
    target: AnyTarget
    loaded: Loaded
    num_members: int | None

    @functools.cached_property
    def examples(self) -> Examples:
        """The examples that pick the weights."""
        return self._held_out(max(len(self.loaded.parts["validation"]), _ROWS_TO_CHOOSE_BY))

    @functools.cached_property
    def inputs(self) -> Any:
        """The inputs of `examples`, encoded once."""
        return self.encoder.encode_for_reuse(self.examples.inputs)

    def validate(self, weights: Weights) -> Mapping[str, float]:
        """Returns the validation metrics."""
        part = self.examples
        predicted = self.scorer.uncalibrated(weights, self.inputs, part.targets)
        return self.head.validate(exposed(predicted, part.exposure), part.targets, part.weights)

    def folds_to_refit(self) -> list[np.ndarray]:
        """Returns a mask [N] of the training rows to hold out, for each further run needed."""
        units = self.loaded.parts["train"].unit_of_each
        # With times, a fold would be predicted from its future.
        if self.num_members or units.times is not None or units.by_position:
            return []
        count = len(np.unique(self.examples.unit_of_each.keys))
        masks: list[np.ndarray] = []
        folds = units.folds(_FOLDS)
        for fold in np.unique(folds):
            if count >= _ENOUGH_UNITS or (folds == fold).all():
                break
            masks.append(folds == fold)
            count += len(np.unique(units.keys[masks[-1]]))
        return masks

    def calibration(
        self, weights: Weights, refits: Sequence[Refit], *, needs_many: bool
    ) -> dict[str, Any]:
        """Returns the head's calibration, with the variance that unseen values add."""
        train = self.loaded.learnt_from
        predict = functools.partial(self.scorer.uncalibrated, weights)
        part = self.examples
        if self.num_members and train.unit_of_each.times is None:
            many = _INPUTS_TO_CALIBRATE // train.inputs.shape[1] if needs_many else 0
            part = self._held_out(max(many, _ROWS_TO_CALIBRATE))
            assert isinstance(self.target, NumberTargets)
            rates = part.as_rates().targets
            lower, upper = self.target.ends  # The errors at a limit do not shape an interval.
            truth = self.target.encode(np.where((lower < rates) & (rates < upper), rates, np.nan))
            predicted = cross_fitting.as_of_all_members(
                predict, part.inputs, truth, self.num_members
            )
        else:
            predicted = predict(self.inputs, part.targets)
        held_out = [self._for_head(predicted, part)]
        for mask, refitted in refits:
            assert mask is not None
            part = train.take(mask)
            predicted = self.scorer.uncalibrated(refitted, self.encoder.encode(part.inputs))
            held_out.append(self._for_head(predicted, part))
        fitted = self.head.calibration(*jax.tree.map(lambda *x: np.concatenate(x), *held_out))
        blanks = self.encoder.blanks()
        if fitted and blanks and not train.unit_of_each.by_position and train.exposure is None:
            fitted[unseen_values.KEY] = unseen_values.measure(
                blanks,
                (train.inputs, np.nan_to_num(self.target.encode(train.targets))),
                self.inputs,
                lambda inputs: predict(self._for_two_members(inputs)).mean,
            )
        return fitted

    def class_calibration(self, weights: Weights) -> dict[str, float]:
        """Returns the temperature that suits a classifier's probabilities."""
        part = self.examples.sample(_PROBABILITIES_TO_CALIBRATE // self.head.num_outputs)
        is_whole = len(part) == len(self.examples)
        inputs = self.inputs if is_whole else self.encoder.encode(part.inputs)
        probabilities = self.scorer.unsummarised(weights, inputs)
        return {temperature.KEY: temperature.fit(probabilities, part.targets)}

    def _held_out(self, most: int) -> Examples:
        if not self.num_members:
            return self.loaded.parts["validation"]
        pooled = self.loaded.learnt_from
        holders = cross_fitting.holders(self.loaded, self.num_members)
        by_row = dataclasses.replace(pooled, inputs=np.arange(len(pooled)))
        chosen = by_row.take(holders[:, 0] != cross_fitting.NO_MEMBER).sample(most)
        places = chosen.inputs
        chosen = dataclasses.replace(chosen, inputs=pooled.inputs[places])
        return cross_fitting.with_holders(chosen, holders[places])

    def _for_head(self, predicted: PyTree, part: Examples) -> tuple[Any, ...]:
        """The arguments of `Head.calibration`."""
        clusters = clusters_of(part, self.loaded)
        return exposed(predicted, part.exposure), part.targets, clusters, part.weights

    def _for_two_members(self, inputs: np.ndarray) -> np.ndarray:
        if not self.num_members:
            return inputs
        return np.hstack([inputs, np.tile(np.array([0, 1], inputs.dtype), (len(inputs), 1))])


def clusters_of(part: Examples, loaded: Loaded) -> np.ndarray | None:
    """Labels a `part`'s rows that belong together. A split by position does not tell."""
    if loaded.parts["train"].unit_of_each.by_position:
        return None
    return part.unit_of_each.clusters().astype(np.uint64)
