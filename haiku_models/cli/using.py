"""The commands that use a finished run. A `run_` docstring is its line in `--help`."""

import argparse
import sys
from typing import TYPE_CHECKING

from haiku_models.cli import startup
from haiku_models.config import flags
from haiku_models.errors import counted, printable

if TYPE_CHECKING:
    from haiku_models.inference.predictor import Predictor


_TEXT_FLAGS = {
    "prompt": (str, "TEXT", "the text to continue"),
    "graph": (str, "GRAPH", "what to describe: 'subject | predicate | object; ...', or a file"),
    "length": (int, "N", "how many tokens to draw, at most (default: 500; for a graph, 100)"),
    "temperature": (
        float,
        "T",
        "below 1 is tamer, and 0 always takes the likeliest (default: 0.8)",
    ),
    "top_k": (int, "K", "draw among the K likeliest tokens"),
    "top_p": (float, "P", "draw among the fewest likeliest tokens that hold this probability"),
}


def predict_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `predict`."""
    parser.add_argument(
        "run",
        metavar="RUN",
        help="a run folder; or pretrained weights, as hub:NAME or FILE.safetensors",
    )
    parser.add_argument(
        "input",
        metavar="INPUT",
        nargs="?",
        help="a table like the training table, or a file or folder; for a forecast, the history",
    )
    parser.add_argument(
        "--future", metavar="FILE", help="for a forecast: the steps ahead, with their known columns"
    )
    parser.add_argument("--output", metavar="FILE", help="write to this file instead of stdout")
    parser.add_argument(
        "--keep", metavar="COLUMNS", help="input columns to copy through, separated by commas"
    )
    flags.add_level_flag(parser)
    flags.add_trust_flag(parser)


def run_predict(arguments: argparse.Namespace) -> None:
    """Predict for new inputs with a run's best weights, as CSV."""
    from haiku_models.runs import outputs, predictions

    keep = arguments.keep.split(",") if arguments.keep else []
    count = noted = 0
    if arguments.output:
        inputs = [*filter(None, (arguments.input, arguments.future))]
        outputs.check(arguments.output, arguments.run, inputs)
    with predictions.destination(arguments.output) as file:
        options = {"level": arguments.level, "future": arguments.future}
        parts = _load(arguments).predict_in_parts(arguments.input, keep, **options)
        for index, part in enumerate(parts):
            predictions.write_csv(file, part, header=index == 0)
            count += len(next(iter(part.values())))
            noted += sum(map(bool, part.get("note", ())))
    if arguments.output or noted:
        where = f" to {arguments.output}" if arguments.output else ""
        notes = f"; {noted:,} with a note" if noted else ""
        print(f"Wrote {counted(count, 'row')}{where}{notes}.", file=sys.stderr)


def explain_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `explain`."""
    parser.add_argument("run", metavar="RUN", help="the folder of a run on a table")
    parser.add_argument("input", metavar="INPUT", help="a table like the training table")
    parser.add_argument("--output", metavar="FILE", help="write to this file instead of stdout")
    flags.add_trust_flag(parser)


def run_explain(arguments: argparse.Namespace) -> None:
    """Say what each column of a table adds to each row's prediction, as CSV."""
    from haiku_models.runs import outputs, predictions

    if arguments.output:
        outputs.check(arguments.output, arguments.run, [arguments.input])
    count = 0
    with predictions.destination(arguments.output) as file:
        for index, part in enumerate(_load(arguments).explain_in_parts(arguments.input)):
            predictions.write_csv(file, part, header=index == 0)
            count += len(next(iter(part.values())))
    if arguments.output:
        print(f"Wrote {counted(count, 'row')} to {arguments.output}.", file=sys.stderr)


def _load(arguments: argparse.Namespace) -> "Predictor":
    from haiku_models.inference.predictor import Predictor

    return Predictor(arguments.run, trust_run_code=arguments.trust_run_code)


def evaluate_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `evaluate`."""
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument(
        "input",
        metavar="INPUT",
        nargs="?",
        help="data with its targets, as in training; by default, the run's own test",
    )
    parser.add_argument("--output", metavar="FILE.json", help="write every metric to this file too")
    parser.set_defaults(overrides={})
    parser.epilog = "--config.KEY=VALUE changes the run's config, as with --config.env.name=NAME."
    flags.add_level_flag(parser)
    flags.add_trust_flag(parser)


def run_evaluate(arguments: argparse.Namespace) -> None:
    """Test a run's best weights on new labelled data, or in another environment."""
    import json

    from haiku_models.runs import files, outputs, predictions, summary

    if arguments.output:
        outputs.check(arguments.output, arguments.run, [arguments.input] if arguments.input else [])
    overrides = arguments.overrides
    result = _load(arguments).evaluate_by_seed(arguments.input, overrides, level=arguments.level)
    print(*summary.aligned(summary.table(result)), sep="\n")
    if arguments.output:
        with predictions.destination(arguments.output) as file:
            file.write(json.dumps(files.plain(result), indent=2) + "\n")


def sample_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `sample`."""
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument(
        "--output", metavar="FILE", help="where to save (default: stdout, or episode.gif)"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="decides what is random")
    parser.set_defaults(overrides={})
    parser.epilog = "--config.KEY=VALUE changes the run's config, as for evaluate."
    flags.add_trust_flag(parser)
    for name, (kind, metavar, text) in _TEXT_FLAGS.items():
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*spellings, type=kind, metavar=metavar, help=text)


def run_sample(arguments: argparse.Namespace) -> None:
    """Show what a run's model does: write text, or save an agent's episode as a GIF."""
    text = {name: getattr(arguments, name) for name in _TEXT_FLAGS}
    drawn = _load(arguments).sample(
        output=arguments.output, seed=arguments.seed, overrides=arguments.overrides, **text
    )
    if hasattr(sys.stdout, "reconfigure") and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print(printable(drawn))


def record_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `record`."""
    parser.add_argument("run", metavar="RUN", help="an agent's run folder")
    parser.add_argument("--output", required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--steps", required=True, type=int, metavar="N", help="at least so many, in whole episodes"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="decides what is random")
    parser.set_defaults(overrides={})
    parser.epilog = "--config.KEY=VALUE changes the run's config, as for evaluate."
    flags.add_trust_flag(parser)


def run_record(arguments: argparse.Namespace) -> None:
    """Save an agent's episodes as a Minari dataset."""
    options = {"seed": arguments.seed, "overrides": arguments.overrides}
    print(printable(_load(arguments).record(arguments.output, arguments.steps, **options)))


def export_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `export`."""
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument(
        "--output", required=True, metavar="PATH", help="a FILE.onnx; any other name is a folder"
    )
    parser.add_argument(
        "--distilled",
        action="store_true",
        help="for a table: export one quick network, which first learns to imitate the ensemble",
    )
    flags.add_level_flag(parser)
    flags.add_trust_flag(parser)


def run_export(arguments: argparse.Namespace) -> None:
    """Write a run's model as one ONNX file, or as files that need only JAX."""
    options = {"level": arguments.level, "distilled": arguments.distilled}
    print(*_load(arguments).export(arguments.output, **options), sep="\n")


def report_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `report`."""
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder of them")
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="a page, or as .csv the table of agents by task (default: report.html in the one "
        "folder that is given, or else comparison.html)",
    )
    parser.add_argument(
        "--reference", metavar="FILE", help="a table of task, low and high, to normalise scores by"
    )
    parser.add_argument("--metric", help="rank and compare by this, such as mae")


def run_report(arguments: argparse.Namespace) -> None:
    """Write a run's page, or compare runs, a sweep or a folder of runs."""
    with startup.importing_libraries(arguments):
        from haiku_models.reports import writing

    print(writing.report(arguments.runs, arguments.output, arguments.metric, arguments.reference))
