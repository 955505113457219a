import json
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation
from sklearn import metrics

import cells
import haiku_models
from columns import predicted_columns
from haiku_models.config.resolve import resolve
from haiku_models.data.graphs import building
from haiku_models.errors import UsageError
from haiku_models.launch import job, predictor, trainer
from haiku_models.tasks.graphs import strata
from haiku_models.training import program
from support import assert_close, assert_same_bits, copy_cut_short, run, saved_experiment, saving_at

SMALL = {
    "crystal_cgcnn": {"model.num_atom_features": 8, "model.num_convs": 1, "data.path": "set"},
    "crystal_schnet": {
        "model.num_atom_features": 8,
        "model.num_interactions": 1,
        "data.path": "set",
    },
    "molecule_gcn": {"model.hidden_feats": (16,), "data.path": "set.csv", "data.target": "a,b"},
}


def config(recipe, **overrides):
    settings = SMALL[recipe] | {"training_steps": 20, "batch_size": 8, "checkpoint_dir": "run"}
    return resolve(recipe, settings | {k.replace("__", "."): v for k, v in overrides.items()})


def best(folder):
    return predictor.open_run(folder)[1][0].weights


@pytest.mark.parametrize("devices", [1, 2, 4, 8])
@pytest.mark.parametrize("giants", [0, 3])
def test_an_epoch_has_every_graph_once_in_few_shapes_with_little_padding(devices, giants):
    rng = np.random.default_rng(0)
    nodes = np.r_[rng.lognormal(3, 0.7, 5003).clip(1, 200).astype(int), [3000] * giants]
    sizes = np.stack([nodes, (nodes * rng.uniform(12, 14, len(nodes))).astype(int)], axis=1)
    table = strata.Strata(*sizes.T, batch_size=128)
    plan, keys, steps = table.plan(devices), program.shuffle_keys(0), table.table.shape[1]
    ids = np.array(
        [strata.draw(table.table, keys, np.int32(s), plan.strata) for s in range(2 * steps)]
    )
    first, second = ids[:steps], ids[steps:]
    assert sorted(first[first >= 0]) == sorted(second[second >= 0]) == [*range(len(nodes))]
    assert not {frozenset(batch) for batch in first} & {frozenset(batch) for batch in second}
    alone = strata.draw(table.table, keys, np.int32(5), table.plan(1).strata)
    assert sorted(alone) == sorted(ids[5])
    needs = (sizes[first] * (first >= 0)[..., None]).reshape(steps, devices, -1, 2).sum(2).max(1)
    rooms = [next(room for room in plan.capacities if (need <= room).all()) for need in needs]
    assert len(plan.capacities) <= 3
    padding = (1 - sizes.sum(axis=0) / (devices * np.sum(rooms, axis=0))).max()
    # A giant fills one device while the others wait, whatever the shapes.
    unavoidable = giants * (devices - 1) * 3000 / (devices * np.sum(rooms, axis=0)[0])
    assert padding < 0.15 + unavoidable


@pytest.mark.slow
def test_crystals_from_training_to_screening_and_fine_tuning():
    cells.folder("set", 120)
    options = {"optimizer__learning_rate": 0.02, "data__test_fraction": 0.2}
    _, result = run(config("crystal_cgcnn", training_steps=400, **options))
    assert result["metrics"]["test/mae"] < result["baselines"]["constant"]["test/mae"] / 5

    # Unlike atoms tie for the last places in this cell.
    cell = (
        np.eye(3) * 4.0,
        [[0, 0, 0], [0.5, 0, 0], [0, 0.5, 0], [0.5, 0.5, 0.5]],
        ["Na", "Fe", "Cs", "Cl"],
    )
    turned = cell[0] @ Rotation.random(rng=0).as_matrix()
    forms = [
        cell,
        (turned, np.array(cell[1])[::-1] + 0.377, cell[2][::-1]),
        cells.supercell(*cell, np.array([[2, 1, 0], [0, 1, 1], [0, 0, 3]])),
        cells.supercell(*cell, np.array([[1, 0, 0], [4, 1, 0], [-3, 2, 1]])),
    ]
    grid = np.stack(np.meshgrid(*[np.arange(9)] * 3), -1).reshape(-1, 1, 3)
    forms.append((cell[0] * 9, ((grid + cell[1]) / 9).reshape(-1, 3), cell[2] * 9**3))
    Path("new/deep").mkdir(parents=True)
    for index, form in enumerate(forms):
        Path(f"new/POSCAR_{index}").write_text(cells.poscar(*form))
    Path("new/notes.txt").write_text("no crystal")
    for name, atoms in {"a": ["Na 0 0 0 .5", "Au 0 0 0 .5"], "b": ["Qq 0 0 0 1"]}.items():
        Path(f"new/deep/{name}.cif").write_text(cells.cif(40, atoms))
    found = predicted_columns("run", "new")
    assert found["id"][4:] == ["POSCAR_4", "deep/a.cif", "deep/b.cif"]
    np.testing.assert_allclose(found["prediction"][:5], found["prediction"][0], rtol=1e-6)
    assert found["lower"][0] < found["prediction"][0] < found["upper"][0]
    assert found["note"][4:6] == ["", "no training crystal has Au"]
    assert found["prediction"][6] is None
    assert "'Qq', which is no element" in found["note"][6]

    pd.DataFrame(
        {"cif": [f"set/m{i}" for i in range(60)], "metal": ["sodium", "iron", "caesium"] * 20}
    ).to_csv("few.csv", index=False)
    options = {"init_from": "run", "freeze_backbone": True, "graph__radius": 5.0}
    tuned, _ = run(config("crystal_cgcnn", data__path="few.csv", checkpoint_dir="tuned", **options))
    assert tuned.experiment.task.encoder.featurisation["radius"] == 8
    before, after = best("run"), best("tuned")
    assert after.params.pop("cgcnn/output")["w"].shape == (128, 3)
    assert not np.array_equal(
        after.params.pop("cgcnn/hidden_0")["w"], before.params["cgcnn/hidden_0"]["w"]
    )
    assert_same_bits(
        after, before._replace(params={name: before.params[name] for name in after.params})
    )
    with pytest.raises(UsageError, match=r"does not fit the model.*model.num_convs=1"):
        job.prepare(config("crystal_cgcnn", init_from="run", model__num_convs=2))


@pytest.mark.slow
def test_an_ensemble_of_schnets_is_exported_for_graphs_of_any_size():
    cells.folder("set", 120)
    options = {"training_steps": 400, "optimizer__learning_rate": 0.02, "num_members": 2}
    _, result = run(config("crystal_schnet", **options))
    assert result["metrics"]["test/mae"] < result["baselines"]["constant"]["test/mae"] / 5
    model = haiku_models.load("run")
    members = [model.params[f"member_{index}/schnet/output"]["w"] for index in range(2)]
    assert not np.allclose(*members, atol=0.01)
    with pytest.raises(UsageError, match="num_members: expected 2, as the run of init_from has"):
        job.prepare(config("crystal_schnet", init_from="run", checkpoint_dir="next"))

    # The graphs are made here, by trying every image. No neighbours tie for the last place.
    lattice = np.array([[3.9, 0, 0], [0.3, 4.2, 0], [0.1, 0.5, 4.6]])
    shifts = np.indices((5, 5, 5)).reshape(3, -1).T - 2
    inputs = {
        "num_nodes": np.array([1, 2], np.int32),
        "elements": np.array([[[26], [0], [0]], [[55], [17], [0]]], np.int32),
        "occupancies": np.ones((2, 3, 1), "f"),
        "ends": np.full((2, 30, 2), -1, np.int32),
        "distances": np.zeros((2, 30), "f"),
        "weights": np.ones((2, 30), "f"),
    }
    Path("new").mkdir()
    for row, symbols in enumerate([["Fe"], ["Cs", "Cl"]]):
        places = np.array([[0, 0, 0], [0.45, 0.52, 0.4]])[: len(symbols)]
        Path(f"new/{row}.vasp").write_text(cells.poscar(lattice, places, symbols))
        for site, place in enumerate(places):
            gaps = np.linalg.norm((places[:, None] + shifts - place) @ lattice, axis=2).ravel()
            nearest = gaps.argsort()[1:13]
            own = np.s_[row, 12 * site : 12 * site + 12]
            inputs["ends"][own] = np.stack([nearest // len(shifts), 0 * nearest + site], axis=1)
            inputs["distances"][own] = gaps[nearest]
    model.export("out")
    program = jax.export.deserialize(bytearray(Path("out/model.jax").read_bytes()))
    exported = program.call(inputs)
    predicted = model.predict("new")
    # The network computes in units of the target's spread, so that sets a small std's rounding.
    rounding = 1e-6 * result["baselines"]["constant"]["test/rmse"]
    for name in ("prediction", "std", "lower", "upper"):
        np.testing.assert_allclose(exported[name][:, 0], predicted[name], rtol=1e-6, atol=rounding)
    assert json.loads(Path("out/export.json").read_text())["arrays"].keys() == inputs.keys()
    with mock.patch.object(building, "CHUNK", 1):  # as for more entries than one chunk holds
        pd.testing.assert_frame_equal(model.predict("new"), predicted, atol=rounding)


@pytest.mark.slow
def test_a_network_of_ones_own_gets_every_atom_and_is_exported_as_far_as_it_can_be(caplog):
    Path("net.py").write_text(
        "import haiku as hk, jax\n"
        "def net(inputs):\n"
        "    atoms = inputs['atom_features'] / len(inputs['atom_features'])\n"
        "    sums = jax.ops.segment_sum(atoms, inputs['segment_ids'], len(inputs['num_atoms']))\n"
        "    return hk.Linear(1)(sums)\n"
    )
    cells.folder("set", 20)
    settings = {"model.name": "net.py:net", "data.path": "set", "batch_size": 4}
    result = haiku_models.train("crystal_cgcnn", settings | {"training_steps": 1}, devices=1)
    model = haiku_models.load(result)
    assert "merge_equivalent" not in model.experiment.task.encoder.featurisation
    model.export("out")
    assert "needs to know its inputs' sizes" in caplog.text
    assert Path("out/weights.safetensors").exists()


def test_a_shared_site_mixes_the_features_of_atom_init_json():
    cells.folder("set", 20)
    Path("set/m0.cif").write_text(cells.cif(4, ["Fe 0 0 0 0.5", "Na 0 0 0 0.25"]))
    own = {"11": [4, 0], "26": [0, 2], "17": [1, 1], "55": [3, 3]}
    Path("set/atom_init.json").write_text(json.dumps(own))
    Path("test.csv").write_text("set/m1,1\nset/m2,2\n")
    options = {"data__validation_path": "test.csv", "data__test_path": "test.csv"}
    inputs = job.prepare(config("crystal_cgcnn", **options)).experiment.example_inputs()
    assert inputs["atom_features"].tolist() == [[1, 1]]
    expected = np.exp(-((4 - np.arange(41) * 0.2) ** 2) / 0.2**2)
    np.testing.assert_allclose(inputs["bond_features"][0], expected, atol=1e-5)


def molecules():
    """Chains with made-up labels, of which some are missing; one is very long, and one is wrong."""
    rng = np.random.default_rng(0)
    smiles = ["".join(rng.choice([*"CCCCNO"], rng.integers(1, 9))) for _ in range(150)]
    smiles[:2] = "C" * 90, "C" * 91
    frame = pd.DataFrame({"smiles": smiles, "name": [f"m{i}" for i in range(150)]})
    frame["a"] = frame["smiles"].str.contains("N").astype(float).mask(rng.random(150) < 0.3)
    frame["b"] = frame["smiles"].str.contains("O").astype(float).mask(np.arange(150) % 7 == 3)
    frame.loc[9, "smiles"] = "C1CC"
    frame.to_csv("set.csv", index=False)


@pytest.mark.slow
def test_molecules_agree_on_any_device_count_in_both_forms_and_when_resumed():
    molecules()
    options = {
        "model__batch_norm": True,
        "model__dropout": 0.1,
        "optimizer__name": "sgd",
        "optimizer__learning_rate": 0.05,
        "optimizer__decay_steps": 20,
    }
    prepared, _ = run(config("molecule_gcn", checkpoint_dir="one", **options, **saving_at(7)))
    assert len(prepared.experiment.task.encoder.strata.plan(1).capacities) > 1
    run(config("molecule_gcn", checkpoint_dir="four", model__name="pad_gcn", **options), devices=4)
    assert_close(best("four"), best("one"))
    copy_cut_short("one", "run", 7)
    run(config("molecule_gcn", **options))
    assert_same_bits(saved_experiment("run"), saved_experiment("one"))


@pytest.mark.slow
def test_missing_labels_are_masked_and_a_wrong_smiles_keeps_its_row():
    molecules()
    options = {"data__test_fraction": 0.3, "model__pooling_method": "max"}
    _, result = run(config("molecule_gcn", training_steps=800, seeds=2, **options))
    assert result["metrics"]["test/roc_auc"] > 0.99
    tested = pd.read_csv("run/test_predictions.csv")
    known = tested.dropna(subset="target_a")
    assert 0 < len(known) == result["metrics"]["test/count_a"] < len(tested)
    assert metrics.roc_auc_score(known["target_a"], known["positive_a"]) > 0.99

    Path("new.csv").write_text("name,SMILES\nx,CCN\ny,C1CC\nz,\nw,C[Se]C\n")
    found = predicted_columns("run", "new.csv", ["name"])
    assert found["name"] == [*"xyzw"]
    assert [None if p is None else float(p) for p in found["prediction_a"][:3]] == [1, None, None]
    assert ["cannot parse" in found["note"][1], "empty" in found["note"][2]] == [True, True]
    assert found["note"][3] == "no training molecule has Se"


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("crystal_cgcnn", {"data__path": None}, "needs crystals: give --config.data.path"),
        ("crystal_cgcnn", {"data__path": "."}, "has no id_prop.csv"),
        ("crystal_cgcnn", {"data__split": "scaffold"}, "unknown value 'scaffold'"),
        ("molecule_gcn", {"num_members": 0}, "num_members: expected 2 or more"),
        ("molecule_gcn", {"data__target": None}, "say which column"),
        ("molecule_gcn", {"data__column": "name"}, "Check data.column"),
        ("molecule_gcn", {"data__split": "scaffold"}, "change data.split"),
        ("molecule_gcn", {"model__pooling_method": "median"}, "expected one of mean"),
    ],
)
def test_wrong_settings_are_refused(recipe, overrides, message):
    molecules()
    with pytest.raises(UsageError, match=message):
        job.prepare(config(recipe, **overrides))


def test_a_run_that_was_split_with_atom_map_numbers_keeps_that_split():
    rings = [f"C1{'C' * size}C1" for size in range(1, 16)]
    smiles = [form for ring in rings for form in (ring, ring.replace("C1", "[CH2:1]1", 1))]
    pd.DataFrame({"smiles": smiles, "y": np.arange(30) % 2}).to_csv("mapped.csv", index=False)
    settings = {"data.path": "mapped.csv", "data.split": "scaffold", "checkpoint_dir": "run"}
    fresh = job.prepare(resolve("molecule_gcn", settings | {"batch_size": 8}))
    with trainer.claimed_folder(fresh, restart=False):
        assert job.resumed(fresh) is fresh
    stored = json.loads(Path("run/preprocessing.json").read_text())
    del stored["scaffolds_keep_atom_maps"]
    Path("run/preprocessing.json").write_text(json.dumps(stored | {"revision": 2}))
    assert job.resumed(fresh) is fresh
    Path("run/preprocessing.json").write_text(json.dumps(stored))  # as the first release wrote it
    tested = [own.experiment.task.dataset.parts["test"].ids for own in (fresh, job.resumed(fresh))]
    assert tested == [[0, 1, 2, 3], [0, 1, 2]]
