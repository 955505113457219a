import functools

import haiku as hk
import jax
import numpy as np
import pytest

from haiku_models import nets
from support import jitted

pytestmark = pytest.mark.usefixtures("quick_random_numbers")

SIZES = (4, 5, 6)
ONES = np.ones((10, 2), np.float32), np.ones(10, np.float32)


@functools.cache
def transformed(method, make=lambda: nets.GaussianGLN(SIZES, 2)):
    return jitted(lambda *a, **k: getattr(make(), method)(*a, **k))


def layer_name(index):
    return f"gaussian_gln/~/gaussian_gln_layer_{index}"


@pytest.fixture(scope="module")
def initial():
    return transformed("inference").init(jax.random.key(0), *ONES, 0.5)


def random_case(seed, *batch):
    rng = np.random.default_rng(seed)
    inputs = np.stack([rng.normal(size=(*batch, 10)), rng.uniform(0.3, 2, (*batch, 10))], -1)
    return inputs, rng.normal(size=(*batch, 10)), rng.normal(size=batch)


def numpy_update(params, state, inputs, side, y, rate, min_sigma_sq, clip=np.inf):
    """The paper's update, neuron by neuron, with the gradient in closed form."""
    new, predictions, branches = {}, [], set()
    for name in map(layer_name, range(len(SIZES))):
        weights, gates = np.array(params[name]["weights"]), state[name]
        mu, lam = np.append(inputs[:, 0], [-1, 0, 1]), 1 / np.append(inputs[:, 1], [1, 1, 1])
        outputs = []
        for n in range(len(weights)):
            bits = np.array(gates["hyperplanes"][n]) @ side > np.array(gates["hyperplane_bias"][n])
            row = bits[0] + 2 * bits[1]
            w = weights[n, row]
            p = w @ lam
            allowed = 1 / min_sigma_sq if 1 / p < min_sigma_sq else 1e-5 if 1 / p > 1e5 else p
            branches.add("negative" if p < 0 else "free" if allowed == p else "projected")
            projected = w - lam * (p - allowed) / (lam @ lam)
            variance = 1 / (projected @ lam)
            mean = variance * (projected * lam) @ mu
            g = lam / 2 * ((y - mean) * (y + mean - 2 * mu) - variance)
            if allowed != p:
                g -= lam * (lam @ g) / (lam @ lam)
            weights[n, row] -= rate * g * min(1, clip / np.linalg.norm(g))
            outputs.append((mean, variance))
        new[name], inputs = {"weights": weights}, np.array(outputs)
        predictions += outputs
    return new, np.array(predictions), branches


def test_shapes_and_counts(initial):
    params, state = initial
    shapes = [params[layer_name(i)]["weights"].shape for i in range(3)]
    assert shapes == [(4, 4, 13), (5, 4, 7), (6, 4, 8)]
    assert hk.data_structures.tree_size(params) == 540
    assert hk.data_structures.tree_size(state) == 330


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_first_predictions_and_losses_are_the_known_ones_for_any_key(seed):
    update = transformed("update")
    params, state = update.init(jax.random.key(seed), *ONES, 1.0, 0.1, 0.5)
    (_, predictions, losses), _ = update.apply(params, state, None, *ONES, 1.0, 0.1, 0.5)
    means, first_losses = [0.769231, 0.439560, 0.274725], [0.945566, 1.075985, 1.181950]
    np.testing.assert_allclose(predictions[:, 0], np.repeat(means, SIZES), atol=1e-6)
    np.testing.assert_allclose(predictions[:, 1], np.ones(15), atol=1e-6)
    np.testing.assert_allclose(losses, np.repeat(first_losses, SIZES), atol=1e-6)


def test_first_gradient_is_the_known_one_and_moves_one_row_a_neuron(initial):
    (new, _, _), state = transformed("update").apply(*initial, None, *ONES, 1.0, 1.0, 0.5)
    gradient = np.array(initial[0][layer_name(0)]["weights"] - new[layer_name(0)]["weights"])
    expected = [-0.526627] * 10 + [-0.065089, -0.295858, -0.526627]
    np.testing.assert_allclose(gradient.sum(axis=1), [expected] * 4, atol=1e-6)
    assert gradient.any(axis=2).sum(axis=1).tolist() == [1] * 4
    jax.tree.map(np.testing.assert_array_equal, state, initial[1])


def test_rate_zero_changes_nothing(initial):
    (new, _, _), _ = transformed("update").apply(*initial, None, *random_case(0), 0.0, 0.5)
    jax.tree.map(np.testing.assert_array_equal, new, initial[0])


@pytest.mark.slow
@pytest.mark.parametrize("clip", [None, 0.5])
def test_update_equals_numpy_in_every_branch_of_the_projection(initial, clip):
    rng, seen = np.random.default_rng(0), set()
    with jax.enable_x64(True):
        update = transformed("update").apply
        for seed in range(4):
            params = jax.tree.map(lambda w: rng.normal(0.1, 0.3, w.shape), initial[0])
            case = (*random_case(seed), 0.1, 0.5)
            (new, predictions, _), _ = update(params, initial[1], None, *case, clip_norm=clip)
            wanted, outputs, branches = numpy_update(params, initial[1], *case, clip or np.inf)
            np.testing.assert_allclose(predictions, outputs, rtol=1e-9)
            jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-8), new, wanted)
            seen |= branches
    assert seen == {"negative", "free", "projected"}


@pytest.mark.parametrize(("weight", "variance"), [(-1.0, 0.5), (1e-9, 1e5), (5000.0, 0.5)])
def test_variance_stays_within_its_limits(initial, weight, variance):
    params = jax.tree.map(lambda w: np.full(w.shape, weight, np.float32), initial[0])
    predictions, _ = transformed("inference").apply(params, initial[1], None, *ONES, 0.5)
    np.testing.assert_allclose(predictions[:4, 1], variance, rtol=1e-6)


def test_weights_beyond_the_clip_get_no_gradient(initial):
    params = jax.tree.map(lambda w: w.at[..., 0].set(2000.0), initial[0])
    (new, _, _), _ = transformed("update").apply(params, initial[1], None, *random_case(1), 1, 0.5)
    moved = np.array(new[layer_name(0)]["weights"] != params[layer_name(0)]["weights"])
    assert moved[..., 1:].any()
    assert not moved[..., 0].any()


@pytest.mark.slow
def test_batch_update_is_the_mean_of_single_updates(initial):
    def one_by_one(*batch):
        network = nets.GaussianGLN(SIZES, 2)
        return hk.vmap(lambda *e: network.update(*e, 0.1, 0.5), split_rng=False)(*batch)

    batch = random_case(2, 7)
    (each, predictions, losses), _ = jitted(one_by_one).apply(*initial, None, *batch)
    batched, _ = transformed("batch_update").apply(*initial, None, *batch, 0.1, 0.5)
    assert batched[1].shape == (7, 15, 2)
    expected = jax.tree.map(lambda w: w.mean(axis=0), each), predictions, losses
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), batched, expected)


@pytest.mark.slow
def test_heads_are_independent_networks():
    inputs, side, _ = random_case(3, 5)
    targets = np.random.default_rng(0).normal(size=(5, 3))
    heads = transformed("batch_update", lambda: nets.GaussianGLN(SIZES, 2, num_heads=3))
    variables = heads.init(jax.random.key(0), inputs, side, targets, 0.1, 0.5)
    (new, predictions, _), _ = heads.apply(*variables, None, inputs, side, targets, 0.1, 0.5)
    last = jax.tree.map(lambda x: x[2], variables)
    (alone, wanted, _), _ = transformed("batch_update").apply(
        *last, None, inputs, side, targets[:, 2], 0.1, 0.5
    )
    np.testing.assert_allclose(predictions[:, 2], wanted, atol=1e-6)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a[2], b, atol=1e-6), new, alone)


def test_wrappers_nest_and_return_complete_parameters():
    def make():
        last = lambda: nets.LastNeuronAggregator(lambda: nets.GaussianGLN((3, 1), 0))  # noqa: E731
        return nets.ConstantInputSigma(last, 1.0)

    update, arguments = transformed("update", make), (ONES[1], ONES[1], 1.0, 0.1, 0.5)
    params, state = update.init(jax.random.key(0), *arguments)
    (new, prediction, loss), _ = update.apply(params, state, None, *arguments)
    assert set(new) == set(params)
    np.testing.assert_allclose(prediction, [10 / 13 * 3 / 6, 1], atol=1e-6)
    assert loss.shape == ()


def test_hyperplanes_are_normalised_along_the_context_axis_by_default(initial):
    squares = np.sum(np.array(initial[1][layer_name(0)]["hyperplanes"]) ** 2, axis=1)
    np.testing.assert_allclose(squares, np.ones((4, 10)), atol=1e-6)


def test_misuse_is_explained():
    key = jax.random.key(0)
    wide = transformed(
        "inference", lambda: nets.LastNeuronAggregator(lambda: nets.GaussianGLN(SIZES, 2))
    )
    with pytest.raises(ValueError, match="last layer of one neuron"):
        wide.init(key, *ONES, 0.5)
    with pytest.raises(ValueError, match="ConstantInputSigma"):
        transformed("inference").init(key, ONES[1], ONES[1], 0.5)
    with pytest.raises(ValueError, match="batch_update"):
        transformed("inference").init(key, *random_case(0, 3)[:2], 0.5)
