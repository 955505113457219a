import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.conventions import Conventions
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.table import Table
from haiku_models.errors import UsageError


def column(*cells, delimiter=",", earlier=None, **options):
    frame = pd.DataFrame({"c": cells}, dtype="str")
    return Columns(Table("t", frame, delimiter=delimiter), ReadOptions(**options), earlier)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("−2.5", -2.5),
        ("(2.5)", -2.5),
        ("2.5-", -2.5),
        ("-$1,200.5", -1200.5),
        ("$-3", -3),
        ("１２.５", 12.5),
        ("1'234.5", 1234.5),
        ("12,34,567", 1234567),
        ("1,234", 1234),
        ("1.234", 1.234),
        ("0,123", 0.123),
        ("1.5D+02", 150),
        ("+.5", 0.5),
        ("12.5%", 12.5),
        ("$ (176.00)", -176),
        ("$ -", 0),
        ("CHF 50'000", 50_000),
        ("R$ 50", 50),
        ("50,- €", 50),
        ("50 m2", 50),
        ("50 sq ft", 50),
        ('="50"', 50),
    ],
)
def test_numbers(text, value):
    assert column(text).numbers("c").values.tolist() == [value]


@pytest.mark.parametrize(
    "text", ["1.2.3", "1,23,4", "10²", "--3", "3-4", "<5", "12kg", "1 2", "(3", "$120K"]
)
def test_what_is_no_number_is_never_read_as_one(text):
    read = column("1.5", "2.5", text, "3.5").numbers("c")
    assert read.unreadable.tolist() == [2]
    assert np.isnan(read.values[2])


@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=5),
    st.sampled_from([(",", "."), (".", ","), (" ", ","), ("", ","), ("'", ".")]),
)
def test_any_amount_survives_any_convention(cents, marks):
    table = {ord(","): marks[0], ord("."): marks[1]}
    cells = [f"{amount / 100:,.2f}".translate(table) for amount in cents]
    values = column(*cells, delimiter=";").numbers("c").values
    assert values.tolist() == [amount / 100 for amount in cents]


def test_a_doubtful_number_follows_the_key_or_a_training_file_of_the_same_kind():
    assert column("1,234", delimiter=";", decimal=",").numbers("c").values[0] == 1.234
    assert (
        column("1.234", delimiter=";", earlier=Conventions(";", ",")).numbers("c").values[0] == 1234
    )
    with pytest.raises(UsageError, match=r"data\.decimal"):
        column("1,234", delimiter=";", earlier=Conventions(",", ".")).numbers("c")


def test_infinity_is_missing_and_named(caplog):
    assert np.isnan(column("1", "-inf", "1e999").numbers("c").values).tolist() == [0, 1, 1]
    assert "rows 1, 2, column 'c': an infinite value" in caplog.text


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d.%m.%y",
        "%d %b %Y",
        "%B %d, %Y",
        "%d-%b-%y",
        "%d%b%Y",
        "%d. %m. %Y",
    ],
)
def test_dates(form):
    days = [datetime.date(2024, 2, 1), datetime.date(2023, 12, 25)]
    read = column(*(day.strftime(form) for day in days))
    assert read.kind("c") == "date"
    assert read.dates("c").values.tolist() == [(d - datetime.date(1970, 1, 1)).days for d in days]


def test_times_and_zones():
    cells = ("1970-01-02 06:00", "1970-01-02T08:00:00+02:00", "02.01.1970 6:00 PM")
    assert column(*cells).dates("c", in_utc=True).values.tolist() == [1.25, 1.25, 1.75]
    assert (24 * column(*cells).dates("c").values).tolist() == [30, 32, 42]


def test_an_impossible_date_is_unreadable_and_a_doubtful_one_is_refused():
    assert column("2024-02-30", "2024-13-01", "2024-02-01").dates("c").unreadable.tolist() == [0, 1]
    assert column("25/01/2024", "26/01/2024", "01/27/2024").dates("c").unreadable.tolist() == [2]
    with pytest.raises(UsageError, match="'01/02/2024' could have its day and month in another"):
        column("01/02/2024", "03/04/2024").dates("c")
    assert column("01/02/1970", date_order="day_first").dates("c").values[0] == 31


def test_a_column_of_many_numbers_and_some_words_becomes_text_aloud(caplog):
    assert column(*["2", "3", "4", "5more"] * 5).kind("c") == "text"
    assert "25% are not" in caplog.text
    assert column("1st", "2nd", "3rd").kind("c") == "text"


def test_more_forms_of_dates(caplog):
    assert column("01.1970", "02.1970").kind("c") == "date"
    assert column("02/1970", "2 Jan 1970 12:00:00 GMT+0600", "25571").dates(
        "c"
    ).values.tolist() == [31, 1.5, 2]
    assert column("70-01-22", date_order="year_first").dates("c").values[0] == 21
    assert "two-digit years are read as 1969 to 2068" in caplog.text
    with pytest.raises(UsageError, match="year_first"):
        column("22-07-03", "22-07-25").dates("c")


def test_a_column_named_like_a_date_may_hold_serial_numbers():
    frame = pd.DataFrame({"sale_date": [45296, 45337], "salary": [45296, 45337], "day": [1, 2]})
    columns = Columns(Table("t", frame), ReadOptions())
    assert [columns.kind(name) for name in frame] == ["date", "number", "number"]


def test_one_columns_evidence_settles_anothers_doubt_but_a_name_is_no_evidence():
    frame = pd.DataFrame(
        {"a": ["01/02/1970"], "b": ["25/01/1970"], "km": ["45.300"], "car": ["1.6 TDI"]}
    )
    columns = Columns(Table("t", frame, delimiter=";"), ReadOptions())
    assert columns.dates("a").values[0] == 31
    with pytest.raises(UsageError, match=r"'45\.300' could have"):
        columns.numbers("km")
    with pytest.raises(UsageError, match=r"'12\.500' could have"):
        column("12.500", delimiter="\t", earlier=Conventions(";", ",")).numbers("c")


def test_a_number_that_lacks_its_columns_percent_sign_is_named(caplog):
    assert column("1 year", "2 years").numbers("c").values.tolist() == [1, 2]
    assert column("35%", "0", "0.35", "20%", "5%").numbers("c").values[2] == 35
    assert caplog.messages == ["t, row 2, column 'c': no %, so 0.35 is read as 35%."]
    assert column("35%", "0", "12.5", "20%", "5%").numbers("c").values[2] == 12.5


def test_keys_add_and_remove_spellings_of_missing():
    assert column("NA", "?", "gone", not_missing=("NA",), missing=("Gone",)).text("c").tolist() == [
        "NA",
        "",
        "",
    ]
    typed = Table("t", pd.DataFrame({"c": np.float32([-999.9, 1])}))
    assert np.isnan(Columns(typed, ReadOptions(missing=("-999.9",))).numbers("c").values[0])


def test_new_rows_may_add_a_currency_sign_but_no_other_unit():
    assert column("$5", "$6").numbers("c", "").values.tolist() == [5, 6]
    assert column("5 kg", "6 kg").numbers("c", "").unreadable.tolist() == [0, 1]
