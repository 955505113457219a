"""Each platform gets its own way to compute a layer, and the ways agree."""

import re

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from haiku_models.nets import activations, convolution, points, pooling, products, registry, windows
from haiku_models.nets.convolution import Window
from haiku_models.nets.gln.layer import LayerArrays
from haiku_models.nets.text import blocked_softmax
from haiku_models.nets.video.convolution import Conv3D
from haiku_models.training.precision import Precision


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def of_module(forward, x):
    """A function of inputs and parameters, with those."""
    transformed = hk.without_apply_rng(hk.transform(forward))
    shapes = jax.eval_shape(transformed.init, jax.random.key(0), x)
    return transformed.apply, (jax.tree.map(lambda like: normal(*like.shape), shapes), x)


def gln_update(batch):
    contexts = np.random.default_rng(0).integers(0, 4, (batch, 3))
    return lambda w, steps: LayerArrays(w, None, None).add(contexts, steps)


def softmax(wanted):
    labels = np.arange(300) % 7
    return lambda *given: blocked_softmax.label_log_probs(*given, labels, wanted)


SOFTMAX = normal(300, 4), normal(7, 4), normal(7)
# A function, its arguments, what only a CPU's program holds, and what only an accelerator's does.
LAYERS = {
    "convolution": (
        lambda x, w: convolution.convolve(x, w, Window(2, ((1, 1), (1, 1)))),
        (normal(1, 8, 8, 2), normal(3, 3, 2, 2)),
        "optimization_barrier",
        "lhs_dilate = [2, 2]",
    ),
    "small map": (
        lambda x, w: convolution.convolve(x, w, Window(1, ((1, 1), (1, 1)))),
        (normal(1, 2, 2, 2), normal(3, 3, 2, 2)),
        "dot_general",
        "stablehlo.convolution",
    ),
    "softplus": (activations.softplus, (normal(9),), None, "log_plus_one"),
    "3-D convolution": (
        *of_module(lambda x: Conv3D(2, (3, 3, 3), 2)(x), normal(1, 4, 6, 6, 2)),
        "optimization_barrier",
        "[b, 0, 1, 2, f]",
    ),
    "agent's convolution": (
        *of_module(
            lambda x: windows.convolve(products.Linear(3), x, (3, 3), 2), normal(2, 7, 8, 2)
        ),
        "optimization_barrier",
        "stablehlo.convolution",
    ),
    "text's convolution": (
        *of_module(lambda x: windows.convolve(products.Linear(3), x, (5,)), normal(2, 9, 2)),
        "optimization_barrier",
        "stablehlo.convolution",
    ),
    "product": (products.matmul, (normal(2, 3, 4), normal(4, 5)), "optimization_barrier", None),
    "pool": (
        lambda x: pooling.max_pool(x, 3, 2, 1),
        (normal(2, 6, 7, 3).round() - 3,),
        None,
        "select_and_scatter",
    ),
    "points": (points.chamfer_distance, (normal(70, 3), normal(90, 3)), "stablehlo.while", None),
    "GLN": (gln_update(9), (normal(3, 4, 5), normal(9, 3, 5)), "stablehlo.scatter", None),
    "GLN, few rows": (gln_update(3), (normal(3, 4, 5), normal(3, 3, 5)), None, "dot_general"),
    "softmax": (softmax(None), SOFTMAX, "tensor<150x7xf32>", "tensor<300x7xf32>"),
    "softmax of a tail": (softmax(np.arange(300) % 3 == 0), SOFTMAX, "<60x7xf32>", "<38x7xf32>"),
}


def with_gradients(function):
    return jax.jit(jax.value_and_grad(lambda given: jnp.sin(function(*given)).sum()))


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_the_choice_is_made_at_lowering(name):
    function, given, of_cpu, of_accelerator = LAYERS[name]
    traced = with_gradients(function).trace(given)
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert of_cpu is None or (of_cpu in text) == (platform == "cpu")
        assert of_accelerator is None or (of_accelerator in text) == (platform != "cpu")


@pytest.fixture(scope="module")
def on_both():
    """Each layer's value and gradients by a CPU's way, and by an accelerator's."""

    def results():
        jax.clear_caches()
        return {name: with_gradients(layer[0])(layer[1]) for name, layer in LAYERS.items()}

    expected = results()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", lambda *given, cpu, default: default(*given))
        found = results()
    jax.clear_caches()
    return expected, found


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_an_accelerators_way_gives_what_a_cpus_does(name, on_both):
    for expected, found in zip(*(jax.tree.leaves(own[name]) for own in on_both), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 * max(np.abs(expected).max(), 1))


@pytest.mark.parametrize(("matmul", "shown"), [(None, "DEFAULT"), ("highest", "HIGHEST")])
def test_matmul_precision_reaches_the_products(matmul, shown):
    with Precision("float32", matmul).scope():
        text = jax.jit(lambda x: x @ x).lower(normal(2, 2)).as_text()
    assert f"precision = [{shown}, {shown}]" in text


@pytest.mark.parametrize("name", ["transformer_xl", "graph2text", "cnn_lstm", "cgcnn", "schnet"])
def test_the_gradient_of_a_lookup_is_not_summed_in_half_precision(name):
    """On a CPU, XLA would widen the sum by itself."""
    case = next(iter(registry.cases(name).values()))

    def halved(x):
        if not hasattr(x, "dtype"):
            return x
        return jnp.asarray(x, jnp.bfloat16 if x.dtype == np.float32 else None)

    model = hk.transform_with_state(lambda: case.forward(*jax.tree.map(halved, case.inputs)))

    def total(params, state):
        outputs, _ = model.apply(jax.tree.map(halved, params), state, jax.random.key(0))
        return jax.tree.leaves(outputs)[0].sum().astype(float)

    weights = jax.eval_shape(model.init, jax.random.key(0))
    program = jax.make_jaxpr(jax.grad(total), axis_env=[("i", 1)])(*weights)
    sums = re.findall(r":(\w+)\[\d+,\d+\] = scatter-add", str(program))
    assert set(sums) == {"f32"}
