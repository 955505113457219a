"""Show the recipes and models, or the keys of one recipe."""

import argparse
from collections.abc import Mapping


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="show this recipe's keys and their defaults"
    )


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    from haiku_models.config import loading, resolve
    from haiku_models.nets import registry

    if arguments.recipe:
        keys = resolve.short_keys(resolve.resolve(arguments.recipe, by_rule=False).to_dict())
        _show("Keys (--config.KEY=VALUE)", {key: repr(keys[key]) for key in sorted(keys)})
        return
    _show("Recipes (--config=NAME)", loading.recipes())
    print()
    _show("Models (--config.model.name=NAME)", {k: e.summary for k, e in registry.MODELS.items()})


def _show(title: str, rows: Mapping[str, str]) -> None:
    width = max(map(len, rows))
    print(f"{title}:", *(f"  {name:<{width}}  {text}" for name, text in rows.items()), sep="\n")
