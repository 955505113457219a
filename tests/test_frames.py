"""A row's prediction does not depend on the container that it came in."""

import collections
import json
from pathlib import Path

import duckdb
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

import haiku_models as hm
from formats import WRITERS
from haiku_models.data import in_memory
from haiku_models.data.tables.files import read_table
from haiku_models.errors import UsageError
from haiku_models.estimators import Classifier, Regressor

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::haiku_models.findings.DataWarning"),
]
SMALL = {"model.name": "mlp_regression_small", "training_steps": 60, "data.target": "rent"}
TOWNS = ["Ayr", "Bath", "Köln"]


def records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def sparse_records(frame):
    return [{key: cell for key, cell in row.items() if cell is not None} for row in records(frame)]


def named_tuples(frame):
    row_type = collections.namedtuple("Row", frame.columns)
    return [row_type(**row) for row in records(frame)]


def in_polars(frame):
    return pl.from_arrow(pa.Table.from_pandas(frame, preserve_index=False))


def queried(frame):
    connection = duckdb.connect()
    connection.register("rows", pa.Table.from_pandas(frame, preserve_index=False))
    return connection.execute("select * from rows")


FRAMES = {
    "pandas": lambda frame: frame,
    "nullable pandas": pd.DataFrame.convert_dtypes,
    "pandas on arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "pandas of objects": lambda frame: frame.astype(object),
    "polars": in_polars,
    "lazy polars": lambda frame: in_polars(frame).lazy(),
    "polars categories": lambda frame: in_polars(frame).cast({pl.String: pl.Categorical}),
    "arrow": pa.Table.from_pandas,
    "arrow batch": pa.RecordBatch.from_pandas,
    "arrow reader": lambda frame: pa.Table.from_pandas(frame).to_reader(),
    "arrow dataset": lambda frame: pyarrow.dataset.dataset(pa.Table.from_pandas(frame)),
    "duckdb relation": lambda frame: duckdb.from_arrow(pa.Table.from_pandas(frame)),
    "duckdb result": queried,
    "dict of lists": lambda frame: frame.to_dict("list"),
    "dict of series": lambda frame: dict(frame.items()),
    "dict of polars series": lambda frame: in_polars(frame).to_dict(),
    "records": records,
    "sparse records": sparse_records,
    "named tuples": named_tuples,
    "list of series": lambda frame: [row for _, row in frame.iterrows()],
    "structured array": lambda frame: frame.to_records(index=False),
}
FILES = ("csv", "tabs", "xlsx", "json records", "jsonl", "feather", "parquet")


@pytest.fixture(scope="module")
def flats():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "area": rng.uniform(30, 150, 200).round(1),
            "rooms": rng.integers(1, 6, 200),
            "lift": rng.random(200) < 0.5,
            "cellar": rng.integers(0, 2, 200),
            "town": rng.choice(TOWNS, 200),
            "built": pd.Timestamp("1990-01-01") + pd.to_timedelta(rng.permutation(200) * 50, "D"),
        }
    )
    rent = 10 * frame.area + 200 * frame.lift - 100 * frame.cellar + 150 * (frame.town == "Bath")
    frame.loc[::7, "area"] = np.nan
    frame.loc[3::20, "town"] = ["BATH", "bath.", " Bath ", None, None] * 2
    return frame.assign(rent=rent)


@pytest.fixture(scope="module")
def result(flats, tmp_path_factory):
    marked = flats.fillna({"area": -999})
    folder = tmp_path_factory.mktemp("flats") / "run"
    return hm.train("table_mlp", SMALL | {"checkpoint_dir": folder}, data=marked, devices=1)


@pytest.fixture(scope="module")
def model(result):
    return hm.load(result)


def regressor():
    return Regressor(training_steps=60, overrides={"model.name": "mlp_regression_small"})


@pytest.fixture(scope="module")
def estimator(flats):
    return regressor().fit(flats.drop(columns="rent"), flats.rent)


ROWS = st.fixed_dictionaries(
    {
        "area": st.none() | st.integers(300, 1500).map(lambda tenths: tenths / 10),
        "rooms": st.integers(1, 5),
        "lift": st.booleans(),
        "cellar": st.integers(0, 1),
        "town": st.sampled_from([*TOWNS, "bath", "Oslo", None]),
        "built": st.integers(7300, 17000).map(lambda day: pd.Timestamp(day, unit="D")),
    }
)
TRUTH_TYPES = st.sampled_from([bool, int, float, str])


# Shrinking a failure would take minutes.
@settings(
    max_examples=6,
    derandomize=True,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(rows=st.lists(ROWS, min_size=1, max_size=4), data=st.data())
def test_a_rows_prediction_does_not_depend_on_its_container(model, estimator, rows, data):
    frame = pd.DataFrame(rows).astype({"area": float})
    alone = [model.predict(frame[row : row + 1]).prediction.item() for row in frame.index]
    fitted = estimator.predict(frame)
    types = {name: data.draw(TRUTH_TYPES) for name in ("lift", "cellar")}
    frame = frame[data.draw(st.permutations(list(frame)))].astype(dict.fromkeys(types, bool))
    frame = frame.astype(types)
    for name in (*FRAMES, *FILES):
        note(f"as {name}")
        if name in FILES:
            WRITERS[name](frame, "rows")
        found = model.predict("rows" if name in FILES else FRAMES[name](frame)).prediction
        np.testing.assert_allclose(found, alone, rtol=1e-5)  # float32, in batches of other sizes
    for name in data.draw(st.permutations(list(FRAMES)))[:5]:
        note(f"to the estimator as {name}")
        np.testing.assert_array_equal(estimator.predict(FRAMES[name](frame)), fitted)


def test_every_container_is_trained_on_and_evaluated_alike(flats, model):
    expected = read_table(in_memory.labelled(flats, "data"))
    metrics = model.evaluate(flats)
    for name, convert in FRAMES.items():
        table = read_table(in_memory.labelled(convert(flats), "data"))
        assert table.frame[expected.names].astype(object).equals(expected.frame.astype(object)), (
            name
        )
        assert model.evaluate(convert(flats)) == metrics, name


def test_a_lazy_frame_resumes_the_run_of_its_pandas_frame(flats, result, caplog):
    lazy = FRAMES["lazy polars"](flats.fillna({"area": -999}))
    hm.train("table_mlp", SMALL | {"checkpoint_dir": result.folder}, data=lazy, devices=1)
    assert "has already trained" in caplog.text


def test_the_estimators_fit_any_frame_by_its_names_and_types(flats, estimator):
    inputs = flats.drop(columns="rent")
    lazy = in_polars(flats).lazy()
    fitted = regressor().fit(lazy.drop("rent"), lazy.select("rent"))
    assert fitted.feature_names_in_.tolist() == list(inputs)
    np.testing.assert_array_equal(fitted.predict(inputs)[:, 0], estimator.predict(inputs))
    with pytest.raises(ValueError, match="yet now missing:\n- town"):
        fitted.predict(lazy.drop("town"))
    coded = pa.table({"rooms": pa.array(flats.rooms).dictionary_encode(), "area": flats.area})
    classifier = Classifier(
        training_steps=60, learning_rate=0.1, overrides={"model.name": "logistic_regression"}
    )
    classifier.fit(coded, pl.Series(np.where(flats.rooms % 2, "odd", "even")))
    assert classifier.predict([{"rooms": 2}, {"rooms": 3}]).tolist() == ["even", "odd"]


def test_a_record_is_read_alone_as_among_others(flats):
    rows = [
        {
            "rooms": row["rooms"],
            "garage": row["area"] and {"area": row["area"]},
            "rent": row["rent"],
        }
        for row in records(flats)
    ]
    model = hm.load(hm.train("table_mlp", SMALL, data=rows, devices=1))
    assert rows[0]["garage"] is None
    expected = model.predict(rows).prediction[:2].tolist()
    pl.DataFrame(rows).write_parquet("rows.parquet")
    for among in ("rows.parquet", pl.DataFrame(rows), pd.DataFrame(rows)):
        assert model.predict(among).prediction[:2].tolist() == expected
    rooms = {"rooms": rows[0]["rooms"]}
    for row in (rows[0], rooms, rooms | {"garage": {}}, rooms | {"garage": {"area": None}}):
        Path("list.json").write_text(json.dumps([row]))
        Path("object.json").write_text(json.dumps(row))
        for alone in (row, [row], "list.json", "object.json"):
            assert model.predict(alone).prediction.item() == pytest.approx(expected[0], rel=1e-5)
    Path("columns.json").write_text('{"rooms": [1, 2]}')
    for wrong in ([rooms | {"garage": {"aera": 5}}], [{"colour": "red"}], "columns.json"):
        with pytest.raises(UsageError, match="lacks columns that the model needs"):
            model.predict(wrong)


def test_an_exported_program_reads_spellings_and_markers_as_predict_does(flats, model):
    model.export("exported")
    raw = flats.fillna({"area": -999, "town": ""})
    raw["built"] = (raw.built - pd.Timestamp(0)).dt.days
    columns = json.loads(Path("exported/export.json").read_text())["columns"]
    for column in (column for column in columns if "values" in column):
        raw[column["name"]] = pd.Index(column["values"]).get_indexer(raw[column["name"]].map(str))
    program = jax.export.deserialize(bytearray(Path("exported/model.jax").read_bytes()))
    found = program.call(raw[[column["name"] for column in columns]].to_numpy("f"))["prediction"]
    np.testing.assert_allclose(found[:, 0], model.predict(flats).prediction, rtol=1e-4)
