import haiku as hk
import jax
import numpy as np
import pytest

from haiku_models import nets
from haiku_models.errors import UsageError

pytestmark = pytest.mark.usefixtures("quick_random_numbers")

KEY = jax.random.PRNGKey(0)
RNG = np.random.default_rng(0)


def shapes(forward, x):
    return jax.eval_shape(hk.transform_with_state(forward).init, KEY, x)


def filled(tree):
    """Positive where it may be a variance."""

    def draw(module, name, leaf):
        values = RNG.normal(size=leaf.shape) / np.sqrt(np.prod(leaf.shape[:-1]))
        return np.array(np.abs(values) + 0.5 if name == "variance" else values, leaf.dtype)

    return hk.data_structures.map(draw, tree)


def applied(forward, variables, x):
    return np.array(jax.jit(hk.transform_with_state(forward).apply)(*variables, None, x)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "classes", "image", "options", "count"),
    [
        ("resnet18", 1000, (224, 224, 3), {}, 11_689_512),
        ("resnet34", 1000, (224, 224, 3), {}, 21_797_672),
        ("resnet50", 1000, (224, 224, 3), {}, 25_557_032),
        ("resnet101", 1000, (224, 224, 3), {}, 44_549_160),
        ("resnet152", 1000, (224, 224, 3), {}, 60_192_808),
        ("resnet200", 1000, (224, 224, 3), {}, 64_673_832),
        ("resnext50_32x4d", 1000, (224, 224, 3), {}, 25_028_904),
        ("resnext101_32x8d", 1000, (224, 224, 3), {}, 88_791_336),
        ("resnext101_64x4d", 1000, (224, 224, 3), {}, 83_455_272),
        ("wide_resnet50_2", 1000, (224, 224, 3), {}, 68_883_240),
        ("wide_resnet101_2", 1000, (224, 224, 3), {}, 126_886_696),
        ("resnet18", 1000, (224, 224, 3), {"resnet_v2": True}, 11_687_720),
        ("resnet50", 1000, (224, 224, 3), {"resnet_v2": True}, 25_549_352),
        ("resnet20", 10, (32, 32, 3), {}, 273_258),
        ("resnet20", 10, (32, 32, 3), {"with_bias": False}, 272_474),
        ("resnet20", 10, (32, 32, 3), {"with_bias": False, "use_projection": [False] * 3}, 269_722),
        ("resnet20_frn", 10, (32, 32, 3), {}, 274_042),
        ("resnet20_frn_swish", 10, (32, 32, 3), {}, 274_042),
        ("lenet", 10, (28, 28, 1), {}, 91_946),
        ("lenet", 10, (32, 32, 3), {}, 142_646),
    ],
)
def test_published_parameter_counts(name, classes, image, options, count):
    _, init = nets.get_model(name, {"num_classes": classes}, **options)
    params, _ = jax.eval_shape(lambda: init(KEY, (np.zeros((1, *image), "f"), None), False))
    assert hk.data_structures.tree_size(params) == count


@pytest.mark.slow
@pytest.mark.parametrize(("bottleneck", "v2"), [(True, False), (False, True)])
def test_it_equals_haikus_resnet_where_their_paddings_agree(bottleneck, v2):
    arguments = (2, 1, 1, 1), 3, None, v2, bottleneck, (8, 8, 12, 16)

    def ours(x):
        return nets.ResNet(*arguments)(x, True)

    def theirs(x):
        return hk.nets.ResNet(*arguments, name="resnet")(x, True)

    x = RNG.normal(size=(8, 33, 65, 3)).astype(np.float32)  # SAME is symmetric on odd sizes.
    params, state = map(filled, shapes(theirs, x))
    renamed = {name.replace("/~", ""): arrays for name, arrays in params.items()}
    found = applied(ours, (renamed, filled(shapes(ours, x)[1])), x)
    # Haiku's one-pass variance is the less exact, and a dozen norms amplify its rounding.
    np.testing.assert_allclose(found, applied(theirs, (params, state), x), rtol=1e-3, atol=1e-4)


def test_dilation_computes_the_strided_features_at_every_pixel():
    def features(dilated):
        options = {"channels_per_group": (8, 8, 16), "groups": 2, "stem": "small"}
        return lambda x: nets.ResNet(
            (1, 2, 2), None, **options, replace_stride_with_dilation=(dilated,) * 2
        ).feature_map(x, False)

    x = RNG.normal(size=(1, 12, 16, 3)).astype(np.float32)
    variables = tuple(map(filled, shapes(features(False), x)))
    strided, dense = (applied(features(dilated), variables, x) for dilated in (False, True))
    assert dense.shape == (1, 12, 16, 16)
    assert strided.std(axis=(1, 2)).max() > 0.01
    np.testing.assert_allclose(dense[:, ::4, ::4], strided, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("v2", [False, True])
def test_logits_start_at_zero_and_zeroed_blocks_as_the_identity(v2):
    def forward(x, depth=2):
        options = {"zero_init_residual": True, "resnet_v2": v2, "blocks_per_group": (depth,)}
        model = nets.resnet1(3, **options)
        return model(x, False), model.feature_map(x, False)

    x = RNG.normal(size=(2, 8, 8, 3)).astype(np.float32)
    variables = jax.jit(hk.transform_with_state(forward).init)(KEY, x)
    assert not applied(lambda x: forward(x)[0], variables, x).any()
    shallow, deep = (applied(lambda x, d=d: forward(x, d)[1], variables, x) for d in (1, 2))
    assert deep.any()
    np.testing.assert_array_equal(shallow, deep)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet18", {"groups": 2}, "only to bottleneck"),
        ("resnet50", {"replace_stride_with_dilation": (True,)}, "expected 3 values"),
        ("resnet", {"blocks_per_group": (1, 1)}, "channels_per_group: expected 2 values"),
        ("resnet20", {"stem": "cifar"}, "imagenet, small"),
    ],
)
def test_impossible_arguments_are_refused(name, options, message):
    _, init = nets.get_model(name, {"num_classes": 2}, **options)
    with pytest.raises(UsageError, match=message):
        init(KEY, (np.zeros((1, 8, 8, 3), "f"), None), True)
