"""CGCNN's training step through the harness, against plain PyTorch on the same crystals.

    .venv/bin/python benchmarks/cgcnn_step.py FOLDER --peer=PYTHON_WITH_TORCH

The harness repeats one step of the recipe, with its packing, padding, tied neighbours, clipping and
metrics. The peer gets that step's crystals ready on 12 neighbours, with no padding.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from resnet_step import KEEP_MEMORY

from haiku_models.config.resolve import resolve
from haiku_models.launch import job
from haiku_models.tasks.graphs import packing, strata
from haiku_models.training import program

STEPS, ROUNDS, NEIGHBOURS = 30, 3, 12


def first_batch(experiment: Any) -> dict[str, np.ndarray]:
    """Step 0's crystals in the original's dense form."""
    table, keys = experiment.strata.table, program.shuffle_keys(experiment.seeds[0])
    ids = strata.draw(table, keys, np.int32(0), np.arange(len(table)))
    ids = ids[ids != packing.NO_GRAPH]
    graphs, targets = experiment.training_graphs()
    room = packing.Room(graphs.num_nodes[ids].sum(), graphs.num_edges[ids].sum())
    inputs = experiment.model_inputs(packing.pack(packing.arrays(graphs), ids, room), None)
    inputs = {name: np.array(array) for name, array in inputs.items()}
    senders, receivers = inputs["edges"]
    slots = np.searchsorted(receivers, np.arange(room.nodes))[:, None] + np.arange(NEIGHBOURS)
    slots = np.minimum(slots, room.edges - 1)
    return {name: inputs[name] for name in ("atom_features", "num_atoms", "segment_ids")} | {
        "neighbor_indices": senders[slots].astype(np.int64),
        "bond_features": inputs["bond_features"][slots],
        "targets": targets[ids].astype(np.float32),
    }


def milliseconds(experiment: Any) -> float:
    """The median time of step 0, after three to warm up."""
    times = []
    for _ in range(3 + STEPS):
        began = time.perf_counter()
        experiment.run_steps(0, 1)
        experiment.program.metrics()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times[3:])


def main() -> None:
    """Alternates the two, and prints each round."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--peer", required=True)
    parser.add_argument("--batch_size", type=int, default=32)
    arguments = parser.parse_args()
    settings = {"data.path": arguments.folder, "batch_size": arguments.batch_size}
    experiment = job.prepare(resolve("crystal_cgcnn", settings)).experiment
    batch, script = first_batch(experiment), Path(__file__).with_name("cgcnn_step_peer.py")
    print(f"{len(batch['num_atoms'])} crystals, {len(batch['segment_ids']):,} atoms")
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(path := f"{scratch}/batch.npz", **batch)
        for _ in range(ROUNDS):
            ours, command = milliseconds(experiment), [arguments.peer, script, path, str(STEPS)]
            theirs = float(subprocess.check_output(command, env=os.environ | KEEP_MEMORY))
            print(f"harness {ours:.1f} ms, PyTorch {theirs:.1f} ms: {theirs / ours:.2f} times")


if __name__ == "__main__":
    main()
