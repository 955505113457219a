"""benchmarks/battery.py's faults still apply to the source, and it can judge one."""

import pytest

from cases import seeding
from haiku_models.nets import registry


@pytest.mark.parametrize("name", ["faults", "unseen_faults"])
def test_every_fault_edits_its_file_and_names_a_case(name):
    for seed in seeding.read(name):
        compile(seed.edited()[0], seed.file, "exec")
        entry, kind = seed.case.split(": ")
        assert kind in registry.cases(entry)


@pytest.mark.slow
def test_a_fault_is_caught_in_the_layer_where_its_line_runs():
    (seed,) = [s for s in seeding.read("faults") if "the batch's largest" in s.what]
    found = seeding.verdict(seed)
    assert (found.failed, found.named, found.edited) == ("pmap", "control_mlp", ["control_mlp"])
