import numpy as np
import pytest
from scipy import stats

from haiku_models.runs import intervals

RNG = np.random.default_rng(0)
FIRST, SECOND = RNG.normal(1, 1, 7), RNG.normal(0, 3, 12)


def test_a_mean_and_a_difference_have_scipys_intervals():
    assert intervals.mean(FIRST)[1:] == pytest.approx(
        stats.ttest_1samp(FIRST, 0).confidence_interval()
    )
    welch = stats.ttest_ind(FIRST, SECOND, equal_var=False).confidence_interval()
    assert intervals.difference(FIRST, SECOND)[1:] == pytest.approx(welch)
    assert intervals.difference([1, 1], [3, 3]) == (-2, -2, -2)
    assert np.isnan(intervals.mean([1.0]).lower)


def test_folds_have_a_wider_interval():
    plain, folds = (np.ptp(intervals.mean(FIRST, are_folds=flag)) for flag in (False, True))
    assert (folds / plain) ** 2 == pytest.approx(1 + 7 / 6)


def test_the_interquartile_mean_has_yuens_interval():
    found = intervals.interquartile_mean(FIRST, SECOND)
    theirs = stats.ttest_ind(FIRST, SECOND, equal_var=False, trim=0.25).confidence_interval()
    assert found.value == pytest.approx(
        stats.trim_mean(FIRST, 0.25) - stats.trim_mean(SECOND, 0.25)
    )
    assert found[1:] == pytest.approx(theirs)
    assert intervals.interquartile_mean([5.0] * 4) == (5, 5, 5)


@pytest.mark.parametrize("seeds", [2, 3, 5, 8])
def test_few_seeds_of_one_agent_seldom_differ_clearly(seeds):
    found = intervals.interquartile_mean(*np.random.default_rng(0).normal(size=(2, seeds, 2000)))
    assert np.mean((found.lower > 0) | (found.upper < 0)) < 0.07
