"""BYOL as published: ResNet-50 on ImageNet at batch 4,096, for 40, 100, 300 or 1,000 epochs.

    haiku-models train --config=image_byol_imagenet[:EPOCHS] [--config.data.path=FOLDER]

Grill et al. (2020) report 72.5% top-1 with a linear head after 300 epochs, and 74.3% after 1,000.
This recipe has not been run to the end.
"""

from ml_collections import ConfigDict

from haiku_models.config import base
from haiku_models.configs import image_byol
from haiku_models.errors import check_choice

_PRESETS = {  # the rate at batch 256, the weight decay, and the target's first decay
    "40": (0.45, 1e-6, 0.97),
    "100": (0.45, 1e-6, 0.99),
    "300": (0.3, 1e-6, 0.99),
    "1000": (0.2, 1.5e-6, 0.996),
}
_IMAGES = 1_281_167
_WARMUP_EPOCHS = 10


def get_config(epochs: str = "300") -> ConfigDict:
    """Returns the recipe."""
    check_choice("--config=image_byol_imagenet:EPOCHS", epochs, _PRESETS)
    config = image_byol.get_config()
    config.save_checkpoint_interval = 600.0
    settings = config.experiment_kwargs.config
    settings.data.update(path="tfds:imagenet2012", test_fraction=0.0, size=256)
    with settings.unlocked():
        settings.model = base.model_section("resnet50")
    settings.model.zero_init_residual = True
    settings.heads.update(hidden_size=4096, projection_size=256)
    settings.views.update(size=224, least_area=0.08, blur=True)
    settings.batch_size = 4096
    settings.epochs = float(epochs)
    settings.precision = "bfloat16"
    optimizer = settings.optimizer
    optimizer.learning_rate, optimizer.weight_decay, settings.target_decay = _PRESETS[epochs]
    optimizer.warmup_steps = _WARMUP_EPOCHS * _IMAGES // settings.batch_size
    return config
