"""The launcher: it stands in for `jaxline.platform`, without TensorFlow."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags as absl
from jaxline import utils as jaxline_utils

from haiku_models import backends, compat, console
from haiku_models.config import absl_flags, flags, resolve
from haiku_models.launch import job, modes
from haiku_models.runs import summary
from haiku_models.training import devices

absl_flags.declare()


def main(
    experiment_class: type,
    argv: Sequence[str] | None = None,
    checkpointer_factory: job.CheckpointerFactory | None = None,
) -> None:
    """Runs an experiment as the command line says, and exits with its status if that is not 0.

    Args:
      experiment_class: any jaxline `AbstractExperiment`.
      argv: the program's name and the flags of `haiku-models train`; by default, `sys.argv`.
        Under `absl.app.run`, which takes the flags out, they are read from `sys.argv` too.
      checkpointer_factory: makes a jaxline checkpointer from the config and the mode, in place of
        the one that writes to the run folder.
    """
    words = list(sys.argv if argv is None else argv)
    program = Path(words.pop(0)).name if words and not words[0].startswith("-") else "experiment"
    parser = flags.Parser(prog=program)
    flags.add_launch_flags(parser)

    def command() -> None:
        under_absl = absl_flags.were_parsed() and not any(w.startswith("--config") for w in words)
        arguments = parser.parse(sys.argv[1:], others=True) if under_absl else parser.parse(words)
        launch(arguments, experiment_class, checkpointer_factory)

    if status := console.run_command(command):
        sys.exit(status)


def launch(
    arguments: argparse.Namespace,
    experiment_class: type | None = None,
    checkpointer_factory: job.CheckpointerFactory | None = None,
) -> None:
    """Runs what parsed launch flags ask for, and prints the summary."""
    console.set_up(verbose=bool(arguments.verbose))
    compat.apply()
    for name in ("jaxline_post_mortem", "jaxline_disable_pmap_jit"):
        absl.FLAGS[name].value = bool(getattr(arguments, name))
    mode, restart = arguments.jaxline_mode, bool(arguments.restart)
    modes.check_mode(mode, restart)
    # Before the recipe is run: a user's file may start JAX.
    devices.request(arguments.devices, getattr(arguments, "platform", None))
    backends.warn_of_idle_gpu()
    config = resolve.resolve(arguments.config, arguments.overrides)
    prepared = job.prepare(config, experiment_class, arguments.devices, checkpointer_factory)
    result = jaxline_utils.debugger_fallback(modes.run)(prepared, mode, restart=restart)
    print(summary.summarise(result, prepared.folder.path))
