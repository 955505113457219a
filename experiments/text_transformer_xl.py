"""Transformer-XL on running text."""

import sys

from haiku_models import platform
from haiku_models.tasks.text.running import RunningText
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.task import Task


class TextTransformerXL(GradientExperiment):
    """Predicts each token of a corpus from those before it in the same file."""

    VALIDATIONS_A_RUN = 10

    def make_task(self) -> Task:
        return RunningText(self)


if __name__ == "__main__":
    platform.main(TextTransformerXL, sys.argv)
