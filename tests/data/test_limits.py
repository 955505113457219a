"""Input past a stated limit is refused before its memory is taken: shown in a capped process."""

import gzip
import json
import os
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from haiku_models.data.points import reading
from haiku_models.data.text import triples
from haiku_models.errors import UsageError
from support import environment, python

# The cap is on what the process adds to the memory that it has after its imports.
CAPPED = """
import dataclasses, json, pathlib, resource, sys
import numpy as np
from haiku_models.data.points import reading
from haiku_models.data.tables import dataset
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.text import triples
from haiku_models.errors import UsageError

def table(path, **keys):
    spec = dataclasses.asdict(TableSpec(path, target="y", **keys))
    dataset.Tables({"data": spec, "precision": "float32"}).loaded

table("small.csv")  # Threads and libraries start here.
used = int(pathlib.Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0])
resource.setrlimit(resource.RLIMIT_DATA, (1024 * used + 400 * 2**20,) * 2)
said = {}
for call in sys.argv[1:]:
    try:
        eval(call)
    except (UsageError, MemoryError) as error:
        said[call] = f"{type(error).__name__}: {error}"
print(json.dumps(said))
"""


def bomb(path, start, block, gibibytes):
    """A gzip file may be many packed parts in a row."""
    part = gzip.compress(block * (2**24 // len(block)))
    Path(path).write_bytes(gzip.compress(start) + part * int(64 * gibibytes + 1))


def claimed_npy(file, shape):
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_limit_holds_with_400_mib_to_spare():
    pd.DataFrame({"x": np.arange(50) % 7, "y": np.arange(50) / 3}).to_csv("small.csv", index=False)
    with Path("huge.csv").open("wb") as file:
        file.truncate(3 * 2**30)
    digits = str(3**600).encode()[:256]  # zlib unpacks a long repeat faster than a short one.
    bomb("bomb.csv.gz", b"x,y\n", digits[:253] + b",2\n", 2)
    bomb("bomb.json.gz", b"[", b'{"y":1},', 0.5)
    bomb("line.csv.gz", b"x,y\n", digits, 1)
    bomb("graphs.jsonl.gz", b"", b'{"triples": [["a", "b", "c"]], "text": "d"}\n', 1.1)
    Path("wide.csv").write_text(("1," * 1_000_000 + "1\n") * 60)
    rows = 2**16
    long_texts = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), ["a" * 2**16])
    repeated = pa.table({"x": long_texts, "y": np.zeros(rows)})
    pq.write_table(repeated, "texts.parquet", store_schema=False)
    pyarrow.feather.write_feather(repeated, "texts.feather")
    zeros = pa.table({"y": np.zeros(2**22)})
    with pa.ipc.new_file(
        "zeros.feather", zeros.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as writer:
        for _ in range(65):
            writer.write_table(zeros)
    Path("parts").mkdir()
    pq.write_table(zeros, "parts/0.parquet")
    for number in range(1, 65):
        Path(f"parts/{number}.parquet").hardlink_to("parts/0.parquet")
    with zipfile.ZipFile("claims.npz", "w") as archive, archive.open("y.npy", "w") as file:
        claimed_npy(file, (2**29,))
    with Path("cloud.npy").open("wb") as file:
        claimed_npy(file, (50_000_000, 3))
        file.truncate(file.tell() + 8 * 150_000_000)
    codes = np.arange(120_000) % 20_000
    pd.DataFrame({"x": codes, "y": codes / 7}).to_csv("codes.csv", index=False)

    expected = {
        "table('huge.csv')": "more than 2 GiB",
        "table('bomb.csv.gz')": "more than 2 GiB",
        "table('bomb.json.gz')": "the limit for one JSON document",
        "table('line.csv.gz')": "line 2: longer than the limit",
        "table('wide.csv')": "1,000,001 columns",
        "table('texts.parquet')": "more than 2 GiB",
        "table('texts.feather')": "more than 2 GiB",
        "table('zeros.feather')": "more than 2 GiB",
        "table('parts')": "more than 2 GiB",
        "table('claims.npz')": "more than 2 GiB",
        "table('codes.csv', categorical='x', max_categories=20_000)": "encodes to more than",
        "reading.read('', 'cloud.npy')": "the limit is 2,000,000",
        "triples.read(['graphs.jsonl.gz'], None)": "more than 1 GiB",
        "np.ones(2**26)": "MemoryError",  # The cap does hold.
    }
    # Arrow's own allocator reserves a gigabyte at once, which a cap would count.
    variables = environment() | {"ARROW_DEFAULT_MEMORY_POOL": "system"}
    finished = python("-c", CAPPED, *expected, env=variables)
    assert finished.returncode == 0, finished.stderr
    said = json.loads(finished.stdout)
    assert {call: said.get(call) for call in said if expected[call] not in said[call]} == {}
    assert said.keys() == expected.keys()


def test_limits_hold_for_an_npz_cloud_and_for_graphs_from_a_pipe(monkeypatch):
    monkeypatch.setattr(reading, "MAX_POINTS", 30)
    np.savez("cloud.npz", points=np.ones((31, 3)))
    with pytest.raises(UsageError, match="the limit is 30"):
        reading.read("", "cloud.npz")
    monkeypatch.setattr(triples, "MAX_BYTES", 100)
    os.mkfifo("pipe")
    lines = f"{triples.EXAMPLE}\n" * 3
    threading.Thread(target=Path("pipe").write_text, args=(lines,), daemon=True).start()
    with pytest.raises(UsageError, match="the limit for a file of graphs"):
        triples.read(["pipe"], None)
