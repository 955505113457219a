"""Optimisers tell weights from biases by what they are for, and not by an array's rank."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import haiku_models as hm
from haiku_models.training import optimizers, schedule
from support import assert_same_bits, copy_cut_short, saved_experiment, saving_at, toy_config

SHAPES = {
    "net/members": {"w": (2, 6, 5), "b": (2, 5)},
    "net/conv": {"w": (2, 2, 3, 5), "b": (5,)},
    "net/conv_1d": {"w": (2, 3, 5), "b": (5,)},
    "net/norm": {"scale": (1, 5), "offset": (1, 1, 1, 5)},
    "net/attention": {"query": (6, 5)},
    "net/periodic": {"frequencies": (2, 3, 4), "mix": (2, 3, 4, 2)},
}
RNG = np.random.default_rng(0)
GRADS = jax.tree.map(
    lambda shape: RNG.normal(size=shape).astype("f"), SHAPES, is_leaf=lambda x: type(x) is tuple
)
GRADS["net/members"]["w"][1] *= 100


def first_update(name, grads=GRADS, **flags):
    """At a rate of 1, from parameters that are all 1."""
    config = toy_config(optimizer__name=name, **{f"optimizer__{k}": v for k, v in flags.items()})
    section = config.experiment_kwargs.config.optimizer
    hyper = optimizers.hyperparameters(section) | schedule.hyperparameters(section, 10)
    optimizer = optimizers.from_config(section, 1.0, hyper)
    params = optax.tree.ones_like(grads)

    def update():
        evaluated = jnp.float32(1), grads
        moved, _ = optimizers.step(optimizer, params, optimizer.init(params), evaluated, None)
        return optax.tree.sub(moved, params)

    with jax.numpy_rank_promotion("allow"):
        return jax.jit(update)()


def orthogonalised(matrix, steps):
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("name", ["muon", "muon_adam"])
def test_muon_takes_each_member_alone_and_a_kernel_whole_and_no_bias_or_norm(name):
    updates = first_update(name)
    matrices = {"net/members": 2, "net/conv": 1, "net/conv_1d": 1}
    for module, count in matrices.items():
        given, found = (tree[module]["w"].reshape(count, -1, 5) for tree in (GRADS, updates))
        for matrix, update in zip(given, found, strict=True):
            scale, steps = (1, 5) if name == "muon" else (0.2 * len(matrix) ** 0.5, 3)
            np.testing.assert_allclose(update, -scale * orthogonalised(matrix, steps), atol=1e-4)
    others = [
        (module, key) for module in SHAPES for key in SHAPES[module] if key not in ("w", "query")
    ]
    for module, key in others:  # Adam's first step is the same size for every entry.
        ratios = updates[module][key] / np.sign(GRADS[module][key])
        np.testing.assert_allclose(ratios, ratios.ravel()[0], rtol=1e-4)
        assert ratios.ravel()[0] < -0.99


def test_galore_projects_weights_of_any_rank_and_no_bias():
    updates = first_update("galore", rank=1)["net/members"]
    assert np.linalg.matrix_rank(updates["w"].reshape(-1, 5), tol=1e-4) == 1
    np.testing.assert_allclose(updates["b"], -np.sign(GRADS["net/members"]["b"]), rtol=1e-4)


@pytest.mark.parametrize("name", ["muon", "novograd", "momo", "momo_adam", "adan"])
def test_weight_decay_takes_all_weights_and_nothing_else(name):
    grads = {module: GRADS[module] for module in ("net/members", "net/periodic")}
    plain, decayed = (first_update(name, grads, weight_decay=decay) for decay in (0, 0.25))
    shrinks = jax.tree.map(lambda a, b: bool(np.any(np.abs(a - b) > 1e-6)), plain, decayed)
    assert shrinks == {
        "net/members": {"w": True, "b": False},
        "net/periodic": {"frequencies": False, "mix": True},
    }


@pytest.mark.slow
def test_a_run_that_began_with_optaxs_choice_of_matrices_goes_on_with_it(houses):
    flags = {"data.target": "price", "optimizer.name": "muon", "training_steps": 4} | saving_at(2)
    flags |= {"model.name": "mlp_ensemble", "model.hidden_sizes": (4,), "model.num_frequencies": 0}
    flags |= {"validation_interval": 2}

    def train(folder, **more):
        hm.train("table_mlp", flags | {"checkpoint_dir": folder} | more, data=houses, devices=1)

    train("whole", **{"optimizer.by_layer": False})
    copy_cut_short("whole", "cut", 2)
    stored = json.loads(Path("cut/config.json").read_text())
    del stored["experiment_kwargs"]["config"]["optimizer"]["by_layer"]
    del stored["identity"]["optimizer.by_layer"]
    stored["given_keys"].remove("optimizer.by_layer")
    Path("cut/config.json").write_text(json.dumps(stored))
    train("cut")
    assert_same_bits(saved_experiment("cut"), saved_experiment("whole"))
