"""ResNet-20 on CIFAR-10: 64,000 steps of batch 128, SGD at 0.1, shifts of 4 pixels and flips.

    haiku-models train --config=image_cifar10 [--config.data.path=FOLDER]

It reads tfds:cifar10 by default. He et al. (2016) reach 91.25%, with a stepped schedule in place
of the cosine. This recipe has not been run to the end: on a CPU, use image_cifar10_quick.
"""

from ml_collections import ConfigDict

from haiku_models.configs import image_resnet


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = image_resnet.get_config()
    config.training_steps = 64_000
    settings = config.experiment_kwargs.config
    settings.data.path = "tfds:cifar10"
    settings.batch_size = 128
    settings.label_smoothing = 0.0
    settings.optimizer.name = "sgd"
    settings.optimizer.weight_decay = 1e-4
    settings.augment.pad = 4
    settings.augment.flip = True
    return config
