"""Every format gives what the same table gives as CSV, with every row and value."""

import functools
import gzip
import io
import json
import os
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, assume, given, note, settings
from hypothesis import strategies as st

from formats import DIALECTS, FORMATS, WRITERS, in_bytes, xlsx
from haiku_models.data.tables import cells, delimited, files
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.spec import TableSpec
from haiku_models.errors import UsageError
from support import loaded_table


def load(path, **keys):
    return loaded_table(TableSpec(path=path, **{"target": "price"} | keys))


@functools.cache
def load_csv_once(text):
    Path("t.csv").write_bytes(text.encode())
    return load("t.csv")


def assert_same_parts(found, expected):
    assert [f.kind for f in found.encoder.features] == [f.kind for f in expected.encoder.features]
    for name, part in expected.parts.items():
        np.testing.assert_array_equal(found.parts[name].inputs, part.inputs)
        np.testing.assert_array_equal(found.parts[name].targets, part.targets)


@pytest.fixture
def sales(houses):
    rng = np.random.default_rng(1)
    return houses.assign(
        sold=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 9000, 300), "h"),
        code=rng.choice(["007", "012", "A1"], 300),
        garden=rng.choice([True, False], 300),
        rooms=pd.array(rng.choice([1, 2, 3, None], 300), "Int64"),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_csvs_arrays(sales, name):
    FORMATS[name](sales, "t")
    assert_same_parts(load("t"), load_csv_once(sales.to_csv(index=False)))


def test_times_with_a_zone_keep_their_hour_in_any_format_and_are_ordered_in_utc(sales):
    sales.to_csv("plain.csv", index=False)
    zoned = sales.assign(sold=sales.sold.dt.tz_localize("Asia/Tokyo"))
    zoned.to_csv("t.csv", index=False)
    zoned.to_parquet("t.parquet")
    for path in ("t.csv", "t.parquet"):
        assert_same_parts(load(path), load("plain.csv"))
    days = Columns(read_table("t.parquet"), ReadOptions()).dates("sold", in_utc=True).values
    expected = (zoned.sold - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    np.testing.assert_allclose(days, expected, rtol=1e-12)


def test_json_dates_in_milliseconds_and_objects_inside_rows(sales):
    sales = sales.assign(sold=sales.sold.dt.normalize())
    sales.to_csv("t.csv", index=False)
    rows = json.loads(sales.drop(columns="sold").to_json(orient="records"))
    for row, sold in zip(rows, sales.sold, strict=True):
        row |= {"sold": int(sold.timestamp()) * 1000, "town": {"name": row["town"]}}
    Path("t.json").write_text(json.dumps({"count": 300, "results": rows}))
    assert_same_parts(load("t.json"), load("t.csv"))


def test_arff_as_weka_writes_it():
    Path("t.arff").write_text(
        "% About it\n\n@RELATION t\n@ATTRIBUTE 'the day'\tDATE \"yyyy-MM-dd\"\n"
        "@attribute 'a real n' integer [0,9]\n@attribute kind{a, 'b c'}\n@data\n"
        "2024-01-31,1.5,'b c'\n% A remark\n?,?,a\n{1 4}\n"
    )
    table = read_table("t.arff")
    assert table.text("the day")[0] == "2024-01-31"
    np.testing.assert_array_equal(table.frame["a real n"], [1.5, np.nan, 4])
    assert table.text("kind").tolist() == ["b c", "a", "a"]


def test_a_partitioned_folder_gets_its_keys_back(houses):
    houses = houses.sort_values("town", kind="stable")
    houses.to_csv("t.csv", index=False)
    houses.to_parquet("t", partition_cols=["town"])
    assert_same_parts(load("t"), load("t.csv"))


def test_a_workbooks_sheet_is_found_by_the_target_or_named(houses, caplog):
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"About": ["Made up"]}).to_excel(book, sheet_name="Notes", index=False)
        houses.to_excel(book, sheet_name="2023", index=False)
        houses[:100].to_excel(book, sheet_name="2024", index=False)
    assert sum(map(len, load("t.xlsx").parts.values())) == 300
    assert "reading the sheet '2023', and not 'Notes', '2024'" in caplog.text
    assert sum(map(len, load("t.xlsx", sheet="2024").parts.values())) == 100
    with pytest.raises(UsageError, match=r"data\.sheet: .* Did you mean 'Notes'"):
        load("t.xlsx", sheet="note")


def test_a_pipe_is_read(houses):
    os.mkfifo("pipe")
    content = gzip.compress(houses.to_csv(index=False).encode())
    threading.Thread(target=Path("pipe").write_bytes, args=(content,), daemon=True).start()
    np.testing.assert_array_equal(read_table("pipe").frame.price, houses.price)


def two_tables(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("train.csv", "a\n1")
        archive.writestr("test.csv", "a\n1")


def tar(file):
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("t.csv"), io.BytesIO())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (in_bytes(two_tables), "one table, found train.csv, test.csv"),
        (in_bytes(tar), "a tar archive"),
        (b'{"a": 1}\n\n{"a": 2}\n{"a": \n', "line 4: is no valid JSON"),
        (b'[{"a": 1},\n{"a": }]', "line 2: is no valid JSON"),
        (b'{"train": [{"a": 1}], "test": [{"a": 1}]}', "several tables: train, test"),
        (b'{"a": [1, 2], "b": [1]}', "columns of one length, got a 2, b 1"),
        (b'[{"a": 1}, 2]', "expected an object for each row"),
        (b'// Exported\n[{"a": 1}]', "line 1: is no valid JSON"),
        (b"[]", "no rows of data"),
        (b"[" * 100_000, "no JSON that can be read"),
        (b"@relation t\n@attribute a real\n@data\n1\n2,3\n", "line 5: is no valid ARFF"),
        (b"@relation t\n@attribute a real\n@data\n1,5%\n", "line 4: is no valid ARFF"),
        (b'{"columns": ["a", "a"], "data": [[1, 2]]}', "more than one column"),
        (in_bytes(pd.DataFrame({"a": [1]}).to_feather)[:60], "damaged Feather"),
        (b"\xd0\xcf\x11\xe0" + bytes(600), r"an old \(\.xls\)"),
        ("a,b\n東京、大阪,5\n".encode("shift_jis") * 9, "set data.encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_of_another_format_gets_a_message(content, message):
    Path("t").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_table("t")


def test_a_folder_of_unlike_files_and_a_url_are_refused(houses):
    Path("t").mkdir()
    houses.to_parquet("t/a.parquet")
    houses.drop(columns="age").to_parquet("t/b.parquet")
    with pytest.raises(UsageError, match="differ in the columns age"):
        read_table("t")
    with pytest.raises(UsageError, match="got a ftp:// URL"):
        read_table("ftp://bucket/t.csv")


def test_a_sheets_title_and_total_are_skipped_and_named_by_row(houses, caplog):
    total = pd.DataFrame([{"id": "Total", "price": houses.price.sum()}])
    xlsx(pd.concat([houses, total]), "t.xlsx", startrow=1)
    assert len(read_table("t.xlsx")) == 300
    assert "totals or a repeated header: 303." in caplog.text


@pytest.mark.parametrize("name", ["xlsx", "jsonl"])
def test_a_typed_number_is_never_read_by_another_columns_decimal_mark(name):
    values = 1 + np.arange(1, 41) / 8
    frame = pd.DataFrame({"a": [*values, "-"], "b": "12,50 €"})
    WRITERS[name](frame, "t")
    read = Columns(read_table("t"), ReadOptions()).numbers("a")
    np.testing.assert_array_equal(read.values, [*values, np.nan])


@pytest.mark.parametrize(
    "content",
    [
        '["a", "b"]\n[1, 2]\n[3, 4]\n',
        '{"result": {"records": [{"a": 1, "b": 2}, {"a": 3, "b": 4}]}}',
        '{"a": [1, 3], "b": [{"c": 2}, {"c": 4}]}',
        '{"a": 1, "b": {"c": 2, "d": 5}}\n{"a": 3, "b": {"c": 4, "d": "n/a"}}',
        '{"source": "lab"}\na,b\n1,2\n3,4\n',
    ],
)
def test_further_layouts_of_json(content):
    Path("t").write_text(content)
    assert read_table("t").frame.iloc[:, :2].to_numpy().tolist() == [[1, 2], [3, 4]]


def test_columns_of_unusual_types_are_text(houses):
    times = pa.array(np.arange(300), pa.time64("ns"))
    frame = houses.assign(band=pd.cut(houses["size"], 3), at=pd.arrays.ArrowExtensionArray(times))
    frame.astype({"band": "interval"}).to_feather("t")
    assert read_table("t").text("band").nunique() == 3


@pytest.mark.slow
@given(
    st.text("éèàÖäíçñßøÅ£€°µ½ aN", min_size=1, max_size=5),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
    st.sampled_from([1, 30]),
)
@settings(max_examples=200, suppress_health_check=list(HealthCheck))
def test_any_western_word_survives_any_encoding(word, encoding, rows):
    content = ("x,c\n" + f"1,{word}.\n" * rows).encode(encoding)
    assume(encoding != "cp1252" or "\ufffd" in content.decode(errors="replace"))
    Path("t").write_bytes(content)
    assert read_table("t").text("c").tolist() == [f"{word}.".lstrip(" ")] * rows


WORDS = st.sampled_from(
    [
        *(
            "oak",
            "New York",
            "Köln",
            "東京",
            "🙂",
            "sum",
            "Total",
            "Na",
            "1. Poor",
            "2Story",
            "007",
        ),
        *("a,b", "a;b", "a|b", "a\tb", 'say "hi"', '5"', "two\nlines", "1,2\n3,4", "# 1", "```"),
    ]
)
CELLS = {
    "float": st.one_of(st.none(), st.integers(-(10**9), 10**9).map(lambda n: n / 128)),
    "int": st.integers(-(10**9), 10**9),
    "text": WORDS,
    "bool": st.booleans(),
    "date": st.integers(0, 20_000).map(lambda day: pd.Timestamp(0) + pd.Timedelta(days=day)),
}


@st.composite
def frames(draw):
    rows = draw(st.integers(1, 12))
    kinds = ["int", *draw(st.lists(st.sampled_from(list(CELLS)), min_size=1, max_size=4))]
    columns = {
        f"{kind} {index}": draw(st.lists(CELLS[kind], min_size=rows, max_size=rows))
        for index, kind in enumerate(draw(st.permutations(kinds)))
    }
    floats = [name for name in columns if name.startswith("float")]
    return pd.DataFrame(columns).astype(dict.fromkeys(floats, float))


def assert_comes_back(frame, table, options):
    assert (table.names, len(table), table.broken) == (list(frame), len(frame), {})
    columns = Columns(table, options)
    for name, column in frame.items():
        if column.dtype.kind in "if":
            np.testing.assert_array_equal(columns.numbers(name).values, column)
        elif column.dtype.kind == "M":
            days = (column - pd.Timestamp(0)).dt.days
            np.testing.assert_array_equal(columns.dates(name).values, days)
        else:
            expected = [cells.clean_text(str(cell)) for cell in column]
            assert columns.text(name, classes=True).tolist() == expected


def all_that_columns_reads(table):
    """Tables that are equal in this give equal values."""
    kinds = tuple(map(str, table.frame.dtypes))
    marks = map(frozenset, (table.written, table.strings, table.mixed, table.broken))
    return table.fingerprint(), len(table), kinds, table.delimiter, table.is_json, *marks


@pytest.mark.slow
@settings(max_examples=20, suppress_health_check=list(HealthCheck))
@given(frame=frames())
def test_any_frame_comes_back_with_every_row_and_value(frame):
    checked = set()
    for name, write in WRITERS.items():
        note(f"as {name}")
        write(frame, name)
        # "1,125" reads two ways, which another test covers.
        decimal = "," if name == "semicolons" else None
        options = ReadOptions(expected=(frame.columns[-1],), decimal=decimal)
        table = read_table(name, options)
        if (key := (options, all_that_columns_reads(table))) not in checked:
            assert_comes_back(frame, table, options)
            checked.add(key)


def test_that_check_notices_a_lost_row_and_a_changed_value(houses):
    houses.to_csv("t.csv", index=False)
    for other in (houses[1:], houses.replace("Bath", "Bat"), houses.assign(price=0.0)):
        with pytest.raises(AssertionError):
            assert_comes_back(other, read_table("t.csv"), ReadOptions())


@pytest.mark.slow
@settings(suppress_health_check=list(HealthCheck))
@given(frames(), st.sampled_from(list(DIALECTS)), st.integers(1, 200))
def test_the_result_does_not_depend_on_where_blocks_end_or_who_splits_them(frame, name, size):
    DIALECTS[name](frame, "t")
    options = ReadOptions(expected=(frame.columns[-1],))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_plain_columns", lambda *arguments: None)
        by_csv = read_table("t", options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BLOCK_CHARACTERS", size)
        patch.setattr(delimited, "_CHARACTERS_A_COLUMN", 0)
        patch.setattr(delimited, "_SMALL_BLOCKS", 8)
        in_blocks = read_table("t", options)
        parts = list(files.read_in_parts("t", options))
    assert in_blocks.fingerprint() == by_csv.fingerprint()
    assert in_blocks.lines.tolist() == by_csv.lines.tolist()
    assert np.concatenate([part.lines for part in parts]).tolist() == by_csv.lines.tolist()
