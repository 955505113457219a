"""The launcher. It stands in for `jaxline.platform`, under that name too, without TensorFlow."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxline import utils as jaxline_utils
from ml_collections import ConfigDict

from haiku_models import console
from haiku_models.compat import absl_flags, patches
from haiku_models.config import flags, loading, resolve
from haiku_models.errors import UsageError
from haiku_models.hardware import backends, hosts
from haiku_models.launch import continuing, job, modes, process, runner
from haiku_models.launch.callbacks import Callback
from haiku_models.launch.stopping import StopRequest
from haiku_models.runs import files, summary
from haiku_models.runs.checkpointer import DiskCheckpointer
from haiku_models.runs.folder import RunFolder
from haiku_models.runs.metrics import MetricsLog, Writer, section_of
from haiku_models.training.stored_run import StoredRun

_given_to_run: dict[str, Any] = {}  # the flags of `haiku-models run`, which its script never sees


def main(
    experiment_class: type,
    argv: Sequence[str] | None = None,
    checkpointer_factory: job.CheckpointerFactory | None = None,
    *,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Runs an experiment as the command line says, and exits with its status if that is not 0.

    Args:
      experiment_class: any jaxline `AbstractExperiment`.
      argv: the program's name and the flags of `haiku-models train`; by default, `sys.argv`.
        Under `absl.app.run`, which takes the flags out, they are read from `sys.argv` too.
      checkpointer_factory: makes a jaxline checkpointer from the config and the mode, to use in
        place of the run folder's.
      callbacks: as for `haiku_models.train`.
    """
    words = list(sys.argv if argv is None else argv)
    program = Path(words.pop(0)).name if words and not words[0].startswith("-") else "experiment"
    factory = None if checkpointer_factory is create_checkpointer else checkpointer_factory

    def command() -> None:
        if absl_flags.were_parsed() and not any(word.startswith("--config") for word in words):
            arguments = _under_absl()
            config = absl_flags.parsed_config()
            config = config and _if_edited(config, arguments)
        else:
            arguments = _parsed(program, words)
            config = None
        launch(arguments, experiment_class, factory, config=config, callbacks=callbacks)

    _or_exit(command)


def launch(
    arguments: argparse.Namespace,
    experiment_class: type | None = None,
    checkpointer_factory: job.CheckpointerFactory | None = None,
    *,
    config: ConfigDict | None = None,
    stop: StopRequest | None = None,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Runs what the parsed flags ask for, with `config` if one is given, and prints a summary."""
    stop = stop or StopRequest()
    mode = arguments.jaxline_mode
    restart = bool(arguments.restart)
    is_from_flags = config is None and arguments.resume is None
    backends.keep_freed_memory(getattr(arguments, "platform", None))
    with stop.watching(getattr(arguments, "time_limit", None)):
        modes.check_mode(mode, restart)
        process.start(arguments)
        if arguments.resume is not None:
            if restart:
                raise UsageError(
                    "--restart takes today's defaults, so give --config, not --resume."
                )
            stored = StoredRun(arguments.resume, trust_run_code=arguments.trust_run_code)
            config, experiment_class = continuing.from_run(
                stored, arguments.overrides, experiment_class
            )
        config = config or resolve.resolve(arguments.config, arguments.overrides)
        absl_flags.publish(config, mode)
        if experiment_class is None and config.experiment:
            experiment_class = loading.load_class(config.experiment)
        unknown = getattr(arguments, "unknown", None)
        if unknown is not None:
            absl_flags.parse_others(unknown.words, unknown.refuse)

        def prepare(run_config: ConfigDict) -> job.Job:
            prepared = job.prepare(
                run_config, experiment_class, arguments.devices, checkpointer_factory, callbacks
            )
            absl_flags.publish(prepared.config, mode)
            if prepared.experiment is None:
                console.show_users_logs()
            return prepared

        if is_from_flags and not restart:
            config = continuing.continued(config, arguments.config, arguments.overrides, prepare)
        run = jaxline_utils.debugger_fallback(runner.run)
        finished = run(config, prepare, mode, restart=restart, stop=stop)
    if hosts.is_chief():
        print(summary.summarise(finished.result, finished.folder))


def run_script(arguments: argparse.Namespace, words: Sequence[str]) -> None:
    """Runs SCRIPT.py or -m MODULE with the script's `words`, after applying the patches."""
    _given_to_run.update(
        {k: v for k, v in vars(arguments).items() if v is not None and k != "overrides"}
    )
    if set(_given_to_run) - {"legacy_jax", "rest"}:
        process.start(arguments)
    # Without such flags JAX is left unstarted, as flags may also come after the script's name.
    patches.apply()
    if arguments.legacy_jax:
        patches.restore_legacy_names()
    process.run_as_main(words)


def create_checkpointer(config: ConfigDict, mode: str) -> DiskCheckpointer:
    """As jaxline's function, but the checkpoints go to disk, in `config.checkpoint_dir`."""
    folder = RunFolder(config.checkpoint_dir)
    folder.require_writable("create_checkpointer")
    keep = config.max_checkpoints_to_keep
    return DiskCheckpointer(folder.checkpoints, keep, mode, upload=folder.upload)


def create_writer(config: ConfigDict, mode: str) -> Writer:
    """As jaxline's function, but writes metrics.jsonl and TensorBoard's files."""
    folder = RunFolder(config.checkpoint_dir)
    folder.require_writable("create_writer")
    return Writer(MetricsLog(folder), section_of(mode))


TensorBoardLogger = create_writer


def _parsed(program: str, words: Sequence[str], *, others: bool = False) -> argparse.Namespace:
    flags.add_launch_flags(parser := flags.Parser(prog=program))
    parser.set_defaults(**_given_to_run)
    return parser.parse(words, others=others)


def _under_absl() -> argparse.Namespace:
    words = absl_flags.without_users(flags.with_flagfiles(sys.argv[1:]))
    return _parsed(Path(sys.argv[0]).name, words, others=True)


def _if_edited(config: ConfigDict, arguments: argparse.Namespace) -> ConfigDict | None:
    """Returns `FLAGS.config`, unless a script has left it as the flags made it.

    The launch then goes by the flags, and so finds a run that began under other defaults.
    """
    if not resolve.is_ours(config):
        return config
    edited = resolve.short_keys(files.plain(config))
    fresh = resolve.short_keys(files.plain(resolve.resolve(arguments.config, arguments.overrides)))
    changed = {key for key, value in edited.items() if value != fresh.get(key)}
    config.given_keys = tuple(sorted(changed.union(config.given_keys)))
    return config if changed or edited.keys() != fresh.keys() else None


def _config_under_absl() -> ConfigDict:
    def resolved() -> ConfigDict:
        process.start(arguments := _under_absl())
        return resolve.resolve(arguments.config, arguments.overrides)

    return _or_exit(resolved)


def _or_exit(function: Callable[[], Any]) -> Any:
    results: list[Any] = []
    status = console.run_command(lambda: results.append(function()))
    if status:
        sys.exit(status)
    return results[0]


absl_flags.declare(_config_under_absl)
patches.stand_in_for_platform(sys.modules[__name__])
