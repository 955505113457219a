"""Pictures: how they are read, convolved, replayed and given to a trained agent."""

from pathlib import Path

import gymnasium
import haiku as hk
import jax
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import haiku_models as hm
from agents import built, config
from haiku_models.config.resolve import resolve, short_keys
from haiku_models.errors import UsageError
from haiku_models.experiments.rl_dqn import DQNExperiment
from haiku_models.launch import job
from haiku_models.nets.control import PictureNet
from haiku_models.rl.envs import pictures
from haiku_models.rl.envs.pictures import Stack
from haiku_models.rl.envs.sources import Source
from haiku_models.training.selection import Checkpoint
from support import run, shared_state


@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        ((4, 84, 84), (84, 84, 4)),
        ((84, 84, 4), (84, 84, 4)),
        ((3, 210, 160), (210, 160, 3)),
        ((4, 60, 80, 3), (60, 80, 12)),
        ((4, 3, 60, 80), (60, 80, 12)),
        ((84, 84), (84, 84, 1)),
        ((10, 10, 10), (10, 10, 10)),
        ((8, 8, 111), (8, 8, 111)),
        ((6, 7, 20), (6, 7, 20)),
        ((4, 128), None),
        ((128,), None),
    ],
)
def test_frames_and_colours_are_channels(shape, grid):
    axes = pictures.axes_of(spaces.Box(0, 255, shape, np.uint8))
    assert (axes and pictures.as_grid(np.zeros((1, *shape)), axes).shape[1:]) == grid


def test_the_nature_cnn_equals_haikus_convolutions():
    x = np.random.default_rng(0).uniform(size=(2, 39, 46, 2)).astype(np.float32)
    net = hk.transform(lambda x: PictureNet()(x))
    params = jax.jit(net.init)(jax.random.key(0), x)
    expected = x
    for index, stride in enumerate((4, 2, 1)):
        w = np.array(params[f"picture_net/conv_{index}"]["w"])
        side = len(w)
        w = w.reshape(side, side, stride, stride, -1, w.shape[-1]).swapaxes(1, 2)
        w = w.reshape(side * stride, side * stride, *w.shape[-2:])
        assert (len(w), w.shape[-1]) == [(8, 32), (4, 64), (3, 64)][index]
        layout = "NHWC", "HWIO", "NHWC"
        convolved = jax.lax.conv_general_dilated(
            expected, w, (stride, stride), "VALID", dimension_numbers=layout
        )
        expected = np.maximum(convolved, 0)
    expected = np.maximum(expected.reshape(2, -1) @ np.array(params["picture_net/dense"]["w"]), 0)
    np.testing.assert_allclose(jax.jit(net.apply)(params, None, x), expected, atol=1e-5)


@pytest.mark.parametrize(("channels_last", "axis"), [(False, 0), (True, 2)])
def test_either_layout_of_a_stack_gives_the_same_features(channels_last, axis):
    experiment = built("rl_dqn", "stacked", {"channels_last": channels_last}, model__name="rl_conv")
    assert experiment.task.environment.spec.stacks == [Stack(axis, 3)]
    stack = np.random.default_rng(0).integers(0, 256, (1, 3, 8, 10), np.uint8)
    last = np.moveaxis(stack, 1, 3)
    (features,) = experiment.task.agent.observations.blocks(
        [last if channels_last else stack]
    ).values()
    np.testing.assert_allclose(features, last / 255, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["rl_ppo", "rl_dqn"])
def test_a_camera_in_a_dict_is_convolved_learned_from_and_predicted_for(recipe):
    more = {"training_steps": 40, "optimizer__learning_rate": 0.003, "discount": 0.5}
    prepared, result = run(config(recipe, "with_camera", **more))
    assert result["metrics"]["test/return"] == 6
    model = hm.load("run")
    assert [name for name in model.params if "conv" in name] == ["torso/picture_0/conv_0"]
    if recipe == "rl_dqn":
        pool = prepared.experiment.trainer.program.state().rows["agent"]["memory"].rings[0].frames
        assert (pool.shape[2:], pool.dtype) == ((20 * (12 + 6 + 2), 80), np.uint8)
        return
    arrays = {"camera": np.zeros((2, 3, 8, 10), np.uint8), "fuel": np.float32([[0.5, 1]] * 2)}
    arrays["camera"][0, :, 2, 4] = arrays["camera"][1, :, 5, 4] = 255
    each = [{name: array[index] for name, array in arrays.items()} for index in range(2)]
    np.savez("seen.npz", **arrays)
    assert [model.policy(observation) for observation in each] == [0, 1]
    flat = np.concatenate([array.reshape(2, -1) for array in arrays.values()], axis=1)
    for inputs in (arrays, each, "seen.npz", flat):
        assert model.predict(inputs)["prediction"].tolist() == [0, 1]
    model.export("exported")
    program = jax.export.deserialize(bytearray(Path("exported/model.jax").read_bytes()))
    assert program.call(*arrays.values())["prediction"].tolist() == [0, 1]
    for camera, message in [
        (np.zeros((8, 10, 3)), r"\['camera'\] of shape \[8, 10, 3\]"),
        (np.full((3, 8, 10), 0.5), "camera_0: expected a whole number from 0 to 255, got 0.5"),
    ]:
        with pytest.raises(UsageError, match=message):
            model.policy(each[0] | {"camera": camera})
    with pytest.raises(UsageError, match="expected the arrays camera, fuel, got camera"):
        model.predict({"camera": arrays["camera"]})


@pytest.mark.slow
def test_image_files_and_arrays_get_the_same_actions():
    experiment = built("rl_ppo", "Dot", {"shape": (8, 10, 3)})
    best_checkpoints = [Checkpoint(0, shared_state(experiment).weights, {"return": 0})]
    frames = np.random.default_rng(0).integers(0, 256, (8, 8, 10, 3), np.uint8)
    np.save("frames.npy", frames)
    Path("frames").mkdir()
    for index, frame in enumerate([*frames, frames[0, :4]]):
        Image.fromarray(frame).save(f"frames/{index}.png")
    expected = experiment.predict(best_checkpoints, "frames.npy", ())["prediction"]
    assert set(expected) == {0, 1}
    found = experiment.predict(best_checkpoints, "frames", ())
    assert found["prediction"] == [*expected, None]
    assert "[4, 10, 3], and not [8, 10, 3]" in found["note"][8]


@pytest.mark.slow
def test_an_atari_game_gets_the_usual_preprocessing_and_its_own_score():
    pytest.importorskip("ale_py", reason="needs the `atari` extra")
    name = {"env.name": "ALE/SpaceInvaders-v5"}
    sizes = {"replay.capacity": 128, "batch_size": 1, "rollout_length": 200}
    experiment = job.prepare(resolve("rl_dqn", name | sizes), None, 1).experiment
    spec = experiment.task.environment.spec
    assert spec.observation_space == gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    assert (spec.stacks, spec.convolved) == ([Stack(0, 4)], True)
    rollout = experiment.trainer.host_batch(0)
    experiment.close()
    assert rollout.reward.max() == 1
    assert rollout.raw_reward.max() >= 5
    ram = {"env.kwargs": {"obs_type": "ram"}}
    assert short_keys(resolve("rl_dqn", name | ram).to_dict())["env.atari"] is None


def test_own_approximators_get_a_picture_as_it_lies_unless_they_ask():
    class Own(DQNExperiment):
        def approximators(self, features, actions):
            return super().approximators(features, actions)

    class Asking(Own):
        CONVOLVES = True

    shapes = [
        built("rl_dqn", "Dot", {"shape": (3, 36, 40)}, cls).task.agent.torso.output_space.shape
        for cls in (Own, Asking)
    ]
    assert shapes == [(3, 36, 40), (512,)]


def test_a_picture_that_scrolls_is_no_stack():
    rows = np.random.default_rng(0).integers(0, 256, (15, 10, 3))
    seen = np.stack([rows[start : start + 10] for start in range(5)])
    assert pictures.stack_of(seen[:-1], seen[1:]) is None


@pytest.mark.parametrize("recipe", ["rl_ppo", "rl_pqn", "rl_dqn"])
@pytest.mark.parametrize(
    ("arguments", "is_normalised"),
    [
        ({}, True),
        ({"side": 40}, True),
        ({"scale": 100, "dtype": "float32"}, True),
        ({"scale": 100}, False),
        ({"scale": 100, "side": 40}, False),
        ({"scale": 0, "side": 40}, False),  # A game may begin in the dark.
        ({"dtype": "float32"}, False),
    ],
)
def test_a_grid_is_normalised_if_far_from_the_scale_of_a_picture(recipe, arguments, is_normalised):
    settings = config(recipe, "Codes", arguments).experiment_kwargs.config
    assert settings.normalize_observations == is_normalised


@pytest.mark.slow
def test_bytes_that_are_small_codes_are_learned():
    settings = {"optimizer__learning_rate": 0.05, "evaluation_actions": "sampled"}
    _, result = run(config("rl_ppo", "Codes", training_steps=20, **settings))
    assert result["metrics"]["test/return"] >= 0.8  # Guessing gets 0.5.


@pytest.mark.slow
def test_an_atari_game_loads_its_rom_for_one_seed_and_plays_every_seed_as_if_it_had():
    pytest.importorskip("ale_py", reason="needs the `atari` extra")
    ours = Source("ALE/Breakout-v5", {}).make()
    plain = gymnasium.make("ALE/Breakout-v5")
    ours.reset(seed=0)
    ours.unwrapped._game = "no such ROM"

    def memories(environment, seed):
        environment.reset(seed=seed)
        for action in np.random.default_rng(0).integers(4, size=60):
            environment.step(action)
            yield environment.unwrapped.ale.getRAM().tobytes()

    played = [list(memories(ours, seed)) for seed in (1, 2)]
    assert played == [list(memories(plain, seed)) for seed in (1, 2)]
    assert played[0] != played[1]  # Actions stick by chance.
