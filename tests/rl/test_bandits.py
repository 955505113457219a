"""Contextual bandits: the tasks, the baselines and GLCB."""

import csv
import io
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from haiku_models.cli.main import main
from haiku_models.config.resolve import resolve
from haiku_models.data import bandits
from haiku_models.launch import job
from haiku_models.rl.bandits import glcb, players
from support import advance, assert_close, run, run_table, shared_state


def test_the_wheel_has_its_published_optimum_and_uniform_rewards():
    means = bandits.wheel_payoffs().means[bandits.wheel_contexts(0.95, 0)["train"].classes]
    # Three standard errors, over 100,000 contexts.
    assert means.max(axis=1).mean() == pytest.approx(5.958, abs=0.14)
    assert means.mean() == pytest.approx(1.996, abs=0.03)


def test_a_poisonous_mushroom_pays_5_or_minus_35():
    payoffs = bandits.class_payoffs(["e", "p"], None)
    assert (payoffs.bounds, payoffs.means[1, 1]) == ((-35, 5), -15)
    assert bandits.class_payoffs(["e", "p"], "classes").bounds == (0, 1)


@pytest.mark.slow
def test_the_linear_posterior_equals_the_batch_formula():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 3)).astype(np.float32), rng.normal(size=30).astype(np.float32)
    posterior = players.linear_prior(2, 3)
    learn = jax.jit(players.update_posterior)
    for context, reward in zip(x, y, strict=True):
        posterior = learn(posterior, context, 1, reward)
    design = np.c_[x, np.ones(30)]
    precision = design.T @ design + 0.25 * np.eye(4)
    mean = np.linalg.solve(precision, design.T @ y)
    assert_close((posterior.mean[1], posterior.covariance[1]), (mean, np.linalg.inv(precision)))
    assert posterior.scale[1] == pytest.approx(6 + (y @ y - mean @ precision @ mean) / 2, rel=1e-5)
    assert not posterior.mean[0].any()
    assert players.epsilon_greedy(posterior, x[:1], jax.random.key(0), 0.0) == 0  # untried


def test_the_pseudo_count_goes_from_the_mean_to_the_minimum():
    counts = jnp.array([1.0, 5.0, 9.0])
    assert glcb.pseudo_count(counts, 1.0) == pytest.approx(5)
    assert glcb.pseudo_count(counts, 1e30) == pytest.approx(1)
    assert glcb.pseudo_count(0 * counts, 10.0) == 0


def wheel(devices=1, **more):
    settings = {"model.output_sizes": (3, 2)} | more
    return job.prepare(resolve("bandit_gln", settings), device_count=devices).experiment


@pytest.mark.slow
def test_each_action_is_tried_first_and_only_the_played_one_learns():
    experiment = advance(wheel(), 1)
    first = shared_state(experiment)["player"]
    np.testing.assert_array_equal(first.state["counts"].sum(axis=2), [[1] * 5] + [[0] * 5] * 4)
    for weights in jax.tree.leaves(first.params):
        assert not weights[1:].any()
    experiment.trainer.program.run(1, 30, 1)
    assert shared_state(experiment)["player"].state["counts"].sum(axis=(1, 2)).min() > 0


@pytest.mark.slow
def test_the_wheel_is_predicted_from_points(capsys):
    settings = {"model.output_sizes": (3,), "training_steps": 5, "checkpoint_dir": "run"}
    run(resolve("bandit_gln", settings))
    Path("points.csv").write_text("y;x\n0,5;0,1\n1;?\n")
    assert main(["predict", "run", "points.csv"]) == 0
    first, second = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert first["prediction"] in set("01234")
    assert (second["prediction"], second["note"][:20]) == ("", "x: expected a number")


@pytest.mark.slow
def test_several_contexts_a_step_agree_on_four_devices():
    assert_close(*(shared_state(advance(wheel(count, batch_size=4), 10)) for count in (1, 4)))


@pytest.mark.slow
def test_any_table_of_classes_is_played_and_predicted(capsys):
    x = np.random.default_rng(0).uniform(-1, 1, (600, 2))
    frame = pd.DataFrame(
        {"a": x[:, 0], "b": x[:, 1], "side": np.where(x[:, 0] * x[:, 1] > 0, "in", "out")}
    )
    _, result = run_table("bandit_gln", frame, "side", training_steps=2000, checkpoint_dir="run")
    regret, others = result["metrics"]["test/regret"], result["baselines"]
    assert others["uniform"]["test/regret"] == 1000
    assert regret == 2000 - result["metrics"]["test/reward"]
    assert regret < others["linear_thompson"]["test/regret"] / 2  # No line separates these classes.
    pd.DataFrame({"b": [0.6, 0.6], "a": [0.6, -0.6]}).to_csv("new.csv", index=False)
    assert main(["predict", "run", "new.csv"]) == 0
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [row["prediction"] for row in rows] == ["in", "out"]


@pytest.mark.slow
def test_regret_on_real_data_is_under_a_tenth_of_uniform_plays(shared):
    """benchmarks/rl_returns.py has the mushrooms too."""
    settings = {
        "data.path": str(shared / "bandits/statlog-shuttle/shuttle.trn.gz"),
        "data.target": 9,
    }
    _, result = run(resolve("bandit_gln", settings))
    assert result["metrics"]["test/regret_share"] < 0.1
