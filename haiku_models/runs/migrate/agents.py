"""Upgrading an agent's environment spec and replay buffer."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from haiku_models.runs import trees

FORMER_DEFAULTS: dict[str, list[Any]] = {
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
}
_FIRST_REPLAY_FIELDS = {"observation", "action", "reward", "next_observation", "terminated"}
_PACKED_REPLAY_FIELDS = {"observations", "place", "next_place", "action", "reward", "terminated"}


def environment(stored: Mapping[str, Any]) -> dict[str, Any]:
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


def snapshot(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Upgrades what an experiment's `snapshot_state` returned, given the experiment's config."""
    path = ("program", "state", "rows", "agent", "memory")
    memory: Any = stored
    for key in path:
        memory = memory.get(key) if isinstance(memory, Mapping) else None
    if not (isinstance(memory, dict) and "replay" in settings):
        return stored
    if memory.keys() == _FIRST_REPLAY_FIELDS:
        memory = _packed_buffer(memory, settings["rollout_length"])
    if memory.keys() - {"pools"} != _PACKED_REPLAY_FIELDS:
        return stored
    buffer = _ringed_buffer(memory)
    others = [(keys, leaf) for keys, leaf in trees.items(stored) if keys[: len(path)] != path]
    return trees.from_items([*others, *trees.items(buffer, path)])


def _packed_buffer(stored: trees.Nested, length: int) -> trees.Nested:
    """The first release kept both observations of each transition, [seeds, envs, steps, ...].

    In the second, a rollout kept each observation once, with spare places for the next observations
    that did not follow on. This returns that layout.
    """
    old = jax.tree.map(lambda x: x.reshape(*x.shape[:2], -1, length, *x.shape[3:]), stored)
    terminated = old["terminated"]  # [seeds, envs, rollouts, steps]
    pairs = [(old["observation"][k], old["next_observation"][k]) for k in old["observation"]]
    ended = terminated.copy()
    for current, following in pairs:
        ended |= (np.roll(current, -1, axis=3) != following).reshape(*ended.shape, -1).any(axis=4)
    is_small = sum(current[0, 0, 0, 0].nbytes for current, _ in pairs) <= 64
    spare = length if is_small else min(1 + math.ceil(length / 8), length)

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
            name: np.concatenate([current, _take(following, chosen)], axis=3)
            for name, (current, following) in zip(old["observation"], pairs, strict=True)
        },
        "place": kept.astype(dtype),
        "next_place": _take(next_place, kept).astype(dtype),
        **{name: _take(old[name], kept) for name in ("action", "reward", "terminated")},
    }


def _ringed_buffer(packed: trees.Nested) -> trees.Nested:
    """Upgrades the second release's buffer, [seeds, envs, rollouts, places or steps, ...].

    This repeats the layout of `replay.empty_buffer` as it was when the format changed.
    """
    length = packed["reward"].shape[3]
    transitions = {name: packed[name] for name in ("action", "reward", "terminated")}
    transitions |= {"observation": {}, "next_observation": {}}
    rings = {}
    for part, stored in packed["observations"].items():
        pool = packed.get("pools", {}).get(part)
        if pool is None and stored[0, 0, 0, 0].nbytes > 1024:  # Each observation is one frame.
            pool = stored.reshape(*stored.shape[:4], -1)
            stored = np.broadcast_to(np.arange(pool.shape[3])[:, None], (*pool.shape[:4], 1))
        if pool is not None:
            rings[part], starts = _ring(pool, length, depth=stored.shape[4])
            stored = (stored + starts[:, None, None]).astype(np.int32)
        transitions["observation"][part] = _take(stored, packed["place"])
        transitions["next_observation"][part] = _take(stored, packed["next_place"])
    return {"transitions": transitions, "rings": rings}


def _ring(pool: np.ndarray, length: int, depth: int) -> tuple[trees.Nested, np.ndarray]:
    """Joins the rollouts' frames [seeds, envs, rollouts, places, F]. Also returns their starts."""
    *lead, count, _, frame_size = pool.shape
    most = 2 * depth * length
    usual = min(length + 2 * depth + math.ceil(length / 8), most)
    size = max(count * usual, most)
    starts = usual * np.arange(count)
    frames = np.zeros((*lead, size, frame_size), pool.dtype)
    pool = pool[:, :, :, :usual]
    frames[:, :, starts[:, None] + np.arange(pool.shape[3])] = pool
    ends = np.append(starts[1:], size)
    by_rollout = {"counts": ends - starts, "ends": ends % size}
    ring = {name: np.tile(x.astype(np.int32), (*lead, 1)) for name, x in by_rollout.items()}
    return ring | {"frames": frames}, starts


def _take(array: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Picks from each rollout's places."""
    return np.take_along_axis(array, places.reshape(places.shape + (1,) * (array.ndim - 4)), 3)
