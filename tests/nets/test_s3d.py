import haiku as hk
import jax
import numpy as np
import pytest
from jax import lax

from haiku_models import nets
from haiku_models.nets.pooling import max_pool_same
from haiku_models.nets.video import s3d
from haiku_models.nets.video.convolution import Conv3D
from support import assert_close

SHAPES = {  # T, H and C for a clip of 16 by 224 by 224
    "Conv2d_1a_7x7": (8, 112, 64),
    "MaxPool_2a_3x3": (8, 56, 64),
    "Conv2d_2b_1x1": (8, 56, 64),
    "Conv2d_2c_3x3": (8, 56, 192),
    "MaxPool_3a_3x3": (8, 28, 192),
    "Mixed_3b": (8, 28, 256),
    "Mixed_3c": (8, 28, 480),
    "MaxPool_4a_3x3": (4, 14, 480),
    "Mixed_4b": (4, 14, 512),
    "Mixed_4c": (4, 14, 512),
    "Mixed_4d": (4, 14, 512),
    "Mixed_4e": (4, 14, 528),
    "Mixed_4f": (4, 14, 832),
    "MaxPool_5a_2x2": (2, 7, 832),
    "Mixed_5b": (2, 7, 832),
    "Mixed_5c": (2, 7, 1024),
}


def traced(endpoint="Embeddings", shape=(1, 16, 224, 224, 3), **options):
    """The shapes of the parameters and of the output."""

    def forward(x):
        found.append(nets.S3D(**options)(x, False, endpoint).shape)

    found, clips = [], jax.ShapeDtypeStruct(shape, "f")
    params, _ = jax.eval_shape(hk.transform_with_state(forward).init, jax.random.key(0), clips)
    return params, found[0]


@pytest.mark.slow
def test_every_endpoint_has_the_published_shape():
    assert (*SHAPES, "Embeddings") == s3d.ENDPOINTS
    assert {name: traced(name)[1] for name in SHAPES} == {
        name: (1, frames, side, side, width) for name, (frames, side, width) in SHAPES.items()
    }
    assert traced("Conv2d_1a_7x7", (1, 8, 112, 112, 24))[1] == (1, 8, 112, 112, 64)


@pytest.mark.parametrize(("gates", "count"), [("Conv2d_2c_3x3", 9_162_704), (None, 7_937_696)])
def test_parameter_counts_are_the_published_ones(gates, count):
    params, shape = traced(normalize_fn=s3d.get_normalize_fn(), gating_startat=gates)
    assert (hk.data_structures.tree_size(params), shape) == (count, (1, 1024))


def test_gates_and_temporal_kernels_start_where_they_are_told():
    starts = {"gating_startat": "Mixed_3c", "temporal_conv_startat": "Mixed_3b"}
    params, _ = traced("Mixed_3c", normalize_fn=s3d.get_normalize_fn("layer_norm"), **starts)
    assert [name.split("/")[1] for name in params if name.endswith("gate")] == ["Mixed_3c"] * 4
    spans = [own["w"].shape[0] for name, own in params.items() if "temporal/conv" in name]
    assert spans == [1, 3, 3, 3, 3]


@pytest.mark.parametrize(
    "options", [{"endpoint": "Mixed_9"}, {"first_temporal_kernel_size": 2}, {"gating_startat": "x"}]
)
def test_unknown_choices_are_refused(options):
    with pytest.raises(ValueError, match="expected"):
        traced(**options)


def with_gradients(function, *arguments):
    value, back = jax.vjp(function, *arguments)
    return value, back(np.random.default_rng(1).normal(size=value.shape).astype("f") / 30)


@pytest.mark.parametrize(("kernel", "stride"), [((3, 7, 7), 2), ((3, 1, 1), 1), ((2, 4, 4), 1)])
def test_the_convolution_and_its_gradients_equal_haikus(kernel, stride):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 5, 8, 7, 3)).astype("f")
    params = {"c": {"w": rng.normal(size=(*kernel, 3, 4)).astype("f") / 30}}
    ours, theirs = (
        jax.jit(with_gradients, static_argnums=0)(
            hk.without_apply_rng(hk.transform(function)).apply, params, x
        )
        for function in (
            lambda x: Conv3D(4, kernel, stride, name="c")(x),
            lambda x: hk.Conv3D(4, kernel, stride, with_bias=False, name="c")(x),
        )
    )
    assert_close(ours, theirs)


def test_pooling_and_its_gradient_equal_xlas_with_ties_too():
    x = np.random.default_rng(0).integers(0, 4, (2, 5, 6, 7, 2)).astype("f")
    ours, theirs = (
        jax.jit(with_gradients, static_argnums=0)(function, x)
        for function in (
            lambda x: max_pool_same(x, (3, 3, 3), (1, 2, 2)),
            lambda x: lax.reduce_window(
                x, -np.inf, lax.max, (1, 3, 3, 3, 1), (1, 1, 2, 2, 1), "SAME"
            ),
        )
    )
    assert_close(ours, theirs)
