"""Judging a BYOL run's encoder on labelled images, by a linear head or by fine-tuning."""

import dataclasses
import functools
import sys
from collections.abc import Mapping
from typing import Any

from haiku_models import findings, platform
from haiku_models.data.images.dataset import Images
from haiku_models.errors import UsageError
from haiku_models.experiments.image_resnet import ImageClassifier
from haiku_models.runs import files
from haiku_models.tasks.images import models
from haiku_models.tasks.images.encoder import ImageEncoder
from haiku_models.tasks.supervised import Supervised
from haiku_models.training.transfer import Start

logger = findings.logger(__name__)


class ByolEvaluation(ImageClassifier):
    """Puts a new head on the online encoder. A frozen encoder runs in evaluation mode."""

    def make_task(self) -> Supervised:
        keys = "init_from", "checkpoint_to_evaluate"
        encoders = dataclasses.replace(models.MODELS, start_keys=keys, open_start=_encoder_alone)
        return _Probing(self, Images, ImageEncoder, encoders)

    def check_config(self) -> None:
        super().check_config()
        if self.config.init_from and self.config.checkpoint_to_evaluate:
            raise UsageError("init_from and checkpoint_to_evaluate both name a run. Give only one.")

    def default_steps(self) -> int:
        """10 epochs, also for a random encoder, which is the control."""
        return self.steps_of_epochs(10, 100, 100_000)


class _Probing(Supervised):
    """Takes the `model` section from the run that is evaluated, if the config names one."""

    def check_without_start(self) -> None:
        if not self.config.allow_train_from_scratch:
            raise UsageError(
                "checkpoint_to_evaluate: expected the folder of an image_byol run. To judge an "
                "encoder with random weights, give --config.allow_train_from_scratch."
            )

    @functools.cached_property
    def model(self) -> Mapping[str, Any]:
        model = self.inherited_model()
        if files.plain(model) != files.plain(self.config.model) and not self.is_finished:
            name = model["name"]
            logger.info("The model is that run's %s, so the `model` keys are unused.", name)
        return model


def _encoder_alone(run: str, kind: str, key: str) -> Start:
    """The last layer is new, even if the run is a classifier of the same classes."""
    return models.without_classes(models.open_start(run, kind, key))


if __name__ == "__main__":
    platform.main(ByolEvaluation, sys.argv)
