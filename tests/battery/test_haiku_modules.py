"""dm-haiku's own modules, which nobody here wrote, raise no false alarm."""

import haiku as hk
import numpy as np
import pytest

from haiku_cases import LAYERS, NETS, REAL_FAULTS
from haiku_models import battery, nets

pytestmark = pytest.mark.slow

# One of each kind. benchmarks/battery.py has them all.
KINDS = ("Conv2D", "BatchNorm", "Embed", "MultiHeadAttention", "LSTM", "VectorQuantizerEMA")
CASES = {name: (LAYERS | NETS)[name] for name in KINDS}
ALWAYS = set(battery.PROPERTIES[:14]) - {"state"}


@pytest.mark.usefixtures("quick_random_numbers")
@pytest.mark.parametrize("name", CASES)
def test_no_false_alarm(name):
    report = battery.check(CASES[name])
    assert report.ok, report
    assert set(report.passed) >= ALWAYS


@pytest.mark.usefixtures("quick_random_numbers")
@pytest.mark.parametrize("name", REAL_FAULTS)
def test_the_documented_faults_in_bfloat16_are_found(name):
    case, module, words = REAL_FAULTS[name]
    finding = battery.check(case, only="dtypes")["dtypes"].finding
    assert finding.module == module
    assert words in finding.detail


def after_a_layer(make_norm):
    return lambda x: hk.Linear(2)(make_norm()(hk.Linear(3)(x), True))


@pytest.mark.parametrize("spread", [1, 0.1, 0.01])
def test_at_a_mean_of_1000_haikus_batch_norm_loses_its_digits_and_ours_does_not(spread):
    x = (1000 + spread * np.random.default_rng(0).normal(size=(8, 3)),)
    theirs = battery.check(
        after_a_layer(lambda: hk.BatchNorm(True, True, 0.9)), x, only="precision"
    )
    assert theirs.failed == ["precision"]
    assert theirs["precision"].finding.module == "batch_norm"
    ours = battery.check(after_a_layer(nets.BatchNorm), x)
    assert ours.ok, ours
    assert ours["precision"].verdict == "passed"
