"""A CNN-LSTM that classifies or scores the texts in a table."""

import sys

from haiku_models import platform
from haiku_models.data.text.labelled import LabelledTexts
from haiku_models.tasks.models import Models
from haiku_models.tasks.supervised import Supervised
from haiku_models.tasks.text.encoder import TextEncoder
from haiku_models.training.gradient import GradientExperiment


class TextClassifier(GradientExperiment):
    """Predicts a class, or a number, from a text."""

    VALIDATIONS_PER_RUN = 25

    def make_task(self) -> Supervised:
        models = Models(
            "sentence", regression_loss="mse", last_layer="output", keeps_last_layer=False
        )
        return Supervised(self, LabelledTexts, TextEncoder, models)

    def default_steps(self) -> int:
        """Eight epochs, within limits."""
        return self.steps_of_epochs(8, 300, 30_000)


if __name__ == "__main__":
    platform.main(TextClassifier, sys.argv)
