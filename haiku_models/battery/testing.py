"""The battery as pytest tests."""

import functools
from collections.abc import Callable, Iterable, Mapping

from haiku_models.battery import runner
from haiku_models.nets.case import Case


def as_tests(
    cases: Case | Mapping[str, Case], *, only: Iterable[str] | None = None
) -> Callable[..., None]:
    """Returns a test function with a test for each property of each case.

    Assign it to a name that starts with `test_`. A property that cannot apply is a skipped test.
    """
    import pytest

    named = {"": cases} if isinstance(cases, Case) else dict(cases)
    pairs = [(name, wanted) for name in named for wanted in runner.chosen(only)]

    @functools.lru_cache(maxsize=1)  # A case's tests come together, and share what is compiled.
    def battery(name: str) -> runner.Battery:
        return runner.Battery(named[name], name)

    ids = ["-".join(filter(None, pair)) for pair in pairs]

    @pytest.mark.parametrize(("case_name", "property_name"), pairs, ids=ids)
    def test(case_name: str, property_name: str) -> None:
        result = battery(case_name).result(property_name)
        if result.status == "skipped":
            pytest.skip(result.summary)
        if result.status == "failed":
            pytest.fail(str(result), pytrace=False)

    return test
