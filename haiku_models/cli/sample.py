"""Show what a run's model does: write text, or save an agent's episode as a GIF."""

import argparse
import sys

from haiku_models.config import flags
from haiku_models.errors import printable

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


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument(
        "--output", metavar="FILE", help="where to save (default: stdout, or episode.gif)"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="decides what is random")
    flags.add_trust_flag(parser)
    for name, (kind, metavar, text) in _TEXT_FLAGS.items():
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*spellings, type=kind, metavar=metavar, help=text)


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    from haiku_models.launch import predictor

    text = {name: getattr(arguments, name) for name in _TEXT_FLAGS}
    drawn = predictor.sample(
        arguments.run,
        arguments.output,
        arguments.seed,
        trust_run_code=arguments.trust_run_code,
        **text,
    )
    if hasattr(sys.stdout, "reconfigure") and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print(printable(drawn))
