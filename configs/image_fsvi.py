"""Image classification with a stochastic ResNet, which estimates its uncertainty.

    haiku-models train --config=image_fsvi [--config.data.path=FOLDER] [--config.data.classes=A,B]
        [--config.model.linear_model=False | --config.model.stochastic_parameters=False]

With no flags it trains on builtin:digits, within a minute on two CPU cores, to a test accuracy of
98% or more. docs/benchmarks.md compares it with the deterministic network.
"""

from ml_collections import ConfigDict

from haiku_models.config import base, rules
from haiku_models.data.images.spec import ImageSpec


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.image_config("haiku_models.experiments.image_fsvi:StochasticClassifier")
    config.best_model_eval_metric = "nll"
    settings = config.experiment_kwargs.config
    del settings["pretrained"]
    settings.data = base.section(ImageSpec())
    settings.model = base.model_section("resnet_fsvi")
    settings.num_samples = 10
    settings.prior_variance = 1.0
    settings.kl_scale = 0.02
    settings.context = ConfigDict({"kind": "blend", "every": 8})
    settings.optimizer.name = "nesterov"
    settings.optimizer.learning_rate = 0.1
    settings.optimizer.weight_decay = 5e-4
    settings.optimizer.final_fraction = 0.0
    return rules.finish(config)
