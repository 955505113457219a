"""Finding the environment that `env.name` names. It imports no JAX, as worker processes use it."""

import dataclasses
import difflib
import functools
import inspect
import logging
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from haiku_models.config import loading
from haiku_models.errors import UsageError, import_extra, listing, suggestion
from haiku_models.rl.envs import wrappers

HOST_PREFIX = "gymnasium:"

logger = logging.getLogger(__name__)

ATARI = re.compile(r"ALE/.*|\w+NoFrameskip-v\d")


@dataclasses.dataclass(frozen=True)
class Source:
    """An environment's name and keyword arguments, from which to make any number of it.

    Attributes:
      max_steps: where to truncate episodes, which is left to whatever steps it.
      atari: whether to give it Atari's usual preprocessing.
    """

    name: str
    kwargs: Mapping[str, Any]
    max_steps: int | None = None
    atari: bool = False

    @property
    def file(self) -> Path | None:
        """The user's file that defines it, if one does."""
        where = self.name.rpartition(":")[0]
        return Path(where).expanduser().resolve() if where.endswith(".py") else None

    @property
    def names_code(self) -> bool:
        """Whether its name has a file or a module in it, and not only an id."""
        return ":" in self.name.removeprefix(HOST_PREFIX)

    def found_by(self, find_file: Callable[[str], str]) -> Self:
        """A copy whose code, if it names any of the user's, is where `find_file` says it is."""
        if not self.names_code:
            return self
        reference = self.name.removeprefix(HOST_PREFIX)
        return dataclasses.replace(self, name=self.name.replace(reference, find_file(reference)))

    def make(self, **more: Any) -> Any:
        """Returns a Gymnasium environment, or a pair of a gymnax-style one and its parameters.

        Of `more` arguments, it gets those that it takes.
        """
        gymnasium = import_extra("gymnasium", "rl")
        if self.name.startswith(HOST_PREFIX) or ATARI.fullmatch(self.name):
            own = {"frameskip": 1} if self.atari else {}
            return self._wrapped(self._registered(gymnasium, {**own, **self.kwargs, **more}))
        factory = self._factory
        if hasattr(factory, "default_params"):  # Its constructor takes some, its parameters others.
            own = {key: value for key, value in self.kwargs.items() if key in _named(factory)}
            made = self._call(factory, own)
            rest = {key: value for key, value in self.kwargs.items() if key not in own}
            return made, self._parameters(made.default_params, rest)
        taken = inspect.signature(factory).parameters
        takes_all = any(argument.kind is argument.VAR_KEYWORD for argument in taken.values())
        more = {key: value for key, value in more.items() if takes_all or key in taken}
        made = self._call(factory, {**self.kwargs, **more})
        if isinstance(made, gymnasium.Env):
            return self._wrapped(made)
        if isinstance(made, tuple) and len(made) == 2:
            return made
        if hasattr(made, "default_params"):
            return made, made.default_params
        raise UsageError(
            f"env.name: expected {self.name} to give one gymnasium.Env or one gymnax-style "
            f"environment, got a {type(made).__name__}. The harness makes the copies itself."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker loads the file itself."""
        return Source, (self.name, self.kwargs, self.max_steps, self.atari)

    @functools.cached_property
    def _factory(self) -> Any:
        return self._users() if ":" in self.name or self.name.endswith(".py") else self._gymnax()

    def _wrapped(self, environment: Any) -> Any:
        if not self.atari:
            return environment
        if not hasattr(environment.unwrapped, "ale"):
            raise UsageError(f"env.atari: expected one of ale-py's games, got {self.name}.")
        try:
            return wrappers.for_atari(environment)
        except ValueError as error:
            raise UsageError(f"env.atari: {error}") from error

    def _registered(self, gymnasium: Any, kwargs: Mapping[str, Any]) -> Any:
        wanted = self.name.removeprefix(HOST_PREFIX)
        _import_simulator(wanted.rpartition(":")[2])
        if ":" not in wanted and wanted not in gymnasium.registry:
            raise self._unknown(wanted, [])
        if ":" in wanted and str(Path.cwd()) not in sys.path:  # Its module may be the user's own.
            sys.path.append(str(Path.cwd()))
        try:
            with warnings.catch_warnings():  # That a newer version exists is no news to the user.
                warnings.filterwarnings("ignore", ".*is out of date", DeprecationWarning)
                return gymnasium.make(wanted, **kwargs)
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            cause = str(error).partition(" was raised from")[0]
            raise UsageError(f"env.name: {self.name} could not be made: {cause}") from error

    def _gymnax(self) -> Any:
        gymnax = import_extra("gymnax", "rl")
        if self.name not in gymnax.registered_envs:
            raise self._unknown(self.name, list(gymnax.registered_envs))

        def make(**kwargs: Any) -> Any:
            plain, params = gymnax.make(self.name)
            own = _named(type(plain))
            if arguments := {key: kwargs.pop(key) for key in list(kwargs) if key in own}:
                plain, params = gymnax.make(self.name, **arguments)
            return plain, self._parameters(params, kwargs)

        return make

    def _users(self) -> Any:
        names = vars(loading.load_module("env.name", self.name, "NAME"))
        where, _, wanted = self.name.rpartition(":")
        if not callable(names.get(wanted)):
            known = [key for key, value in names.items() if callable(value)]
            raise UsageError(
                f"env.name: {where} has no class or function {wanted!r}. "
                + suggestion(wanted, known)
            )
        return names[wanted]

    def _call(self, factory: Any, kwargs: Mapping[str, Any]) -> Any:
        try:
            return factory(**kwargs)
        except UsageError:
            raise
        except Exception as error:
            if isinstance(error, TypeError) and "argument" in str(error):
                raise UsageError(f"env.kwargs: do not fit {self.name}: {error}.") from error
            if self.file is not None:
                raise loading.error_in_file(self.file, error) from error
            raise

    def _parameters(self, params: Any, changes: Mapping[str, Any]) -> Any:
        for key in changes:
            if key not in _fields(params):
                raise UsageError(
                    f"env.kwargs: {self.name} has no argument or parameter {key!r}. "
                    + suggestion(key, _fields(params))
                )
        if not changes:
            return params
        if dataclasses.is_dataclass(params):
            return dataclasses.replace(params, **changes)  # type: ignore[type-var]
        return params._replace(**changes)

    def _unknown(self, wanted: str, compiled: list[str]) -> UsageError:
        hosted = [HOST_PREFIX + key for key in import_extra("gymnasium", "rl").registry]
        known = {key.removeprefix(HOST_PREFIX).casefold(): key for key in [*hosted, *compiled]}
        close = difflib.get_close_matches(wanted.casefold(), known, n=3, cutoff=0.6)
        advice = (
            f"Did you mean {' or '.join(known[key] for key in close)}?"
            if close
            else f"Give a {'gymnax' if compiled else 'Gymnasium'} id, such as "
            f"{listing((compiled or hosted)[:4])}; or gymnasium:ID, or FILE.py:CLASS."
        )
        return UsageError(f"env.name: there is no environment {self.name!r}. {advice}")


def _named(cls: Any) -> set[str]:
    """The arguments of a constructor, and of those to which it may pass its **kwargs on."""
    constructors = (vars(base).get("__init__") for base in getattr(cls, "__mro__", ()))
    found = (
        inspect.signature(init).parameters for init in constructors if inspect.isfunction(init)
    )
    return {name for names in found for name in names}


def _fields(params: Any) -> list[str]:
    if dataclasses.is_dataclass(params):
        return [field.name for field in dataclasses.fields(params)]
    return list(getattr(params, "_fields", ()))


def _import_simulator(name: str) -> None:
    """Imports the one for a Gymnasium id, or names the extra that brings it."""
    if ATARI.fullmatch(name):
        ale = import_extra("ale_py", "atari")  # That registers its games.
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    spec = import_extra("gymnasium", "rl").registry.get(name)
    where = str(spec and spec.entry_point)
    if where.startswith("gymnasium.envs.box2d"):
        with warnings.catch_warnings():  # Where warnings are errors, its import crashes on one.
            warnings.simplefilter("ignore", DeprecationWarning)
            import_extra("Box2D", "box2d")
    if where.startswith("gymnasium.envs.mujoco"):
        mujoco = import_extra("mujoco", "mujoco")
        if mujoco.get_mju_user_warning() is None:  # It would write a log into the current folder.
            mujoco.set_mju_user_warning(_warn_once)


@functools.cache
def _warn_once(message: str) -> None:
    if "is deprecated" not in message:  # Gymnasium's own models are not the user's to mend.
        logger.warning("MuJoCo: %s", message)
