import csv
from pathlib import Path

import numpy as np
import pytest

from columns import predicted_columns
from haiku_models.config.resolve import resolve
from haiku_models.errors import UsageError
from haiku_models.launch import job, predictor
from haiku_models.nets.resnet import stochastic
from haiku_models.reports import illustrations
from haiku_models.tasks.heads import classification
from pictures import class_folders
from support import advance, assert_close, run, shared_state


def config(**overrides):
    settings = {"data.path": "set", "training_steps": 40, "batch_size": 16, "checkpoint_dir": "run"}
    settings |= {"model.blocks_per_group": (1,), "model.channels_per_group": (4,)}
    settings |= {"context.every": 4, "num_samples": 3}
    return resolve("image_fsvi", settings | {k.replace("__", "."): v for k, v in overrides.items()})


def test_calibration_error_by_hand():
    confidence, is_right = np.array([0.9, 0.91, 0.5, 0.5]), np.array([True, False, True, False])
    assert classification.calibration_error(confidence, is_right) == pytest.approx(0.405 / 2)


@pytest.mark.slow
@pytest.mark.draws_charts
def test_it_is_less_sure_of_an_unseen_class_and_the_same_on_four_devices():
    class_folders("set", 150)
    options = {"data__classes": "blue,green", "model__dropout": True, "model__dropout_rate": 0.1}
    prepared, result = run(config(**options))
    metrics = result["metrics"]
    assert metrics["test/accuracy"] == 1
    assert metrics["test/entropy_unseen"] > metrics["test/entropy"]
    shown = prepared.experiment.illustrations(predictor.open_run("run")[1])
    assert [*map(sum, shown["entropies"]["counts"].values())] == [
        metrics["test/count"],
        len(prepared.experiment.task.loaded.unseen),
    ]
    assert "<svg" in illustrations.sections(shown)

    found = predicted_columns("run", "set")
    p = np.array(found["probability"])
    np.testing.assert_allclose(found["entropy"], -p * np.log(p) - (1 - p) * np.log1p(-p), 1e-3)
    by_id = dict(zip(found["id"], p, strict=True))
    for row in csv.DictReader(Path("run/test_predictions.csv").read_text().splitlines()):
        assert by_id[row["id"]] == pytest.approx(float(row["probability"]), rel=1e-5)

    four = advance(job.prepare(config(**options), None, 4).experiment, 40)
    assert_close(shared_state(four).weights, shared_state(prepared.experiment).weights)


@pytest.mark.slow
def test_the_full_form_adds_the_divergence_of_every_weight_once_an_epoch():
    class_folders("set", 60)
    experiment = job.prepare(config(model__linear_model=False, kl_scale=0.5)).experiment
    weights = [
        stochastic.Gaussian(own[f"{name}_mu"], own[f"{name}_logvar"])
        for own in shared_state(advance(experiment, 1)).weights.params.values()
        for name in "wb"
        if f"{name}_mu" in own
    ]
    with experiment.precision.scope():
        experiment.trainer.program.run(1, 2, 1)
    metrics = {
        name: float(value[0]) for name, value in experiment.trainer.program.metrics()[0].items()
    }
    whole = float(stochastic.weight_space_kl(weights, 1.0))
    assert metrics["kl"] == pytest.approx(whole / experiment.batches.size, rel=1e-5)
    assert metrics["loss"] == pytest.approx(metrics["nll"] + metrics["kl"] / 2, rel=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"context__every": 5}, "a divisor of the 4 images"),
        ({"data__classes": "blue,grene"}, "green"),
        ({"num_samples": 0}, "num_samples"),
    ],
)
def test_wrong_settings_are_refused(overrides, message):
    class_folders("set")
    with pytest.raises(UsageError, match=message):
        job.prepare(config(**overrides))
