import haiku as hk
import jax
import numpy as np
import pytest

from haiku_models import nets
from haiku_models.errors import UsageError
from haiku_models.nets import dropout

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("name", "shape", "count", "outputs"),
    [
        ("mlp_regression", (13,), 100 * 13 + 10_402, 2),
        ("mlp_regression_small", (13,), 50 * 13 + 152, 2),
        ("mlp_classification", (28, 28, 1), 269_322, 10),
        ("logistic_regression", (28, 28, 1), 785 * 10, 10),
    ],
)
def test_published_parameter_counts(name, shape, count, outputs):
    apply, init = nets.get_model(name, {"num_classes": 10})
    batch = (np.ones((3, *shape), np.float32), None)
    params, state = jax.eval_shape(lambda: init(KEY, batch, True))
    assert hk.data_structures.tree_size(params) == count
    result, _ = jax.eval_shape(lambda p: apply(p, state, None, batch, False), params)
    assert result.shape == (3, outputs)


def test_the_grid_nets_patches_are_a_convolution_and_its_weights_orthogonal():
    arguments = {"channels": (3,), "kernel_size": 2, "stride": 2, "hidden_sizes": ()}
    apply, init = nets.get_model("rl_conv", {"num_outputs": 2}, **arguments)
    x = np.random.default_rng(0).normal(size=(2, 5, 7, 4)).astype(np.float32)
    params, state = jax.jit(lambda: init(KEY, (x, None), True))()
    kernel, head = params["grid_net/conv_0"]["w"], params["grid_net/~/head/output"]["w"]
    layout = ("NHWC", "HWIO", "NHWC")
    grid = jax.lax.conv_general_dilated(
        x, kernel.reshape(2, 2, 4, 3), (2, 2), "VALID", None, None, layout
    )
    found = jax.jit(lambda: apply(params, state, None, (x, None), False)[0])()
    np.testing.assert_allclose(found, np.maximum(grid, 0).reshape(2, -1) @ head, atol=1e-5)
    np.testing.assert_allclose(kernel.T @ kernel, 2 * np.eye(3), atol=1e-5)


def test_mlp_equals_numpy():
    apply, init = nets.get_model("mlp_regression_small", {})
    x = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    params, state = init(KEY, (x, None), True)
    first, last = jax.device_get((params["mlp/hidden_0"], params["mlp/output"]))
    raw = np.maximum(x @ first["w"] + first["b"], 0) @ last["w"] + last["b"]
    mean, std = nets.gaussian_head(apply(params, state, None, (x, None), False)[0])
    np.testing.assert_allclose(mean[:, 0], raw[:, 0], atol=1e-6)
    np.testing.assert_allclose(std[:, 0], np.log1p(np.exp(raw[:, 1])) + 1e-3, atol=1e-6)


def test_ensemble_members_share_no_parameter():
    apply, init = nets.get_model("mlp_ensemble", {}, hidden_sizes=(8,), num_members=3)
    batch = (np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32), None)
    params, state = jax.jit(lambda: init(KEY, batch, True))()
    second = jax.grad(lambda p: apply(p, state, None, batch, False)[0][:, 1].sum())
    gradients = jax.device_get(jax.jit(second)(params))
    for leaf in jax.tree.leaves(gradients):
        assert [bool(member.any()) for member in leaf] == [False, True, False]


def test_dropout_follows_the_global_row():
    x = np.ones((8, 500), np.float32)
    whole = np.array(nets.row_dropout(KEY, 0.25, x))
    with dropout.global_rows(np.arange(4, 8)):
        np.testing.assert_array_equal(nets.row_dropout(KEY, 0.25, x[4:]), whole[4:])
    assert not np.array_equal(nets.row_dropout(KEY, 0.25, x[4:]), whole[4:])
    np.testing.assert_allclose(np.unique(whole), [0, 4 / 3])
    assert np.mean(whole == 0) == pytest.approx(0.25, abs=0.021)  # three standard errors


def test_wrong_names_and_arguments_are_refused():
    with pytest.raises(UsageError, match="Did you mean 'mlp_regression'"):
        nets.get_model("mlp_regresion", {})
    batch = (np.ones((2, 2), np.float32), None)
    with pytest.raises(UsageError, match="Did you mean 'hidden_sizes'"):
        nets.get_model("mlp_regression", {}, hidden_size=(3,))[1](KEY, batch, True)
    with pytest.raises(UsageError, match="dropout_rate"):
        nets.get_model("mlp_regression", {}, dropout_rate=1.5)[1](KEY, batch, True)
