"""A case: a model, example inputs and the properties it declares, for the battery to check."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from haiku_models.errors import UsageError

Axes = Any
"""As `jax.vmap`'s `in_axes`: an axis, None for an array without it, or a tree of such axes."""


@dataclasses.dataclass(frozen=True)
class Padding:
    """Padding affects no real output, state or gradient.

    Attributes:
      padded: the case's inputs again, with more padding at the end of any axes, or with other
        values in the padding. Fill it with something other than zeros.
      real: if the case's outputs have padding, masks over their leading axes that are true
        where an entry is real: one for all outputs, or a tree of them.
    """

    padded: Sequence[Any]
    real: Any = None


@dataclasses.dataclass(frozen=True)
class Causality:
    """No output depends on an input that comes later.

    Attributes:
      axis: the inputs' time axis.
      output_axis: the outputs' time axis.
      streams: the model's state is a memory, so that giving it the sequence in pieces, one call
        after another, changes no output. The memory must be able to hold the whole sequence.
    """

    axis: Axes = 1
    output_axis: Axes = 1
    streams: bool = False


@dataclasses.dataclass(frozen=True)
class Permutation:
    """Reordering a set's members reorders the outputs likewise, or leaves them as they are.

    Attributes:
      axis: the inputs' axis of members.
      output_axis: the outputs' axis of members; None for an output that must not change.
      relabel: for inputs that refer to members, as edges do to nodes. It takes `order`, in which
        new member i is old member `order[i]`, then the inputs as reordered along `axis`, and
        returns the inputs with their indices updated.
    """

    axis: Axes = 1
    output_axis: Axes = None
    relabel: Callable[..., Sequence[Any]] | None = None


@dataclasses.dataclass(frozen=True)
class Case:
    """What the battery checks.

    Attributes:
      forward: an untransformed Haiku function.
      inputs: its arguments. Arrays are traced, at any depth; all else, such as `is_training`, is
        passed as it is.
      batch_axis: the inputs' batch axis.
      batch_independence: no row of the output depends on another row of the input.
      data_parallel: splitting the batch over devices changes no output, state or gradient.
      axis_name: the device axis that the model's collectives name. It implies `data_parallel`.
      padding: see `Padding`.
      causality: see `Causality`.
      permutation: see `Permutation`.
      updates_state: if True, a call changes every entry of the state; if False, none.
      stochastic: if True, a different key gives a different output; if False, the same output.
      strict: whether notes count as faults; or the properties for which they do.
      skip: the reason for each property that the model is not meant to have.
    """

    forward: Callable[..., Any]
    inputs: Sequence[Any]
    _: dataclasses.KW_ONLY
    batch_axis: Axes = 0
    batch_independence: bool = False
    data_parallel: bool = False
    axis_name: str | None = None
    padding: Padding | None = None
    causality: Causality | None = None
    permutation: Permutation | None = None
    updates_state: bool | None = None
    stochastic: bool | None = None
    strict: bool | Collection[str] = False
    skip: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.forward) or isinstance(self.forward, type):
            raise UsageError(
                f"forward: expected an untransformed Haiku function, such as `lambda x: "
                f"MyModule()(x)`, got {_kind(self.forward)}. The battery transforms it itself."
            )
        _check_arguments("inputs", self.inputs)
        for kind in (Padding, Causality, Permutation):
            name = kind.__name__.lower()
            if not isinstance(value := getattr(self, name), kind | None):
                raise UsageError(f"{name}: expected battery.{kind.__name__}(...), got {value!r}.")
        if self.padding:
            _check_arguments("padding.padded", self.padding.padded)
        if isinstance(self.strict, str) or not isinstance(self.strict, bool | Collection):
            raise UsageError(
                "strict: expected True, False or a list of properties, as in ['dtypes'], got "
                f"{self.strict!r}."
            )
        if not isinstance(self.skip, Mapping) or not all(self.skip.values()):
            raise UsageError(
                f"skip: expected a reason for each property, as in {{'dtypes': 'it needs "
                f"float32'}}, got {self.skip!r}."
            )


def _check_arguments(name: str, arguments: object) -> None:
    if type(arguments) not in (tuple, list):  # A named tuple, such as a graph, is one argument.
        raise UsageError(
            f"{name}: expected a tuple of the function's arguments, got {_kind(arguments)}. "
            "Write a single argument as `(x,)`."
        )


def _kind(value: object) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__}"
    return f"a value of type {type(value).__name__}"
