import datetime
import io
import tempfile
from pathlib import Path

import jax
import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn import compose, model_selection, pipeline, preprocessing
from sklearn.utils import estimator_checks

import haiku_models
from haiku_models.estimators import Classifier, Regressor

pytestmark = pytest.mark.filterwarnings("ignore::haiku_models.findings.DataWarning")
SMALL = {"hidden_sizes": (16,), "num_members": 1, "training_steps": 100, "batch_size": 64}
# The checks fit some thirty shapes, and this compiles soonest.
LEAST = {
    "training_steps": 60,
    "batch_size": 33,  # which four devices do not share
    "learning_rate": 0.05,
    "overrides": {"model.name": "mlp_regression", "validation_interval": 60},
    "hidden_sizes": (),
}


@pytest.fixture
def compilations():
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "name"), [(Regressor, "mlp_regression"), (Classifier, "mlp_classification")]
)
def test_scikit_learns_own_checks(cls, name):
    estimator = cls(**LEAST | {"overrides": LEAST["overrides"] | {"model.name": name}})
    stochastic = {"check_sample_weight_equivalence_on_dense_data": "repeats change the batches"}
    results = estimator_checks.check_estimator(
        estimator, on_skip=None, expected_failed_checks=stochastic
    )
    passed = [result["check_name"] for result in results if result["status"] == "passed"]
    assert len(passed) > 45
    assert sum("sample_weight" in name for name in passed) >= 5


@pytest.mark.slow
def test_a_second_fit_compiles_nothing_and_still_learns_its_own_data(houses, compilations):
    inputs = houses.drop(columns=["id", "price"])
    first = Regressor(**SMALL).fit(inputs, houses.price)
    before = first.predict(inputs)
    first.predict(inputs[:1])  # A few rows have a separate program.
    assert compilations
    compilations.clear()
    other = inputs.assign(size=np.log(inputs["size"]))
    second = Regressor(**SMALL, random_state=1).fit(other, 5 - houses.price / 100)
    assert second.score(other, 5 - houses.price / 100) > 0.95
    second.predict_interval(other[:3], level=0.5)
    assert not compilations
    np.testing.assert_array_equal(first.predict(inputs), before)

    # With a folder it is an ordinary run, which shares no program.
    kept = Regressor(**SMALL, random_state=1, checkpoint_dir="run")
    kept.fit(other, 5 - houses.price / 100)
    np.testing.assert_array_equal(kept.predict_interval(other), second.predict_interval(other))
    from_folder = haiku_models.load("run").predict(other)
    np.testing.assert_allclose(from_folder.prediction, second.predict(other), rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_it_works_in_a_search_survives_joblib_and_leaves_no_file(houses, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    inputs = houses.drop(columns=["id", "price"]).set_axis(houses.index[::-1] + 7)
    scale = compose.make_column_transformer(
        (preprocessing.StandardScaler(), ["size"]), remainder="passthrough"
    )
    steps = pipeline.make_pipeline(scale, Regressor(**SMALL))  # It gets an array of objects.
    grid = {"regressor__learning_rate": np.array([1e-6, 0.02])}
    search = model_selection.GridSearchCV(steps, grid, cv=2).fit(inputs, houses.price)
    assert search.best_params_ == {"regressor__learning_rate": 0.02}
    assert search.best_score_ > 0.95
    joblib.dump(search, file := io.BytesIO())
    file.seek(0)
    np.testing.assert_array_equal(joblib.load(file).predict(inputs), search.predict(inputs))
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_frames_types_are_believed_and_its_labels_come_back():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "id": np.arange(200),  # In a file, this would be left out.
            "y0": pd.Categorical(rng.choice([10, 20, 30, None], 200)),
            "a, b": pd.array(rng.choice([1, 2, None], 200), "Int64"),
            "when": [datetime.date(2024, 1, int(day)) for day in rng.integers(1, 29, 200)],
        }
    )
    labels = np.where(frame.id > 100, "NA", np.where(frame.y0 == 20, " late", "-"))
    model = Classifier(**SMALL).fit(frame, labels)
    assert model.score(frame, labels) > 0.95
    np.testing.assert_array_equal(model.classes_, [" late", "-", "NA"])
    kinds = {own["name"]: own["kind"] for own in model.model_.preprocessing["features"]}
    assert kinds == {"id": "number", "y0": "category", "a, b": "number", "when": "date"}
    with pytest.raises(ValueError, match="X, row 1, column id: expected a number, got 'soon'"):
        model.predict(frame[:2].assign(id=[3, "soon"]))


def test_a_setting_that_is_given_twice_or_does_not_exist_is_named(houses):
    given = houses[["size"]], houses.price
    with pytest.raises(ValueError, match=r"epochs and overrides\['epochs'\] are one setting"):
        Regressor(epochs=1, overrides={"epochs": 2}).fit(*given)
    with pytest.raises(ValueError, match=r"Did you mean --config\.ema_decay"):
        Regressor(overrides={"ema_decoy": 0.5}).fit(*given)
