"""Playing one episode, and drawing it as a GIF."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import jax
import numpy as np
from PIL import Image

from haiku_models.errors import UsageError, import_extra
from haiku_models.rl.envs import containers, simulators, spaces
from haiku_models.rl.envs.compiled import CompiledEnvironment
from haiku_models.rl.envs.sources import Source
from haiku_models.rl.envs.stepper import StepOptions, Stepper

MAX_FRAMES = 1000
Policy = Callable[[spaces.Observation], Any]
"""Maps each observation of one episode in turn, with no batch axis, to the environment's action."""
Frames = Iterator[tuple[np.ndarray, float]]
"""Pictures [H, W, 3] of bytes, each with the reward that led to it."""

_MOST_PIXELS = 480
_LEAST_PIXELS = 240
_COLOURS = np.array(
    [
        *([20, 24, 32], [86, 180, 233], [240, 228, 66], [150, 140, 70], [213, 94, 0]),
        *([0, 158, 115], [204, 121, 167], [0, 114, 178], [230, 159, 0], [255, 255, 255]),
    ],
    np.uint8,
)


def compiled_episode(environment: CompiledEnvironment, policy: Policy, seed: int) -> Frames:
    """Plays a gymnax-style environment."""
    draw = _painter(environment)
    step = jax.jit(environment.step)
    key = jax.random.key(seed)
    env_state = jax.jit(environment.reset)(key)
    yield draw(env_state), 0.0
    for index in range(MAX_FRAMES):
        action = policy(env_state.observation)
        outcome = step(jax.random.fold_in(key, index), env_state, action)
        env_state = outcome.env_state
        yield draw(env_state), float(outcome.reward)
        if outcome.terminated or outcome.truncated:
            return


def hosted_episode(source: Source, options: StepOptions, policy: Policy, seed: int) -> Frames:
    """Plays a Gymnasium environment."""
    plain = source.make()
    source.close(plain)
    if "rgb_array" not in plain.metadata.get("render_modes", ()):
        raise _cannot_draw(source.name, "list 'rgb_array' in metadata['render_modes']")
    with contextlib.closing(Stepper(source, options, render_mode="rgb_array")) as stepper:

        def draw() -> np.ndarray:
            picture = source.limited("render", _rendered, stepper.environment, source.name)
            if picture is None:
                raise _cannot_draw(source.name, "take render_mode, and return pixels from render()")
            return np.asarray(picture)

        observation = stepper.reset(seed)
        yield draw(), 0.0
        for _ in range(MAX_FRAMES):
            step = stepper.step(policy(observation))
            yield draw(), step.raw_reward
            if step.terminated or step.truncated:
                return
            observation = step.observation


def write_gif(file: BinaryIO, frames: Frames) -> list[float]:
    """Writes the frames, and returns the reward of each step."""
    pictures = []
    rewards = []
    small = False
    for pixels, reward in frames:
        picture = Image.fromarray(np.asarray(pixels, np.uint8)).convert("RGB")
        small = max(picture.size) < _LEAST_PIXELS
        if small:
            times = math.ceil(_LEAST_PIXELS / max(picture.size))
            picture = picture.resize(
                (picture.width * times, picture.height * times), Image.Resampling.NEAREST
            )
        picture.thumbnail((_MOST_PIXELS, _MOST_PIXELS))
        pictures.append(picture.quantize(64, Image.Quantize.FASTOCTREE))
        rewards.append(reward)
    pictures[0].save(
        file,
        "GIF",
        save_all=True,
        append_images=pictures[1:],
        duration=100 if small else 30,
        loop=0,
    )
    return rewards[1:]


def _painter(compiled: CompiledEnvironment) -> Callable[[Any], np.ndarray]:
    environment = compiled.environment
    params = compiled.params
    name = str(getattr(environment, "name", compiled.name))
    modules = [base.__module__ for base in type(environment).__mro__]
    if any(module.startswith("gymnax.environments.classic_control") for module in modules):
        render = import_extra("gymnax.visualize.vis_gym", "rl").render_gym_frame
        return lambda env_state: render(name, compiled.unpacked_state(env_state), params)
    shapes = [part.shape for _, part in containers.parts(compiled.observation_space)]
    is_grid = len(shapes) == 1 and len(shapes[0]) == 3
    if hasattr(environment, "render") and not (is_grid and name.endswith("-misc")):
        import_extra("matplotlib", "rl").use("agg")
        return lambda env_state: _pixels(
            _rendered(environment, name, compiled.unpacked_state(env_state), params)
        )
    if is_grid:
        return lambda env_state: _grid(np.asarray(env_state.observation[0]))
    if hasattr(environment, "turn"):  # pgx draws only SVG, so the observation's flags are shown.
        return lambda env_state: _grid(np.atleast_2d(env_state.observation[0])[..., None])
    raise _cannot_draw(name, "define render(state, params), which returns pixels or a figure")


def _grid(channels: np.ndarray) -> np.ndarray:
    """Colours each cell of [H, W, C] by the last of its channels that is set."""
    top = ((channels > 0) * np.arange(1, channels.shape[2] + 1)).max(axis=2)
    return _COLOURS[np.where(top, (top - 1) % (len(_COLOURS) - 1) + 1, 0)]


def _pixels(drawn: Any) -> np.ndarray:
    figure = drawn[0] if isinstance(drawn, tuple) else drawn
    if not hasattr(figure, "canvas"):
        return np.asarray(figure)
    figure.canvas.draw()
    pixels = np.array(figure.canvas.buffer_rgba())
    import_extra("matplotlib.pyplot", "rl").close(figure)
    return pixels


def _rendered(environment: Any, name: str, *arguments: Any) -> Any:
    try:
        return environment.render(*arguments)
    except Exception as error:
        inner = getattr(simulators.inside(environment), "unwrapped", None)
        if not any(hasattr(inner, sign) for sign in ("mujoco_renderer", "mj_model", "sys")):
            raise
        raise UsageError(
            f"{name}: MuJoCo could not draw: {error!r}. With no screen it needs EGL, which is "
            "Debian's libegl1, or OSMesa and MUJOCO_GL=osmesa."
        ) from error


def use_no_screen() -> None:
    """Has simulators draw off the screen. MuJoCo reads this as it is imported."""
    for name, value in {
        "SDL_VIDEODRIVER": "dummy",
        "SDL_AUDIODRIVER": "dummy",
        "PYGAME_HIDE_SUPPORT_PROMPT": "1",
    }.items():
        os.environ.setdefault(name, value)
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        os.environ.setdefault("MUJOCO_GL", "egl")


def _cannot_draw(name: str, advice: str) -> UsageError:
    return UsageError(f"{name} cannot be drawn. For that, it must {advice}.")
