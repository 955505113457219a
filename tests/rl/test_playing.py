"""An agent is judged, used and exported in the way that it plays best, and with legal actions."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import haiku_models as hm
import stored_runs
from agents import ENVS, built, config
from haiku_models.errors import UsageError
from haiku_models.rl.envs.sources import Source
from haiku_models.runs import summary
from haiku_models.training.selection import Checkpoint
from support import run, shared_state

STUCK = -30


def exported(model):
    model.export("exported")
    return jax.export.deserialize(bytearray(Path("exported/model.jax").read_bytes())).call


def mean_return(policy, name="Corridor", episodes=40):
    environment = Source(f"{ENVS}:{name}", {}).make()
    total = 0
    for seed in range(episodes):
        observation, ends = environment.reset(seed=seed)[0], [False]
        while not any(ends):
            observation, reward, *ends, _ = environment.step(int(policy(observation)))
            total += reward
    return total / episodes


def preferring_right(experiment):
    """Weights with which action 1 is the greedy one, and has a probability of 0.73."""
    weights = shared_state(experiment).weights
    params = jax.tree.map(np.zeros_like, weights.params)
    for name in {"policy/output", "q/output"} & params.keys():
        params[name]["b"] = np.float32([0, 1])
    return weights._replace(params=params)


@pytest.mark.parametrize(("mean", "word"), [(0.0, "greedy"), (1.0, "sampled"), (0.5, "by seed")])
def test_the_summary_says_in_words_how_the_agent_played(mean, word):
    result = {"metrics": {"test/is_sampled": mean}, "baselines": {"random": {}}}
    assert summary.table(result)[1:] == [["actions", word, "-"]]


@pytest.mark.slow
def test_a_policy_that_only_works_by_sampling_is_tested_used_and_exported_so():
    metrics = run(config("rl_ppo", "Corridor", test_episodes=40))[1]["metrics"]
    assert (metrics["validation/greedy_return"], metrics["test/is_sampled"]) == (STUCK, 1)
    # Even odds take 12 steps on average, with a standard error of 1.3 over 40 episodes.
    solved = pytest.approx(-12, abs=4)
    assert metrics["test/return"] == metrics["test/final_return"] == solved
    model = hm.load("run")
    assert model.evaluate()["test/return"] == metrics["test/return"]
    assert model.evaluate(overrides={"evaluation_actions": "greedy"})["test/return"] == STUCK
    assert model.policy.is_sampled
    assert mean_return(model.policy) == solved
    assert len({model.sample(seed=seed) for seed in range(4)}) > 1

    def actions_from(seed):
        model.policy.reset(seed)
        return [model.policy(np.ones(1)) for _ in range(30)]

    assert actions_from(1) == actions_from(1) != actions_from(2)
    rows = np.ones((400, 1), np.float32)
    predicted = model.predict(rows)
    assert predicted.equals(model.predict(pd.DataFrame({"obs": rows[:, 0]})))
    assert predicted["prediction"].mean() == pytest.approx(0.5, abs=0.1)
    program = exported(model)
    assert program(rows)["prediction"].mean() == pytest.approx(0.5, abs=0.1)
    assert mean_return(lambda observation: program(observation[None])["prediction"][0]) == solved
    assert "sampled" in json.loads(Path("exported/export.json").read_text())["actions"]


@pytest.mark.parametrize(
    ("recipe", "swaps", "settings", "is_sampled"),
    [
        ("rl_ppo", False, {}, 0),
        ("rl_ppo", False, {"best_model_eval_metric_higher_is_better": False}, 1),
        ("rl_pqn", True, {"pqn__final_epsilon": 0.5}, 1),
        ("rl_pqn", True, {"pqn__final_epsilon": 0.0}, 0),
    ],
)
def test_sampling_is_chosen_only_where_it_scores_better(recipe, swaps, settings, is_sampled):
    experiment = built(recipe, "Corridor", {"swaps": swaps}, validation_episodes=16, **settings)
    metrics = experiment.validate(preferring_right(experiment))
    assert metrics["is_sampled"] == is_sampled
    assert metrics["greedy_return"] == (STUCK if swaps else -3)
    assert metrics["return"] == metrics["sampled_return" if is_sampled else "greedy_return"]


def test_the_final_choice_on_more_episodes_overrides_that_of_a_short_validation():
    experiment = built("rl_ppo", "Corridor")
    weights = preferring_right(experiment)
    lucky = Checkpoint(0, weights, {"return": 0, "is_sampled": 0})
    assert experiment.test(lucky)["return"] == STUCK
    final = lucky._replace(calibration=experiment.task.calibration(weights))
    assert experiment.test(final)["return"] > STUCK


@pytest.mark.slow
def test_a_stored_run_that_never_chose_stays_greedy_when_it_goes_on():
    stored_runs.copy_run("rl_ppo")
    rows = stored_runs.go_on("rl_ppo")
    assert not any("validation/sampled_return" in row for row in rows)
    assert not hm.load("rl_ppo").policy.is_sampled


@pytest.mark.slow
def test_a_mask_in_the_observation_is_obeyed_in_training_and_in_every_use(caplog):
    result = run(config("rl_dqn", "Seats"))[1]  # The environment refuses an illegal action.
    assert result["metrics"]["test/return"] == result["baselines"]["random"]["test/return"] == 4
    model = hm.load("run")
    assert mean_return(model.policy, "Seats", 5) == 4
    masks, noise = np.eye(5, dtype=np.int32), np.zeros((5, 2), np.float32)
    assert model.predict(np.hstack([masks, noise]))["prediction"].tolist() == [*range(5)]
    assert exported(model)(masks, noise)["prediction"].tolist() == [*range(5)]
    assert "is given none" not in caplog.text
    with pytest.raises(UsageError, match="leave a legal action"):
        model.policy({"action_mask": np.zeros(5), "noise": noise[0]})


@pytest.mark.slow
def test_a_compiled_environments_mask_is_found_in_an_inner_dict():
    experiment = built("rl_ppo", "CompiledSeats")
    metrics = experiment.validate(shared_state(experiment).weights)
    assert metrics["greedy_return"] == metrics["sampled_return"] == 4
    assert not built("rl_ppo", "CompiledSeats", env__masks=False).task.environment.spec.is_masked
