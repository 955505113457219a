import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import haiku_models
from columns import predicted_columns
from haiku_models.cli.main import main
from haiku_models.config.resolve import resolve
from support import SMALL_MLP, assert_close, assert_same_bits, run, run_table, saved, shared_state

SMALL = {
    "table_mlp": {
        "model.hidden_sizes": (32,),
        "model.num_members": 2,
        "model.dropout_rate": 0.1,
        "batch_size": 64,
        "training_steps": 300,
    },
    "table_gln": {"model.output_sizes": (16, 4), "training_steps": 300},
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SMALL)
def test_one_and_four_devices_agree(houses, recipe):
    settings = SMALL[recipe] | {"precision": "float64", "training_steps": 40}
    (one, first), (four, second) = (
        run_table(recipe, houses, "price", n, checkpoint_dir=f"on_{n}", **settings) for n in (1, 4)
    )
    assert_close(shared_state(one.experiment), shared_state(four.experiment))
    assert first["metrics"] == pytest.approx(second["metrics"], rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SMALL)
def test_regression_learns_and_predict_repeats_the_saved_test_predictions(houses, recipe):
    job, result = run_table(recipe, houses, "price", **SMALL[recipe])
    baselines, scores = result["baselines"], result["metrics"]
    assert scores["test/rmse"] < baselines["constant"]["test/rmse"] / 3

    stored = pd.read_csv(job.folder.test_predictions)
    np.testing.assert_array_equal(stored.target, houses.price[stored.id])
    assert np.sqrt(np.mean((stored.prediction - stored.target) ** 2)) == pytest.approx(
        scores["test/rmse"]
    )
    assert stored.target.between(stored.lower, stored.upper).mean() == scores["test/coverage"]
    constant = houses.price[job.experiment.task.loaded.learnt_from.rows].mean()
    assert baselines["constant"]["test/mae"] == pytest.approx(
        (stored.target - constant).abs().mean()
    )
    assert baselines["linear"]["test/rmse"] < baselines["constant"]["test/rmse"] / 3

    shutil.move(job.folder.path, "moved")
    Path("table.csv").unlink()
    houses.drop(columns="price").iloc[stored.id, ::-1].to_parquet("new.parquet")
    predicted = pd.DataFrame(predicted_columns("moved", "new.parquet"))
    assert list(predicted) == ["id", "prediction", "std", "lower", "upper", "note"]
    np.testing.assert_allclose(predicted.iloc[:, 1:5], stored.iloc[:, 1:5], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SMALL)
def test_classification_learns_and_predicts_class_names(recipe):
    job, result = run(resolve(recipe, SMALL[recipe] | {"data.path": "builtin:wine"}))
    assert (
        result["metrics"]["test/accuracy"] > 0.85 > result["baselines"]["constant"]["test/accuracy"]
    )
    predicted = predicted_columns(str(job.folder.path), "builtin:wine", keep=["target"])
    assert list(predicted) == ["id", "prediction", "probability", "note", "target"]
    assert np.mean(np.array(predicted["prediction"]) == predicted["target"]) > 0.9
    assert 1 / 3 <= min(predicted["probability"]) <= max(predicted["probability"]) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SMALL)
def test_several_targets_with_a_transform_and_several_seeds(houses, recipe):
    job, result = run_table(
        recipe, houses, "price,size", seeds=2, data__target_transform="log", **SMALL[recipe]
    )
    each = [seed["metrics"]["test/rmse_size"] for seed in result["seeds"]]
    assert each[0] != each[1]
    assert result["metrics"]["test/rmse_size"] == pytest.approx(np.mean(each))
    predicted = predicted_columns(str(job.folder.path), "table.csv")
    quantities = ("prediction", "std", "lower", "upper", "mean")
    names = [f"{name}_{target}" for target in ("price", "size") for name in quantities]
    assert list(predicted) == ["id", *names, "note"]
    assert min(predicted["lower_size"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("target", "other"), [("price", -1e6), ("town", "York")])
def test_changing_only_test_labels_changes_no_trained_weight(houses, target, other):
    settings = SMALL["table_mlp"] | {"training_steps": 40}
    first, result = run_table("table_mlp", houses, target, **settings)
    houses.loc[first.experiment.task.dataset.parts["test"].rows, target] = other
    second, changed = run_table("table_mlp", houses, target, **settings)
    assert changed["metrics"]["test/nll"] != result["metrics"]["test/nll"]
    for series in ("latest", "best"):
        assert_same_bits(saved(first.folder.path, series), saved(second.folder.path, series))


@pytest.mark.slow
def test_with_no_test_part_the_summary_shows_validation(houses, capsys):
    houses.to_csv("t.csv", index=False)
    flags = SMALL_MLP | {"data.path": "t.csv", "data.target": "price", "data.test_fraction": 0}
    assert (
        main(["train", "--config=table_mlp", *(f"--config.{k}={v}" for k, v in flags.items())]) == 0
    )
    assert "validation (30 rows)" in capsys.readouterr().out


@pytest.mark.slow
def test_predict_keeps_every_row_and_never_overwrites_its_input(houses, capsys):
    folder = str(run_table("table_mlp", houses, "price", **SMALL_MLP)[0].folder.path)
    content = "id,town,size,age\n=7,Ayr,90,3\n8,York,90,3\n9,Ayr,big,3\n10,Ayr\n011,Ayr,9e3,\n"
    Path("new.csv").write_text(content)
    assert main(["predict", folder, "new.csv", "--keep=id,Town", "--output=out.csv"]) == 0
    assert "5 rows to out.csv; 4 with a note" in capsys.readouterr().err
    out = pd.read_csv("out.csv", dtype={"input_id": str})
    assert out.id.tolist() == [0, 1, 2, 3, 4]
    assert out.prediction.notna().tolist() == [True, True, False, False, True]
    assert out.input_id.fillna("").tolist() == ["'=7", "8", "9", "", "011"]
    for note, part in zip(
        out.note[1:], ["not seen", "'big'", "found 2", "far outside"], strict=True
    ):
        assert part in note

    assert main(["predict", folder, "new.csv", "--output=./new.csv"]) == 2
    assert main(["predict", folder, "new.csv", "--output=out.csv", "--keep=nothing"]) == 2
    assert Path("new.csv").read_text() == content
    assert len(pd.read_csv("out.csv")) == 5


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "steps"), [("table_mlp", 80), ("table_gln", 600)])
def test_defaults_beat_the_linear_baseline_on_a_real_table(shared, recipe, steps):
    path = str(shared / "tabular/auto-mpg/mpg.csv")
    job, result = run(
        resolve(recipe, {"data.path": path, "data.target": "mpg", "training_steps": steps})
    )
    assert result["metrics"]["test/rmse"] < result["baselines"]["linear"]["test/rmse"]
    recorded = json.loads(job.folder.environment.read_text())
    assert recorded["data_fingerprint"] == job.data_fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "name", "dtype", "with_a_gap"),
    [
        ([3, 10], "t.csv", "int64", "Int64"),
        ([False, True], "t.parquet", "bool", "boolean"),
        (["007", "012"], "t.csv", "str", "str"),
        (["1", "2"], "t.parquet", "str", "str"),
    ],
)
def test_predictions_have_the_labels_own_type(houses, classes, name, dtype, with_a_gap):
    frame = houses[["size"]].assign(big=np.array(classes)[(houses["size"] > 110).astype(int)])
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet")
    settings = {"data.path": name, "data.target": "big"} | SMALL["table_gln"]
    model = haiku_models.load(haiku_models.train("table_gln", settings, devices=1))
    unused = {
        "band": pd.cut(frame["size"], 3),
        "z": 1j,
        "few": pd.arrays.SparseArray(frame["size"]),
    }
    predicted = model.predict(frame.assign(**unused)).prediction
    assert predicted.dtype == dtype
    assert (predicted == frame.big).mean() > 0.9
    assert model.predict(pd.DataFrame({"size": [50, "x"]})).prediction.dtype == with_a_gap


@pytest.mark.slow
def test_a_test_part_of_one_class_is_said_to_have_no_auc(houses, caplog):
    frame = houses[["size"]].assign(big=houses["size"] > 110)
    frame.to_csv("t.csv", index=False)
    frame[frame.big].to_csv("test.csv", index=False)
    settings = {"data.path": "t.csv", "data.test_path": "test.csv", "data.target": "big"}
    result = haiku_models.train("table_gln", settings | SMALL["table_gln"], devices=1)
    assert "test/roc_auc is not defined, as the test part holds only one class" in caplog.text
    assert "validation/roc_auc is not" not in caplog.text
    assert "roc_auc undefined" in " ".join(str(result).split())
