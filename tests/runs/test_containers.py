import collections
import dataclasses
import enum
import json
import random
import subprocess
import types
from pathlib import Path

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import optax
import pytest
from ml_collections import ConfigDict

from haiku_models.errors import UsageError
from haiku_models.runs import containers
from haiku_models.runs.store import Series

Renamed = collections.namedtuple("Pair", "left right")
Phase = enum.Enum("Phase", "WARM COLD")


@chex.dataclass(frozen=True)
class Mappable:
    mean: jax.Array


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    count: int
    phase: Phase


@jax.tree_util.register_pytree_node_class
class Node:
    def __init__(self, value, label):
        self.value, self.label = value, label

    def tree_flatten(self):
        return (self.value,), self.label

    @classmethod
    def tree_unflatten(cls, label, children):
        return cls(*children, label)


def through_the_disk(value, *present):
    tree, outline = containers.take_apart({"value": value})
    series = Series(Path("series"))
    series.save(0, tree)
    series.wait()
    given = [{"value": own} for own in present]
    return containers.put_together(series.load()[1], json.loads(json.dumps(outline)), *given)[
        "value"
    ]


def test_a_state_comes_back_in_its_own_containers_with_nothing_to_go_by():
    params = {"net/~/linear": {"w": jnp.ones((2, 3), jnp.bfloat16), "b": jnp.zeros(0)}}
    inner = optax.inject_hyperparams(optax.adamw)(0.1)
    state = [
        optax.MultiSteps(optax.chain(optax.clip(1.0), inner), 2).init(params),
        hk.data_structures.to_immutable_dict(params),
        jmp.DynamicLossScale(jnp.float32(8)),
        Renamed(None, ()),
        {1: np.float32(2), 2: np.arange(3.0), 3: Mappable(mean=jnp.ones(1))},
        collections.OrderedDict(z=Node(jnp.ones(2), "a label"), a=Slotted(3, Phase.COLD)),
        {"": True, "{}": {}, "inf": float("inf")},
    ]
    found = through_the_disk(state)
    assert jax.tree.structure(found) == jax.tree.structure(state)
    for new, old in zip(*map(jax.tree.leaves, (found, state)), strict=True):
        assert (type(new), np.asarray(new).dtype) == (type(old), np.asarray(old).dtype)
        np.testing.assert_array_equal(new, old)


def test_what_is_no_pytree_comes_back_too():
    state = {
        (1, "a"): {1: b"\0", "1": Path("x")},
        Phase.WARM: types.SimpleNamespace(seen={1, 2}, last=collections.deque([1.5], 4)),
        "counts": collections.defaultdict(list, a=[1]),
        "config": ConfigDict({"a": {"b": None}}),
    }
    found = through_the_disk(state)
    assert found == state
    assert (found["counts"]["new"], found[Phase.WARM].last.maxlen) == ([], 4)


def test_generators_go_on_where_they_were():
    generators = [np.random.default_rng(1), np.random.RandomState(2), random.Random(3)]
    *found, key = through_the_disk([*generators, jax.random.key(4)])
    assert [own.random() for own in found] == [own.random() for own in generators]
    assert key == jax.random.key(4)


def test_what_cannot_be_saved_is_named_and_is_taken_from_the_constructor(caplog):
    fresh = iter([1, 2])
    assert through_the_disk({"data": iter([]), "n": 1}, {"data": fresh}) == {"data": fresh, "n": 1}
    assert "value/data is a list_iterator, which cannot be saved" in caplog.text
    with pytest.raises(UsageError, match="lacks value/data"):
        through_the_disk({"data": iter([])}, None)


@pytest.mark.parametrize("kind", ["record", "named tuple", "mapping"])
def test_an_outline_cannot_name_just_any_class(kind):
    outline = {"kind": kind, "module": "subprocess", "class": subprocess.Popen.__name__}
    with pytest.raises(UsageError, match=r"holds a subprocess\.Popen"):
        containers.put_together({}, outline | {"children": {}})
