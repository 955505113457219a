"""A record of what a run was launched on."""

import importlib.metadata
import os
import platform
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

_PACKAGES = (
    *("haiku-models", "jax", "jaxlib", "dm-haiku", "jaxline", "optax", "orbax-checkpoint"),
    *("numpy", "pandas", "scikit-learn"),
)


def describe(devices: Sequence[Any], data_fingerprint: Mapping[str, str]) -> dict[str, Any]:
    """Returns the content of environment.json."""
    return {
        "python": platform.python_version(),
        "system": platform.platform(),
        "versions": {name: _version(name) for name in _PACKAGES},
        "devices": [device.device_kind for device in devices],
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "git_commit": _git_commit(),
        "data_fingerprint": dict(data_fingerprint),
    }


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _git_commit() -> str | None:
    """The commit of the working folder, ending in "-dirty" if it has uncommitted changes."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, text=True, timeout=5
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return None
