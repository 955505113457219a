"""dm-haiku's own modules, which nobody here wrote, raise no false alarm."""

import pytest

from haiku_cases import LAYERS, NETS, REAL_FAULTS
from haiku_models import battery

pytestmark = pytest.mark.slow

# One of each kind. benchmarks/battery.py has them all.
KINDS = ("Linear", "Conv2D", "MaxPool", "BatchNorm", "SpectralNorm")
KINDS += ("Embed", "MultiHeadAttention", "LSTM", "VectorQuantizerEMA")
CASES = {name: (LAYERS | NETS)[name] for name in KINDS}
ALWAYS = set(battery.PROPERTIES[:12])


@pytest.mark.parametrize("name", CASES)
def test_no_false_alarm(name):
    report = battery.check(CASES[name])
    assert report.ok, report
    assert set(report.passed) >= ALWAYS


@pytest.mark.parametrize("name", REAL_FAULTS)
def test_the_documented_faults_in_bfloat16_are_found(name):
    case, module, words = REAL_FAULTS[name]
    finding = battery.check(case, only="dtypes")["dtypes"].finding
    assert finding.module == module
    assert words in finding.detail
