"""Run a jaxline script that has its own main(), on current JAX."""

import argparse

from haiku_models.compat import legacy
from haiku_models.config import flags
from haiku_models.errors import UsageError


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.usage = "haiku-models run [FLAGS] SCRIPT.py | -m MODULE [ITS ARGUMENTS]..."
    flags.add_process_flags(parser)


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Parts this command's own words from the script's, which start with its name or with -m."""
    start = next((i for i, w in enumerate(words) if w == "-m" or w.endswith(".py")), len(words))
    own, script = words[:start], words[start:]
    if not {"-h", "--help"} & set(own) and len(script) <= (script[:1] == ["-m"]):
        raise UsageError("run: expected SCRIPT.py or -m MODULE, and then that script's arguments.")
    return own + [legacy.FLAG] * (legacy.FLAG in script), [w for w in script if w != legacy.FLAG]


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    from haiku_models import platform

    platform.run_script(arguments, arguments.rest)
