import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import haiku_models
from haiku_models.cli.main import main
from haiku_models.config.resolve import resolve
from haiku_models.errors import UsageError
from haiku_models.launch import job, predictor
from haiku_models.tasks.text.language import Text
from support import (
    assert_close,
    assert_same_bits,
    copy_cut_short,
    run,
    saved_experiment,
    saving_at,
    shared_state,
)

TRANSFORMER = {"model.emb_dim": 32, "model.num_layers": 1, "model.dense_dim": 16}
TRANSFORMER |= {"sequence_length": 8, "memory_length": 8, "eval_memory_length": 16}
SMALL = {
    "text_transformer_xl": TRANSFORMER | {"data.path": "a.txt"},
    "text_graph2text": TRANSFORMER | {"data.path": "a.jsonl", "model.gnn_embed_dim": 16},
    "text_bow2text": TRANSFORMER | {"data.path": "a.jsonl", "model.bow_embedding_dim": 8},
    "text_cnn_lstm": {"data.path": "a.csv", "model.embedding_dim": 8, "model.hidden_size": 8},
}
NAMES, TOWNS = ["Ann", "Bo", "Cy", "Di", "Ed"], ["Ayr", "Bath", "Köln", "Oslo", "Rome"]


def config(recipe="text_transformer_xl", **overrides):
    settings = SMALL[recipe] | {"training_steps": 20, "batch_size": 8, "checkpoint_dir": "run"}
    return resolve(recipe, settings | {k.replace("__", "."): v for k, v in overrides.items()})


@pytest.fixture(autouse=True)
def files(in_scratch_folder):
    """To know where a line ends, a model must count its letters, often from the segment before."""
    rng = np.random.default_rng(0)
    Path("a.txt").write_text("".join(f"{c * 5}\n" for c in rng.choice([*"abcd"], 500)))
    records = [
        {
            "triples": [[name, "livesIn", town], [town, "code", i]],
            "text": f"{name} has a house by the old road to town.",
        }
        for i, (name, town) in enumerate(
            zip(rng.choice(NAMES, 200), rng.choice(TOWNS, 200), strict=True)
        )
    ]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    moods = rng.choice(["good", "bad"], 200)
    texts = [" ".join(rng.permutation([m, *rng.choice(TOWNS, rng.integers(9))])) for m in moods]
    pd.DataFrame({"review": texts, "mood": moods}).to_csv("a.csv", index=False)


@pytest.mark.slow
def test_a_text_from_training_to_scoring_and_sampling(capsys):
    options = {"optimizer__learning_rate": 0.003, "model__self_att_init_scale": 0.1}
    _, result = run(config(training_steps=1000, batch_size=16, **options))
    metrics = result["metrics"]
    assert metrics["test/count"] == 300
    assert metrics["test/loss"] == pytest.approx(np.log(4) / 6, abs=0.03)
    assert metrics["test/perplexity"] == pytest.approx(np.exp(metrics["test/loss"]))

    Path("a.txt").unlink()
    lines = ["aaaaa", "aaaab", "", "baaé", "aaaaa"]
    Path("new.txt").write_text("\r\n".join(lines), "utf-8-sig")
    found = predictor.predict("run", "new.txt", ["text"])
    assert (found["text"], found["tokens"]) == (lines, [6, 6, 1, 5, 6])
    assert found["prediction"][0] == found["prediction"][4] > found["prediction"][1] + 2
    assert found["prediction"][0] == pytest.approx(-np.log(4), abs=1)
    assert found["note"][3] == "not in the vocabulary: 'é'"

    def sampled(*flags):
        assert main(["sample", "run", *flags]) == 0
        return capsys.readouterr().out

    assert sampled("--prompt=cc", "--length=4", "--temperature=0") == "ccccc\n\n"
    first, again, other = (sampled("--length=99", "--top-k=4", f"--seed={s}") for s in (1, 1, 2))
    assert first == again != other
    assert main(["sample", "run", "--top_p=2"]) == 2
    assert "--top_p: expected above 0, up to 1" in capsys.readouterr().err

    Path("more.txt").write_text("ddddd\nbbbbb\n" * 50)
    still = {"optimizer__learning_rate": 1e-9, "checkpoint_dir": "tuned", "batch_size": 16}
    tuned, result = run(config(data__path="more.txt", init_from="run", **still))
    assert "a" in tuned.experiment.vocabulary.pieces
    assert result["metrics"]["test/loss"] < 0.3
    with pytest.raises(UsageError, match=r"does not fit the model.*model.num_layers=1"):
        job.prepare(config(data__path="more.txt", init_from="run", model__num_layers=2))


@pytest.mark.slow
def test_the_memory_is_the_same_on_any_device_count_when_streamed_and_when_resumed():
    options = {"optimizer__name": "sgd", "optimizer__learning_rate": 0.1, "model__cutoffs": (6,)}
    options |= {"optimizer__decay_steps": 20, "model__dropout_prob": 0.1}
    one, result = run(config(checkpoint_dir="one", **options, **saving_at(7)))
    four, other = run(config(checkpoint_dir="four", accumulation_steps=2, **options), devices=4)
    assert_close(four.experiment.program.state(), one.experiment.program.state())
    assert other["metrics"] == pytest.approx(result["metrics"], rel=1e-5)
    copy_cut_short("one", "run", 7)
    run(config(**options))
    assert_same_bits(saved_experiment("run"), saved_experiment("one"))
    assert any("rows" in name and "mem" in name for name in saved_experiment("run"))
    streamed = job.prepare(config(data__stream=True, **options), device_count=2).experiment
    streamed.run_steps(0, 20)
    assert_close(streamed.program.state(), one.experiment.program.state())


@pytest.mark.parametrize("recipe", ["text_transformer_xl", "text_cnn_lstm"])
def test_in_float64_every_parameter_is(recipe):
    shapes = job.prepare(config(recipe, precision="float64")).experiment.weight_shapes()
    assert {leaf.dtype.name for own in shapes.params.values() for leaf in own.values()} == {
        "float64"
    }


def test_each_row_continues_its_own_stream_and_an_epoch_has_each_segment():
    Path("a.txt").write_text(" ".join(map(str, range(400))))
    keys = {"data__tokenizer": "words", "data__min_count": 1, "data__validation_fraction": 0.098}
    experiment = job.prepare(config(data__stream=True, **keys)).experiment
    batches = [experiment.host_batch(step)["inputs"] for step in range(5)]
    labels = np.hstack([batch["labels"][0] for batch in batches])
    numbers = np.array(experiment.vocabulary.pieces_of(labels.ravel()), int).reshape(8, 40)
    assert (np.diff(numbers) % 320 == 1).all()
    assert sorted(numbers.ravel()) == list(range(320))


@pytest.mark.slow
def test_evaluation_scores_each_token_once_with_all_the_context_that_it_may_have(monkeypatch):
    experiment = job.prepare(config(model__self_att_init_scale=1.0), device_count=4).experiment
    weights, tokens = shared_state(experiment).weights, experiment.corpus.parts["validation"]
    fed = np.append(experiment.vocabulary.encode("\n"), tokens[:-1])
    (whole,) = experiment.log_probs(weights, [Text(fed, tokens)])
    monkeypatch.setattr("haiku_models.tasks.text.running._PASSAGE_TOKENS", 64)
    found = experiment.validate(weights)
    assert found["count"] == len(tokens) > 2 * 64
    assert found["loss"] == pytest.approx(-whole / len(tokens), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "devices"), [("text_graph2text", 2), ("text_bow2text", 1)])
def test_a_graph_is_described(recipe, devices):
    options = {"training_steps": 500, "optimizer__learning_rate": 0.003, "batch_size": 12}
    _, result = run(config(recipe, model__dropout_prob=0.0, **options), devices=devices)
    blind = np.log(5) / 12  # the best that can be done without the graph
    assert (
        result["metrics"]["test/loss"] < blind / 2 < blind < result["metrics"]["test/loss_shuffled"]
    )
    said = predictor.sample("run", graph="Di | livesIn | Köln; Köln | code | 7", temperature=0)
    assert said == "Di has a house by the old road to town."

    graph = [["Di", "livesIn", "Köln"], ["Köln", "code", 7]]
    records = [{"triples": graph, "text": [said, said.replace("Di", "Bo")]}, {"triples": []}]
    Path("new.jsonl").write_text("\n".join(map(json.dumps, records)))
    found = predictor.predict("run", "new.jsonl")
    assert found["prediction"][0] > -0.5 > -2 > found["prediction"][1]
    assert found["note"][2] == "new.jsonl, line 2 has no triple"


@pytest.mark.slow
def test_texts_are_classified():
    options = {"training_steps": 200, "optimizer__learning_rate": 0.01, "model__dropout_rate": 0.1}
    _, result = run(config("text_cnn_lstm", **options), devices=2)
    assert (
        result["metrics"]["test/accuracy"] == 1 > result["baselines"]["constant"]["test/accuracy"]
    )
    shutil.move("run", "moved")
    Path("new.txt").write_text("Rome, GOOD Ayr\n\nbad\nzz yy good\n")
    Path("new.csv").write_text('n,Review\n7,"Rome, GOOD Ayr"\n8,\n9,bad\n10,zz yy good\n')
    lines, table = predictor.predict("moved", "new.txt"), predictor.predict("moved", "new.csv")
    assert list(lines["prediction"]) == list(table["prediction"]) == ["good", None, "bad", "good"]
    assert "no text" in lines["note"][1]
    assert lines["note"][3] == "2 of 3 tokens are unknown"


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("text_transformer_xl", {"data__path": None}, "needs running text: give --config.data"),
        ("text_transformer_xl", {"sequence_length": 9000}, "fewer than sequence_length"),
        ("text_transformer_xl", {"model__num_heads": 3}, "emb_dim: expected an even"),
        ("text_transformer_xl", {"model__name": "graph2text"}, "graph2text"),
        ("text_graph2text", {"data__max_edges": 1}, "a.jsonl, line 1: has 2 triples"),
        ("text_cnn_lstm", {"data__target": "review", "data__column": "review"}, "holds the texts"),
    ],
)
def test_wrong_settings_are_refused(recipe, overrides, message):
    with pytest.raises(UsageError, match=message):
        job.prepare(config(recipe, **overrides))


@pytest.mark.slow
def test_scores_are_a_regression():
    rng = np.random.default_rng(0)
    words = rng.choice(["poor", "fair", "fine"], 300)
    scores = np.select([words == "poor", words == "fair"], [1.5, 3.0], 4.5) + rng.normal(
        0, 0.1, 300
    )
    texts = [f"{rng.choice(NAMES)} found {rng.choice(TOWNS)} {word}" for word in words]
    pd.DataFrame({"text": texts, "stars": scores.round(1)}).to_excel("a.xlsx", index=False)
    options = {"training_steps": 200, "optimizer__learning_rate": 0.01, "model__dropout_rate": 0.0}
    _, result = run(config("text_cnn_lstm", data__path="a.xlsx", **options))
    errors = {name: own["test/rmse"] for name, own in result["baselines"].items()}
    assert max(result["metrics"]["test/rmse"], errors["linear"]) < 0.2 < 1 < errors["constant"]
    model = haiku_models.load("run")
    predicted = model.predict(["Bo found Ayr poor", "Cy found Oslo fine"])
    assert predicted.prediction.tolist() == pytest.approx([1.5, 4.5], abs=0.3)
    assert (predicted.lower < predicted.upper).all()
    assert len(model.predict("a.xlsx")) == 300
    model.export("exported")
    assert "upper" in json.loads(Path("exported/export.json").read_text())["outputs"]
