"""dm-haiku's own modules, which nobody here wrote, raise no false alarm."""

import pytest

from haiku_cases import LAYERS, NETS, REAL_FAULTS
from haiku_models import battery

pytestmark = pytest.mark.slow

# benchmarks/battery.py has them all: the nets that take minutes, and layers much like these.
ALIKE = ("Bias", "MLP", "Sequential", "Conv1D", "Conv3D", "Conv1DTranspose", "DepthwiseConv2D")
CASES = {name: case for name, case in LAYERS.items() if name not in ALIKE}
CASES |= {name: NETS[name] for name in ("LSTM", "VectorQuantizerEMA")}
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
