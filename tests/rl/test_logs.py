"""Logged episodes: reading tables and Minari's folders, recording, and learning from them."""

import json
import warnings
from pathlib import Path

import gymnasium
import h5py
import jax
import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import haiku_models as hm
from agents import ENVS, config, resumes_exactly, small
from haiku_models.cli.main import main
from haiku_models.config.resolve import resolve
from haiku_models.errors import UsageError
from haiku_models.launch import job
from haiku_models.rl.actions import Actions
from support import (
    ROOT,
    advance,
    assert_close,
    assert_same_bits,
    copy_cut_short,
    run,
    saved_experiment,
    saving_at,
    shared_state,
)

TOYS = ROOT / "tests/rl/toy_envs.py"


def steps():
    """Three episodes: terminated after 3 steps, truncated after 2, and unfinished after 2."""
    times = np.arange(7)
    columns = {"obs_0": times, "obs_1": 0.5 - times, "action": times % 3, "reward": 10.0 * times}
    return pd.DataFrame(columns | {"terminated": times == 2, "truncated": times == 4})


def offline(path, **more):
    """Keys with a dot are given with two underscores."""
    settings = {"data.path": str(path), "checkpoint_dir": "run", "model.hidden_sizes": (16,)}
    settings |= {"minibatch_size": 32, "replay.updates": 10, "training_steps": 4}
    return resolve("rl_offline", settings | {k.replace("__", "."): v for k, v in more.items()})


def task_of(path, **more):
    return job.prepare(offline(path, **more), device_count=1).experiment.task


def transitions(task):
    return task.draws(None).transitions(np.arange(len(task.log.rewards)))


@pytest.mark.parametrize("form", ["csv", "npz", "next"])
def test_a_table_gives_each_step_whose_outcome_is_known(form):
    frame = steps()
    if form == "next":
        frame = frame.assign(next_obs_0=[1, 2, 70, 4, 80, 6, 90], episode=[*"aaabbcc"])
        frame = frame.assign(next_obs_1=0.5 - frame["next_obs_0"], step=[0, 1, 2, 0, 1, 0, 1])
    frame.to_csv("log.csv", index=False)
    np.savez("log.npz", obs=frame.iloc[:, :2].to_numpy(), **frame.iloc[:, 2:6])
    task = task_of("log.npz" if form == "npz" else "log.csv")
    found = transitions(task)
    kept = [*range(7)] if form == "next" else [0, 1, 2, 3, 5]
    following = [1, 2, 70, 4, 80, 6, 90] if form == "next" else [1, 2, 2, 4, 6]
    np.testing.assert_array_equal(found.observation[0], frame.iloc[kept, :2])
    assert found.next_observation[0][:, 0].tolist() == following
    assert found.action.tolist() == frame["action"][kept].tolist()
    assert found.reward.tolist() == frame["reward"][kept].tolist()
    assert found.terminated.tolist() == [time == 2 for time in kept]
    assert task.log_baseline()["data"] == {
        "test/return": 50,
        "test/return_std": 20,
        "test/count": 2,
    }
    assert task.spec.action_space == spaces.Discrete(3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.assign(terminated=0, truncated=0), "none of its 7 steps is terminated or"),
        (lambda f: f.drop(columns="reward"), "has no column reward"),
        (lambda f: f.rename(columns={"obs_1": "obs_2"}), "2 columns for obs, numbered from 0"),
        (lambda f: f.assign(obs_1=f.obs_1.mask(f.index == 3)), "line 5: obs_1: expected a number"),
        (lambda f: f.assign(truncated=f.index), "line 4: truncated: expected a whole number from"),
        (lambda f: f.assign(step=f.index).drop(1), "line 3: its step does not follow"),
        (lambda f: f.assign(episode=[*"abbccdd"]), "line 3: another episode begins"),
        (
            lambda f: f.assign(next_obs_0=f.obs_0 + 1, next_obs_1=f.obs_1 - 1).drop(1),
            "line 3: its observation is not the next one",
        ),
    ],
)
def test_a_faulty_table_is_refused_with_its_place(change, message):
    change(steps()).to_csv("log.csv", index=False)
    with pytest.raises(UsageError, match=message):
        task_of("log.csv").log  # noqa: B018


def test_caution_falls_only_where_validation_can_pick_the_moment():
    steps().to_csv("log.csv", index=False)
    alone, judged, chosen = (
        resolve("rl_offline", {"data.path": "log.csv"} | more).experiment_kwargs.config
        for more in (
            {},
            {"env.name": "CartPole-v1"},
            {"env.name": "CartPole-v1", "offline.caution": 2},
        )
    )
    assert alone.offline.relaxation == chosen.offline.relaxation == 1
    last = judged.offline.caution * judged.offline.relaxation
    assert last < alone.offline.caution < judged.offline.caution
    assert judged.training_steps == 20 * judged.validation_interval


def test_a_log_must_suit_the_environment_and_the_agent():
    steps().to_csv("log.csv", index=False)
    for name, message in {
        "Steady": "1 column for obs.*got 2",
        "Line": "no column achieved",
    }.items():
        with pytest.raises(UsageError, match=message):
            task_of("log.csv", env__name=f"{ENVS}:{name}").log  # noqa: B018
    steps().drop(columns="obs_1").to_csv("log.csv", index=False)
    with pytest.raises(UsageError, match="line 4: action: expected a whole number from 0 to 1"):
        task_of("log.csv", env__name=f"{ENVS}:Steady").log  # noqa: B018
    with pytest.raises(UsageError, match="PPO cannot learn from a log"):
        run(config("rl_ppo", "Steady", data__path="log.csv"))
    with pytest.raises(UsageError, match=r"data\.path: expected a Minari folder"):
        run(resolve("rl_offline", {}))


@given(st.integers(0, 99), st.booleans())
@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], start=[[1, 5]]),
        spaces.Box(np.float32([-np.inf, 5, 100]), np.float32([np.inf, np.inf, 400])),
    ],
)
def test_an_environments_action_maps_back_to_itself(space, seed, is_plain):
    actions = Actions(space, heads=not is_plain, squashed=not is_plain)
    space.seed(seed)
    given = np.array([space.sample() for _ in range(4)])
    np.testing.assert_allclose(
        actions.for_environment(actions.from_environment(given)), given, 1e-4
    )


@pytest.fixture
def collected(monkeypatch):
    """Three random episodes of CartPole, from Minari's collector."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    with warnings.catch_warnings(action="ignore"):  # of missing authors, and of scratch folders
        env = minari.DataCollector(gymnasium.make("CartPole-v1"))
        env.action_space.seed(0)
        for seed in range(3):
            env.reset(seed=seed)
            while not env.step(env.action_space.sample())[2]:
                pass
        dataset = env.create_dataset("pole-v0")
        del env
    return list(dataset)


def test_minaris_dataset_is_read_with_its_environment(collected):
    task = task_of("pole-v0")
    found = transitions(task)
    assert task.config.env.name == "gymnasium:CartPole-v1"
    for array, part in ((found.observation, np.s_[:-1]), (found.next_observation, np.s_[1:])):
        np.testing.assert_array_equal(
            array[0], np.vstack([e.observations[part] for e in collected])
        )
    np.testing.assert_array_equal(found.terminated, np.hstack([e.terminations for e in collected]))
    np.testing.assert_array_equal(found.action, np.hstack([e.actions for e in collected]))
    assert task.log.digest() == task_of("pole-v0/data/main_data.hdf5").log.digest()
    with pytest.raises(UsageError, match="expected the environment's spaces"):
        task_of("pole-v0", env__name="gymnasium:Acrobot-v1").log  # noqa: B018


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("observations", lambda x: x[:-1], r"episode 1 has .* so expected its observations as"),
        (
            "rewards",
            lambda x: np.r_[x[:-1], np.nan],
            r"episode 1, step \d+: reward: expected a fin",
        ),
        ("truncations", lambda x: ~x, "episode 1, step 0: the episode ends, and yet goes on"),
    ],
)
def test_a_faulty_dataset_is_refused_with_its_place(collected, name, change, message):
    with h5py.File("pole-v0/data/main_data.hdf5", "a") as file:
        file[f"episode_1/{name}"] = change(file.pop(f"episode_1/{name}")[()])
    with pytest.raises(UsageError, match=message):
        task_of("pole-v0").log  # noqa: B018


def test_an_episode_with_no_steps_leaves_the_others_their_ends(collected):
    with h5py.File("pole-v0/data/main_data.hdf5", "a") as file:
        for name in ("observations", "actions", "rewards", "terminations", "truncations"):
            file[f"episode_1/{name}"] = file.pop(f"episode_1/{name}")[: int(name == "observations")]
    expected = np.hstack([episode.terminations for episode in collected[::2]])
    np.testing.assert_array_equal(transitions(task_of("pole-v0")).terminated, expected)


def test_a_dataset_cannot_have_code_run(collected):
    file = Path("pole-v0/data/metadata.json")
    metadata = json.loads(file.read_text())
    spec = json.loads(metadata["env_spec"]) | {"id": "Mine-v0", "entry_point": "os:mkdir"}
    metadata["env_spec"] = json.dumps(spec | {"kwargs": {"path": "ran"}})
    file.write_text(json.dumps(metadata))
    assert task_of("pole-v0").config.env.name == ""
    file.write_text(json.dumps({k: v for k, v in metadata.items() if k != "action_space"}))
    with pytest.raises(UsageError, match="has no action_space"):
        task_of("pole-v0")
    assert not Path("ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gymnasium:CartPole-v1", f"{ENVS}:CompiledRecall"])
def test_recorded_episodes_are_what_the_environment_did_and_minari_reads_them(name, capsys):
    run(small("rl_dqn", name, training_steps=1))
    words = ["record", "run", "--output=logs/mine", "--steps=600"]
    assert main([*words, "--config.evaluation_actions=sampled"]) == 0
    dataset = minari.MinariDataset("logs/mine/data")
    assert 600 <= dataset.total_steps < 600 + len(dataset[dataset.total_episodes - 1])
    assert f"{dataset.total_episodes} episodes" in capsys.readouterr().out
    assert all(episode.terminations[-1] and not episode.truncations.any() for episode in dataset)
    for episode in dataset:
        if name.startswith("gymnasium"):
            env = dataset.recover_environment().unwrapped
            for time, action in enumerate(episode.actions):
                env.state, env.steps_beyond_terminated = episode.observations[time], None
                np.testing.assert_allclose(
                    env.step(action)[0], episode.observations[time + 1], 0, 1e-5
                )
        else:
            assert episode.infos["action_mask"][np.arange(5), episode.actions].all()
            assert episode.rewards[-1] == (episode.actions[-1] == (episode.observations[0, 0] > 0))
    task = task_of("logs/mine")
    assert (len(task.log.rewards), task.spec.is_masked) == (dataset.total_steps, "Recall" in name)
    assert main(words) == 2
    assert "is there already" in capsys.readouterr().err
    assert [path.name for path in Path("logs").iterdir()] == ["mine"]


def test_a_slow_simulator_is_played_for_a_tenth_of_the_logs_steps():
    pd.DataFrame({"reward": np.zeros(3000), "terminated": 1, "truncated": 0}).to_csv("log.csv")
    config = offline("log.csv", env__name=f"{ENVS}:Slow", env__max_steps=5, training_steps=1000)
    found = config.experiment_kwargs.config
    validations = 1000 // found.validation_interval
    assert 200 < 5 * (4 * found.test_episodes + validations * found.validation_episodes) <= 300


def aiming(count=2000):
    """`Aim`, played by aiming 3 too high, give or take 2."""
    rng = np.random.default_rng(0)
    goal = rng.uniform(size=count)
    action = np.clip(10 * goal + rng.normal(3, 2, count), -5, 15)
    columns = {"goal": goal, "mood": 1, "action": action, "reward": -((action / 10 - goal) ** 2)}
    pd.DataFrame(columns | {"terminated": 1, "truncated": 0}).to_csv("aim.csv", index=False)
    return {"env__name": f"{TOYS}:Aim", "optimizer__learning_rate": 0.01}


@pytest.mark.slow
def test_a_log_of_poor_numbers_gives_a_better_policy_that_goes_on_online():
    _, result = run(offline("aim.csv", training_steps=100, **aiming()))
    found = result["metrics"]["test/return"]
    returns = {name: each["test/return"] for name, each in result["baselines"].items()}
    assert returns["data"] == pytest.approx(-(0.3**2 + 0.2**2), abs=0.01)
    assert returns["cloning"] == pytest.approx(-(0.3**2), abs=0.03)
    assert found > -0.01
    online = {"env.name": f"{TOYS}:Aim", "init_from": "run", "training_steps": 2}
    prepared, result = run(resolve("rl_sac", online | {"checkpoint_dir": "online"}))
    assert prepared.experiment.config.data.path == "aim.csv"
    assert result["metrics"]["test/return"] > -0.02


@pytest.mark.slow
def test_with_no_environment_a_policy_stitches_choices_and_keeps_to_those_that_were_logged():
    """Two steps. Choice 1 pays at the second if it was taken at the first. 2 is never logged."""
    first, second = (np.random.default_rng(0).random((2, 500)) < 0.3).astype(int)
    columns = {
        "obs_0": np.c_[0 * first, 0 * first + 1].ravel(),
        "obs_1": np.c_[0 * first, first].ravel(),
        "action": np.c_[first, second].ravel() * 3,
        "reward": np.c_[0 * first, first * second].ravel() - 1.0,
    }
    frame = pd.DataFrame(columns).assign(terminated=columns["obs_0"], truncated=0)
    settings = {"model.hidden_sizes": (16,), "minibatch_size": 32, "replay.updates": 10}
    settings |= {"training_steps": 60, "optimizer.learning_rate": 0.01}
    result = hm.train("rl_offline", settings, data=frame, devices=1)
    model = hm.load(result)
    assert [model.policy(np.float32(state)) for state in ([0, 0], [1, 1])] == [3, 3]
    assert "no environment" in result["warnings"][0]
    cloning = result["baselines"]["cloning"]["validation/action_error"]
    assert cloning == (frame["action"][-50:] != 0).mean()
    with pytest.raises(UsageError, match=r"evaluate: the run has no environment"):
        model.evaluate()


@pytest.mark.slow
def test_learning_from_a_log_resumes_exactly_and_is_the_same_on_any_device_count():
    settings = aiming(200) | {
        "optimizer__name": "sgd",
        "validation_interval": 4,
        "test_episodes": 2,
    }
    run(offline("aim.csv", checkpoint_dir="whole", **settings, **saving_at(2)))
    copy_cut_short("whole", "run", 2)
    prepared, _ = run(offline("aim.csv", **settings))
    assert_same_bits(saved_experiment("run"), saved_experiment("whole"))
    spread = advance(job.prepare(offline("aim.csv", **settings), None, 4).experiment, 1, 2, 3, 4)
    assert_close(shared_state(spread).weights, shared_state(prepared.experiment).weights)


@pytest.mark.slow
def test_a_log_is_replayed_beside_an_agents_rollouts():
    """Only the log shows the observation 40, where choice 1 pays."""
    columns = {"obs": 40, "action": np.arange(200) % 2, "terminated": 1, "truncated": 0}
    pd.DataFrame(columns | {"reward": 50 * columns["action"]}).to_csv("log.csv", index=False)
    settings = {"data__path": "log.csv", "normalize_observations": False}
    result = resumes_exactly("rl_dqn", f"{TOYS}:HostCounter", **settings)
    assert result["baselines"]["data"]["test/return"] == 25
    settings |= {"model__hidden_sizes": (16,), "optimizer__learning_rate": 0.02, "discount": 0.0}
    prepared = job.prepare(
        small("rl_dqn", f"{TOYS}:Counter", training_steps=200, **settings), None, 1
    )
    experiment = advance(prepared.experiment, *range(1, 201))
    params = shared_state(experiment).weights.params
    values = jax.jit(lambda x: experiment.task.agent.run("q", params, x))(np.float32([[40], [1]]))
    np.testing.assert_allclose(values, [[0, 50], [1, 1]], atol=1)
