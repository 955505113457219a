"""Predict for new inputs with a run's best weights, as CSV."""

import argparse
import sys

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


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    from haiku_models.launch import predictor
    from haiku_models.runs import predictions

    keep = arguments.keep.split(",") if arguments.keep else []
    count = noted = 0
    with predictions.destination(arguments.output, arguments.input) as file:
        for index, part in enumerate(
            predictor.predict_in_parts(arguments.run, arguments.input, keep)
        ):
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
