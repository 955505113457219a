"""The commands that check and list. A `run_` docstring is its line in `--help`."""

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path

from haiku_models.cli import startup
from haiku_models.config import flags
from haiku_models.errors import RunError, UsageError, counted

MODELS = Path(__file__).with_name("models.json")
"""The registry's summaries, so that listing them need not import JAX. A test compares the two."""


def check_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `check`."""
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL | FILE.py:CASE",
        help="a model that `haiku-models list` shows, or a battery.Case in a file of yours",
    )
    parser.add_argument("--only", metavar="NAMES", help="these properties, separated by commas")
    parser.add_argument(
        "--strict", action="store_true", default=None, help="let notes fail the check too"
    )
    parser.add_argument(
        "--page", metavar="FILE.html", help="also write the results, summary and graph as a page"
    )
    parser.add_argument("--run", metavar="RUN", help="replay steps of this run instead")
    parser.add_argument("--steps", type=int, metavar="N", help="how many to replay (default: 3)")
    parser.add_argument(
        "--devices", type=int, metavar="N", help="compare N devices with one (default: up to 4)"
    )
    flags.add_platform_flag(parser)
    flags.add_trust_flag(parser)


def run_check(arguments: argparse.Namespace) -> None:
    """Check a model's properties, or replay a run's steps, and name the module at fault."""
    if (arguments.model is None) == (arguments.run is None):
        raise UsageError("check: give one of MODEL, FILE.py:CASE and --run=RUN.")
    if arguments.model is not None and arguments.steps is not None:
        raise UsageError("--steps goes only with --run.")
    for flag in ("only", "page", "strict"):
        if arguments.run is not None and getattr(arguments, flag) is not None:
            raise UsageError(f"--{flag} does not go with --run.")
    with startup.importing_libraries(arguments):
        from haiku_models.launch import checks

    checks.start_devices(arguments.devices, arguments.platform)
    if arguments.run is not None:
        reports = checks.of_run(
            arguments.run, arguments.devices, arguments.steps, _announce, arguments.trust_run_code
        )
    else:
        only = None if arguments.only is None else arguments.only.replace(",", " ").split()
        reports = checks.of_model(
            arguments.model, only, arguments.page, _announce, strict=bool(arguments.strict)
        )
    failed: list[str] = []
    for index, report in enumerate(reports):
        _announce("")
        if index:
            print()
        print(report, flush=True)
        failed += report.failed
    if failed:
        raise RunError(f"the check failed: {', '.join(dict.fromkeys(failed))}.")


def _announce(name: str) -> None:
    """Shows, on a terminal, what is being checked."""
    if sys.stderr.isatty():
        print("\r\x1b[K" + (name and f"Checking {name}..."), end="", file=sys.stderr, flush=True)


def doctor_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `doctor`."""
    flags.add_platform_flag(parser)


def run_doctor(arguments: argparse.Namespace) -> None:
    """Examine the installation and the devices, and say what to do about each fault."""
    from haiku_models.doctor import examination

    print("Starting JAX and running the checks...", file=sys.stderr)
    examined = examination.examine(arguments.platform)
    print(examined, flush=True)
    if examined.problems:
        raise RunError(f"the installation has {counted(examined.problems, 'problem')}.")


def list_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `list`."""
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="show this recipe's keys and their defaults"
    )


def run_list(arguments: argparse.Namespace) -> None:
    """Show the recipes and models, or the keys of one recipe."""
    from haiku_models.config import loading

    if arguments.recipe:
        from haiku_models.config import resolve

        keys = resolve.short_keys(resolve.resolve(arguments.recipe, by_rule=False).to_dict())
        _show("Keys (--config.KEY=VALUE)", {key: repr(keys[key]) for key in sorted(keys)})
        return
    _show("Recipes (--config=NAME)", loading.recipes())
    print()
    _show("Models (--config.model.name=NAME)", json.loads(MODELS.read_bytes()))


def _show(title: str, rows: Mapping[str, str]) -> None:
    width = max(map(len, rows))
    print(f"{title}:", *(f"  {name:<{width}}  {text}" for name, text in rows.items()), sep="\n")
