"""The commands that launch training, or plan it. A `run_` docstring is its line in `--help`."""

import argparse

from haiku_models.cli import startup
from haiku_models.compat import legacy
from haiku_models.config import flags
from haiku_models.errors import UsageError, check_choice
from haiku_models.hardware import backends
from haiku_models.launch.stopping import StopRequest
from haiku_models.planning.gpus import GPUS


def train_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `train`."""
    flags.add_launch_flags(parser)
    parser.add_argument(
        "--experiment", metavar="FILE.py:CLASS", help="run this class instead of the recipe's own"
    )


def run_train(arguments: argparse.Namespace) -> None:
    """Train a recipe, resume it, or evaluate it."""
    if arguments.experiment:
        arguments.overrides["experiment"] = arguments.experiment
    backends.keep_freed_memory(arguments.platform)
    with (stop := StopRequest()).watching(arguments.time_limit):
        with startup.importing_libraries(arguments):
            from haiku_models import platform

        platform.launch(arguments, stop=stop)


def script_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `run`."""
    parser.usage = "haiku-models run [FLAGS] SCRIPT.py | -m MODULE [ITS ARGUMENTS]..."
    flags.add_process_flags(parser)


def split_script(words: list[str]) -> tuple[list[str], list[str]]:
    """Splits this command's flags from the script's words, which start with its name or -m."""
    start = next((i for i, w in enumerate(words) if w == "-m" or w.endswith(".py")), len(words))
    run_flags = words[:start]
    script = words[start:]
    if script in ([], ["-m"]) and not {"-h", "--help"} & set(run_flags):
        raise UsageError("run: expected SCRIPT.py or -m MODULE, and then that script's arguments.")
    if legacy.FLAG in script:
        run_flags.append(legacy.FLAG)
    return run_flags, [word for word in script if word != legacy.FLAG]


def run_script(arguments: argparse.Namespace) -> None:
    """Run a jaxline script that has its own main(), on current JAX."""
    from haiku_models import platform

    platform.run_script(arguments, arguments.rest)


def sweep_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `sweep`."""
    flags.add_config_flag(parser)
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


def run_sweep(arguments: argparse.Namespace) -> None:
    """Train a recipe with many settings, and rank them on validation data."""
    with (stop := StopRequest()).watching(arguments.time_limit):
        with startup.importing_libraries(arguments):
            from haiku_models.launch import process
            from haiku_models.sweeps.sweep import Sweep

        process.start(arguments)
        seeds = {} if arguments.seeds is None else {"seeds": arguments.seeds}
        options = {k: vars(arguments)[k] for k in ("metric", "devices", "search", "trials", "seed")}
        sweep = Sweep(arguments.config, arguments.overrides | seeds, arguments.over, **options)
        print(sweep.run(arguments.trial, stop))


def plan_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags of `plan`."""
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


def run_plan(arguments: argparse.Namespace) -> None:
    """Compile a recipe for some devices, and say whether it fits them. It trains nothing."""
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
