"""BYOL's loss, schedule, optimiser and views, each against an answer of its own."""

import colorsys
import itertools

import haiku as hk
import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy import ndimage, spatial

from haiku_models.nets import byol
from haiku_models.training import optimizers, two_views

PIXELS = np.random.default_rng(0).integers(40, 216, (24, 24, 3), np.uint8)
PLANES = (PIXELS.transpose(2, 0, 1) / 255).astype("f")


def test_the_heads_have_the_published_sizes():
    model = hk.transform_with_state(lambda x: byol.BYOL(lambda: lambda x, _: x)(x, True))
    params, _ = jax.eval_shape(model.init, jax.random.key(0), np.zeros((2, 2048), "f"))
    sizes = [
        hk.data_structures.tree_size({k: v for k, v in params.items() if head in k})
        for head in ("projector", "predictor")
    ]
    assert sizes == [9_449_472, 2_109_440]


def test_each_view_predicts_the_other_and_the_target_gets_no_gradient():
    p, z = np.random.default_rng(0).normal(size=(2, 5, 2, 7)).astype("f")
    apart = spatial.distance.cosine
    expected = [2 * apart(p[i, 0], z[i, 1]) + 2 * apart(p[i, 1], z[i, 0]) for i in range(5)]
    np.testing.assert_allclose(jax.jit(byol.loss)(p, z), expected, rtol=1e-5)
    assert not jax.jit(jax.grad(lambda z: byol.loss(p, z).sum()))(z).any()


def test_the_targets_decay_rises_to_one_and_stays():
    found = byol.target_decay(0.9, np.array([0, 50, 100, 150]), 100)
    np.testing.assert_allclose(found, [0.9, 0.95, 1, 1], rtol=1e-6)


def test_lars_spares_biases_and_applies_the_rate_after_the_momentum():
    rng, hyper = np.random.default_rng(0), {"weight_decay": 0.1, "momentum": 0.9}
    params = {"m": {"w": rng.normal(size=(3, 2)).astype("f"), "b": rng.normal(size=2).astype("f")}}
    state, moments = optimizers.build("lars", hyper, 0.0).init(params), {"w": 0, "b": 0}
    for rate in (1.0, 0.25):
        gradients = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), params)
        changes, state = optimizers.build("lars", hyper, rate).update(gradients, state, params)
        w, u = params["m"]["w"], dict(gradients["m"])
        u["w"] = u["w"] + 0.1 * w
        u["w"] *= 0.001 * np.linalg.norm(w) / np.linalg.norm(u["w"])
        moments = {name: 0.9 * moments[name] + u[name] for name in u}
        for name, moment in moments.items():
            np.testing.assert_allclose(changes["m"][name], -rate * moment, rtol=1e-5)


def turned(image, turn):
    colours = (colorsys.rgb_to_hsv(*pixel) for pixel in np.reshape(image, (-1, 3)) / 255)
    pixels = np.array([colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in colours])
    return Image.fromarray((255 * pixels).round().astype(np.uint8).reshape(PIXELS.shape))


def test_colour_jitter_equals_pillows_in_every_order():
    changes = np.array([0.35, -0.3, 0.2, -0.08], "f")
    enhancers = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
    for order in itertools.permutations(range(4)):
        image = Image.fromarray(PIXELS)
        for k in order:
            image = (
                turned(image, changes[k]) if k == 3 else enhancers[k](image).enhance(1 + changes[k])
            )
        found = jax.jit(two_views.jittered)(PLANES, changes, np.array(order)).transpose(1, 2, 0)
        # Pillow cuts each of four results to whole numbers, which later gains enlarge.
        np.testing.assert_allclose(255 * found, image, atol=1.35 * 1.2 + 1.35 + 1 + 1)


def test_cropping_equals_pillows_and_blurring_scipys():
    box = np.array([3.5, 6, 15, 10], "f")
    found = jax.jit(two_views.resized, static_argnums=2)(PLANES, box, 12, True)
    expected = Image.fromarray(PLANES[0]).resize((12, 12), Image.BICUBIC, (6, 3.5, 16, 18.5))
    np.testing.assert_allclose(found[0], np.fliplr(expected), atol=1e-5)
    expected = ndimage.gaussian_filter(PLANES, 0.8, radius=1, axes=(1, 2))
    inside = np.s_[:, 1:-1, 1:-1]
    found = jax.jit(two_views.blurred)(PLANES, 0.8)
    np.testing.assert_allclose(found[inside], expected[inside], atol=1e-6)


def test_views_go_by_their_row_and_come_as_often_as_published():
    images = np.broadcast_to(np.array([255, 230, 220], np.uint8), (2000, 4, 4, 3))
    make = jax.jit(two_views.Views().__call__)
    views = np.asarray(make(jax.random.key(0), np.arange(2000), images))
    np.testing.assert_array_equal(
        make(jax.random.key(0), np.arange(2000)[::-1], images)[::-1], views
    )
    colours = views[:, :, 0, 0]
    is_plain = np.abs(colours - [255, 230, 220]).max(axis=2) < 0.01
    assert is_plain.mean(axis=0) == pytest.approx([0.2 * 0.8, 0.2 * 0.8 * 0.8], abs=0.025)
    assert (colours.max(axis=2) < 128).mean(axis=0) == pytest.approx([0, 0.2], abs=0.025)
