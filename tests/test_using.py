"""Training and predicting from Python, cross-validation, users' networks, and exported programs."""

import gzip
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import haiku_models
import stored_runs
from haiku_models.cli.main import main
from haiku_models.data.molecules.features import MoleculeBuilder
from haiku_models.data.tables import arrow_formats, delimited, files
from haiku_models.errors import UsageError
from support import SMALL_MLP, python

STORED = stored_runs.unpacked(stored_runs.FIRST)
TABLE = SMALL_MLP | {"data.path": "houses.csv", "data.target": "price", "checkpoint_dir": "run"}


def program(folder):
    return jax.export.deserialize(bytearray(Path(folder, "model.jax").read_bytes()))


@pytest.mark.slow
@pytest.mark.draws_charts
def test_a_table_from_python_to_an_exported_program(houses):
    days = np.arange(300) * 7 % 800
    houses.insert(1, "sold", pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"))
    houses.to_csv("houses.csv", index=False)
    result = haiku_models.train("table_mlp", TABLE | {"seeds": 2, "data.target_transform": "log"})
    lower, upper = result["intervals"]["test/rmse"]
    assert upper - lower == pytest.approx(
        12.7062 * np.ptp([s["metrics"]["test/rmse"] for s in result["seeds"]])
    )
    assert "Coverage of the 90% intervals" in (result.folder / "report.html").read_text()

    model, houses = haiku_models.load(result), houses.set_axis(houses.index[::-1])
    houses.loc[3, "town"] = "Oslo"
    houses.to_csv("new.csv", index=False)
    expected = model.predict("new.csv")
    pd.testing.assert_frame_equal(model.predict(houses), expected.set_axis(houses.index))
    pd.testing.assert_frame_equal(model(houses.to_numpy()), expected)
    with pytest.raises(UsageError, match=r"the input: lacks columns that the model needs: 'age'"):
        model.predict(houses.drop(columns="age"))
    with pytest.raises(
        UsageError, match=r"of 4 values: sold, size, age, town. Got the shape \[1, 2"
    ):
        model.predict([[1, 2]])

    assert main(["export", "run", "--output=out"]) == 0
    towns = json.loads(Path("out/export.json").read_text())["columns"][3]["values"]
    codes = pd.Index(towns).get_indexer(houses["town"])
    np.save("raw.npy", np.c_[days + 18262, houses["size"], houses["age"], codes].astype("f"))
    script = """
import sys
sys.modules.update(dict.fromkeys(["haiku_models", "haiku", "optax", "jaxline", "chex"]))
import jax, numpy as np
program = jax.export.deserialize(bytearray(open("out/model.jax", "rb").read()))
assert program.call(np.load("raw.npy")[:1])["std"].shape == (1, 1)
np.savez("found.npz", **program.call(np.load("raw.npy")))
"""
    assert (done := python("-c", script)).returncode == 0, done.stderr
    with np.load("found.npz") as found:
        for name in ("prediction", "std", "lower", "upper"):
            np.testing.assert_allclose(found[name][:, 0], expected[name], rtol=1e-4)
    tensors = safetensors.numpy.load_file("out/weights.safetensors")
    for module, name, array in (
        (m, *item) for m, own in model.seeds[1].params.items() for item in own.items()
    ):
        np.testing.assert_array_equal(tensors[f"seed_1/params/{module}/{name}"], array)


@pytest.mark.slow
def test_exported_images_and_policies_equal_predict():
    with np.load(STORED / "images.npz") as stored:
        pixels = next(array for array in stored.values() if array.ndim > 2)[:5]
    (images := haiku_models.load(STORED / "image_resnet")).export("images")
    shaped = pixels.reshape(5, *images.experiment.setup.view.shape).astype("f")
    found = program("images").call(shaped)["probabilities"].max(axis=1)
    np.testing.assert_allclose(found, images.predict(pixels)["probability"], rtol=1e-5)
    for recipe in ("rl_ppo", "rl_sac"):
        (agent := haiku_models.load(STORED / recipe)).export(recipe)
        seen = np.random.default_rng(0).normal(size=(20, 3)).astype("f")
        actions = program(recipe).call(seen)["prediction"].ravel()
        np.testing.assert_allclose(actions, agent.predict(seen)["prediction"], atol=1e-5)
        assert len(np.unique(actions)) > 1


@pytest.mark.slow
def test_texts_and_molecules_are_lists_and_an_export_never_overwrites_a_run():
    writer = haiku_models.load(STORED / "text_transformer_xl")
    writer.export("text")
    tokens = writer.experiment.vocabulary.encode("\nb und x\n")
    log_probs = program("text").call(tokens[None, :-1])["log_probs"][0]
    (expected,) = writer.predict(["b und x"])["prediction"]
    assert log_probs[np.arange(8), tokens[1:]].sum() == pytest.approx(expected, rel=1e-5)
    shutil.copytree(STORED / "molecule_gcn", "run")
    molecules = haiku_models.load("run")
    predicted = molecules.predict(["CCO", "C1"])["prediction"]
    assert predicted.isna().tolist() == [False, True]
    molecules.export("graphs")
    nodes, edges, *_ = MoleculeBuilder()(b"CCO")
    padded = {
        "num_nodes": np.array([3], np.int32),
        "features": np.pad(nodes["features"], ((0, 2), (0, 0)), constant_values=9)[None].astype(
            "f"
        ),
        "ends": np.pad(edges["ends"], ((0, 3), (0, 0)), constant_values=-1)[None].astype(np.int32),
    }
    exported = program("graphs").call(padded)["prediction"]
    assert exported[0, 0] == pytest.approx(predicted[0], rel=1e-5)
    with pytest.raises(UsageError, match=r"preprocessing\.json belongs to the run"):
        molecules.export("run")


@pytest.mark.parametrize("name", ["new.csv.gz", "new.parquet"])
def test_a_table_that_is_read_in_parts_gives_what_it_gives_whole(name, monkeypatch):
    frame = pd.concat([pd.read_csv(STORED / "table.csv")] * 4, ignore_index=True)
    frame.to_parquet("new.parquet")
    lines = ["A title", *frame.to_csv(index=False, sep=";", decimal=",").splitlines(), "Total;1"]
    lines[77] = "1;2;3;4;5;6;7;8;9"
    Path("new.csv.gz").write_bytes(gzip.compress("\r\n".join(lines).encode("utf-8-sig")))
    words = ["predict", str(STORED / "table_mlp"), name, f"--keep={frame.columns[0]}"]
    assert main([*words, "--output=whole.csv"]) == 0
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 500)
    monkeypatch.setattr(delimited, "_CHARACTERS_A_COLUMN", 1)
    monkeypatch.setattr(arrow_formats, "CELLS_A_PART", 32 * frame.shape[1])
    assert len(list(files.read_in_parts(name, files.ReadOptions()))) > 2
    assert main([*words, "--output=parts.csv"]) == 0
    pd.testing.assert_frame_equal(pd.read_csv("parts.csv"), pd.read_csv("whole.csv"), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.draws_charts
def test_cross_validation_predicts_each_row_once_and_keeps_groups_together(houses, capsys):
    houses.to_csv("houses.csv", index=False)
    settings = TABLE | {"data.folds": 2, "data.group": "age", "data.validation_fraction": 0.2}
    result = haiku_models.train("table_mlp", settings)
    tested = pd.read_csv("run/test_predictions.csv")
    assert sorted(tested["id"]) == houses.dropna().index.tolist()
    assert tested.groupby(houses["age"][tested["id"]].to_numpy())["fold"].nunique().max() == 1
    errors = (tested["prediction"] - tested["target"]).abs().groupby(tested["fold"]).mean()
    assert result["metrics"]["test/mae"] == pytest.approx(errors.mean())
    assert result["metrics"]["test/count"] == len(tested)
    assert "Means over 2 folds" in str(result)
    assert "means over 2 folds" in Path("run/report.html").read_text()
    with pytest.raises(UsageError, match="Give one, such as run/fold-0"):
        haiku_models.load("run")
    with pytest.raises(UsageError, match=r"data\.folds: 2 there, 3 here"):
        haiku_models.train("table_mlp", settings | {"data.folds": 3})


NETWORKS = """
import haiku as hk
def plain(x, num_outputs, width=4, rate=None):
    return hk.nets.MLP([width, num_outputs])(x)
def narrow(x):
    return hk.Linear(1)(x)
def needy(x, depth):
    pass
"""


@pytest.mark.slow
def test_a_users_network_trains_in_a_recipe_and_moves_with_its_run(houses, caplog):
    houses.to_csv("houses.csv", index=False)
    Path("mine.py").write_text(NETWORKS)
    haiku_models.train("table_mlp", TABLE | {"model.name": "mine.py:plain", "model.width": "7"})
    expected = haiku_models.load("run").predict(houses)
    shutil.move("mine.py", "run")
    moved = haiku_models.load(shutil.move("run", "moved"), trust_run_code=True)
    pd.testing.assert_frame_equal(moved.predict(houses), expected)
    assert [layer["w"].shape[1] for layer in moved.params.values()] == [7, 2]
    assert "has changed" not in caplog.text
    Path("moved/mine.py").write_text(NETWORKS + "# edited")
    own = {"model.name": "moved/mine.py:plain", "model.width": 7, "checkpoint_dir": "moved"}
    with pytest.raises(UsageError, match=r"differs in:\n  source file mine.py: [^\n]*\nUse"):
        haiku_models.train("table_mlp", TABLE | own)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.py:narrow", r"expected narrow to return \[batch, 2\]: a mean for each target"),
        ("mine.py:needy", "needy needs depth"),
        ("mine.py:plane", "Did you mean 'plain'"),
        ("mine.py", "Choose from 'plain'"),
    ],
)
def test_a_users_network_that_does_not_fit_is_refused(houses, name, message):
    houses.to_csv("houses.csv", index=False)
    Path("mine.py").write_text(NETWORKS)
    with pytest.raises(UsageError, match=message):
        haiku_models.train("table_mlp", TABLE | {"model.name": name})
    assert not Path("run").exists()
