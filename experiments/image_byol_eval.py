"""Judging a BYOL run's encoder on labelled images, by a linear head or by fine-tuning."""

import logging
import sys
from collections.abc import Mapping
from typing import Any

from haiku_models import platform
from haiku_models.errors import UsageError
from haiku_models.runs import files
from haiku_models.tasks.images import starting
from haiku_models.tasks.images.task import image_task
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.task import Task
from haiku_models.training.transfer import Start

logger = logging.getLogger(__name__)


class ByolEvaluation(GradientExperiment):
    """Puts a new head on the online encoder. A frozen one runs in evaluation mode."""

    TIES_GO_TO_LATER = True
    VALIDATIONS_A_RUN = 10

    def make_task(self) -> Task:
        keys = "init_from", "checkpoint_to_evaluate"
        return image_task(self, start_keys=keys, open_start=_encoder_alone)

    def check_config(self) -> None:
        super().check_config()
        if self.config.init_from and self.config.checkpoint_to_evaluate:
            raise UsageError("init_from and checkpoint_to_evaluate both name a run. Give only one.")

    def needs_start(self) -> str | None:
        """Says why the config must name a run, if it must."""
        if self.config.allow_train_from_scratch:
            return None
        return (
            "checkpoint_to_evaluate: expected the folder of an image_byol run. To judge an encoder "
            "with random weights, give --config.allow_train_from_scratch."
        )

    def model_section(self) -> Mapping[str, Any]:
        """That of the run which is judged."""
        model = self.inherited_model()
        if files.plain(model) != files.plain(self.config.model) and not self.is_finished:
            logger.info(
                "The model is that run's %s, so the `model` keys are unused.", model["name"]
            )
        return model

    def default_steps(self) -> int:
        """10 epochs, also for a random encoder, which is the control."""
        return self.steps_of_epochs(10, 100, 100_000)


def _encoder_alone(run: str, kind: str, key: str) -> Start:
    """The last layer is new, though the run be a classifier's of the same classes."""
    return starting.without_classes(starting.opened(run, kind, key))


if __name__ == "__main__":
    platform.main(ByolEvaluation, sys.argv)
