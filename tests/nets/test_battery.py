"""Every model of the registry has the battery's properties, and keeps its parameters' names."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path

import haiku as hk
import jax
import numpy as np
import pytest

from haiku_models import battery, nets
from haiku_models.battery import arrays
from haiku_models.nets import registry


def computation(case):
    subject = battery.Battery(case).subject
    start = subject.start
    params, state = jax.eval_shape(subject.init(), start).values()
    jaxpr = jax.make_jaxpr(subject.apply())(start._replace(params=params, state=state))
    jaxpr = re.sub("0x[0-9a-f]+", "", str(jaxpr))
    return jaxpr, repr(dataclasses.replace(case, forward=len, inputs=()))


def distinct_cases():
    """ResNets that differ only in size have small forms that compute the same: one is checked."""
    found = {}
    for name, entry in nets.MODELS.items():
        for kind, case in registry.cases(name).items():
            form = computation(case) if entry.family == "image" else (name, kind)
            found.setdefault(form, (f"{name} {kind}", case))
    return dict(found.values())


CASES = distinct_cases()
SNAPSHOT = Path(__file__).with_name("parameters.json")

# CI has no time for every property of every case. `benchmarks/battery.py registry` runs them all.
IN_FULL = ("resnet", "gaussian_gln", "bernoulli_gln", "cgcnn", "transformer_xl")
TRANSFORMS = ["jit", "vmap", "remat", "scan", "numpy_inputs"]
DECLARED = ["state", "batch_independence", "padding", "causality", "permutation"]
OTHER_MODE = [  # of a model that has a case in training too
    *("resnet predicting", "transformer_xl predicting", "gaussian_gln last neuron"),
    *("gaussian_gln predicting", "bernoulli_gln predicting", "cgcnn predicting"),
    *("schnet predicting", "sparse_gcn predicting", "pad_gcn predicting"),
]
LONGER = ["s3d with a mixed block"]
WHOLE = [name for name in CASES if name.split()[0] in IN_FULL and name not in OTHER_MODE]
OTHERS = [name for name in CASES if name not in WHOLE + OTHER_MODE + LONGER]


def as_tests(names, only=None):
    return pytest.mark.slow(battery.as_tests({name: CASES[name] for name in names}, only=only))


def models_of(names):
    return {name.split()[0] for name in names}


test_property = as_tests(WHOLE)
test_other_model = as_tests(OTHERS, [*TRANSFORMS, "gradients", "dtypes", *DECLARED])
test_other_mode = as_tests(OTHER_MODE, DECLARED)
test_longer_form = as_tests(LONGER, ["dtypes"])


def test_every_model_gets_the_transforms_and_the_main_ones_get_everything():
    assert models_of(WHOLE) == set(IN_FULL)
    assert models_of(WHOLE + OTHERS) == models_of(CASES)


def classes_used(case):
    used = set()

    def note(method, args, kwargs, context):
        used.add(type(context.module))
        return method(*args, **kwargs)

    subject = battery.Battery(case).subject
    with hk.intercept_methods(note):
        jax.eval_shape(subject.init(), subject.start)
    return used


@pytest.mark.slow
def test_every_entry_and_every_exported_module_has_a_case():
    assert [name for name in nets.MODELS if not registry.cases(name)] == []
    exported = [getattr(nets, name) for name in nets.__all__]
    modules = {item for item in exported if isinstance(item, type) and issubclass(item, hk.Module)}
    assert nets.MLP in modules
    assert modules - set().union(*map(classes_used, CASES.values())) == set()


def inputs(name):
    def zeros(*shape, dtype="f"):
        return np.zeros(shape, dtype)

    ids, counts, tokens = zeros(4, dtype=int), zeros(2, dtype=int), zeros(2, 8, dtype=int)
    special = {
        "rl_conv": zeros(2, 5, 5, 4),
        "s3d": zeros(2, 4, 16, 16, 3),
        **dict.fromkeys(("cnn_lstm", "smooth_cnn_lstm"), tokens),
        "transformer_xl": {"tokens": tokens},
        "bow2text": {"tokens": tokens, "bow": zeros(2, 5)},
        "graph2text": {
            "tokens": tokens[:1],
            "graphs": nets.GraphsTuple(zeros(4, 5), zeros(4, 3), ids, ids, None, counts, None),
        },
        "pad_gcn": {"node_feats": zeros(2, 4, 5), "adj": zeros(2, 4, 4)},
        "sparse_gcn": {
            "node_feats": zeros(4, 5),
            "adj": zeros(2, 3, dtype=int),
            "graph_idx": ids,
            "num_nodes": counts,
        },
        "cgcnn": {
            "neighbor_indices": zeros(4, 3, dtype=int),
            "atom_features": zeros(4, 92),
            "bond_features": zeros(4, 3, 41),
            "num_atoms": counts,
            "segment_ids": ids,
        },
    }
    special["schnet"] = special["cgcnn"]
    return special.get(name, zeros(2, 16, 16, 3) if takes_images(name) else zeros(2, 5))


def takes_images(name):
    return nets.MODELS[name].family in ("image", "stochastic", "byol")


def variables(name, info):
    _, init = nets.get_model(name, info)
    is_training = not takes_images(name) and name != "s3d"  # It is quicker to trace without.
    params, state = jax.eval_shape(
        lambda: init(jax.random.key(0), (inputs(name), None), is_training)
    )
    found = {
        jax.tree_util.keystr(path, simple=True, separator="/"): arrays.describe(leaf)
        for path, leaf in jax.tree.leaves_with_path({"params": params, "state": state})
    }
    return found if len(found) < 50 else hashlib.sha256(json.dumps(found).encode()).hexdigest()


@pytest.mark.slow
def test_parameter_names_and_shapes_are_those_that_checkpoints_hold():
    """For a new model, add its part of `parameters.new.json`. A change needs a migration."""
    infos = {"regression": {"num_targets": 2}, "classification": {"num_classes": 3}}
    infos |= {"control": {"num_outputs": 3}, "text": {"vocab_size": 5000}, "triples": {}}
    infos |= {"embedding": {}}
    found = {
        f"{name} for {task}": variables(name, infos[task])
        for name, entry in nets.MODELS.items()
        for task in entry.tasks
        # Only the size of their last layer depends on the task.
        if not (task == "regression" and entry.family in ("image", "video", "sentence"))
    }
    new = Path("parameters.new.json").resolve()
    new.write_text(json.dumps(found, indent=2) + "\n")
    assert found == json.loads(SNAPSHOT.read_text()), f"today's are in {new}"
