"""`series_mlp`: its backtest against NumPy, what it may not see, and its use."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import haiku_models as hm
from haiku_models.cli.main import main
from haiku_models.errors import UsageError
from haiku_models.tasks.series import sampling
from support import assert_close, assert_same_bits, copy_cut_short, saving_at

pytestmark = pytest.mark.slow

HORIZON = 7
KEYS = {
    **{"data.target": "sales", "data.series": "shop", "data.horizon": HORIZON},
    **{"model.width": 16, "model.num_blocks": 1, "model.num_members": 2, "batch_size": 64},
    **{"training_steps": 600, "validation_interval": 600, "optimizer.learning_rate": 0.01},
}
SHORT = {"training_steps": 20, "validation_interval": 20}


def sales(days=300):
    """Shops of very different sizes, with a weekly pattern, noise and random promotions."""
    rng = np.random.default_rng(0)
    tables = []
    for shop, size in enumerate(np.geomspace(1e-3, 1e9, 24)):
        promotion = rng.random(days) < 0.2
        week = 10 + np.resize(rng.normal(size=7), days)
        values = size * (week + 4 * promotion + rng.normal(0, 0.3, days))
        columns = {"day": pd.date_range("2023-01-01", periods=days), "sales": values}
        tables.append(pd.DataFrame({"shop": shop, **columns, "promotion": promotion * 1}))
    return pd.concat(tables, ignore_index=True)


ALL = sales()
END = pd.Timestamp("2023-10-01")
PAST = ALL[ALL["day"] < END].drop([100, 101, 270])
AHEAD = ALL[ALL["day"].between(END, END + pd.Timedelta(days=HORIZON - 1))].reset_index(drop=True)


def train(table, folder, devices=1, **keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    return hm.train(
        "series_mlp", KEYS | keys | {"checkpoint_dir": folder}, data=table, devices=devices
    )


def backtest(run):
    table = pd.read_csv(Path(run, "test_predictions.csv"), parse_dates=["day"])
    return table.assign(origin=table["day"] - pd.to_timedelta(table["steps_ahead"] - 1, "D"))


@pytest.fixture(scope="module", autouse=True)
def fewer_windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "NUM_ORIGINS", 2**15)
        patch.setattr(sampling, "_SYNTHETIC_VALUES", 2**15)
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory, fewer_windows):
    return train(PAST, str(tmp_path_factory.mktemp("forecast") / "run"))


@pytest.fixture(scope="module")
def model(run):
    return hm.load(run)


def test_the_backtest_is_scored_as_by_hand_and_beats_seasonal_naive(run):
    series = {
        shop: rows.set_index("day")["sales"].asfreq("D") for shop, rows in PAST.groupby("shop")
    }
    table = backtest(run)
    ours, naive = [], []
    for (shop, origin), rows in table.groupby(["shop", "origin"]):
        past = series[shop][series[shop].index < origin]
        scale = past.diff(7).abs().mean()
        np.testing.assert_allclose(rows["target"], series[shop][rows["day"]], 1e-11)
        last_week = (
            past.groupby(past.index.day_of_week).last()[rows["day"].dt.day_of_week].to_numpy()
        )
        ours.append((rows["prediction"] - rows["target"]).abs().mean() / scale)
        naive.append((last_week - rows["target"]).abs().mean() / scale)
    metrics, baseline = run["metrics"], run["baselines"]["seasonal_naive"]
    assert table["origin"].nunique() > 10
    assert metrics["test/mase"] == pytest.approx(np.mean(ours), rel=1e-8)
    assert baseline["test/mase"] == pytest.approx(np.mean(naive), rel=1e-8)
    assert metrics["test/mase"] < 0.75 * baseline["test/mase"]
    assert metrics["test/quantile_loss"] < 0.85 * baseline["test/quantile_loss"]
    is_covered = table["target"].between(table["lower"], table["upper"])
    assert 0.87 < metrics["test/coverage"] == is_covered.mean() < 0.93
    by_step = is_covered.groupby(table["steps_ahead"]).mean()
    assert run["errors_by_step"]["coverage"] == pytest.approx(by_step.tolist())
    assert "Columns taken as known ahead: none" in run["split"]


def test_changing_the_rows_after_an_origin_leaves_its_forecast_to_the_bit():
    first = backtest(train(PAST, "first", **SHORT))
    for origin in (first["origin"].min(), first["origin"].max()):
        changed = PAST.copy()
        is_later = changed["day"] >= origin
        changed.loc[is_later, ["sales", "promotion"]] = -7 * changed[["sales", "promotion"]] - 1
        second = backtest(train(changed.sample(frac=1), f"second-{origin.day}", **SHORT))
        columns = ["prediction", "lower", "upper"]
        is_same = (first[columns] == second[columns]).all(axis=1)
        assert is_same.tolist() == (first["origin"] <= origin).tolist()
        # The weights that predict have learnt from those rows.
        models = hm.load("first"), hm.load(f"second-{origin.day}")
        assert not np.allclose(*(each.predict(PAST)["prediction"] for each in models), 1e-6, 0)


def test_known_columns_ahead_make_a_better_forecast(model):
    future = AHEAD.drop(columns="sales")
    blind, informed = model.predict(), model.predict(future=future.sample(frac=1))
    assert list(blind) == ["shop", "day", "prediction", "lower", "upper"]
    errors = []
    for forecast in (blind, informed):
        rows = AHEAD.merge(forecast, validate="1:1")
        assert len(rows) == len(AHEAD)
        errors.append((rows["prediction"] / rows["sales"] - 1).abs().mean())
    assert errors[1] < 0.6 * errors[0]
    assert errors[0] < 0.1
    pd.testing.assert_frame_equal(model.predict(PAST), blind)
    pd.testing.assert_frame_equal(model.predict(pd.concat([PAST, future])), informed)


def test_a_future_that_does_not_fit_is_named(model, caplog):
    future = AHEAD.drop(columns="sales")
    with pytest.raises(UsageError, match=r"no row for any step .* shop '0' at 2023-10-01"):
        model.predict(future=future.assign(day=future["day"] + pd.Timedelta(days=365)))
    with pytest.raises(UsageError, match="expected a column that is known ahead, of promotion"):
        model.predict(future=future.rename(columns={"promotion": "offer"}))
    model.predict(future=future[1:])
    assert "has no row for 1 of the 168 steps" in caplog.text


def test_declared_columns_are_known_in_the_backtest_and_needed_later(run):
    declared = train(PAST, "declared", data__known_ahead="Promotion")
    assert declared["metrics"]["test/mase"] < 0.6 * run["metrics"]["test/mase"]
    with pytest.raises(UsageError, match=r"data.known_ahead has promotion, but no step ahead"):
        hm.load(declared).predict()
    with pytest.raises(UsageError, match=r"data.known_ahead: expected some of promotion"):
        train(PAST, "misspelt", data__known_ahead="promo")


def test_new_short_flat_and_negative_series_get_sane_forecasts(model):
    histories = {"one": [50], "three": [50, 52, 49], "flat": [50] * 30, "zeros": [0] * 30}
    histories |= {"negative": [-50, -52] * 15, "counter": 1e12 + np.arange(40.0) % 7}
    rows = [
        (name, END + pd.Timedelta(days=day), value, 0)
        for name, values in histories.items()
        for day, value in enumerate(values)
    ]
    forecast = model.predict(pd.DataFrame(rows, columns=["shop", "day", "sales", "promotion"]))
    assert (forecast["lower"] <= forecast["prediction"]).all()
    assert (forecast["prediction"] <= forecast["upper"]).all()
    found = dict(list(forecast.groupby("shop")))
    for name in ("one", "flat", "zeros"):
        assert (found[name]["prediction"] == histories[name][0]).all()
    np.testing.assert_allclose(found["three"]["prediction"], 50, 0.25)
    assert (found["zeros"]["lower"] == 0).all()
    np.testing.assert_allclose(found["negative"]["prediction"], -51, 0.1)
    np.testing.assert_allclose(found["counter"]["prediction"] - 1e12, 3, atol=6)
    assert found["three"]["day"].iloc[0] == END + pd.Timedelta(days=3)


def test_a_series_is_forecast_alone_and_in_any_unit(model):
    one = PAST[PAST["shop"] == 3]
    expected = model.predict().query("shop == 3")["upper"]
    found = model.predict(one.assign(sales=1000 * one["sales"]))["upper"]
    np.testing.assert_allclose(found, 1000 * expected, 1e-5)
    assert model.predict(one.astype({"shop": str}))["shop"][0] == "3"
    narrow = model.predict(one, level=0.5)["upper"].to_numpy()
    assert (narrow < expected).all()


def test_evaluate_scores_only_what_came_after_training(model):
    scores = model.evaluate(pd.concat([PAST, AHEAD]))
    rows = AHEAD.merge(model.predict())
    assert scores["test/count"] == len(AHEAD)
    assert scores["test/mae"] == pytest.approx((rows["prediction"] - rows["sales"]).abs().mean())
    with pytest.raises(UsageError, match="after the end of the training table, has no value"):
        model.evaluate(PAST)


def test_an_exported_program_forecasts_the_same(model):
    model.export("exported")
    program = jax.export.deserialize(bytearray(Path("exported/model.jax").read_bytes()))
    about = json.loads(Path("exported/export.json").read_text())["window"]
    shapes = {name: x.shape[1:] for name, x in model.experiment.task.windows.example(float).items()}
    past, ahead = (rows[rows["shop"] == 5] for rows in (PAST, AHEAD))
    seconds = (ahead["day"] - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    window = {
        "history": past["sales"][-shapes["history"][0] :],
        "phases": seconds[:, None] / np.array([about["periods"]]) % 1,
        "static": [about["static"][0]["values"].index("5")],
        "covariates": pd.concat([past, ahead])[["promotion"]][-shapes["covariates"][0] :],
    }
    found = program.call({name: np.array([x], np.float32) for name, x in window.items()})
    expected = model.predict(past, future=ahead)
    for name in ("prediction", "lower", "upper"):
        np.testing.assert_allclose(found[name][0], expected[name], 1e-4)


@pytest.mark.draws_charts
def test_the_commands_need_no_training_file_and_the_report_has_the_forecasts(run, model, capsys):
    shutil.copytree(run, "moved")
    AHEAD.to_csv("future.csv", index=False)
    PAST.to_csv("past.csv", index=False)
    assert main(["predict", "moved", "--future", "future.csv", "--output=a.csv"]) == 0
    assert main(["predict", "moved", "--future", "future.csv", "past.csv", "--output=b.csv"]) == 0
    expected = model.predict(future=AHEAD)
    for name in ("a.csv", "b.csv"):
        found = pd.read_csv(name, parse_dates=["day"])
        pd.testing.assert_frame_equal(found, expected, check_dtype=False)
    assert main(["evaluate", "moved"]) == 2
    assert main(["report", "moved"]) == 0
    page = Path("moved/report.html").read_text()
    for words in (
        "Errors by step ahead",
        "seasonal naive baseline",
        "what came",
        "from 2023-10-01",
    ):
        assert words in page
    Path("moved/history.npz").write_text("cut")
    assert main(["predict", "moved"]) == 2
    assert "history.npz: is missing or damaged" in capsys.readouterr().err


def test_a_run_resumes_to_the_bit_and_agrees_on_four_devices_with_another_seed():
    table = PAST[PAST["shop"] == 0][["day", "sales"]]
    keys = SHORT | saving_at(10) | {"data.series": None, "data.target": None}
    whole = train(table, "whole", **keys)
    copy_cut_short("whole", "cut", 10)
    assert train(table, "cut", **keys)["metrics"] == whole["metrics"]
    assert_same_bits(hm.load("cut").seeds, hm.load("whole").seeds)
    assert list(hm.load("whole").predict()) == ["day", "prediction", "lower", "upper"]
    train(table, "four", devices=4, seeds=2, **keys)
    assert_close(hm.load("four").seeds[0], hm.load("whole").seeds[0])
