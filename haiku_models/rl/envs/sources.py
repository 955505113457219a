"""Finding the environment that `env.name` names. Workers use this, so it imports no JAX."""

import contextlib
import dataclasses
import difflib
import functools
import importlib
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from haiku_models import findings
from haiku_models.config import env_names, loading
from haiku_models.config import kwargs as env_kwargs
from haiku_models.errors import UsageError, import_extra, listing, require, suggestion
from haiku_models.rl.envs import atari, simulators, user_files, watchdog

logger = findings.logger(__name__)

ATARI = re.compile(r"ALE/.*|\w+NoFrameskip-v\d")
_ATARI_STACK = 4

T = TypeVar("T")


@dataclasses.dataclass
class Source:
    """An environment's name and keyword arguments, from which to make copies.

    Attributes:
      max_steps: where the code that steps the environment is to truncate episodes.
      atari: whether to add Atari's usual preprocessing.
      timeout: the seconds that any one call of the environment may take.
      ignored: the parts of an observation to leave out.
      takes_turns: of a PettingZoo game. Making the first copy finds this, and the others follow.
    """

    name: str
    kwargs: Mapping[str, Any]
    max_steps: int | None = None
    atari: bool = False
    timeout: float = watchdog.DEFAULT_SECONDS
    ignored: Sequence[str] = ()
    takes_turns: bool | None = None

    @classmethod
    def from_config(cls, env: Any) -> Self:
        """Reads a config's `env` section. Modules that were edited will be imported anew."""
        user_files.forget_if_edited(env.name)
        timeout = env.get("timeout")
        require(timeout is None or timeout > 0, "env.timeout", "seconds above 0, or inf", timeout)
        seconds = timeout or watchdog.DEFAULT_SECONDS
        settings = env.max_steps, bool(env.get("atari")), seconds, listed(env.get("ignore"))
        return cls(env.name, env_kwargs.exact(env), *settings)

    @property
    def file(self) -> Path | None:
        """The user's file that defines the environment, if any."""
        where = self.name.rpartition(":")[0]
        return Path(where).expanduser().resolve() if where.endswith(".py") else None

    @property
    def module(self) -> str:
        """The module that the name imports, or "" if it names none."""
        return "" if self.file else (env_names.code_in(self.name) or "").rpartition(":")[0]

    @property
    def names_code(self) -> bool:
        """Whether the name holds a file or a module, and not only an id."""
        return env_names.code_in(self.name) is not None

    def found_by(self, find_file: Callable[[str], str]) -> Self:
        """Returns a copy in which any file or module of the name has gone through `find_file`."""
        reference = env_names.code_in(self.name)
        if reference is None:
            return self
        found = find_file(reference)  # An untrusted module is refused. Only a file is renamed.
        return dataclasses.replace(self, name=self.name.replace(reference, found))

    def make(self, **more: Any) -> Any:
        """Returns a Gymnasium environment, or a pair of a gymnax-style one and its parameters.

        Any of the `more` arguments that the environment does not take are dropped.
        """
        return self.limited("its constructor", self._make, more)

    def limited(self, method: str, function: Callable[..., T], *args: Any) -> T:
        """Calls `function`, which stands for a `method` of the environment, within the timeout."""
        return watchdog.limited(self.name, method, self.timeout, function, *args)

    def close(self, environment: Any) -> None:
        """Closes a Gymnasium environment. One that hangs in closing is left as it is."""
        with contextlib.suppress(watchdog.EnvironmentLost):
            self.limited(watchdog.CLOSING, environment.close)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the cached factory: a worker loads the user's file itself."""
        return Source, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def _make(self, more: Mapping[str, Any]) -> Any:
        gymnasium = import_extra("gymnasium", "rl")
        if self.name.startswith(env_names.HOSTED) or ATARI.fullmatch(self.name):
            defaults = {"frameskip": 1} if self.atari else {}
            return self._wrapped(self._registered(gymnasium, {**defaults, **self.kwargs, **more}))
        library, _, env_id = self.name.partition(":")
        if library in env_names.SIMULATORS and not self.names_code:
            made = simulators.make(library, env_id, self.kwargs)
            return made, made.default_params
        factory = self._factory
        if hasattr(factory, "default_params"):  # The constructor and the params share the kwargs.
            accepted = _constructor_arguments(factory)
            arguments = {key: value for key, value in self.kwargs.items() if key in accepted}
            made = self._call(factory, arguments)
            rest = {key: value for key, value in self.kwargs.items() if key not in arguments}
            return made, self._parameters(made.default_params, rest)
        taken = inspect.signature(factory).parameters
        takes_all = any(argument.kind is argument.VAR_KEYWORD for argument in taken.values())
        more = {key: value for key, value in more.items() if takes_all or key in taken}
        made = self._call(factory, {**self.kwargs, **more})
        if any(cls.__module__ == "pettingzoo.utils.env" for cls in type(made).__mro__):
            from haiku_models.rl.envs import pettingzoo  # needs the pettingzoo extra

            if self.takes_turns is None:
                self.takes_turns = pettingzoo.takes_turns(made, self.ignored)
            return pettingzoo.adapted(made, self.ignored, self.takes_turns)
        if isinstance(made, gymnasium.Env):
            return self._wrapped(made)
        if isinstance(made, tuple) and len(made) == 2:
            return made
        made = simulators.adapted(made) or made
        if hasattr(made, "default_params"):
            return made, made.default_params
        raise UsageError(
            f"env.name: expected {self.name} to give one gymnasium.Env, or one environment of "
            f"gymnax, Brax, Playground, Jumanji, pgx or PettingZoo; got a {type(made).__name__}. "
            "The harness makes the copies itself."
        )

    @functools.cached_property
    def _factory(self) -> Any:
        if self.name.startswith(env_names.GAMES):
            return self._game_factory()
        return self._load_users() if self.names_code else self._gymnax_factory()

    def _game_factory(self) -> Any:
        """A module's `parallel_env`, or else its `env`."""
        import_extra("pettingzoo", "pettingzoo")
        _search_working_folder()
        try:
            with warnings.catch_warnings():  # PettingZoo would have its registry used instead.
                warnings.simplefilter("ignore", DeprecationWarning)
                module = importlib.import_module(self.module)
            return getattr(module, "parallel_env", None) or module.env
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(
                "env.name: expected pettingzoo:MODULE, with a function parallel_env or env, as in "
                f"pettingzoo:pettingzoo.classic.tictactoe_v3; got {self.name} ({error})."
            ) from error

    def _wrapped(self, environment: Any) -> Any:
        """Drops the `ignored` parts, and adds any Atari preprocessing.

        The preprocessing is that of Mnih et al. (2015), for a game that skips no frames: up to 30
        no-ops, 4 frames a step, 84 by 84 in grey, 4 such frames stacked, and rewards clipped to -1
        to 1. A lost life ends no episode, as Machado et al. (2018) advise.
        """
        if self.ignored:  # Only the parts that the space has are read.
            from haiku_models.rl.envs.containers import without  # needs the rl extra

            space = without(environment.observation_space, self.ignored)
            environment = import_extra("gymnasium.wrappers", "rl").TransformObservation(
                environment, lambda observation: observation, space
            )
        is_game = hasattr(environment.unwrapped, "ale")
        if is_game:
            atari.keep_rom(environment.unwrapped)
        if not self.atari:
            return environment
        if not is_game:
            raise UsageError(f"env.atari: expected one of ale-py's games, got {self.name}.")
        try:
            import_extra("cv2", "atari")
            wrappers = import_extra("gymnasium.wrappers", "rl")
            preprocessed = wrappers.AtariPreprocessing(environment)
            stacked = wrappers.FrameStackObservation(preprocessed, _ATARI_STACK)
            return wrappers.ClipReward(stacked, -1, 1)
        except ValueError as error:
            raise UsageError(f"env.atari: {error}") from error

    def _registered(self, gymnasium: Any, kwargs: Mapping[str, Any]) -> Any:
        env_id = self.name.removeprefix(env_names.HOSTED)
        _import_simulator(env_id.rpartition(":")[2])
        if ":" not in env_id and env_id not in gymnasium.registry:
            raise self._unknown(env_id, [])
        if ":" in env_id:
            _search_working_folder()
        try:
            with warnings.catch_warnings():  # That a newer version exists is no news to the user.
                warnings.filterwarnings("ignore", ".*is out of date", DeprecationWarning)
                return gymnasium.make(env_id, **kwargs)
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            cause = str(error).partition(" was raised from")[0]
            raise UsageError(f"env.name: {self.name} could not be made: {cause}") from error

    def _gymnax_factory(self) -> Any:
        gymnax = import_extra("gymnax", "rl")
        if self.name not in gymnax.registered_envs:
            raise self._unknown(self.name, list(gymnax.registered_envs))

        def make(**kwargs: Any) -> Any:
            plain, params = gymnax.make(self.name)
            accepted = _constructor_arguments(type(plain))
            if arguments := {key: kwargs.pop(key) for key in list(kwargs) if key in accepted}:
                plain, params = gymnax.make(self.name, **arguments)
            return plain, self._parameters(params, kwargs)

        return make

    def _load_users(self) -> Any:
        names = vars(loading.load_module("env.name", self.name, "NAME"))
        file, _, name = self.name.rpartition(":")
        if not callable(names.get(name)):
            known = [key for key, value in names.items() if callable(value)]
            raise UsageError(
                f"env.name: {file} has no class or function {name!r}. " + suggestion(name, known)
            )
        return names[name]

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

    def _unknown(self, env_id: str, compiled: list[str]) -> UsageError:
        hosted = [env_names.HOSTED + key for key in import_extra("gymnasium", "rl").registry]
        known = {key.removeprefix(env_names.HOSTED).casefold(): key for key in [*hosted, *compiled]}
        close = difflib.get_close_matches(env_id.casefold(), known, n=3, cutoff=0.6)
        advice = (
            f"Did you mean {' or '.join(known[key] for key in close)}?"
            if close
            else f"Give a {'gymnax' if compiled else 'Gymnasium'} id, such as "
            f"{listing((compiled or hosted)[:4])}; or gymnasium:ID, brax:NAME and the like, or "
            "FILE.py:CLASS."
        )
        return UsageError(f"env.name: there is no environment {self.name!r}. {advice}")


def listed(text: str | None) -> list[str]:
    """The distinct names between a key's commas."""
    return list(dict.fromkeys(filter(None, map(str.strip, (text or "").split(",")))))


def _search_working_folder() -> None:
    """A module in an environment's name may be the user's."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _constructor_arguments(cls: Any) -> set[str]:
    """The arguments of a constructor, and of its base classes, which may get its **kwargs."""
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
    """Imports the simulator of a Gymnasium id, or names the extra that brings it."""
    if ATARI.fullmatch(name):
        ale = import_extra("ale_py", "atari")  # The import registers the games.
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    spec = import_extra("gymnasium", "rl").registry.get(name)
    where = str(spec and spec.entry_point)
    if where.startswith("gymnasium.envs.box2d"):
        with warnings.catch_warnings():  # Where warnings are errors, this import would crash.
            warnings.simplefilter("ignore", DeprecationWarning)
            import_extra("Box2D", "box2d")
    if where.startswith("gymnasium.envs.mujoco"):
        mujoco = import_extra("mujoco", "mujoco")
        if mujoco.get_mju_user_warning() is None:  # MuJoCo would write a log file here.
            mujoco.set_mju_user_warning(_warn_once)


@functools.cache
def _warn_once(message: str) -> None:
    if "is deprecated" not in message:  # Gymnasium's models are not the user's to mend.
        logger.warning("MuJoCo: %s", message)
