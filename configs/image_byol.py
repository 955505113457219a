"""BYOL: pre-training a small ResNet on images that need no labels.

    haiku-models train --config=image_byol [--config.data.path=FOLDER | tfds:NAME | FILE.npy]

With no flags it trains on builtin:digits, within 4 minutes on two CPU cores, and its probe reaches
a test accuracy of about 92%. image_byol_eval judges the result.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference, placeholder

from haiku_models.config import base, rules
from haiku_models.data.images.spec import ImageSpec
from haiku_models.training.two_views import Views


def encoder() -> ConfigDict:
    """Returns the `model` keys, which image_byol_eval shares."""
    model = base.model_section("resnet")
    model.channels_per_group = (16, 48, 128)
    return model


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.gradient_config("haiku_models.experiments.image_byol:Byol")
    config.best_model_eval_metric = ""  # A collapse has the best loss, and labels must not choose.
    config.log_train_data_interval = 20.0
    settings = config.experiment_kwargs.config
    settings.data = base.section(ImageSpec())
    settings.init_from = placeholder(str)
    settings.model = encoder()
    settings.heads = ConfigDict({"hidden_size": 512, "projection_size": 128})
    settings.views = base.section(Views(least_area=0.3, blur=False))
    settings.target_decay = 0.97
    settings.batch_size = settings.eval_batch_size = 128
    settings.optimizer.name = "lars"
    settings.optimizer.learning_rate = 4.0
    settings.optimizer.reference_batch_size = FieldReference(256)
    settings.optimizer.weight_decay = 1e-6
    settings.optimizer.final_fraction = 0.0
    return rules.finish(config)
