"""Examine the installation and the devices, and say what to do about each fault."""

import argparse
import sys

from haiku_models.config import flags
from haiku_models.errors import RunError, counted


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    flags.add_platform_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    from haiku_models.doctor import examination

    print("Starting JAX and running the checks...", file=sys.stderr)
    examined = examination.examine(arguments.platform)
    print(examined, flush=True)
    if examined.problems:
        raise RunError(f"the installation has {counted(examined.problems, 'problem')}.")
