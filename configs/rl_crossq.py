"""CrossQ, for continuous actions within bounds.

    haiku-models train --config=rl_crossq [--config.env.name=gymnasium:Hopper-v5]

With no flags it trains on Pendulum-v1, in under a minute on two CPU cores, to a test return of
about -140. It needs the `rl` extra.
"""

from ml_collections import ConfigDict

from haiku_models.rl import tuning


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = tuning.soft_actor_config("haiku_models.experiments.rl_crossq:CrossQExperiment")
    settings = config.experiment_kwargs.config
    settings.model.norm = "batch"
    settings.optimizer.momentum = 0.5
    settings.crossq = ConfigDict({"policy_delay": 3, "temperature": 0.1, "learn_temperature": True})
    return tuning.finish(config, tuning.for_soft_actor)
