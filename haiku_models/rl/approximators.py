"""Value functions and policies over Haiku functions, with the interface of coax.

An approximator holds parameters, for use by hand on one observation at a time. The algorithms use
only its `init` and `apply`, which are pure and batched.

Axes: B batch, n discrete actions.
"""

import abc
import copy
import functools
import inspect
import secrets
from collections.abc import Callable
from typing import Any, ClassVar, Self

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.rl import critics, distributions
from haiku_models.rl.envs import spaces
from haiku_models.rl.envs.containers import gym_spaces, parts
from haiku_models.training.state import PyTree

_TRIAL_BATCH = 3  # With one row, [B] against [1] or [B, 1] against [1, n] could go unnoticed.


class Approximator(abc.ABC):
    """What the value functions and `Policy` share.

    Args:
      func: an untransformed Haiku function. It gets preprocessed batches: one-hot for a Discrete,
        a list of one-hots for a MultiDiscrete, and floats, clipped to their bounds, for the rest.
      observation_space: a Gymnasium space, or an environment that has both spaces.
      action_space: a Gymnasium space, for `Q` and `Policy`.
      random_seed: decides the parameters and all sampling; by default, a random seed.

    Raises:
      TypeError: for an invalid space, a wrong signature, or an output of the wrong form.
    """

    SIGNATURES: ClassVar[tuple[tuple[str, ...], ...]] = (("S", "is_training"),)
    NEEDS_ACTIONS: ClassVar[bool] = True

    def __init__(
        self,
        func: Callable[..., Any],
        observation_space: Any,
        action_space: Any = None,
        random_seed: int | None = None,
    ) -> None:
        if hasattr(observation_space, "observation_space"):
            environment = observation_space
            observation_space = environment.observation_space
            action_space = environment.action_space if action_space is None else action_space
        _require_space("observation_space", observation_space)
        if self.NEEDS_ACTIONS or action_space is not None:
            _require_space("action_space", action_space)
        self.observation_space = observation_space
        self.action_space = action_space
        self.random_seed = secrets.randbits(31) if random_seed is None else random_seed
        self._draws = 0

        self._signature = tuple(inspect.signature(func).parameters) if callable(func) else ()
        if self._signature not in self.SIGNATURES:
            expected = " or ".join(f"func({', '.join(names)})" for names in self.SIGNATURES)
            got = f"func({', '.join(self._signature)})" if callable(func) else type(func).__name__
            raise TypeError(f"{type(self).__name__}: expected {expected}, got {got}.")
        self._transformed = hk.transform_with_state(func)
        self._compiled = jax.jit(self.apply, static_argnames="is_training")

        def trial(key: jax.Array) -> Any:
            return self.apply(*self.init(key), key, *self._blanks(), is_training=True)[0]

        self._check_output(jax.eval_shape(trial, jax.random.key(0)))

    # Pure.

    def init(self, key: jax.Array, rows: int = _TRIAL_BATCH) -> tuple[PyTree, PyTree]:
        """Returns new parameters and function state, made on a batch of `rows` zeros."""
        return self._transformed.init(key, *self._preprocessed(*self._blanks(rows)), True)

    def apply(
        self, params: PyTree, state: PyTree, key: Any, *batches: Any, is_training: bool = False
    ) -> tuple[Any, PyTree]:
        """Runs the function on observations [B, ...], and on actions too if it takes them."""
        inputs = self._preprocessed(*batches)
        return self._transformed.apply(params, state, key, *inputs, is_training)

    # With the parameters that this object holds.

    @property
    def params(self) -> PyTree:
        """The parameters. New parameters must have the same structure and shapes."""
        return self._variables[0]

    @params.setter
    def params(self, new: PyTree) -> None:
        self._variables = _like("params", self.params, new), self.function_state

    @property
    def function_state(self) -> PyTree:
        """The Haiku state. A new state must have the same structure and shapes."""
        return self._variables[1]

    @function_state.setter
    def function_state(self, new: PyTree) -> None:
        self._variables = self.params, _like("function_state", self.function_state, new)

    def copy(self) -> Self:
        """Returns a copy whose parameters change independently, as a target network's do."""
        duplicate = copy.copy(self)
        duplicate._variables = jax.tree.map(lambda leaf: leaf, self._variables)
        return duplicate

    def soft_update(self, other: Self, tau: float) -> None:
        """Moves parameters and state a share `tau` of the way to `other`'s; 1 copies them."""
        if not isinstance(other, type(self)):
            raise TypeError(f"other: expected a {type(self).__name__}, got {type(other).__name__}.")
        if not 0 <= tau <= 1:
            raise ValueError(f"tau: expected 0 to 1, got {tau}.")
        theirs = _like("other", self._variables, other._variables)
        self._variables = soft_update(self._variables, theirs, tau)

    @functools.cached_property
    def _variables(self) -> tuple[PyTree, PyTree]:
        return jax.jit(self.init)(jax.random.key(self.random_seed))

    def _key(self) -> jax.Array:
        self._draws += 1
        return jax.random.fold_in(jax.random.key(self.random_seed), self._draws)

    def _run(self, *batches: Any) -> Any:
        return self._compiled(*self._variables, self._key(), *batches)[0]

    @property
    def _input_spaces(self) -> list[Any]:
        return [self.observation_space, self.action_space][: len(self._signature) - 1]

    def _blanks(self, rows: int = _TRIAL_BATCH) -> list[Any]:
        return [_batch(space, None, rows) for space in self._input_spaces]

    def _preprocessed(self, *batches: Any) -> list[Any]:
        return [spaces.preprocess(*pair) for pair in zip(self._input_spaces, batches, strict=True)]

    @abc.abstractmethod
    def _check_output(self, output: Any) -> None:
        """Refuses an output of the wrong form."""

    def _require_floats(self, what: str, output: Any, *trailing: int) -> None:
        is_float = hasattr(output, "dtype") and jnp.issubdtype(output.dtype, jnp.floating)
        if not is_float or output.shape != (_TRIAL_BATCH, *trailing):
            got = f"{output.dtype}{list(output.shape)}" if hasattr(output, "dtype") else output
            expected = ", ".join(map(str, ("B", *trailing)))
            advice = " Drop the last axis, with [:, 0]." if is_float and not trailing else ""
            raise TypeError(
                f"{type(self).__name__}: expected func to return {what} as floats [{expected}], "
                f"got {got} for B = {_TRIAL_BATCH}.{advice}"
            )


class V(Approximator):
    """A state's value. `func(S, is_training)` returns [B]."""

    NEEDS_ACTIONS = False

    def __call__(self, s: Any) -> np.ndarray:
        """The value of one observation."""
        return np.asarray(self._run(_batch(self.observation_space, s)))[0]

    def _check_output(self, output: Any) -> None:
        self._require_floats("values", output)


class Q(Approximator):
    """An action's value.

    Of type 1, `func(S, A, is_training)` returns [B]. Of type 2, for a Discrete action space only,
    `func(S, is_training)` returns [B, n].
    """

    SIGNATURES = (("S", "A", "is_training"), ("S", "is_training"))

    @property
    def modeltype(self) -> int:
        """1 or 2."""
        return 1 if "A" in self._signature else 2

    def __call__(self, s: Any, a: Any = None) -> np.ndarray:
        """The value of one action in one observation or, without `a`, of each action: [n]."""
        if a is not None and self.modeltype == 1:
            batches = _batch(self.observation_space, s), _batch(self.action_space, a)
            return np.asarray(self._run(*batches))[0]
        if not isinstance(self.action_space, gym_spaces.Discrete):
            raise ValueError(
                f"q(s) needs a Discrete action space, got {self.action_space}: give a."
            )
        actions = int(self.action_space.start) + np.arange(int(self.action_space.n))
        if self.modeltype == 1:
            return np.asarray(self._run(_batch(self.observation_space, s, len(actions)), actions))
        values = np.asarray(self._run(_batch(self.observation_space, s)))[0]
        return values if a is None else values[_batch(self.action_space, a)[0] - actions[0]]

    def _check_output(self, output: Any) -> None:
        if self.modeltype == 1:
            self._require_floats("values", output)
        elif isinstance(self.action_space, gym_spaces.Discrete):
            self._require_floats("each action's value", output, int(self.action_space.n))
        else:
            raise TypeError(
                f"Q: func(S, is_training) needs a Discrete action space, got {self.action_space}. "
                "Write func(S, A, is_training)."
            )


class CategoricalQ(Approximator):
    """An action's value as a distribution. `func(S, A, is_training)` returns logits [B, atoms].

    `haiku_models.rl.critics` reads them. An agent that has such a critic scales its rewards so that
    the values stay among the atoms.
    """

    SIGNATURES = (("S", "A", "is_training"),)

    def __call__(self, s: Any, a: Any) -> np.ndarray:
        """The mean value of one action in one observation."""
        logits = self._run(_batch(self.observation_space, s), _batch(self.action_space, a))
        return np.asarray(critics.value(logits))[0]

    def _check_output(self, output: Any) -> None:
        shape = getattr(output, "shape", ())
        self._require_floats("logits", output, max(shape[-1], 2) if shape else 2)


class Policy(Approximator):
    """A distribution over actions.

    `func(S, is_training)` returns {"logits": [B, n]} for a Discrete action space, and
    {"mu": [B, ...], "logvar": [B, ...]}, a diagonal normal, for a Box.
    """

    def __call__(self, s: Any, return_logp: bool = False) -> Any:
        """Samples an action, within its bounds. The log-probability is of the unclipped sample."""
        parameters = self._parameters(s)
        shape = next(iter(parameters.values())).shape
        noise = distributions.noise(self._key(), shape, "logits" in parameters)
        actions = distributions.sample(parameters, noise)
        if not return_logp:
            return self._action(actions)
        return self._action(actions), float(distributions.log_probability(parameters, actions)[0])

    def mode(self, s: Any) -> Any:
        """The likeliest action."""
        return self._action(distributions.mode(self._parameters(s)))

    def mean(self, s: Any) -> Any:
        """The mean action, or for a Discrete space the likeliest."""
        return self.mode(s)

    def dist_params(self, s: Any) -> dict[str, np.ndarray]:
        """The distribution's parameters, without a batch axis."""
        return {name: np.asarray(values)[0] for name, values in self._parameters(s).items()}

    def _parameters(self, s: Any) -> distributions.Parameters:
        return self._run(_batch(self.observation_space, s))

    def _action(self, actions: jax.Array) -> Any:
        space = self.action_space
        action = np.asarray(actions)[0]
        if isinstance(space, gym_spaces.Discrete):
            return int(action + space.start)
        return np.clip(action, space.low, space.high).astype(space.dtype)

    def _check_output(self, output: Any) -> None:
        space = self.action_space
        if not isinstance(space, gym_spaces.Discrete | gym_spaces.Box):
            raise TypeError(f"Policy: expected a Discrete or Box action space, got {space}.")
        if isinstance(space, gym_spaces.Discrete):
            shapes: dict[str, tuple[int, ...]] = {"logits": (int(space.n),)}
        else:
            shapes = {"mu": space.shape, "logvar": space.shape}
        if not isinstance(output, dict) or output.keys() != shapes.keys():
            got = sorted(output) if isinstance(output, dict) else "no dict"
            raise TypeError(f"Policy: expected func to return a dict of {list(shapes)}, got {got}.")
        for name, shape in shapes.items():
            self._require_floats(repr(name), output[name], *shape)


def soft_update(target: PyTree, source: PyTree, tau: Any) -> PyTree:
    """Returns (1 - tau) target + tau source. Integers, such as counters, are copied."""

    def move(old: jax.Array, new: jax.Array) -> jax.Array:
        is_float = jnp.issubdtype(old.dtype, jnp.floating)
        return ((1 - tau) * old + tau * new).astype(old.dtype) if is_float else new

    return jax.tree.map(move, target, source)


def _require_space(name: str, space: object) -> None:
    if not isinstance(space, gym_spaces.Space):
        raise TypeError(f"{name}: expected a gymnasium.Space, got {type(space).__name__}.")
    try:
        list(parts(space))
    except ValueError as error:
        raise TypeError(f"{name}: {str(error).partition(': ')[2]}") from error


def _like(name: str, old: PyTree, new: PyTree) -> PyTree:
    forms = [jax.tree.map(lambda leaf: list(np.shape(leaf)), tree) for tree in (old, new)]
    if forms[0] != forms[1]:
        raise TypeError(f"{name}: expected the structure and shapes {forms[0]}, got {forms[1]}.")
    return new


def _batch(space: Any, value: Any, size: int = 1) -> Any:
    """Repeats one value of a space along a new first axis. None stands for a value of zeros."""
    if isinstance(space, gym_spaces.Dict):
        return {k: _batch(part, value and value[k], size) for k, part in space.spaces.items()}
    if isinstance(space, gym_spaces.Tuple):
        return tuple(_batch(part, value and value[i], size) for i, part in enumerate(space.spaces))
    if value is None:
        return np.zeros((size, *space.shape), space.dtype)
    if np.shape(value) != space.shape or (
        isinstance(space, gym_spaces.Discrete) and value not in space
    ):
        raise ValueError(f"Expected one value of {space}, got {value!r}.")
    return np.repeat(np.asarray(value)[None], size, axis=0)
