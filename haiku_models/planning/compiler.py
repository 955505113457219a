"""XLA's compiler for NVIDIA GPUs, which needs no GPU, but is too large to install for everyone.

Nothing here imports JAX, which looks for the compiler only as it is imported.
"""

import importlib.metadata
import importlib.util
import logging
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock

from haiku_models.errors import UsageError
from haiku_models.hardware import backends

logger = logging.getLogger(__name__)

_MARK_OF_RUN_SH = "set-up-for"  # a file that run.sh leaves in the environment that it makes


def use() -> None:
    """Makes the compiler importable. In run.sh's environment, the first use fetches it."""
    if backends.has_cuda_plugin():
        return
    if "jax" in sys.modules:
        raise UsageError("--gpu: JAX has been imported already. Run plan in a process of its own.")
    if platform.system() != "Linux":
        raise UsageError("--gpu: XLA's compiler for GPUs exists only for Linux.")
    if not Path(sys.prefix, _MARK_OF_RUN_SH).exists():
        raise UsageError(
            "--gpu needs XLA's compiler for GPUs, from the `plan` extra. In a checkout of "
            "haiku-models, run: pip install '.[plan]'"
        )
    # Apart from the other packages, or every command would look for a GPU as it starts.
    version = importlib.metadata.version("jaxlib")
    folder = Path(sys.prefix, f"gpu-compiler-{version}")
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            _fetch(version, folder)
    sys.path.append(str(folder))


def _fetch(version: str, folder: Path) -> None:
    logger.info("Fetching XLA's compiler for GPUs into %s (once; about 220 MB).", folder)
    packages = [f"jax-cuda12-{part}=={version}" for part in ("pjrt", "plugin")]
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--disable-pip-version-check"]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch, "compiler")
        command = [*pip, f"--target={partial}", *packages, "nvidia-cuda-nvcc-cu12"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise UsageError(f"--gpu: pip could not fetch XLA's compiler for GPUs: {cause}")
        partial.rename(folder)
