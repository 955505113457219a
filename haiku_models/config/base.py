"""The pieces from which recipes are built. docs/configuration.md explains each key."""

import dataclasses
import types
import typing
from typing import Any

from jaxline import base_config as jaxline_config
from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference, placeholder

from haiku_models.config import optax_names, own_models, torso_keys
from haiku_models.nets import registry

SHARED_WITH_EXPERIMENT = {
    "random_seed": int,
    "training_steps": int,
    "best_model_eval_metric": str,
    "best_model_eval_metric_higher_is_better": bool,
}
"""jaxline's keys that are in the experiment's section too, with their types."""


def base_config(experiment: str) -> ConfigDict:
    """Returns jaxline's base config with the keys that every experiment here has.

    Args:
      experiment: the class to run, as `MODULE:CLASS` or `FILE.py:CLASS`.
    """
    config = jaxline_config.get_base_config()
    # These keep jaxline's meaning, but get a declared type, so that flags can set or unset them.
    retyped = {
        "training_steps": placeholder(int),
        "save_checkpoint_interval": 30.0,
        "log_train_data_interval": FieldReference(100.0),
        "logging_interval_type": FieldReference("steps"),
        "checkpoint_interval_type": placeholder(str),
        "periodic_action_growth_ratios": placeholder(tuple),
        "best_model_eval_metric_higher_is_better": placeholder(bool),
    }
    for key, value in retyped.items():
        del config[key]
        config[key] = value
    config.best_model_eval_metric = "loss"
    config.max_checkpoints_to_keep = 2
    config.experiment = experiment
    config.checkpoint_dir = placeholder(str)

    settings = config.experiment_kwargs.config = ConfigDict()
    for key in SHARED_WITH_EXPERIMENT:  # jaxline gives an experiment only `experiment_kwargs`.
        settings[key] = config.get_ref(key)
    settings.seeds = 1
    settings.batch_size = 64
    settings.eval_batch_size = 1024
    settings.epochs = placeholder(float)
    settings.validation_interval = placeholder(int)
    settings.early_stopping_patience = placeholder(int)
    settings.ema_decay = placeholder(float)
    settings.precision = "float32"
    settings.matmul_precision = placeholder(str)
    settings.parallelism = "pmap"
    settings.log_histograms = False
    settings.optimizer = ConfigDict(
        {
            "learning_rate": 1e-3,
            "schedule": "cosine",
            "warmup_steps": placeholder(int),
            "decay_steps": placeholder(int),
            "final_fraction": 0.01,
            "clip_norm": placeholder(float),
        }
    )
    return config


def gradient_config(experiment: str) -> ConfigDict:
    """Returns `base_config` with the keys of a `GradientExperiment`."""
    config = base_config(experiment)
    settings = config.experiment_kwargs.config
    settings.accumulation_steps = 1
    settings.batch_norm = placeholder(str)
    settings.optimizer.name = "adamw"
    settings.optimizer.weight_decay = 0.0
    settings.optimizer.momentum = optax_names.MOMENTUM
    settings.optimizer.beta2 = optax_names.BETA2
    return config


def supervised_config(experiment: str, data: Any, model: str = "mlp_ensemble") -> ConfigDict:
    """Returns `gradient_config` with the keys that `Supervised` reads, for a dataset of your own.

    Args:
      experiment: as for `base_config`.
      data: the defaults of the `data` section: an instance of the dataset's `SPEC`.
      model: a registry entry, or a user's FILE.py:NAME.
    """
    config = gradient_config(experiment)
    settings = config.experiment_kwargs.config
    settings.data = section(data)
    settings.model = model_section(model)
    settings.init_from = placeholder(str)
    settings.freeze_backbone = False
    add_loss_keys(settings)
    settings.optimizer.clip_norm = 1.0
    return config


def control_config(experiment: str, environment: str) -> ConfigDict:
    """Returns `gradient_config` with the keys of a `ControlExperiment`, except the algorithm's."""
    config = gradient_config(experiment)
    config.best_model_eval_metric = "return"
    settings = config.experiment_kwargs.config
    del settings["accumulation_steps"]
    del settings["batch_norm"]
    settings.env = ConfigDict(
        {
            "name": environment,
            "kwargs": ConfigDict(),
            "kwargs_as_python": "{}",
            "steps": placeholder(int),
            "max_steps": placeholder(int),
            "subprocesses": False,
            "workers": placeholder(int),
            "timeout": placeholder(float),
            "overlap": placeholder(bool),
            "masks": placeholder(bool),
            "channels": placeholder(str),
            "atari": placeholder(bool),
            "log_info": placeholder(str),
            "ignore": placeholder(str),
            "earlier_opponents": placeholder(float),
            "random_replies": placeholder(float),
            "hindsight": placeholder(float),
        }
    )
    settings.data = ConfigDict(
        {key: placeholder(str) for key in ("path", "delimiter", "encoding", "sheet")}
    )
    settings.data.header = placeholder(bool)
    settings.model = model_section("rl_mlp")
    torso_keys.add(settings.model, {})
    settings.init_from = placeholder(str)
    settings.optimizer.warmup_steps = 0
    settings.rollout_length = 128
    settings.minibatch_size = 256
    settings.discount = 0.99
    settings.normalize_observations = settings.normalize_rewards = False
    settings.evaluation_actions = "best"
    settings.validation_episodes = 32
    settings.test_episodes = 100
    return config


def soft_actor_section() -> ConfigDict:
    """Returns the `sac` keys, as plain SAC has them."""
    keys = ConfigDict({"tau": 0.005, "temperature": 1.0, "learn_temperature": True})
    keys.target_entropy = placeholder(float)
    keys.atoms = placeholder(int)
    keys.policy_delay = placeholder(int)
    return keys


def image_config(experiment: str) -> ConfigDict:
    """Returns `gradient_config` with the keys for images, except `data` and `model`."""
    config = gradient_config(experiment)
    config.best_model_eval_metric = "accuracy"
    config.log_train_data_interval = 20.0
    settings = config.experiment_kwargs.config
    settings.eval_batch_size = 128
    settings.optimizer.reference_batch_size = placeholder(int)
    settings.pretrained = placeholder(str)
    settings.init_from = placeholder(str)
    settings.freeze_backbone = False
    add_loss_keys(settings)
    settings.label_smoothing = 0.0
    settings.fit_temperature = FieldReference(True)
    settings.augment = ConfigDict(
        {
            "pad": placeholder(int),
            "crop": placeholder(int),
            "flip": placeholder(bool),
            "flip_in_evaluation": False,
            "least_area": placeholder(float),
            "mixup": 0.0,
        }
    )
    return config


def graph_config(experiment: str) -> ConfigDict:
    """Returns `gradient_config` with the keys for graphs, except `data` and `model`."""
    config = gradient_config(experiment)
    settings = config.experiment_kwargs.config
    settings.eval_batch_size = 256
    settings.init_from = placeholder(str)
    settings.freeze_backbone = False
    add_loss_keys(settings, "mse")
    settings.num_members = placeholder(int)
    settings.optimizer.beta2 = 0.99
    settings.optimizer.clip_norm = 1.0
    return config


def language_config(experiment: str) -> ConfigDict:
    """Returns `gradient_config` with a language model's keys, except `data` and `model`."""
    config = gradient_config(experiment)
    config.log_train_data_interval = 50.0
    settings = config.experiment_kwargs.config
    settings.init_from = placeholder(str)
    settings.sequence_length = settings.memory_length = 32
    settings.eval_memory_length = 128
    settings.eval_batch_size = 16
    settings.optimizer.beta2 = 0.99
    settings.optimizer.clip_norm = 1.0
    settings.optimizer.weight_decay = 0.1
    return config


def add_loss_keys(settings: ConfigDict, regression_loss: str | None = None) -> None:
    """Adds the keys that choose a regression's loss."""
    settings.regression_loss = regression_loss or placeholder(str)
    settings.quantile = placeholder(float)
    settings.tweedie_power = placeholder(float)


def model_section(name: str) -> ConfigDict:
    """Returns the `model` keys of a registry entry, or of a user's FILE.py:NAME."""
    name = own_models.register(name) if own_models.is_own(name) else name
    return ConfigDict({"name": name, **registry.entry(name).arguments})


def section(defaults: Any) -> ConfigDict:
    """Returns a dataclass instance as config keys; its optional fields keep their types."""
    keys = ConfigDict()
    for field in dataclasses.fields(defaults):
        value = getattr(defaults, field.name)
        options = typing.get_args(field.type)
        if types.NoneType in options:
            kind = (typing.get_origin(options[0]) or options[0]) if len(options) == 2 else object
            value = FieldReference(value, field_type=kind)
        keys[field.name] = value
    return keys
