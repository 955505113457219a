"""Show the recipes and models, or the keys of one recipe."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

MODELS = Path(__file__).with_name("models.json")
"""The registry's summaries, so that listing them need not import JAX. A test keeps them alike."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="show this recipe's keys and their defaults"
    )


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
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
