"""A contextual bandit, played by Gated Linear Networks (GLCB) beside three baselines.

    haiku-models train --config=bandit_gln [--config.data.path=FILE --config.data.target=COLUMN]

With no flags it plays the wheel task for 5,000 steps, in under a minute on two CPU cores, to about
40% of uniform play's regret. On a table, the actions are the target's classes, and the right one
pays 1.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from haiku_models.config import base, rules
from haiku_models.config.rules import Draft
from haiku_models.data.bandits import WHEEL
from haiku_models.data.tables.spec import TableSpec


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.base_config("haiku_models.experiments.bandit_gln:BanditGLN")
    config.training_steps = 5000
    config.best_model_eval_metric = ""  # Regret only adds up, so the result is the last step's.
    settings = config.experiment_kwargs.config
    settings.data = base.section(TableSpec(path=WHEEL, test_fraction=0.0))
    settings.init_from = placeholder(str)
    settings.model = base.model_section("bernoulli_gln")
    settings.model.output_sizes = (32, 8)
    settings.batch_size = 1
    settings.eval_batch_size = 128
    settings.validation_interval = 500
    settings.optimizer.learning_rate = 0.2
    settings.optimizer.warmup_steps = 0
    settings.optimizer.final_fraction = 0.2
    settings.optimizer.clip_norm = 1.0
    settings.bandit = ConfigDict(
        {"exploration": 0.1, "epsilon": 0.05, "rewards": placeholder(str), "wheel_delta": 0.95}
    )
    return rules.finish(config, _choose_gates)


def _choose_gates(draft: Draft) -> None:
    """The wheel's prizes lie in a thin rim, which takes more gates, further out, to cut off."""
    if draft["data.path"] == WHEEL:
        draft.suggest({"model.context_dim": 6, "model.offset_std": 1.5})
