"""Test a run's best weights on new labelled data, or in another environment."""

import argparse

from haiku_models.config import flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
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


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    import json

    from haiku_models.inference import evaluation
    from haiku_models.runs import files, outputs, predictions, summary

    if arguments.output:
        outputs.check(arguments.output, arguments.run, [arguments.input] if arguments.input else [])
    result = evaluation.evaluate(
        arguments.run,
        arguments.input,
        arguments.overrides,
        trust_run_code=arguments.trust_run_code,
        level=arguments.level,
    )
    print(*summary.aligned(summary.table(result)), sep="\n")
    if arguments.output:
        with predictions.destination(arguments.output) as file:
            file.write(json.dumps(files.plain(result), indent=2) + "\n")
