"""Agents that remember, together with masks: the modules, learning, resuming and use."""

from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import haiku_models as hm
from agents import built, config
from haiku_models.errors import UsageError
from haiku_models.nets import memory
from haiku_models.rl import sequences
from haiku_models.rl.agent import flatten
from haiku_models.runs import trees
from haiku_models.runs.store import Series
from haiku_models.training.state import Context
from support import (
    assert_close,
    assert_same_bits,
    copy_cut_short,
    metric_rows,
    run,
    saved_experiment,
    saving_at,
    shared_state,
)

MODULES = {
    "gru": lambda: memory.GRU(4),
    "transformer_xl": lambda: memory.GatedTransformerXL(4, 3, 2, 2),
}
GRU = {"model__memory": "gru", "model__memory_size": 8}
TRANSFORMER = {"model__memory": "transformer_xl", "model__memory_size": 4, "model__memory_steps": 3}
TRANSFORMER |= {"model__memory_layers": 1, "model__memory_heads": 2}
X = np.random.default_rng(0).normal(size=(2, 10, 3)).astype(np.float32)
FIRST = np.arange(20).reshape(2, 10) == 4


def remember(kind, x, first, carry=None):
    module = MODULES[kind]()
    return module(x, first, carry or module.initial_carry(len(x), x.dtype))


def initialised(kind):
    transformed = hk.transform(lambda *given: remember(kind, *given))
    params = jax.jit(transformed.init)(jax.random.key(0), X, FIRST)
    return params, jax.jit(lambda *given: transformed.apply(params, None, *given))


def test_the_gru_equals_its_equations():
    params, apply = initialised("gru")
    dense, gates, own = (params[name] for name in ("gru/input", "gru/gates", "gru"))
    x = np.maximum(X @ np.array(dense["w"]) + np.array(dense["b"]), 0)
    hidden = np.zeros((2, 4))
    for time in range(10):
        hidden[FIRST[:, time]] = 0
        a = np.split(x[:, time] @ np.array(gates["w"]) + np.array(gates["b"]), 3, axis=1)
        b = np.split(hidden @ np.array(own["recurrent"]), 3, axis=1)
        keep = expit(a[1] + b[1] + np.linspace(0, 4, 4))
        hidden = keep * hidden + (1 - keep) * np.tanh(a[2] + expit(a[0] + b[0]) * b[2])
    np.testing.assert_allclose(apply(X, FIRST)[0][:, -1, :4], hidden, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "reach"), [("gru", 10), ("transformer_xl", 6)])
def test_a_step_sees_its_own_episode_within_reach_however_the_steps_are_cut(kind, reach):
    """Each of two layers attends 3 steps back."""
    _, apply = initialised(kind)
    whole, carry = apply(X, FIRST)[0], None
    for time in range(10):
        output, carry = apply(X[:, time : time + 1], FIRST[:, time : time + 1], carry)
        np.testing.assert_allclose(output[:, 0], whole[:, time], atol=1e-5)
    changed = X.copy()
    changed[:, 1] += 1
    differs = (apply(changed, FIRST)[0] != whole).any(axis=2)
    assert np.flatnonzero(differs[0]).tolist() == [1, 2, 3]
    assert np.flatnonzero(differs[1]).tolist() == list(range(1, min(2 + reach, 10)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings"), [("Recall", GRU), ("CompiledRecall", TRANSFORMER)])
def test_before_any_update_every_probability_ratio_is_one(name, settings):
    """Of a second rollout, against probabilities that are made a step at a time from the start."""
    sizes = {"env__max_steps": 4, "rollout_length": 6, "minibatch_size": 12}
    experiment = built("rl_ppo", name, random_seed=0, **sizes, **settings)
    agent = experiment.task.agent
    weights = shared_state(experiment).weights
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: x + rng.normal(0, 0.5, x.shape).astype("f"), weights.params)
    weights = weights._replace(params=params)
    ctx = Context(0, jax.random.key(0), jnp.arange(4), experiment.hyperparameters())
    if name == "Recall":
        stacked = jax.tree.map(lambda x: x[None], weights)
        both = [experiment.batch_source().collect(n, lambda: stacked, {}) for n in range(2)]
        both = jax.tree.map(lambda x: x[0], both)
    else:
        world = experiment.task.environment.world
        collect = jax.jit(lambda held: world.experience(agent, weights, held, None, ctx))
        held, first = collect(jax.jit(lambda: world.init(jax.random.key(0), agent))())
        both = [first, collect(held)[1]]
    rollout = both[1]
    assert not rollout.first[:, 0].any()
    assert rollout.first.any()

    @jax.jit
    def look(carry, observation, first):
        view, carry = agent._view(weights, carry, observation, first)
        value = agent.run("value", params, view.inputs)
        return jax.nn.log_softmax(agent.policy(params, view)["logits"]), value, carry

    acted, later, carry = [], [], agent.initial_carry(4)
    for own in both:
        for time in range(6):
            now = jax.tree.map(lambda x, time=time: x[:, time], own._replace(carry=None))
            logs, _, carry = look(carry, now.observation, now.first)
            acted.append(np.array(logs)[range(4), now.action])
            later.append(look(carry, now.next_observation, np.zeros(4, bool))[1])
    acted, later = (np.stack(each[6:], axis=1).ravel() for each in (acted, later))

    @jax.jit
    def learn(rollout):
        examples, carries = agent.examples(weights, rollout, ctx)
        batch = examples._replace(log_probability=acted)
        next_inputs = sequences.replayed(agent, weights, rollout).next_inputs
        kl = agent.loss(params, batch, carries, ctx)[1]["kl"]
        return examples.log_probability, kl, agent.run("value", params, next_inputs)

    found, kl, next_values = learn(rollout)
    np.testing.assert_allclose(np.exp(found - acted), 1, atol=1e-5)
    assert abs(kl) < 1e-7
    np.testing.assert_allclose(next_values, later, atol=1e-5)
    assert flatten(rollout.truncated).any()
    assert learn(rollout._replace(carry=agent.initial_carry(4)))[1] > 1e-5


@pytest.mark.slow
def test_compiled_seeds_resume_exactly_and_agree_on_four_devices():
    settings = TRANSFORMER | {"optimizer__name": "sgd", "optimizer__decay_steps": 6, "seeds": 2}
    settings |= {"env__log_info": "time"}

    def train(steps, folder, devices=1):
        more = {"training_steps": steps, "checkpoint_dir": folder} | saving_at(3)
        return run(config("rl_ppo", "CompiledRecall", **settings | more), devices=devices)[1]

    result = train(6, "whole")
    assert result["metrics"]["test/info/time"] == 3
    assert min(result["metrics"]["test/return"], metric_rows("whole")[0]["train/return"]) >= 0
    copy_cut_short("whole", "run", 3)
    moved = built("rl_ppo", "CompiledRecall", devices=4, **settings)
    moved.restore_from_snapshot(Series(Path("run/checkpoints/latest")).load()[1]["experiment"])
    train(6, "run")
    whole = saved_experiment("whole")
    assert_same_bits(saved_experiment("run"), whole)
    assert whole["experiment/program/state/rows/carry/layer_0"].shape == (2, 4, 3, 4)
    moved.trainer.run_steps(3, 6)
    found = dict(trees.items(moved.trainer.program.snapshot()["state"]))
    assert_close(
        list(found.values()), [whole["/".join(("experiment/program/state", *k))] for k in found]
    )


@pytest.mark.slow
def test_on_the_host_it_learns_resumes_exactly_and_is_used_in_every_way(caplog):
    settings = GRU | {"optimizer__learning_rate": 0.01, "optimizer__decay_steps": 60, "seeds": 2}
    settings |= {"env__log_info": "time, outcome.is_success"}

    def train(steps, folder):
        more = {"training_steps": steps, "checkpoint_dir": folder} | saving_at(37)
        return run(config("rl_ppo", "Recall", {"masks": "info"}, **settings | more))[1]

    result = train(60, "whole")
    assert result["metrics"]["test/return"] == 1
    assert result["metrics"]["test/final_info/outcome.is_success"] == 1
    assert (result["metrics"]["test/info/time"], result["metrics"]["test/final_info/time"]) == (
        3,
        5,
    )
    assert 0 < result["baselines"]["random"]["test/return"] < 0.7
    copy_cut_short("whole", "run", 37)  # 444 steps, so in mid-episode
    train(60, "run")
    assert_same_bits(saved_experiment("run"), saved_experiment("whole"))
    assert "exactly" not in caplog.text

    model = hm.load("run")
    steps = np.array([[cue * (time == 0), time / 5] for cue in (-1, 1) for time in range(5)], "f")
    mask = np.array([1, 1, 0, 1], bool)
    acted = []
    for time, observation in enumerate(steps):
        if time % 5 == 0:
            model.policy.reset()
        acted.append(model.policy(observation, action_mask=mask))
    assert (acted[4], acted[9]) == (0, 1)
    assert model.policy(steps[0], action_mask=[0, 0, 1, 0]) == 2
    with pytest.raises(UsageError, match="leaves no legal action"):
        model.policy(steps[0], np.zeros(4))
    with pytest.raises(UsageError, match="obs_1: expected a finite number, got nan"):
        model.policy([0, np.nan], mask)

    table = pd.DataFrame(steps, columns=["obs_0", "obs_1"]).assign(episode=[*"aaaaabbbbb"])
    table[[f"action_mask_{index}" for index in range(4)]] = [1, 1, 0, 1]
    assert model.predict(table)["prediction"].tolist() == acted
    table.loc[0, ["action_mask_0", "action_mask_1"]] = 0
    assert model.predict(table)["prediction"][0] == 3
    assert "is given none" not in caplog.text
    model.predict(steps)
    assert "is given none" in caplog.text

    model.export("exported")
    program = jax.export.deserialize(bytearray(Path("exported/model.jax").read_bytes()))
    remembered = np.zeros((2, 8), "f")
    for time in range(5):
        outputs = program.call(steps[time::5], np.stack([mask] * 2), remembered)
        assert outputs["prediction"].tolist() == acted[time::5]
        remembered = outputs["memory"]
    assert "5 steps, with a return of 1." in model.sample(output="it.gif")
    elsewhere = {"env.name": config("rl_ppo", "CompiledRecall").experiment_kwargs.config.env.name}
    assert (
        model.evaluate(overrides=elsewhere | {"env.kwargs": {}, "env.log_info": ""})["test/return"]
        == 1
    )
    later = built("rl_ppo", "Recall", init_from="run", **GRU)
    assert_same_bits(shared_state(later).weights, model.seeds[0])


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("rl_dqn", GRU, "DQN learns from single steps"),
        ("rl_ppo", {"model__memory": "GRUU"}, "Did you mean 'gru'"),
        ("rl_ppo", GRU | {"model__memory_heads": 2}, "does nothing with model.memory=gru"),
        ("rl_ppo", TRANSFORMER | {"model__memory_heads": 3}, "an even multiple"),
    ],
)
def test_a_wrong_memory_is_refused(recipe, settings, message):
    with pytest.raises(UsageError, match=message):
        built(recipe, "Recall", **settings)
