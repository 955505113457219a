"""`./run.sh accept`, on the CPU."""

import re
import runpy
import shutil
import sys
import types
from pathlib import Path

import brax_race
import pytest

from accept import bench, checks, jobs, models
from accept.bench import Bench, FailedError, UnfinishedError
from accept.report import Outcome, Report
from haiku_models.config.resolve import resolve
from processes import Python
from support import run, toy_config

SCORES = ("table_mlp", 100, 104, 106), ("rl_sac", -140, -100, -170)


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


@pytest.fixture
def forked(monkeypatch):
    monkeypatch.setattr(bench, "subprocess", types.SimpleNamespace(Popen=Forked, PIPE=None))


@pytest.mark.slow
def test_every_section_runs_and_is_reported_as_it_goes(forked, monkeypatch, capsys):
    one_layer = models.Work("table_gln", {"model.output_sizes": 64})
    gln = models.MODELS["gln"]._replace(small=one_layer, on_cpu=one_layer)
    gln = gln._replace(variants={"harness, again": {"random_seed": 1}})
    short = one_layer._replace(settings=one_layer.settings | {"training_steps": 5})
    monkeypatch.setattr(jobs, "JOBS", {"table": jobs.Job(short, "test/rmse", 0)})
    drafts = []
    save = Report.save
    monkeypatch.setattr(Report, "save", lambda self: (save(self), drafts.append(str(self))))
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
    assert "| gln | harness, again | " in report
    assert re.search(r"kernels of gln\n\n.*\n.*\n\| `\w+` \| \d+ \| [\d.]+ \| \d+% \|", report)
    assert re.search(r"\| table \| score .* passed \| test/rmse [\d.]+ in \d+ s on the CPU", report)
    assert "Everything passed" in report
    assert all("results so far" in draft for draft in drafts[:-1])
    assert {draft.count("| passed |") for draft in drafts} == {*range(report.count("| passed") + 1)}


def test_the_settings_for_an_accelerator_are_valid():
    works = [job.work for job in jobs.JOBS.values()]
    for model in models.MODELS.values():
        large = model.large
        works += [
            large._replace(settings=large.settings | s) for s in ({}, *model.variants.values())
        ]
    assert all(resolve(*work).recipe == work.recipe for work in works)


@pytest.mark.parametrize(("name", "on_cpu", "near", "far"), SCORES)
def test_a_score_that_is_worse_than_the_cpus_fails(name, on_cpu, near, far):
    job = jobs.JOBS[name]
    verdicts = [jobs.is_as_good(job, score, on_cpu) for score in (near, far, float("nan"))]
    assert verdicts == [True, False, False]


@pytest.mark.slow
def test_the_race_with_brax_gives_both_curves(forked, monkeypatch, capsys):
    monkeypatch.setattr(brax_race, "BACKEND", "spring")
    monkeypatch.setattr(sys, "argv", ["race", "--tasks=inverted_pendulum", "--steps=2048"])
    brax_race.main()
    ours, theirs, verdict = capsys.readouterr().out.splitlines()
    assert re.match(r"inverted_pendulum, ours: .* s in all; [\d,]+ at \d+ s", ours)
    assert re.match(r"inverted_pendulum, Brax's: [\d,]+ steps a second", theirs)
    assert re.match(r"inverted_pendulum, to a return of [\d,]+: ours \d+ s; Brax's \d+ s", verdict)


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
    report = Report(Path("report.md"), machine, {}, [Outcome("gln", "donation", False, "a | b")])
    assert "**Failed:** donation of gln." in str(report)
    report.outcomes[0] = Outcome("gln", "donation", False, "", is_unfinished=True)
    assert report.failures
    assert "1 unfinished" in str(report)
    assert "Failed" not in str(report)
