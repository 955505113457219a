"""How each reader's time and memory grow from a usual amount of data to ten times as much.

    .venv/bin/python benchmarks/readers.py [KIND]...

The data is generated. Each figure is of a new process with an empty cache, from the end of its
imports until the data has been read, checked, split and encoded.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from timing import process

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import cells
import clips
import pictures

rng = np.random.default_rng(0)


def sentences(count: int) -> list[str]:
    """Each of 20 words, which are as unevenly common as a language's."""
    return [" ".join(f"w{n}" for n in row) for row in rng.zipf(1.3, (count, 20)) % 30_000]


def table(path: str, count: int) -> None:
    """Eight numbers, a category and a target."""
    frame = pd.DataFrame(rng.normal(size=(count, 9)).round(4), columns=[*"abcdefghy"])
    frame.assign(town=rng.choice(["Ayr", "Bath", "Ely"], count)).to_csv(path, index=False)


def molecules(path: str, count: int) -> None:
    """Chains of 20 atoms."""
    smiles = ["".join(row) for row in rng.choice([*"CCCNO"], (count, 20))]
    pd.DataFrame({"smiles": smiles, "y": rng.normal(size=count)}).to_csv(path, index=False)


def text(path: str, count: int) -> None:
    """Lines of running text."""
    Path(path).write_text("\n".join(sentences(count)))


def labelled(path: str, count: int) -> None:
    """Texts of two classes."""
    columns = {"text": sentences(count), "y": rng.choice(["yes", "no"], count)}
    pd.DataFrame(columns).to_csv(path, index=False)


def triples(path: str, count: int) -> None:
    """Graphs of one edge, each with a sentence."""
    rows = ({"triples": [line.split()[:3]], "text": line} for line in sentences(count))
    Path(path).write_text("\n".join(map(json.dumps, rows)))


def points(path: str, count: int) -> None:
    """An .xyz file."""
    np.savetxt(path, rng.normal(size=(count, 3)), "%.5f")


TARGET = {"data.target": "y"}
# The recipe, its settings, what writes the data, and the usual amount.
KINDS: dict[str, tuple[str, dict[str, str], Callable[[str, int], object], int]] = {
    "rows": ("table_mlp", TARGET, table, 50_000),
    "images": ("image_resnet", {}, lambda p, n: pictures.class_folders(p, n, size=(32, 32)), 5000),
    "crystals": ("crystal_cgcnn", {}, cells.folder, 2000),
    "molecules": ("molecule_gcn", TARGET, molecules, 4000),
    "lines": ("text_transformer_xl", {"data.tokenizer": "words"}, text, 50_000),
    "texts": ("text_cnn_lstm", TARGET, labelled, 10_000),
    "graphs": ("text_graph2text", {}, triples, 5000),
    "clips": ("video_s3d", {}, clips.class_folders, 200),
    "points": ("points_chamfer", {"data.target_path": "builtin:torus"}, points, 50_000),
}


def read(kind: str, path: str) -> None:
    """Prints the seconds that reading takes, and the gigabytes that it adds to the peak."""
    from haiku_models.config import loading, resolve
    from haiku_models.launch import job

    def peak() -> float:
        """Not `getrusage`, whose peak starts at the parent's."""
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9

    recipe, settings, _, _ = KINDS[kind]
    config = resolve.resolve(recipe, settings | {"data.path": path})
    loading.load_class(config.experiment)
    before, began = peak(), time.perf_counter()
    job.prepare(config).experiment.close()
    print(f"{time.perf_counter() - began:.1f} s, {peak() - before:.2f} GB")


def main(kinds: list[str]) -> None:
    """Prints a row for each kind."""
    print("| Data | Usual | Ten times |\n|---|---|---|")
    for kind in kinds or KINDS:
        _, _, write, usual = KINDS[kind]
        found = []
        for count in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as scratch:
                write(path := f"{scratch}/data", count)
                words = sys.executable, __file__, "--read", kind, path
                found.append(process(*words, HAIKU_MODELS_CACHE=f"{scratch}/cache").printed.strip())
        print(f"| {usual:,} {kind} | {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--read"]:
        read(*sys.argv[2:])
    else:
        main(sys.argv[1:])
