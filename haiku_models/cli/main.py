"""The `haiku-models` command. Each command imports its heavy parts only once it runs."""

import gc
import sys
from collections.abc import Sequence

import haiku_models
from haiku_models import console
from haiku_models.cli import (
    check,
    doctor,
    evaluate,
    export,
    listing,
    plan,
    predict,
    report,
    sample,
    script,
    sweep,
    train,
)
from haiku_models.config.flags import Parser
from haiku_models.errors import UsageError, suggestion
from haiku_models.hardware import backends

_COMMANDS = {
    "train": train,
    "run": script,
    "predict": predict,
    "evaluate": evaluate,
    "sample": sample,
    "sweep": sweep,
    "report": report,
    "export": export,
    "plan": plan,
    "check": check,
    "doctor": doctor,
    "list": listing,
}
_EXAMPLES = """\
examples:
  haiku-models train --config=table_gln
  haiku-models train --config=table_mlp --config.data.path=houses.csv --config.data.target=price
  haiku-models predict runs/table_mlp-HASH new_houses.csv
  haiku-models check my_model.py:CASE

`haiku-models COMMAND --help` shows a command's flags."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that `argv` gives, by default the process's, and returns the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None:  # Importing, tracing and reading rows make many objects, and few cycles.
        gc.set_threshold(100_000, 20, 20)
    return console.run_command(lambda: _dispatch(words))


def _dispatch(words: list[str]) -> None:
    name = words[0] if words else "--help"
    if name in ("-h", "--help", "help"):
        commands = [f"  {key:<9}{module.__doc__}" for key, module in _COMMANDS.items()]
        print(
            "usage: haiku-models COMMAND ...", "", "commands:", *commands, "", _EXAMPLES, sep="\n"
        )
    elif name == "--version":
        print(f"haiku-models {haiku_models.__version__}")
    elif name not in _COMMANDS:
        raise UsageError(f"there is no command {name!r}. {suggestion(name, _COMMANDS)}")
    else:
        command = _COMMANDS[name]
        parser = Parser(prog=f"haiku-models {name}", description=command.__doc__)
        command.add_flags(parser)
        own, rest = script.split(words[1:]) if command is script else (words[1:], [])
        arguments = parser.parse(own)
        arguments.rest = rest
        console.set_up(verbose=bool(getattr(arguments, "verbose", False)))
        if command not in (train, script):
            backends.share_memory()
        command.run(arguments)
