"""Observations that a user gives a trained agent: in a table, in arrays, or as image files.

Axes: N rows, A choices of an action.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from haiku_models import stores
from haiku_models.data.examples import UnreadableError
from haiku_models.data.frames import as_array
from haiku_models.data.images import arrays, decoding, folders
from haiku_models.data.in_memory import InMemory
from haiku_models.data.tables import numeric
from haiku_models.data.tables.files import read_table
from haiku_models.data.tables.options import ReadOptions
from haiku_models.errors import UsageError, listing
from haiku_models.rl.agent import Agent
from haiku_models.rl.envs import containers, spaces
from haiku_models.rl.envs.containers import MASK_KEY, gym_spaces
from haiku_models.rl.envs.masks import has_choice
from haiku_models.runs.predictions import Predictions

EPISODE = "episode"
_Reasons = dict[int, list[str]]


class Rows(NamedTuple):
    """N observations."""

    ids: Sequence[Any]
    observation: spaces.Observation  # with a stand-in where a row cannot be read
    first: np.ndarray  # [N], true where an episode begins
    has_masks: bool
    unreadable: _Reasons
    kept: Predictions | None = None


def column_names(space: Any, limit: int | None = None) -> list[str]:
    """A column for each number: obs_0, obs_1, ..., or a Dict's keys in place of "obs"."""
    by_part = (_columns(path, part) for path, part in containers.parts(space))
    return list(itertools.islice(itertools.chain.from_iterable(by_part), limit))


def stems(space: Any) -> list[str]:
    """Each part's name in `column_names`, before its numbers."""
    return [containers.joined(path, "obs") for path, _ in containers.parts(space)]


def within_space(space: Any, parts: Sequence[np.ndarray]) -> tuple[spaces.Observation, _Reasons]:
    """Casts arrays [N, ...] to a space's parts, and says which rows have a value outside it."""
    observation = []
    reasons: _Reasons = {}
    for (path, part), array in zip(containers.parts(space), parts, strict=True):
        values = array.reshape(len(array), math.prod(part.shape))
        is_wrong, expected = _wrong_values(values, part)
        for row in np.flatnonzero(is_wrong.any(axis=1)).tolist():
            index = int(is_wrong[row].argmax())
            name = next(itertools.islice(_columns(path, part), index, None))
            reason = f"{name}: expected {expected(index)}, got {values[row, index]:g}"
            reasons.setdefault(row, [reason])
        values = np.where(is_wrong, 0, values).astype(spaces.dtype_of(part))
        observation.append(values.reshape(len(array), *part.shape))
    return observation, reasons


def read(path: str, agent: Agent, keep: Sequence[str]) -> Rows:
    """Reads a table or, for an agent that sees pictures, also arrays or image files."""
    if isinstance(path, InMemory) or not _sees_pictures(agent):
        return _of_table(path, agent, keep)
    file = stores.local(path)
    is_arrays = file.suffix.lower() in (".npy", ".npz")
    if not (is_arrays or file.is_dir() or decoding.is_image(file)):
        return _of_table(path, agent, keep)
    if keep:
        raise UsageError(f"--keep: {path} is no table, so it has no columns.")
    return _of_named(path, arrays.load(file), agent) if is_arrays else _of_images(file, agent)


def in_memory(given: Any, agent: Agent) -> Rows | None:
    """Reads pictures: an array, a dict of arrays or a list of observations. None for a table."""
    if not _sees_pictures(agent) or _is_table(given, agent):
        return None
    space = agent.observation_space
    is_nested = isinstance(space, gym_spaces.Dict | gym_spaces.Tuple)
    if is_nested and not isinstance(given, Mapping | np.ndarray):
        by_part = zip(*(_parts_of("predict", value, space) for value in given), strict=True)
        given = dict(zip(stems(space), map(np.stack, by_part), strict=False))
    return _of_named("predict", given if isinstance(given, Mapping) else {"obs": given}, agent)


def of_single(value: Any, agent: Agent) -> Rows:
    """Checks one observation as its environment gives it."""
    parts = [array[None] for array in _parts_of("policy", value, agent.observation_space)]
    rows = _rows([0], parts, None, None, agent, {})
    if rows.unreadable:
        raise UsageError(f"policy: {rows.unreadable[0][0]}.")
    return rows


def _sees_pictures(agent: Agent) -> bool:
    return any(len(part.shape) > 1 for part in agent.observations.parts)


def _is_table(given: Any, agent: Agent) -> bool:
    """Whether the input has a column for each number: by name, or as rows across several parts."""
    if isinstance(given, pd.DataFrame) or not hasattr(given, "__len__") or not len(given):
        return True
    space = agent.observation_space
    first = given if isinstance(given, Mapping) else next(iter(given))
    if isinstance(first, Mapping):
        return (set(column_names(space)) - set(stems(space))) <= first.keys()
    is_row = isinstance(first, Sequence | np.ndarray) and all(map(np.isscalar, first))
    return is_row and len(agent.observations.parts) > 1


def _columns(path: containers.Path, part: Any) -> Iterator[str]:
    size = math.prod(part.shape)
    stem = containers.joined(path, "obs")
    return (f"{stem}_{index}" if size > 1 else stem for index in range(size))


def _fits(shape: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Whether a shape is the expected shape, up to flattening and to axes of size 1."""
    sizes = [size for size in shape if size != 1]
    return sizes in ([size for size in expected if size != 1], [math.prod(expected)])


def _parts_of(where: str, value: Any, space: Any) -> list[np.ndarray]:
    def refusal(got: str) -> UsageError:
        return UsageError(f"{where}: expected one observation of {space!s:.300}, got {got}.")

    arrays = []
    for path, part in containers.parts(space):
        try:
            array = np.asarray(containers.at(value, path))
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise refusal(f"{value!r:.200}") from error
        if array.dtype.kind not in "biuf":
            raise refusal(f"{value!r:.200}")
        if not _fits(array.shape, part.shape):
            raise refusal(f"an {containers.title(path)} of shape {list(array.shape)}")
        arrays.append(array.reshape(part.shape))
    return arrays


def _of_table(path: str, agent: Agent, keep: Sequence[str]) -> Rows:
    options = ReadOptions(keep_rows=True)
    table = read_table(path, options)
    names = column_names(agent.observation_space)
    mask_names = [f"{MASK_KEY}_{index}" for index in range(agent.observations.mask_size)]
    present = [name for name in map(table.find, mask_names) if name is not None]
    if 0 < len(present) < len(mask_names):
        raise UsageError(f"{table.source}: expected all of {listing(mask_names)}, or none.")
    episode = table.find(EPISODE) if agent.torso.has_memory and EPISODE not in names else None
    others = [*present, episode] if episode else present
    rows = numeric.of_named(table, options, names, keep, others)
    unreadable = rows.unreadable
    masks = None
    if present:
        flags = numeric.of_columns(table, present, options)
        masks = flags.values
        unreadable = flags.unreadable | unreadable
    sizes = [math.prod(part.shape) for part in agent.observations.parts]
    parts = np.split(rows.values, np.cumsum(sizes)[:-1], axis=1)
    episodes = table.text(episode).to_numpy() if episode else None
    observed = _rows(range(len(table)), parts, masks, episodes, agent, unreadable)
    return observed._replace(kept={name: table.text(name).tolist() for name in rows.kept})


def _of_named(where: str, named: Mapping[str, Any], agent: Agent) -> Rows:
    """Takes an array for each part by its name, and any for masks and episodes."""
    expected = stems(agent.observation_space)
    extra = [name for name in (MASK_KEY, EPISODE) if name not in expected]
    candidates = [name for name in named if name not in extra]
    chosen = candidates if len(candidates) == len(expected) == 1 else expected
    if not set(chosen) <= set(candidates):
        raise UsageError(
            f"{where}: expected the arrays {listing(expected)}, got {listing(candidates)}."
        )
    parts = []
    for name, part in zip(chosen, agent.observations.parts, strict=True):
        array = as_array(where, named[name])
        array = array[None] if array.shape == part.shape else array
        has_numbers = array.dtype.kind in "biuf" and array.size
        if not has_numbers or not _fits(array.shape[1:], part.shape):
            raise UsageError(
                f"{where}: expected numbers [N, {', '.join(map(str, part.shape))}] for N "
                f"observations, got {array.dtype}{list(array.shape)}."
            )
        parts.append(array)
    masks, episodes = (
        as_array(where, named[name]) if name in named and name in extra else None
        for name in (MASK_KEY, EPISODE)
    )
    count = len(parts[0])
    size = agent.observations.mask_size
    masks = np.atleast_2d(masks) if size and masks is not None else None
    if masks is not None and (masks.shape[1:] != (size,) or masks.dtype.kind not in "biuf"):
        raise UsageError(f"{where}: expected an action_mask [N, {size}], got {list(masks.shape)}.")
    episodes = None if episodes is None else np.ravel(episodes)
    lengths = [len(array) for array in (*parts, masks, episodes) if array is not None]
    if set(lengths) != {count}:
        raise UsageError(f"{where}: expected arrays of one length, got the lengths {lengths}.")
    return _rows(range(count), parts, masks, episodes, agent, {})


def _of_images(path: Path, agent: Agent) -> Rows:
    """Each file is one observation, pixel for pixel, in the order of their names."""
    part, *others = agent.observations.parts
    axes = (0, 1) if len(part.shape) == 2 else agent.observations.axes[0]
    if others or axes is None or part.dtype != np.uint8 or any(agent.observations.stacks):
        raise UsageError(
            f"{path}: an image file cannot hold an observation of {agent.observation_space!s:.200}."
            " Save arrays [N, ...] as .npy, or by their keys as .npz."
        )
    files = folders.unlabelled(path)
    pixels = np.zeros((len(files), *part.shape), np.uint8)
    unreadable = {}
    for index in range(len(files)):
        try:
            pixels[index] = _picture(files.read(index)[0], part.shape, axes)
        except UnreadableError as error:
            unreadable[index] = [f"{files.name(index)} {error}"]
    names = [files.name(index) for index in range(len(files))]
    return _rows(names, [pixels], None, None, agent, unreadable)


def _picture(data: bytes, shape: tuple[int, ...], axes: tuple[int, ...]) -> np.ndarray:
    transposed = [shape[axis] for axis in axes]
    expected = (*transposed[:2], math.prod(transposed[2:]))
    pixels = decoding.decode(data).pixels
    if pixels.shape[2] == 1 and expected[2] == 3:
        pixels = np.repeat(pixels, 3, axis=2)
    if pixels.shape != expected:
        raise UnreadableError(
            f"has height, width and channels {list(pixels.shape)}, and not {list(expected)}"
        )
    return np.rint(pixels).reshape(transposed).transpose(np.argsort(axes))


def _rows(
    ids: Sequence[Any],
    parts: Sequence[np.ndarray],
    masks: np.ndarray | None,
    episodes: np.ndarray | None,
    agent: Agent,
    unreadable: _Reasons,
) -> Rows:
    """A row with a value outside its space is unreadable, as is a row with no legal action."""
    observation, outside = within_space(agent.observation_space, parts)
    unreadable = outside | unreadable
    count = len(ids)
    if masks is None and agent.observations.mask_parts:
        masks = agent.observations.mask_among(observation)
    if masks is not None:
        for row, mask in enumerate(masks):
            if np.any(mask**2 != mask) or not has_choice(mask > 0, agent.actions.heads):
                reason = "action_mask: expected flags of 0 or 1 that leave a legal action"
                unreadable.setdefault(row, [reason])
    if agent.observations.mask_size:
        shape = count, agent.observations.mask_size
        observation.append(np.ones(shape, bool) if masks is None else masks > 0)
    first = np.arange(count) == 0
    if episodes is not None:
        first[1:] = episodes[1:] != episodes[:-1]
    return Rows(ids, observation, first, masks is not None, unreadable)


def _wrong_values(values: np.ndarray, part: Any) -> tuple[np.ndarray, Any]:
    """Returns which values [N, size] are wrong, and a function that says what an entry must be."""
    dtype = spaces.dtype_of(part)
    if dtype.kind == "f":
        is_finite = np.abs(values, dtype=np.float64) <= np.finfo(dtype).max
        return ~is_finite, lambda _: "a finite number"
    low, high = _whole_range(part)
    is_right = (values >= low) & (values <= high)
    if values.dtype.kind == "f":
        is_right &= values == np.round(values)
    return ~is_right, lambda index: f"a whole number from {low[0, index]} to {high[0, index]}"


def _whole_range(part: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each entry, [1, size]."""
    if isinstance(part, gym_spaces.Box):
        low = np.zeros(part.shape, int)  # Bytes, like other numbers, may leave their bounds.
        high = np.full(part.shape, 255)
    elif isinstance(part, gym_spaces.MultiBinary):
        low = np.zeros(part.shape, int)
        high = np.ones(part.shape, int)
    else:
        low = part.start
        high = low + (part.n if isinstance(part, gym_spaces.Discrete) else part.nvec) - 1
    return np.reshape(low, (1, -1)), np.reshape(high, (1, -1))
