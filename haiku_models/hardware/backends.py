"""Starting JAX on the kind of device that was asked for, or refusing to start."""

import contextlib
import contextvars
import ctypes
import importlib.util
import logging
import os
import platform as platform_module
import re
import sys
import tempfile
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from haiku_models.errors import UsageError

logger = logging.getLogger(__name__)

# Natively, in a container, and under WSL 2, whose own device file is the same for any maker's GPU.
_NVIDIA_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")
_KINDS = {"cuda": "gpu", "rocm": "gpu"}
# M_TRIM_THRESHOLD, M_MMAP_MAX and M_ARENA_MAX. A thread's own arena would map each large block.
_MALLOC_OPTIONS = {-1: 2**31 - 1, -4: 0, -8: 1}
_PLANNED = contextvars.ContextVar("planned", default=False)
_DETERMINISTIC = (
    "--xla_gpu_deterministic_ops=true",
    "--xla_gpu_exclude_nondeterministic_ops=true",
    "--xla_gpu_autotune_level=0",
)
_NO_DRIVER_MESSAGES = re.compile(rb"cudart_stub|absl::InitializeLog")
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_CACHE_SETTINGS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
MOST_COMPILED_BYTES = 2 * 10**9
ADVICE = "`haiku-models doctor` looks for the cause; to run on the CPU, give --platform=cpu."


def has_nvidia_gpu() -> bool:
    """Whether the machine has an NVIDIA GPU that is visible to this process, usable or not."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path(file).exists() for file in _NVIDIA_FILES)


def has_cuda_plugin() -> bool:
    """Whether JAX's CUDA plug-in is installed."""
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def start(cpu_devices: int | None = None, platform: str | None = None) -> Sequence[Any]:
    """Starts JAX if it has not started, and returns the local devices that it will use.

    Args:
      cpu_devices: how many CPU devices to make, at the least.
      platform: "cpu", "gpu" or "tpu". By default, the first that JAX's own settings name, if any.
    """
    lacks_gpu = has_cuda_plugin() and not has_nvidia_gpu()
    quietly = without_driver if lacks_gpu else contextlib.nullcontext
    with quietly():
        import jax  # Here, since `doctor` needs this module when JAX cannot be imported.

    if cpu_devices and jax.config.values["jax_num_cpu_devices"] < cpu_devices:
        with contextlib.suppress(RuntimeError):  # Once JAX has started, its devices are fixed.
            jax.config.update("jax_num_cpu_devices", cpu_devices)
    # The plug-in would fail with a traceback, as on a login node or with only the `plan` extra.
    is_unasked = not (jax.config.values["jax_platforms"] or jax.config.values["jax_platform_name"])
    if platform is None and lacks_gpu and is_unasked and not importlib.util.find_spec("libtpu"):
        platform = "cpu"
    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_platform_name", "")
    asked = f"--platform={platform}"
    for setting in ("jax_platform_name", "jax_platforms"):
        if platform is None and (value := jax.config.values[setting]):
            platform = value.split(",")[0]
            asked = f"{setting.upper()}={value}"

    try:
        with quietly():
            devices = jax.local_devices()
    # JAX passes over "cuda" where it sees no GPU, and then asserts that it has a backend.
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0] or "it sees no such device"
        where = f"{asked}: " if platform else ""
        raise UsageError(f"{where}JAX could not start: {cause.rstrip('.')}. {ADVICE}") from error
    found = devices[0].platform
    if platform is not None and _KINDS.get(platform, platform) != _KINDS.get(found, found):
        raise UsageError(
            f"{asked}: JAX has no usable {platform.upper()}, and would run on the {found.upper()}. "
            + ADVICE
        )
    return devices


@contextlib.contextmanager
def without_driver() -> Iterator[None]:
    """Hides what JAX's CUDA plug-in prints about a missing driver, whatever the log level."""
    sys.stderr.flush()
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as captured:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            captured.seek(0)
            os.write(2, b"".join(line for line in captured if not _NO_DRIVER_MESSAGES.search(line)))


@contextlib.contextmanager
def variables_restored() -> Iterator[None]:
    """Undoes what this module sets in the environment, which JAX reads only as it starts.

    A library call starts JAX in here, so that the caller's later processes inherit nothing.
    """
    before = {name: os.environ.get(name) for name in ("XLA_FLAGS", _PREALLOCATE)}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def share_memory() -> None:
    """Has JAX take a GPU's memory as it needs it, and not most of it at the start."""
    os.environ.setdefault(_PREALLOCATE, "false")


def host_memory() -> int:
    """The machine's RAM, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_fraction() -> float:
    """The share of a GPU's memory that JAX may use."""
    names = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    return float(next(filter(None, map(os.environ.get, names)), 0.75))


def keep_compilations(folder: Path) -> None:
    """Turns on JAX's compilation cache in a folder, unless the user has configured the cache."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    # Compiled code uses all of a CPU's features, and machines that lack some may share the folder.
    kind = platform_module.machine() + _cpu_features()
    folder /= f"compiled-{zlib.crc32(kind.encode()):08x}"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        _prune(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


@contextlib.contextmanager
def keeping_compilations(folder: Path) -> Iterator[None]:
    """As `keep_compilations`, for a library call, which must leave JAX's settings as they were."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    if jax.config.values[_CACHE_SETTINGS[0]] is not None:
        yield
        return
    before = {name: jax.config.values[name] for name in _CACHE_SETTINGS}
    keep_compilations(folder)
    compilation_cache.reset_cache()  # JAX reads the settings only at its first compilation.
    try:
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()


def _prune(folder: Path) -> None:
    """Deletes the least recently used files beyond `MOST_COMPILED_BYTES`.

    JAX's own limit takes a lock and reads the whole folder for each program, and fails on entries
    that were written without it.
    """
    with contextlib.suppress(OSError):  # Another process is pruning too.
        found = {path: path.stat() for path in folder.rglob("*") if path.is_file()}
        total = 0
        for path in sorted(found, key=lambda p: -max(found[p].st_atime, found[p].st_mtime)):
            total += found[path].st_size
            if total > MOST_COMPILED_BYTES:
                path.unlink()


def tune_cpu_compiler() -> None:
    """Sets XLA's flags for a CPU, except any that the user has set. Call it before JAX starts.

    XLA's usual schedule runs small operations side by side, and handing them between threads takes
    longer than they do. The schedule for least memory gives the same bits. And on an x86 CPU
    without AVX-512, XLA's usual convolution, YNNPACK's, takes twice as long as Eigen's.
    """
    import jax

    # XLA aborts on a flag that it does not know, and a TPU's library is another release of XLA.
    if importlib.util.find_spec("libtpu"):
        return
    features = _cpu_features().split()
    wanted = {}
    if jax.__version_info__ < (0, 13):
        wanted["--xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if jax.__version_info__ < (0, 11) and "avx2" in features and "avx512f" not in features:
        wanted["--xla_cpu_experimental_ynn_fusion_type"] = "-individual_convolution"
    given = os.environ.get("XLA_FLAGS", "")
    added = [f"{name}={value}" for name, value in wanted.items() if name not in given]
    os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()


def _cpu_features() -> str:
    """Linux's list of the CPU's features, or ""."""
    with contextlib.suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as file:
        return next(line for line in file if line.startswith(("flags", "Features")))
    return ""


def make_deterministic(*, has_started: bool) -> None:
    """Has XLA on a GPU avoid atomics, and not pick kernels by timing them. A CPU does neither."""
    given = os.environ.get("XLA_FLAGS", "").split()
    if missing := [flag for flag in _DETERMINISTIC if flag not in given]:
        if has_started:
            raise UsageError(
                f"--deterministic: JAX has already started. Set XLA_FLAGS='{' '.join(missing)}'."
            )
        os.environ["XLA_FLAGS"] = " ".join(given + missing)  # The last of two wins.


def is_accelerated() -> bool:
    """Whether a run would be on a GPU or a TPU: here, or on the machine that is planned for."""
    import jax

    return _PLANNED.get() or jax.default_backend() != "cpu"


@contextlib.contextmanager
def planning_for(devices: Sequence[Any]) -> Iterator[None]:
    """Has the defaults that are chosen inside suit `devices`, which need not be here."""
    token = _PLANNED.set(devices[0].platform != "cpu")
    try:
        yield
    finally:
        _PLANNED.reset(token)


def is_deterministic() -> bool:
    """Whether XLA has been asked for the same bits in every run."""
    return _DETERMINISTIC[0] in os.environ.get("XLA_FLAGS", "").split()


def keep_freed_memory(platform: str | None = None) -> None:
    """Has glibc reuse large blocks, if JAX will compute on the CPU. Call it before threads start.

    There XLA allocates a step's scratch memory anew at every dispatch, and the kernel would map and
    zero it each time: up to a quarter of a ResNet's step. A thread that started earlier keeps its
    arena, where that would still happen. A user's own settings are left alone.

    Only a command may call this: glibc has no way to undo it.
    """
    is_cpu = platform == "cpu" or (platform is None and not _may_have_accelerator())
    chosen = "GLIBC_TUNABLES" in os.environ or any(key.startswith("MALLOC_") for key in os.environ)
    if is_cpu and platform_module.libc_ver()[0] == "glibc" and not chosen:
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def _may_have_accelerator() -> bool:
    """JAX reaches GPUs and TPUs through one of these packages."""
    return any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def warn_of_idle_gpu() -> None:
    """Warns if JAX has fallen back to the CPU on a machine with a GPU."""
    import jax

    asked = jax.config.values["jax_platforms"] or jax.config.values["jax_platform_name"]
    if not asked and jax.devices()[0].platform == "cpu" and has_nvidia_gpu():
        logger.warning("This machine has an NVIDIA GPU, but JAX cannot use it. %s", ADVICE)
