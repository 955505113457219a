"""Reports, wrong declarations, and the battery in a user's own test suite."""

import re
from pathlib import Path

import haiku as hk
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from broken_cases import REAL, ROWS, SEQUENCES, between
from haiku_models import battery
from haiku_models.battery import Causality, Padding, tolerance
from haiku_models.errors import UsageError
from support import environment, python


def same(x, *rest):
    return x


def test_a_failed_report_is_false_and_reads_as_a_table():
    case = between(
        lambda x: x + np.ones(3, x.dtype), skip={"jit": "it is slow"}, strict=["rank_promotion"]
    )
    report = battery.check(case, only=["padding", "rank_promotion", "jit", "tracer_leaks"])
    assert not report
    assert (report.ok, report.failed, report.passed) == (
        False,
        ["rank_promotion"],
        ["tracer_leaks"],
    )
    assert re.findall(r"^(\w+) +(passed|FAILED|skipped) ", str(report), re.MULTILINE) == [
        ("jit", "skipped"),
        ("tracer_leaks", "passed"),
        ("rank_promotion", "FAILED"),
        ("padding", "skipped"),
    ]
    assert "it is slow" in str(report)
    assert str(report).endswith("1 passed, 1 failed (rank_promotion), 2 skipped.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((same, ROWS), {}, r"as `\(x,\)`"),
        ((hk.transform(same), (ROWS,)), {}, "untransformed"),
        ((hk.Linear, (ROWS,)), {}, "the class Linear"),
        ((same, (ROWS,)), {"only": ["gradient"]}, "Did you mean 'gradients'"),
        ((same, (ROWS,)), {"is_training": True}, "functools.partial"),
        ((same, (ROWS,)), {"only": []}, "got none"),
        ((same, (ROWS,)), {"skip": {"dtype": "why"}}, "Did you mean 'dtypes'"),
        ((same, (ROWS,)), {"skip": ["dtypes"]}, "a reason"),
        ((same, (ROWS,)), {"strict": "dtypes"}, "a list of properties"),
        ((same, (ROWS,)), {"strict": ["dtype"]}, "Did you mean 'dtypes'"),
        ((same, (ROWS,)), {"causality": True}, r"battery.Causality\(...\)"),
        ((same, (ROWS,)), {"causality": Causality(2)}, r"an axis of float32\[4, 3\], got 2"),
        ((same, (ROWS,)), {"causality": Causality(1, 0)}, "the inputs' size, 3"),
        ((same, (ROWS,)), {"causality": Causality((1, 1))}, "a tree that fits"),
        ((same, (ROWS, REAL)), {"batch_independence": True}, "in one size"),
        ((same, (ROWS[:1],)), {"batch_independence": True}, "2 or more"),
        ((same, (REAL.T,)), {"data_parallel": True}, "an even number"),
        ((same, (ROWS,)), {"padding": Padding((ROWS,))}, "is equal to"),
        ((same, (ROWS,)), {"padding": Padding((SEQUENCES,))}, "as large or larger"),
        ((lambda x: hk.Linear(50_000_000)(x), (ROWS,)), {}, "200,000,012 numbers"),
    ],
)
def test_a_wrong_case_is_refused(arguments, options, message):
    with pytest.raises(UsageError, match=message):
        battery.check(*arguments, **options)


@hypothesis.given(st.integers(-30, 30), st.sampled_from([np.float32, np.float64]))
def test_the_tolerance_follows_scale_and_dtype(exponent, dtype):
    values = (np.linspace(-1, 1, 7) * 10.0**exponent).astype(dtype)
    relative, eps = tolerance.resolution([dtype]), np.finfo(dtype).eps
    assert tolerance.gap(values, values * (1 + 8 * eps), relative) is None
    assert tolerance.gap(values, values * (1 + 200 * eps), relative) is not None


def test_a_gap_is_excused_only_as_far_as_nudges_move_the_array():
    values = np.ones(3, np.float32)
    assert tolerance.gap(values, values + 0.03, 1e-6, [values + 0.01]) is None
    assert tolerance.gap(values, values + 0.05, 1e-6, [values + 0.01]) is not None
    assert "nan instead of 1" in tolerance.gap(values, values * np.nan, 1e-6, [values + 9]).text


@pytest.mark.slow
def test_a_users_suite_gets_a_test_for_each_property():
    Path("test_mine.py").write_text(
        "from broken_cases import BROKEN\n"
        "from haiku_models import battery\n"
        "test_mine = battery.as_tests(BROKEN['tracer_leaks', 'a global list'][0]())\n"
    )
    path = environment()["PYTHONPATH"]
    settings = environment() | {"PYTHONPATH": f"{path}/battery", "JAX_NUM_CPU_DEVICES": "1"}
    output = python("-m", "pytest", "-rfs", "test_mine.py", env=settings).stdout
    assert "1 failed, 11 passed, 6 skipped" in output
    assert "test_mine[tracer_leaks]" in output
    assert "module: culprit" in output
    assert "JAX has only one device" in output
