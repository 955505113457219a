"""Merging a crystal's equivalent sites, which no network may notice."""

import jax
import jax.flatten_util
import numpy as np
import pytest
import spglib

import cells
from haiku_models import nets
from haiku_models.data.crystals import builder, equivalence
from haiku_models.data.graphs.store import Graphs
from haiku_models.tasks.graphs import packing

PEROVSKITE = (
    np.eye(3) * 3.9,
    [[0, 0, 0], [0.5, 0.5, 0.5], [0.5, 0.5, 0], [0.5, 0, 0.5], [0, 0.5, 0.5]],
    ["Sr", "Ti", "O", "O", "O"],
)
SALT = cells.cif(5.64, ["Na1 0 0 0 1", "Cl1 .5 .5 .5 1"], "_space_group_IT_number 225")


def graph(text, merges=True):
    return builder.CrystalBuilder(12, 8.0, frozenset(range(119)), merges)(text.encode())


def doped():
    """Its strontium sites all have the same elements around them, and differ only further out."""
    lattice, positions, symbols = cells.supercell(*PEROVSKITE, np.diag([1, 1, 5]))
    symbols[symbols.index("Ti")] = "Zr"
    return cells.poscar(lattice, positions, symbols)


def test_rock_salt_is_two_sites_and_four_edges():
    nodes, edges, *_ = graph(SALT)
    assert nodes["elements"].ravel().tolist() == [11, 17]
    assert nodes["counts"].tolist() == [4, 4]
    # Six of the other kind, and then twelve of its own that share six places.
    assert edges["ends"].tolist() == [[0, 0], [1, 0], [0, 1], [1, 1]]
    np.testing.assert_allclose(edges["weights"], 6, rtol=1e-5)
    np.testing.assert_allclose(edges["distances"], 2.82 * np.sqrt([2, 1, 1, 2]), rtol=1e-6)
    assert graph(SALT).identity == graph(SALT, merges=False).identity


def test_the_sets_are_the_space_groups_orbits(monkeypatch):
    monkeypatch.setenv("SPGLIB_OLD_ERROR_HANDLING", "false")
    found = builder.parse(doped().encode())
    cell = found.lattice, found.positions, found.elements[:, 0]
    orbits = spglib.get_symmetry_dataset(cell).equivalent_atoms
    expected = np.unique(orbits, return_counts=True)[1]
    assert len(expected) == 12
    assert sorted(graph(doped()).nodes["counts"]) == sorted(expected)


def test_distances_with_no_gap_between_them_are_not_all_taken_as_one():
    distances = np.linspace(2, 3, 30_000, dtype="f")
    nodes = {"elements": np.ones((1, 1), np.uint8), "occupancies": np.ones((1, 1), "f")}
    edges = {
        "ends": np.zeros((30_000, 2), int),
        "distances": distances,
        "weights": 0 * distances + 1,
    }
    merged = equivalence.merge(nodes, edges)[1]
    each = np.repeat(merged["distances"], merged["weights"].astype(int))
    assert np.abs(each - distances).max() < equivalence.SAME_DISTANCE


def batch(merges):
    lonely = cells.cif(40, ["Na 0 0 0 .5", "Au 0 0 0 .5"])
    graphs = Graphs.of([graph(text, merges) for text in (SALT, doped(), lonely)])
    pack = packing.pack(packing.arrays(graphs), np.arange(3), packing.Capacity(40, 600))
    features = np.random.default_rng(0).normal(size=(119, 4)).astype("f")
    return {
        "edges": pack.edges["ends"].T,
        "edge_weights": pack.edges["weights"],
        "atom_features": features[pack.nodes["elements"][:, 0]],
        "bond_features": np.cos(np.outer(pack.edges["distances"], np.arange(3, dtype="f"))),
        "num_atoms": pack.num_nodes,
        "segment_ids": pack.graph,
        "atom_counts": pack.nodes.get("counts", np.ones(40, np.int16)),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "depth"), [("cgcnn", {"num_convs": 2}), ("schnet", {"num_interactions": 2})]
)
def test_outputs_statistics_and_gradients_are_those_of_the_whole_cells(name, depth):
    apply, init = nets.get_model(name, {}, num_atom_features=4, num_hidden_features=4, **depth)
    whole, merged = batch(False), batch(True)
    params, state = jax.jit(init, static_argnums=2)(jax.random.key(0), (whole, None), True)

    @jax.jit
    def results(inputs):
        def total(params):
            outputs, after = apply(params, state, None, (inputs, None), True)
            return (outputs**2).sum(), (outputs, after)

        return jax.flatten_util.ravel_pytree(jax.grad(total, has_aux=True)(params))[0]

    assert merged["num_atoms"].tolist() == [2, 12, 1]
    np.testing.assert_allclose(results(merged), results(whole), rtol=1e-4, atol=1e-5)
    uncounted = merged | {"atom_counts": whole["atom_counts"]}
    assert np.abs(results(uncounted) - results(whole)).max() > 1e-3
