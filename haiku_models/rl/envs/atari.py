"""Seeding an Atari game without loading its ROM again. Workers use this, so it imports no JAX.

ale-py gives a seed to the emulator only by loading the ROM, which takes as long as a hundred steps.
Two loads differ only in the state of the generator behind sticky actions. So the emulator's state
after the first load is restored, with the generator as the new seed would have left it. The few
games that draw from the generator while they load, such as Berzerk, are loaded each time.
"""

import struct
import weakref
from typing import Any

import numpy as np

from haiku_models.errors import import_extra

_LENGTH = struct.Struct("<i")
_HEADER_BYTES = 6 * _LENGTH.size  # paddles, frame numbers, mode and difficulty


def keep_rom(game: Any) -> None:
    """Has an environment of ale-py's load its ROM only once more. A subclass may load otherwise."""
    if type(game).__module__ == "ale_py.env":
        game.load_game = _CachedRom(game)


class _CachedRom:
    """Takes the place of the `load_game` method of ale-py's environment, `game`."""

    def __init__(self, game: Any) -> None:
        self._game = weakref.proxy(game)  # A cycle would keep the emulator after its environment.
        self._load_game = type(game).load_game
        self._state_class = import_extra("ale_py", "atari").ALEState
        self._first_state = b""
        self._first_generator: bytes | None = None

    def __call__(self) -> None:
        emulator = self._game.ale
        generator = _serialized_generator(emulator.getInt("random_seed"))
        if self._first_generator is None:
            self._load_game(self._game)
            self._first_state = emulator.cloneState(include_rng=True).serialize()
            if generator in self._first_state:
                self._first_generator = generator
            return
        header, rest = self._first_state[:_HEADER_BYTES], self._first_state[_HEADER_BYTES:]
        length = _LENGTH.unpack_from(rest)[0] + len(generator) - len(self._first_generator)
        body = rest[_LENGTH.size :].replace(self._first_generator, generator)
        emulator.restoreState(self._state_class(header + _LENGTH.pack(length) + body))


def _serialized_generator(seed: int) -> bytes:
    """A freshly seeded std::mt19937 as the emulator stores it: a length, and then text."""
    state: Any = np.random.RandomState(seed % 2**32).get_state()
    text = " ".join(map(str, [*state[1].tolist(), state[2]])).encode()
    return _LENGTH.pack(len(text)) + text
