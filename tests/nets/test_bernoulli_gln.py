import functools

import jax
import numpy as np
import pytest
from scipy import special

from haiku_models import nets
from support import jitted

pytestmark = pytest.mark.usefixtures("quick_random_numbers")

INPUTS, SIDE = np.array([0.001, 0.3, 0.8], np.float32), np.array([0.5, -1.0], np.float32)
LOGITS = np.append(special.logit([0.01, 0.3, 0.8]), 1.0)
NAME = "bernoulli_gln/~/bernoulli_gln_layer_0"


@functools.cache
def transformed(method, sizes=(1,), context_dim=0):
    return jitted(
        lambda *arguments: getattr(nets.BernoulliGLN(sizes, context_dim), method)(*arguments)
    )


def apply(method, weights, *arguments):
    _, state = transformed("inference").init(jax.random.key(0), INPUTS, SIDE)
    params = {NAME: {"weights": np.array(weights, np.float32).reshape(1, 1, 4)}}
    return transformed(method).apply(params, state, None, INPUTS, SIDE, *arguments)[0]


def test_first_predictions_are_a_half_and_first_losses_ln_2():
    update = transformed("update", (4, 2), 3)
    variables = update.init(jax.random.key(0), INPUTS, SIDE, 1, 0.1)
    (_, predictions, losses), _ = update.apply(*variables, None, INPUTS, SIDE, 1, 0.1)
    np.testing.assert_allclose(predictions, [0.5] * 6)
    np.testing.assert_allclose(losses, [np.log(2)] * 6, rtol=1e-6)


@pytest.mark.parametrize("target", [0, 1])
def test_step_follows_the_formula(target):
    weights = np.array([0.2, -0.4, 0.3, 0.1])
    p = special.expit(weights @ LOGITS)
    new, prediction, _ = apply("update", weights, target, 0.1)
    np.testing.assert_allclose(prediction, [p], rtol=1e-5)
    expected = weights - 0.1 * (p - target) * LOGITS
    np.testing.assert_allclose(new[NAME]["weights"][0, 0], expected, rtol=1e-5)


def test_a_confident_neuron_is_clipped_in_update_only_and_does_not_learn():
    new, clipped, loss = apply("update", [0, 0, 0, 6], 0, 0.1)
    np.testing.assert_allclose(apply("inference", [0, 0, 0, 6]), [special.expit(6)], rtol=1e-6)
    np.testing.assert_allclose([clipped[0], loss[0]], [0.99, -np.log(0.01)], rtol=1e-5)
    np.testing.assert_array_equal(new[NAME]["weights"][0, 0], [0, 0, 0, 6])


def test_weights_stay_within_200():
    new, _, _ = apply("update", [0, 0, 0, 0], 1, 1e4)
    np.testing.assert_array_equal(new[NAME]["weights"][0, 0], 200 * np.sign(LOGITS))


@pytest.mark.slow
def test_gating_learns_exclusive_or_which_no_linear_model_can():
    x = np.random.default_rng(0).normal(size=(512, 2)).astype(np.float32)
    y = x[:, 0] * x[:, 1] > 0

    def accuracy(context_dim):
        update = transformed("batch_update", (8, 1), context_dim)
        params, state = update.init(jax.random.key(0), special.expit(x), x, y, 1.0)
        step = jax.jit(lambda p: update.apply(p, state, None, special.expit(x), x, y, 1.0)[0])
        for _ in range(200):
            params, predictions, _ = step(params)
        return np.mean((predictions[:, -1] > 0.5) == y)

    assert accuracy(4) > 0.9
    assert accuracy(0) < 0.65
