"""Write a run's model as files that need only JAX."""

import argparse

from haiku_models.config import flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--output", required=True, metavar="DIR", help="the folder to write to")
    flags.add_trust_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    from haiku_models.launch import exporter, predictor

    opened = predictor.open_run(arguments.run, trust_run_code=arguments.trust_run_code)
    print(*exporter.export(*opened, arguments.output), sep="\n")
