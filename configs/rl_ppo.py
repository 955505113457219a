"""PPO, for discrete or continuous actions.

    haiku-models train --config=rl_ppo [--config.env.name=Acrobot-v1]

With no flags it trains on CartPole-v1, in under 30 seconds on two CPU cores, to a test return of
about 500. It needs the `rl` extra.
"""

from ml_collections import ConfigDict

from haiku_models.config import base, presets

_PRESETS: dict[str, dict[str, object]] = {
    "CartPole-v1": {"env.steps": 200_000},
    "Acrobot-v1": {"env.steps": 1_000_000},
    "Pendulum-v1": {"env.steps": 500_000, "discount": 0.95, "ppo.entropy_weight": 0.0},
    "Breakout-MinAtar": {
        "env.steps": 4_000_000,
        "batch_size": 64,
        "minibatch_size": 1024,
        "model.activation": "relu",
        "normalize_observations": False,
        "optimizer.learning_rate": 5e-3,
    },
}
_WITH_MEMORY = {kind: {"env.steps": 500_000} for kind in ("gru", "transformer_xl")}
_ATARI = {"ppo.clip": 0.1, "optimizer.learning_rate": 2.5e-4}


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = base.control_config("haiku_models.experiments.rl_ppo:PPOExperiment", "CartPole-v1")
    config.log_train_data_interval = 10.0
    settings = config.experiment_kwargs.config
    settings.env.steps = 1_000_000
    settings.batch_size = 8
    settings.rollout_length = 128
    settings.minibatch_size = 256
    settings.normalize_observations = settings.normalize_rewards = True
    settings.optimizer.learning_rate = 1e-3
    settings.optimizer.clip_norm = 0.5
    settings.ppo = ConfigDict(
        {
            "epochs": 4,
            "gae_lambda": 0.95,
            "clip": 0.2,
            "value_weight": 0.5,
            "entropy_weight": 0.01,
            "log_std": -0.5,
        }
    )
    presets.attach(config, "model.memory", _WITH_MEMORY)
    presets.attach(config, "env.name", _PRESETS)
    base.attach_atari(config, _ATARI)
    return config.lock()
