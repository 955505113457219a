"""The graph networks against NumPy. Their padding and symmetry are the battery's to check."""

import haiku as hk
import jax
import numpy as np
import pytest
from scipy import special

from haiku_models import nets
from support import jitted

pytestmark = pytest.mark.usefixtures("quick_random_numbers")

KEY = jax.random.PRNGKey(0)
RNG = np.random.default_rng(0)
CRYSTALS = {
    "neighbor_indices": np.array([[1, 2, 1], [0, 0, 2], [2, 1, 0], [4, 3, 4], [3, 3, 3]]),
    "atom_features": RNG.normal(size=(5, 92)).astype("f"),
    "bond_features": RNG.random((5, 3, 41)).astype("f"),
    "num_atoms": np.array([3, 2]),
    "segment_ids": np.array([0, 0, 0, 1, 1]),
}


@pytest.mark.parametrize(
    ("sizes", "count"), [((), 80_833), ((92, 64, 41, 4, 1, 32, 12, 2), 96_641)]
)
def test_published_parameter_counts(sizes, count):
    params, _ = jax.eval_shape(lambda: nets.get_model_fn_t(*sizes).init(KEY, CRYSTALS, True))
    assert hk.data_structures.tree_size(params) == count


@pytest.fixture(scope="module")
def cgcnn():
    model = nets.get_model_fn_t(92, 4, 41, 2, 1, 6, 3, 2)
    params, state = jax.device_get(jax.jit(model.init, static_argnums=2)(KEY, CRYSTALS, True))
    params = jax.tree.map(lambda x: x + RNG.normal(0, 0.1, x.shape).astype("f"), params)
    return params, lambda batch: jax.jit(lambda: model.apply(params, state, None, batch, True))()


@pytest.mark.slow
def test_cgcnn_follows_the_paper(cgcnn):
    params, apply = cgcnn

    def linear(x, name):
        return x @ params[f"cgcnn/{name}"]["w"] + params[f"cgcnn/{name}"]["b"]

    def norm(x, name):
        flat, own = x.reshape(-1, x.shape[-1]), params[f"cgcnn/{name}"]
        return (x - flat.mean(0)) / np.sqrt(flat.var(0) + 1e-5) * own["scale"] + own["offset"]

    v = linear(CRYSTALS["atom_features"].astype(float), "embedding")
    for name in ("conv_0", "conv_1"):
        z = v[:, None].repeat(3, 1), v[CRYSTALS["neighbor_indices"]], CRYSTALS["bond_features"]
        t = norm(linear(np.concatenate(z, axis=2), name), f"{name}/edge_norm")
        messages = (special.expit(t[..., :4]) * special.softplus(t[..., 4:])).sum(axis=1)
        v = special.softplus(v + norm(messages, f"{name}/atom_norm"))
    pooled = special.softplus(np.stack([v[:3].mean(0), v[3:].mean(0)]))
    expected = linear(special.softplus(linear(pooled, "hidden_0")), "output")
    np.testing.assert_allclose(apply(CRYSTALS)[0], expected, atol=2e-6)


@pytest.mark.slow
def test_the_originals_padding_and_split_weights_change_no_output_or_statistic(cgcnn):
    def same(changes):
        found, expected = cgcnn[1](CRYSTALS | changes), cgcnn[1](CRYSTALS)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), found, expected)

    indices, bonds = CRYSTALS["neighbor_indices"], CRYSTALS["bond_features"]
    far = np.broadcast_to(np.exp(-(((9 - np.arange(41) / 5) / 0.2) ** 2)), (5, 21, 41))
    same(
        {
            "neighbor_indices": np.pad(indices, ((0, 0), (0, 21))),
            "bond_features": np.hstack([bonds, far]),
        }
    )
    twice = {"neighbor_indices": np.hstack([indices] * 2), "bond_features": np.hstack([bonds] * 2)}
    same(twice | {"neighbor_weights": np.tile([0.25] * 3 + [0.75] * 3, (5, 1))})


@pytest.mark.slow
def test_a_list_of_edges_gives_what_the_table_of_neighbours_does(cgcnn):
    params, apply = cgcnn
    expected, state = apply(CRYSTALS)
    edges = np.stack([CRYSTALS["neighbor_indices"].ravel(), np.arange(5).repeat(3)])
    features = CRYSTALS["atom_features"], CRYSTALS["bond_features"].reshape(15, 41)
    cells = CRYSTALS["num_atoms"], CRYSTALS["segment_ids"]

    def forward():
        model = nets.CGCNN(92, 4, 41, 2, 1, 6, 3, 2)
        return model.on_edges(edges, np.ones(15, "f"), *features, *cells, True)

    np.testing.assert_allclose(jitted(forward).apply(params, state, None)[0], expected, atol=2e-6)


def test_schnet_follows_its_formula():
    model = jitted(lambda: nets.SchNet(4, 2, 3, 5, num_outputs=2)(CRYSTALS, True))
    params = jax.device_get(model.init(KEY)[0])
    params = jax.tree.map(lambda x: x + RNG.normal(0, 0.1, x.shape).astype("f"), params)

    def linear(x, name):
        return x @ params[f"schnet/{name}"]["w"] + params[f"schnet/{name}"].get("b", 0)

    def silu(x):
        return x * special.expit(x)

    v = linear(CRYSTALS["atom_features"].astype(float), "embedding")
    bonds = silu(linear(CRYSTALS["bond_features"], "bonds"))
    for name in ("interaction_0", "interaction_1"):
        own = v / np.sqrt((v**2).mean(axis=1, keepdims=True))
        sent = linear(own, f"{name}/send")[CRYSTALS["neighbor_indices"]]
        received = (sent * linear(bonds, f"{name}/filter")).sum(axis=1) / np.sqrt(12)
        v = v + linear(silu(linear(np.hstack([received, own]), f"{name}/mix")), f"{name}/update")
    each = linear(silu(linear(v, "hidden")), "output")
    expected = np.stack([each[:3].mean(0), each[3:].mean(0)])
    np.testing.assert_allclose(model.apply(params, {}, None)[0], expected, atol=1e-5)


ADJACENCY = np.zeros((2, 4, 4), "f")
ADJACENCY[0, [0, 1, 1, 2, 1, 3], [1, 0, 2, 1, 3, 1]] = ADJACENCY[1, [0, 1], [1, 0]] = 1
REAL = np.array([[1, 1, 1, 1], [1, 1, 1, 0]], bool)  # The second graph has an atom with no bond.
NODES = RNG.normal(size=(2, 4, 3)).astype("f") * REAL[..., None]
EDGES = np.array([[0, 1, 1, 2, 1, 3, 4, 5], [1, 0, 2, 1, 3, 1, 5, 4]])
IDS = np.array([0, 0, 0, 0, 1, 1, 1])


@pytest.mark.parametrize("normalize", [True, False])
def test_both_layers_follow_the_formula(normalize):
    def both():
        padded = nets.PadGCNLayer(3, 5, normalize=normalize, name="padded")
        sparse = nets.SparseGCNLayer(3, 5, normalize=normalize, name="sparse")
        return padded(NODES, ADJACENCY, False), sparse(NODES[REAL], EDGES, False)

    w, b = RNG.normal(size=(3, 5)).astype("f"), RNG.normal(size=5).astype("f")
    params = {name: {"w": w, "b": b} for name in ("padded", "sparse")}
    (padded, sparse), _ = jitted(both).apply(params, {}, None)
    looped = ADJACENCY + np.eye(4)
    degrees = looped.sum(axis=2) if normalize else np.ones((2, 4))
    scaled = looped / np.sqrt(degrees[:, :, None] * degrees[:, None, :])
    expected = np.maximum(scaled @ NODES @ w + b, 0) * REAL[..., None]
    np.testing.assert_allclose(padded, expected, atol=2e-6)
    np.testing.assert_allclose(sparse, expected[REAL], atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["mean", "sum", "max", "min"])
def test_the_two_predicators_agree_in_training_with_dropout_and_batch_norm(pooling):
    arguments = 3, [6, 5], None, [True, True], [0.3, 0.0], pooling, 7, 0.2, 2
    padded = jitted(lambda: nets.PadGCNPredicator(*arguments)(NODES, ADJACENCY, True))
    sparse = jitted(lambda: nets.SparseGCNPredicator(*arguments)(NODES[REAL], EDGES, IDS, True))
    variables = padded.init(KEY)
    assert variables[0]["gcn_predicator/hidden"]["w"].shape == (5, 7)
    found, expected = sparse.apply(*variables, KEY), padded.apply(*variables, KEY)
    assert np.abs(expected[0]).min() > 0
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="give num_graphs"):
        jitted(lambda ids: nets.SparseGCNPredicator(3, [4])(NODES[REAL], EDGES, ids, True)).init(
            KEY, IDS
        )
    with pytest.raises(ValueError, match="pooling_method: expected one of"):
        jitted(lambda: nets.PadGCNPredicator(3, [4], pooling_method="median")).init(KEY)
    with pytest.raises(ValueError, match="dropout: expected one for each of 2 layers"):
        jitted(lambda: nets.PadGCN(3, [4, 4], dropout=[0.1])).init(KEY)
