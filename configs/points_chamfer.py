"""An MLP that moves a cloud of points onto another, by the Chamfer distance.

    haiku-models train --config=points_chamfer
        [--config.data.path=SOURCE --config.data.target_path=TARGET]

With no flags it moves a generated sphere onto a torus, within 90 s on two CPU cores, to a
Chamfer distance under 0.005.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from haiku_models.config import base, rules
from haiku_models.data.points.pair import PairSpec


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.gradient_config("haiku_models.experiments.points_chamfer:ChamferRegression")
    config.best_model_eval_metric = "chamfer"
    config.log_train_data_interval = 10.0
    settings = config.experiment_kwargs.config
    settings.data = base.section(PairSpec())
    settings.model = base.model_section("point_mlp")
    settings.init_from = placeholder(str)
    settings.batch_size = 5000
    settings.eval_batch_size = 8192
    settings.optimizer.name = "adabelief"
    settings.optimizer.learning_rate = 1e-3
    return rules.finish(config)
