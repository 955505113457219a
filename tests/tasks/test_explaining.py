"""Shapley values, monotone columns, and the parts of a result that explain it."""

import itertools
import math
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from table_runs import SMALL, numbers, prepared, train

import haiku_models as hm
from haiku_models import battery, nets
from haiku_models.cli.main import main
from haiku_models.errors import UsageError
from haiku_models.estimators import Classifier, Regressor
from haiku_models.experiments.table_mlp import TableMLP
from haiku_models.nets import cases, monotone
from haiku_models.tasks import shapley
from support import jitted

pytestmark = pytest.mark.filterwarnings("ignore::haiku_models.findings.DataWarning")


def by_definition(function, row, background):
    """The mean step of each column, over every order in which the columns can join."""
    added = np.zeros(len(row))
    for order in itertools.permutations(range(len(row))):
        rows = background.copy()
        for column in order:
            before = function(rows).mean()
            rows[:, column] = row[column]
            added[column] += function(rows).mean() - before
    return added / math.factorial(len(row))


def explained(function, inputs, background):
    columns = [[index] for index in range(inputs.shape[1])]
    added, base = shapley.values(lambda x: function(x)[:, None], inputs, background, columns)
    np.testing.assert_allclose(added.sum(axis=1) + base[None], function(inputs)[:, None])
    return added[:, :, 0]


@pytest.mark.parametrize("count", [1, 2, 5])
def test_few_columns_get_their_exact_values(count):
    def tangled(x):
        return np.sin(x.sum(axis=1)) * np.abs(x).prod(axis=1)

    inputs, background = np.split(np.random.default_rng(0).normal(size=(34, count)), [2])
    expected = [by_definition(tangled, row, background) for row in inputs]
    np.testing.assert_allclose(explained(tangled, inputs, background), expected, atol=1e-12)


def test_many_columns_are_exact_for_pairs_and_close_for_more():
    def pairs(x):
        return x[:, 0] * x[:, 1] + np.tanh(x[:, 2]) * x[:, 3] ** 2 + x[:, 4]

    def tangled(x):
        return pairs(x) + np.tanh(x[:, :5].sum(axis=1))

    inputs, background = np.split(np.random.default_rng(0).normal(size=(20, 20)), [4])
    for function, tolerance in ((pairs, 1e-12), (tangled, 0.08)):
        expected = [by_definition(function, row[:5], background[:, :5]) for row in inputs]
        found = explained(function, inputs, background)
        np.testing.assert_allclose(found, np.pad(expected, [(0, 0), (0, 15)]), atol=tolerance)


def test_the_background_has_the_tables_spread_and_none_of_its_rows():
    first, second = np.random.default_rng(0).normal(size=(2, 5000))
    inputs = np.stack([first, first + 0.3 * second, np.exp(second)], axis=1)
    rows = shapley.background(inputs, 3, 3)
    np.testing.assert_allclose(rows.mean(axis=0), inputs.mean(axis=0), atol=0.08)
    assert np.corrcoef(rows[:, :2].T)[0, 1] > 0.9
    assert not (rows[:, None] == inputs[None]).all(axis=2).any()


def sales(count=1500):
    frame, rng = numbers(count)
    frame["town"] = rng.choice(["Ayr", "Bath", "$\\oops<b>"], count)
    frame["when"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, count), "D")
    effects = pd.DataFrame({"a": 2 * frame.a, "b": frame.b**2, "town": 3 * (frame.town == "Bath")})
    noise = rng.normal(size=count) * np.where(frame.town == "Ayr", 0.5, 0.1)
    return frame.assign(id=np.arange(count), y=effects.sum(axis=1) + noise), effects


@pytest.mark.slow
@pytest.mark.draws_charts
def test_a_run_explains_its_rows_and_itself(capsys):
    frame, effects = sales()
    result = train(frame, data__test_fraction=0.3)
    model = hm.load(result)
    rows = frame[100:140]
    parts = model.explain(rows)
    assert list(parts) == [*"abc", "town", "when", "id", "base"]
    assert parts.index.equals(rows.index)
    np.testing.assert_allclose(parts.sum(axis=1), model.predict(rows).prediction, atol=1e-5)
    expected = (effects - effects.mean()).reindex(index=rows.index, columns=parts.columns[:-1])
    assert (parts - expected.fillna(0)).abs().mean().max() < 0.15
    assert parts.base.to_numpy() == pytest.approx(frame.y.mean(), abs=0.2)
    np.testing.assert_allclose(model.explain(rows.iloc[3]), parts[3:4], atol=1e-5)

    rows.astype({"a": object}).assign(a=["1..2", *rows.a[1:]]).to_csv("new.csv", index=False)
    assert main(["explain", "run", "new.csv", "--output=parts.csv"]) == 0
    assert "Left 1 row empty. new.csv, line 2: a: expected a number" in capsys.readouterr().err
    written = pd.read_csv("parts.csv")
    assert written.iloc[0].isna().all()
    np.testing.assert_allclose(written[1:], parts[1:], atol=1e-5)

    curve = result["dependence"]["a"]
    assert np.polyfit(curve["values"], curve["means"], 1)[0] == pytest.approx(2, abs=0.1)
    towns = dict(zip(*result["dependence"]["town"].values(), strict=True))
    assert towns["Bath"] - towns["Ayr"] == pytest.approx(3, abs=0.2)
    tested = pd.read_csv("run/test_predictions.csv", index_col="id").join(frame)
    squares = (tested.prediction - tested.target) ** 2
    found = {name: scores["rmse"] for name, scores in result["errors_by_group"]["town"].items()}
    assert found == pytest.approx(np.sqrt(squares.groupby(tested.town).mean()).to_dict())
    periods = result["errors_over_time"]["when"]
    assert periods[0]["from"] == str(tested.when.min())
    assert sum(period["count"] for period in periods) == len(tested)
    page = Path("run/report.html").read_text()
    assert all(text in page for text in ("rmse over time", "mean prediction", "oops&lt;b&gt;"))


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_a_classifiers_parts_sum_to_a_probability(count):
    inputs = numbers(300)[0].to_numpy()
    model = Classifier(**SMALL).fit(inputs, np.digitize(inputs[:, 0], [0, 1][: count - 1]))
    shares = model.predict_proba(inputs[:20])
    parts = model.explain(inputs[:20])
    expected = shares[:, 1] if count == 2 else shares.max(axis=1)
    np.testing.assert_allclose(parts.sum(axis=1), expected, atol=1e-5)
    assert parts.drop(columns="base").abs().mean().idxmax() == "x0"


def in_two_columns(x, is_training):
    inner = nets.MLP([cases.WIDTH], 2 + monotone.WIDTH)
    return monotone.Monotone(inner, [1, 0, -1, 0, 0], [1, 0])(x, is_training)


MONOTONE = battery.Case(in_two_columns, (cases.rows(), True), batch_independence=True, strict=True)
test_the_battery_on_a_monotone_net = pytest.mark.slow(battery.as_tests({"monotone": MONOTONE}))


@pytest.mark.parametrize("seed", range(3))
def test_any_weights_are_monotone_at_any_input(seed):
    rng = np.random.default_rng(seed)
    model = jitted(lambda x: in_two_columns(x, False)[:, 0])
    inputs = (rng.normal(size=(500, 5)) * rng.choice([1, 30], (500, 1))).astype("f")
    params, state = model.init(jax.random.key(0), inputs)
    params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), params)

    def rises(column):
        moved = inputs + (rng.exponential(size=(500, 1)) * np.eye(5)[[column]]).astype("f")
        return np.subtract(*(model.apply(params, state, None, x)[0] for x in (moved, inputs)))

    assert rises(0)[:, 0].min() >= 0 >= rises(2)[:, 0].max()
    assert rises(1)[:, 0].min() < 0 < rises(1)[:, 0].max()


@pytest.mark.slow
def test_a_prediction_is_monotone_even_where_the_data_is_not():
    frame, rng = numbers(1500)
    clean = frame.a + np.sin(3 * frame.a) / 2 - np.exp(frame.b / 2) * (frame.c > 0)
    y = clean + 0.1 * rng.normal(size=1500)
    grid = frame[:30].loc[np.arange(30).repeat(200)]

    def steps(model, column):
        swept = grid.assign(**{column: np.tile(np.linspace(-8, 8, 200), 30)})
        return np.diff(model.predict(swept).reshape(30, 200))

    assert steps(Regressor(**SMALL).fit(frame, y), "a").min() < 0
    model = Regressor(increasing=["a"], decreasing=["b"], **SMALL).fit(frame, y)
    assert steps(model, "a").min() >= 0 >= steps(model, "b").max()
    assert model.score(frame, clean) > 0.95
    classifier = Classifier(increasing=[0], **SMALL).fit(frame, y > 0)
    swept = grid.assign(a=np.tile(np.linspace(-8, 8, 200), 30))
    assert np.diff(classifier.predict_proba(swept)[:, 1].reshape(30, 200)).min() > -1e-6


class OwnForward(TableMLP):
    def forward(self, inputs, is_training):
        return nets.MLP([4], 2)(inputs, is_training)[:, None]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data__increasing": "town"}, "'town' is a category"),
        ({"data__increasing": "id"}, "'id' is no input"),
        ({"data__increasing": "a", "data__decreasing": "a"}, "also to go the other way"),
        ({"data__increasing": "a", "data__target": "town"}, "got 3 classes"),
        ({"data__increasing": "a", "cls": OwnForward}, "nothing makes its outputs monotone"),
    ],
)
def test_what_cannot_be_monotone_is_refused(keys, message):
    with pytest.raises(UsageError, match=message):
        prepared(sales(100)[0], **keys)
