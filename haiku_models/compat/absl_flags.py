"""A launch's flags in absl, where jaxline's scripts and experiments look for them.

absl only has to accept most of them: `platform.main` reads the command line itself.
"""

import itertools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict

from haiku_models.config import sources
from haiku_models.config.flags import Parser, add_launch_flags, split_overrides, with_flagfiles
from haiku_models.errors import UsageError

_HELP = "See `haiku-models train --help`."


class _ConfigFlag(flags.Flag):
    """`--config`, whose value is resolved to a config when it is first read."""

    resolve: Callable[[], ConfigDict] | None = None

    @property
    def value(self) -> Any:
        if self.present and isinstance(self._value, str) and self.resolve:
            self._value = self.resolve()
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        self._value = value

    def parse(self, argument: str | None) -> None:
        """absl must know every flag by name, so this declares the `--config.KEY` ones."""
        words = with_flagfiles(sys.argv[1:])
        for word, following in itertools.pairwise([*words, "--"]):
            for key in split_overrides([word])[0]:
                _declare(f"config.{key}", takes_value="=" in word or following[:2] != "--")
        super().parse(argument)


def declare(resolve: Callable[[], ConfigDict] | None = None) -> None:
    """Declares the launch flags. A script's own flag of the same name takes their place."""
    if "config" not in flags.FLAGS:
        parser = flags.ArgumentParser[str]()
        serializer = flags.ArgumentSerializer[str]()
        flag = _ConfigFlag(parser, serializer, "config", None, _HELP, allow_override=True)
        flag.resolve = resolve
        flags.DEFINE_flag(flag)
    add_launch_flags(launch := Parser())
    for name, is_switch in launch.names().items():
        default = "train" if name == "jaxline_mode" else None
        _declare(name, takes_value=not is_switch, default=default)


def were_parsed() -> bool:
    """Whether absl has taken the launch flags out of the arguments that `main` is given."""
    return "config" in flags.FLAGS and bool(flags.FLAGS["config"].present)


def parsed_config() -> ConfigDict | None:
    """`FLAGS.config` with a script's edits, unless the script has defined that flag itself."""
    return flags.FLAGS.config if isinstance(flags.FLAGS["config"], _ConfigFlag) else None


def publish(config: ConfigDict, mode: str) -> None:
    """Sets `FLAGS.config` and `FLAGS.jaxline_mode`."""
    flags.FLAGS["config"].value = config
    flags.FLAGS["jaxline_mode"].value = mode


def without_users(words: Sequence[str]) -> list[str]:
    """Drops the flags that the user's own files define. Their values are left as stray words."""
    names = set(_users_flags()) - {"config"}
    return [word for word in words if word.partition("=")[0].removeprefix("--") not in names]


def parse_others(words: Sequence[str], refuse: Callable[[str], UsageError]) -> None:
    """Has absl parse the flags that are not a launch's, once the user's files are loaded."""
    if not words and not _users_flags():
        return
    try:
        stray = flags.FLAGS(["haiku-models", *words])[1:]
    except flags.UnrecognizedFlagError as error:
        raise refuse(f"--{error.flagname}") from error
    except flags.Error as error:
        raise UsageError(str(error)) from error
    if stray:
        raise UsageError(f"unrecognized arguments: {' '.join(stray)}. {_HELP}")


def given_by_user() -> dict[str, Any]:
    """The values of the user's own flags that are not at their defaults, as "--NAME"."""
    defined = _users_flags().items()
    return {
        f"--{name}": f.value for name, f in defined if name != "config" and f.value != f.default
    }


def _users_flags() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, defined in flags.FLAGS.flags_by_module_dict().items():
        module = sys.modules.get(name)  # absl files a script's flags under its path.
        file = sources.file_of(module) if module else Path(name).resolve()
        if file is not None and file.is_file() and sources.is_users(file):
            found |= {flag.name: flag for flag in defined if flag.help != _HELP}
    return found


def _declare(name: str, *, takes_value: bool, default: str | None = None) -> None:
    if name not in flags.FLAGS:
        if takes_value:
            flags.DEFINE_string(name, default, _HELP, allow_override=True)
        else:
            flags.DEFINE_bool(name, False, _HELP, allow_override=True)
