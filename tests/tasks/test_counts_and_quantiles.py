"""Losses with a log link and an exposure, quantiles, and several targets with gaps."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics
from table_runs import SMALL, exported, numbers, prepared, train

import haiku_models as hm
from haiku_models.errors import UsageError
from haiku_models.estimators import Regressor
from haiku_models.experiments.table_mlp import TableMLP
from haiku_models.tasks.heads import moments
from haiku_models.tasks.heads.losses import RegressionLoss

pytestmark = pytest.mark.filterwarnings("ignore::haiku_models.findings.DataWarning")


class OwnLoss(TableMLP):
    def loss(self, outputs, batch):
        return (outputs[..., :1] - batch["targets"][:, None]) ** 2


def claims(count=6000):
    frame, rng = numbers(count)
    frame["e"] = rng.uniform(0.05, 2, count)
    rate = 0.3 * np.exp(0.6 * frame.a - 0.3 * frame.b)
    return frame.assign(y=rng.poisson(rate * frame.e)), rate


@pytest.mark.parametrize(("name", "power"), [("poisson", 1), ("gamma", 2), ("tweedie", 1.3)])
def test_a_log_links_loss_is_half_of_scikit_learns_deviance(name, power):
    rng = np.random.default_rng(0)
    logs, truth = rng.normal(size=50), rng.poisson(2, 50) + 0.5 * (name == "gamma")
    found = RegressionLoss(name, tweedie_power=1.3).values(jnp.array(logs), jnp.array(truth))
    expected = metrics.mean_tweedie_deviance(truth, np.exp(logs), power=power)
    assert 2 * found.mean() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("target", "keys", "loss"),
    [
        (lambda y: y, {"data__exposure": "e"}, "poisson"),
        (lambda y: y.clip(upper=1), {"data__exposure": "e"}, "poisson"),
        (lambda y: y * 1234, {"data__exposure": "e"}, "tweedie"),
        (lambda y: y + 0.5, {"data__exposure": "e"}, "gamma"),
        (lambda y: y, {}, "poisson"),
        (lambda y: y, {"cls": OwnLoss}, "nll"),
        (lambda y: y, {"data__target_transform": "log1p"}, "nll"),
        (lambda y: y, {"regression_loss": "mse"}, "mse"),
        (lambda y: y, {"quantile": 0.9}, "quantile"),
        (lambda y: y.clip(upper=1), {"quantile": 0.9}, "quantile"),
        (lambda y: y.clip(upper=1), {"tweedie_power": 1.2}, "tweedie"),
        (lambda y: y * 10, {}, "nll"),
        (lambda y: y + 1, {}, "nll"),
    ],
)
def test_the_default_loss_suits_the_target(target, keys, loss):
    frame = claims(300)[0]
    fitted = prepared(frame.assign(y=target(frame.y)), **keys).task.fitted
    assert (fitted["regression_loss"], fitted["target"]["kind"]) == (loss, "regression")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"regression_loss": "gamma"}, r"row \d+: the gamma loss needs 'y' to be above 0, got 0"),
        ({"data__target": "a", "data__exposure": "e"}, "needs 'a' to be 0 or more"),
        ({"data__exposure": "a"}, "a: expected 0 or more as the exposure"),
        ({"data__exposure": "e", "regression_loss": "mse"}, "as data.exposure is set"),
        ({"regression_loss": "poisson", "data__target_transform": "log1p"}, "has a log link"),
        ({"regression_loss": "mae", "quantile": 0.9}, "expected quantile, as quantile is set"),
        ({"quantile": 90}, "quantile: expected a share"),
        ({"tweedie_power": 2}, "tweedie_power: expected between 1 and 2"),
    ],
)
def test_impossible_settings_are_refused(keys, message):
    with pytest.raises(UsageError, match=message):
        prepared(claims(100)[0], **keys)


@pytest.mark.slow
@pytest.mark.draws_charts
def test_claim_counts_are_learnt_as_rates():
    frame, rate = claims()
    frame.loc[3, "e"] = 0
    result = train(frame, data__exposure="e", data__test_fraction=0.4)
    assert any("dropped 1 row with no exposure: row 3" in text for text in result["warnings"])
    tested = pd.read_csv("run/test_predictions.csv")
    scores = result["metrics"]
    deviance = metrics.mean_poisson_deviance(tested.target, tested.prediction)
    assert scores["test/deviance"] == pytest.approx(deviance)
    best = metrics.mean_poisson_deviance(tested.target, (rate * frame.e)[tested.id])
    assert deviance < 1.03 * best < result["baselines"]["constant"]["test/deviance"]
    ratio = tested.prediction.sum() / tested.target.sum()
    assert scores["test/predicted_over_actual"] == pytest.approx(ratio)
    assert ratio == pytest.approx(1, abs=0.1)
    assert scores["test/coverage"] >= 0.9
    assert (tested.lower[tested.prediction < 1] == 0).all()
    assert np.median(tested["std"] / np.sqrt(tested.prediction)) == pytest.approx(1, abs=0.1)
    learnt = frame.drop([3, *tested.id])
    constant = tested.exposure * learnt.y.sum() / learnt.e.sum()
    expected = metrics.mean_poisson_deviance(tested.target, constant)
    assert result["baselines"]["constant"]["test/deviance"] == pytest.approx(expected)
    assert "Lift" in Path("run/report.html").read_text()

    model = hm.load(result)
    rows = frame[10:30]
    predicted = model.predict(rows)
    rates = model.predict(rows.drop(columns="e")).prediction
    np.testing.assert_allclose(predicted.prediction, rates * rows.e, rtol=1e-6)
    parts = model.explain(rows)
    np.testing.assert_allclose(parts.sum(axis=1), np.log(predicted.prediction), atol=1e-5)
    np.testing.assert_allclose(parts.e, np.log(rows.e))
    outputs = exported(model).call(rows[[*"abc"]].to_numpy("f"), rows.e.to_numpy("f"))
    for name in ("prediction", "std", "lower", "upper"):
        np.testing.assert_allclose(outputs[name][:, 0], predicted[name], rtol=1e-3, atol=1e-5)
    assert "expected 0 or more as the exposure" in model.predict(rows.assign(e=-1.0)).note[10]
    with pytest.raises(UsageError, match="lacks the column 'e'"):
        model.evaluate(rows.drop(columns="e"))


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["gamma", "tweedie"])
def test_amounts_have_the_right_mean_and_intervals(objective):
    frame, rng = numbers(6000)
    exposure = rng.uniform(1, 3, 6000)
    mean = 500 * np.exp(0.5 * frame.a) * exposure
    shapes = 2 if objective == "gamma" else rng.poisson(mean / 500)
    amounts = rng.gamma(shapes, mean / 2 if objective == "gamma" else 500)
    model = Regressor(objective=objective, **SMALL | {"num_members": 8})
    model.fit(frame[:3000], amounts[:3000], exposure=exposure[:3000])
    predicted = model.predict(frame[3000:], exposure=exposure[3000:])
    assert np.median(np.abs(np.log(predicted / mean[3000:]))) < 0.08
    total = model.predict(frame[:3000], exposure=exposure[:3000]).sum()
    assert total / amounts[:3000].sum() == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(model.predict(frame[3000:]) * exposure[3000:], predicted)
    lower, upper = model.predict_interval(frame[3000:], exposure=exposure[3000:]).T
    assert 0.87 < np.mean((lower <= amounts[3000:]) & (amounts[3000:] <= upper)) < 0.95


@pytest.mark.slow
def test_a_quantile_has_its_share_of_the_targets_below_it():
    frame, rng = numbers(4000)
    spread = np.exp(0.5 * frame.b)
    frame["y"] = frame.a + spread * rng.normal(size=4000)
    result = train(frame, regression_loss="quantile", quantile=0.9, data__test_fraction=0.4)
    tested = pd.read_csv("run/test_predictions.csv")
    pinball = metrics.mean_pinball_loss(tested.target, tested.prediction, alpha=0.9)
    assert result["metrics"]["test/pinball"] == pytest.approx(pinball)
    true = (frame.a + spread * stats.norm.ppf(0.9))[tested.id]
    assert pinball < 1.06 * metrics.mean_pinball_loss(tested.target, true, alpha=0.9)
    assert pinball < result["baselines"]["linear"]["test/pinball"] * 1.02
    assert result["metrics"]["test/share_below"] == pytest.approx(0.9, abs=0.025)
    assert result["metrics"]["test/coverage"] == pytest.approx(0.9, abs=0.03)
    assert result["warnings"] == []


def test_totals_and_quantiles_are_corrected_as_far_as_the_rows_show_a_need():
    rng = np.random.default_rng(0)
    truth = rng.poisson(1.2, 100_000).astype(float)
    factors = [
        moments.centring(RegressionLoss("poisson"), np.ones(n), truth[:n], None).factor
        for n in (8, 100_000)
    ]
    assert factors == pytest.approx([1, truth.mean()], abs=0.01)
    truth = rng.normal(size=100_000)
    fitted = moments.centring(RegressionLoss("quantile", quantile=0.9), 0 * truth, truth, None)
    assert fitted.shift == pytest.approx(stats.norm.ppf(0.9), abs=0.02)


def with_gaps(count=900):
    """No row has both targets."""
    frame, rng = numbers(count)
    has_y = np.arange(count) % 3 > 0
    noise = 0.1 * rng.normal(size=count)
    return frame.assign(y=(5 + frame.a + noise).where(has_y), z=(frame.b + noise).mask(has_y))


@pytest.mark.slow
def test_each_row_teaches_the_targets_that_it_has():
    frame = with_gaps()
    result = train(frame, data__target="y,z", data__test_fraction=0.3)
    tested = pd.read_csv("run/test_predictions.csv")
    assert result["warnings"] == []
    for name in "yz":
        rmse = np.sqrt(((tested[f"prediction_{name}"] - tested[f"target_{name}"]) ** 2).mean())
        assert result["metrics"][f"test/rmse_{name}"] == pytest.approx(rmse)
        assert rmse < 0.15
        assert result["baselines"]["linear"][f"test/rmse_{name}"] < 0.15
        assert result["metrics"][f"test/coverage_{name}"] == pytest.approx(0.9, abs=0.08)
    parts = hm.load(result).explain(frame[:5])
    assert list(parts) == [f"{column}_{name}" for name in "yz" for column in (*"abc", "base")]
    model = Regressor(recipe="table_gln", training_steps=600).fit(frame[[*"abc"]], frame[[*"yz"]])
    expected = np.stack([5 + frame.a, frame.b], axis=1)
    assert np.abs(model.predict(frame[[*"abc"]]) - expected).mean() < 0.2
    assert model.score(frame[[*"abc"]], frame[[*"yz"]]) > 0.9
    assert list(model.explain(frame[[*"abc"]][:2])) == list(parts)


def test_a_loss_of_the_users_is_given_no_gaps():
    frame = with_gaps(300).assign(z=lambda rows: rows.b.mask(rows.index < 30))
    assert np.isnan(prepared(frame, data__target="y,z").data["targets"]).any()
    assert not np.isnan(prepared(frame, OwnLoss, data__target="y,z").data["targets"]).any()


def test_every_row_of_airquality_with_a_pollutant_is_used(shared):
    frame = pd.read_csv(shared / "tabular/work/airquality.csv.gz")
    names = [name for name in frame if name.endswith("(GT)")]
    parts = prepared(frame, data__target=names).task.loaded.parts
    assert sum(map(len, parts.values())) == (frame[names] != -200).any(axis=1).sum() > 9000
