"""Image classification with a small ResNet, trained from scratch.

    haiku-models train --config=image_resnet [--config.data.path=FOLDER | tfds:NAME | FILE.npz]

With no flags it trains on builtin:digits, within 90 s on two CPU cores, to a test accuracy
of 98% or more. For photographs, image_finetune does far better with few examples.
"""

from ml_collections import ConfigDict

from haiku_models.config import base, rules
from haiku_models.data.images.spec import ImageSpec
from haiku_models.tasks.images import setup


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.image_config("haiku_models.experiments.image_resnet:ImageClassifier")
    settings = config.experiment_kwargs.config
    settings.data = base.section(ImageSpec())
    settings.model = base.model_section("resnet20")
    settings.batch_size = 64
    settings.label_smoothing = 0.1
    settings.optimizer.name = "nesterov"
    settings.optimizer.learning_rate = 0.1
    settings.optimizer.weight_decay = 5e-4
    settings.optimizer.final_fraction = 0.0
    return rules.finish(config, setup.regression_defaults)
