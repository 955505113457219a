import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from haiku_models.data.tables.targets import ClassTarget, NumberTargets
from haiku_models.tasks.heads.classification import Classification
from haiku_models.tasks.heads.regression import Gaussians, Regression


def regression(truth, transform="none"):
    names = ["a", "b"][: truth.shape[1]]
    target = NumberTargets(names, transform, (0.0, 1.0)).fit(truth, "standard")
    return target, Regression(target)


def test_metrics_are_in_each_targets_own_units():
    rng = np.random.default_rng(0)
    truth = rng.normal([100, 0], [20, 0.1], (200, 2))
    mean, std = truth + rng.normal(0, [5, 0.05], (200, 2)), np.array([4, 0.06])
    target, task = regression(truth)
    predicted = Gaussians(target.encode(mean), np.tile((std / target.scale) ** 2, (200, 1)))
    scores, columns = task.score(predicted, truth), task.columns(predicted)
    normal = stats.norm(mean[:, 0], 4)
    lower, upper = normal.interval(0.9)
    assert scores["rmse_a"] == pytest.approx(
        metrics.root_mean_squared_error(truth[:, 0], mean[:, 0])
    )
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(truth, mean))
    assert scores["loss"] == pytest.approx(1 - metrics.r2_score(truth, mean))
    assert scores["nll_a"] == pytest.approx(-normal.logpdf(truth[:, 0]).mean())
    assert scores["coverage_a"] == np.mean((lower <= truth[:, 0]) & (truth[:, 0] <= upper))
    np.testing.assert_allclose([columns["lower_a"], columns["upper_a"]], [lower, upper])
    np.testing.assert_allclose(columns["std_b"], 0.06)


def test_under_the_log_transform_predictions_are_log_normal():
    truth = np.random.default_rng(0).lognormal(2, 0.5, (50, 1))
    target, task = regression(truth, "log")
    mean = np.full((50, 1), np.exp(2.1))
    predicted = Gaussians(target.encode(mean), np.full((50, 1), (0.4 / target.scale[0]) ** 2))
    expected, columns = stats.lognorm(0.4, scale=np.exp(2.1)), task.columns(predicted)
    assert task.score(predicted, truth)["nll"] == pytest.approx(-expected.logpdf(truth).mean())
    assert [columns[name][0] for name in ("prediction", "std", "lower", "upper")] == pytest.approx(
        [expected.median(), expected.std(), *expected.interval(0.9)]
    )


def test_calibration_on_few_rows_covers_90_percent_of_an_overconfident_models_errors():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        truth = rng.standard_t(3, (229, 1))
        target, task = regression(truth)
        few, many = (
            Gaussians(target.encode(np.zeros((n, 1))), np.full((n, 1), 0.01)) for n in (29, 200)
        )
        calibrated = task.calibrate(many, task.validate(few, truth[:29]))
        covered.append([task.score(p, truth[29:])["coverage"] for p in (many, calibrated)])
    before, after = np.mean(covered, axis=0)
    assert before < 0.3
    assert after == pytest.approx(0.9, abs=0.009)  # three standard errors


def test_classification_metrics_equal_scikit_learns():
    rng = np.random.default_rng(0)
    predicted, truth = rng.dirichlet([1, 1], 100), rng.integers(0, 2, 100)
    task = Classification(ClassTarget(["y"], ["no", "yes"]))
    scores = task.score(predicted, truth)
    assert scores["accuracy"] == metrics.accuracy_score(truth, predicted[:, 1] > 0.5)
    assert scores["nll"] == pytest.approx(metrics.log_loss(truth, predicted))
    assert scores["roc_auc"] == pytest.approx(
        stats.mannwhitneyu(*(predicted[truth == k, 1] for k in (1, 0))).statistic
        / np.prod(np.bincount(truth))
    )
    assert task.score(np.array([[0.0, 1.0]]), np.array([-1]))["accuracy"] == 0
