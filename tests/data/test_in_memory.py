"""Data in memory reads as its file would, and touches no file."""

import copy
import datetime
import decimal
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from ml_collections import ConfigDict

import cells
import pictures
from haiku_models.data import in_memory
from haiku_models.data.crystals.dataset import Crystals
from haiku_models.data.images import arrays
from haiku_models.data.images.dataset import Images
from haiku_models.data.listed import FileDataset
from haiku_models.data.molecules.dataset import Molecules
from haiku_models.data.points import reading as points
from haiku_models.data.tables import arrow_formats, numeric
from haiku_models.data.tables.files import read_in_parts, read_table
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.text import corpus, reading, triples
from haiku_models.data.text.labelled import LabelledTexts
from haiku_models.data.text.spec import CorpusSpec
from haiku_models.data.video.dataset import Clips
from haiku_models.errors import UsageError

NAME = "the input"
GRAPH = {"max_neighbors": 12, "radius": 8.0, "step": 0.2}


@pytest.fixture(autouse=True, params=["file", "folder"])
def namesake(request, in_scratch_folder):
    """Something on disk has the name of the data in memory. Reading it would fail each test."""
    if request.param == "file":
        Path(NAME).write_text("ply\nwrong\n")
    else:
        for part in ("train/a", "test/a"):
            Path(NAME, part).mkdir(parents=True)
        Path(NAME, "dataset_info.json").write_text("wrong")
    Path("atom_init.json").write_text("wrong")


def typed_columns():
    """Columns that Parquet stores as they are."""
    times = pd.to_datetime(["2024-01-31 12:00", None, "1969-07-20 20:17"])
    return pd.DataFrame(
        {
            **{kind: np.array([1, 0, 3], kind) for kind in ("u1", "i8", "u8", "f2", "f4", "bool")},
            **{kind: pd.array([1, None, 0], kind) for kind in ("Int64", "Float32", "boolean")},
            **{unit: times.as_unit(unit) for unit in ("s", "ms", "us", "ns")},
            "zoned": times.as_unit("s").tz_localize("Europe/Paris"),
            "span": pd.to_timedelta([1, None, 3], "s"),
            "gaps": [0.1, np.nan, np.inf],
            "text": ["007", None, " Köln"],
        }
    )


def assert_same_table(found, expected):
    pd.testing.assert_frame_equal(found.frame, expected.frame, check_exact=True)
    assert (found.strings, found.mixed) == (expected.strings, expected.mixed)
    assert found.fingerprint() == expected.fingerprint()


def test_a_frame_gives_the_table_of_its_parquet_file(monkeypatch):
    frame = typed_columns()
    frame.to_parquet("t.parquet")
    data = in_memory.labelled(frame.set_axis([7, 7, 2]), NAME)
    assert (data.holds_table, data.holds_arrays) == (True, False)
    assert_same_table(read_table(data), read_table("t.parquet"))
    monkeypatch.setattr(arrow_formats, "CELLS_A_PART", 2 * frame.shape[1])
    found, expected = (list(read_in_parts(path, ReadOptions())) for path in (data, "t.parquet"))
    assert list(map(len, found)) == [2, 1]
    for part, expected_part in zip(found, expected, strict=True):
        assert_same_table(part, expected_part)


def test_other_types_become_the_text_that_csv_would_have():
    columns = {
        0: pd.Categorical(["a", None]),
        "mixed": [1, "x"],
        "month": pd.period_range("2024-01", periods=2, freq="M"),
        "day": [datetime.date(2024, 1, 31), None],
        "exact": [decimal.Decimal("1.50"), None],
        "coded": pd.Categorical([3, 5]),
    }
    table = read_table(in_memory.labelled(pd.DataFrame(columns), NAME))
    assert table.frame.to_dict("list") == {
        "0": ["a", ""],
        "mixed": ["1", "x"],
        "month": ["2024-01", "2024-02"],
        "day": ["2024-01-31", ""],
        "exact": ["1.50", ""],
        "coded": [3, 5],
    }
    assert in_memory.numbered_categories(columns) == ["coded"]


def test_a_dict_with_a_matrix_reads_as_its_npz_file():
    images, labels = pictures.tinted(30)
    np.savez("images.npz", x=images, y=labels)
    data = in_memory.labelled({"x": images, "y": labels}, NAME)
    assert (data.holds_table, data.holds_arrays) == (False, True)
    found, expected = (Images({"data": {"path": path}}).loaded for path in (data, "images.npz"))
    assert (found.fingerprints, found.target) == (expected.fingerprints, expected.target)
    columns = {"x": images[:, 0, 0], "y": labels}
    np.savez("table.npz", **columns)
    assert_same_table(read_table(in_memory.labelled(columns, NAME)), read_table("table.npz"))


def test_configs_and_specs_keep_the_value_and_what_is_stored_has_only_the_name(houses):
    data = in_memory.labelled(houses, in_memory.TRAINING_DATA)
    config = ConfigDict({"path": "builtin:diabetes"})
    config.path = data
    assert copy.copy(data) is copy.deepcopy(config).to_dict()["path"] is data
    assert TableSpec(**config).path is CorpusSpec(**config).table.path is data
    for stored in (json.loads(json.dumps(data)), pickle.loads(pickle.dumps(data))):
        assert type(stored) is str
        assert in_memory.was_in_memory(stored)
    assert not in_memory.was_in_memory("data")


def test_rows_take_the_names_of_the_layout_that_fits():
    layouts = [["a", "b"], ["a", "b", "c"]]
    for rows in ([[1, 2], [3, 4]], np.array([[1, 2, 0], [3, 4, 0]]), {"b": [2, 4], "a": [1, 3]}):
        read = numeric.read(in_memory.inputs(rows, layouts, NAME), ["a", "b"])
        assert read.values.tolist() == [[1, 2], [3, 4]]


def test_texts_and_records_are_lines_whatever_the_training_files_encoding():
    texts = ["%PDF is a format", "", "Köln"]
    (document,) = reading.documents([in_memory.inputs(texts, [], NAME)], "cp1251")
    assert list(reading.lines(*document)) == texts
    records = in_memory.inputs([json.loads(triples.EXAMPLE)] * 2, [], NAME)
    entries = triples.read([records], "utf-16")
    assert [entry.place for entry in entries] == [f"{NAME}, line 1", f"{NAME}, line 2"]
    assert read_table(records, ReadOptions(encoding="utf-16")).names == ["triples", "text"]


def test_a_cloud_is_an_array_or_a_table():
    cloud = np.arange(12.0).reshape(4, 3)
    frame = pd.DataFrame(cloud, columns=list("xyz"))
    for data in (in_memory.inputs(cloud, [], NAME), in_memory.labelled(frame, NAME)):
        np.testing.assert_array_equal(points.read("", data)[0].values, cloud)


class Sizes(FileDataset):
    ENDINGS = (".png",)

    def decode(self, path):
        return path.stat().st_size


def listed_images():
    pictures.class_folders("images", count=12)
    files = sorted(map(str, Path("images").rglob("*.png")))
    return {"file": files, "y": np.arange(12) / 7}


def listed_crystals():
    targets = cells.folder("crystals", count=12)
    return {"file": [f"crystals/{name}.cif" for name in targets], "y": list(targets.values())}


def molecules():
    return {"smiles": ["C" * size for size in range(1, 13)], "y": np.arange(12) / 7}


def reviews():
    return {"text": [f"review number {n}" for n in range(12)], "y": np.arange(12) / 7}


@pytest.mark.parametrize(
    ("dataset", "make_columns"),
    [
        (Images, listed_images),
        (Sizes, listed_images),
        (Crystals, listed_crystals),
        (Molecules, molecules),
        (LabelledTexts, reviews),
    ],
)
def test_a_dataset_loads_a_frame_as_its_file_and_predicting_writes_nothing(
    dataset, make_columns, monkeypatch
):
    frame = pd.DataFrame(make_columns())
    data = in_memory.labelled(frame, NAME)
    trained = dataset({"data": {"path": data}, "graph": GRAPH})
    stored = trained.to_json(trained.loaded.target)
    frame.to_parquet("t.parquet")
    from_file = dataset({"data": {"path": "t.parquet"}, "graph": GRAPH}, stored)
    assert trained.loaded.fingerprints == from_file.loaded.fingerprints

    Path("writes").mkdir()
    monkeypatch.setenv("HAIKU_MODELS_CACHE", "writes/cache")
    monkeypatch.setattr(tempfile, "tempdir", "writes/missing")
    frame.to_csv("t.csv", index=False)
    for path in (data, "t.csv"):
        for examples in (from_file.read(path, labelled=False), *from_file.unlabelled(path, True)):
            assert examples.is_readable.tolist() == [True] * 12
    assert not list(Path("writes").iterdir())


def test_arrays_of_images_and_clips_are_inputs():
    images, _ = pictures.tinted(4)
    stored = {"view": {"height": 8, "width": 8, "channels": 3}}
    data = in_memory.inputs(images, [], NAME)
    read = Images({"data": {}}, stored).read(data, labelled=False)
    np.testing.assert_array_equal(read.inputs.source.read(3)[0], images[3])
    read = Clips({"data": {}}, stored).read(data, labelled=False)
    np.testing.assert_array_equal(read.inputs.source.read(0)[0], images)


def test_a_reader_refuses_the_wrong_kind_of_value(houses):
    table = in_memory.labelled(houses, NAME)
    array = in_memory.inputs(np.ones((2, 3)), [], NAME)
    matrices = in_memory.labelled({"x": np.ones((2, 3))}, NAME)
    refusals = {
        "arrays, got a table": lambda: arrays.load(table),
        "text, got a table": lambda: corpus.load(CorpusSpec(path=table)),
        "text, got arrays": lambda: triples.read([array], None),
        "a table with named columns, got arrays": lambda: read_table(array),
        "a folder, or a table of files": lambda: Clips({"data": {"path": matrices}}).load(),
        ".png files": lambda: Sizes({"data": {}}).read(array, labelled=False),
    }
    for message, read in refusals.items():
        with pytest.raises(UsageError, match=f"^{NAME}: expected {message}"):
            read()
