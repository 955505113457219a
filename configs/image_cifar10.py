"""ResNet-20 on CIFAR-10: batch 128, SGD at 0.1, shifts of 4 pixels and flips.

    haiku-models train --config=image_cifar10 [--config.data.path=FOLDER]

It reads tfds:cifar10 by default. Its length is sized for two CPU cores: docs/benchmarks.md has the
score. He et al. (2016) take 64,000 steps to 91.25% on the whole set, which has not been run here.
"""

from ml_collections import ConfigDict

from haiku_models.configs import image_resnet


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = image_resnet.get_config()
    config.training_steps = 1450
    settings = config.experiment_kwargs.config
    settings.data.path = "tfds:cifar10"
    settings.data.validation_fraction = 0.05
    settings.batch_size = 128
    settings.model.zero_init_residual = True
    settings.optimizer.weight_decay = 2e-3
    settings.augment.pad = 2
    settings.augment.flip = True
    return config
