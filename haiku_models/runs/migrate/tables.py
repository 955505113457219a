"""Upgrading how a run reads and encodes a table."""

from collections.abc import Mapping
from typing import Any


def conventions(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The first release read times in UTC. Neither release knew of markers or cell formats."""
    return {"styles": {}, "local_times": False, "literal_numbers": True, **stored}


def encoder(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades the preprocessing.json of a table recipe."""
    return {"kind": "tables", **stored}
