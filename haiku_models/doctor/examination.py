"""`doctor`: what is installed, what JAX finds, whether its results are correct, and what to do."""

import contextlib
import dataclasses
import json
import os
import platform as host
import signal
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from haiku_models.doctor import packages, probe
from haiku_models.doctor.packages import Finding
from haiku_models.errors import counted
from haiku_models.hardware import backends

TIMEOUT_SECONDS = 180
Stages = dict[str, dict[str, Any]]

_VARIABLES = ("JAX_", "XLA_", "CUDA_VISIBLE_DEVICES", "NVIDIA_TF32_OVERRIDE", "NCCL_", "TPU_")
_LIBRARIES = "Mend any finding above; if there is none, install JAX afresh in a new environment."
_ADVICE = {
    "settings": _LIBRARIES,
    "devices": "For an NVIDIA GPU, see that `nvidia-smi` lists it, and run: pip install "
    "'jax[cuda12]'. Otherwise unset JAX_PLATFORMS, or set it to cpu.",
    "convolution": f"On a GPU, this uses cuDNN. {_LIBRARIES}",
    "lstm": f"On a GPU, this uses cuBLAS. {_LIBRARIES}",
    "collectives": "On GPUs, this uses NCCL: run again with NCCL_DEBUG=INFO, and try "
    "NCCL_P2P_DISABLE=1. Until it passes, train with --devices=1.",
}
_RISKY_SETTINGS = {
    ("jax_enable_x64", "True"): "Your own code will compute in float64, which is slow on an "
    "accelerator. Runs ignore it, and follow --config.precision",
    ("jax_disable_jit", "True"): "Nothing is compiled, so everything is very slow",
    ("jax_debug_nans", "True"): "Every result is checked on the host, which is slow",
    ("jax_threefry_partitionable", "False"): "The same seed gives other numbers than by default",
}


@dataclasses.dataclass(frozen=True)
class Examination:
    """Facts by section, and findings."""

    sections: dict[str, dict[str, str]]
    findings: list[Finding]

    @property
    def problems(self) -> int:
        """How many findings are serious."""
        return sum(finding.serious for finding in self.findings)

    def __str__(self) -> str:
        lines = []
        for title, rows in self.sections.items():
            width = max(map(len, rows), default=0)
            if rows:
                lines += [title, *(f"  {key:<{width}}  {text}" for key, text in rows.items()), ""]
        for finding in self.findings:
            label = "PROBLEM" if finding.serious else "Warning"
            lines += textwrap.wrap(
                f"{label}: {finding.text}", 100, subsequent_indent="  ", break_on_hyphens=False
            )
            lines += [f"  {finding.advice}", ""]  # Not wrapped: it may be a command to copy.
        found = counted(self.problems, "problem") if self.problems else "No problems"
        return "\n".join([*lines, f"{found} found."])


def examine(platform: str | None = None) -> Examination:
    """Examines this environment. `platform` is the kind of device that JAX must find."""
    installed = packages.installed()
    # -P: a haiku.py or jax.py in the working folder is not part of the installation.
    command = [sys.executable, "-P", "-m", probe.__name__]
    stages = run_probe([*command, platform] if platform else command)
    facts = {name: stage.get("lines", {}) for name, stage in stages.items()}
    checks = dict.fromkeys(probe.CHECKS, "not run") | {
        name: "FAILED" if "error" in stages[name] else f"passed: {facts[name]['errors']}"
        for name in probe.CHECKS
        if name in stages
    }
    sections = {
        "Versions": {"python": f"{host.python_version()} on {host.platform()}"}
        | packages.versions(installed),
        "Devices": facts.get("devices") or {"devices": "none: JAX did not start"},
        "Precision and other settings": facts.get("settings", {}),
        "Environment": {k: v for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES)},
        "Checks": checks,
    }
    findings = [*packages.examine(installed), *_from_stages(stages)]
    asked = platform or os.environ.get("JAX_PLATFORMS") or os.environ.get("JAX_PLATFORM_NAME")
    if facts.get("devices", {}).get("platform") == "cpu" and not asked:
        findings += _about_cpu(packages.plugins(installed))
    return Examination(sections, findings)


def run_probe(command: list[str], timeout: float = TIMEOUT_SECONDS) -> Stages:
    """Returns each stage's outcome. A crash or a hang is the error of the stage it happened in."""
    # By default JAX would claim most of a GPU's memory, perhaps from under a running job.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | os.environ
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment, errors="replace"
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
            status = process.returncode
            ending = f"the process died ({signal.strsignal(-status) if status < 0 else status})"
        except subprocess.TimeoutExpired:
            process.kill()
            output, errors = process.communicate()
            ending = f"it did not finish in {timeout:g} s"
    if error_lines := errors.strip().splitlines():
        ending += f": {error_lines[-1]}"
    unfinished = {"error": ending}
    stages: Stages = {"settings": unfinished}
    for line in output.splitlines():
        with contextlib.suppress(ValueError, AttributeError):  # Libraries print lines too.
            message = json.loads(line)
            if name := message.get("begin") or message.get("end"):
                stages[name] = unfinished if "begin" in message else message
    return stages


def _from_stages(stages: Stages) -> Iterator[Finding]:
    failed = {"settings": "JAX cannot be imported", "devices": "There is no device to run on"}
    for name, stage in stages.items():
        if "error" in stage:
            cause = stage["error"].removesuffix(backends.ADVICE).strip().rstrip(".")
            yield Finding(
                f"{failed.get(name, f'The {name} check failed')}: {cause}.", _ADVICE[name]
            )
    for name, value in stages["settings"].get("lines", {}).items():
        if text := _RISKY_SETTINGS.get((name, value)):
            advice = f"Unset {name.upper()}, unless you mean it."
            yield Finding(f"{name} is {value}. {text}.", advice, serious=False)


def _about_cpu(plugins: list[str]) -> Iterator[Finding]:
    if backends.has_nvidia_gpu() and plugins:
        yield Finding(
            "This machine has an NVIDIA GPU and JAX has a CUDA plug-in, but JAX runs on the CPU.",
            "See that `nvidia-smi` works and shows a driver for that CUDA version. JAX says more "
            "under: JAX_PLATFORMS=cuda python -c 'import jax; jax.devices()'",
        )
    elif backends.has_nvidia_gpu():
        yield Finding(
            "This machine has an NVIDIA GPU, but JAX has no CUDA plug-in and runs on the CPU.",
            "Run: pip install 'jax[cuda12]'",
        )
    elif plugins:
        yield Finding(
            "JAX has a CUDA plug-in, but no NVIDIA GPU is visible, so it runs on the CPU.",
            "If there is one, look at CUDA_VISIBLE_DEVICES, and at a container's --gpus option.",
            serious=False,
        )
