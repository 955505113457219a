"""Write a run's model as files that need only JAX."""

import argparse

from haiku_models.config import flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--output", required=True, metavar="DIR", help="the folder to write to")
    flags.add_level_flag(parser)
    flags.add_trust_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    from haiku_models.inference import exporter
    from haiku_models.launch import predictor

    experiment, best_checkpoints = predictor.open_run(
        arguments.run, trust_run_code=arguments.trust_run_code
    )
    experiment = predictor.at_level(experiment, arguments.level)
    print(*exporter.export(experiment, best_checkpoints, arguments.output), sep="\n")
