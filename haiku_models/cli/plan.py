"""Compile a recipe for some devices, and say whether it fits them. It trains nothing."""

import argparse

from haiku_models.config import flags
from haiku_models.errors import UsageError, check_choice
from haiku_models.hardware import backends
from haiku_models.planning.gpus import GPUS


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    flags.add_config_flag(parser)
    parser.add_argument(
        "--devices", type=int, metavar="N", help="how many (default: 1 GPU, or what train takes)"
    )
    parser.add_argument(
        "--gpu",
        type=str.lower,
        metavar="KIND",
        help=f"{', '.join(GPUS)}, of which none need be here (default: this machine's devices)",
    )
    flags.add_platform_flag(parser)
    parser.add_argument("--output", metavar="FILE.json", help="also write the figures there")


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    from haiku_models.planning import compiler

    if arguments.gpu is not None:
        check_choice("--gpu", arguments.gpu, GPUS)
        if arguments.platform is not None:
            raise UsageError("--platform chooses among this machine's devices: give it or --gpu.")
        compiler.use()
        backends.start(platform="cpu")
    from haiku_models.config import resolve
    from haiku_models.planning import footprint, plan
    from haiku_models.runs import files

    target = arguments.output and files.output_path("--output", arguments.output, ".json")
    machine = footprint.machine(arguments.devices, arguments.gpu, arguments.platform)
    if arguments.devices is None and arguments.gpu is None:
        count = footprint.default_count(resolve.resolve(arguments.config, arguments.overrides))
        machine = footprint.machine(count, None, arguments.platform)
    made = plan.make(arguments.config, arguments.overrides, machine)
    print(made)
    if target:
        files.write_json(target, made.to_json())
