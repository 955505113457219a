"""Files as people save them give the clean file's arrays, or a message that names the cause."""

import bz2
import functools
import gzip
import lzma
import pickle
import re
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formats import in_bytes
from haiku_models.data.tables import delimited, table
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.spec import TableSpec
from haiku_models.errors import UsageError
from support import loaded_table


def load(content, **keys):
    Path("t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return loaded_table(TableSpec(path="t.csv", **{"target": "price"} | keys))


def assert_same_arrays(first, second):
    for name, part in first.parts.items():
        np.testing.assert_array_equal(second.parts[name].inputs, part.inputs)
        np.testing.assert_array_equal(second.parts[name].targets, part.targets)


def text(frame, **options):
    return frame.to_csv(**{"index": False} | options)


def below_header(frame, line):
    return text(frame).replace("\n", f"\n{line}\n", 1)


def with_price(frame, write, **options):
    return text(frame.assign(price=frame.price.map(write)), **options)


def as_npz(frame):
    arrays = {
        name: column.to_numpy(str if name == "town" else None) for name, column in frame.items()
    }
    return in_bytes(lambda file: np.savez(file, **arrays))


def continental(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


FORMS = {
    "gzip": lambda f: gzip.compress(text(f).encode()),
    "bzip2": lambda f: bz2.compress(text(f).encode()),
    "xz": lambda f: lzma.compress(text(f).encode()),
    "parquet": lambda f: f.astype({"town": "category", "age": "Int64"}).to_parquet(),
    "npz": as_npz,
    "tabs": lambda f: text(f, sep="\t"),
    "pipes": lambda f: text(f, sep="|"),
    "aligned with spaces": lambda f: f.to_string(index=False),
    "semicolons and decimal commas": lambda f: text(f, sep=";", decimal=","),
    "quoted decimal commas": lambda f: text(f, decimal=","),
    "sep line": lambda f: "sep=;\n" + text(f, sep=";"),
    "bom": lambda f: text(f).encode("utf-8-sig"),
    "windows": lambda f: text(f, lineterminator="\r\n").encode("cp1252"),
    "utf-16": lambda f: text(f, sep="\t").encode("utf-16"),
    "utf-16 without a bom": lambda f: text(f).encode("utf-16-le"),
    "old mac": lambda f: text(f, lineterminator="\r"),
    "split accent once": lambda f: text(f).replace("ö", unicodedata.normalize("NFD", "ö"), 1),
    "capitals once": lambda f: text(f).replace("Bath", "BATH", 1),
    "title": lambda f: "Sales, by town\n\n" + text(f),
    "padded title": lambda f: "Sales 2024,,,,\nExported,2024,,,\n,,,,\n" + text(f),
    "comments": lambda f: "# Exported: 2024-01-01\n# a, b, c, d, e\n" + text(f),
    "the target's name as a title": lambda f: "Price,,,,\nTarget,price\n" + text(f),
    "the target's name as a group": lambda f: "Features,,,,Price\n" + text(f),
    "aligned with an index": lambda f: "House price data\n" + f.to_string(),
    "joined files with boms": lambda f: b"".join(
        text(p).encode("utf-8-sig") for p in (f[:9], f[9:])
    ),
    "totals, averages and a padded footer": lambda f: (
        f"{text(f)}Total (300),1,2,,3\nAverage,{f['size'].mean():.1f},,,\n,,,,\nSource: ours,,,,\n"
    ),
    "unlabelled sums": lambda f: f"{text(f)},{f['size'].sum()},,,{f.price.sum():.0f}\n",
    "group names": lambda f: "House,House,House,Place,Sale\n" + text(f),
    "units": lambda f: below_header(f, ",m2,years,,GBP"),
    "blank lines": lambda f: below_header(f, "\n   \n,,,,") + "\n\n,,,,\n",
    "totals": lambda f: text(f) + "Total,1,2,,3\n",
    "footer": lambda f: text(f) + "\nSource: a generator\n",
    "joined files": lambda f: text(f[:100]) + text(f[100:]),
    "code fence": lambda f: f"```csv\n{text(f)}```\n",
    "stray spaces": lambda f: text(f).replace(",", " ,\u00a0"),
    "trailing delimiter": lambda f: text(f).replace("\n", ",\n"),
    "pandas index": lambda f: text(f, index=True),
    "capital names, reversed": lambda f: text(f.iloc[:, ::-1].rename(columns=str.upper)),
    "thousands commas": lambda f: with_price(f, "{:,.2f}".format),
    "thousands spaces": lambda f: with_price(f, lambda v: f"{v:,.2f}".replace(",", "\u202f")),
    "thousands points": lambda f: with_price(f, continental, sep=";", decimal=","),
    "currency": lambda f: with_price(f, "£{:,.2f}".format),
    "units in cells": lambda f: text(f.assign(size=f["size"].map("{} m²".format))),
    "exponents": lambda f: with_price(f, "{:.8E}".format),
    **{
        f"missing as {word}": lambda f, word=word: text(f, na_rep=word)
        for word in ("NA", "n/a", "NULL", "?", "-", "#DIV/0!", "None")
    },
}


@functools.cache
def load_once(content):
    return load(content)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_files_arrays(houses, form):
    assert_same_arrays(load_once(text(houses)), load(FORMS[form](houses)))


def test_that_comparison_notices_one_changed_cell(houses):
    changed = houses.copy()
    changed.loc[250, "size"] += 0.1
    with pytest.raises(AssertionError):
        assert_same_arrays(load_once(text(houses)), load(text(changed)))


def test_skipped_lines_are_named(houses, caplog):
    load("Sales\n" + text(houses) + "Total,1,2,,3\n")
    assert re.search(r"skipped 2 lines .*: 1, 303\.", caplog.text)


@pytest.mark.parametrize("line", ["{} {}\t{}", "  {}   {}  {} ", "{}\t{}\t{}\t", "{} \t{} \t{}"])
def test_numbers_with_no_header_keep_their_first_row(line):
    rows = np.random.default_rng(0).normal(size=(30, 3)).round(3)
    Path("t.txt").write_text("\n".join(line.format(*row) for row in rows) + "\n\n")
    read = read_table("t.txt")
    assert not read.has_header
    np.testing.assert_array_equal(read.frame.astype(float), rows)


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    [
        ("# a b c\n1 2 3\n4 5 6\n", ["a", "b", "c"], 2),
        ("#,a,b\n1,2,3\n2,5,6\n", ["#", "a", "b"], 2),
        ("0,1,2\n1.5,2,3\n4,5,6\n", ["0", "1", "2"], 2),
        ("400,410,class\n1.5,2,0\n4,5,1\n", ["400", "410", "class"], 2),
        ("400,410,class\n1.5,2,oak\n4,5,ash\n3,3,oak\n7,1,ash\n", ["0", "1", "2"], 5),
        ("p,x,s\ne,x,s\ne,b,y\np,x,y\n", ["0", "1", "2"], 4),
        ("class,cap\ne,x\ne,b\np,x\n", ["class", "cap"], 3),
        ('a,b\n1,"two\nlines"\n2,"x, ""y"""\n', ["a", "b"], 2),
        ("a,b,c\n,,oak\n1,2,ash\n3,4,oak\n", ["a", "b", "c"], 3),
        ("a,b,c\n1,2,\n3,4,\n", ["a", "b", "c"], 2),
        (",0,1\n0,2.5,3\n1,5,6\n", ["Unnamed: 0", "0", "1"], 2),
        ("size,state\n5,good\n6,poor\n7,good\n8,poor\n9,average\n", ["size", "state"], 5),
        ("[[0]],1\n[[1]],2\n[[0]],3\n", ["0", "1"], 3),
        ("x\n1\n2\n", ["x"], 2),
        ('"a" "b"\n"1" 5 6\n"2" 7 8\n', ["Unnamed: 0", "a", "b"], 2),
    ],
)
def test_headers_are_told_from_data(content, names, rows):
    Path("t.csv").write_text(content)
    read = read_table("t.csv")
    assert (read.names, len(read)) == (names, rows)


def test_a_header_of_numbers_is_found_by_the_targets_name():
    rows = "".join(f"{i % 7},{i % 5},{'oak' if i % 2 else 'ash'}\n" for i in range(40))
    assert load("400,410,tree\n" + rows, target="tree").encoder.columns == ["400", "410", "tree"]


def with_line(frame, number, line):
    lines = text(frame).split("\n")
    lines[number - 1] = line
    return "\n".join(lines)


def workbook(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("[Content_Types].xml", "")


REFUSALS = {
    "line 12: column size: expected a number, got '1O5'": lambda f: with_line(
        f, 12, "1,1O5,3,Ayr,9"
    ),
    "line 2: column size: expected a number, got 'about 9'": lambda f: with_line(
        f, 2, "1,about 9,3,Ayr,9"
    ),
    "line 290: column size: expected a number, got '9,5'": lambda f: with_line(
        f, 290, '1,"9,5",3,Ayr,9'
    ),
    "line 12: expected 5 cells, found 6": lambda f: with_line(f, 12, "1,9,5,3,Ayr,9"),
    "line 301: expected 5 cells, found 2": lambda f: with_line(f, 301, "1,9"),
    "line 12: a quotation mark": lambda f: with_line(f, 12, '1,9,3,Ayr,"9'),
    "line 20: a quotation mark": lambda f: with_line(f, 20, '1,9,3,"Ayr,9\n2,9,3,"Ayr,9'),
    "line 2: expected 5 cells, found 6": lambda f: with_price(
        f, lambda v: f"{v:.2f}".replace(".", "_")
    ).replace("_", ","),
    "line 2, column 'at': cannot read": lambda f: text(
        f.assign(at=[f"{1900 + i}-07-03 10:10:00 XYZ" for i in f.index])
    ),
    "more than one column is called 'size'": lambda f: with_line(f, 1, "id,size,size,town,price"),
    "no column 'price'. Did you mean 'prices'": lambda f: text(f).replace("price", "prices"),
    "No header row with 5 names": lambda f: text(f, header=False),
    "is empty": lambda f: "\n",
    "no rows of data": lambda f: text(f[:0]),
    "damaged or cut short": lambda f: gzip.compress(text(f).encode())[:500],
    "damaged Parquet": lambda f: f.to_parquet()[:500],
    "a pickle, which is never opened": pickle.dumps,
    "never unpickled": lambda f: in_bytes(lambda file: np.savez(file, a=np.array([{}]))),
    r"same rows; got a \[3\], b \[4\]": lambda f: in_bytes(
        lambda o: np.savez(o, a=[1] * 3, b=[1] * 4)
    ),
    "a spreadsheet workbook": lambda f: in_bytes(workbook),
    "binary data": lambda f: np.random.default_rng(0).bytes(5000),
    "line 2, column 'price': '1,234' could have a decimal mark or a thousands": lambda f: (
        "x;price\n" + "".join(f"{i % 9};1,{234 + i}\n" for i in range(30))
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_file_gets_a_message_that_names_the_cause(houses, message):
    with pytest.raises(UsageError, match=message):
        load(REFUSALS[message](houses))


def test_a_missing_file_gets_the_nearest_name():
    Path("houses.csv").touch()
    with pytest.raises(UsageError, match=r"Did you mean houses\.csv"):
        read_table("house.csv")


def test_keys_settle_what_a_file_does_not_show(houses):
    russian = houses.assign(town=houses.town.replace("Köln", "Омск"))
    content = ("9~9~9~9~9\n" + text(russian, sep="~", na_rep="-999")).encode("cp1251")
    keys = {"delimiter": "~", "encoding": "cp1251", "missing": "-999.0", "skip_rows": 1}
    loaded = load(content, **keys)
    assert_same_arrays(load(text(russian)), loaded)
    assert loaded.encoder.features[-1].values == ["Ayr", "Bath", "Омск"]


def test_limits_of_size(monkeypatch):
    with pytest.raises(UsageError, match="20,001 columns; the limit is 20,000"):
        load("1," * 20_000 + "1\n")
    with pytest.raises(UsageError, match="line 1: longer than the limit"):
        load("a" * (delimited.MAX_LINE_CHARACTERS + 1))
    monkeypatch.setattr(table, "MAX_UNPACKED_BYTES", 2**16)
    for packed in (
        gzip.compress(b"1,2\n" * 2**15),
        in_bytes(lambda file: np.savez_compressed(file, a=np.zeros(2**14))),
        pd.DataFrame({"a": np.zeros(2**14)}).to_parquet(),
    ):
        with pytest.raises(UsageError, match="unpacks to more than"):
            load(packed)


def test_a_matrix_in_an_npz_becomes_numbered_columns():
    np.savez("t.npz", x=np.arange(6).reshape(3, 2), y=np.array([b"a", b"b", b"c"]))
    assert read_table("t.npz").frame.to_dict("list") == {
        "x_0": [0, 2, 4],
        "x_1": [1, 3, 5],
        "y": ["a", "b", "c"],
    }


PIECES = [*',,,;\t"\n\n\n #-.', "price", "x", "1", "2.5", "1,5", "NA", "Total", "01/02/2024", "é"]


@pytest.mark.slow
@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=12), st.integers(0, 150), st.integers(0, 150))
def test_any_damage_gives_rows_or_a_message_and_never_a_traceback(pieces, start, length):
    clean = "x,kind,price\n" + "".join(f"{i % 5}.5,{'ab'[i % 2]},{i}\n" for i in range(16))
    try:
        parts = load(clean[:start] + "".join(pieces) + clean[start + length :]).parts
    except UsageError as error:
        outcome = "t.csv" in str(error)
    else:
        outcome = all(np.isfinite(part.inputs).all() for part in parts.values())
    assert outcome
