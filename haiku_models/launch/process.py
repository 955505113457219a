"""Preparing a process for a launch, before any file of the user's can start JAX."""

import argparse
import logging
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
from absl import flags as absl

from haiku_models import console
from haiku_models.compat import patches
from haiku_models.config import loading
from haiku_models.data import cache
from haiku_models.errors import UsageError
from haiku_models.hardware import backends, hosts, nvidia
from haiku_models.training import devices

_HOST_FLAGS = ("coordinator", "num_processes", "process_id")


def start(arguments: argparse.Namespace) -> None:
    """Acts on the flags of `config.flags.add_process_flags`. It may be called again."""
    asked = vars(arguments)
    console.set_up(verbose=bool(asked.get("verbose")))
    patches.apply()
    if asked.get("legacy_jax"):
        patches.restore_legacy_names()
    for name in ("jaxline_post_mortem", "jaxline_disable_pmap_jit"):
        absl.FLAGS[name].value = bool(asked.get(name))
    backends.keep_freed_memory(asked.get("platform"))
    if not patches.jax_has_started():  # Here the flag stays, and environment.json records it.
        backends.tune_cpu_compiler()
    if asked.get("deterministic"):
        backends.make_deterministic(has_started=patches.jax_has_started())

    given = {name: asked.get(name) for name in _HOST_FLAGS}
    missing = [f"--{name}" for name, value in given.items() if value is None]
    if 0 < len(missing) < len(given) and not asked.get("distributed"):
        raise UsageError(f"Several hosts also need {' and '.join(missing)}, or --distributed.")
    if asked.get("jaxline_mode", "").startswith("eval"):
        backends.share_memory()
    if asked.get("distributed") or not missing:
        coordinator, processes, process = given.values()
        hosts.join(coordinator, processes, process, nvidia.share_of_task())
    else:
        # Only on one host: several compile together, and would hang if one found a cached program.
        backends.keep_compilations(cache.folder())
        if (asked.get("devices") or 0) > 0 and not patches.jax_has_started():
            nvidia.take(asked["devices"])
    platform = "tpu" if asked.get("jaxline_ensure_tpu") else asked.get("platform")
    devices.request(asked.get("devices"), platform)
    backends.warn_of_idle_gpu()
    counts = hosts.gathered(jax.local_device_count())
    if len(set(counts)) > 1:
        raise UsageError(f"--devices: expected as many on each host, but they have {counts}.")
    if not hosts.is_chief():
        logging.getLogger("haiku_models").setLevel(logging.WARNING)


def run_as_main(words: Sequence[str]) -> None:
    """Does what `python WORDS...` would, for SCRIPT.py or -m MODULE, but in this process."""
    if words[0] == "-m":
        sys.path.insert(0, str(Path.cwd()))
        module = words[1]
        sys.argv = list(words[1:])
    else:
        file = Path(words[0]).expanduser().resolve()
        if not file.is_file():
            raise UsageError(f"run: there is no file {file}.")
        sys.path.insert(0, str(file.parent))
        sys.argv = list(words)
        dotted = loading.prepare_imports(file)
        if dotted is None:
            runpy.run_path(str(file), run_name="__main__")
            return
        module = dotted
    runpy.run_module(module, run_name="__main__", alter_sys=True)
