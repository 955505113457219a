"""Upgrading what an earlier release stored, in memory, on reading. No other module knows of one.

Format 1 was written by two releases. The first stored fewer fields, and no `defaults_version`.
A resumed run rewrites its files one at a time, so only `config` goes by the format version. The
other functions go by what they are given, and leave today's form as it is.
"""

import copy
import json
import math
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import jax
import numpy as np

from haiku_models import redaction
from haiku_models.config import kwargs, resolve, values
from haiku_models.runs import containers, trees

# Format 1 does not record which keys the user gave. These are the values that were defaults and no
# longer are, by `defaults_version`, by the start of the recipe's name, and by key. Any other value
# that differs from today's default was the user's.
_PLAIN_TARGETS = {"data.target_encoding": [None], "data.target_limits": [None]}
_ADAMW: dict[str, list[Any]] = {"optimizer.name": ["adamw"], "optimizer.beta2": [0.99]}
_FORMER_DEFAULTS: dict[int, dict[str, Mapping[str, list[Any]]]] = {
    1: {
        "table_gln": _PLAIN_TARGETS,
        "table_mlp": {
            **_PLAIN_TARGETS,
            **_ADAMW,
            "model.name": ["mlp_ensemble"],
            "optimizer.learning_rate": [0.003],
            "optimizer.weight_decay": [0.02],
            "batch_size": [64],
            "ema_decay": [None],
            "nll_beta": [None],
        },
        "crystal_cgcnn": {
            **_ADAMW,
            "graph.merge_equivalent": [None],
            "regression_loss": ["mae"],
            "optimizer.learning_rate": [0.01],
            "optimizer.weight_decay": [0.01],
            "batch_size": [32],
        },
        "rl_": {
            "env.steps": [20_000, 100_000, 200_000, 300_000, 500_000, 1_000_000, 4_000_000],
            "env.overlap": [None],
            "env.atari": [None],
            "env.max_steps": [None],
            "validation_interval": [None],
            "validation_episodes": [32],
            "test_episodes": [100],
            "batch_size": [8, 16, 64],
            "rollout_length": [32, 128],
            "minibatch_size": [64, 128, 256, 1024],
            "discount": [0.95, 0.99],
            "normalize_observations": [True, False],
            "normalize_rewards": [True],
            "optimizer.learning_rate": [0.001, 0.002, 0.005],
            "model.hidden_sizes": [[64, 64], [128, 128]],
            "model.activation": ["tanh", "relu"],
            "model.norm": [None],
            "replay.capacity": [20_000, 100_000],
            "replay.start": [1000],
            "replay.updates": [16],
            "ppo.epochs": [4],
            "ppo.clip": [0.2],
            "ppo.gae_lambda": [0.95],
            "ppo.entropy_weight": [0.0, 0.01],
            "ppo.log_std": [-0.5],
            "pqn.epochs": [4],
            "pqn.q_lambda": [0.8],
            "pqn.final_epsilon": [0.05],
            "pqn.exploration_fraction": [0.2],
            "dqn.target_period": [4],
            "dqn.final_epsilon": [0.05],
            "dqn.exploration_fraction": [0.2],
            "sac.tau": [0.005],
            "sac.temperature": [1.0],
        },
    },
}
_WHAT_IS_LEARNT = ("data.path", "data.target", "env.name")
_FIRST_REPLAY_FIELDS = {"observation", "action", "reward", "next_observation", "terminated"}
_IN_MEMORY = "in-memory data"
_FIRST_SPANS = {
    **dict.fromkeys(("int16", "uint32", "int32", "float"), (0, 255)),
    "uint12": (0, 2**16 - 1),
}


def config(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrades config.json. "maybe_given_keys" are those that the user may have given."""
    if stored["format_version"] > 1:
        return stored
    stored = {"profile_start": None, "profile_steps": None} | copy.deepcopy(stored)
    version = stored.pop("defaults_version", None) or 1
    settings = stored["experiment_kwargs"].get("config")
    env = settings.get("env") if isinstance(settings, dict) else None
    if isinstance(env, dict) and "kwargs_as_python" in env:
        env["kwargs_as_python"] = _without_secret_arguments(env["kwargs_as_python"])
    data = settings.get("data") if isinstance(settings, dict) else None
    if isinstance(data, dict) and PurePath(str(data.get("path"))).stem == "data-in-memory":
        data["path"] = _IN_MEMORY  # It was read through a scratch file of that name.
    stored["identity"] = identity(stored["identity"])
    keys = resolve.short_keys(stored | {"identity": None})
    former_defaults = {
        key
        for recipe, defaults in _FORMER_DEFAULTS.get(version, {}).items()
        if stored["recipe"].startswith(recipe) or not resolve.is_bundled(stored["recipe"])
        for key in defaults.keys() & keys.keys()
        if keys[key] in defaults[key]
    }
    length = next((key for key in ("env.steps", "epochs") if keys.get(key)), "training_steps")
    stored["given_keys"] = sorted({length, *_WHAT_IS_LEARNT} - former_defaults)
    stored["maybe_given_keys"] = sorted(keys.keys() - former_defaults - {*resolve.LENGTH_KEYS})
    return redaction.settings(stored)


def identity(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades the identity of a run or of a sweep, which used to hold secrets."""
    upgraded = dict(stored)
    if "env.kwargs_as_python" in stored:
        upgraded["env.kwargs_as_python"] = _without_secret_arguments(stored["env.kwargs_as_python"])
    return redaction.settings(upgraded)


def _without_secret_arguments(as_python: str) -> str:
    texts = json.loads(as_python)
    public = json.loads(kwargs.as_python({k: values.literal(text) for k, text in texts.items()}))
    return json.dumps({name: texts[name] for name in public})


def preprocessing(stored: Any, run_config: Mapping[str, Any]) -> Any:
    """Upgrades preprocessing.json. That of a user's own task is left alone."""
    if not isinstance(stored, dict):
        return stored
    if isinstance(stored.get("conventions"), dict):  # The first release read times in UTC.
        stored = stored | {
            "conventions": {"styles": {}, "local_times": False, **stored["conventions"]}
        }
    if stored.get("kind") == "labelled texts":
        return {"task": "classification", **stored}
    if "action_space" in stored and "observation_space" in stored:
        return _environment(stored)
    if "data_info" in stored and "features" in stored:
        return {"kind": "tables", **stored}
    if stored.get("kind") in ("images", "clips"):
        return _images(stored)
    if stored.get("kind") == "molecules" and run_config["identity"].get("data.split") == "scaffold":
        upgraded = {"scaffolds_keep_atom_maps": "revision" not in stored, **stored}
        upgraded.pop("revision", None)
        return upgraded
    return stored


def _environment(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The first release had no masks, action heads, stacked frames or torso."""
    if "wrapped_rewards" in stored:
        return dict(stored)
    parts = _simple_spaces(stored["observation_space"])
    is_lone_grid = len(parts) == 1 and len(parts[0].get("box", ())) == 3
    first_release = {
        "kind": "environments",
        "action_masks": False,
        "picture_axes": [[0, 1, 2]] if is_lone_grid else [None] * len(parts),
        "stacked_frames": [None] * len(parts),
        "convolved": False,
        "plain_actions": True,
    }
    upgraded = first_release | dict(stored)
    upgraded["wrapped_rewards"] = upgraded.pop("revision", 1) == 1
    return upgraded


def _simple_spaces(space: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if "dict" not in space and "tuple" not in space:
        return [space]
    inner = dict(space["dict"]).values() if "dict" in space else space["tuple"]
    return [simple for part in inner for simple in _simple_spaces(part)]


def _images(stored: Mapping[str, Any]) -> dict[str, Any]:
    upgraded = dict(stored)
    if stored.get("scale"):
        upgraded.setdefault("array_spans", {"any": (0, 255 / stored["scale"])})
    if stored["view"].get("dtype") == "float32":
        upgraded["view"] = {"spans": _FIRST_SPANS, **stored["view"]}
    return upgraded


def checkpoint(tree: trees.Nested, take_snapshot: Callable[[], Any]) -> trees.Nested:
    """Gives a checkpoint of the first release the outline of its containers.

    Only the experiment's present state, from `take_snapshot`, can tell what they were.
    """
    if "outline" in tree:
        return tree
    snapshot = tree.get("experiment", {})
    if not tree["only_dicts"]:
        snapshot = trees.from_nested(take_snapshot(), snapshot)
    leaves, outline = containers.take_apart({"experiment": snapshot, "jaxline": tree["jaxline"]})
    return leaves | {"outline": json.dumps(outline), "rng_is_pmapped": True}


def snapshot(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Upgrades what an experiment's `snapshot_state` returned, given the experiment's config."""
    path = ("program", "state", "rows", "agent", "memory")
    memory: Any = stored
    for key in path:
        memory = memory.get(key) if isinstance(memory, Mapping) else None
    is_unpacked = isinstance(memory, dict) and memory.keys() == _FIRST_REPLAY_FIELDS
    if not (is_unpacked and "replay" in settings):
        return stored
    buffer = _replay_buffer(memory, settings["rollout_length"])
    others = [(keys, leaf) for keys, leaf in trees.items(stored) if keys[: len(path)] != path]
    return trees.from_items([*others, *trees.items(buffer, path)])


def _replay_buffer(stored: trees.Nested, length: int) -> trees.Nested:
    """The first release kept both observations of each transition, [seeds, envs, steps, ...].

    Today a rollout keeps each observation once, with spare places for the next observations that
    do not follow on. This repeats the layout of `replay.packed` as it was when the format changed.
    """
    old = jax.tree.map(lambda x: x.reshape(*x.shape[:2], -1, length, *x.shape[3:]), stored)
    terminated = old["terminated"]  # [seeds, envs, rollouts, steps]
    pairs = [(old["observation"][k], old["next_observation"][k]) for k in old["observation"]]
    ended = terminated.copy()
    for current, following in pairs:
        ended |= (np.roll(current, -1, axis=3) != following).reshape(*ended.shape, -1).any(axis=4)
    is_small = sum(current[0, 0, 0, 0].nbytes for current, _ in pairs) <= 64
    spare = length if is_small else min(1 + math.ceil(length / 8), length)

    def take(array: np.ndarray, places: np.ndarray) -> np.ndarray:
        return np.take_along_axis(array, places.reshape(places.shape + (1,) * (array.ndim - 4)), 3)

    steps = np.broadcast_to(np.arange(length), ended.shape)
    need = np.select([steps == length - 1, ended & ~terminated, ended], [3, 2, 1])
    chosen = np.argsort(-need, kind="stable")[..., :spare]
    next_place = steps + 1
    np.put_along_axis(next_place, chosen, length + np.arange(spare), axis=3)
    is_lost = (need == 2) & (next_place < length)
    kept = np.maximum.accumulate(np.where(is_lost, 0, steps), axis=3)
    dtype = np.min_scalar_type(length + spare)
    return {
        "observations": {
            name: np.concatenate([current, take(following, chosen)], axis=3)
            for name, (current, following) in zip(old["observation"], pairs, strict=True)
        },
        "place": kept.astype(dtype),
        "next_place": take(next_place, kept).astype(dtype),
        **{name: take(old[name], kept) for name in ("action", "reward", "terminated")},
    }
