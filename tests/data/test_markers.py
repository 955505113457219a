"""Numbers such as -999 are gaps, and no real value is taken for one."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

from haiku_models.data.tables import numeric
from haiku_models.data.tables.columns import Columns
from haiku_models.data.tables.conventions import Conventions
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.spec import TableSpec
from haiku_models.data.tables.table import Table
from haiku_models.runs import migrate
from support import loaded_table

RNG = np.random.default_rng(0)
AGES = RNG.integers(18, 61, 500)
NORMAL = RNG.normal(size=500)
INCOMES = RNG.lognormal(10, 1, 500).round()
GRADES = RNG.integers(1, 6, 500)


def gaps_in(values):
    columns = Columns(Table("t", pd.DataFrame({"c": values})), ReadOptions())
    return np.isnan(columns.numbers("c").values)


def load(frame, **keys):
    frame.to_csv("t.csv", index=False)
    return loaded_table(TableSpec(path="t.csv", **{"target": "price"} | keys))


def encoded(encoder, frame, **keys):
    table = Table("new", frame)
    return encoder.encode(encoder.open(table, ReadOptions(**keys), with_target=False), float).values


@pytest.mark.parametrize(
    ("real", "marked"),
    [
        (NORMAL, [-999]),
        (NORMAL, [-200] * 30),
        (NORMAL, [9999] * 30 + [-9999] * 30 + [-999] * 5),
        (NORMAL.astype("f"), np.float32([-999.9] * 30)),
        (NORMAL, [9.96921e36] * 30),
        (AGES, [-1] * 30),
        (AGES, [99] * 30),
        (AGES, [999] * 5000),
        (AGES + 1960, [9999] * 30),
        (INCOMES, [-1] * 30),
        (INCOMES, [-99] * 2),
        (RNG.uniform(0, 5000, 500), [9999] * 30),
        (RNG.integers(0, 400, 500), [-1] * 60),
        (GRADES, [-1] * 30 + [-9] * 30 + [99] * 30),
        (GRADES % 2, [-999] * 30),
    ],
)
def test_a_marker_is_a_gap(real, marked):
    found = gaps_in(np.concatenate([real, marked]))
    assert found.tolist() == [False] * len(real) + [True] * len(marked)


REAL_VALUES = {
    "zeros far from the rest": [*INCOMES + 1e6, *[0] * 100],
    "a cap": np.minimum(INCOMES, 99_999),
    "a cap above a thin tail": [*np.minimum(INCOMES, 2e4), 25e3, 28e3, 34e3, 41e3, *[99_999] * 9],
    "percentiles": RNG.integers(0, 100, 500),
    "price points": RNG.choice([9, 19, 29, 49, 999], 500),
    "a sign": RNG.choice([-1, 1], 500),
    "a vote": RNG.choice([-1, 0, 1], 500),
    "floors": RNG.geometric(0.15, 2000) - 2,
    "whole degrees": RNG.normal(12, 5, 500).round().clip(min=-1),
    "a clipped signal": NORMAL.clip(-1, 1),
    "lost stakes": [*RNG.uniform(50, 400, 300), *[-100] * 300],
    "powers of ten": RNG.choice([-1000, -100, -10, -1, 0, 1], 500),
    "an outlier": [*AGES, 99],
}


@pytest.mark.parametrize("name", REAL_VALUES)
def test_a_real_value_stays(name):
    assert not gaps_in(REAL_VALUES[name]).any()


def test_a_marker_is_named_stored_and_undone_by_its_key(houses, caplog):
    with_gaps = houses.copy()
    with_gaps.loc[::9, ["size", "price"]] = np.nan
    expected = load(with_gaps)
    marked = with_gaps.fillna({"size": -200, "price": -200})
    found = load(marked)
    (warning,) = [message for message in caplog.messages if "-200 is read as missing" in message]
    assert all(word in warning for word in ("'size'", "'price'", "data.not_missing=-200"))
    for name, part in expected.parts.items():
        np.testing.assert_array_equal(found.parts[name].inputs, part.inputs)
        np.testing.assert_array_equal(found.parts[name].targets, part.targets)

    # In training, age had no marker, and no column had -999.
    encoder = TableEncoder.from_json(json.loads(json.dumps(found.encoder.to_json())))
    row = pd.DataFrame({"size": [np.nan], "age": [np.nan], "town": ["Ayr"]})
    for marker in (-200, -999):
        np.testing.assert_array_equal(encoded(encoder, row.fillna(marker)), encoded(encoder, row))

    kept = load(marked, not_missing="-200")
    assert sum(map(len, kept.parts.values())) == 300
    assert [f.low for f in kept.encoder.features if f.name == "size"] == [-200]


def test_a_marker_is_no_class_and_no_target_of_a_later_file(houses):
    sold = np.where(np.arange(300) % 10, houses["size"] > 100, -999)
    loaded = load(houses.assign(price=sold))
    assert loaded.encoder.target.classes == ["0", "1"]
    assert sum(map(len, loaded.parts.values())) == 270
    houses.assign(price=houses.price.mask(houses.index < 20, -999)).to_csv("test.csv", index=False)
    assert len(load(houses, test_path="test.csv").parts["test"]) == 280


def test_observations_and_runs_of_earlier_releases_keep_their_numbers():
    table = Table("t", pd.DataFrame({"c": [*NORMAL, -999, -999]}))
    assert numeric.of_columns(table, ["c"], ReadOptions()).values.min() == -999
    for stored, least in (({"local_times": True}, -999), (dataclasses.asdict(Conventions()), -4)):
        conventions = Conventions.from_json(migrate.tables.conventions(stored))
        values = Columns(table, ReadOptions(), conventions).numbers("c").values
        assert np.floor(np.nanmin(values)) == least


@pytest.mark.slow
def test_among_the_real_tables_only_the_air_sensors_have_markers(shared):
    patterns = ("*.csv", "*.csv.gz", "*.parquet", "data.txt.gz")
    found = {}
    for path in (path for pattern in patterns for path in (shared / "tabular").rglob(pattern)):
        columns = Columns(read_table(str(path)), ReadOptions())
        for name, column in columns.table.frame.items():
            if column.dtype.kind in "iuf":
                columns.numbers(name)
        found[path] = columns.conventions.markers
    assert len(found) > 20
    air = found.pop(shared / "tabular/work/airquality.csv.gz")
    assert list(air.values()) == [[-200]] * 13
    assert not any(found.values())


@pytest.mark.parametrize("target", ["price", 4, -1])
def test_a_targets_round_loss_is_real_unless_another_column_has_it_too(houses, target):
    returns = np.where(np.arange(300) % 4, np.linspace(50, 300, 300), -100)
    loaded = load(houses.assign(price=returns), target=target)
    assert sum(map(len, loaded.parts.values())) == 300
    assert len(loaded.read("t.csv", labelled=True)) == 300
    both = houses.assign(price=returns, size=houses["size"].mask(returns < 0, -100))
    assert sum(map(len, load(both, target=target).parts.values())) == 225
