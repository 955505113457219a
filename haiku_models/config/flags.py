"""The flags of a launch. It imports nothing heavy, so that `--help` answers at once."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from haiku_models.errors import UsageError, nearest

MODES = ("train", "eval", "train_eval_multithreaded")
PLATFORMS = ("cpu", "gpu", "tpu")
OVERRIDE_PREFIX = "--config."


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `UsageError`, and knows its flags for suggestions."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def parse(self, argv: Sequence[str], *, others: bool = False) -> argparse.Namespace:
        """Parses `argv`, passing over unknown flags only if they may be `others`.

        `--config.KEY=VALUE` flags, if this parser has `--config`, are gathered as `overrides`.
        """
        known = [flag for action in self._actions for flag in action.option_strings]
        overrides, rest = split_overrides(argv) if "--config" in known else ({}, list(argv))
        namespace = argparse.Namespace(overrides=overrides)
        if others:
            return self.parse_known_args(rest, namespace)[0]
        for flag in (word.partition("=")[0] for word in rest if word.startswith("--")):
            if flag in (*known, "--"):
                continue
            if close := nearest(flag, known):
                raise UsageError(f"unknown flag {flag}. Did you mean {close}?")
            setting = f"; a setting is given as {OVERRIDE_PREFIX}{flag[2:]}=VALUE"
            self.error(f"unknown flag {flag}{setting if '--config' in known else ''}")
        return self.parse_args(rest, namespace)


def add_launch_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `haiku-models train` and an experiment run as a script share."""
    parser.add_argument(
        "--config",
        required=True,
        metavar="RECIPE",
        help="a recipe's name or a config file, with an optional :argument; "
        "change any of its keys with --config.KEY=VALUE",
    )
    parser.add_argument(
        "--jaxline_mode", default="train", metavar="MODE", help=f"one of {', '.join(MODES)}"
    )
    parser.add_argument(
        "--devices",
        type=int,
        metavar="N",
        help="use N local accelerators or, if there are none, N CPU devices "
        "(default: the most accelerators that divide the batch)",
    )
    add_platform_flag(parser)
    for flag, text in {
        "--restart": "set the run folder's old content aside and start afresh",
        "--verbose": "also show the log messages of jaxline, Orbax and JAX",
        "--jaxline_post_mortem": "open the debugger on an exception",
        "--jaxline_disable_pmap_jit": "run without pmap and jit, for debugging",
    }.items():
        parser.add_argument(flag, type=_boolean, nargs="?", const=True, metavar="BOOL", help=text)


def add_platform_flag(parser: argparse.ArgumentParser) -> None:
    """Adds the flag that asks for a kind of device."""
    parser.add_argument(
        "--platform",
        choices=PLATFORMS,
        help="run on this kind of device, and refuse to start if it is not usable "
        "(default: an accelerator if JAX finds one)",
    )


def split_overrides(argv: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Takes out ml_collections' forms: `--config.K=V`, `--config.K V`, and `--[no]config.K`."""
    overrides, rest = {}, []
    words = list(argv)
    while words:
        word = words.pop(0)
        if word.startswith("--noconfig."):
            overrides[word.removeprefix("--noconfig.")] = "False"
        elif word.startswith(OVERRIDE_PREFIX):
            key, equals, value = word.removeprefix(OVERRIDE_PREFIX).partition("=")
            if not equals:
                value = words.pop(0) if words and not words[0].startswith("--") else "True"
            overrides[key] = value
        else:
            rest.append(word)
    return overrides, rest


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"expected True or False, got {text!r}")
    return text.lower() in ("true", "1")
