"""Judging a BYOL run's encoder on labelled images, by a linear head or by fine-tuning."""

import functools
import logging
import sys
from collections.abc import Mapping
from typing import Any

import jax
import optax

from haiku_models import platform
from haiku_models.errors import UsageError
from haiku_models.runs import files
from haiku_models.tasks.images import starting
from haiku_models.tasks.images.experiment import ImageExperiment
from haiku_models.training.state import PyTree

logger = logging.getLogger(__name__)


class ByolEvaluation(ImageExperiment):
    """Puts a new head on the online encoder. A frozen one runs in evaluation mode."""

    def check_config(self) -> None:
        super().check_config()
        if self.config.init_from and self.config.checkpoint_to_evaluate:
            raise UsageError("init_from and checkpoint_to_evaluate both name a run. Give only one.")

    def has_start(self) -> bool:
        return bool(self.config.checkpoint_to_evaluate or self.config.init_from)

    def needs_start(self) -> str | None:
        if self.config.allow_train_from_scratch:
            return None
        return (
            "checkpoint_to_evaluate: expected the folder of an image_byol run. To judge an encoder "
            "with random weights, give --config.allow_train_from_scratch."
        )

    @functools.cached_property
    def start(self) -> starting.Start | None:
        key = "init_from" if self.config.init_from else "checkpoint_to_evaluate"
        return starting.earlier_run(self.config[key], self.KIND, key) if self.has_start() else None

    def model_section(self) -> Mapping[str, Any]:
        if self.start is None:
            return self.config.model
        if (model := self.start.setup.model) != files.plain(self.config.model):
            logger.info(
                "The model is that run's %s, so the `model` keys are unused.", model["name"]
            )
        return model

    def forward(self, inputs: jax.Array, is_training: bool) -> jax.Array:
        return self.build_model()(inputs, is_training and not self.config.freeze_backbone)

    def loss(self, outputs: jax.Array, batch: PyTree) -> jax.Array:
        return optax.softmax_cross_entropy(outputs, batch["targets"])


if __name__ == "__main__":
    platform.main(ByolEvaluation, sys.argv)
