"""Row weights count in the loss, the metrics, the baselines and the intervals."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import linear_model, metrics
from table_runs import SMALL, numbers, prepared, train

import haiku_models as hm
import stored_runs
from haiku_models.config.resolve import resolve
from haiku_models.data.tables.targets import ClassTarget, NumberTargets
from haiku_models.errors import UsageError
from haiku_models.estimators import Classifier, Regressor
from haiku_models.tasks.heads.classification import Classification
from haiku_models.tasks.heads.regression import Gaussians, Regression
from support import Linear, advance, shared_state, toy_config

pytestmark = pytest.mark.filterwarnings("ignore::haiku_models.findings.DataWarning")


def two_sources(count=2000):
    """Half of the rows are 3 too high and noisier, and weigh a hundredth as much."""
    frame, rng = numbers(count)
    is_bad = rng.random(count) < 0.5
    noise = rng.normal(size=count) * np.where(is_bad, 2, 0.3)
    return frame.assign(y=frame.a + 3 * is_bad + noise, w=np.where(is_bad, 0.1, 10))


@pytest.mark.parametrize("devices", [1, 4])
def test_weights_multiply_any_loss_of_each_row(devices):
    inputs, weights = np.eye(4, 3) + 1, np.array([0.1, 0.4, 1.5, 2.0])

    class Weighted(Linear):
        def training_data(self):
            return {"inputs": inputs, "targets": np.arange(4.0), "row_weights": weights}

        def augment(self, batch, ctx):
            return {key: batch[key] for key in ("inputs", "targets")}

    config = toy_config(batch_size=4, optimizer__schedule="constant")
    experiment = Weighted("train", config=config.experiment_kwargs.config, devices=devices)
    before = shared_state(experiment).weights.params["line"]
    after = shared_state(advance(experiment, 1)).weights.params["line"]
    errors = inputs @ before["w"][:, 0] + before["b"] - np.arange(4)
    gradient = 2 * (weights * errors) @ inputs / 4
    np.testing.assert_allclose((before["w"] - after["w"])[:, 0], 0.02 * gradient, rtol=1e-4)


def test_whole_weights_give_the_metrics_of_repeated_rows():
    rng = np.random.default_rng(0)
    weights = rng.integers(1, 5, 200)
    rows = np.arange(200).repeat(weights)
    truth = rng.normal(size=(200, 2))
    head = Regression(NumberTargets(["a", "b"], "none", [0, 1]).fit(truth, "standard"))
    fitted = {"interval_scale_a": 1.0, "interval_scale_b": 1.0}
    forecast = head.calibrate(Gaussians(rng.normal(size=(200, 2)), np.ones((200, 2))), fitted)
    repeated = type(forecast)(*(field[rows] for field in forecast))
    expected = head.score(repeated, truth[rows]) | {"count": 200}
    assert head.score(forecast, truth, weights) == pytest.approx(expected)
    assert head.score(forecast, truth) != pytest.approx(expected)
    classes = Classification(ClassTarget(["y"], ["no", "yes"]))
    shares, labels = rng.dirichlet([1, 1], 200), rng.integers(2, size=200)
    expected = classes.score(shares[rows], labels[rows]) | {"count": 200}
    assert classes.score(shares, labels, weights) == pytest.approx(expected)


def test_one_heavy_row_does_not_decide_the_intervals():
    truth = np.random.default_rng(0).normal(size=(400, 1))
    head = Regression(NumberTargets(["y"], "none", [0, 1], [0], [1], [1]))
    predicted = Gaussians(0 * truth, np.ones_like(truth))
    weights = np.where(np.abs(truth[:, 0]) == np.abs(truth).min(), 1e4, 1)
    fitted = head.calibration(predicted, truth, np.arange(400), weights)
    assert head.score(head.calibrate(predicted, fitted), truth)["coverage"] == pytest.approx(
        0.9, abs=0.02
    )


@pytest.mark.slow
def test_a_run_learns_scores_and_calibrates_by_weight():
    frame = two_sources()
    result = train(frame, data__weight="w", data__test_fraction=0.4)
    tested = pd.read_csv("run/test_predictions.csv")
    scores = result["metrics"]
    for name, peer in {"rmse": metrics.root_mean_squared_error, "r2": metrics.r2_score}.items():
        expected = peer(tested.target, tested.prediction, sample_weight=tested.weight)
        assert scores[f"test/{name}"] == pytest.approx(expected)
    good = tested[tested.weight > 1]
    assert abs((good.prediction - good.target).mean()) < 0.12  # 1.5 without the weights
    assert good.target.between(good.lower, good.upper).mean() == pytest.approx(0.9, abs=0.05)
    learnt = frame.drop(tested.id)
    line = linear_model.LinearRegression().fit(learnt[[*"abc"]], learnt.y, learnt.w)
    by_line = line.predict(frame.loc[tested.id, [*"abc"]])
    for name, values in {"linear": by_line, "constant": np.average(learnt.y, 0, learnt.w)}.items():
        expected = np.sqrt(np.average((tested.target - values) ** 2, weights=tested.weight))
        assert result["baselines"][name]["test/rmse"] == pytest.approx(expected, rel=0.01)
    model = hm.load(result)
    assert "w" not in result["importances"]
    assert model.evaluate(frame.loc[tested.id])["test/rmse"] == pytest.approx(scores["test/rmse"])
    assert model.evaluate(frame.drop(columns="w"))["test/rmse"] > 2


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["table_mlp", "table_gln"])
def test_the_estimators_take_weights(recipe):
    frame = two_sources(600)
    inputs = frame[[*"abc"]]
    settings = SMALL if recipe == "table_mlp" else {"training_steps": 600, "recipe": recipe}
    model = Regressor(**settings).fit(inputs, frame.y, sample_weight=frame.w)
    assert abs(np.mean(model.predict(inputs) - frame.a)) < 0.25
    labels = (frame.a > 0) == (frame.w > 1)
    assert Classifier(**settings).fit(inputs, labels, frame.w).score(inputs, frame.a > 0) > 0.9


def test_a_row_of_no_weight_is_as_good_as_absent():
    frame = two_sources(200)
    frame.loc[::3, ["w", "y"]] = 0, 1e6
    frame.loc[1, "w"] = 9999  # no marker of a gap
    found, expected = (prepared(f, data__weight="w").data for f in (frame, frame[frame.w > 0]))
    assert found.keys() == {"inputs", "targets", "row_weights", "held_out"}
    for key in found:
        np.testing.assert_array_equal(found[key], expected[key])


@pytest.mark.parametrize("cell", ["-1", "", "heavy", "inf"])
def test_a_wrong_weight_is_named(cell):
    frame = two_sources(50).astype({"w": str})
    frame.loc[7, "w"] = cell
    with pytest.raises(UsageError, match="row 7: w: expected 0 or more as the weight"):
        prepared(frame, data__weight="w")
    with pytest.raises(UsageError, match="'y' is also the weight"):
        prepared(frame, data__weight="y")


def listed(recipe):
    """Inputs that say nothing of the target, and the settings that read them."""
    if recipe == "text_cnn_lstm":
        texts = [f"word{k % 7} word{k % 11} word{k % 13}" for k in range(120)]
        return texts, stored_runs.command(recipe)[1] | {"data.column": "input"}
    if recipe == "molecule_gcn":
        chains = [f"{'C' * (1 + k % 12)}O{'C' * (k // 12)}N" for k in range(120)]
        return chains, {"model.hidden_feats": (16,), "data.column": "input", "batch_size": 16}
    rng = np.random.default_rng(0)
    for index in range(120):
        Image.fromarray(rng.integers(0, 255, (8, 8, 3), np.uint8)).save(f"{index}.png")
    small = {"model.name": "resnet", "model.blocks_per_group": 1, "model.channels_per_group": 8}
    return [f"{k}.png" for k in range(120)], small | {"data.stream": True, "batch_size": 16}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["text_cnn_lstm", "molecule_gcn", "image_resnet"])
def test_other_inputs_take_weights_and_an_exposure(recipe):
    inputs, settings = listed(recipe)
    rng = np.random.default_rng(0)
    is_heavy = rng.random(120) < 0.5
    exposure = rng.uniform(1, 9, 120)
    frame = pd.DataFrame({"input": inputs, "w": np.where(is_heavy, 1, 1e-4), "e": exposure})
    frame["y"] = rng.poisson(exposure * np.where(is_heavy, 2, 20))
    frame.to_csv("set.csv", index=False)
    settings |= {"data.path": "set.csv", "data.weight": "w", "data.exposure": "e"}
    settings |= {"regression_loss": "poisson", "training_steps": 40, "checkpoint_dir": "run"}
    settings |= {"best_model_eval_metric": ""}
    result = hm.train(resolve(recipe, settings), devices=1)
    model = hm.load(result)
    frame[["input"]].to_csv("bare.csv", index=False)
    rates = model.predict("bare.csv").prediction
    assert rates.mean() == pytest.approx(2, rel=0.3)  # 11 without the weights
    np.testing.assert_allclose(model.predict("set.csv").prediction, rates * exposure, rtol=1e-5)
    assert "weight,exposure" in Path("run/test_predictions.csv").read_text()
