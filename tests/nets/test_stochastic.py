import haiku as hk
import jax
import numpy as np
import pytest
from scipy import special, stats

from haiku_models import nets
from haiku_models.nets.resnet import sizes, stochastic
from support import jitted

IMAGES = np.random.default_rng(0).normal(size=(3, 4, 4, 3)).astype("f")


def small(**options):
    trunk = {"size": sizes.plain((4,), stem="small"), "blocks_per_group": (1,)}
    given = {"stochastic_parameters": True, "log_variance_init": (-3.0, -2.0)} | options
    return nets.resnet50_fsvi(2, zero_init_residual=False, **trunk, **given)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 23_508_032 + 2049 * 7),
        ({"stochastic_parameters": True, "linear_model": True}, 23_508_032 + 4098 * 7),
        ({"stochastic_parameters": True}, 46_962_944 + 4098 * 7),
    ],
)
def test_parameter_counts_are_the_published_ones(options, count):
    model = hk.transform_with_state(lambda x: nets.resnet50_fsvi(7, **options)(x, False))
    params, _ = jax.eval_shape(model.init, jax.random.key(0), IMAGES)
    assert hk.data_structures.tree_size(params) == count


def test_layers_of_one_shape_draw_different_noise_of_the_stated_variance(monkeypatch):
    drawn = []

    def note(gaussian, *arguments, draw=stochastic.Gaussian.draw):
        drawn.append(draw(gaussian, *arguments))
        return drawn[-1]

    def kernels():
        drawn.clear()
        small(mean_init="zeros", log_variance_init=(-2.0, -2.0))(IMAGES, False)
        return [kernel.ravel() for kernel in drawn if kernel.shape == (3, 3, 4, 4)]

    monkeypatch.setattr(stochastic.Gaussian, "draw", note)
    model = jitted(kernels)
    (first, second), _ = model.apply(*model.init(jax.random.key(0)), jax.random.key(1))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.3
    assert stats.kstest(np.concatenate([first, second]), "norm", (0, np.exp(-1))).pvalue > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("linear_model", [True, False])
def test_samples_differ_and_their_probabilities_are_averaged(linear_model):
    def forward():
        model = small(linear_model=linear_model)
        return model(IMAGES, False, stochastic=False), model.sample(IMAGES, 4, probabilities=False)

    model = jitted(forward)
    weights = model.init(jax.random.key(0))
    (mean, logits), (again, others) = (
        model.apply(*weights, jax.random.key(seed))[0] for seed in (1, 2)
    )
    np.testing.assert_array_equal(mean, again)
    assert len(np.unique([*logits.samples[:, 0, 0], *others.samples[:, 0, 0]])) == 8
    np.testing.assert_allclose(logits.variance, np.var(logits.samples, axis=0), rtol=1e-4)

    averaged = jitted(lambda: small(linear_model=linear_model).sample(IMAGES, 4).mean)
    found, _ = averaged.apply(*weights, jax.random.key(1))
    np.testing.assert_allclose(found, special.softmax(logits.samples, -1).mean(0), rtol=1e-5)


def normal_kl(mean, covariance, prior_variance):
    """Minus the entropy, less the expected log density of the prior."""
    squares = mean @ mean + np.trace(covariance)
    cross = (len(mean) * np.log(2 * np.pi * prior_variance) + squares / prior_variance) / 2
    return cross - stats.multivariate_normal(mean, covariance).entropy()


def test_both_divergences_equal_those_of_scipys_normals():
    rng = np.random.default_rng(0)
    mean, log_variance = rng.normal(size=(2, 5, 2)).astype("f")
    features, last = rng.normal(size=(3, 5)).astype("f"), stochastic.Gaussian(mean, log_variance)
    expected = normal_kl(mean.ravel(), np.diag(np.exp(log_variance.ravel())), 2.0)
    assert stochastic.weight_space_kl([last], 2.0) == pytest.approx(expected, rel=1e-5)
    expected = sum(
        normal_kl(features @ mean[:, k], features * np.exp(log_variance[:, k]) @ features.T, 2.0)
        for k in range(2)
    )
    found = jax.jit(stochastic.function_space_kl)(features, last, 2.0, noise=0.0)
    assert found == pytest.approx(expected, rel=1e-4)
    assert np.isfinite(jax.jit(stochastic.function_space_kl)(features[[0, 0, 0]], last, 2.0))
