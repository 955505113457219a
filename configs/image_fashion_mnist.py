"""A shallow ResNet on Fashion-MNIST, as Debian's dataset-fashion-mnist installs it.

    haiku-models train --config=image_fashion_mnist --devices=2 [--config.data.path=FOLDER]

It reaches a test accuracy of 92% within 10 minutes on two CPU cores.
"""

from ml_collections import ConfigDict

from haiku_models.config import base
from haiku_models.configs import image_resnet


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = image_resnet.get_config()
    settings = config.experiment_kwargs.config
    settings.data.path = "/usr/share/datasets/fashion-mnist"
    settings.data.validation_fraction = 0.05
    with settings.unlocked():
        settings.model = base.model_section("resnet")
    settings.epochs = 4.0
    settings.validation_interval = 1200
    settings.augment.pad = 0
    settings.augment.flip = settings.augment.flip_in_evaluation = True
    return config
