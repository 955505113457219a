"""Names that have moved are still found, and the experiments stay shallow."""

import importlib
import operator

import pytest

from haiku_models import aliases
from haiku_models.config import loading
from haiku_models.config.resolve import resolve
from haiku_models.training.experiment import Experiment


@pytest.mark.parametrize("module", aliases.MOVED)
def test_every_moved_name_can_be_imported(module):
    old = importlib.import_module(f"haiku_models.{module}")
    for name, place in aliases.MOVED[module].items():
        where, _, attribute = place.partition(":")
        new = importlib.import_module(f"haiku_models.{where}")
        if name == "*":
            name = attribute = next(key for key in reversed(vars(new)) if key[0] != "_")
        assert getattr(old, name) is operator.attrgetter(attribute)(new)
    assert not hasattr(old, "never_there")


@pytest.mark.parametrize("recipe", loading.recipes())
def test_an_experiment_has_at_most_two_bases_of_ours(recipe):
    cls = loading.load_class(resolve(recipe).experiment)
    assert len([base for base in cls.__mro__ if issubclass(base, Experiment)]) <= 3
