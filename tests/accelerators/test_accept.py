"""`./run.sh accept`, on the CPU."""

import runpy
import shutil
import sys
import types
from pathlib import Path

import pytest

from accept import bench, checks, models
from accept.bench import Bench, FailedError, UnfinishedError
from accept.report import Outcome, Report
from processes import Python
from support import run, toy_config


class Forked:
    """What the bench needs of a `Popen`, for a process that need not import everything again."""

    def __init__(self, words, cwd, env, stdin, stdout, stderr):
        words = ["--seconds=0.2" if word.startswith("--seconds=") else word for word in words]
        outputs = stdout.name, stderr.name
        self._process = Python(*words[1:], folder=cwd, outputs=outputs, **env).process
        self.kill = self._process.kill
        self.communicate = self._process.join

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)


@pytest.mark.slow
def test_every_kind_of_check_runs_and_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(bench, "subprocess", types.SimpleNamespace(Popen=Forked, PIPE=None))
    one_layer = models.Work("table_gln", {"model.output_sizes": 64})
    gln = models.MODELS["gln"]._replace(small=one_layer, on_cpu=one_layer)
    monkeypatch.setitem(models.MODELS, "gln", gln)
    flags = ["--models=gln", "--properties=numpy_inputs", "--output=out"]
    monkeypatch.setattr(sys, "argv", ["accept", *flags])
    with pytest.raises(SystemExit) as ended:
        runpy.run_module("accept", run_name="__main__")
    assert ended.value.code == 0, capsys.readouterr()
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
    with Path("log").open("w") as log, Bench(tmp_path, log, seconds=1) as real:
        with pytest.raises(FailedError, match="the cause"):
            real.start("sh", "-c", "echo the cause >&2; exit 1").finish()
        with pytest.raises(UnfinishedError, match="time limit"):
            real.start("sleep", 100).finish()
    machine = {"versions": {}, "count": 1, "kind": "cpu", "cores": 2}
    report = Report(machine, {"gln": None}, [Outcome("gln", "donation", False, "a | b")])
    assert "**Failed:** donation of gln." in str(report)
    report.outcomes[0] = Outcome("gln", "donation", False, "", is_unfinished=True)
    assert report.failures
    assert "1 unfinished" in str(report)
    assert "Failed" not in str(report)
