"""Judging a BYOL run's encoder on labelled images, by a linear head or by fine-tuning."""

import dataclasses
import functools
import logging
import sys
from collections.abc import Mapping
from typing import Any

from haiku_models import platform
from haiku_models.errors import UsageError
from haiku_models.runs import files
from haiku_models.tasks.images import starting
from haiku_models.tasks.images.experiment import ImageExperiment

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
        if not self.has_start():
            return None
        start = starting.earlier_run(self.config[key], self.KIND, key)
        # With no classes it has no head to keep, though the run be a classifier's.
        return start._replace(setup=dataclasses.replace(start.setup, classes=()))

    def model_section(self) -> Mapping[str, Any]:
        if self.start is None:
            return self.config.model
        if (model := self.start.setup.model) != files.plain(self.config.model):
            logger.info(
                "The model is that run's %s, so the `model` keys are unused.", model["name"]
            )
        return model

    def default_steps(self) -> int:
        """10 epochs, also for a random encoder, which is the control."""
        return self.steps_of_epochs(10, 100, 100_000)


if __name__ == "__main__":
    platform.main(ByolEvaluation, sys.argv)
