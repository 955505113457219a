"""Copies, an individual's rows and periods of time each stay in one part, and nothing else does."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from haiku_models import findings
from haiku_models.data import in_memory
from haiku_models.data.tables.spec import TableSpec
from support import loaded_table

quickly = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
seeds = st.integers(0, 1000)


def load(frame, **keys):
    given = {key: in_memory.labelled(value, key) for key, value in keys.items() if "_path" in key}
    path = in_memory.labelled(frame.reset_index(drop=True), "table")
    return loaded_table(TableSpec(path=path, **{"target": "y"} | keys | given))


def values_by_part(frame, column, **keys):
    return [set(frame[column].iloc[part.rows]) for part in load(frame, **keys).parts.values()]


def assert_apart(parts):
    assert all(parts)
    assert sum(map(len, parts)) == len(set().union(*parts))


def measurements(count=150, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(count, 2)), columns=["a", "b"])
    return frame.assign(kind=rng.choice([*"pqr"], count), y=frame.a + rng.normal(size=count))


def visits(name="patient_id", people=60, label="{}".format):
    rng = np.random.default_rng(0)
    person = np.repeat(np.arange(people), 5)
    rows = measurements(len(person))
    return rows.assign(**{name: [*map(label, person)]}, y=rows.y + rng.normal(size=people)[person])


def demand(days=120, shops=1):
    rng = np.random.default_rng(0)
    day = np.repeat(np.arange(days), shops)
    shop = np.tile(np.arange(shops), days)
    rows = measurements(len(day))
    level = 100 * shop + 2 * rng.normal(size=(days, shops)).cumsum(axis=0).ravel()
    when = pd.Timestamp("2021-01-01") + pd.to_timedelta(day, "D")
    return rows.assign(when=when, shop=shop, y=rows.y + level)


def disordered(frame, seed, most_copies=3):
    rng = np.random.default_rng(seed)
    copies = rng.integers(1, most_copies + 1, len(frame))
    return frame.iloc[rng.permutation(np.repeat(np.arange(len(frame)), copies))]


@quickly
@given(seeds, st.integers(1, 6), st.sampled_from([["a", "b", "kind"], ["a"], ["a", "kind"]]))
def test_however_rows_are_ordered_or_repeated_no_row_is_in_two_parts(seed, most_copies, inputs):
    frame = disordered(measurements(60, seed)[[*inputs, "y"]], seed, most_copies)
    numbered = frame.assign(id=np.arange(len(frame)), note=[f"n{i}" for i in range(len(frame))])
    assert_apart(values_by_part(numbered, "a"))


@quickly
@given(seeds)
def test_a_rows_part_goes_by_its_content(seed):
    frame = measurements(seed=seed)
    expected = values_by_part(frame, "a")
    assert values_by_part(disordered(frame, seed).iloc[:, ::-1], "a") == expected
    assert values_by_part(frame.assign(y=-frame.y, same=1), "a", ignore="b") == expected
    flags = frame.assign(kind=frame.kind == "p")
    assert values_by_part(flags, "a") == values_by_part(flags.astype(float), "a")


def test_rows_that_differ_only_in_an_ignored_column_are_copies():
    frame = disordered(measurements(), 0)
    loaded_at = np.random.default_rng(0).normal(size=len(frame))
    assert_apart(values_by_part(frame.assign(loaded_at=loaded_at), "a", ignore="loaded_at"))


@quickly
@given(seeds, st.sampled_from([{}, {"folds": 3, "fold": 1}, {"ignore": "patient_id"}]))
def test_however_rows_are_ordered_or_repeated_no_individual_is_in_two_parts(seed, keys):
    parts = values_by_part(disordered(visits(), seed), "patient_id", **keys)
    assert_apart(parts)
    assert keys or parts == values_by_part(visits(), "patient_id")


@quickly
@given(
    seeds,
    st.sampled_from([1, 6]),
    st.sampled_from([{}, {"folds": 3, "fold": 1}, {"ignore": "when"}]),
)
def test_however_rows_are_ordered_or_repeated_no_later_time_is_trained_on(seed, shops, keys):
    frame = disordered(demand(shops=shops), seed)
    train, validation, test = values_by_part(frame, "when", **keys)
    assert max(train) < min(validation) <= max(validation) < min(test)


@pytest.mark.parametrize(("count", "copies"), [(20, 5), (100, 25)])
def test_measurements_are_copies_however_often_they_recur(count, copies):
    assert_apart(values_by_part(pd.concat([measurements(count)] * copies), "a"))


@pytest.mark.parametrize("keys", [{}, {"group": "id"}])
def test_copies_in_different_groups_stay_together_too(keys):
    frame = pd.concat([measurements()] * 2).assign(id=np.arange(300).clip(1))
    assert_apart(values_by_part(frame, "a", **keys))
    assert_apart(values_by_part(frame, "id", **keys))


def test_copies_that_chain_all_groups_together_are_not_validated_on(caplog):
    frame = pd.concat([measurements(), measurements(200, 1), measurements()])
    frame["site"] = np.random.default_rng(0).integers(0, 10, 500)
    train, validation, _ = values_by_part(frame, "a", group="site")
    assert not train & validation
    assert "test rows repeat a training row" in caplog.text


def in_calendar(frame):
    parts = {unit: getattr(frame.when.dt, unit) for unit in ("year", "month", "day")}
    return frame.assign(**parts).drop(columns="when")


SERIES = {
    "with gaps": lambda frame: frame.sample(frac=0.6, random_state=0),
    "read a moment apart": lambda f: f.assign(when=f.when + pd.to_timedelta(f.shop, "s")),
    "in a calendar's columns": in_calendar,
    "counted": lambda frame: frame.assign(time_idx=frame.pop("when").dt.day_of_year),
    "waiting for targets": lambda f: f.assign(y=f.y.mask(f.when > "2021-04-10")),
}


@pytest.mark.parametrize("name", SERIES)
def test_a_series_is_found_as_people_keep_one(name):
    frame = demand(shops=6)
    changed = SERIES[name](frame.copy())
    train, validation, test = (
        frame.when[changed.index[p.rows]] for p in load(changed).parts.values()
    )
    assert train.max() <= validation.min() <= validation.max() <= test.min()


def test_numbers_in_a_column_that_is_named_as_a_code_are_categories():
    frame = visits("store_id", label=int).assign(
        zip=lambda f: f.store_id % 7, rooms=np.arange(300) % 5
    )
    kinds = {feature.name: feature.kind for feature in load(frame).encoder.features}
    assert [kinds[name] for name in ("store_id", "zip", "rooms")] == [
        "category",
        "category",
        "number",
    ]


def test_repeated_measurements_of_the_same_inputs_stay_together():
    frame = disordered(measurements(), 0)
    assert_apart(
        values_by_part(frame.assign(y=np.random.default_rng(0).normal(size=len(frame))), "a")
    )


@pytest.mark.parametrize("encode", [lambda frame: frame, pd.get_dummies])
def test_rows_of_a_few_categories_are_equal_by_chance_and_are_split_one_by_one(encode):
    rng = np.random.default_rng(0)
    cells = pd.DataFrame({name: rng.choice([*"abcd"], 3000) for name in "uvw"})
    frame = encode(cells).assign(y=rng.integers(0, 2, 3000))
    train, *held_out = ({*map(tuple, frame.values[p.rows])} for p in load(frame).parts.values())
    assert all(part <= train for part in held_out)
    assert len(train) == 4**3 * 2


def test_a_few_rows_that_recur_often_are_all_trained_on():
    frame = pd.concat([measurements(8)] * 40)
    train, validation, test = values_by_part(frame, "a")
    assert len(train) == 8
    assert min(len(validation), len(test)) > 4


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("subject", int),
        ("CustomerID", "C-{:04}".format),
        ("Patient No.", int),
        ("engine_id", int),
        ("patient_nbr", int),
        ("USUBJID", "01-{}".format),
        ("customer_id", lambda number: f"1.{number + 100}1"),
        ("id_kunde", int),
        ("widgetId", int),
        ("who", "participant {}".format),
    ],
)
def test_a_column_that_names_individuals_is_found_and_said(name, label):
    frame = visits(name, label=label)
    with findings.collected() as found:
        tables = load(frame)
    assert tables.plan.group == [name]
    assert name not in [feature.name for feature in tables.encoder.features]
    assert all(words in found[0] for words in (repr(name), "data.split=random"))
    train, _, test = values_by_part(frame, name, split="random")
    assert test <= train


def test_a_serial_number_is_known_by_the_traits_that_it_fixes_but_a_quantity_is_not():
    frame = visits("x0", label=int)
    rng = np.random.default_rng(1)
    traits = {"x1": rng.integers(20, 90, 60)[frame.x0], "x2": rng.integers(0, 2, 60)[frame.x0]}
    assert load(frame.assign(**traits)).plan.group == ["x0"]
    assert not load(frame.assign(x1=frame.x0**2, x2=frame.x0 > 30)).plan.group


def test_rows_with_no_individual_or_time_are_kept_in_a_split_that_the_run_chose():
    for frame, name in ((visits(), "patient_id"), (demand(), "when")):
        frame.loc[::30, name] = None
        tables = load(frame)
        assert name in (*tables.plan.group, *tables.plan.time)
        assert sum(map(len, tables.parts.values())) == len(frame)


ORDINARY = {
    "a category of many levels": visits("city", label="city {}".format),
    "numbered shops": visits("store_id", label=int),
    "school subjects": visits("subject", 25, label=lambda number: chr(97 + number) * 3),
    "a quantity that is about people": visits("age_of_driver", label=int),
    "a small count of people": visits("household", label=lambda number: number % 9),
    "an id of few values": visits("occupation_id", 300, label=lambda number: number % 30),
    "a duration": measurements(500).assign(time=lambda f: 5 + f.b, y=lambda f: np.sin(3 * f.b)),
    "a sorted date": measurements().assign(sold=pd.date_range("2020-01-01", periods=150)),
    "a date of birth": demand().rename(columns={"when": "date_of_birth"}),
    "the class itself": visits("speaker_id").assign(y=lambda frame: "s" + frame.speaker_id),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_table_is_split_at_random(name):
    assert load(ORDINARY[name]).loaded.split.endswith("rows, split at random.")


def test_the_time_stays_an_input_and_rows_that_differ_only_in_time_are_no_copies(caplog):
    frame = demand().assign(a=0, b=0, kind="p", y=np.arange(120) % 7)
    tables = load(frame[:100], time="when", test_path=frame[100:])
    assert [feature.kind for feature in tables.encoder.features] == ["date"]
    assert "repeat" not in caplog.text


def test_a_held_out_file_shows_what_new_rows_are_like(caplog):
    for frame, key in ((visits(), "group"), (demand(), "time")):
        assert getattr(load(frame[:-30], test_path=frame[-30:]).plan, key)
        assert "held-out file" not in caplog.text
        mixed = frame.sample(frac=1, random_state=0)
        assert not getattr(load(mixed[:-30], test_path=mixed[-30:]).plan, key)
        assert "the held-out file is of the same" in caplog.text
        caplog.clear()


def test_copies_of_training_rows_leave_a_validation_file_and_are_named_in_a_test_file(caplog):
    frame = measurements()
    parts = load(frame[:100], validation_path=frame[90:120], test_path=frame[95:]).parts
    assert [len(part) for part in parts.values()] == [100, 20, 55]
    assert "5 of the 55 test rows repeat a training row, which can flatter" in caplog.text


@pytest.mark.parametrize("keys", [{"group": "patient_id"}, {}, {"time": "week"}])
def test_a_category_that_only_names_a_unit_gives_its_training_rows_no_mean(keys):
    frame = visits().assign(week=lambda frame: frame.patient_id.astype(int))
    frame["street"] = "street " + frame.patient_id
    tables = load(frame, target_encoding=True, **keys, **{"ignore": "patient_id"})
    names = [feature.name for feature in tables.encoder.features]
    means, _ = tables.encoder.places[names.index("street")]
    assert not tables.parts["train"].inputs[:, means].any()
    at_random = load(frame, target_encoding=True, split="random", features="street,a")
    assert at_random.parts["train"].inputs[:, 1].std() > 0.1


@pytest.mark.parametrize(
    ("file", "target", "how"),
    [
        ("tabular/work/parkinsons.csv.gz", "total_UPDRS", "by the individuals that 'subject'"),
        ("tabular/regression/bike_sharing.csv.gz", "cnt", "by time"),
        ("series/australia_trips.csv.gz", "Trips", "by time"),
        ("series/tourism_monthly.csv.gz", "value", "by time"),
        ("tabular/regression/king_county.csv.gz", "price", "at random"),
        ("tabular/regression/employee_salaries.csv.gz", "current_annual_salary", "at random"),
        ("tabular/regression/taxis.csv.gz", "tip", "at random"),
    ],
)
def test_real_tables(shared, file, target, how):
    assert how in loaded_table(TableSpec(path=str(shared / file), target=target)).loaded.split
