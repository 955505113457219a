"""Write a run's model as files that need only JAX."""

import argparse


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--output", required=True, metavar="DIR", help="the folder to write to")


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    from haiku_models.launch import exporter, predictor

    print(*exporter.export(*predictor.open_run(arguments.run), arguments.output), sep="\n")
