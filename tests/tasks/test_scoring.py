import jax
import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from haiku_models.data.tables.targets import ClassTarget, NumberTargets
from haiku_models.tasks.heads.classification import Classification
from haiku_models.tasks.heads.intervals import Shape
from haiku_models.tasks.heads.losses import RegressionLoss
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
    predicted = task.calibrate(predicted, {"interval_scale_a": 1, "interval_scale_b": 1})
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
    predicted = task.calibrate(predicted, {"interval_scale": 1})
    expected, columns = stats.lognorm(0.4, scale=np.exp(2.1)), task.columns(predicted)
    assert task.score(predicted, truth)["nll"] == pytest.approx(-expected.logpdf(truth).mean())
    assert [columns[name][0] for name in ("prediction", "std", "lower", "upper")] == pytest.approx(
        [expected.median(), expected.std(), *expected.interval(0.9)]
    )


@pytest.mark.slow
def test_calibration_on_few_rows_covers_90_percent_of_an_overconfident_models_errors():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        truth = rng.standard_t(3, (229, 1))
        target, task = regression(truth)
        few, many = (
            Gaussians(target.encode(np.zeros((n, 1))), np.full((n, 1), 0.01)) for n in (29, 200)
        )
        scaled = task.validate(few, truth[:29])
        fits = {"interval_scale": 1}, scaled, scaled | task.calibration(few, truth[:29])
        covered.append([task.score(task.calibrate(many, f), truth[29:])["coverage"] for f in fits])
    before, *after = np.mean(covered, axis=0)
    assert before < 0.3
    assert after == pytest.approx([0.9, 0.9], abs=0.009)  # three standard errors


def skewed(rng, count):
    """Predictions, and errors that are skewed and grow with them, unknown to the model."""
    mean = rng.uniform(0, 1, count)
    return mean, (0.3 + mean) * (rng.exponential(size=count) - 1)


@pytest.mark.slow
@pytest.mark.parametrize("level", [0.5, 0.9, 0.99])
def test_a_shape_holds_its_level_on_new_rows(level):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(60):
        shape = Shape.fit(*skewed(rng, 300))
        mean, errors = skewed(rng, 2000)
        lower, upper = shape.ends(mean, 1.0, level)
        covered.append(np.mean((lower <= mean + errors) & (mean + errors <= upper)))
    assert np.mean(covered) == pytest.approx(level, abs=3 * stats.sem(covered))


def test_a_shape_is_skewed_and_holds_in_each_fifth_where_a_normal_interval_does_not():
    rng = np.random.default_rng(0)
    known, errors = skewed(rng, 2000)
    normal = Shape.normal(np.quantile(np.abs(errors), 0.9) / stats.norm.ppf(0.95))
    shapes = normal, Shape.fit(known, errors)
    mean, errors = skewed(rng, 20_000)
    least, widths = [], []
    for shape in shapes:
        lower, upper = shape.ends(mean, 1.0, 0.9)
        covered = (lower <= mean + errors) & (mean + errors <= upper)
        least.append(min(map(np.mean, np.array_split(covered[mean.argsort()], 5))))
        widths.append(np.mean(upper - lower))
    assert least[0] < 0.8
    assert least[1] > 0.85
    assert widths[1] < widths[0]
    assert np.mean(upper - mean) > 1.2 * np.mean(mean - lower)


def test_intervals_widen_with_their_level_even_past_what_validation_shows():
    shape = Shape.fit(*skewed(np.random.default_rng(0), 20))
    uppers = [shape.ends(np.zeros(1), 1.0, level)[1][0] for level in (0.01, 0.9, 0.96, 0.9999)]
    assert 0 < uppers[0] < uppers[1] < uppers[2] < uppers[3] < np.inf


def test_predictions_stay_within_a_limit_that_many_rows_sit_at_and_no_other():
    truth = np.maximum(np.random.default_rng(0).normal(1, 1, (200, 1)), 0)
    target = regression(truth)[0].with_limits(truth)
    assert target.limits == [[0.0, None]]
    task = Regression(target)
    predicted = Gaussians(target.encode(np.array([[-3.0], [50.0]])), np.full((2, 1), 0.01))
    calibrated = task.calibrate(predicted, {"interval_scale": 1})
    columns = task.columns(calibrated)
    assert columns["prediction"] == pytest.approx([0, 50])
    assert columns["lower"][0] == 0 < columns["upper"][0]
    assert task.score(calibrated, np.array([[0.0], [50.0]]))["coverage"] == 1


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


def test_rows_that_are_sure_at_a_limit_do_not_use_up_the_coverage_of_the_others():
    rng = np.random.default_rng(0)
    mean = np.where(np.arange(4000) % 4, -1.0, 10.0)[:, None]
    truth = np.where(mean > 0, rng.normal(mean), 0)
    target = regression(truth)[0].with_limits(truth)
    task = Regression(target)
    predicted = Gaussians(target.encode(mean), np.ones_like(mean))
    fitted = task.validate(predicted, truth) | task.calibration(predicted, truth)
    columns = task.columns(task.calibrate(predicted, fitted))
    covered = np.diff(stats.norm(10).cdf([columns["lower"][0], columns["upper"][0]]))
    assert covered == pytest.approx([0.9], abs=0.03)  # three standard errors


def test_the_laplace_loss_rests_at_the_median_and_the_mean_absolute_deviation():
    truth = np.random.default_rng(0).exponential(2, (201, 1)).astype("f")
    head = Regression(regression(truth)[0], RegressionLoss("laplace"))
    median = np.median(truth)
    deviation = np.abs(truth - median).mean()

    def loss(mean, std):
        raw = jax.numpy.log(jax.numpy.expm1(std - 1e-3))
        outputs = jax.numpy.tile(jax.numpy.array([mean, raw]), (201, 1))
        return head.loss(outputs, {"targets": truth}).mean()

    measure = jax.jit(jax.value_and_grad(loss, (0, 1)))
    value, grads = measure(median, np.sqrt(2) * deviation)
    assert value == pytest.approx(deviation)
    np.testing.assert_allclose(grads, 0, atol=1.01 / 201)  # The median's own row has a slope.
    assert min(measure(truth.mean(), 3 * deviation)[1]) > 0.05


def test_intervals_follow_errors_that_grow_thirtyfold_where_the_model_gives_no_variance():
    rng = np.random.default_rng(0)
    new = np.linspace(0, 1, 1000)
    errors = stats.norm(new, 30**new)
    covered = []
    for mean in rng.uniform(size=(10, 800)):
        shape = Shape.fit(mean, rng.normal(size=800) * 30**mean)
        lower, upper = shape.ends(new, np.ones(1000), 0.9)
        covered.append(errors.cdf(upper) - errors.cdf(lower))
    fifths = np.reshape(covered, (10, 5, -1)).mean(axis=(0, 2))
    np.testing.assert_allclose(fifths, 0.9, atol=0.025)  # Three standard errors of 1,600 rows.
