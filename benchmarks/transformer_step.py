"""Transformer-XL's training step through the harness, against plain PyTorch on the same text.

    .venv/bin/python benchmarks/transformer_step.py TEXT --peer=PYTHON_WITH_TORCH [KEY=VALUE]...

Both have the recipe's sizes, memory, dropout, clipping and AdamW, and compute a tail cluster only
for its own labels.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from resnet_step import KEEP_MEMORY

from haiku_models.config.resolve import resolve
from haiku_models.launch import job

STEPS, FUSED, ROUNDS = 30, 5, 3


def milliseconds(experiment: Any) -> float:
    """The median time of a step, in dispatches of a few."""
    times = []
    for start in range(0, STEPS + FUSED, FUSED):
        began = time.perf_counter()
        experiment.run_steps(start, start + FUSED)
        experiment.program.metrics()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times[1:]) / FUSED


def main() -> None:
    """Alternates the two, and prints each round."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--peer", required=True)
    arguments = parser.parse_intermixed_args()
    settings = dict(setting.split("=") for setting in arguments.settings)
    config = resolve("text_transformer_xl", {"data.path": arguments.text, **settings})
    experiment: Any = job.prepare(config).experiment
    config, ring = experiment.config, experiment.ring
    sizes = {key: config[key] for key in ("batch_size", "sequence_length", "memory_length")}
    sizes |= {**config.model, "vocab_size": experiment.vocabulary.size}
    count = sum(leaf.size for leaf in jax.tree.leaves(experiment.weight_shapes().params))
    segments = np.random.default_rng(0).integers(len(ring.tokens), size=(STEPS, config.batch_size))
    tokens = config.batch_size * config.sequence_length
    with tempfile.TemporaryDirectory() as scratch:
        paths = Path(scratch, "sizes.json"), Path(scratch, "batches.npy")
        paths[0].write_text(json.dumps(sizes))
        np.save(paths[1], np.stack([ring.tokens[segments], ring.labels[segments]], 1).astype(int))
        command = [arguments.peer, Path(__file__).with_name("transformer_step_peer.py"), *paths]
        for _ in range(ROUNDS):
            ours = milliseconds(experiment)
            printed = subprocess.check_output(command, env=os.environ | KEEP_MEMORY).split()
            if int(printed[0]) != count:
                raise SystemExit(f"The peer has {int(printed[0]):,} parameters, not {count:,}.")
            theirs = float(printed[1])
            print(
                f"{count:,} parameters: harness {1000 * tokens / ours:,.0f} tokens/s, "
                f"PyTorch {1000 * tokens / theirs:,.0f}: {theirs / ours:.2f} times"
            )


if __name__ == "__main__":
    main()
