"""Every row both trains and validates, and no member is validated on a row that it learnt from."""

import jax
import numpy as np
import pandas as pd
import pytest
from table_runs import numbers, prepared, train

from haiku_models.experiments.table_mlp import TableMLP
from haiku_models.tasks import cross_fitting
from haiku_models.tasks.heads.regression import Gaussians
from support import advance


def noise(count=400):
    frame, rng = numbers(count, "abcdefgh")
    return frame.assign(y=rng.normal(size=count))


class OwnLoss(TableMLP):
    def loss(self, outputs, batch):
        return ((outputs[..., :1] - batch["targets"][:, None]) ** 2).mean(axis=1)


class OwnValidation(TableMLP):
    def validate(self, weights):
        return super().validate(weights)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [TableMLP, OwnLoss])
def test_a_members_weights_do_not_depend_on_the_targets_that_it_holds_out(cls):
    def weights(change):
        experiment = prepared(noise(), cls, optimizer__clip_norm=None)
        experiment.data["targets"][experiment.data["held_out"][:, 0]] += change
        return advance(experiment, 20).trainer.weights()[0].params

    pairs = list(zip(*(jax.tree.leaves(weights(change)) for change in (0, 5)), strict=True))
    stacked = [(a, b) for a, b in pairs if len(a) == 2]
    assert all((a[0] == b[0]).all() for a, b in stacked)
    assert all((a[1] != b[1]).any() for a, b in stacked)


def test_each_row_has_a_holder_and_a_group_has_one_holder():
    frame = noise(2000).assign(site=np.arange(2000) // 10)
    experiment = prepared(frame, model__num_members=8, data__group="site")
    loaded = experiment.task.loaded
    held_out = pd.DataFrame(experiment.data["held_out"], frame.site[loaded.pooled.rows])
    assert len(held_out) == 2000 - len(loaded.parts["test"])
    assert not {*loaded.pooled.rows} & {*loaded.parts["test"].rows}
    assert set(held_out.sum(axis=1)) == {1, 2}
    assert (held_out.groupby("site").nunique() == 1).all(axis=None)
    assert held_out.mean().between(0.08, 0.25).all()


def test_in_a_series_two_members_hold_out_the_latest_rows_and_the_rest_learn_from_them():
    frame = noise().assign(day=np.arange(400) // 2)
    experiment = prepared(frame, model__num_members=8, data__time="day")
    days = frame.day[experiment.task.loaded.pooled.rows].to_numpy()
    expected = (days >= 160)[:, None] & (np.arange(8) < 2)[None]
    np.testing.assert_array_equal(experiment.data["held_out"], expected)


@pytest.mark.parametrize(
    "keys",
    [
        {"cross_fit": False},
        {"data__validation_fraction": 0.2},
        {"data__validation_path": "other.csv"},
        {"model__num_members": 1},
        {"cls": OwnValidation},
    ],
)
def test_the_validation_part_is_held_out_where_that_is_asked_for_or_needed(keys):
    noise(500)[400:].to_csv("other.csv", index=False)
    experiment = prepared(noise(), **keys)
    assert "held_out" not in experiment.data
    assert len(experiment.data["inputs"]) == len(experiment.task.loaded.parts["train"])


@pytest.mark.slow
def test_validation_does_not_flatter_a_model_that_has_memorised_noise():
    keys = {"model__num_members": 8, "model__hidden_sizes": [32], "input_penalty": None}
    result = train(noise(600), best_model_eval_metric="", data__test_fraction=0.5, **keys)
    scores = result["metrics"]
    assert scores["validation/count"] == 600 - scores["test/count"]
    assert scores["validation/rmse"] > scores["test/rmse"] > 1.05
    assert scores["test/coverage"] == pytest.approx(0.9, abs=0.05)
    assert max(result["importances"].values()) < 0.2
    later = {
        "init_from": "run",
        "data__test_fraction": 0.5,
        "data__validation_fraction": 0.2,
    } | keys
    first, second = (
        dict(zip(each.task.loaded.pooled.rows, map(tuple, each.data["held_out"]), strict=True))
        for each in (
            prepared(noise(600), data__test_fraction=0.5, **keys),
            prepared(noise(600), **later),
        )
    )
    assert first == second


def test_one_members_errors_are_scaled_to_those_of_the_ensemble():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(40_000, 1))
    members = 0.5 * rng.normal(size=(40_000, 8))
    inputs = np.column_stack([members, np.zeros(40_000), np.arange(40_000) % 2])

    def mixture(means):
        return Gaussians(means.mean(axis=1)[:, None], 1 + means.var(axis=1)[:, None])

    def predict(rows):
        return mixture(np.take_along_axis(rows, rows[:, -2:].astype(int), axis=1))

    def size(predicted):
        return np.mean(np.abs(truth - predicted.mean) / np.sqrt(predicted.variance))

    found = size(cross_fitting.as_of_all_members(predict, inputs, truth, 8))
    assert found == pytest.approx(size(mixture(members)), rel=0.02)
    assert found < 0.9 * size(mixture(members[:, :1]))
