import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haiku_models.data import splits

TENTHS = (0.1, 0.1)


@given(st.integers(10, 500), st.integers(1, 500), st.integers(0, 1000))
def test_a_row_keeps_its_part_when_rows_are_appended(count, more, seed):
    longer = splits.at_random(count + more, TENTHS, seed)
    np.testing.assert_array_equal(longer[:count], splits.at_random(count, TENTHS, seed))


@given(st.integers(3, 12), st.integers(0, 1000))
def test_no_part_of_a_tiny_table_is_empty(count, seed):
    assert set(splits.at_random(count, TENTHS, seed)) == {0, 1, 2}


def test_sizes_follow_the_fractions_and_rows_follow_the_seed():
    assert np.bincount(splits.at_random(1000, (0.2, 0.1), 0)).tolist() == [700, 200, 100]
    shares = np.bincount(splits.at_random(100_000, (0.03, 0.15), 0)) / 100_000
    assert shares == pytest.approx([0.82, 0.03, 0.15], abs=0.002)
    assert (splits.at_random(100, TENTHS, 0) != splits.at_random(100, TENTHS, 1)).any()
    assert splits.TEST not in splits.at_random(100, (0.1, 0), 0)


@given(st.lists(st.integers(0, 40), min_size=30, max_size=200))
def test_by_time_the_parts_follow_one_another(times):
    times = np.array(times)
    parts = splits.by_time(times, TENTHS)
    assert (np.diff(parts[times.argsort()]) >= 0).all()
    assert all(len(set(parts[times == time])) == 1 for time in times)
    assert np.sum(parts == splits.TEST) >= round(0.1 * len(times))


def test_folds_test_each_group_once_and_are_balanced():
    groups = np.repeat(np.arange(60), np.arange(60) % 7 + 1)
    parts = np.array([splits.Fold(k, 5, 0.2, seed=0).by_group(groups) for k in range(5)])
    assert ((parts == splits.TEST).sum(axis=0) == 1).all()
    assert np.ptp((parts == splits.TEST).sum(axis=1)) <= 1
    assert all(len({*zip(groups, own, strict=True)}) == 60 and len({*own}) == 3 for own in parts)


def test_folds_by_time_never_train_on_the_future():
    times = np.random.default_rng(0).integers(0, 50, 400)
    parts = np.array([splits.Fold(k, 3, 0.2, seed=0).by_time(times) for k in range(3)])
    for own in parts:
        train, validation, test = (times[own == part] for part in range(3))
        assert train.max() < validation.min() <= validation.max() < test.min()
    assert (parts == splits.TEST).sum(axis=1) == pytest.approx([100] * 3, abs=15)
    assert (parts == splits.TEST).sum(axis=0).max() == 1
