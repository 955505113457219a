"""Double DQN, for discrete actions.

    haiku-models train --config=rl_dqn [--config.env.name=gymnasium:CartPole-v1]

With no flags it trains on CartPole-v1, in about 30 seconds on two CPU cores, to a test return of
about 500. It needs the `rl` extra.
"""

from ml_collections import ConfigDict

from haiku_models.config import base, presets

_PRESETS = {"CartPole-v1": {"env.steps": 200_000, "replay.capacity": 20_000}}
_ATARI = {
    "minibatch_size": 32,
    "replay.capacity": 400_000,
    "replay.start": 50_000,
    "replay.updates": 32,
    "dqn.target_period": 16,
    "dqn.final_epsilon": 0.01,
    "dqn.exploration_fraction": 0.1,
    "optimizer.learning_rate": 1e-4,
}


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.control_config("haiku_models.experiments.rl_dqn:DQNExperiment", "CartPole-v1")
    config.log_train_data_interval = 20.0
    settings = config.experiment_kwargs.config
    settings.env.steps = 300_000
    settings.model.activation = "relu"
    settings.batch_size = 4
    settings.rollout_length = 32
    settings.minibatch_size = 64
    settings.normalize_observations = True
    settings.optimizer.learning_rate = 1e-3
    settings.optimizer.clip_norm = 10.0
    settings.replay = ConfigDict({"capacity": 100_000, "start": 1000, "updates": 16})
    settings.dqn = ConfigDict(
        {"target_period": 4, "final_epsilon": 0.05, "exploration_fraction": 0.2}
    )
    presets.attach(config, "env.name", _PRESETS)
    base.attach_atari(config, _ATARI)
    return config.lock()
