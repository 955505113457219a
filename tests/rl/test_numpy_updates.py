"""One update of PQN, CrossQ and SAC, against the papers' equations in NumPy and float64.

Gradients there are central differences, so nothing is shared with the code under test.
"""

import copy

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agents import built
from haiku_models import nets
from haiku_models.rl import buffers, critics, networks
from haiku_models.rl.loops import LearningContext
from haiku_models.training.state import AXIS, Context
from support import shared_state

RATE = 0.1
DISCOUNT = 0.9
PLAIN_DESCENT = {
    "model__hidden_sizes": (3,),
    "discount": DISCOUNT,
    "normalize_observations": False,
    "normalize_rewards": False,
    "optimizer__name": "sgd",
    "optimizer__momentum": 0,
    "optimizer__clip_norm": None,
    "optimizer__learning_rate": RATE,
    "optimizer__schedule": "constant",
}


def shaken(experiment, rng):
    """Its shared state, with no parameter at a value that would hide a term."""
    shared = shared_state(experiment)
    weights = shared.weights
    params = jax.tree.map(lambda x: np.float32(x + rng.normal(0, 0.3, x.shape)), weights.params)
    return shared._replace(weights=weights._replace(params=params))


def on_one_device(experiment, function, *given):
    hyper = jax.tree.map(jnp.float32, experiment.hyperparameters())
    ctx = Context(jnp.int32(0), jax.random.key(0), jnp.arange(4), hyper)

    def scoped(shared, *more):
        with networks.within(networks.Scope(shared.weights.state, ctx.key, ctx.rows)):
            return function(shared, *more, LearningContext(*ctx))

    return jax.jit(jax.vmap(scoped, None, None, axis_name=AXIS, axis_size=1))(*given)


def in_float64(tree):
    return jax.tree.map(lambda x: np.array(x, np.float64), tree)


def descended(loss, params, prefixes):
    """One step of SGD on the modules whose names start so."""
    stepped = copy.deepcopy(params)
    for module in (module for module in params if module.startswith(prefixes)):
        for name, array in params[module].items():
            for index in np.ndindex(array.shape):
                own = array[index]
                sides = []
                for change in (1e-6, -1e-6):
                    array[index] = own + change
                    sides.append(loss(params))
                array[index] = own
                stepped[module][name][index] -= RATE * (sides[0] - sides[1]) / 2e-6
    return stepped


def assert_trees_close(found, expected):
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=2e-5), found, expected)


def dense(layer, x):
    return x @ layer["w"] + layer["b"]


@pytest.mark.slow
def test_pqn():
    sizes = {"rollout_length": 6, "minibatch_size": 24, "pqn__epochs": 1, "pqn__q_lambda": 0.7}
    experiment = built("rl_pqn", "Recall", **PLAIN_DESCENT, **sizes)
    rng = np.random.default_rng(0)
    shared = shaken(experiment, rng)
    rollout = jax.tree.map(lambda x: x[0], experiment.trainer.host_batch(0))
    terminated, truncated = rng.uniform(size=(2, 4, 6)) < 0.2
    reward = rng.normal(size=(4, 6)).astype(np.float32)
    rollout = rollout._replace(reward=reward, terminated=terminated, truncated=truncated)
    found, _, metrics = on_one_device(
        experiment, experiment.task.agent.improve, shared, None, rollout
    )

    def q(params, x):
        x = dense(params["q/hidden_0"], x)
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        x = x * params["q/norm_0"]["scale"] + params["q/norm_0"]["offset"]
        return dense(params["q/output"], np.maximum(x, 0))

    params = in_float64(shared.weights.params)
    after, is_legal = rollout.next_observation
    best = np.where(is_legal, q(params, after), -np.inf).max(axis=-1)
    assert (best < q(params, after).max(axis=-1)).any()
    assert terminated.any()
    assert (truncated & ~terminated)[:, :-1].any()
    returns = np.zeros((4, 7))
    for time in reversed(range(6)):
        q_lambda = 0.7 * ~truncated[:, time] * (time < 5)
        later = (1 - q_lambda) * best[:, time] + q_lambda * returns[:, time + 1]
        returns[:, time] = reward[:, time] + DISCOUNT * ~terminated[:, time] * later

    def loss(params):
        taken = np.take_along_axis(q(params, rollout.observation[0]), rollout.action[..., None], 2)
        return np.mean((taken[..., 0] - returns[:, :6]) ** 2) / 2

    assert metrics["loss"] == pytest.approx(loss(params), rel=1e-5)
    assert_trees_close(found.weights.params, descended(loss, params, "q/"))
    assert found.target is None


def with_batch_norm(params, role, x, running=None, seen=None):
    """By the `running` statistics, or else by the batch's own, which go into `seen`."""

    def norm(name, x):
        own = {"mean": x.mean(0)[None], "variance": x.var(0)[None], "count": 1}
        if seen is not None:
            seen[name] = own
        used = running[name] if running else own
        x = (x - used["mean"]) / np.sqrt(used["variance"] + 1e-3)
        return x * params[name]["scale"] + params[name]["offset"]

    x = np.maximum(dense(params[f"{role}/hidden_0"], norm(f"{role}/input_norm", x)), 0)
    return dense(params[f"{role}/output"], norm(f"{role}/norm_0", x))


def squashed_action(outputs, noise):
    mu, raw = np.split(outputs, 2, axis=1)
    log_std = -5 + 7 / (1 + np.exp(-raw - 0.5))
    action = np.tanh(mu + np.exp(log_std) * noise)
    normal = -(noise**2) / 2 - log_std - np.log(2 * np.pi) / 2
    return action, np.sum(normal - np.log(1 - action**2), axis=1)


def updated(recipe, **settings):
    """A shaken state, a minibatch, its noise, and the states after an update of each kind."""
    experiment = built(recipe, "Reach", **PLAIN_DESCENT, **settings)
    agent = experiment.task.agent
    rng = np.random.default_rng(0)
    shared = shaken(experiment, rng)
    size = agent.actions.size
    now, after = rng.normal(size=(2, 8, *agent.torso.output_space.shape)).astype(np.float32)
    after += 1  # So separate passes would give other statistics.
    action = rng.uniform(-1, 1, (8, size)).astype(np.float32)
    reward = rng.normal(size=8).astype(np.float32)
    noise = rng.normal(0, 0.5, (8, 2, size)).astype(np.float32)
    batch = buffers.Batch(now, action, reward, after, np.arange(8) % 3 == 0)

    def either(shared, ctx):
        contexts = (ctx._replace(step=jnp.int32(step)) for step in (1, 0))
        return [agent.update(shared, batch, noise, each)[0] for each in contexts]

    return shared, batch, noise, *on_one_device(experiment, either, shared)


@pytest.mark.slow
def test_crossq():
    shared, (now, action, reward, after, terminated, *_), noise, waiting, due = updated("rl_crossq")
    params, state = in_float64(shared.weights)
    alpha = np.exp(params["temperature"]["log"])
    next_action, log_density = squashed_action(
        with_batch_norm(params, "policy", after, state), noise[:, 1]
    )
    pairs = np.block([[now, action], [after, next_action]])

    def both(params, seen=None):
        return np.stack([with_batch_norm(params, q, pairs, None, seen)[:, 0] for q in ("q1", "q2")])

    later = both(params, state)[:, 8:].min(axis=0) - alpha * log_density
    targets = reward + DISCOUNT * ~terminated * later
    params = descended(lambda p: np.mean((both(p)[:, :8] - targets) ** 2), params, ("q1", "q2"))
    assert_trees_close(tuple(waiting.weights), (params, state))

    def act(params, seen=None):
        return squashed_action(with_batch_norm(params, "policy", now, None, seen), noise[:, 0])

    def actor_loss(params):
        action, log_density = act(params)
        values = [with_batch_norm(params, q, np.hstack([now, action]), state) for q in ("q1", "q2")]
        return np.mean(alpha * log_density - np.minimum(*values)[:, 0])

    entropy = -act(params, state)[1].mean()
    params = descended(actor_loss, params, "policy")
    params["temperature"]["log"] -= RATE * (entropy + 3)
    assert_trees_close(tuple(due.weights), (params, state))


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


def projected(probabilities, reward, discount):
    """Algorithm 1 of Bellemare et al. (2017), for one transition and atoms from -5 to 5."""
    atoms = np.linspace(-5, 5, len(probabilities))
    target = np.zeros(len(atoms) + 1)
    for atom, probability in zip(atoms, probabilities, strict=True):
        place = (np.clip(reward + discount * atom, -5, 5) + 5) / (atoms[1] - atoms[0])
        target[int(place) : int(place) + 2] += probability * np.array([1 - place % 1, place % 1])
    return target[:-1]


def test_a_distribution_is_moved_by_the_reward_and_kept_within_its_atoms():
    logits = np.random.default_rng(0).normal(size=(4, 11)).astype(np.float32)
    rewards, discounts = np.float32([[0.3, -9, 2, 4.5], [0.9, 0.9, 0, 1]])
    expected = list(map(projected, softmax(logits), rewards, discounts))
    np.testing.assert_allclose(critics.target(logits, rewards, discounts), expected, atol=1e-6)


def with_unit_layers(params, role, x):
    """Batch norm comes before the activation, by the batch's statistics."""

    def norm(name, x):
        return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3) * params[name]["scale"] + params[name][
            "offset"
        ]

    x = norm(f"{role}/input_norm", x) @ params[f"{role}/hidden_0"]["unit_w"]
    output = params[f"{role}/output"]
    return np.maximum(norm(f"{role}/norm_0", x), 0) @ output["unit_w"] + output["b"]


@pytest.mark.slow
def test_sacs_critics():
    keys = {"sac__atoms": 7, "sac__policy_delay": 2, "model__norm": "batch_first"}
    keys |= {"model__unit_weights": True}
    shared, batch, noise, found, _ = updated("rl_sac", sac__tau=0.25, **keys)
    params, target = in_float64((shared.weights.params, shared.target))
    agent = built("rl_sac", "Reach", **PLAIN_DESCENT, **keys).task.agent
    with networks.within(networks.Scope(shared.weights.state)):
        policy = agent.run("policy", shared.weights.params, batch.next_observation)
    next_action = np.tanh(policy["mu"] + np.exp(policy["logvar"] / 2) * noise[:, 1])
    normal = -(noise[:, 1] ** 2) / 2 - policy["logvar"] / 2 - np.log(2 * np.pi) / 2
    log_density = np.sum(normal - np.log(1 - next_action**2), axis=1)
    pairs = np.block([[batch.observation, batch.action], [batch.next_observation, next_action]])

    def both(params):
        return softmax(np.stack([with_unit_layers(params, q, pairs) for q in ("q1", "q2")]))

    later = both(target)[:, 8:]
    lower = later[(later @ np.linspace(-5, 5, 7)).argmin(axis=0), np.arange(8)]
    discounts = DISCOUNT * ~batch.terminated
    rewards = batch.reward - discounts * np.exp(params["temperature"]["log"]) * log_density
    targets = np.array(list(map(projected, lower, np.float64(rewards), discounts)))
    params = descended(lambda p: -np.sum(targets * np.log(both(p)[:, :8])) / 8, params, "q")
    for name in target:
        if "unit_w" in params[name]:
            params[name]["unit_w"] /= np.linalg.norm(params[name]["unit_w"], axis=0)
    assert_trees_close(found.weights.params, params)
    moved = jax.tree.map(
        lambda old, new: old + (new - old) / 4, target, {k: params[k] for k in target}
    )
    assert_trees_close(found.target, moved)


@pytest.mark.slow
def test_a_delayed_update_comes_at_every_third_however_the_updates_fall_into_steps():
    experiment = built("rl_crossq", "Reach")
    agent = experiment.task.agent

    def counts(shared, step, ctx):
        ctx = ctx._replace(step=step)

        def note(shared):
            return shared._replace(target=shared.target.at[ctx.updates].set(1)), {}

        return agent.repeat(
            lambda shared, _: agent.every(3, note, shared, ctx), shared, jnp.ones(4)
        )

    shared = shared_state(experiment)._replace(target=jnp.zeros(12))
    for step in range(3):
        shared, _ = on_one_device(experiment, counts, shared, jnp.int32(step))
    assert np.flatnonzero(shared.target).tolist() == [0, 3, 6, 9]


@pytest.mark.slow
def test_batch_renorm_moves_a_batch_to_the_running_statistics_within_its_limits():
    """The second channel's spread, and the third's mean, are beyond them."""
    norm = hk.transform_with_state(lambda x: nets.BatchRenorm(warmup=200, name="n")(x, True))
    x = np.random.default_rng(0).normal([1, 0, 20], [2, 10, 1], (16, 3)).astype(np.float32)
    params, state = norm.init(jax.random.key(0), x)
    apply = jax.jit(lambda count, x: norm.apply(params, {"n": state["n"] | count}, None, x))
    spread = np.sqrt(x.var(0) + 1e-3)
    standard = (x - x.mean(0)) / spread
    np.testing.assert_allclose(apply({"count": np.int32(199)}, x)[0], standard, atol=1e-5)
    warm = {"count": np.int32(200)}
    found, moved = apply(warm, x)
    r = np.array([spread[0] / 1.001**0.5, 3, spread[2] / 1.001**0.5])
    d = np.array([*x.mean(0)[:2] / 1.001**0.5, 5])
    np.testing.assert_allclose(found, r * standard + d, atol=1e-4)
    np.testing.assert_allclose(moved["n"]["mean"][0], 0.01 * x.mean(0), rtol=1e-4)
    # With r and d as constants, the outputs' sum does not depend on the inputs.
    np.testing.assert_allclose(jax.grad(lambda x: apply(warm, x)[0].sum())(x), 0, atol=1e-5)
