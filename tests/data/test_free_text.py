"""Free text beside other columns, and words among numbers."""

import json
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from table_runs import exported, numbers, prepared, train

import haiku_models as hm
from haiku_models.data.tables.free_text import TextFeature
from haiku_models.errors import UsageError

WORDS = [
    f"{a}{b}{c}" for a in ("ro", "mé", "ta", "vi") for b in "lnrst" for c in ("ano", "ek", "us")
]


def described(count=900):
    """Only the text tells a row's target, by two of its words."""
    frame, rng = numbers(count, "a")
    frame["about"] = [" ".join(rng.choice(WORDS, 5)) for _ in range(count)]
    is_dear, is_cheap = rng.random((2, count)) < 0.3
    frame["about"] += np.where(is_dear, " Grand Cru", "")
    frame["about"] = np.where(is_cheap, "boxed ", "") + frame["about"]
    return frame.assign(y=frame.a + 2 * is_dear - is_cheap + 0.1 * rng.normal(size=count))


def kinds(frame, **keys):
    return {f["name"]: f["kind"] for f in prepared(frame, **keys).task.fitted["features"]}


def test_texts_get_scikit_learns_weights():
    texts = pd.Series([*described(50).about, "", "a", "ROMANO  Romano"])
    grams = {"analyzer": "char_wb", "ngram_range": (3, 4), "strip_accents": "unicode"}
    hasher = HashingVectorizer(n_features=2**16, alternate_sign=False, norm=None, **grams)
    expected = TfidfTransformer().fit_transform(hasher.transform(texts).sign())
    assert abs(TextFeature.fit("about", texts).weighted(texts) - expected).max() < 1e-12


def test_prose_is_told_from_ids_and_categories():
    frame = described(300)
    rng = np.random.default_rng(0)
    frame["code"] = [str(uuid.UUID(bytes=rng.bytes(16))) for _ in frame.index]
    frame["order"] = [f"order {number}" for number in frame.index]
    frame["kind"] = rng.choice(["dry white", "sweet red"], 300)
    frame["名前"] = ["".join(rng.choice([*"赤白甘辛口酒山川田"], 6)) for _ in frame.index]
    assert kinds(frame) == {"a": "number", "about": "text", "kind": "category", "名前": "text"}
    given = kinds(frame, data__text="kind,order", data__ignore="about")
    assert (given["kind"], given["order"], "about" in given) == ("text", "text", False)


def test_rows_that_differ_only_in_their_text_are_no_copies():
    frame = described(300).drop(columns="a").round(1)
    assert "repeat" not in prepared(frame).task.split()


def test_a_training_rows_text_does_not_know_its_target():
    frame = described(400).assign(y=np.random.default_rng(1).normal(size=400))
    experiment = prepared(frame)
    place = experiment.task.encoder.inputs_by_column()["about"][0]
    targets = experiment.data["targets"][:, 0]
    assert abs(np.corrcoef(experiment.data["inputs"][:, place], targets)[0, 1]) < 0.15
    frame.iloc[experiment.task.loaded.pooled.rows].to_csv("again.csv", index=False)
    as_new_rows = experiment.task.dataset.read("again.csv", labelled=False).inputs
    assert np.corrcoef(as_new_rows[:, place], targets)[0, 1] > 0.3


@pytest.mark.slow
def test_a_text_is_learnt_from_and_read_again():
    frame = described()
    frame.loc[5, "about"] = None
    result = train(frame)
    assert result["metrics"]["test/rmse"] < 0.25  # 1.03 without the text
    model = hm.load(result)
    tested = pd.read_csv("run/test_predictions.csv")
    np.testing.assert_allclose(model.predict(frame).prediction[tested.id], tested.prediction, 1e-4)
    new = pd.DataFrame({"a": 0.0, "about": ["unheard of GRAND cru", "unheard of", ""]})
    dear, plain, empty = model.predict(new).prediction
    assert dear - plain > 1
    assert np.isfinite(empty)
    assert model.predict(new[2:]).prediction[2] == pytest.approx(empty, abs=1e-5)
    with pytest.raises(UsageError, match="column 'about' is free text"):
        model.export("out")


@pytest.mark.slow
def test_a_word_among_numbers_is_a_value_of_its_own():
    frame, rng = numbers(600, "a")
    years = rng.integers(1980, 2020, 600)
    kind = rng.choice(3, 600, p=[0.8, 0.1, 0.1])
    frame["year"] = np.select([kind == 1, kind == 2], ["N.V.", ""], years.astype(str))
    frame.loc[0, "year"] = "old"
    frame["y"] = np.select([kind == 1, kind == 2], [5, -5], (years - 2000) / 10)
    result = train(frame)
    assert any("'N.V.', 'old' is learnt as a value" in text for text in result["warnings"])
    model = hm.load(result)
    new = pd.DataFrame({"a": 0.0, "year": ["N.V.", "n.v.", "", "2010", "never", "20 1O"]})
    predicted = model.predict(new)
    np.testing.assert_allclose(predicted.prediction[:5], [5, 5, -5, 1, -5], atol=0.4)
    assert predicted.note[:5].tolist() == [""] * 4 + ["year 'never' was not seen in training"]
    assert "expected a number" in predicted.note[5]
    program = exported(model)
    code = json.loads(Path("out/export.json").read_text())["columns"][1]["numbers_for_words"]
    outputs = program.call(np.array([[0, code["N.V."]], [0, np.nan], [0, 2010]], "f"))
    np.testing.assert_allclose(outputs["prediction"][:, 0], predicted.prediction[[0, 2, 3]], 1e-4)
