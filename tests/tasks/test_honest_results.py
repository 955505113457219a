"""Intervals hold where data is scarce or new, and a run's findings are part of its result."""

import html
import json
import logging
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import haiku_models as hm
from haiku_models.data.tables.targets import NumberTargets
from haiku_models.estimators import Classifier, Regressor
from haiku_models.findings import DataWarning
from haiku_models.tasks.heads.intervals import Shape
from haiku_models.tasks.heads.losses import RegressionLoss
from haiku_models.tasks.heads.regression import Gaussians, Regression
from haiku_models.training import results

pytestmark = pytest.mark.filterwarnings("ignore::haiku_models.findings.DataWarning")
SMALL = {"hidden_sizes": (16,), "num_members": 2, "training_steps": 100, "batch_size": 64}
SETTINGS = {"model.hidden_sizes": [16], "model.num_members": 2, "training_steps": 100}


def train(frame, **keys):
    settings = SETTINGS | {"batch_size": 64, "data.target": "y", "checkpoint_dir": "run"} | keys
    return hm.train("table_mlp", settings, data=frame, devices=1)


def noisy(count, seed):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(count, 4))
    return inputs, inputs[:, 0] + rng.normal(size=count)


def coverage(model, inputs, truth):
    lower, upper = model.predict_interval(inputs).T
    return np.mean((lower <= truth) & (truth <= upper))


def calibrated(truth, mean, *, transform="none", loss="nll", std=1.0):
    """Calibrates on the first half of the rows, and returns the other half's quantities."""
    truth = truth[:, None]
    target = NumberTargets(["y"], transform, (0.0, 1.0)).fit(truth, "standard").with_limits(truth)
    head = Regression(target, RegressionLoss(loss))
    predicted = Gaussians(target.encode(mean[:, None]), np.full(truth.shape, std**2))
    half = len(truth) // 2
    first, second = (jax.tree.map(lambda x, s=s: x[s], predicted) for s in np.s_[:half, half:])
    fitted = head.validate(first, truth[:half])
    fitted |= head.calibration(first, truth[:half], np.arange(half))
    forecast = head.calibrate(second, json.loads(json.dumps(fitted)))
    quantities = {name: values[:, 0] for name, values in head.quantities(forecast).items()}
    return pd.DataFrame(quantities | {"y": truth[half:, 0]}), head.score(forecast, truth[half:])


@pytest.mark.parametrize(("clusters", "size"), [(3, 1), (6, 1), (30, 1), (4, 50), (12, 20)])
def test_few_errors_or_few_clusters_of_errors_widen_an_interval(clusters, size):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(clusters), size)
    new = np.abs(rng.normal(size=4000))
    covered = {True: [], False: []}
    for _ in range(100):
        errors = 0.95 * rng.normal(size=clusters)[labels] + 0.31 * rng.normal(size=len(labels))
        for is_told in covered:
            shape = Shape.fit(np.zeros(len(errors)), errors, labels if is_told else None)
            lower, upper = shape.ends(np.zeros(1), np.ones(1), 0.9)
            covered[is_told].append((np.mean(new < upper) + np.mean(new < -lower)) / 2)
    assert 0.88 < np.mean(covered[True]) < 0.985
    assert clusters > 9 or np.mean(covered[False]) < 0.88


def test_an_interval_reaches_a_limit_only_where_targets_are_often_there():
    rng = np.random.default_rng(0)
    mean = rng.uniform(-1, 6, 8000).clip(0.01)
    truth = np.where((mean == 0.01) | (rng.random(8000) < 0.04), 0, rng.normal(mean, 0.3).clip(0))
    found, scores = calibrated(truth, mean, std=0.1)
    assert (found.lower[found.prediction < 0.2] == 0).all()
    assert (found.lower[found.prediction > 3] > 1).all()
    assert scores["coverage"] == pytest.approx(0.9, abs=0.02)


@pytest.mark.slow
def test_fifty_rows_are_cross_validated_for_intervals_that_hold(monkeypatch):
    new = noisy(2000, 100)

    def mean_coverage(**settings):
        models = [Regressor(**SMALL | settings).fit(*noisy(50, seed)) for seed in range(4)]
        widths = [np.ptp(model.predict_interval(new[0]), axis=1).mean() for model in models]
        return [coverage(model, *new) for model in models], widths

    held_out = {"overrides": {"cross_fit": False}}
    for settings in ({"num_members": 8}, held_out):
        covered, widths = mean_coverage(**settings)
        assert np.mean(covered) > 0.87
        assert min(covered) > 0.8
        assert np.mean(widths) < 1.6 * 3.29  # The noise alone needs 3.29.
    monkeypatch.setattr(results, "_refits", lambda experiment, best: [[]])
    assert np.ptp(mean_coverage(**held_out)[1]) > 2 * np.ptp(widths)


@pytest.mark.slow
def test_copies_do_not_narrow_intervals():
    inputs, truth = noisy(100, 0)
    model = Regressor(**SMALL | {"training_steps": 300}).fit(
        np.tile(inputs, (2, 1)), np.tile(truth, 2)
    )
    assert coverage(model, *noisy(2000, 1)) > 0.85


def shops(first, seed):
    rng = np.random.default_rng(seed)
    shop = np.repeat(np.arange(60), 12)
    area, x = rng.normal(size=60)[shop], rng.normal(size=len(shop))
    effects = 3 * stats.norm.ppf((rng.permutation(60) + 0.5) / 60)
    y = area + x + effects[shop] + 0.3 * rng.normal(size=len(shop))
    return pd.DataFrame({"shop": [f"s{n}" for n in shop + first], "area": area, "x": x, "y": y})


@pytest.mark.slow
def test_an_unseen_category_or_gap_gets_an_interval_that_holds_in_every_interface():
    known = shops(0, 0)
    new = pd.concat([shops(100 * seed, seed) for seed in range(1, 5)], ignore_index=True)
    model = hm.load(train(known))
    found, usual = model.predict(new), model.predict(known)
    assert 0.85 < new.y.between(found.lower, found.upper).mean() < 0.98
    assert model.evaluate(new)["test/coverage"] == new.y.between(found.lower, found.upper).mean()
    assert found["std"].mean() == pytest.approx((found.prediction - new.y).std(), rel=0.3)
    assert usual["std"].mean() < 1

    with_gaps = model.predict(known.assign(x=None))
    assert known.y.between(with_gaps.lower, with_gaps.upper).mean() > 0.85
    assert (with_gaps["std"] > 1.2 * usual["std"]).mean() > 0.9

    model.export("exported")
    program = jax.export.deserialize(bytearray(Path("exported/model.jax").read_bytes()))
    rows = [[-1, new.area[0], new.x[0]], [0, known.area[0], np.nan]]
    exported = program.call(np.array(rows, np.float32))
    for name in ("std", "lower", "upper"):
        assert exported[name][:, 0] == pytest.approx([found[name][0], with_gaps[name][0]], rel=1e-3)


def test_a_target_that_is_always_positive_gets_positive_bounds():
    rng = np.random.default_rng(0)
    truth = rng.lognormal(0, 1.2, 4000)
    found, metrics = calibrated(truth, np.exp(0.72) + rng.normal(size=4000))
    assert found.lower.min() > 0
    assert metrics["coverage"] > 0.88
    assert calibrated(-truth, np.full(4000, -2.0))[0].upper.max() < 0


def test_rare_counts_get_a_mean_above_zero_and_a_std_that_matches_their_errors():
    rng = np.random.default_rng(0)
    rate = rng.uniform(0.02, 0.08, 20_000)
    found, metrics = calibrated(rng.poisson(rate) * 1.0, rate + rng.normal(-0.02, 0.04, 20_000))
    assert found.prediction.min() == pytest.approx(rate.mean(), rel=0.3)
    assert np.sqrt(np.mean(found["std"] ** 2)) == pytest.approx(metrics["rmse"], rel=0.1)
    assert (found.lower <= found.prediction).all()
    assert (found.prediction <= found.upper).all()


@pytest.mark.parametrize("keys", [{"transform": "log"}, {"loss": "mae"}, {"loss": "laplace"}])
def test_a_run_that_predicts_medians_also_gives_means_and_its_bias(keys):
    truth = np.random.default_rng(0).gamma(0.7, 100, 20_000)
    found, metrics = calibrated(truth, np.full(len(truth), np.median(truth)), **keys)
    assert found.prediction.sum() < 0.65 * found.y.sum()
    assert found["mean"].sum() == pytest.approx(found.y.sum(), rel=0.04)
    assert metrics["bias"] == pytest.approx((found.prediction - found.y).mean())
    assert "mean" not in calibrated(truth, np.full(len(truth), 70.0))[0]


@pytest.mark.slow
def test_a_constant_target_is_predicted_as_that_value():
    inputs, truth = noisy(100, 0)
    with pytest.warns(DataWarning, match="is always 7"):
        model = Regressor(**SMALL).fit(inputs, np.column_stack([truth, np.full(100, 7.0)]))
    np.testing.assert_array_equal(model.predict_interval(inputs)[:, 1], 7)
    assert np.corrcoef(model.predict(inputs)[:, 0], truth)[0, 1] > 0.5
    assert {*Regressor(**SMALL).fit(inputs, np.zeros(100)).predict(inputs)} == {0}
    assert {*Classifier(**SMALL).fit(inputs, ["a"] * 100).predict(inputs)} == {"a"}


@pytest.mark.slow
def test_findings_are_in_the_result_and_first_in_the_report_whatever_is_logged(caplog):
    caplog.set_level(logging.CRITICAL, "haiku_models")
    frame = shops(0, 0).rename(columns={"shop": "<b>patient id"})
    frame["y"] = np.random.default_rng(0).lognormal(0, 1.5, len(frame))
    frame.loc[3, "y"] = None
    keys = {"data.target_transform": "log"}
    result = train(frame, **keys)
    expected = ["dropped 1 row", "'<b>patient id' names", "The predictions are medians"]
    assert [words for words in expected if words not in "".join(result["warnings"])] == []
    assert json.loads(Path("run/result.json").read_text())["warnings"] == result["warnings"]
    page = Path("run/report.html").read_text()
    top = page[page.index("<h1>") : page.index('class="tiles"')]
    assert all(text in html.unescape(top) for text in result["warnings"])
    assert "<b>patient id" not in page
    assert train(frame, **keys)["warnings"] == result["warnings"]


@pytest.mark.slow
def test_estimators_raise_findings_as_warnings_at_the_callers_line():
    frame = shops(0, 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = Regressor(**SMALL).fit(frame.drop(columns="y"), frame.y)
        model.predict(frame.drop(columns="y"))
    with pytest.warns(DataWarning, match="row 0: shop 's100' was not seen") as caught:
        model.predict(shops(100, 0).drop(columns="y"))
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(DataWarning, match="'x' by itself gives the target away"):
        Regressor(**SMALL).fit(frame.drop(columns="y"), frame.x)


@pytest.mark.slow
def test_no_baseline_can_cost_a_run_its_result(monkeypatch):
    def exhausted(*args):
        assert "test/rmse" in json.loads(Path("run/result.json").read_text())["metrics"]
        raise MemoryError

    monkeypatch.setattr(Regression, "linear", exhausted)
    result = train(shops(0, 0))
    assert [*result["baselines"]] == ["boosting", "constant"]
    assert result["warnings"] == ["The linear baseline is left out, as it failed: MemoryError()."]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"data.split_seed": 3}, {"data.group": "shop"}])
def test_a_run_that_starts_from_another_tests_on_nothing_that_the_other_learnt_from(keys):
    frame = shops(0, 0)
    train(frame[:600], **keys)
    later = frame.sample(frac=1, random_state=0).assign(extra=np.arange(720) % 7)
    train(later, init_from="run", checkpoint_dir="later")
    tested = (pd.read_csv(f"{run}/test_predictions.csv").id for run in ("run", "later"))
    earlier, rows = {*next(tested)}, {*later.index[next(tested)]}
    assert set() < rows & {*range(600)} <= earlier
    one_shop = train(frame[:12], init_from="run", checkpoint_dir="one", batch_size=4)
    assert "at random" in one_shop["split"]


@pytest.mark.slow
def test_a_model_that_loses_to_a_constant_is_a_finding():
    inputs, truth = noisy(600, 0)
    frame = pd.DataFrame(inputs, columns=[*"abcd"]).assign(y=truth)
    reversed_truth = frame.assign(y=-truth, a=frame.a + 0.01)
    reversed_truth.to_csv("test.csv", index=False)
    (finding,) = train(frame, **{"data.test_path": "test.csv"})["warnings"]
    assert "no better than the constant baseline: test/rmse" in finding
    with pytest.warns(DataWarning, match="no better than the constant"):
        Regressor(**SMALL, learning_rate=1e-9).fit(inputs, truth - inputs[:, 0])
