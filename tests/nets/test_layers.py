"""Convolution, pooling and norms, against JAX's own operations and NumPy."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from haiku_models import nets
from haiku_models.nets import activations, convolution, norms, pooling, products
from haiku_models.nets.convolution import Window
from support import jitted

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def derivatives(function, *arguments):
    """The value, a forward derivative and the gradients."""

    def all_three(*arguments):
        value, tangent = jax.jvp(function, arguments, tuple(map(jnp.cos, arguments)))
        return value, tangent, jax.vjp(function, *arguments)[1](jnp.sin(value))

    return jax.jit(all_three)(*arguments)


def jaxs_convolution(window):
    def stock(x, w):
        rates, layout = [window.dilation] * 2, ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, w, [window.stride] * 2, window.padding, None, rates, layout, window.groups
        )

    return stock


def assert_rounding(found, expected):
    """Sums of up to a few hundred float32 terms of size 1, in another order."""
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=5e-5), found, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "window"),
    [
        ((3, 3), Window(1, ((1, 1), (1, 1)))),
        ((3, 3), Window(2, ((1, 1), (1, 1)), groups=2)),
        ((7, 7), Window(2, ((3, 3), (3, 3)))),
        ((1, 1), Window(2, ((0, 0), (0, 0)))),
        ((3, 3), Window(1, ((2, 2), (2, 2)), dilation=2, groups=2)),
        ((2, 3), Window(3, ((0, 1), (0, 0)), dilation=2)),
    ],
)
def test_the_cpu_derivative_is_jaxs_own(kernel, window):
    stock = jaxs_convolution(window)
    x, w = normal(2, 7, 10, 4), normal(*kernel, 4 // window.groups, 6)
    found = derivatives(lambda x, w: convolution.convolve(x, w, window), x, w)
    assert_rounding(found, derivatives(stock, x, w))


@pytest.mark.parametrize(
    ("kernel", "padding"),
    [((3, 3, 3, 16), ((1, 1), (1, 1))), ((2, 5, 12, 9), ((0, 1), (0, 0)))],
)
def test_a_narrow_layer_computes_pixels_together_and_gives_the_same(kernel, padding):
    stock = jaxs_convolution(Window(1, padding))

    def ours(x, w):
        return convolution.convolve(x, w, Window(1, padding))

    x, w = normal(2, 3, 8, kernel[2]), normal(*kernel) / 2
    assert "stride = [1, 1]" not in jax.jit(ours).lower(x, w).as_text()
    assert "stride = [1, 1]" in jax.jit(stock).lower(x, w).as_text()
    assert_rounding(derivatives(ours, x, w), derivatives(stock, x, w))


@pytest.mark.parametrize(
    ("size", "kernel", "window"),
    [
        ((2, 2), (3, 3), Window(1, ((1, 1), (1, 1)))),
        ((4, 3), (3, 3), Window(2, ((1, 1), (1, 1)), groups=2)),
        ((1, 5), (3, 3), Window(1, ((2, 2), (2, 2)), dilation=2)),
        ((4, 5), (3, 2), Window(2, ((0, 0), (0, 1)))),
        ((1, 1), (3, 3), Window(4, ((4, 2), (1, 5)))),  # Some pixels see only padding.
    ],
)
def test_a_small_map_is_matrix_products_and_gives_the_same(size, kernel, window):
    stock = jaxs_convolution(window)

    def ours(x, w):
        return convolution.convolve(x, w, window)

    x, w = normal(2, *size, 4), normal(*kernel, 4 // window.groups, 6)
    assert "stablehlo.convolution" not in jax.jit(ours).lower(x, w).as_text()
    assert_rounding(derivatives(ours, x, w), derivatives(stock, x, w))


def test_a_batch_may_be_empty_and_an_export_may_leave_the_size_free():
    def convolve(x):
        return convolution.convolve(x, w, Window(1, ((1, 1), (1, 1))))

    x, w = normal(1, 2, 2, 4), normal(3, 3, 4, 20)
    assert convolve(x[:0]).shape == (0, 2, 2, 20)
    assert products.matmul(x[:0], w[0, 0]).shape == (0, 2, 2, 20)
    free = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, h, w, 4"), x.dtype)
    assert_rounding(jax.export.export(jax.jit(convolve))(free).call(x), convolve(x))


def test_softplus_and_its_slope_keep_float32s_digits_far_into_both_tails():
    x = np.r_[np.linspace(-80, 80, 4001), -np.inf, np.inf].astype(np.float32)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(activations.softplus)))(x)
    np.testing.assert_allclose(values, np.logaddexp(x.astype(float), 0), rtol=5e-7)
    np.testing.assert_allclose(slopes, 1 / (1 + np.exp(-x.astype(float))), rtol=5e-7)
    assert np.isnan(activations.softplus(jnp.float32(np.nan)))


def test_max_pool_equals_reduce_window_with_ties_and_negative_edges():
    def stock(x):
        padding = ((0, 0), (1, 1), (1, 1), (0, 0))
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

    x = normal(2, 6, 7, 3).round() - 3
    found, expected = (derivatives(f, x) for f in (lambda x: pooling.max_pool(x, 3, 2, 1), stock))
    assert_rounding(found, expected)


def test_max_pool_passes_on_a_nan_wherever_it_is():
    x = np.where(np.eye(4), np.nan, 1).astype(np.float32).reshape(4, 2, 2, 1)
    assert np.isnan(jax.jit(lambda x: pooling.max_pool(x, 2, 2))(x)).all()


def trained(norm, *batches):
    """The last output, and the state."""
    model = jitted(norm)
    params, state = model.init(jax.random.key(0), *batches[0])
    for batch in batches:
        y, state = model.apply(params, state, None, *batch)
    return np.asarray(y, np.float64), next(iter(jax.device_get(state).values()))


def test_batch_norm_is_accurate_when_the_mean_dwarfs_the_spread():
    x = 1e4 + 0.1 * normal(64, 8, 8, 2)
    exact = x.astype(np.float64)
    variance = exact.var(axis=(0, 1, 2), keepdims=True)
    expected = (exact - exact.mean(axis=(0, 1, 2))) / np.sqrt(variance + 1e-5)
    y, state = trained(lambda x: nets.BatchNorm()(x, True), (x,))
    np.testing.assert_allclose(state["variance"], variance, rtol=1e-5)
    np.testing.assert_allclose(y, expected, atol=1e-4)
    stock, _ = trained(lambda x: hk.BatchNorm(True, True, 0.9)(x, True), (x,))
    assert not np.allclose(stock, expected, atol=0.1)


@pytest.mark.parametrize("padding", [0, 1000])
def test_batch_norm_is_accurate_when_the_first_rows_are_outliers_or_padding(padding):
    x = 1e4 + 0.1 * normal(4096, 2)
    x[padding : padding + 128] += 100
    x[:padding] = np.nan
    mask = np.arange(len(x)) >= padding

    def normalised(x):
        return nets.BatchNorm()(x, True, mask=mask if padding else None)

    _, state = trained(normalised, (x,))
    expected = x[mask].astype(np.float64).var(axis=0, keepdims=True)
    np.testing.assert_allclose(state["variance"], expected, rtol=1e-4)  # 32 times float32's error


def test_running_statistics_are_an_average_and_then_a_moving_one():
    batches = [(normal(16, 3) + level,) for level in range(4)]
    means = [x.mean(axis=0) for (x,) in batches]
    _, state = trained(lambda x: nets.BatchNorm(decay_rate=0.6)(x, True), *batches)
    expected = 0.6 * (0.6 * (means[0] + means[1]) / 2 + 0.4 * means[2]) + 0.4 * means[3]
    np.testing.assert_allclose(state["mean"][0], expected, rtol=1e-5)


def test_statistics_stay_float32_in_half_precision():
    x = jnp.asarray(100 + 2 * normal(512, 2), jnp.bfloat16)
    y, state = trained(lambda x: nets.BatchNorm(decay_rate=0.999)(x, True), (x,))
    assert state["mean"].dtype == state["variance"].dtype == np.float32
    np.testing.assert_allclose(state["variance"][0], np.array(x, float).var(axis=0), rtol=1e-5)
    np.testing.assert_allclose(y.std(axis=0), 1, atol=2**-8)


def test_masked_entries_enter_no_statistic_on_any_device():
    x, mask = normal(8, 3) + 2, np.array([1, 0, 0, 0, 1, 1, 0, 1], bool)
    model = hk.transform_with_state(lambda x, mask: nets.BatchNorm()(x, True, mask=mask))
    variables = jax.jit(model.init)(jax.random.key(0), x, mask)

    def share(x, mask):
        with norms.synchronised("d"):
            return model.apply(*variables, None, x, mask)

    y, state = jax.pmap(share, "d")(
        np.where(mask[:, None], x, 1e6).reshape(4, 2, 3), mask.reshape(4, 2)
    )
    real = x[mask]
    expected = (real - real.mean(axis=0)) / np.sqrt(real.var(axis=0) + 1e-5)
    np.testing.assert_allclose(np.reshape(y, (8, 3))[mask], expected, atol=1e-5)
    np.testing.assert_allclose(np.array(state["batch_norm"]["mean"])[1, 0], real.mean(0), rtol=1e-6)


def test_filter_response_norm_follows_its_formula():
    x, (scale, offset, floor) = normal(2, 3, 4, 5), normal(3, 1, 1, 1, 5)
    params = {"filter_response_norm": {"scale": scale, "offset": offset, "threshold": floor}}
    found, _ = jitted(lambda x: nets.FilterResponseNorm()(x)).apply(params, {}, None, x)
    nu2 = (x**2).mean(axis=(1, 2), keepdims=True)
    assert_rounding(found, np.maximum(scale * x / np.sqrt(nu2 + 1e-6) + offset, floor))


@pytest.mark.parametrize("shapes", [((2, 3, 4), (4, 5)), ((2, 3, 4), (2, 4, 5))])
def test_the_quick_product_has_the_plain_ones_derivatives_in_both_modes(shapes):
    a, b = (np.random.default_rng(0).normal(size=shape).astype("f") for shape in shapes)
    for jacobian in (jax.jacfwd, jax.jacrev):
        found, plain = (
            jax.jit(jacobian(f, (0, 1)))(a, b) for f in (products.matmul, jax.numpy.matmul)
        )
        jax.tree.map(np.testing.assert_array_equal, found, plain)
