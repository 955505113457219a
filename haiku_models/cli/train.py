"""Train a recipe, resume it, or evaluate it."""

import argparse

from haiku_models.config import flags
from haiku_models.hardware import backends
from haiku_models.launch.stopping import StopRequest


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    flags.add_launch_flags(parser)
    parser.add_argument(
        "--experiment", metavar="FILE.py:CLASS", help="run this class instead of the recipe's own"
    )


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    if arguments.experiment:
        arguments.overrides["experiment"] = arguments.experiment
    backends.keep_freed_memory(arguments.platform)
    with (stop := StopRequest()).watching(arguments.time_limit):
        from haiku_models import platform

        platform.launch(arguments, stop=stop)
