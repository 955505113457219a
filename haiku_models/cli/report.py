"""Write a run's page, or compare runs, a sweep or a folder of runs."""

import argparse


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder of them")
    parser.add_argument(
        "--output",
        metavar="FILE.html",
        help="default: report.html in the one folder that is given, or else comparison.html",
    )
    parser.add_argument("--metric", help="rank and compare by this, such as mae")


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    from haiku_models.reports import writing

    print(writing.report(arguments.runs, arguments.output, arguments.metric))
