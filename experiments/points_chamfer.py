"""Moving a source cloud onto a target, by descending the Chamfer distance between them.

Axes: B rows of the batch on this device, D coordinates.
"""

import functools
import sys

import jax

from haiku_models import platform
from haiku_models.nets.points import squared_distances
from haiku_models.tasks.points import PointClouds
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.state import AXIS, PyTree


class ChamferRegression(GradientExperiment):
    """Each device moves its share of the points, and seeks their neighbours on all devices."""

    VALIDATIONS_PER_RUN = 20

    def make_task(self) -> PointClouds:
        return PointClouds(self)

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array:
        gather = functools.partial(jax.lax.all_gather, axis_name=AXIS, tiled=True)
        targets = batch["targets"]
        input_weights = batch["input_weights"]
        target_weights = batch["target_weights"]
        to_targets = squared_distances(outputs, gather(targets), gather(target_weights) > 0)
        to_outputs = squared_distances(targets, gather(outputs), gather(input_weights) > 0)
        return input_weights * to_targets + target_weights * to_outputs


if __name__ == "__main__":
    platform.main(ChamferRegression, sys.argv)
