"""The compatibility layer, for scripts and test suites that were written for jaxline.

It is a pytest plugin too: `pytest -p haiku_models.compat` applies it before any test.
"""

from haiku_models import aliases
from haiku_models.patches import apply, mend_kfac, restore_legacy_names

__all__ = ["apply", "mend_kfac", "restore_legacy_names"]
__getattr__ = aliases.of_module(__name__)


def pytest_configure() -> None:
    """Applies all of it, and has the launcher stand in for `jaxline.platform`."""
    apply()
    restore_legacy_names()
    from haiku_models import platform  # noqa: F401
