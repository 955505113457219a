"""Writes what a peer needs to do a recipe's work: settings.json, and its batches in batches.npz.

peer_inputs.py FOLDER RECIPE SETTINGS_AS_JSON
"""

import json
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from haiku_models.config import resolve
from haiku_models.launch import job
from haiku_models.runs import files
from haiku_models.tasks.graphs import packing, strata
from haiku_models.training import program

STEPS, NEIGHBOURS = 40, 12


def crystals(experiment: Any) -> dict[str, np.ndarray]:
    """The first step's crystals in the original's dense form, with no padding."""
    encoder = experiment.task.encoder
    table, keys = encoder.strata.table, program.shuffle_keys(experiment.seeds[0])
    ids = strata.draw(table, keys, np.int32(0), np.arange(len(table)))
    ids = ids[ids != packing.NO_GRAPH]
    graphs, targets = encoder.train.inputs, encoder.train.targets
    capacity = packing.Capacity(graphs.num_nodes[ids].sum(), graphs.num_edges[ids].sum())
    inputs = encoder.model_inputs(packing.pack(packing.arrays(graphs), ids, capacity), None)
    inputs = {name: np.array(array) for name, array in inputs.items()}
    senders, receivers = inputs["edges"]
    slots = np.searchsorted(receivers, np.arange(capacity.nodes))[:, None] + np.arange(NEIGHBOURS)
    slots = np.minimum(slots, capacity.edges - 1)
    return {name: inputs[name] for name in ("atom_features", "num_atoms", "segment_ids")} | {
        "neighbor_indices": senders[slots].astype(np.int64),
        "bond_features": inputs["bond_features"][slots],
        "targets": targets[ids].astype(np.float32),
    }


def text(experiment: Any) -> dict[str, np.ndarray]:
    """Tokens and labels [steps, B, T] from all over the text."""
    ring, shape = experiment.task.ring, (STEPS, experiment.config.batch_size)
    segments = np.random.default_rng(0).integers(len(ring.tokens), size=shape)
    return {
        "tokens": ring.tokens[segments].astype(int),
        "labels": ring.labels[segments].astype(int),
    }


def main(folder: str, recipe: str, given: str) -> None:
    """Writes the resolved config, with the count of parameters for a peer to check."""
    config = resolve.resolve(recipe, json.loads(given))
    settings = resolve.short_keys(files.plain(config))
    if not recipe.startswith("rl_"):
        experiment: Any = job.prepare(config).experiment
        shapes = jax.tree.leaves(experiment.weight_shapes().params)
        settings["parameters"] = sum(leaf.size for leaf in shapes)
        if recipe == "text_transformer_xl":
            settings["vocab_size"] = experiment.task.vocabulary.size
        if batches := {"crystal_cgcnn": crystals, "text_transformer_xl": text}.get(recipe):
            np.savez(Path(folder, "batches.npz"), **batches(experiment))
    Path(folder, "settings.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    main(*sys.argv[1:])
