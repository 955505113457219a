import csv
import json
import tarfile
from pathlib import Path

import haiku as hk
import jax
import numpy as np
import pytest
import safetensors.numpy
from scipy import signal, special
from sklearn import metrics

import haiku_models
from columns import predicted_columns
from haiku_models.cli.main import main
from haiku_models.config.resolve import resolve
from haiku_models.data import safetensors_files
from haiku_models.data.tables.targets import ClassTarget
from haiku_models.errors import UsageError
from haiku_models.launch import job, predictor
from haiku_models.tasks.heads import temperature
from haiku_models.tasks.heads.classification import Classification, ClassSummary
from pictures import class_folders, encoded, tinted
from support import (
    assert_close,
    assert_same_bits,
    copy_cut_short,
    run,
    saved,
    saved_experiment,
    saving_at,
)

TINY = {"model.name": "resnet", "model.blocks_per_group": (1,), "model.channels_per_group": (4,)}


def config(recipe="image_resnet", **overrides):
    settings = {"data.path": "set", "training_steps": 20, "batch_size": 8, "checkpoint_dir": "run"}
    settings |= TINY if recipe != "image_finetune" else {}
    return resolve(recipe, settings | {k.replace("__", "."): v for k, v in overrides.items()})


def best(folder):
    return predictor.open_run(folder)[1][0].weights


def test_scores_equal_scikit_learns():
    rng = np.random.default_rng(0)
    probabilities, truth = special.softmax(rng.normal(size=(103, 8)), 1), rng.integers(0, 8, 103)
    parts = [ClassSummary.of(probabilities[s], truth[s]) for s in (np.s_[:32], np.s_[32:])]
    found = ClassSummary.joined(parts).metrics(truth, 8)
    assert found["accuracy"] == metrics.accuracy_score(truth, probabilities.argmax(axis=1))
    assert found["accuracy_top5"] == metrics.top_k_accuracy_score(truth, probabilities, k=5)
    assert found["nll"] == pytest.approx(metrics.log_loss(truth, probabilities))
    # Equal logits, as a head of zeros gives, are no correct answer for every class.
    head = Classification(ClassTarget(["y"], list("abcdefgh")))
    assert head.score(head.constant(np.arange(8), np.arange(8)), np.arange(8))["accuracy"] == 1 / 8


@pytest.mark.parametrize("drawn_at", [0.5, 1, 2])
def test_the_temperature_that_drew_the_labels_is_found(drawn_at):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(20_000, 5))
    truth = np.argmax(logits / drawn_at + rng.gumbel(size=logits.shape), axis=1)
    truth[::3] = -1  # a class that training never saw
    given = special.softmax(logits, 1)
    assert temperature.fit(given, truth) == pytest.approx(drawn_at, rel=0.03)
    expected = special.softmax(logits / drawn_at, 1)
    np.testing.assert_allclose(temperature.scaled(given, drawn_at), expected)


def test_three_right_answers_do_not_make_a_classifier_certain():
    given = np.tile([0.9, 0.1], (3, 1))
    assert 0.9 < temperature.scaled(given, temperature.fit(given, np.zeros(3, int)))[0, 0] < 0.95
    assert temperature.fit(given, np.full(3, -1)) == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_devices_streaming_and_resuming_change_nothing_and_predict_names_classes(capsys):
    class_folders("set", 90)
    class_folders("held out", 103, seed=1)
    options = {"augment__mixup": 0.4, "data__test_path": "held out", "eval_batch_size": 8}
    options |= {"optimizer__decay_steps": 20}
    _, one = run(config(checkpoint_dir="one", **options))
    _, four = run(config(checkpoint_dir="four", **options), devices=4)
    assert one["metrics"]["test/count"] == four["metrics"]["test/count"] == 103
    assert one["metrics"]["test/accuracy"] > 0.95
    assert_close(best("four"), best("one"))
    run(config(checkpoint_dir="streamed", data__stream=True, **options, **saving_at(7)))
    assert_close(best("streamed"), best("one"))
    copy_cut_short("streamed", "run", 7)
    run(config(data__stream=True, **options))
    assert_same_bits(saved_experiment("run"), saved_experiment("streamed"))

    # The labels were softened, so a temperature lessens the model's doubt and keeps its choices.
    experiment, (fitted,) = predictor.open_run("one")
    (unscaled,) = experiment.task.test_on([fitted._replace(calibration=None)], "held out")
    assert fitted.calibration[temperature.KEY] < 1
    assert one["metrics"]["test/nll"] < unscaled["nll"]
    assert one["metrics"]["test/accuracy"] == unscaled["accuracy"]

    Path("held out/=sum(1).jpg").write_text("no image")
    Path("held out/red/large.jpg").write_bytes(encoded(tinted(3, (90, 40))[0][2], "JPEG"))
    assert main(["predict", "one", "held out"]) == 0
    rows = {row["id"]: row for row in csv.DictReader(capsys.readouterr().out.splitlines())}
    assert rows["'=sum(1).jpg"]["prediction"] == ""
    assert "is none of" in rows["'=sum(1).jpg"]["note"]
    assert rows["red/large.jpg"]["prediction"] == "red"
    tested = list(csv.DictReader(Path("one/test_predictions.csv").read_text().splitlines()))
    assert [rows[row["id"]]["prediction"] for row in tested] == [r["prediction"] for r in tested]
    assert (
        np.mean([r["prediction"] == r["target"] for r in tested]) == one["metrics"]["test/accuracy"]
    )
    sure = [[float(rows[row["id"]]["probability"]), float(row["probability"])] for row in tested]
    np.testing.assert_allclose(*np.transpose(sure), 1e-5)


@pytest.mark.slow
def test_the_imagenet_recipe_in_half_precision_on_inputs_far_from_zero():
    images, labels = tinted(60, (12, 14))
    np.savez("set.npz", x=100 + images / 2000, y=labels)
    options = {"data__path": "set.npz", "data__size": 8, "training_steps": 40}
    prepared, result = run(config("image_imagenet", **options, optimizer__reference_batch_size=4))
    assert prepared.experiment.hyperparameters()["learning_rate"] == pytest.approx(0.2)
    assert result["metrics"]["validation/accuracy"] == 1
    assert {x.dtype.name for x in jax.tree.leaves(best("run"))} == {"float32", "int32"}


def torch_tensors():
    """A ResNeXt of one block in two groups, in torchvision's naming."""
    rng, tensors = np.random.default_rng(0), {}
    for conv, norm, shape in [
        ("conv1", "bn1", (2, 3, 7, 7)),
        ("layer1.0.conv1", "layer1.0.bn1", (4, 2, 1, 1)),
        ("layer1.0.conv2", "layer1.0.bn2", (4, 2, 3, 3)),
        ("layer1.0.conv3", "layer1.0.bn3", (8, 4, 1, 1)),
        ("layer1.0.downsample.0", "layer1.0.downsample.1", (8, 2, 1, 1)),
    ]:
        tensors[f"{conv}.weight"] = rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        for name in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{name}"] = rng.uniform(0.5, 1.5, shape[0])
        tensors[f"{norm}.num_batches_tracked"] = np.array(7)
    tensors |= {"fc.weight": rng.normal(size=(5, 8)) / 4, "fc.bias": rng.normal(size=5)}
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def torch_forward(t, image):
    """What torchvision computes for one image [C, H, W], with SciPy."""

    def layer(x, conv, norm, stride=1):
        w = t[f"{conv}.weight"]
        groups = np.split(np.pad(x, [(0, 0)] + [(w.shape[2] // 2,) * 2] * 2), len(x) // w.shape[1])
        inputs = [groups[index * len(groups) // len(w)] for index in range(len(w))]
        y = np.concatenate(
            [signal.correlate(a, k, "valid") for a, k in zip(inputs, w, strict=True)]
        )
        names = "weight", "bias", "running_mean", "running_var"
        scale, offset, mean, variance = (t[f"{norm}.{name}"][:, None, None] for name in names)
        return (y[:, ::stride, ::stride] - mean) / np.sqrt(variance + 1e-5) * scale + offset

    x = np.pad(layer(image, "conv1", "bn1", 2).clip(0), [(0, 0), (1, 1), (1, 1)])
    x = y = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))[:, ::2, ::2].max((3, 4))
    for index in (1, 2, 3):
        y = layer(y if index == 1 else y.clip(0), f"layer1.0.conv{index}", f"layer1.0.bn{index}")
    y = (y + layer(x, "layer1.0.downsample.0", "layer1.0.downsample.1")).clip(0)
    return special.softmax(t["fc.weight"] @ y.mean(axis=(1, 2)) + t["fc.bias"])


@pytest.fixture
def weights_file():
    wrapped = {f"module.{name}": tensor for name, tensor in torch_tensors().items()}
    safetensors.numpy.save_file(wrapped, "model.safetensors")
    own = {"input_size": [3, 8, 8], "crop_pct": 1.0, "mean": [0.5, 0.4, 0.3], "std": [0.2] * 3}
    Path("config.json").write_text(json.dumps({"pretrained_cfg": own, "label_names": [*"abcde"]}))
    return "model.safetensors"


def test_imported_weights_compute_what_pytorch_would(weights_file):
    images, _ = class_folders("set", 6)
    found = predicted_columns(weights_file, "set")
    inputs = ((images / 255 - [0.5, 0.4, 0.3]) / 0.2).transpose(0, 3, 1, 2)
    expected = np.array([torch_forward(torch_tensors(), image) for image in inputs])
    assert found["prediction"] == ["abcde"[index] for index in expected.argmax(axis=1)]
    np.testing.assert_allclose(found["probability"], expected.max(axis=1), rtol=1e-5)


@pytest.mark.slow
def test_a_frozen_backbone_keeps_its_bits_and_a_later_run_starts_from_it(weights_file):
    class_folders("set", 60)
    options = {"pretrained": weights_file, "batch_size": 6, "ema_decay": 0.5}
    prepared, _ = run(config("image_finetune", freeze_backbone="true", **options), devices=3)
    assert prepared.experiment.config.optimizer.learning_rate == 1e-2
    frozen, given = best("run"), prepared.experiment.initial_weights()
    assert np.abs(frozen.params.pop("resnet/logits")["w"]).max() > 0
    assert_same_bits(frozen, given)
    assert not [name for name in saved("run")[1] if "optimizer" in name and "conv" in name]

    Path(weights_file).unlink()
    options = {"init_from": "run", "training_steps": 1, "optimizer__learning_rate": 1e-4}
    run(config("image_finetune", checkpoint_dir="later", **options))
    before, after = best("run"), best("later")
    moved = jax.tree.map(lambda a, b: np.abs(a - b).max(), before.params, after.params)
    assert 0 < min(jax.tree.leaves(moved)) <= max(jax.tree.leaves(moved)) < 1.1e-4
    assert hk.data_structures.tree_size(after.params) == hk.data_structures.tree_size(before.params)


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("image_finetune", {"pretrained": "resnet.pth"}, "is a pickle"),
        ("image_finetune", {"pretrained": "se.safetensors"}, "no place for layer1.0.se.fc1.bias"),
        ("image_finetune", {"pretrained": "cut.safetensors"}, "no whole safetensors file"),
        ("image_finetune", {"pretrained": "part.safetensors"}, "variance is missing there"),
        ("image_finetune", {"pretrained": "model.safetensors", "data__path": None}, "needs images"),
        ("image_resnet", {"pretrained": "model.safetensors"}, "image_finetune takes the model"),
        ("image_resnet", {"freeze_backbone": True}, "needs trained weights"),
        ("image_resnet", {"init_from": "set"}, "init_from: "),
        ("image_resnet", {"augment__pad": 8}, "below the images' side, 8"),
        ("image_resnet", {"data__train_split": "train"}, "only to tfds"),
    ],
)
def test_wrong_settings_are_refused_before_anything_is_written(
    weights_file, recipe, overrides, message
):
    class_folders("set")
    tensors = torch_tensors()
    safetensors.numpy.save_file(tensors | {"layer1.0.se.fc1.bias": np.ones(2)}, "se.safetensors")
    del tensors["bn1.running_var"]
    safetensors.numpy.save_file(tensors, "part.safetensors")
    Path("cut.safetensors").write_bytes(Path(weights_file).read_bytes()[:-4])
    with pytest.raises(UsageError, match=message):
        job.prepare(config(recipe, **overrides))
    assert not Path("run").exists()


@pytest.mark.slow
def test_the_hubs_resnet18_scores_as_it_does_in_pytorch(shared):
    name, sample = "timm/resnet18.a1_in1k", shared / "images" / "imagenet-sample"
    try:
        safetensors_files.hub_file("pretrained", name, "model.safetensors")
    except UsageError as error:
        pytest.skip(f"needs the model hub: {error}")
    with tarfile.open(sample / "images.tar.gz") as archive:
        archive.extractall("images", filter="data")
    found = predicted_columns(f"hub:{name}", "images")
    classes = predictor.open_pretrained(f"hub:{name}")[0].task.encoder.setup.classes
    rows = csv.DictReader((sample / "labels.csv").read_text().splitlines())
    truth = {row["file"]: classes[int(row["class_index"])] for row in rows}
    assert truth["n01443537_goldfish.JPEG"].startswith("goldfish")
    right = sum(truth[f] == p for f, p in zip(found["id"], found["prediction"], strict=True))
    assert abs(right - 164) <= 1


@pytest.mark.slow
def test_an_array_of_another_depth_gets_the_same_predictions_in_the_labels_own_type():
    images, labels = tinted(30)
    np.savez("set.npz", images=images / 255, labels=10 * labels)
    run(config(data__path="set.npz", training_steps=2))
    model = haiku_models.load("run")
    expected = model.predict(images)
    assert expected.prediction.dtype == np.int64
    assert set(expected.prediction) <= {0, 10, 20}
    spans = [("u2", 0, 2**16 - 1), ("i2", 0, 2**15 - 1), ("i2", -(2**15), 2**15 - 1)]
    for dtype, black, white in [*spans, ("i4", 0, 2**31 - 1), ("u4", 0, 2**32 - 1)]:
        found = model.predict((black + images / 255 * (white - black)).round().astype(dtype))
        np.testing.assert_allclose(found.probability, expected.probability, atol=1e-4)


def test_a_set_of_deep_files_has_one_scale_however_dark_one_of_them_is():
    for index in range(12):
        file = Path("set", "ab"[index % 2], f"{index}.tif")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(encoded(np.full((8, 8), 200 + 3000 * index, np.int32), "TIFF"))
    view = job.prepare(config()).experiment.task.encoder.setup.view
    assert view.centre(Path("set/a/0.tif").read_bytes()).max() == pytest.approx(200 / 257)
