from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import distance

import clips
from columns import predicted_columns
from haiku_models.config import loading
from haiku_models.config.resolve import resolve
from haiku_models.launch import job
from support import (
    advance,
    assert_close,
    assert_same_bits,
    copy_cut_short,
    run,
    saved_experiment,
    saving_at,
    shared_state,
)


@pytest.mark.slow
def test_clips_are_told_apart_by_the_order_of_their_frames():
    clips.class_folders("set", 40)
    settings = {"data.path": "set", "data.frames": 4, "data.size": 8, "batch_size": 8}
    settings |= {"model.final_endpoint": "Conv2d_2b_1x1", "model.first_temporal_kernel_size": 3}
    run(resolve("video_s3d", settings | {"training_steps": 60, "checkpoint_dir": "run"}), devices=2)
    clips.write("new/up.avi", range(50, 200, 5), size=(48, 32))
    clips.write("new/down.mkv", range(200, 50, -50))
    Path("new/empty.mp4").touch()
    found = predicted_columns("run", "new")
    assert found["prediction"] == ["darker", None, "brighter"]
    assert found["note"] == ["", "the clip is empty", ""]


@pytest.mark.parametrize(("settings", "expected"), [({}, 4), ({"data.frames": 2}, 32)])
def test_a_devices_share_of_clips_counts_sixteen_frames_by_default(settings, expected):
    config = resolve("video_s3d", settings)
    experiment = loading.load_class(config.experiment)("train", **config.experiment_kwargs)
    assert experiment.task.least_rows_per_device() == expected  # of 2**18 pixels, 64 by 64 a frame


def cloud_config(folder, **overrides):
    settings = {"data.path": "source.npy", "data.target_path": "target.xyz", "batch_size": 200}
    settings |= {"model.width": 32, "training_steps": 200, "checkpoint_dir": folder}
    settings |= {"optimizer.learning_rate": 1e-2, "optimizer.decay_steps": 200}
    return resolve("points_chamfer", settings | overrides)


@pytest.fixture
def clouds():
    """A line and an arc, of different sizes and far from the origin."""
    angles = np.linspace(0, 4, 90)
    source = np.linspace([0, 0], [5, 1], 150)
    target = 3 * np.stack([np.cos(angles), np.sin(angles)], axis=1) + 4e6
    np.save("source.npy", source)
    np.savetxt("target.xyz", target)
    return source, target


def chamfer(first, second):
    squares = distance.cdist(first, second, "sqeuclidean")
    return squares.min(axis=0).mean() + squares.min(axis=1).mean()


@pytest.mark.slow
def test_a_cloud_is_moved_onto_its_target_and_resuming_keeps_every_bit(clouds):
    _, result = run(cloud_config("whole", **saving_at(70)))
    found = predicted_columns("whole", "source.npy")
    score = chamfer(np.transpose([found["prediction_x"], found["prediction_y"]]), clouds[1])
    assert result["metrics"]["validation/chamfer"] == pytest.approx(score, rel=1e-4)
    assert score < result["baselines"]["shifted"]["validation/chamfer"] / 10
    copy_cut_short("whole", "moved", 70)
    run(cloud_config("moved"))
    assert_same_bits(saved_experiment("moved"), saved_experiment("whole"))


@pytest.mark.slow
def test_the_loss_leaves_out_padding_and_is_the_same_on_four_devices(clouds):
    settings = cloud_config("run", **{"optimizer.name": "sgd", "optimizer.warmup_steps": 0})
    one, four = (job.prepare(settings, None, count).experiment for count in (1, 4))
    score = one.validate(shared_state(advance(one, 4)).weights)["chamfer"]
    assert_close(shared_state(advance(four, 4)).weights, shared_state(one).weights)
    four.trainer.run_steps(4, 5)
    radius = np.sqrt(clouds[1].var(axis=0).sum())
    assert four.trainer.program.metrics()[0]["loss"][0] == pytest.approx(
        score / radius**2, rel=1e-4
    )
