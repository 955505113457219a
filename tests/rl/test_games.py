"""Several players with one policy: who gets which transition, and whom the policy plays."""

import contextlib
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import haiku_models as hm
from agents import LIBRARY_ENVS, resumes_exactly, small
from haiku_models.cli.main import main
from haiku_models.config.resolve import resolve
from haiku_models.errors import UsageError
from haiku_models.launch import job
from haiku_models.rl import opponents
from haiku_models.rl.envs import pettingzoo
from haiku_models.rl.envs.sources import Source
from haiku_models.training.state import Context, Weights
from support import metric_rows, run, saved

RELAY, GIFTS = f"{LIBRARY_ENVS}:Relay", f"{LIBRARY_ENVS}:Gifts"
TRIO = {"batch_size": 6, "minibatch_size": 24}


def probe(name, steps, **settings):
    experiment = job.prepare(small("rl_ppo", name, **settings), device_count=1).experiment
    with contextlib.closing(experiment):
        return experiment.task.environment.world.probe_rollout(steps)


def frames(folder):
    assert main(["sample", folder]) == 0
    with Image.open("episode.gif") as picture:
        return picture.n_frames


def test_players_who_come_and_go_give_only_real_transitions():
    rollout = probe(RELAY, 8, **TRIO)
    number, time, bit = np.moveaxis(rollout.observation[0], 2, 0)
    is_own = number == np.array([[1], [2], [3]])
    np.testing.assert_array_equal(is_own, np.tile([[1, 1, 0, 0], [0, 1, 1, 1], [1, 1, 1, 1]], 2))
    np.testing.assert_array_equal(time, np.tile(np.arange(4), (3, 2)))
    np.testing.assert_array_equal(
        rollout.next_observation[0][..., :2], np.dstack([number, time + 1])
    )
    assert set(rollout.reward[number == 3]) == {0, 3}
    np.testing.assert_array_equal(rollout.terminated, (number == 1) & (time == 1))
    np.testing.assert_array_equal(rollout.truncated, (time == 3) | ~is_own)
    np.testing.assert_array_equal(rollout.first, (time == (number == 2)) | ~is_own)
    np.testing.assert_array_equal(np.isnan(rollout.raw_reward), ~is_own)
    np.testing.assert_array_equal(rollout.state[..., 0], time)
    assert not rollout.observation[1][..., 2].any()
    assert bit.any()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["rl_ppo", "rl_dqn"])
def test_any_agent_learns_a_game_of_players_at_once(recipe):
    settings = TRIO | {"training_steps": 60, "optimizer__learning_rate": 0.03}
    _, result = run(small(recipe, RELAY, **settings))
    assert result["metrics"]["test/return"] == pytest.approx((1 * 2 + 2 * 3 + 3 * 4) / 3)
    *_, last = (row["train/return"] for row in metric_rows("run") if "train/return" in row)
    assert 6 < last < 20 / 3 + 1e-5
    assert frames("run") == 5


@pytest.mark.slow
def test_a_game_at_once_resumes_exactly_with_a_memory():
    resumes_exactly("rl_ppo", RELAY, model__memory="gru", model__memory_size=4, **TRIO)


def test_the_rows_are_whole_games_and_the_players_share_their_spaces():
    settings = resolve("rl_ppo", {"env.name": RELAY}).experiment_kwargs.config
    assert settings.batch_size % 3 == settings.minibatch_size % settings.batch_size == 0
    with pytest.raises(UsageError, match="a multiple of the game's 3 players"):
        probe(RELAY, 1)
    with pytest.raises(UsageError, match=r"share one policy, but a has .* and c has"):
        probe(RELAY, 1, env__kwargs={"sizes": (3, 3, 4)})


@pytest.mark.parametrize(
    ("moves", "lengths", "gifts"),
    [(6, {1: 2, 2: 2, 3: 2}, {1: 2, 2: 2, 3: 2}), (1, {1: 1, 2: 1, 3: 1}, {1: 0, 2: 1, 3: 0})],
)
def test_in_turns_each_reward_goes_to_the_player_who_earned_it(moves, lengths, gifts):
    rollout = jax.tree.map(lambda x: x[0], probe(GIFTS, 40, env__kwargs={"moves": moves}))
    seats = rollout.observation[0][:, 0].astype(int)
    assert set(seats) == {1, 2, 3}
    np.testing.assert_array_equal(rollout.first[1:], rollout.terminated[:-1])
    for episode in np.split(np.arange(40), np.flatnonzero(rollout.first)[1:]):
        (seat,) = set(seats[episode])
        assert len(episode) == lengths[seat]
        assert rollout.reward[episode].sum() // 10 == seat * gifts[seat]


@pytest.mark.slow
def test_a_zero_sum_game_of_moves_at_once_is_judged_against_random_play():
    """The highest bid earns 1 a round from random bids. The players' mean is 0 for any policy."""
    _, result = run(resolve("rl_ppo", {"env.name": f"{LIBRARY_ENVS}:Duel", "env.steps": 5000}))
    assert result["metrics"]["test/episode_length"] == 3
    assert result["metrics"]["test/return"] == pytest.approx(3, abs=0.45)  # 3 standard errors


@pytest.mark.parametrize(("name", "takes_turns"), [("Duel", True), ("Relay", False)])
def test_only_the_first_copy_of_a_game_is_probed_for_a_zero_sum(name, takes_turns, monkeypatch):
    source = Source(f"{LIBRARY_ENVS}:{name}", {})
    first = source.make()
    monkeypatch.setattr(pettingzoo.AtOnce, "is_zero_sum", None)
    in_a_worker = pickle.loads(pickle.dumps(source))
    games = first, source.make(), in_a_worker.make()
    assert {game.TAKES_TURNS for game in games} == {takes_turns}


@pytest.mark.slow
def test_a_game_in_turns_on_the_host_resumes_exactly():
    result = resumes_exactly("rl_dqn", GIFTS, seeds=2, env__earlier_opponents=0.5)
    assert 20 < result["metrics"]["validation/return_against_earlier"] < 62
    assert frames("whole") >= 5


@pytest.mark.slow
def test_tic_tac_toe_is_played_from_both_sides_and_pays_the_winner():
    rollout = jax.tree.map(lambda array: array[0], probe("pgx:tic_tac_toe", 300))
    (before, masks), after = rollout.observation, rollout.next_observation[0]
    lines = [after[:, :, :].all(1), after.all(2), after.diagonal(0, 1, 2).all(2)[:, None]]
    lines.append(after[:, ::-1].diagonal(0, 1, 2).all(2)[:, None])
    has_line = np.concatenate(lines, axis=1).any(axis=1) * 1  # [T, ours and theirs]
    np.testing.assert_array_equal(rollout.reward, has_line[:, 0] - has_line[:, 1])
    assert set(rollout.reward) == {-1, 0, 1}
    np.testing.assert_array_equal(rollout.terminated, has_line.any(1) | after.any(3).all((1, 2)))
    np.testing.assert_array_equal(masks, ~before.any(3).reshape(-1, 9))
    ours = (after - before)[..., 0].reshape(-1, 9)
    np.testing.assert_array_equal(ours, np.eye(9)[rollout.action])
    assert set(before[rollout.first].sum((1, 2, 3))) == {0, 1}


@pytest.mark.slow
@pytest.mark.draws_charts
def test_self_play_resumes_exactly_and_is_judged_against_earlier_policies():
    settings = {"model__memory": "gru", "model__memory_size": 4, "validation_interval": 3}
    result = resumes_exactly("rl_ppo", "pgx:tic_tac_toe", **settings)
    metrics = result["metrics"]
    assert metrics["test/return"] == pytest.approx(metrics["test/won"] - metrics["test/lost"])
    assert main(["report", "whole"]) == 0
    assert "return_against_earlier" in Path("whole/report.html").read_text()
    (count,) = (
        v
        for k, v in saved("whole")[1].items()
        if k.endswith("earlier_policies/count") and "best" not in k
    )
    assert count == 6
    policy = hm.load("whole").policy
    assert policy(np.zeros((3, 3, 2)), action_mask=np.arange(9) == 7) == 7
    assert frames("whole") >= 3


def test_the_opponents_are_the_current_policy_or_one_of_those_before():
    def at(step):
        return Weights({"layer": {"w": np.float32([step])}}, {})

    @jax.jit
    def after(pool, step):
        ctx = Context(step, None, None, {"decay_steps": 80.0})
        return opponents.add_to_pool(pool, jax.tree.map(lambda w: w + step, at(0)), ctx)

    weights = opponents.with_pool(at(0))
    for step in range(35):
        weights = after(weights, step)
    weights = weights._replace(params=at(35).params)

    def opponent(key):
        style, _ = opponents.for_rollout({"earlier_opponents": 0.4}, weights, key, None)
        return style.weights.params["layer"]["w"]

    steps = jax.jit(jax.vmap(opponent))(jax.random.split(jax.random.key(0), 2000))
    values, counts = np.unique(steps, return_counts=True)
    assert values.tolist() == [0, 10, 20, 30, 35]
    np.testing.assert_allclose(counts / 2000, [0.1, 0.1, 0.1, 0.1, 0.6], atol=0.03)
