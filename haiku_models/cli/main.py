"""The `haiku-models` command. Each command imports its heavy parts only once it runs."""

import functools
import importlib
import sys
from collections.abc import Sequence

import haiku_models
from haiku_models import console, stores
from haiku_models.cli import inspecting, startup, training, using
from haiku_models.config.flags import Parser
from haiku_models.errors import UsageError, suggestion
from haiku_models.hardware import backends

_COMMANDS = {
    "train": (training.train_flags, training.run_train),
    "run": (training.script_flags, training.run_script),
    "predict": (using.predict_flags, using.run_predict),
    "explain": (using.explain_flags, using.run_explain),
    "evaluate": (using.evaluate_flags, using.run_evaluate),
    "sample": (using.sample_flags, using.run_sample),
    "record": (using.record_flags, using.run_record),
    "sweep": (training.sweep_flags, training.run_sweep),
    "report": (using.report_flags, using.run_report),
    "export": (using.export_flags, using.run_export),
    "plan": (training.plan_flags, training.run_plan),
    "check": (inspecting.check_flags, inspecting.run_check),
    "doctor": (inspecting.doctor_flags, inspecting.run_doctor),
    "list": (inspecting.list_flags, inspecting.run_list),
}
_OF_A_FINISHED_RUN = ("predict", "explain", "evaluate", "sample", "record", "export")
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
    command = functools.partial(_dispatch, words, owns_process=argv is None)
    return console.run_command(lambda: startup.in_a_large_frame(command))


def _dispatch(words: list[str], *, owns_process: bool) -> None:
    if owns_process:
        startup.collect_rarely()
    name = words[0] if words else "--help"
    if name in ("-h", "--help", "help"):
        commands = [f"  {key:<9}{run.__doc__}" for key, (_, run) in _COMMANDS.items()]
        print(
            "usage: haiku-models COMMAND ...", "", "commands:", *commands, "", _EXAMPLES, sep="\n"
        )
    elif name == "--version":
        print(f"haiku-models {haiku_models.__version__}")
    elif name not in _COMMANDS:
        raise UsageError(f"there is no command {name!r}. {suggestion(name, _COMMANDS)}")
    else:
        add_flags, run = _COMMANDS[name]
        parser = Parser(prog=f"haiku-models {name}", description=run.__doc__)
        add_flags(parser)
        flags, script = training.split_script(words[1:]) if name == "run" else (words[1:], [])
        arguments = parser.parse(flags)
        arguments.rest = script
        arguments.owns_process = owns_process
        console.set_up(verbose=bool(getattr(arguments, "verbose", False)))
        if name not in ("train", "run"):
            backends.share_memory()
            backends.keep_freed_memory(getattr(arguments, "platform", None))
        if owns_process and name in _OF_A_FINISHED_RUN:
            with startup.importing_libraries(arguments):
                importlib.import_module("haiku_models.inference.predictor")
                importlib.import_module("haiku_models.runs.store").orbax_library()
            backends.keep_compilations(stores.cache_folder())
        run(arguments)
