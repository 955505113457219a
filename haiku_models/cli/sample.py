"""Show what a run's model does: for an agent, save an episode as a GIF."""

import argparse


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--output", metavar="FILE", help="where to save (default: episode.gif)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="picks the episode")


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    from haiku_models.launch import predictor

    print(predictor.sample(arguments.run, arguments.output, arguments.seed))
