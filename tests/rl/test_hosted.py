"""Gymnasium environments as people wrap them: returns, infos, and playing an episode again."""

import contextlib
from pathlib import Path

import haiku as hk
import jax.numpy as jnp
import numpy as np
import pytest

from agents import ENVS, built, config
from haiku_models.cli.main import main
from haiku_models.errors import DivergedError, RunError, UsageError
from haiku_models.experiments.rl_ppo import PPOExperiment
from haiku_models.rl import observations
from haiku_models.rl.envs import hosted, stepper, workers
from haiku_models.rl.envs.sources import Source
from haiku_models.training.selection import Checkpoint
from support import assert_same_bits, metric_rows, run


@pytest.mark.slow
@pytest.mark.draws_charts
def test_the_return_is_the_environments_own_and_only_of_finished_episodes():
    settings = {"rollout_length": 6, "log_train_data_interval": 1, "env__log_info": "absent"}
    _, result = run(config("rl_ppo", "shaped", **settings))
    assert result["metrics"]["test/return"] == result["baselines"]["random"]["test/return"] == 220
    assert result["metrics"]["test/wrapped_return"] == pytest.approx(72.2)
    rows = [row for row in metric_rows("run") if "train/loss" in row]
    assert [row.get("train/return") for row in rows] == [None, 220, 220, 220]
    assert not any("absent" in name for row in rows for name in row)
    assert main(["report", "run"]) == 0
    assert Path("run/report.html").read_text().count("random actions") == 1


def test_wrappers_with_statistics_are_refused_with_the_keys_to_use():
    with pytest.raises(
        UsageError, match=r"normalize_observations=True --config\.normalize_rewards"
    ):
        run(config("rl_ppo", "normalised"))
    assert not Path("run").exists()


def test_an_info_that_is_no_number_is_refused():
    with pytest.raises(UsageError, match=r"expected a number as info\['word'\], got 'text'"):
        run(config("rl_ppo", "Recall", env__log_info="word"))
    with pytest.raises(
        UsageError, match=r"info\['tim'\] of CompiledRecall, whose info has {'time'"
    ):
        built("rl_ppo", "CompiledRecall", env__log_info="tim").evaluate(global_step=0)


def environments(name, count=2, processes=1):
    space = Source(f"{ENVS}:{name}", {}).make().observation_space
    given = (
        Source(f"{ENVS}:{name}", {}),
        stepper.StepOptions([4]),
        observations.layout(space, 4),
        count,
    )
    return contextlib.closing(hosted.HostedEnvironments(*given, workers.Layout(processes)))


def take_steps(own, count):
    return own.rollout(lambda observation, *_: (None, 2 + observation[1][:, 3]), count)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_episodes_are_taken_up_where_they_stood(processes):
    with environments("Recall") as first, environments("Recall", 2, processes) as second:
        first.reset({0: 1, 1: 2**31 - 1})
        for steps in (0, 7, 3):
            if steps:
                take_steps(first, steps)
            stored = hosted.to_nested(first.records())
            assert all(array.size for array in stored.values())
            assert second.replay(hosted.from_nested(stored)) == []
            assert_same_bits(take_steps(second, 10), take_steps(first, 10))
        with pytest.raises((AssertionError, RunError), match="legal"):
            second.rollout(lambda observation, *_: (None, 3 - observation[1][:, 3]), 1)


def resumed_rollout(experiment, environments):
    snapshot = {"step": 1, "episodes": hosted.to_nested(environments.records())}
    experiment.batch_source().restore(snapshot, None)
    return experiment.trainer.host_batch(1)


def test_an_environment_that_does_not_repeat_itself_is_named_at_the_start_and_on_resuming(caplog):
    experiment = built("rl_ppo", "Unseeded")
    experiment.task.check_new_run()
    assert "Unseeded does not repeat itself" in caplog.text
    caplog.clear()
    with environments("Unseeded", 4) as own:
        own.reset(dict.fromkeys(range(4), 0))
        take_steps(own, 2)
        rollout = resumed_rollout(experiment, own)
    assert "does not resume exactly: 4 episodes of 4 began anew" in caplog.text
    assert rollout.first[0, :, 0].all()


def test_an_episode_that_is_too_long_to_record_begins_anew(monkeypatch, caplog):
    monkeypatch.setattr(stepper, "MAX_RECORDED_STEPS", 2)
    with environments("Recall", 4) as own:
        own.reset(dict.fromkeys(range(4), 0))
        take_steps(own, 3)
        resumed_rollout(built("rl_ppo", "Recall"), own)
    assert "which are not recorded" in caplog.text


@pytest.mark.slow
def test_a_run_that_diverges_is_replayed_to_name_the_module():
    class Brittle(PPOExperiment):
        def network(self, name, num_outputs, output_gain=1.0):
            def call(x, is_training):
                age = hk.get_state("age", (), init=jnp.zeros)
                hk.set_state("age", age + is_training)
                return hk.Linear(num_outputs)(x) + jnp.sqrt(20 - age)

            return hk.to_module(call)(name=name)

    saves = {"checkpoint_interval_type": "steps", "save_checkpoint_interval": 1}
    with pytest.raises(DivergedError, match="First bad module: policy") as caught:
        run(config("rl_ppo", "Recall", ppo__epochs=4, **saves), Brittle)
    assert caught.value.step == 3  # of 8 updates each


def test_no_mask_is_needed_at_the_end_and_a_reward_counts_once():
    rollout = built("rl_ppo", "Careless", rollout_length=24).trainer.host_batch(0)
    assert rollout.terminated.any()
    assert not rollout.action.all()
    np.testing.assert_array_equal(rollout.raw_reward, 11)


def test_a_mask_of_other_actions_is_ignored_unless_masks_are_asked_for(caplog):
    assert not built("rl_ppo", "fewer_actions").task.environment.spec.is_masked
    assert "expected an action mask of 2 flags" in caplog.text
    with pytest.raises(UsageError, match="expected an action mask of 2 flags"):
        built("rl_ppo", "fewer_actions", env__masks=True)


def test_the_seed_that_acts_is_chosen_by_the_runs_own_metric():
    experiment = built("rl_ppo", "shaped", best_model_eval_metric="wrapped_return")
    best_checkpoints = [
        Checkpoint(0, seed, {"return": seed, "wrapped_return": -seed}) for seed in (1, 0, 2)
    ]
    assert experiment.task.best_weights(best_checkpoints) == 0
