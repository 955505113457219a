"""ResNet-50 on ImageNet: 90 epochs of Nesterov SGD in bfloat16, at 224 pixels.

    haiku-models train --config=image_imagenet [--config.data.path=FOLDER]

It reads tfds:imagenet2012 by default, or a folder with train/ and val/. Recipes of this kind reach
76 to 77% top-1 (Goyal et al. 2017; He et al. 2019). This one has not been run to the end.
"""

from ml_collections import ConfigDict

from haiku_models.config import base
from haiku_models.configs import image_resnet


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = image_resnet.get_config()
    config.save_checkpoint_interval = 600.0
    settings = config.experiment_kwargs.config
    settings.data.path = "tfds:imagenet2012"
    settings.data.test_fraction = 0.0
    settings.data.size = 224
    settings.data.crop_fraction = 0.875
    with settings.unlocked():
        settings.model = base.model_section("resnet50")
    settings.model.zero_init_residual = True
    settings.batch_size = settings.eval_batch_size = 256
    settings.epochs = 90.0
    settings.precision = "bfloat16"
    settings.augment.least_area = 0.08
    settings.augment.flip = True
    settings.optimizer.reference_batch_size = 256
    settings.optimizer.weight_decay = 1e-4
    return config
