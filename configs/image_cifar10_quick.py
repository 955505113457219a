"""ResNet-20 on CIFAR-10 in about 20 minutes on two CPU cores.

    haiku-models train --config=image_cifar10_quick --devices=2 [--config.data.path=FOLDER]

It trains on crops of 28 pixels, at a high rate. From 15,000 of the training images it reaches a
test accuracy of about 79%.
"""

from ml_collections import ConfigDict

from haiku_models.configs import image_resnet


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = image_resnet.get_config()
    config.training_steps = 1400
    settings = config.experiment_kwargs.config
    settings.data.path = "tfds:cifar10"
    settings.data.validation_fraction = 0.04
    settings.batch_size = 128
    settings.validation_interval = 700
    settings.optimizer.learning_rate = 0.3
    settings.optimizer.weight_decay = 1e-3
    settings.augment.crop = 28
    settings.augment.flip = settings.augment.flip_in_evaluation = True
    return config
