"""Predict for new inputs with a run's best weights, as CSV."""

import argparse
import sys

from haiku_models.config import flags
from haiku_models.errors import counted


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument(
        "run",
        metavar="RUN",
        help="a run folder; or pretrained weights, as hub:NAME or FILE.safetensors",
    )
    parser.add_argument(
        "input", metavar="INPUT", help="a table like the training table, or a file or folder"
    )
    parser.add_argument("--output", metavar="FILE", help="write to this file instead of stdout")
    parser.add_argument(
        "--keep", metavar="COLUMNS", help="input columns to copy through, separated by commas"
    )
    flags.add_level_flag(parser)
    flags.add_trust_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    from haiku_models.launch import predictor
    from haiku_models.runs import outputs, predictions

    keep = arguments.keep.split(",") if arguments.keep else []
    count = noted = 0
    if arguments.output:
        outputs.check(arguments.output, arguments.run, [arguments.input])
    with predictions.destination(arguments.output) as file:
        parts = predictor.predict_in_parts(
            arguments.run,
            arguments.input,
            keep,
            trust_run_code=arguments.trust_run_code,
            level=arguments.level,
        )
        for index, part in enumerate(parts):
            predictions.write_csv(file, part, header=index == 0)
            count += len(next(iter(part.values())))
            noted += sum(map(bool, part.get("note", ())))
    if arguments.output or noted:
        rows = counted(count, "row")
        where = f" to {arguments.output}" if arguments.output else ""
        print(
            f"Wrote {rows}{where}" + (f"; {noted:,} with a note." if noted else "."),
            file=sys.stderr,
        )
