import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from haiku_models.data.tables import builtin, targets
from haiku_models.data.tables.encoder import TableEncoder
from haiku_models.data.tables.options import ReadOptions
from haiku_models.data.tables.spec import TableSpec
from haiku_models.errors import UsageError
from support import loaded_table


def load(frame, **keys):
    frame.to_csv("t.csv", index=False)
    return loaded_table(TableSpec(path="t.csv", **{"target": "price"} | keys))


def kinds(loaded):
    return {feature.name: feature.kind for feature in loaded.encoder.features}


def encode(encoder, frame, **options):
    frame.to_csv("new.csv", index=False, **options)
    table = encoder.read("new.csv", ReadOptions(keep_rows=True))
    return encoder.encode(encoder.open(table, ReadOptions(), with_target=False), np.float32)


def test_each_column_is_understood_and_described(houses, caplog):
    days = np.random.default_rng(0).permutation(pd.date_range("2020-01-01", periods=300, freq="3D"))
    extra = {"sold": days, "same": 1, "none": None}
    loaded = load(houses.assign(owner=[f"no. {i}" for i in range(300)], **extra))
    assert kinds(loaded) == {"age": "number", "size": "number", "sold": "date", "town": "category"}
    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in caplog.messages[1].split("\n")}
    sizes = "{} train, {} validation, {} test".format(*map(len, loaded.parts.values()))
    assert caplog.messages[0] == f"t.csv: {sizes} rows, split at random."
    assert lines["id"].startswith("ignored like an id")
    assert lines["owner"].startswith("ignored like an id")
    assert (lines["same"], lines["none"]) == ("ignored constant", "ignored empty")
    assert lines["town"] == "category 'Ayr', 'Bath', 'Köln'"
    assert lines["age"].endswith("% missing")
    assert len(caplog.messages) == 2  # and no warning


def test_keys_choose_ignore_and_mark_columns(houses):
    assert kinds(load(houses, features="id,1")) == {"id": "number", "size": "number"}
    marked = load(houses, ignore="town, size", categorical="age", max_categories=10)
    assert kinds(marked) == {"age": "category"}
    assert marked.parts["train"].inputs.shape[1] == 10
    assert load(houses, target=-1).encoder.target.names == ["price"]
    commas = houses.rename(columns={"price": "price, gross"})
    assert load(commas, target="price, gross,size").encoder.target.names == ["price, gross", "size"]


def test_everything_fitted_comes_from_the_training_rows_alone(houses):
    loaded = load(houses, group="id")  # so that a row keeps its part when its cells change
    train = loaded.parts["train"]
    np.testing.assert_allclose(train.inputs[:, 1].std(), 1, atol=1e-6)
    np.testing.assert_allclose(train.inputs[:, 1:].mean(axis=0), 0, atol=1e-6)
    assert loaded.encoder.target.center == pytest.approx([houses.price[train.rows].mean()])
    others = houses.index.difference(train.rows)
    houses.loc[others, ["age", "town", "price"]] = [np.nan, "York", -5.0]
    houses.loc[others, "size"] += 1e6
    assert load(houses, group="id").encoder.to_json() == loaded.encoder.to_json()


@pytest.mark.parametrize(
    ("values", "keys", "classes"),
    [
        (["b", "a", "None"], {}, ["a", "b", "None"]),
        ([1.0, 0.0], {}, ["0", "1"]),
        (["+", "-"], {}, ["+", "-"]),
        ([10, 9, 1], {"task": "classification"}, ["1", "9", "10"]),
        ([10, 9, 1], {}, None),
        ([1, 0], {"task": "regression"}, None),
    ],
)
def test_the_task_follows_the_target_unless_it_is_set(houses, values, keys, classes):
    target = load(houses.assign(price=np.resize(values, 300)), **keys).encoder.target
    assert getattr(target, "classes", None) == classes


def test_rows_without_a_usable_target_are_dropped_counted_and_named(houses, caplog):
    whole = load(houses)
    houses["price"] = houses.price.astype(object)
    houses.loc[[3, 7, 9], "price"] = [None, "n/a", "12O"]
    loaded = load(houses)
    assert "dropped 3 rows without a usable target: lines 5, 9, 11" in caplog.text
    assert "line 11 has '12O' in column 'price'" in caplog.text
    for name, part in loaded.parts.items():
        assert set(part.rows) == set(whole.parts[name].rows) - {3, 7, 9}


def test_no_group_is_in_two_parts_even_after_appending(houses):
    houses["street"] = np.random.default_rng(1).integers(0, 40, 300)
    shorter, loaded = load(houses[:200], group="street"), load(houses, group="street")
    streets = {name: set(houses.street[part.rows]) for name, part in loaded.parts.items()}
    assert sum(map(len, streets.values())) == 40
    assert all(set(houses.street[p.rows]) <= streets[name] for name, p in shorter.parts.items())
    assert "street" not in kinds(loaded)


def test_by_time_the_test_part_is_the_latest(houses, caplog):
    days = pd.Series(np.random.default_rng(0).permutation(pd.date_range("2020-01-01", periods=300)))
    loaded = load(
        houses.assign(sold=days.dt.strftime("%d/%m/%Y").mask(days.index == 0)), time="sold"
    )
    train, validation, test = (days[part.rows] for part in loaded.parts.values())
    assert train.max() < validation.min() <= validation.max() < test.min()
    assert "dropped 1 row with no time to split by: line 2" in caplog.text


def test_given_parts_are_used_whole_and_the_rest_is_split_off(houses):
    houses[250:].iloc[:, ::-1].to_parquet("test.parquet")
    loaded = load(houses[:250], test_path="test.parquet")
    assert [len(part.rows) for part in loaded.parts.values()] == [225, 25, 50]
    np.testing.assert_array_equal(loaded.parts["test"].targets[:, 0], houses.price[250:])
    assert set(loaded.loaded.fingerprints) == {"data.path", "data.test_path"}


@pytest.mark.parametrize(
    ("target", "leak"),
    [
        ("price", lambda frame: np.log(frame.price)),
        ("town", lambda frame: frame.town.str.len() + frame.town.str[0].map(ord)),
        ("town", lambda frame: frame.town.str[0]),
    ],
)
def test_a_column_that_gives_the_target_away_is_warned_of(houses, caplog, target, leak):
    houses = houses.sort_values("town")
    load(houses.assign(leak=leak(houses), rare=np.arange(300) == 5), target=target)
    assert [m.split("'")[1] for m in caplog.messages if "gives the target away" in m] == ["leak"]


@pytest.mark.parametrize("name", targets.TRANSFORMS)
@pytest.mark.parametrize("scaling", ["standard", "range"])
def test_target_transforms_invert_and_have_the_slope_that_they_state(name, scaling):
    values = np.linspace(2.5, 9.5, 30)[:, None]
    bounds = (2.0, 10.0) if name == "logit" else (0.0, 1.0)
    target = targets.NumberTargets(["y"], name, bounds).fit(values, scaling)
    encoded = target.encode(values)
    np.testing.assert_allclose(target.decode(encoded), values)
    slope = (target.encode(values + 1e-6) - target.encode(values - 1e-6)) / 2e-6
    np.testing.assert_allclose(np.exp(target.log_slope(values)), slope, rtol=1e-6)
    ends = (
        (encoded.min(), encoded.max())
        if scaling == "range"
        else (encoded.mean() - 1, encoded.std())
    )
    assert ends == pytest.approx((-1, 1))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": None}, "say which column"),
        ({"target": "7"}, "an index must be from 0 to 4"),
        ({"target": "age", "target_transform": "log"}, r"needs 'age' to be above 0 \(log1p"),
        ({"target_bounds": (0, 100)}, "within data.target_bounds"),
        ({"target": "town,price"}, "classification takes one column"),
        ({"target": "town", "task": "regression"}, "holds no number"),
        ({"task": "classification"}, "classes that repeat"),
        ({"task": "regresion"}, "Did you mean 'regression'"),
        ({"ignore": "size,age,town"}, "no column is left"),
        ({"features": "price"}, "also in data.target"),
        ({"time": "town"}, "expected a date or a number, got"),
        ({"group": "town", "time": "age"}, "both set"),
        ({"test_fraction": 0.95}, "data.test_fraction"),
    ],
)
def test_impossible_settings_are_explained(houses, keys, message):
    with pytest.raises(UsageError, match=message):
        load(houses, **keys)


def test_new_rows_are_matched_by_name_through_the_stored_encoder(houses):
    loaded = load(houses)
    encoder = TableEncoder.from_json(json.loads(json.dumps(loaded.encoder.to_json())))
    new = houses.loc[loaded.parts["test"].rows, ["town", "age", "size"]].rename(columns=str.title)
    inputs = encode(encoder, new, sep=";", decimal=",")
    np.testing.assert_array_equal(inputs.values, loaded.parts["test"].inputs)
    assert not inputs.notes
    with pytest.raises(UsageError, match=r"needs: 'size' \(is it 'sizes'\?\)"):
        encode(encoder, houses.rename(columns={"size": "sizes"}))


def test_doubtful_new_rows_get_notes(houses):
    new = pd.DataFrame(
        {
            "size": [90, 9000, None, "big", 90],
            "age": None,
            "town": ["York", "Ayr", "Ayr", "Ayr", "ayr"],
        }
    )
    inputs = encode(load(houses).encoder, new)
    assert inputs.notes[0] == ["town 'York' was not seen in training"]
    assert inputs.values[0, -3:].tolist() == [0, 0, 0]
    assert inputs.notes[1][0].startswith("size 9000 is far outside the training range, 30")
    assert inputs.notes[2] == ["size is missing, which it never was in training"]
    assert inputs.unreadable == {3: ["size: expected a number, got 'big'"]}
    assert 4 not in inputs.notes


def test_without_a_header_new_rows_go_by_position_with_or_without_the_target(houses):
    frame = houses[["size", "price", "town"]]
    frame.to_csv("t.txt", index=False, header=False, sep=" ")
    loaded = loaded_table(TableSpec(path="t.txt", target=1))
    test = loaded.parts["test"]
    for names in (["size", "price", "town"], ["size", "town"]):
        inputs = encode(loaded.encoder, frame.loc[test.rows, names], header=False)
        np.testing.assert_array_equal(inputs.values, test.inputs)


@pytest.mark.parametrize("name", builtin.NAMES)
def test_built_in_sets_need_no_other_key(name):
    loaded = loaded_table(TableSpec(path=f"builtin:{name}"))
    numeric = name in ("diabetes", "linnerud", "terrain")
    assert loaded.encoder.target.task == ("regression" if numeric else "classification")
    assert np.isfinite(loaded.parts["train"].inputs).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "target", "rows", "features"),
    [
        ("tabular/california-housing/housing.csv.gz", "median_house_value", 20_640, 9),
        ("tabular/regression/ames.csv.gz", "SalePrice", 1460, 78),
        ("tabular/regression/abalone.csv.gz", 8, 4177, 8),
        ("tabular/auto-mpg/mpg.csv", "mpg", 398, 8),
        ("tabular/penguins/penguins.csv", "species", 344, 6),
        ("tabular/uci-concrete/data.txt.gz", 8, 1030, 8),
        ("tabular/uci-energy/data.txt.gz", 8, 768, 8),
        ("tabular/uci-naval/data.txt.gz", "16,17", 11_934, 14),
        ("tabular/uci-yacht/data.txt.gz", 6, 308, 6),
        ("bandits/mushroom/agaricus-lepiota.data.gz", 0, 8124, 21),
        ("bandits/statlog-shuttle/shuttle.tst.gz", 9, 14_500, 9),
    ],
)
def test_real_tables(shared, caplog, path, target, rows, features):
    loaded = loaded_table(TableSpec(path=str(shared / path), target=target))
    assert sum(len(part.rows) for part in loaded.parts.values()) == rows
    assert len(loaded.encoder.features) == features
    assert "gives the target away" not in caplog.text


def test_a_typo_among_numbered_classes_is_dropped_and_named(houses, caplog):
    labels = np.resize(["0", "1"], 300)
    labels[4] = "l"
    assert load(houses.assign(price=labels)).encoder.target.classes == ["0", "1"]
    assert "line 6 has 'l' in column 'price'" in caplog.text


@pytest.mark.parametrize(
    ("rows", "unreadable"),
    [
        ("tbd,,Ayr\n60,4,Bath\n70,5,Ayr\n", [0]),
        ("50,3,Ayr\n,,\n\n60,4,Bath\n,,\n", [1]),
        ("50,5,3,Ayr\n60,4,Bath\n70,5,Ayr\n", [0]),
    ],
)
def test_each_new_row_keeps_its_place(houses, rows, unreadable):
    encoder = load(houses).encoder
    Path("new.csv").write_text("size,age,town\n" + rows)
    table = encoder.read("new.csv", ReadOptions(keep_rows=True))
    inputs = encoder.encode(encoder.open(table, ReadOptions(), with_target=False), np.float32)
    assert (len(table), list(inputs.unreadable)) == (3, unreadable)


def test_columns_may_be_named_by_numbers(houses):
    years = houses[["size", "age", "price"]].set_axis(["2019", "2020", "2021"], axis="columns")
    loaded = load(years, target="2021")
    assert sum(len(part.rows) for part in loaded.parts.values()) == 300
    test = loaded.parts["test"]
    new = encode(loaded.encoder, years.loc[test.rows, ["2020", "2019"]])
    np.testing.assert_array_equal(new.values, test.inputs)


def test_binary_and_nested_parquet_columns_are_text(houses):
    houses.assign(shape=[bytes([255, i % 256]) for i in range(300)], tags=[[1]] * 300).to_parquet(
        "t"
    )
    assert set(kinds(loaded_table(TableSpec(path="t", target="price")))) == {"size", "age", "town"}
