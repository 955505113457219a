"""What a sweep tries: `--over` flags, and each trial's values. A value is text, as in a flag."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from haiku_models.config.resolve import PREFIX
from haiku_models.errors import UsageError, check_choice, import_extra, require

SEARCHES = ("grid", "random", "optuna")
MAX_TRIALS = 10_000
_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})(:log)?")
_ITEM = re.compile(r"""(?:\[[^\]]*\]|\([^)]*\)|[^,])+""")
_RANDOM_TRIALS = 5  # before Optuna uses their results

Values = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Range:
    """From `low` to `high`, both included."""

    low: float
    high: float
    log: bool
    is_whole: bool

    def at(self, share: float) -> str:
        """The value at a share of the range, from 0 to below 1."""
        low = self.low
        high = self.high + 1 if self.is_whole else self.high
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        return self.text(math.floor(value) if self.is_whole else value)

    def text(self, value: float) -> str:
        """Rounds to three digits of the range: short to type, and finer than a search resolves."""
        magnitude = max(abs(self.high), abs(self.low)) / (self.high - self.low)
        digits = 3 + max(0, math.ceil(math.log10(magnitude)))
        rounded = min(max(float(f"{value:.{digits}g}"), self.low), self.high)
        return str(int(value)) if self.is_whole else repr(rounded)


class Space:
    """The keys to vary, each with its choices or its range.

    Args:
      flags: each KEY=A,B,C or KEY=LOW..HIGH[:log].
      types: the type of each of the recipe's keys, to tell integer ranges from others.
      search: one of SEARCHES; by default a grid, unless there is a range.
      trials: how many to run; for a grid, by default every point.
      seed: decides the random draws.
    """

    def __init__(
        self,
        flags: Sequence[str],
        types: Mapping[str, type],
        search: str | None = None,
        trials: int | None = None,
        seed: int = 0,
    ) -> None:
        self.axes: dict[str, list[str] | Range] = {}
        for flag in flags:
            key, equals, text = flag.partition("=")
            key = key.removeprefix("config.").removeprefix(PREFIX)
            require(bool(key and equals and text), "--over", "KEY=A,B,C or KEY=LOW..HIGH", flag)
            require(key not in self.axes, "--over", "each key once", flag)
            self.axes[key] = _axis(key, text, types.get(key))
        ranges = [key for key, axis in self.axes.items() if isinstance(axis, Range)]
        self.search = search or ("random" if ranges else "grid")
        self.seed = seed
        check_choice("--search", self.search, SEARCHES)
        require(0 <= seed < 2**31, "--seed", "0 to 2**31 - 1", seed)
        if self.search == "grid":
            require(not ranges, "--search", "random or optuna, as there is a range", "grid")
            size = math.prod(self._sizes())
            trials = size if trials is None else min(trials, size)
        elif trials is None:
            raise UsageError(f"A {self.search} search needs a budget: give --trials=N.")
        elif self.search == "random" and not ranges:
            trials = min(trials, math.prod(self._sizes()))
        require(1 <= trials <= MAX_TRIALS, "--trials", f"1 to {MAX_TRIALS:,}", trials)
        self.trials = trials

    def values(self, trial: int, losses: Sequence[tuple[Values, float]] = ()) -> Values:
        """A trial's values. Only Optuna uses the `losses` of other trials."""
        if self.search == "optuna" and len(losses) >= _RANDOM_TRIALS:
            return self._suggested(trial, losses)
        sizes = self._sizes()
        if len(sizes) == len(self.axes) and self.search != "optuna":
            point = trial if self.search == "grid" else self._shuffled[trial]
            places = [point // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes)]
            shares = [(place + 0.5) / size for place, size in zip(places, sizes, strict=True)]
        else:
            bits = np.random.PCG64([self.seed, trial]).random_raw(len(self.axes))
            shares = ((bits >> 11) / 2**53).tolist()
        return {
            key: axis.at(share) if isinstance(axis, Range) else axis[int(share * len(axis))]
            for (key, axis), share in zip(self.axes.items(), shares, strict=True)
        }

    @functools.cached_property
    def _shuffled(self) -> list[int]:
        """Random points of the grid, without replacement."""
        bits = np.random.PCG64(self.seed)
        size = math.prod(self._sizes())
        drawn: dict[int, None] = {}
        while len(drawn) < self.trials:
            drawn[int(bits.random_raw()) % size] = None
        return list(drawn)

    def _sizes(self) -> list[int]:
        return [len(axis) for axis in self.axes.values() if isinstance(axis, list)]

    def _suggested(self, trial: int, losses: Sequence[tuple[Values, float]]) -> Values:
        """Rebuilds the study from the trials' results each time, so Optuna needs no storage."""
        optuna = import_extra("optuna", "optuna")
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        kinds = optuna.distributions
        parsers = {}
        distributions = {}
        for key, axis in self.axes.items():
            if isinstance(axis, Range):
                kind = kinds.IntDistribution if axis.is_whole else kinds.FloatDistribution
                parsers[key] = int if axis.is_whole else float
                distributions[key] = kind(axis.low, axis.high, log=axis.log)
            else:
                distributions[key] = kinds.CategoricalDistribution(axis)
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=0, seed=(self.seed * MAX_TRIALS + trial) % 2**32
        )
        study = optuna.create_study(sampler=sampler)
        for values, loss in losses:
            params = {key: parsers.get(key, str)(text) for key, text in values.items()}
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=distributions, value=loss)
            )
        asked = study.ask(distributions).params
        return {
            key: axis.text(asked[key]) if isinstance(axis, Range) else asked[key]
            for key, axis in self.axes.items()
        }


def _axis(key: str, text: str, kind: type | None) -> list[str] | Range:
    match = _RANGE.fullmatch(text)
    if not match:
        choices = [item.strip() for item in _ITEM.findall(text)]
        if not choices or any(re.match(rf"{_NUMBER}\.\.", choice) for choice in choices):
            raise UsageError(f"--over={key}: expected A,B,C or LOW..HIGH[:log], got {text!r}.")
        return list(dict.fromkeys(choices))
    low = float(match[1])
    high = float(match[2])
    log = bool(match[3])
    require(low < high < math.inf, f"--over={key}", "a lower and then a higher number", text)
    require(low > 0 or not log, f"--over={key}", "a range above 0, with :log", text)
    looks_whole = not set(match[1] + match[2]) & set(".eE")
    is_whole = kind is int or (looks_whole and kind is not float)
    if is_whole:
        require(low % 1 == high % 1 == 0, f"--over={key}", "whole numbers", text)
    return Range(int(low), int(high), log, True) if is_whole else Range(low, high, log, False)
