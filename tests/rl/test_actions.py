"""Heads, masks and bounds."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy.special import softmax

from agents import built, config
from haiku_models.errors import DivergedError, RunError, UsageError
from haiku_models.rl import buffers, distributions
from haiku_models.rl.actions import Actions
from haiku_models.rl.envs.env_spec import EnvSpec
from haiku_models.rl.envs.masks import as_mask
from haiku_models.rl.sac import SAC
from support import run, shared_state


def test_masked_heads_are_the_product_of_their_own_distributions():
    actions = Actions(spaces.MultiDiscrete([2, 4, 3], start=[0, 10, -1]), heads=True)
    logits = np.random.default_rng(0).normal(size=(1, 9)).astype(np.float32)
    mask = np.array([[1, 1, 0, 1, 1, 0, 1, 1, 1]], bool)
    heads = [softmax(head) for head in np.split(np.where(mask, logits, -np.inf)[0], [2, 6])]
    every = np.array(list(itertools.product(range(2), range(4), range(3))))
    expected = np.array([heads[0][a] * heads[1][b] * heads[2][c] for a, b, c in every])

    @jax.jit
    def measure(logits):
        policy = {"logits": actions.by_head(logits.repeat(24, axis=0), mask)}
        logs = distributions.log_probability(policy, every)
        return distributions.entropy(policy)[0], (jnp.exp(logs), distributions.mode(policy))

    (entropy, (probabilities, mode)), grads = jax.value_and_grad(measure, has_aux=True)(logits)
    np.testing.assert_allclose(probabilities, expected, atol=1e-6)
    assert entropy == pytest.approx(-sum(p * np.log(p) for p in expected if p), rel=1e-5)
    assert not np.any(grads[~mask])
    assert np.isfinite(grads).all()
    best = every[expected.argmax()] + [0, 10, -1]
    np.testing.assert_array_equal(actions.for_environment(mode)[0], best)


def test_random_choices_are_legal_and_equally_likely():
    actions = Actions(spaces.MultiDiscrete([2, 4]), heads=True)
    uniform = np.linspace(0, 1, 60, dtype=np.float32)[:, None].repeat(2, axis=1)
    drawn = np.array(actions.any_legal(uniform, np.array([[0, 1, 1, 0, 1, 1]], bool)))
    assert [np.bincount(head).tolist() for head in drawn.T] == [[0, 60], [20, 0, 20, 20]]


def test_each_bit_is_a_head_of_two():
    actions = Actions(spaces.MultiBinary((2, 20)), heads=True)
    assert (actions.size, actions.shape) == (80, (40,))
    assert actions.for_environment(actions.blank(3) + 1).shape == (3, 2, 20)


def test_each_number_is_treated_by_its_own_bounds():
    low = np.array([-1e300, -np.inf, 5, 100, 3, -np.inf])
    high = np.array([1e300, np.inf, np.inf, 400, 3, -2])
    actions = Actions(spaces.Box(low, high, dtype=np.float64))
    found = actions.for_environment(jnp.array([[0.5] * 6, [-2.0] * 6]))
    np.testing.assert_array_equal(found, [[0.5, 0.5, 5.5, 325, 3, -2], [-2, -2, 5, 100, 3, -4]])


@pytest.mark.parametrize(
    "given",
    [[True, False, True, True, False], ([1, 0], np.int8([1, 1, 0])), np.float32([[1, 0, 1, 1, 0]])],
)
def test_a_mask_is_read_as_people_give_it(given):
    assert as_mask(given, [2, 3], "it").tolist() == [True, False, True, True, False]


@pytest.mark.parametrize("given", [[1, 0, 1], [0, 1, 2, 3, 4], [0, -np.inf, 0, 0, 0], "abcde", []])
def test_what_is_no_mask_is_refused(given):
    with pytest.raises(UsageError, match=r"expected an action mask of 5 flags \(2 \+ 3"):
        as_mask(given, [2, 3], "it")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["rl_ppo", "rl_dqn", "rl_pqn"])
def test_eight_masked_heads_are_learned(recipe):
    settings = {"training_steps": 200, "optimizer__learning_rate": 0.02}
    _, result = run(config(recipe, "Dials", **settings))
    assert result["metrics"]["test/return"] == 1
    assert result["baselines"]["random"]["test/return"] == pytest.approx(0.25, abs=0.1)


def test_squashed_numbers_reach_a_single_bound_and_none_lie_beyond_it():
    space = spaces.Box(np.float32([5, -np.inf, -1000]), np.float32([np.inf, 2, np.inf]))
    spec = EnvSpec(spaces.Discrete(2), space, False, [None], [None], False)
    numbers = np.linspace(-1, 1, 21, dtype="f")[:, None].repeat(3, axis=1)

    def mapped(stored):
        return np.array(EnvSpec.from_json(stored).actions(SAC).for_environment(numbers))

    stored, far = spec.to_json(), np.sinh(4)
    found = mapped(stored)
    assert (np.diff(found, axis=0) > 0).all()
    np.testing.assert_allclose(found[[0, -1]], [[5, -far, -far], [5 + far, 2, far]], 1e-5)
    del stored["stops_at_bound"]  # An earlier release's weights expect the whole stretch.
    expected = (np.sinh(4 * numbers) + np.array([5, 0, 0])).clip(space.low, space.high)
    np.testing.assert_allclose(mapped(stored), expected, 1e-5, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["rl_ppo", "rl_sac"])
def test_huge_infinite_and_unequal_bounds_are_learned(recipe):
    settings = {
        "training_steps": 1000,
        "optimizer__learning_rate": 0.01,
        "model__hidden_sizes": (32,),
    }
    assert run(config(recipe, "Reach", **settings))[1]["metrics"]["test/return"] > -0.5  # from -3.5


@pytest.mark.slow
def test_dqn_explores_and_bootstraps_among_legal_actions_only():
    experiment = built("rl_dqn", "Recall")
    rollout = experiment.trainer.host_batch(0)  # The environment refuses an illegal action.
    assert set(rollout.action.ravel()) == {0, 1, 2, 3}
    shared = shared_state(experiment)
    params = {"q/output": {"w": np.zeros((2, 4), "f"), "b": np.float32([1, 2, 9, 3])}}
    shared = shared._replace(weights=shared.weights._replace(params=params), target=params)
    masks = np.array([[1, 1, 0, 1], [1, 1, 1, 0]], bool)
    batch = buffers.Batch(None, None, np.zeros(2), np.ones((2, 2), "f"), np.zeros(2, bool), masks)
    np.testing.assert_array_equal(experiment.task.agent.targets(shared, batch, 1.0), [3, 9])
    with pytest.raises(AssertionError):
        built("rl_dqn", "Recall", env__masks=False).trainer.host_batch(0)


@pytest.mark.slow
def test_a_state_with_no_legal_action_stops_the_run():
    with pytest.raises(RunError, match="leaves no legal action, 2 steps into"):
        run(config("rl_ppo", "DeadEnd"))
    experiment = built("rl_ppo", "CompiledRecall", {"dead_end": True})
    with pytest.raises(DivergedError, match="state_with_no_legal_action"):
        experiment.step(global_step=0)
    with pytest.raises(RunError, match="leaves no legal action"):
        experiment.evaluate(global_step=0)
    with pytest.raises(UsageError, match=r"env\.masks: .*Steady gives none"):
        built("rl_ppo", "Steady", env__masks=True)
