"""Scores of molecule_gcn on the scaffold splits of three MoleculeNet sets.

    .venv/bin/python benchmarks/molecules.py FOLDER [--sets=esol] [--tuning] [--config.KEY=VALUE]...

FOLDER holds MoleculeNet's files, as `SETS` names them. Each seed is an ordinary run. With --tuning,
no test score is shown.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax

from haiku_models.config import flags, resolve
from haiku_models.launch import job, modes

ASSAYS = (
    "NR-AR,NR-AR-LBD,NR-AhR,NR-Aromatase,NR-ER,NR-ER-LBD,NR-PPAR-gamma,"
    "SR-ARE,SR-ATAD5,SR-HSE,SR-MMP,SR-p53"
)
SETS = {
    "esol": ("ESOL_delaney-processed.csv", "measured log solubility in mols per litre", "rmse"),
    "bbbp": ("BBBP.csv", "p_np", "roc_auc"),
    "tox21": ("tox21.csv.gz", ASSAYS, "roc_auc"),
}


def run(settings: dict[str, object]) -> dict[str, float]:
    """Returns a run's metrics, and its seconds."""
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        config = resolve.resolve("molecule_gcn", settings | {"checkpoint_dir": f"{scratch}/run"})
        result = modes.run(job.prepare(config))
    return result["metrics"] | {"step": result["step"], "seconds": time.perf_counter() - began}


def main() -> None:
    """Prints the mean of the seeds, and each one's figure."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", default=",".join(SETS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tuning", action="store_true")
    overrides, rest = flags.split_overrides(sys.argv[1:])
    arguments = parser.parse_args(rest)
    logging.getLogger("haiku_models").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        for name in arguments.sets.split(","):
            file, target, metric = SETS[name]
            path = str(arguments.folder / name / file)
            settings = {"data.path": path, "data.target": target, "data.split": "scaffold"}
            runs = [run(settings | overrides | {"random_seed": s}) for s in range(arguments.seeds)]
            tested = [] if arguments.tuning else [f"test/{metric}", "test/coverage"]
            for key in filter(runs[0].get, [f"validation/{metric}", *tested, "step", "seconds"]):
                each = [found[key] for found in runs]
                listed = ", ".join(f"{value:.4g}" for value in each)
                print(f"{name} {key}: {statistics.mean(each):.4g} ({listed})", flush=True)


if __name__ == "__main__":
    main()
