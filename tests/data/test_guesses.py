"""Nothing is dropped, changed or refused on a weak guess, and new rows are not guessed at."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from formats import WRITERS
from haiku_models.data.tables import dataset
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.spec import TableSpec
from haiku_models.errors import UsageError
from haiku_models.runs import files
from support import loaded_table


def load(frame, **keys):
    frame.to_csv("t.csv", index=False)
    return loaded_table(TableSpec(path="t.csv", **{"target": "price"} | keys))


def feature(houses, values, **keys):
    loaded = load(houses.assign(x=np.resize(np.array(values, object), 300)), **keys)
    return next((f for f in loaded.encoder.features if f.name == "x"), None)


def stored(loaded, folder="."):
    files.write_json(Path(folder, "fitted.json"), loaded.encoder.to_json())
    return TableEncoder.from_json(files.read_json(Path(folder, "fitted.json")))


def encoded(encoder, path):
    config = {"data": {}, "precision": "float32"}
    return dataset.Tables(config, encoder.to_json()).read(path, labelled=False)


def rows_of(*lines):
    Path("t.csv").write_text("\n".join(lines) + "\n")
    return len(read_table("t.csv"))


def test_rows_that_only_resemble_totals_are_kept():
    assert rows_of("a,b", *(f"{2**i},{3 * 2**i}" for i in range(20))) == 20
    assert rows_of("a,b", "1,1", *(f"{2**i},{2**i}" for i in range(9))) == 10
    assert rows_of("a,b,y", "1,1,5", "-1,1,6", "1,-1,7", "-1,-1,8", "0,0,") == 5
    for last in ("sum,4,7", "total,2,2", "mean,9,9"):
        assert rows_of("op,a,b", "min,1,2", "max,2,3", "mul,3,1", "div,2,2", last) == 5
    assert rows_of("op,a,b", "sum,1,2", "max,2,3", "mul,3,1", "sum,6,6") == 4


def test_a_labelled_row_that_holds_the_sums_is_skipped_and_named(caplog):
    above = "town,a,b", "Ayr,1.25,2", "Bath,2.5,3", "Ely,3,1"
    assert rows_of(*above, "Total,6.8,6") == rows_of(*above, "Sum:,6.75,2", "Mean,2.25,2") == 3
    assert "totals or a repeated header: 5." in caplog.text
    assert rows_of(*above, "Subtotal,6.75,6", "Rye,1,1", "Grand total,7.75,7") == 5


def test_subtotals_are_not_trained_or_tested_on(houses, caplog):
    towns = [rows for _, rows in houses[["town", "size", "price"]].groupby("town")]
    sums = [{"town": f"{t.town.iloc[0]} Total", "size": 1, "price": t.price.sum()} for t in towns]
    sums[1]["price"] = 1234.5  # a town of that name
    pieces = [
        piece
        for town, row in zip(towns, sums, strict=True)
        for piece in (town, pd.DataFrame([row]))
    ]
    loaded = load(pd.concat([*pieces, towns[0][:5]]))
    prices = np.concatenate([part.targets for part in loaded.parts.values()])
    assert (len(prices), prices.max()) == (306, houses.price.max())
    assert f"dropped the subtotals in lines {len(towns[0]) + 2}, 304" in caplog.text
    assert len(loaded.labelled("t.csv", loaded.encoder.target)) == 306


def test_a_first_row_is_not_taken_for_units():
    assert rows_of("grade,town", "A,Ayr", "1,Bath", "2,Ayr", "3,Bath", "4,Ayr") == 5


def test_a_quoted_cell_that_spans_lines_is_one_cell_whatever_it_holds(caplog):
    cell = "x\n2,3\n\n# 4\n```\na,b"
    assert rows_of("a,b", f'1,"{cell}"', '5,"6\n7,8"', "9,y") == 3
    table = read_table("t.csv")
    assert (table.text("b")[0], table.lines.tolist()) == (cell, [2, 8, 10])
    assert "look like rows, from line 8 on" in caplog.text


@pytest.mark.parametrize(
    "values",
    [
        ["1Story"] * 9 + ["2Story"] * 5 + ["SLvl", "1.5Fin"],
        ["1. Poor"] * 18 + ["2. Fair", "3. Good"],
        ["36 months", "60 months"],
        ["007", "012"],
        ["007"] * 150 + ["012"] * 149 + ["A1"],
        ["1", "2", "3"] * 6 + ["4+"],
        ["1.2.10", "1.3.11", "2.1.12"],
        ["Na", "K", "Cs"],
        ["NA", "EU", "AS"],
        ["None", "unknown", "-", "Brick"],
    ],
)
def test_a_few_texts_that_repeat_are_a_category_whatever_they_look_like(houses, values):
    assert set(feature(houses, values).values) | {"A1"} == set(values) | {"A1"}


@pytest.mark.parametrize("classes", [["Cs", "K", "Na"], ["AS", "EU", "NA"], ["CO"] * 9 + ["Co"]])
def test_classes_that_resemble_missing_or_each_other_stay_classes(houses, classes):
    loaded = load(houses.assign(price=np.resize(classes, 300)))
    assert loaded.encoder.target.classes == sorted(set(classes))
    assert sum(len(part.rows) for part in loaded.parts.values()) == 300


def test_a_real_doubt_gets_the_key_that_settles_it(houses, caplog):
    with pytest.raises(UsageError, match=r"(?s)got '3rd'.*data\.missing.*data\.categorical"):
        feature(houses, [1, 2, 3] * 99 + [1, 2, "3rd"])
    with pytest.raises(UsageError, match=r"data\.date_order"):
        feature(houses, [f"01/{month:02}/2024" for month in range(1, 13)])
    load(houses.assign(price=np.resize(["yes", "no", "null"], 300)))
    assert "If 'null' is a class, list it in data.not_missing" in caplog.text


def test_keys_give_a_column_its_kind(houses):
    assert feature(houses, ["36 months", "60 months"], numeric="x").high == 60
    assert feature(houses, [20240131, 20240229], dates="x").low == 19_753
    with pytest.raises(UsageError, match="also listed as another kind"):
        feature(houses, [1, 2], numeric="x", categorical="x")


@pytest.mark.parametrize("form", ["%Y%m%d", "%Y%m%dT000000"])
def test_dates_with_no_separators(houses, form):
    days = pd.date_range("2024-01-31", periods=50)
    assert feature(houses, days.strftime(form)) == feature(houses, days.strftime("%Y-%m-%d"))


def test_numbers_that_only_resemble_dates_stay_numbers(houses):
    assert feature(houses, np.arange(20240101, 20240201)).kind == "number"
    amounts = np.linspace(21_000, 70_000, 300)
    salaries = houses.assign(cost_per_day=amounts, sales_to_date=amounts, runtime=1e7 * amounts + 1)
    assert {f.kind for f in load(salaries).encoder.features} == {"number", "category"}


def test_a_column_that_is_constant_but_for_rounding_is_constant(houses):
    assert feature(houses, [0.3, 0.1 + 0.2]) is None
    assert feature(houses, [np.float32(0.1), np.nextafter(np.float32(0.1), 1)]) is None
    assert feature(houses, [1e15, 1e15 + 1]) is not None
    assert feature(houses, [1e-20, 2e-20]) is not None
    assert feature(houses, [0.3, 0.1 + 0.2, None]).spread == 1
    assert feature(houses, [0.3, 0.1 + 0.2] * 9 + [5]).spread > 0.1
    target = load(houses.assign(price=np.resize([0.3, 0.1 + 0.2], 300))).encoder.target
    assert target.decode(np.array([[-9.0], [9.0]])) == pytest.approx(0.3)


def test_new_rows_are_read_as_the_training_rows_were_even_from_a_frame_that_lost_their_look():
    codes = np.resize(["007", "012", "A1"], 60)
    flags = np.resize(["true", "false", "maybe", "false"], 60)
    loaded = load(pd.DataFrame({"code": codes, "flag": flags, "price": np.arange(60.0) % 7}))
    encoder = stored(loaded)
    expected = encoded(encoder, "t.csv").inputs[:2]
    Path("new.csv").write_text("code,flag\n007,true\n012,false\n")
    pd.read_csv("new.csv").to_parquet("new.parquet")
    for path in ("new.csv", "new.parquet"):
        rows = encoded(encoder, path)
        np.testing.assert_array_equal(rows.inputs, expected)
        assert not rows.notes


def test_one_column_of_new_rows_is_not_split_at_its_spaces():
    towns = np.resize(["New York", "Old Town"], 60)
    encoder = stored(load(pd.DataFrame({"town": towns, "price": np.arange(60.0) % 7})))
    Path("new.csv").write_text("town\n" + "New York\nOld Town\n" * 3)
    assert encoded(encoder, "new.csv").inputs.argmax(axis=1).tolist() == [0, 1] * 3


def test_a_new_row_is_no_total_and_takes_no_decimal_mark_from_another_column():
    frame = pd.DataFrame({"kind": np.resize(["Good", "Average", "1,2", "sum"], 60)})
    frame = frame.assign(n=np.arange(60) % 9, w=np.arange(60) / 8, price=np.arange(60) % 7)
    loaded = load(frame)
    encoder = stored(loaded)
    assert encoder.features[-1].high < 8
    for last in ("Average,2.125,3.0", "sum,8.5,6"):
        Path("new.csv").write_text("kind,n,w\n" + 'Good,2.125,2\n"1,2",2.125,4\n' * 2 + last)
        rows = encoded(encoder, "new.csv")
        assert len(rows.inputs) == 5
        assert not rows.notes


def test_measurements_with_a_unit_stay_numbers_as_a_target_or_when_many(houses):
    days = [f"{count} days" for count in range(2, 7)]
    assert load(houses.assign(price=np.resize(days, 300))).encoder.target.task == "regression"
    assert feature(houses, [f"{kilos} kg" for kilos in range(60, 75)]).high == 74


POOLS = {
    "amount": ["1.234", "12.500", "1.234,5", "7", "0,25", "", "n/a", "2.000.000"],
    "day": ["01/02/2024", "03/04/2024", "25/12/2023", "12/11/2024", ""],
    "code": ["007", "012", "A1", "7"],
    "metal": ["Na", "NA", "K", "none", "New York: east"],
    "flag": ["True", "False", ""],
}
STRAYS = {"amount": ["2.5", "$4", "x"], "day": ["12/25/2023", "20240131"], "metal": ["EU", "sum"]}
NEW_ROWS = st.fixed_dictionaries(
    {name: st.sampled_from(pool + STRAYS.get(name, [])) for name, pool in POOLS.items()}
)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.choice(pool, 200) for name, pool in POOLS.items()})
    path = tmp_path_factory.mktemp("fitted") / "t.csv"
    frame.assign(price=np.arange(200) % 31).to_csv(path, sep=";", index=False)
    return stored(loaded_table(TableSpec(path=str(path), target="price")), path.parent)


@pytest.fixture(scope="module")
def encoded_alone(fitted):
    """Hypothesis repeats many rows from one example to the next."""

    @functools.cache
    def encode(*cells):
        WRITERS["semicolons"](pd.DataFrame([dict(cells)]), "one")
        return encoded(fitted, "one")

    return encode


@pytest.mark.slow
@settings(
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(NEW_ROWS, min_size=2, max_size=5), st.sampled_from(["semicolons", "jsonl", "xlsx"]))
def test_a_row_is_encoded_alike_alone_and_among_others(fitted, encoded_alone, rows, name):
    WRITERS[name](pd.DataFrame(rows), "all")
    together = encoded(fitted, "all")
    for row, cells in enumerate(rows):
        alone = encoded_alone(*cells.items())
        np.testing.assert_array_equal(alone.inputs[0], together.inputs[row])
        assert alone.errors.get(0) == together.errors.get(row)
