"""Lets a launch's flags through absl, for scripts that start with `app.run`, as jaxline's do.

absl only has to accept them: `platform.main` reads the command line itself.
"""

import sys

from absl import flags

from haiku_models.config.flags import split_overrides


class _ConfigFlag(flags.Flag):
    """`--config`. absl must know every flag by name, so this declares the `--config.KEY` ones."""

    def parse(self, argument: str | None) -> None:
        for word in sys.argv:
            for key in split_overrides([word])[0]:
                _declare(f"config.{key}", takes_value="=" in word)
        super().parse(argument)


def declare() -> None:
    """Declares the launch flags. A script's own flag of the same name takes their place."""
    if "config" not in flags.FLAGS:
        parser, serializer = flags.ArgumentParser[str](), flags.ArgumentSerializer[str]()
        text = "A recipe's name or a config file."
        flags.DEFINE_flag(
            _ConfigFlag(parser, serializer, "config", None, text, allow_override=True)
        )
    for name in ("jaxline_mode", "devices"):
        _declare(name, takes_value=True)
    for name in ("restart", "verbose"):
        _declare(name, takes_value=False)


def were_parsed() -> bool:
    """Whether absl has taken the launch flags out of the arguments that `main` is given."""
    return "config" in flags.FLAGS and bool(flags.FLAGS["config"].present)


def _declare(name: str, *, takes_value: bool) -> None:
    if name not in flags.FLAGS:
        text = "See `haiku-models train --help`."
        if takes_value:
            flags.DEFINE_string(name, None, text, allow_override=True)
        else:
            flags.DEFINE_bool(name, False, text, allow_override=True)
