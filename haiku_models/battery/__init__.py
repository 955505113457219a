"""Checks the properties that every Haiku model should have, and names the module at fault."""

from haiku_models.battery.report import Finding, Report, Result
from haiku_models.battery.runner import PROPERTIES, Battery, as_tests, check
from haiku_models.nets.case import Case, Causality, Padding, Permutation

__all__ = [
    "PROPERTIES",
    "Battery",
    "Case",
    "Causality",
    "Finding",
    "Padding",
    "Permutation",
    "Report",
    "Result",
    "as_tests",
    "check",
]
