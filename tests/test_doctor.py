"""`doctor`, on this installation and on made-up ones."""

import os
import re
import sys
from importlib import metadata
from pathlib import Path

import jax
import numpy as np
import pytest

from haiku_models.doctor import computations, examination, packages, probe
from haiku_models.hardware import backends
from support import command, environment

CUDNN = "nvidia/cudnn/lib/libcudnn.so.9"
NEEDS_CUDNN = 'nvidia-cudnn-cu12<10.0,>=9.8; extra == "with-cuda"'


def install(name, version, requires=(), files=None):
    """Writes a package as pip would, over any file of the same name."""
    site = Path("site")
    for old in site.glob(f"{name.replace('-', '_')}-*.dist-info/*"):
        old.unlink()
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    (info / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *lines]))
    for file, content in (files or {}).items():
        (site / file).parent.mkdir(parents=True, exist_ok=True)
        (site / file).write_text(content)
    (info / "RECORD").write_text("".join(f"{k},,{len(v)}\n" for k, v in (files or {}).items()))


def findings():
    found = [metadata.PathDistribution(file.parent) for file in Path("site").glob("*/METADATA")]
    return [" ".join(finding[:2]) for finding in packages.examine(packages.installed(found))]


@pytest.fixture
def with_cuda(monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    install("jax", "0.10.2", ["jaxlib<=0.10.2,>=0.10.1", 'libtpu; extra == "tpu"'])
    install("jaxlib", "0.10.2")
    install("jax-cuda12-pjrt", "0.10.2")
    install("jax-cuda12-plugin", "0.10.2", [NEEDS_CUDNN])
    install("nvidia-cudnn-cu12", "9.9.0", files={CUDNN: "for CUDA 12"})
    assert findings() == []


@pytest.mark.usefixtures("with_cuda")
@pytest.mark.parametrize(
    ("installed", "words"),
    [
        ([("jax", "0.11.0", ["jaxlib>=0.11"])], "needs jaxlib>=0.11, but 0.10.2 is installed"),
        ([("jaxlib", "0.10.1")], "jax-cuda12-plugin is 0.10.2 and jax-cuda12-pjrt is 0.10.2"),
        ([("jax-cuda12-pjrt", "0.9.0")], "pip install --upgrade 'jax[cuda12]==0.10.2'"),
        (
            [("jax-cuda13-plugin", "0.10.2"), ("jax-cuda13-pjrt", "0.10.2")],
            "plug-ins for cuda12 and cuda13",
        ),
        (
            [
                ("nvidia-cudnn-cu12", "9.1.0.70"),
                ("torch", "2.5.1", ["nvidia-cudnn-cu12==9.1.0.70"]),
            ],
            "but 9.1.0.70 is installed, which torch 2.5.1 pins",
        ),
        (
            [
                ("nvidia-cudnn-cu13", "9.9.0", [], {CUDNN: "another, for CUDA 13"}),
                ("torch", "2.14.1", ["nvidia-cudnn-cu13"]),
            ],
            "replaced by nvidia-cudnn-cu13, which torch 2.14.1 brought",
        ),
        ([("torch", "1.12", [], {"torch/lib/libcudnn.so.8": "old"})], "carries its own cuDNN"),
    ],
)
def test_packages_that_do_not_fit_are_found(installed, words):
    for package in installed:
        install(*package)
    (finding,) = findings()
    assert words in finding


@pytest.mark.usefixtures("with_cuda")
def test_a_library_that_is_shadowed_or_gone_is_found(monkeypatch):
    install("local", "1", files={"cuda/libcudnn.so.9": "the machine's"})
    monkeypatch.setenv("LD_LIBRARY_PATH", "site/nvidia/cudnn/lib:site/cuda")
    Path("site", CUDNN).unlink()
    gone, shadowed = findings()
    assert "is missing" in gone
    assert "--force-reinstall --no-deps 'nvidia-cudnn-cu12==9.9.0'" in gone
    assert "libcudnn.so.9 in site/cuda" in shadowed


@pytest.mark.parametrize("name", probe.CHECKS)
def test_each_computation_agrees_with_numpy_and_can_fail(name):
    right = getattr(computations, name)()
    assert "error" not in probe.compare(right)
    for spoil in (1.001, np.nan):  # The first is what TensorFloat-32 would do.
        wrong = right._replace(compiled=lambda spoil=spoil: [x * spoil for x in right.expected])
        assert "its numbers are wrong" in probe.compare(wrong)["error"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "words"),
    [("os.abort()", "the process died (Aborted): no cuDNN"), ("time.sleep(60)", "did not finish")],
)
def test_a_crash_or_a_hang_belongs_to_its_stage(ending, words):
    script = (
        "import os, sys, time\n"
        """print('{"end": "settings", "lines": {}}\\nnoise\\n{"begin": "lstm"}', flush=True)\n"""
        f"print('no cuDNN', file=sys.stderr, flush=True); {ending}"
    )
    stages = examination.run_probe([sys.executable, "-c", script], timeout=2)
    assert "error" not in stages["settings"]
    assert words in stages["lstm"]["error"]


def test_a_gpu_that_jax_leaves_idle_is_a_problem(monkeypatch):
    stages = {"settings": {"lines": {}}, "devices": {"lines": {"platform": "cpu"}}}
    monkeypatch.setattr(examination, "run_probe", lambda command: stages)
    monkeypatch.setattr(packages, "installed", dict)
    monkeypatch.setattr(backends, "has_nvidia_gpu", lambda: True)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    assert "has no CUDA plug-in" in str(examination.examine())
    assert examination.examine("cpu").problems == 0


@pytest.mark.slow
def test_this_installation_is_sound_and_x64_is_told():
    done = command("doctor", env=environment() | {"JAX_ENABLE_X64": "1"})
    assert done.returncode == 0, done.stdout
    rows = dict(re.findall(r"^  (\S+) +(.*)$", done.stdout, re.MULTILINE))
    assert (rows["jax"], rows["jax_enable_x64"]) == (metadata.version("jax"), "True")
    assert all(rows[name].startswith("passed") for name in probe.CHECKS)
    assert "Warning: jax_enable_x64 is True" in done.stdout


@pytest.mark.slow
def test_it_works_where_jax_cannot_be_imported():
    install(
        "jaxlib",
        "0.4.1",
        files={"jaxlib/__init__.py": "", "jaxlib/version.py": "__version__ = '0.4.1'"},
    )
    done = command("doctor", env=environment() | {"PYTHONPATH": str(Path("site").resolve())})
    assert done.returncode == 1
    assert "but 0.4.1 is installed" in done.stdout
    assert "JAX cannot be imported: jaxlib is version 0.4.1" in done.stdout
    assert "Traceback" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("features", "given", "changes"),
    [
        ("avx2 fma", "--mine", True),
        ("avx2 avx512f", "--mine", False),
        ("asimd", "--mine", False),
        ("avx2", "--xla_cpu_experimental_ynn_fusion_type=dot", False),
    ],
)
def test_eigen_is_chosen_only_where_it_is_quicker_and_unasked(
    features, given, changes, monkeypatch
):
    monkeypatch.setattr(backends, "_cpu_features", lambda: features)
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    monkeypatch.setenv("XLA_FLAGS", given)
    backends.tune_cpu_compiler()
    first, schedule, *added = os.environ["XLA_FLAGS"].split()
    assert (first, len(added)) == (given, changes)
    assert schedule.endswith("MEMORY_OPTIMIZED")
