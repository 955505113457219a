"""Environments, replay and update rules, against hand-worked answers."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from haiku_models.config.resolve import resolve
from haiku_models.errors import UsageError
from haiku_models.launch import job
from haiku_models.rl import buffers, critics, networks, normalizers, ppo, sequences
from haiku_models.rl.transitions import Transitions
from haiku_models.training.state import AXIS, Context
from support import advance, shared_state

ENVS = Path(__file__).with_name("toy_envs.py")
SMALL = {"model.hidden_sizes": (), "batch_size": 4, "minibatch_size": 16, "rollout_length": 8}
SMALL |= {"normalize_observations": False, "normalize_rewards": False, "training_steps": 300}


def built(recipe, name, kwargs=None, **more):
    settings = SMALL | {"env.name": f"{ENVS}:{name}", "env.kwargs": kwargs or {}}
    settings |= {key.replace("__", "."): value for key, value in more.items()}
    return job.prepare(resolve(recipe, settings), device_count=1).experiment


def train(experiment, steps):
    if experiment.batch_source() is None:
        return advance(experiment, steps)
    for step in range(steps):
        experiment.step(global_step=step)
    return experiment


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("Counter", {}),
        ("OldCounter", {}),
        ("HostCounter", {}),
        ("self_resetting", {}),
        pytest.param("HostCounter", {"env__subprocesses": True}, marks=pytest.mark.slow),
    ],
)
def test_no_stored_transition_spans_two_episodes(name, more):
    experiment = built("rl_dqn", name, replay__capacity=64, replay__updates=1, **more)
    buffer = train(experiment, 3).trainer.program.state().rows["agent"]["memory"]
    experiment.close()
    steps = np.stack([np.arange(16, 24), np.arange(8, 16)])  # The third has replaced the first.
    stored = buffer.transitions
    for found, expected in [
        (stored.observation, steps % 3),
        (stored.next_observation, steps % 3 + 1),
    ]:
        np.testing.assert_array_equal(found[0][0, ..., 0], [expected] * 4)
    assert not stored.terminated.any()


@pytest.mark.slow
def test_a_state_that_starts_as_whole_numbers_is_not_rounded():
    observation = (
        advance(built("rl_ppo", "Cart"), 1).trainer.program.state().rows["environment"].observation
    )
    np.testing.assert_allclose(observation[0], sum(range(8)) / 10, rtol=1e-6)


@pytest.mark.slow
def test_an_untidy_gymnasium_environment_is_stepped():
    rollout = built("rl_ppo", "Untidy", ppo__log_std=2.0).trainer.host_batch(0)
    assert rollout.reward.shape == (1, 4, 8)
    assert rollout.reward.min() == pytest.approx(-0.01)
    with pytest.raises(UsageError, match=r"expected Outdated to have reset\(seed"):
        built("rl_ppo", "Outdated").trainer.host_batch(0)


LEARN = {"discount": 0.9, "optimizer__learning_rate": 0.05, "validation_interval": 1000}
REPLAY = {"replay__updates": 8, "replay__start": 0, "minibatch_size": 64}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "name", "ends", "settings"),
    [
        ("rl_ppo", "Counter", False, {}),
        ("rl_ppo", "HostCounter", False, {}),
        ("rl_ppo", "Counter", True, {"ppo__gae_lambda": 0.0}),
        ("rl_dqn", "Counter", False, REPLAY),
        ("rl_dqn", "HostCounter", False, REPLAY),
        ("rl_sac", "Counter", False, REPLAY),
        ("rl_sac", "Counter", True, REPLAY),
    ],
)
def test_a_time_limit_is_no_end(recipe, name, ends, settings):
    """A reward of 1 for ever is worth 10. If it ends one time in 5, v = 1 + 0.9 * 0.8 v."""
    kwargs = {"limit": 5, "ends": ends, "blind": True}
    if recipe == "rl_sac":
        kwargs["continuous"] = True
        settings = settings | {
            "sac__temperature": 1e-6,
            "sac__learn_temperature": False,
            "sac__tau": 0.1,
        }
    experiment = train(built(recipe, name, kwargs, **LEARN | settings), 300)
    weights, one = shared_state(experiment).weights, jnp.ones((1, 1))
    role, *inputs = {
        "rl_ppo": ("value", one),
        "rl_dqn": ("q", one),
        "rl_sac": ("q1", one, 0 * one),
    }[recipe]
    agent = experiment.task.agent
    with networks.within(networks.Scope(weights.state)):
        values = agent.run(role, weights.params, *inputs)
    expected = 1 / (1 - 0.9 * 0.8) if ends else 10
    if recipe == "rl_sac":
        scale = float(agent.rewards(weights, jnp.ones(1))[0])
        values = critics.value(values) / scale
        if ends:  # The blind critic expects episodes of any length, and its atoms end somewhere.
            lengths = np.arange(1, 200)
            returns = np.minimum(10 * (1 - 0.9**lengths), critics.LIMIT / scale)
            expected = np.sum(0.2 * 0.8 ** (lengths - 1) * returns)
    np.testing.assert_allclose(values, expected, rtol=0.03)


def test_advantages_equal_their_definition():
    rng = np.random.default_rng(0)
    reward, values, later = rng.normal(size=(3, 2, 12)).astype(np.float32)
    ended, cut = rng.uniform(size=(2, 2, 12)) < 0.2
    errors = reward + 0.9 * later * ~ended - values
    expected = np.zeros_like(errors)
    for row, start in np.ndindex(errors.shape):
        for step in range(start, 12):
            expected[row, start] += (0.9 * 0.7) ** (step - start) * errors[row, step]
            if ended[row, step] or cut[row, step]:
                break
    rollout = Transitions(None, None, reward, None, ended, cut, None)
    assert ended.any()
    assert (cut & ~ended).any()
    np.testing.assert_allclose(
        ppo.advantages(rollout, values, later, 0.9, 0.7), expected, atol=1e-5
    )


@pytest.mark.slow
def test_ppo_sees_each_transition_once_an_epoch_and_starts_at_a_ratio_of_one():
    agent = built("rl_ppo", "Counter", ppo__epochs=2).task.agent
    places = np.array(
        sequences.minibatches(agent, Context(0, jax.random.key(0), jnp.arange(4), {}), 2)
    )
    first, second = places.reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(32))
    assert list(first) != list(second)
    whole = built("rl_ppo", "Aim", ppo__epochs=1, minibatch_size=32, normalize_observations=True)
    assert advance(whole, 3).trainer.program.metrics()[0]["kl"] == pytest.approx(0, abs=1e-7)


def test_double_dqn_chooses_with_one_network_and_values_with_the_other():
    experiment = built("rl_dqn", "Counter")
    learner = shared_state(experiment)

    def network(*values):
        return {"q/output": {"w": np.zeros((1, 2), np.float32), "b": np.float32(values)}}

    learner = learner._replace(
        weights=learner.weights._replace(params=network(1, 0)), target=network(3, 8)
    )
    batch = buffers.Batch(
        None, None, jnp.array([1.0, 2.0]), jnp.ones((2, 1)), jnp.array([False, True])
    )
    np.testing.assert_allclose(experiment.task.agent.targets(learner, batch, 0.5), [1 + 0.5 * 3, 2])


def test_running_moments_equal_numpys():
    values = np.random.default_rng(0).normal(100, [0.5, 3], (3, 4, 5, 2)).astype(np.float32)
    known = normalizers.empty_moments((2,))
    for step in values:
        known = jax.vmap(normalizers.update_moments, (None, 0), None, axis_name=AXIS)(known, step)
    flat = values.reshape(-1, 2).astype(np.float64)
    np.testing.assert_allclose(known["mean"], flat.mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(known["variance"], flat.var(axis=0), rtol=1e-4)
