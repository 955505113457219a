"""Replay relabels goals in hindsight, by the environment's rule."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agents import ENVS, built, config, resumes_exactly
from haiku_models.errors import UsageError
from haiku_models.rl import buffers
from haiku_models.rl.agent import flatten
from support import run


@pytest.mark.parametrize("steps", [2, 3, 7])
def test_a_later_transition_is_drawn_evenly_from_the_rest_of_the_episode(steps):
    """Episodes of five steps lie across rollouts of four, of which three are kept."""

    def rollout(times):
        return buffers.Batch([times], times, jnp.float32(times), [times], times < 0)

    buffer = buffers.empty_buffer(rollout(jnp.arange(4)), [None], 3)
    buffer = buffer._replace(episodes=jnp.zeros((3, 4), jnp.int32))
    for step in range(steps):
        times = 4 * step + jnp.arange(4)
        buffer = buffers.store(buffer, rollout(times), step, [None])
        buffer = buffers.number_episodes(buffer, times % 5 == 0, step)
    drawn = (
        jax.jit(sample, static_argnums=3)(buffer, jax.random.key(0), step, (1, 24_000)).action[0]
        for sample in (buffers.sample, buffers.sample_later)
    )
    counts = collections.Counter(zip(*(each.tolist() for each in drawn), strict=True))
    kept = range(4 * max(steps - 3, 0), 4 * steps)
    rests = {now: [t for t in kept if t >= now and t // 5 == now // 5] for now in kept}
    shares = {(now, t): 1 / len(kept) / len(rest) for now, rest in rests.items() for t in rest}
    assert {pair: count / 24_000 for pair, count in counts.items()} == pytest.approx(shares, 0.15)


@pytest.mark.parametrize("takes_batches", [True, False])
def test_a_new_goal_brings_its_reward_and_its_end_and_other_ends_stay(takes_batches):
    goals = built("rl_dqn", "Line", {"takes_batches": takes_batches}).task.agent.goals
    place, goal, new_goal = np.float32([[3, 3, 0, 5, 5], [3, 9, 9, 9, 9], [7, 3, 2, 6, 1]])[
        ..., None
    ]
    is_over, is_chosen = np.bool_([[1, 0, 1, 0, 0], [1, 1, 1, 1, 0]])
    batch = buffers.Batch([place + 1, goal], None, -abs(place - goal)[:, 0], [place, goal], is_over)
    found = jax.jit(goals.relabelled)(batch, new_goal, is_chosen)
    assert found.observation[1][:, 0].tolist() == [7, 3, 2, 6, 9]
    assert found.next_observation[1][:, 0].tolist() == [7, 3, 2, 6, 9]
    assert found.reward.tolist() == [-4, 0, -2, -1, -4]
    assert found.terminated.tolist() == [False, True, True, False, False]


def test_a_goal_that_is_stored_as_a_frame_reaches_the_rule_in_its_shape():
    experiment = built("rl_dqn", "WideLine")
    rollout = buffers.Batch(*jax.tree.map(lambda x: x[0, 0], experiment.trainer.host_batch(0)[:5]))

    @jax.jit
    def relabelled(rollout):
        buffer = buffers.store(buffers.empty_buffer(rollout, [], 1), rollout, 0, [])
        drawn = flatten(buffers.sample(buffer, jax.random.key(0), 0, (1, 8)))
        goals = drawn.next_observation[0][::-1]
        return experiment.task.agent.goals.relabelled(drawn, goals, jnp.ones(8, bool))

    found = jax.device_get(relabelled(rollout))
    place, goal = (part.reshape(8, 300)[:, 0] for part in found.next_observation)
    assert (place != goal).any()
    np.testing.assert_array_equal(found.reward, -abs(place - goal))


@pytest.mark.parametrize(
    ("recipe", "name", "kwargs", "cause"),
    [
        ("rl_dqn", "scaled_line", {}, "a wrapper may have changed"),
        ("rl_dqn", "Line", {"needs_info": True}, r"raises KeyError\('cost'\)"),
        ("rl_dqn", "Steady", {}, "needs a method compute_reward"),
        ("rl_ppo", "Line", {}, "PPO has no replay buffer"),
    ],
)
def test_goals_are_left_alone_where_the_rule_does_not_hold(recipe, name, kwargs, cause, caplog):
    assert built(recipe, name, kwargs).task.agent.goals is None
    assert ("No goal is relabelled" in caplog.text) == (recipe == "rl_dqn" and name != "Steady")
    with pytest.raises(UsageError, match=cause):
        built(recipe, name, kwargs, env__hindsight=0.5).task.agent  # noqa: B018


@pytest.mark.slow
def test_a_run_with_goals_on_the_host_resumes_exactly():
    resumes_exactly("rl_dqn", f"{ENVS}:Line", seeds=2, env__max_steps=7)


@pytest.mark.slow
def test_hindsight_learns_what_plain_replay_cannot():
    settings = {"env__max_steps": 10, "env__log_info": "is_success", "training_steps": 300}
    settings |= {"model__hidden_sizes": (64,), "minibatch_size": 64, "replay__updates": 16}
    settings |= {"optimizer__learning_rate": 0.01, "replay__capacity": 20_000}
    with_hindsight, without = (
        run(config("rl_dqn", "Bits", checkpoint_dir=str(share), env__hindsight=share, **settings))[
            1
        ]
        for share in (None, 0.0)
    )
    assert with_hindsight["metrics"]["test/final_info/is_success"] >= 0.9
    assert without["metrics"]["test/final_info/is_success"] <= 0.2
