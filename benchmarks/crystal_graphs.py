"""How long a folder of crystals takes to become graphs, and then to come from the cache.

.venv/bin/python benchmarks/crystal_graphs.py FOLDER
"""

import os
import sys
import tempfile
import time

from haiku_models.data import cache
from haiku_models.data.crystals.dataset import Crystals


def main(folder: str) -> None:
    """Reads, checks and splits the set twice, with a cache that starts empty."""
    graph = {"max_neighbors": 12, "radius": 8.0, "step": 0.2, "merge_equivalent": True}
    config = {"data": {"path": folder}, "graph": graph}
    with tempfile.TemporaryDirectory() as os.environ[cache.VARIABLE]:
        for name in ("built", "cached"):
            began = time.perf_counter()
            found = Crystals(config).load()
            count = sum(len(part.ids) for part in found.parts.values())
            print(f"{count:,} crystals {name} in {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main(sys.argv[1])
