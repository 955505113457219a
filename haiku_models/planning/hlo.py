"""What a compiled program does between its devices and with the host, read from its HLO."""

import collections
import functools
import re

from haiku_models.training.program import BLOCKS_SCOPE

_COMPUTATION = re.compile(r"^(ENTRY )?%?(\S+) \(.*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute|collective-broadcast)"
    r"(?:-start)?\("
)
_CALLED = re.compile(r"\b(?:body|condition|calls|to_apply)=%?([\w.-]+)")
_BRANCHES = re.compile(r"branch_computations=\{([^}]*)\}|(?:true|false)_computation=([%\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_HOST_CALL = re.compile(r'custom_call_target="[^"]*callback| (?:infeed|outfeed)\(|is_host_transfer')


def collectives(text: str) -> dict[str, int]:
    """Counts each kind as often as it runs.

    A loop whose length is known only when it runs, as that over the steps, counts as one turn. Of
    a conditional, the branch with the most counts.
    """
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    @functools.cache
    def count(name: str) -> collections.Counter[str]:
        total = collections.Counter[str]()
        for line in bodies[name].splitlines():
            if " async-done(" in line or " async-update(" in line:  # Its start has counted.
                continue
            if f"/{BLOCKS_SCOPE}/" in line or f"({BLOCKS_SCOPE})/" in line:  # the same steps again
                continue
            total.update(_COLLECTIVE.findall(line)[:1])
            trips = _TRIPS.search(line)
            times = int(trips[1]) if trips else 1
            for called in _CALLED.findall(line):
                total.update({kind: times * number for kind, number in count(called).items()})
            branches = re.findall(r"[\w.-]+", str(_BRANCHES.findall(line)))
            total.update(max(map(count, branches), key=collections.Counter.total, default={}))
        return total

    (entry,) = (name for is_entry, name, _ in found if is_entry)
    return dict(sorted((+count(entry)).items()))


def host_calls(text: str) -> int:
    """Counts the places at which it calls Python, or exchanges arrays with the host."""
    return sum(bool(_HOST_CALL.search(line)) for line in text.splitlines())
