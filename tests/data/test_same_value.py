"""One value is the same value as a boolean, a number, a text, a period or a formatted cell."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

from haiku_models.data import in_memory
from haiku_models.data.tables import number_formats, vocabulary
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.conventions import Conventions
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.spec import TableSpec
from haiku_models.runs import migrate
from support import loaded_table

RNG = np.random.default_rng(0)
FLAGS = RNG.random(60) < 0.5
NOISE = RNG.normal(size=60)
TRUTH_FORMS = {
    "booleans": FLAGS,
    "integers": FLAGS.astype(int),
    "floats": FLAGS.astype("f"),
    "spreadsheet": np.where(FLAGS, "TRUE", "FALSE"),
    "words": np.where(FLAGS, "Yes", "No"),
    "postgres": np.where(FLAGS, "t", "f"),
    "mixed": [flag if index % 2 else int(flag) for index, flag in enumerate(FLAGS.tolist())],
}


def given(**columns):
    return in_memory.labelled(columns, "rows")


def load(path, **keys):
    return loaded_table(TableSpec(path=path, target="y", **keys))


def assert_reads_alike(loaded, path, other):
    expected, found = (loaded.read(source, labelled=True) for source in (path, other))
    assert len(found) == 60
    np.testing.assert_allclose(found.inputs, expected.inputs, atol=1e-6)  # float32
    np.testing.assert_allclose(found.targets, expected.targets, rtol=1e-12)


@pytest.mark.parametrize("form", TRUTH_FORMS)
def test_truth_values_are_the_same_inputs_and_classes_in_every_form(form):
    own = given(flag=TRUTH_FORMS[form], x=NOISE, y=TRUTH_FORMS[form])
    loaded = load(own)
    assert len(loaded.encoder.target.classes) == 2
    for other in TRUTH_FORMS.values():
        assert_reads_alike(loaded, own, given(flag=other, x=NOISE, y=other))


@pytest.mark.parametrize(
    "writings",
    [
        ["True", "TRUE", "1", "1.0"],
        ["007", "7", "7.00"],
        ["0.00001", "1e-05"],
        ["2024-01-31", "2024-01-31 00:00:00", "2024-01-31T00:00"],
        ["06:30:00", "6:30"],
    ],
)
def test_a_category_or_a_group_is_found_in_any_writing(writings):
    assert len(set(map(vocabulary.fold, writings))) == 1
    texts = pd.Series(writings, dtype="str")
    for value in writings:
        assert set(vocabulary.indices(texts, ["other", value], texts == "")) == {1}


def test_values_that_only_look_alike_stay_apart():
    texts = pd.Series(["0", "9007199254740993", "12e3"], dtype="str")
    values = ["F", "M", "9007199254740992", "12000"]
    assert set(vocabulary.indices(texts, values, texts == "")) == {vocabulary.UNSEEN}
    counts, _ = vocabulary.count_values(pd.Series(["1.1"] * 9 + ["1.10"], dtype="str"))
    assert counts == {"1.1": 9, "1.10": 1}


@pytest.mark.parametrize(
    ("value", "code", "text"),
    [
        (0.07, "0%", "7%"),
        (-0.12345, "0.0%;[Red]-0.0%", "-12.345%"),
        (35, '0"%"', "35%"),
        (35, r"0.0\ \%", "35 %"),
        (60.5, '#,##0.0 "kg"', "60.5 kg"),
        (12500, '0.0,"k"', "12.5k"),
        (501, "00000", "00501"),
        (5, "General", None),
        (5, "0.00E+00", None),
        (5, '#,##0.00\\ "€"', None),
        (5, '_("$"* #,##0_);_("$"* \\(#,##0\\);_("$"* "-"_);_(@_)', None),
    ],
)
def test_what_a_number_format_shows(value, code, text):
    assert number_formats.shown(value, code) == text


def workbook(values, code):
    book = openpyxl.Workbook()
    book.active.append(["x", "y"])
    for value in values.tolist():
        book.active.append([value, value])
    for row in book.active.iter_rows(min_row=2):
        for cell in row:
            cell.number_format = code
    book.save("t.xlsx")
    return "t.xlsx"


@pytest.mark.parametrize(
    ("code", "scale", "unit"), [("0%", 0.01, "%"), ('0 "kg"', 1, " kg"), ('0,"k"', 1000, "k")]
)
def test_a_sheet_its_csv_and_its_stored_numbers_are_read_alike(code, scale, unit):
    shown = RNG.integers(5, 95, 60)
    stored = (shown * scale).round(2)
    texts = [f"{number}{unit}" for number in shown]
    pd.DataFrame({"x": texts, "y": texts}).to_csv("t.csv", index=False)
    sheet, frame = workbook(stored, code), given(x=stored, y=stored)
    for own in (sheet, "t.csv"):
        loaded = load(own)
        np.testing.assert_array_equal(loaded.read(own, labelled=True).targets[:, 0], shown)
        for other in (sheet, "t.csv", frame, given(x=shown, y=shown)):
            assert_reads_alike(loaded, own, other)
    for other in (sheet, "t.csv") if unit == "%" else (sheet,):
        assert_reads_alike(load(frame), frame, other)


def test_a_run_of_an_earlier_release_reads_a_sheets_stored_numbers():
    stored = RNG.integers(5, 95, 60) / 100
    plain = read_table(workbook(stored, "General"))
    table = read_table(workbook(stored, "0%"))
    assert table.fingerprint() == plain.fingerprint()
    columns = Columns(table, ReadOptions(), Conventions.from_json(migrate.tables.conventions({})))
    np.testing.assert_array_equal(columns.numbers("x", "").values, stored)  # an input
    np.testing.assert_array_equal(columns.numbers("y").values, stored)  # the target
    assert columns.lookup("x", [str(stored[0])])[0] == 0


def test_a_duration_is_the_same_in_a_frame_and_in_its_csv():
    frame = pd.DataFrame({"x": pd.to_timedelta(RNG.integers(0, 10**6, 60), "s"), "y": NOISE})
    frame.to_csv("t.csv", index=False)
    own = in_memory.labelled(frame, "rows")
    assert_reads_alike(load(own), own, "t.csv")


def days_of(path):
    columns = Columns(read_table(path), ReadOptions())
    assert columns.kind("when") == "date"
    return columns.dates("when").values.tolist()


def days_to(day):
    return (datetime.date.fromisoformat(day) - datetime.date(1970, 1, 1)).days


FIRST_DAYS = {
    "1998-04-01": [
        *("1998 Q2", "1998-Q2", "1998Q2", "1998q2", "Q2 1998", "Q2-1998", "Q2/1998", "2Q1998"),
        *(
            "1998 Apr",
            "1998-April",
            "Apr 1998",
            "1998-04",
            "1998/04",
            "1998M04",
            "1998m4",
            "4/1998",
        ),
    ],
    "1998-07-01": ["1998 H2", "1998-S2"],
    "2019-12-30": ["2020-W01", "2020W01", "2020 W1", "2019-12-30/2020-01-05"],
    "2021-01-03": ["2020-W53-7"],
    "9999-12-31": ["9999-12-31", "31.12.9999", "31 Dec 9999", "9999-12-31T00:00:00.000000000Z"],
    "0001-01-01": ["0001-01-01", "0001-01-01 00:00:00"],
}


@pytest.mark.parametrize("day", FIRST_DAYS)
def test_periods_and_far_dates_are_dates(day):
    texts = [*FIRST_DAYS[day], "1970-01-02 00:00:00.000000001"]
    assert days_of(given(when=texts)) == [days_to(day)] * len(FIRST_DAYS[day]) + [1]


@pytest.mark.parametrize("frequency", ["Q", "M", "W", "D"])
def test_pandas_periods_are_dates_in_memory_and_in_files(frequency):
    periods = pd.period_range("1998-01-05", periods=3, freq=frequency)
    frame = pd.DataFrame({"when": periods, "y": 1})
    frame.to_parquet("t.parquet")
    frame.to_feather("t.feather")
    frame.to_csv("t.csv")
    for path in (in_memory.labelled(frame, "rows"), "t.parquet", "t.feather", "t.csv"):
        assert days_of(path) == [days_to(str(day)) for day in periods.start_time.date]
