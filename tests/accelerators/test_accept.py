"""`./run.sh accept`, on the CPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from accept import checks
from accept.bench import Bench, FailedError, UnfinishedError
from accept.report import Outcome, Report
from support import ROOT, run, toy_config


@pytest.mark.slow
def test_every_kind_of_check_runs_and_is_reported():
    command = [
        sys.executable,
        "-m",
        "accept",
        "--models=gln",
        "--properties=numpy_inputs",
        "--output=out",
    ]
    variables = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    report = Path("out/report.md").read_text()
    for check in ("battery", "determinism", "kill and resume", "agreement", "donation"):
        assert f"| gln | {check}" in report
    assert "| gln | bare JAX loop | " in report
    assert "Everything passed" in report


def test_runs_that_differ_fail():
    for seed in (0, 1):
        run(toy_config(checkpoint_dir=f"run{seed}", random_seed=seed))
    shutil.copytree("run0", "copy")
    assert "same to the bit" in checks.same_bits(Path("run0"), Path("copy"))
    with pytest.raises(FailedError, match="differ, such as"):
        checks.same_bits(Path("run0"), Path("run1"))


@pytest.mark.parametrize("last", [1.001, float("nan")])
def test_losses_that_differ_fail(last):
    with pytest.raises(FailedError, match="over 1e-04"):
        checks.agreement([1.0] * 5, [1.0] * 4 + [last])


def test_a_process_that_fails_or_hangs_fails_the_report(tmp_path):
    with Path("log").open("w") as log, Bench(tmp_path, log, seconds=1) as bench:
        with pytest.raises(FailedError, match="the cause"):
            bench.start("sh", "-c", "echo the cause >&2; exit 1").finish()
        with pytest.raises(UnfinishedError, match="time limit"):
            bench.start("sleep", 100).finish()
    machine = {"versions": {}, "count": 1, "kind": "cpu", "cores": 2}
    report = Report(machine, {"gln": None}, [Outcome("gln", "donation", False, "a | b")])
    assert "**Failed:** donation of gln." in str(report)
    report.outcomes[0] = Outcome("gln", "donation", False, "", is_unfinished=True)
    assert report.failures
    assert "1 unfinished" in str(report)
    assert "Failed" not in str(report)
