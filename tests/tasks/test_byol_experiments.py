from pathlib import Path

import jax
import numpy as np
import pytest

import stored_runs
from columns import predicted_columns
from haiku_models.config.resolve import resolve
from haiku_models.data.images import folders
from haiku_models.errors import UsageError
from haiku_models.launch import job, predictor
from haiku_models.nets import byol
from haiku_models.training.state import Context
from pictures import class_folders, encoded, tinted
from support import advance, assert_close, assert_same_bits, run, shared_state

TINY = {"model.blocks_per_group": (1,), "model.channels_per_group": (4,), "batch_size": 16}
HEADS = {"heads.hidden_size": 8, "heads.projection_size": 4, "views.size": 6}


def config(recipe, **overrides):
    settings = {"data.path": "set", "training_steps": 6, "checkpoint_dir": recipe} | TINY
    settings |= HEADS if recipe == "image_byol" else {}
    return resolve(recipe, settings | {k.replace("__", "."): v for k, v in overrides.items()})


def side(params, name):
    return {k.removeprefix(name): v for k, v in params.items() if k.startswith(name)}


@pytest.mark.slow
def test_the_target_follows_its_schedule_on_any_device_count():
    class_folders("set", 60)
    settings = config("image_byol", optimizer__warmup_steps=0, target_decay=0.6, data__split_seed=1)
    one, four = (job.prepare(settings, None, count).experiment for count in (1, 4))
    before = shared_state(advance(one, 2)).weights.params
    with one.precision.scope():
        one.trainer.program.run(2, 3, 1)
    after = shared_state(one).weights
    kept = 1 - 0.4 * (1 + np.cos(np.pi * 2 / 6)) / 2
    target, online = side(before, "target"), side(after.params, "online")
    expected = jax.tree.map(
        lambda old, new: kept * old + (1 - kept) * new, target, {k: online[k] for k in target}
    )
    assert_close(side(after.params, "target"), expected)
    assert_close(shared_state(advance(four, 3)).weights, after)


@pytest.mark.slow
def test_unlabelled_images_give_embeddings_and_an_encoder_that_a_linear_head_leaves_whole():
    Path("plain").mkdir()
    for index, image in enumerate(tinted(60)[0]):
        Path(f"plain/{index}.png").write_bytes(encoded(image))
    _, result = run(config("image_byol", data__path="plain"))
    assert "test/accuracy" not in result["metrics"]
    assert 0 < result["metrics"]["test/spread"] <= 1
    found = predicted_columns("image_byol", "plain")
    assert [*found] == ["id", *(f"prediction_{index}" for index in range(4)), "note"]

    class_folders("set", 60)
    options = {"checkpoint_to_evaluate": "image_byol", "training_steps": 40}
    _, result = run(config("image_byol_eval", **options, optimizer__learning_rate=8.0))
    assert result["metrics"]["test/accuracy"] == 1
    first, second = (
        predictor.open_run(name)[1][0].weights for name in ("image_byol", "image_byol_eval")
    )
    head = second.params.pop("resnet/logits")
    assert_same_bits(tuple(second), tuple(map(byol.encoder_of, first)))

    # So the embeddings are what the head sees.
    logits = np.transpose([found[f"prediction_{index}"] for index in range(4)]) @ head["w"]
    odds = np.exp(logits + head["b"][None])
    given = predicted_columns("image_byol_eval", "plain")["probability"]
    np.testing.assert_allclose(given, odds.max(axis=1) / odds.sum(axis=1), rtol=1e-4)

    tuning = job.prepare(config("image_byol_eval", **options, freeze_backbone=False)).experiment
    moved = shared_state(advance(tuning, 2)).weights
    for old, new in zip(second, moved, strict=True):
        assert all(np.any(a != new[k][name]) for k in old for name, a in old[k].items())


def test_evaluation_needs_a_run_unless_it_is_told_otherwise():
    class_folders("set")
    with pytest.raises(UsageError, match="allow_train_from_scratch"):
        job.prepare(config("image_byol_eval"))
    with pytest.raises(UsageError, match="checkpoint_to_evaluate: "):
        job.prepare(config("image_byol_eval", checkpoint_to_evaluate="set"))


def test_the_published_presets():
    settings = resolve("image_byol_imagenet:1000").experiment_kwargs.config
    optimizer = settings.optimizer
    found = optimizer.learning_rate, optimizer.weight_decay, settings.target_decay
    assert (*found, settings.model.name) == (0.2, 1.5e-6, 0.996, "resnet50")


def test_views_of_a_standardised_array_keep_its_negative_pixels():
    np.save(
        "set.npy",
        np.linspace(-3, 3, 40, dtype="f")[:, None, None, None] * np.ones((1, 8, 8, 1), "f"),
    )
    experiment = job.prepare(
        config("image_byol", data__path="set.npy", views__colour=0.0)
    ).experiment
    pixels = experiment.data["inputs"][:16]
    ctx = Context(0, jax.random.key(0), np.arange(16), {})
    views = jax.jit(lambda x: experiment.augment({"inputs": x}, ctx))(pixels)["inputs"]
    assert pixels.min() < -1
    expected = experiment.task.encoder.normalised(pixels)[:, 0, 0, 0]
    np.testing.assert_allclose(views[:, 0, 0, 0, 0], expected, atol=1e-5)


def test_what_cannot_work_is_refused_before_training():
    class_folders("set")
    with pytest.raises(UsageError, match="no metric picks a best"):
        job.prepare(config("image_byol", early_stopping_patience=2))
    flat = {"data.path": "set", "model.name": "lenet", "data.size": 32, "views.size": 16}
    with pytest.raises(UsageError, match="for views and for whole images alike"):
        job.prepare(resolve("image_byol", flat))
    stochastic = str(stored_runs.unpacked() / "image_fsvi")
    with pytest.raises(UsageError, match="resnet_fsvi, needs another recipe"):
        job.prepare(config("image_byol_eval", checkpoint_to_evaluate=stochastic))


def test_flat_parts_stay_apart_beside_another_folder():
    for part in ("train", "test", "notes"):
        Path("set", part).mkdir(parents=True)
        Path("set", part, "0.png").write_bytes(encoded(tinted(1)[0][0]))
    parts = folders.parts_with_any_labels("data.path", Path("set"))
    assert {name: len(part) for name, part in parts.items()} == {"train": 1, "test": 1}
