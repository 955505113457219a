"""The parts of table_mlp's defaults, and what its runs report."""

import json
from pathlib import Path

import haiku as hk
import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, metrics

import haiku_models
import haiku_models as hm
import stored_runs
from haiku_models.cli.main import main
from haiku_models.config import optax_names
from haiku_models.config.resolve import resolve, short_keys
from haiku_models.data.tables.spec import TableSpec
from haiku_models.launch import job as jobs
from haiku_models.nets import table_ensemble
from haiku_models.reports import single
from haiku_models.training.selection import Checkpoint
from support import loaded_table, run_table


@pytest.fixture
def shops():
    """Sales depend on which of 150 shops it is, and on its size. The clerk says nothing."""
    rng = np.random.default_rng(0)
    shop, clerk = rng.integers(0, 150, (2, 1500))
    size = rng.normal(size=1500)
    sales = rng.normal(0, 2, 150)[shop] + size + rng.normal(0, 0.3, 1500)
    texts = {"shop": [f"s{n}" for n in shop], "clerk <b>": [f"c{n}" for n in clerk]}
    return pd.DataFrame({**texts, "size": size, "sales": np.maximum(sales, -2)})


def loaded(frame):
    frame.to_csv("t.csv", index=False)
    return loaded_table(TableSpec("t.csv", target="sales", target_encoding=True))


def test_a_training_rows_mean_target_does_not_hold_its_own(shops):
    table = loaded(shops)
    train, test = table.parts["train"], table.parts["test"]
    clerk, shop, _ = (places[0].start for places in table.encoder.places)
    for part in (train, test):
        assert np.corrcoef(part.inputs[:, shop], part.targets[:, 0])[0, 1] > 0.75
    whole_means = shops.iloc[train.rows].groupby("clerk <b>").sales.transform("mean")
    assert np.corrcoef(whole_means, train.targets[:, 0])[0, 1] > 0.3
    assert abs(np.corrcoef(train.inputs[:, clerk], train.targets[:, 0])[0, 1]) < 0.1


def test_a_mean_target_is_drawn_in_by_the_variance_within_over_that_between(shops):
    table = loaded(shops)
    train = shops.iloc[table.parts["train"].rows]
    groups = ((train.sales - train.sales.mean()) / train.sales.std(ddof=0)).groupby(train.shop)
    within = (groups.var(ddof=0) * groups.size()).sum() / (len(train) - groups.ngroups)
    expected = groups.sum() / (groups.size() + within / (1 - within))
    feature = table.encoder.features[1]
    assert len(feature.values) == 100 < len(feature.known) == groups.ngroups
    np.testing.assert_allclose(np.ravel(feature.means), expected[feature.known], atol=1e-12)


def test_muon_adam_orthogonalises_each_hidden_matrix_and_leaves_the_rest_to_adam():
    stack = np.random.default_rng(0).normal(size=(2, 12, 5)).astype(np.float32)
    stack[1] *= 100
    grads = {"net/hidden": {"w": stack, "b": stack}, "net/output": {"w": stack}}
    optimizer = optax_names.muon_adam(1.0)
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(grads), grads)
    for matrix, update in zip(stack, updates["net/hidden"]["w"], strict=True):
        left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
        for _ in range(3):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        np.testing.assert_allclose(update, -0.2 * 12**0.5 * left * values @ right, atol=1e-5)
    for update in (updates["net/hidden"]["b"], updates["net/output"]["w"]):
        np.testing.assert_allclose(update, -np.sign(stack), rtol=1e-4)


def test_the_piecewise_embedding_interpolates_between_quantiles():
    rng = np.random.default_rng(0)
    inputs = np.c_[rng.exponential(size=99), rng.integers(0, 2, 99)].astype(np.float32)
    embed = hk.transform_with_state(
        lambda x: table_ensemble.PiecewiseLinearEmbedding(1, 24, name="piecewise")(x)
    )
    state = {"net/piecewise": jax.eval_shape(embed.init, None, inputs)[1]["piecewise"]}
    fitted = table_ensemble.fitted_edges(state, inputs)["net/piecewise"]
    rises = rng.normal(size=(2, 24, 3)).astype(np.float32)
    given = {"piecewise": {"rises": rises}}, {"piecewise": fitted}, None, inputs
    found = np.array(jax.jit(embed.apply)(*given)[0][0])
    edges = np.quantile(inputs[:, 0], np.arange(25) / 24)
    line = np.interp(inputs[:, 0], edges, np.r_[0, rises[0, :, 0].cumsum()])
    np.testing.assert_allclose(found[:, 0] - found[0, 0], line - line[0], atol=1e-4)
    assert len(np.unique(found[:, 3])) == 2


def test_no_bin_is_so_narrow_that_an_inputs_last_bit_matters():
    """A fifth of the rows lie within a hundred roundings, as a count near 0 does among millions."""
    rng = np.random.default_rng(0)
    inputs = np.r_[rng.uniform(-2.50002, -2.5, 100), rng.uniform(-1, 1, 400)].astype("f")[:, None]
    state = {"net/piecewise": {"edges": np.zeros((1, 25))}}
    (edges,) = table_ensemble.fitted_edges(state, inputs)["net/piecewise"]["edges"]
    quantiles = np.quantile(inputs, np.arange(25) / 24)
    np.testing.assert_array_equal(edges[:5], quantiles[0])
    np.testing.assert_allclose(edges[5:], quantiles[5:], 1e-6)


def test_a_long_run_has_a_lower_rate_unless_the_rate_is_given():
    def peak(**flags):
        experiment = jobs.prepare(resolve("table_mlp", flags), device_count=1).experiment
        return experiment.hyperparameters()["learning_rate"]

    assert peak(training_steps=400) == 0.03
    assert peak(training_steps=4800) == 0.015
    assert peak(training_steps=4800, **{"optimizer.learning_rate": 0.03}) == 0.03


def test_other_models_and_optimisers_get_rates_that_suit_them():
    def chosen(**flags):
        keys = short_keys(resolve("table_mlp", flags).to_dict())
        return [keys[k] for k in ("model.name", "optimizer.name", "optimizer.learning_rate")]

    assert chosen() == ["table_ensemble", "muon_adam", 0.03]
    assert chosen(**{"optimizer.name": "lion"}) == ["table_ensemble", "lion", 3e-3]
    assert chosen(**{"model.name": "mlp_regression"}) == ["mlp_regression", "adamw", 3e-3]
    first = ["mlp_ensemble", "adamw", 3e-3]
    assert chosen(**{"model.name": "mlp_ensemble"}) == first
    assert chosen(init_from=str(stored_runs.unpacked(stored_runs.FIRST) / "table_mlp")) == first


@pytest.mark.slow
@pytest.mark.draws_charts
def test_a_run_has_a_boosting_baseline_importances_and_intervals_of_any_level(shops, capsys):
    settings = {"model.hidden_sizes": (16,), "model.num_members": 2, "training_steps": 150}
    job, result = run_table("table_mlp", shops, "sales", **settings)
    run = str(job.folder.path)
    train, test = job.experiment.task.loaded.pooled, job.experiment.task.loaded.parts["test"]
    assert result["metrics"]["test/rmse"] < 0.5
    boosted = ensemble.HistGradientBoostingRegressor().fit(train.inputs, train.targets[:, 0])
    error = metrics.root_mean_squared_error(test.targets, boosted.predict(test.inputs).clip(-2))
    assert result["baselines"]["boosting"]["test/rmse"] == pytest.approx(error, rel=1e-4)

    # Shuffling a term of a sum costs twice its share of the variance: here 4 to 1, before the cut.
    assert list(result["importances"]) == ["shop", "size", "clerk <b>"]
    shop, size, clerk = result["importances"].values()
    assert 2.5 < shop / size < 6
    assert abs(clerk) < 0.02
    single.write(job.folder)
    assert "<td>clerk &lt;b&gt;</td>" in job.folder.report.read_text()

    model = haiku_models.load(run)
    rows = shops.iloc[test.rows]
    stored = pd.read_csv(job.folder.test_predictions)
    usual, half = model.predict(rows), model.predict(rows, level=0.5)
    np.testing.assert_allclose(usual.upper, stored.upper, atol=1e-5)
    assert (half.upper < usual.upper).all()
    assert usual.lower.min() == -2
    coverage = rows.sales.between(half.lower, half.upper).mean()
    assert 0.35 < coverage < 0.65
    rows.to_csv("new.csv", index=False)
    assert main(["evaluate", run, "new.csv", "--level=0.5", "--output=half.json"]) == 0
    assert json.loads(Path("half.json").read_text())["metrics"]["test/coverage"] == coverage
    assert main(["predict", run, "new.csv", "--level=0.5", "--output=half.csv"]) == 0
    np.testing.assert_allclose(pd.read_csv("half.csv").upper, half.upper, atol=1e-5)
    assert main(["predict", run, "new.csv", "--level=50"]) == 2
    assert "level: expected a share, such as 0.95, got 50.0" in capsys.readouterr().err

    assert main(["export", run, "--output=exported", "--level=0.5"]) == 0
    columns = json.loads(Path("exported/export.json").read_text())["columns"]
    codes = [pd.Index(own["values"]).get_indexer(rows[own["name"]]) for own in columns[:2]]
    program = jax.export.deserialize(bytearray(Path("exported/model.jax").read_bytes()))
    exported = program.call(np.column_stack([*codes, rows["size"]]).astype(np.float32))
    for name in ("prediction", "std", "lower", "upper"):
        np.testing.assert_allclose(exported[name][:, 0], half[name], atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "patience"),
    [
        ({}, 6),
        ({"data.path": "builtin:iris"}, None),
        ({"early_stopping_patience": 9}, 9),
        ({"regression_patience": None}, None),
        ({"training_steps": 400}, None),
        ({"validation_interval": 5}, None),
    ],
)
def test_only_a_regression_of_the_default_length_stops_once_it_overfits(settings, patience):
    experiment = jobs.prepare(resolve("table_mlp", settings)).experiment
    weights = experiment.weight_shapes()
    selection = experiment.trainer.selection
    stopped = []
    for count in range(20):  # The first validation is the best.
        selection.best = selection.after([Checkpoint(count, weights, {"loss": count})])
        stopped += [count] * selection.all_stopped
    assert min(stopped, default=None) == patience


@pytest.mark.slow
def test_a_run_that_stopped_early_goes_on_to_the_result_of_a_whole_run(caplog):
    def train(folder, **settings):
        small = {"model.hidden_sizes": (4,), "model.num_members": 2, "checkpoint_dir": folder}
        return hm.train("table_mlp", small | settings, devices=1)

    assert train("run", regression_patience=1)["last_step"] < 400
    assert train("run", regression_patience=1)["stopped_early"]
    assert "give --config.regression_patience=None" in caplog.text
    assert train("run", regression_patience=None) == train("whole", regression_patience=None)
