"""The readers' time and memory: for CSV beside pandas, and for each kind at ten times the data.

    .venv/bin/python benchmarks/readers.py [csv | KIND]...

The data is generated. Each figure is of a new process with an empty cache, from the end of its
imports until a CSV has been parsed, or until a kind has been read, checked, split and encoded.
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


CSV_SHAPES = ((100_000, 20), (1_000_000, 20), (2000, 2000))
REPEATS = 5


def peak() -> float:
    """In gigabytes. Not `getrusage`, whose peak starts at the parent's."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def parse(reader: str, path: str) -> None:
    """Prints the seconds that parsing a CSV takes, and the gigabytes that it adds to the peak."""
    from haiku_models.data.tables.files import read_table

    before = peak()
    began = time.perf_counter()
    frame = pd.read_csv(path) if reader == "pandas" else read_table(path).frame
    print(time.perf_counter() - began, peak() - before)
    assert set(frame.dtypes) == {np.dtype(float)}


def compare_with_pandas() -> None:
    """Prints a row for each shape of a table of floats: the medians of alternating runs."""
    print("| Rows by columns | Ours | pandas | Ratio | Our memory, over the arrays' |")
    print("|---|---|---|---|---|")
    for rows, columns in CSV_SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            path = f"{scratch}/data.csv"
            frame = pd.DataFrame(rng.normal(size=(rows, columns)).round(6)).add_prefix("x")
            frame.to_csv(path, index=False)
            printed = [
                [
                    process(sys.executable, __file__, "--parse", r, path).printed.split()
                    for r in both
                ]
                for both in [("ours", "pandas")] * REPEATS
            ]
        (ours, gigabytes), (theirs, _) = np.median(np.array(printed, float), axis=0)
        memory = f"{gigabytes:.2f} GB, {gigabytes * 1e9 / (8 * rows * columns):.1f}"
        times = f"{ours:.2f} s | {theirs:.2f} s | {ours / theirs:.1f}"
        print(f"| {rows:,} by {columns:,} | {times} | {memory} |", flush=True)


def read(kind: str, path: str) -> None:
    """Prints the seconds that reading takes, and the gigabytes that it adds to the peak."""
    from haiku_models.config import loading, resolve
    from haiku_models.launch import job

    recipe, settings, _, _ = KINDS[kind]
    config = resolve.resolve(recipe, settings | {"data.path": path})
    loading.load_class(config.experiment)
    before, began = peak(), time.perf_counter()
    job.prepare(config).experiment.close()
    print(f"{time.perf_counter() - began:.1f} s, {peak() - before:.2f} GB")


def scale_up(kinds: list[str]) -> None:
    """Prints a row for each kind."""
    print("| Data | Usual | Ten times |\n|---|---|---|")
    for kind in kinds:
        _, _, write, usual = KINDS[kind]
        found = []
        for count in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as scratch:
                write(path := f"{scratch}/data", count)
                words = sys.executable, __file__, "--read", kind, path
                found.append(process(*words, HAIKU_MODELS_CACHE=f"{scratch}/cache").printed.strip())
        print(f"| {usual:,} {kind} | {' | '.join(found)} |", flush=True)


def main(wanted: list[str]) -> None:
    """Prints the tables."""
    if "csv" in wanted:
        compare_with_pandas()
    if kinds := [kind for kind in wanted if kind != "csv"]:
        scale_up(kinds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--read"]:
        read(*sys.argv[2:])
    elif sys.argv[1:2] == ["--parse"]:
        parse(*sys.argv[2:])
    else:
        main(sys.argv[1:] or ["csv", *KINDS])
