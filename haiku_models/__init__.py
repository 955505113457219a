"""An experiment harness on dm-haiku and jaxline.

Importing this package loads nothing heavy: take what you need with
`from haiku_models import load, nets, platform, train`.
"""

import importlib
from typing import Any

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name in ("load", "train"):
        return getattr(importlib.import_module("haiku_models.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
