"""V, Q and Policy, and the spaces under them."""

import json

import gymnasium
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from scipy import integrate, stats

from haiku_models.errors import UsageError
from haiku_models.rl import Policy, Q, V, distributions
from haiku_models.rl.actions import Actions
from haiku_models.rl.envs import spaces

PLANE, THREE = Box(-1, 1, (2,)), Discrete(3, start=1)
S0 = np.array([0.5, -0.25], np.float32)
W = np.arange(6, dtype=np.float32).reshape(2, 3)


def weights():
    return hk.get_parameter("w", W.shape, init=hk.initializers.Constant(W))


def value(S, is_training):
    return (S @ weights()).sum(axis=1)


def each_action(S, is_training):
    return S @ weights()


def one_action(S, A, is_training):
    return (S @ weights() * A).sum(axis=1)


def test_v_takes_an_environment_and_clips_to_its_bounds():
    assert V(value, PLANE)(np.array([7.0, -0.25])) == (np.array([1, -0.25]) @ W).sum()
    environment = gymnasium.make("MountainCar-v0")
    assert Q(each_action, environment).action_space == environment.action_space


@pytest.mark.parametrize("function", [each_action, one_action])
def test_either_type_of_q_answers_both_questions(function):
    q = Q(function, PLANE, THREE)
    np.testing.assert_allclose(q(S0), S0 @ W)
    assert q(S0, 3) == (S0 @ W)[2]
    with pytest.raises(ValueError, match="Expected one value"):
        q(S0, 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: V(value, "plane"), "observation_space: expected a gymnasium.Space, got str"),
        (lambda: Q(each_action, PLANE), "action_space: expected a gymnasium.Space, got NoneType"),
        (lambda: V(value, Text(3)), "observation_space: expected a Box"),
        (lambda: V(lambda x: x, PLANE), r"expected func\(S, is_training\), got func\(x\)"),
        (lambda: V(lambda S, is_training: S[:, :1], PLANE), r"floats \[B\], got float32\[3, 1\]"),
        (lambda: V(lambda S, is_training: S.argmax(1), PLANE), "got int32"),
        (lambda: Q(each_action, PLANE, Discrete(2)), r"floats \[B, 2\]"),
        (lambda: Q(each_action, PLANE, PLANE), r"Write func\(S, A, is_training\)"),
        (lambda: Policy(each_action, PLANE, THREE), r"a dict of \['logits'\]"),
        (lambda: Policy(lambda S, is_training: {"mu": S}, PLANE, PLANE), "'mu', 'logvar'"),
    ],
)
def test_a_wrong_function_or_space_is_a_type_error(make, message):
    with pytest.raises(TypeError, match=message):
        make()


def test_q_of_a_box_needs_its_action():
    q = Q(lambda S, A, is_training: (S * A).sum(axis=1), PLANE, PLANE)
    assert q(S0, S0) == S0 @ S0
    with pytest.raises(ValueError, match="give a"):
        q(S0)


def test_a_policy_samples_its_distribution():
    chances = np.array([0.2, 0.0, 0.8], np.float32)
    logits = lambda S, is_training: {"logits": jnp.log(chances)[None] + 0 * S[:, :1]}  # noqa: E731
    policy = Policy(logits, PLANE, THREE, random_seed=0)
    draws = [policy(S0, return_logp=True) for _ in range(300)]
    assert np.mean([action == 3 for action, _ in draws]) == pytest.approx(0.8, abs=0.07)  # 3 sigma
    assert all(logp == pytest.approx(np.log(chances[action - 1])) for action, logp in draws)
    normal = Policy(lambda S, is_training: {"mu": 4 * S, "logvar": S}, PLANE, PLANE)
    np.testing.assert_array_equal([policy.mode(S0), *normal.mean(S0)], [3, 1, -1])
    np.testing.assert_array_equal(normal.dist_params(S0)["mu"], 4 * S0)


def test_soft_update_mixes_parameters_and_state_and_copies_counters():
    def stateful(S, is_training):
        hk.get_state("count", (), jnp.int32, jnp.zeros)
        return value(S, is_training) + hk.get_state("level", (), init=jnp.zeros)

    online = V(stateful, PLANE)
    target = online.copy()
    online.params = jax.tree.map(lambda w: w + 10, online.params)
    online.function_state = {"~": {"count": jnp.int32(7), "level": jnp.float32(1)}}
    target.soft_update(online, 0.25)
    np.testing.assert_allclose(target.params["~"]["w"], W + 2.5)
    assert jax.tree.map(lambda x: x.item(), target.function_state) == {
        "~": {"count": 7, "level": 0.25}
    }
    with pytest.raises(TypeError, match="expected a V, got Q"):
        target.soft_update(Q(each_action, PLANE, THREE), 1)
    with pytest.raises(TypeError, match="structure"):
        target.params = {"w": W}


NESTED = Dict(
    [
        ("z", Tuple([THREE, MultiDiscrete([2, 3], start=[0, -1])])),
        ("a", MultiBinary(2)),
        ("picture", Box(0, 255, (1, 2), np.uint8)),
        ("speed", Box(np.float32([-np.inf, 0]), np.float32([np.inf, 0.1]))),
    ]
)


def test_a_nested_observation_is_encoded_and_its_space_stored():
    observation = {"z": (2, [1, -1]), "a": [0, 1], "picture": [[51, 255]], "speed": [-3.0, 5.0]}
    parts = [part[None] for part in spaces.split(NESTED, observation)]
    expected = [0, 1, 0, 0, 1, 1, 0, 0, 0, 1, 0.2, 1, -3, 5]
    np.testing.assert_allclose(spaces.features(NESTED, parts)[0], expected, rtol=1e-6)
    stored = spaces.from_json(json.loads(json.dumps(spaces.to_json(NESTED), allow_nan=False)))
    assert (stored, list(stored)) == (NESTED, list(NESTED))
    with pytest.raises(UsageError, match=r"\['speed'\]: the environment declares shape \[2\]"):
        spaces.split(NESTED, observation | {"speed": [1.0]})


def test_every_action_lands_in_its_space():
    for space in (THREE, MultiDiscrete([2, 3], start=[0, -1]), MultiBinary(3)):
        actions = Actions(space)
        every = np.asarray(actions.for_environment(jnp.arange(actions.size)), space.dtype)
        assert all(action in space for action in every)
        assert len(np.unique(every, axis=0)) == actions.size
    scaled = Actions(Box(0, 10, (1,))).for_environment(jnp.array([[-3.0], [0.2], [1.0]]))
    np.testing.assert_allclose(scaled[:, 0], [0, 6, 10])


def test_densities_and_entropies_equal_scipys():
    normal = {"mu": jnp.array([[0.3, -1.0]]), "logvar": jnp.array([[0.5, -2.0]])}
    theirs = stats.multivariate_normal([0.3, -1], np.diag(np.exp([0.5, -2])))
    assert distributions.log_probability(normal, S0[None])[0] == pytest.approx(theirs.logpdf(S0))
    assert distributions.entropy(normal)[0] == pytest.approx(theirs.entropy())
    logits = {"logits": jnp.log(jnp.array([[0.1, 0.6, 0.3]])) + 5}
    assert distributions.entropy(logits)[0] == pytest.approx(stats.entropy([0.1, 0.6, 0.3]))


def test_a_squashed_density_has_a_total_of_one_and_stays_finite():
    noise = jnp.linspace(-6, 6, 4001)[:, None]
    normal = {"mu": jnp.full_like(noise, 0.5), "logvar": jnp.full_like(noise, -1.0)}
    actions, logs = distributions.squashed(normal, noise)
    assert integrate.trapezoid(np.exp(logs), actions[:, 0]) == pytest.approx(1, abs=1e-3)
    assert np.isfinite(distributions.squashed(normal, 100 * noise)[1]).all()
