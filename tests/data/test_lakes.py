"""Files as Spark, Delta Lake and Polars write them."""

import datetime
import json
from pathlib import Path

import deltalake
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from haiku_models.data import in_memory
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.options import ReadOptions
from haiku_models.errors import UsageError


def rows(start, stop, **more):
    ids = np.arange(start, stop)
    return pa.table({"id": ids, "town": np.where(ids % 2, "Köln/Rhein", "St Ives"), **more})


def assert_has_current_rows():
    query = deltalake.QueryBuilder().register("lake", deltalake.DeltaTable("lake"))
    expected = pa.table(query.execute("select * from lake")).to_pandas()
    expected = expected.sort_values("id", ignore_index=True)
    found = read_table("lake").frame.sort_values("id", ignore_index=True)
    assert found[list(expected)].fillna(0).values.tolist() == expected.fillna(0).values.tolist()


def test_a_delta_table_gives_its_current_rows():
    deltalake.write_deltalake("lake", rows(100, 110), partition_by="town")
    deltalake.write_deltalake("lake", rows(0, 10), mode="overwrite")
    deltalake.DeltaTable("lake").delete("id < 3")
    assert_has_current_rows()
    assert len(read_table("lake")) == 7

    deltalake.DeltaTable("lake").create_checkpoint()
    for commit in Path("lake/_delta_log").glob("*[01].json"):
        commit.unlink()
    later = rows(10, 14, size=np.arange(4) + 0.5)
    deltalake.write_deltalake("lake", later, mode="append", schema_mode="merge")
    deltalake.DeltaTable("lake").update({"id": "50"}, predicate="id = 5")
    assert_has_current_rows()
    for path in (next(Path("lake").glob("town=*")), Path()):
        with pytest.raises(UsageError, match=r"belong to a Delta Lake table.* Give \S*lake itself"):
            read_table(str(path))


@pytest.mark.parametrize(
    ("version", "change", "cause"),
    [
        (1, {"deletionVector": {"storageType": "i", "cardinality": 1}}, "with deletion vectors"),
        (1, {"path": "../elsewhere.parquet"}, "with files outside its folder"),
        (1, {"path": "vacuumed.parquet"}, "lists vacuumed.parquet, now gone"),
        (1, {"path": None}, "damaged Delta Lake log"),
        (2, {}, "lacks version 1"),
    ],
)
def test_a_delta_table_whose_current_rows_are_unknown_is_refused(version, change, cause):
    deltalake.write_deltalake("lake", rows(0, 10))
    actions = map(json.loads, Path(f"lake/_delta_log/{0:020}.json").read_text().splitlines())
    (added,) = [action["add"] for action in actions if "add" in action]
    commit = [{"add": added | change}, {"remove": {"path": added["path"]}}]
    Path(f"lake/_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, commit)))
    with pytest.raises(UsageError, match=cause):
        read_table("lake")


@pytest.mark.parametrize(
    ("sign", "kind"), [("metadata/v2.metadata.json", "Iceberg"), (".hoodie/0.commit", "Hudi")]
)
def test_other_tables_with_a_history_are_refused_by_name(sign, kind):
    for file in (Path("lake", sign), Path("lake/data/0.parquet")):
        file.parent.mkdir(parents=True)
        pq.write_table(rows(0, 10), file)
    for path in ("lake", "lake/data"):
        with pytest.raises(UsageError, match=f"{kind} table, and may hold rows that have been del"):
            read_table(path)


def test_sparks_times_are_read_as_written():
    days = [datetime.datetime(*day) for day in ((9999, 12, 31), (1, 1, 1), (2024, 1, 31))]
    spark = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"until": days}), "t.parquet", **spark)
    found = Columns(read_table("t.parquet"), ReadOptions()).dates("until").values
    assert found.tolist() == [(day - datetime.datetime(1970, 1, 1)).days for day in days]
    pq.write_table(pa.table({"until": days[2:]}), "t.parquet", **spark)
    frame = in_memory.labelled(pd.read_parquet("t.parquet"), "rows")
    assert read_table("t.parquet").fingerprint() == read_table(frame).fingerprint()


@pytest.mark.parametrize("write", ["write_ipc", "write_ipc_stream", "write_parquet"])
def test_what_polars_writes_is_read(write):
    towns = ["Ayr", None, "a name of over twelve bytes"]
    kinds = {"text": pl.String, "category": pl.Categorical, "enum": pl.Enum(towns[::2])}
    frame = pl.DataFrame({name: pl.Series(towns, dtype=kind) for name, kind in kinds.items()})
    getattr(frame.with_columns(place=pl.struct("text", "category")), write)("t")
    table = read_table("t")
    for name in (*kinds, "place.text", "place.category"):
        assert table.text(name).tolist() == ["Ayr", "", towns[2]]
        assert name in table.strings


def test_a_column_that_is_declared_a_category_is_one_although_it_holds_digits():
    digits = ["10115", "20095", "80331"]
    frame = pl.DataFrame({"zip": pl.Series(digits, dtype=pl.Categorical), "text": digits})
    frame.write_parquet("t.parquet")
    frame.write_ipc("t.feather")
    Path("t.arff").write_text("@relation t\n@attribute zip {1,2}\n@attribute text real\n@data\n1,2")
    for path in (in_memory.labelled(frame, "rows"), "t.parquet", "t.feather", "t.arff"):
        columns = Columns(read_table(path), ReadOptions())
        assert (columns.kind("zip"), columns.kind("text")) == ("text", "number")
