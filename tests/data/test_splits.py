import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haiku_models.data import hashing, splits
from haiku_models.data.splits import Fold, Units

TENTHS = (0.1, 0.1)


def units(labels):
    return Units(hashing.mixed(np.asarray(labels)))


@given(st.integers(600, 2000), st.integers(1, 500), st.integers(0, 1000))
def test_a_row_keeps_its_part_when_rows_are_added_anywhere(count, more, seed):
    order = np.random.default_rng(seed).permutation(count + more)
    longer = units(order).parts(TENTHS, seed)[order.argsort()]
    np.testing.assert_array_equal(longer[:count], units(range(count)).parts(TENTHS, seed))


@given(st.integers(20, 600), st.integers(1, 500), st.integers(0, 1000))
def test_when_a_small_table_grows_no_training_row_is_tested(count, more, seed):
    was_trained = units(range(count)).parts(TENTHS, seed) == splits.TRAIN
    assert splits.TEST not in units(range(count + more)).parts(TENTHS, seed)[:count][was_trained]


@given(st.integers(3, 200), st.integers(0, 1000))
def test_every_part_of_a_small_table_is_near_its_size(count, seed):
    sizes = np.bincount(units(range(count)).parts(TENTHS, seed), minlength=3)
    assert sizes.min() >= max(min(round(count / 10), 4), 1)
    assert np.abs(sizes[1:] - count / 10).max() <= count / 20 + 1


def test_sizes_follow_the_fractions_and_rows_follow_the_seed():
    shares = np.bincount(units(range(100_000)).parts((0.03, 0.15), 0)) / 100_000
    assert shares == pytest.approx([0.82, 0.03, 0.15], abs=0.002)
    hundred = units(range(100))
    assert (hundred.parts(TENTHS, 0) != hundred.parts(TENTHS, 1)).any()
    assert splits.TEST not in hundred.parts((0.1, 0), 0)


def test_a_unit_that_would_swamp_a_held_out_part_is_trained_on():
    swamped = units([0] * 200 + [*range(1, 300)])
    assert {swamped.parts(TENTHS, seed)[0] for seed in range(30)} == {splits.TRAIN}


def test_hashes_never_change():
    """A stored run finds its split by them."""
    cells = [hashing.of_texts(["Köln", ""]), hashing.of_numbers(np.array([0.1, np.nan]))]
    assert hashing.mixed(hashing.of_rows(cells, 2), 7).tolist() == [
        16582040587806953762,
        15405936073813648029,
    ]


@given(st.lists(st.integers(0, 40), min_size=30, max_size=200))
def test_by_time_the_parts_follow_one_another(times):
    times = np.array(times)
    parts = splits.by_time(times, TENTHS)
    assert (np.diff(parts[times.argsort()]) >= 0).all()
    assert all(len(set(parts[times == time])) == 1 for time in times)
    assert np.sum(parts == splits.TEST) >= round(0.1 * len(times))


def test_folds_test_each_group_once_and_are_balanced():
    groups = np.repeat(np.arange(60), np.arange(60) % 7 + 1)
    parts = np.array([units(groups).parts((0.2, 0.1), 0, Fold(k, 5)) for k in range(5)])
    assert ((parts == splits.TEST).sum(axis=0) == 1).all()
    assert np.ptp((parts == splits.TEST).sum(axis=1)) <= 1
    assert all(len({*zip(groups, own, strict=True)}) == 60 and len({*own}) == 3 for own in parts)


def test_folds_by_time_never_train_on_the_future():
    times = np.random.default_rng(0).integers(0, 50, 400)
    in_time = Units(np.arange(400), times)
    parts = np.array([in_time.parts((0.2, 0.1), 0, Fold(k, 3)) for k in range(3)])
    for own in parts:
        train, validation, test = (times[own == part] for part in range(3))
        assert train.max() < validation.min() <= validation.max() < test.min()
    assert (parts == splits.TEST).sum(axis=1) == pytest.approx([100] * 3, abs=15)
    assert (parts == splits.TEST).sum(axis=0).max() == 1
