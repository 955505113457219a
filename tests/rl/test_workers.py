"""Stepping in several processes, and beside learning: neither may make a result depend on time."""

import contextlib
import multiprocessing
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest

from agents import ENVS, built, config
from haiku_models.errors import UsageError
from haiku_models.rl.envs import hosted_world, workers
from haiku_models.rl.envs.sources import Source
from haiku_models.rl.envs.stepper import StepOptions
from support import assert_same_bits, copy_cut_short, python, run, saved_experiment, saving_at

LANDER = "gymnasium:LunarLander-v3"


@pytest.fixture
def eager(monkeypatch):
    """Any run is worth two processes."""
    monkeypatch.setattr(hosted_world.parallel, "cores", lambda: 2)
    monkeypatch.setattr(hosted_world, "LEAST_SECONDS_OF_A_SHARE", 1e-9)
    monkeypatch.setattr(hosted_world, "LEAST_SECONDS_OF_A_RUN", 0)


def rollouts(name, **settings):
    """Two of them, and how many other processes there were meanwhile."""
    before = set(multiprocessing.active_children())
    experiment = built("rl_ppo", "", env__name=name, rollout_length=96, **settings)
    with contextlib.closing(experiment):
        rollout = [experiment.trainer.host_batch(step) for step in range(2)]
        started = set(multiprocessing.active_children()) - before
    assert not any(process.is_alive() for process in started)
    return rollout, len(started)


@pytest.mark.slow
@pytest.mark.parametrize("name", [LANDER, "gymnasium:Hopper-v5"])
def test_any_number_of_processes_gives_the_steps_of_gymnasium_itself(name, eager):
    alone, others = rollouts(name, env__workers=1)
    assert others == 0
    spread, others = rollouts(name, **{"env__workers": 3} if name == LANDER else {})
    assert others == (2 if name == LANDER else 1)
    assert_same_bits(spread, alone)
    assert any(rollout.terminated.any() for rollout in alone)

    first = jax.tree.map(lambda x: x[0, 3], alone[0])
    plain = gymnasium.make(name.removeprefix("gymnasium:"))
    seed = np.random.SeedSequence((2, 42, 0)).generate_state(4)[3] >> 1
    np.testing.assert_allclose(plain.reset(seed=int(seed))[0], first.observation[0][0], rtol=1e-6)
    action = first.action[0] if name == LANDER else first.action[0].clip(-1, 1)
    assert plain.step(action)[1] == pytest.approx(first.reward[0])


@pytest.mark.slow
def test_an_environment_that_only_this_process_knows_stays_in_it(eager, monkeypatch, caplog):
    """One has another time limit here, and no other process can make the other."""
    spec = gymnasium.spec("CartPole-v1")
    monkeypatch.setattr(spec, "max_episode_steps", 20)
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", spec)
    for name in ("CartPole-v1", "Mine-v0"):
        caplog.clear()
        rollout, others = rollouts(f"gymnasium:{name}")
        assert others == 0
        assert rollout[0].truncated.any()
        assert "stay in this process" in caplog.text


def test_a_users_environment_is_not_spread_unasked_under_a_script_that_may_change_it(eager, caplog):
    assert rollouts(f"{ENVS}:Recall")[1] == 0
    assert "env.workers=2 would step" in caplog.text


def test_arguments_that_cannot_leave_the_process_are_named():
    source = Source(f"{ENVS}:Recall", {"masks": lambda: None})
    with pytest.raises(UsageError, match=r"env\.kwargs: cannot be sent.*env\.workers=1"):
        workers.Workers(source, StepOptions(), np.dtype(bool), 2, workers.Layout(2))


@pytest.mark.slow
def test_a_script_with_no_guard_is_run_once():
    Path("script.py").write_text(f"""
from haiku_models.rl.envs import sources, stepper, workers
print("started")
source = sources.Source("{ENVS}:Recall", {{}})
row = workers.row_dtype([("f4", (2,))], 0)
own = workers.Workers(source, stepper.StepOptions(), row, 2, workers.Layout(2))
print(len(own.call("reset", {{0: (0,), 1: (1,)}})))
""")
    done = python("script.py")
    assert (done.stdout.split(), done.returncode) == (["started", "2"], 0), done.stderr


@pytest.mark.slow
def test_a_worker_that_dies_is_replaced_and_the_rollout_is_the_same():
    before = set(multiprocessing.active_children())
    with contextlib.closing(built("rl_ppo", "Recall", env__workers=2)) as experiment:
        experiment.trainer.host_batch(0)
        (worker,) = set(multiprocessing.active_children()) - before
        worker.kill()
        after_death = experiment.trainer.host_batch(1)
        undisturbed = [experiment.trainer.host_batch(step) for step in range(2)][1]
    assert_same_bits(after_death, undisturbed)


def test_an_overlapping_rollout_acts_by_the_weights_from_before_the_last_update():
    experiment = built("rl_dqn", "Recall", dqn__final_epsilon=0, dqn__exploration_fraction=0)
    weights = experiment.trainer.program.shared(experiment.weights)[0]

    def preferring(action):
        params = {"q/output": {"w": np.zeros((2, 4), "f"), "b": np.eye(4, dtype="f")[action]}}
        return jax.tree.map(lambda x: x[None], weights._replace(params=params))

    hyper = experiment.hyperparameters()
    chosen = []
    with contextlib.closing(experiment):
        for step, action in enumerate([0, 1, 0, 0], start=1):
            newest = preferring(action)
            rollout = experiment.batch_source().collect(step, lambda w=newest: w, hyper)
            chosen += set(rollout.action.ravel())
    assert chosen == [0, 0, 1, 0]


@pytest.mark.slow
def test_an_overlapping_run_on_mujoco_resumes_exactly_with_other_workers():
    settings = {"env__name": "gymnasium:Hopper-v5", "optimizer__decay_steps": 6, "test_episodes": 2}
    settings |= {"model__hidden_sizes": (8,), "optimizer__learning_rate": 0.05}

    def train(steps, folder, workers):
        more = {"training_steps": steps, "checkpoint_dir": folder, "env__workers": workers}
        run(config("rl_crossq", "", **settings, **more, **saving_at(3)))

    train(6, "whole", 1)
    copy_cut_short("whole", "parts", 3)
    train(6, "parts", 2)
    whole = saved_experiment("whole")
    assert any("source/behind" in key for key in whole)
    assert_same_bits(saved_experiment("parts"), whole)
