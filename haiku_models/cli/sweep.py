"""Train a recipe with many settings, and rank them on validation data."""

import argparse

from haiku_models.config import flags
from haiku_models.launch.stopping import StopRequest


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument("--config", required=True, metavar="RECIPE", help="as for train")
    parser.add_argument(
        "--over",
        required=True,
        action="append",
        metavar="KEY=A,B,C",
        help="a key with its choices, or with a range: KEY=LOW..HIGH or KEY=LOW..HIGH:log",
    )
    parser.add_argument("--seeds", type=int, metavar="N", help="train this many in each trial")
    parser.add_argument(
        "--search", help="grid, random or optuna (default: grid, or for ranges random)"
    )
    parser.add_argument("--trials", type=int, metavar="N", help="the budget of a search")
    parser.add_argument("--trial", type=int, metavar="K", help="run only this one, from 0")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="decides a search's draws")
    parser.add_argument("--metric", help="rank by this validation metric, such as mae")
    flags.add_process_flags(parser, several_hosts=False)


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    with (stop := StopRequest()).watching(arguments.time_limit):
        from haiku_models.launch import process
        from haiku_models.sweeps.sweep import Sweep

        process.start(arguments)
        seeds = {} if arguments.seeds is None else {"seeds": arguments.seeds}
        options = {k: vars(arguments)[k] for k in ("metric", "devices", "search", "trials", "seed")}
        sweep = Sweep(arguments.config, arguments.overrides | seeds, arguments.over, **options)
        print(sweep.run(arguments.trial, stop))
