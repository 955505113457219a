import jax
import numpy as np
import pytest
from scipy import spatial

from haiku_models.nets.points import chamfer_distance


def by_tree(first, second):
    """The distance, and its gradient in the first cloud."""
    there, ahead = spatial.KDTree(second).query(first)
    back, behind = spatial.KDTree(first).query(second)
    gradient = 2 * (first - second[ahead]) / len(first)
    np.add.at(gradient, behind, 2 * (first[behind] - second) / len(second))
    return np.mean(there**2) + np.mean(back**2), gradient


@pytest.mark.parametrize(("sizes", "offset"), [((300, 129), 0), ((1, 64), 0), ((70, 200), 1000)])
def test_it_equals_a_k_d_trees_whatever_the_padding_holds(sizes, offset):
    rng = np.random.default_rng(0)
    first, second = ((offset + rng.normal(size=(size, 3))).astype("f") for size in sizes)
    distance, gradient = by_tree(first.astype(float), second.astype(float))
    padded = np.vstack([first, second[:2], [[np.nan] * 3]]), np.vstack([first[:1], second])
    masks = np.arange(len(padded[0])) < len(first), np.arange(len(padded[1])) > 0
    found, grads = jax.jit(jax.value_and_grad(chamfer_distance))(*padded, *masks)
    assert found == pytest.approx(distance, rel=1e-5)
    np.testing.assert_allclose(grads, np.vstack([gradient, np.zeros((3, 3))]), atol=1e-5)


def test_the_gradient_for_50_000_points_needs_no_table_of_all_distances():
    cloud = jax.ShapeDtypeStruct((50_000, 3), "f")
    compiled = jax.jit(jax.grad(chamfer_distance)).lower(cloud, cloud).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 50_000**2 / 50
