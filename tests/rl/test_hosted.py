"""Gymnasium environments as people wrap them: returns, infos, and playing an episode again."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

from agents import ENVS, built, config
from haiku_models.cli.main import main
from haiku_models.errors import RunError, UsageError
from haiku_models.rl import hosted, stepper
from haiku_models.rl.sources import Source
from support import assert_same_bits, metric_rows, run


@pytest.mark.slow
def test_the_return_is_the_environments_own_and_only_of_finished_episodes():
    settings = {"rollout_length": 6, "log_train_data_interval": 1, "env__log_info": "absent"}
    _, result = run(config("rl_ppo", "shaped", **settings))
    assert result["metrics"]["test/return"] == result["baselines"]["random"]["test/return"] == 220
    assert result["metrics"]["test/wrapped_return"] == pytest.approx(72.2)
    rows = [row for row in metric_rows("run") if "train/loss" in row]
    assert [row.get("train/return") for row in rows] == [None, 220, 220, 220]
    assert not any("absent" in name for row in rows for name in row)
    assert report_of("run").count("random actions") == 1


def report_of(folder):
    assert main(["report", folder]) == 0
    return Path(folder, "report.html").read_text()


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


def environments(name, count=2, subprocesses=False):
    given = Source(f"{ENVS}:{name}", {}), stepper.Wanted([4]), [np.float32, bool], count
    return contextlib.closing(hosted.HostedEnvironments(*given, subprocesses))


def take_steps(own, count):
    return own.rollout(lambda observation, *_: (None, 2 + observation[1][:, 3]), count)


@pytest.mark.parametrize("subprocesses", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_episodes_are_taken_up_where_they_stood(subprocesses):
    with environments("Recall") as first, environments("Recall", 2, subprocesses) as second:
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


def test_an_environment_that_does_not_repeat_itself_is_named_at_the_start_and_on_resuming(caplog):
    world = built("rl_ppo", "Unseeded").world
    world.check()
    assert "Unseeded does not repeat itself" in caplog.text
    caplog.clear()
    with environments("Unseeded", 4) as own:
        own.reset(dict.fromkeys(range(4), 0))
        take_steps(own, 2)
        world.restore({"step": 1, "episodes": hosted.to_nested(own.records())})
    assert "does not resume exactly: 4 episodes of 4 began anew" in caplog.text
    assert not any(record.actions for record in hosted.from_nested(world.snapshot()["episodes"]))


def test_an_episode_that_is_too_long_to_record_begins_anew(monkeypatch, caplog):
    monkeypatch.setattr(stepper, "MAX_RECORDED_STEPS", 2)
    with environments("Recall", 4) as own:
        own.reset(dict.fromkeys(range(4), 0))
        take_steps(own, 3)
        built("rl_ppo", "Recall").world.restore(
            {"step": 1, "episodes": hosted.to_nested(own.records())}
        )
    assert "which are not recorded" in caplog.text
