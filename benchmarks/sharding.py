"""What each of four devices holds of a large Transformer-XL and its optimiser, when sharded.

    .venv/bin/python benchmarks/sharding.py

The model is that of `text.py large_model`.
"""

import collections
import tempfile
from pathlib import Path
from typing import Any

import jax
from text import large_settings

from haiku_models.config.resolve import resolve
from haiku_models.launch import job


def main() -> None:
    """Takes two sharded steps. Under pmap, each device would hold the whole state."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = large_settings(Path(scratch)) | {"parallelism": "sharded"}
        config = resolve("text_transformer_xl", settings)
        experiment: Any = job.prepare(config, device_count=4).experiment
        experiment.trainer.run_steps(0, 2)
    program = experiment.trainer.program
    whole = sum(leaf.nbytes for leaf in jax.tree.leaves(program.state().shared))
    held = collections.Counter[Any]()
    for leaf in jax.tree.leaves(program.carry[0].shared):
        for shard in leaf.addressable_shards:
            held[shard.device] += shard.data.nbytes
    shares = ", ".join(f"{size / whole:.1%}" for size in held.values())
    print(f"Of {whole / 1e6:,.0f} MB of parameters and optimiser state, the devices hold {shares}.")


if __name__ == "__main__":
    main()
