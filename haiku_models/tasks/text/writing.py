"""`haiku-models sample` for a language model.

Axes: B texts, L tokens.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from haiku_models import findings
from haiku_models.data.text.vocabulary import BEGIN, Vocabulary
from haiku_models.errors import require
from haiku_models.nets.text.sampling import Sampler
from haiku_models.runs import predictions
from haiku_models.tasks.text.vocabularies import unknown_note
from haiku_models.training.precision import Precision
from haiku_models.training.state import PyTree
from haiku_models.training.task import SampleRequest

logger = findings.logger(__name__)

MAX_TOKENS = 1_000_000


@dataclasses.dataclass(frozen=True)
class Options:
    """The command's flags for text."""

    length: int
    prompt: str = ""
    graph: str | None = None
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def of(cls, request: SampleRequest, length: int) -> Self:
        """Returns the request's options. `length` is the default length."""
        return cls(**{"length": length, **request.text})

    def __post_init__(self) -> None:
        require(1 <= self.length <= MAX_TOKENS, "--length", f"1 to {MAX_TOKENS:,}", self.length)
        require(0 <= self.temperature < np.inf, "--temperature", "0 or more", self.temperature)
        require(self.top_k is None or self.top_k >= 1, "--top_k", "1 or more", self.top_k)
        top_p = self.top_p
        require(top_p is None or 0 < top_p <= 1, "--top_p", "above 0, up to 1", top_p)


class Writer:
    """Continues a prompt.

    Args:
      forward: the untransformed model.
      params: the model's parameters.
      vocabulary: what the tokens mean.
      precision: the run's precision.
      options: the prompt, and how to draw.
      seed: decides the draws.
      banned: tokens that are never drawn. Unless BEGIN is banned, it ends a text.
    """

    def __init__(
        self,
        forward: Callable[[PyTree, bool], jax.Array],
        params: PyTree,
        vocabulary: Vocabulary,
        precision: Precision,
        options: Options,
        seed: int,
        banned: Sequence[int],
    ) -> None:
        def model(condition: PyTree, tokens: jax.Array) -> jax.Array:
            given = {} if condition is None else {"condition": condition}
            return forward({"tokens": tokens, **given}, False)

        self._vocabulary = vocabulary
        self._precision = precision
        self._options = options
        self._params = params
        choices: dict[str, Any] = {"top_k": options.top_k, "top_p": options.top_p, "banned": banned}
        self._sampler = Sampler(model, options.temperature, rng=jax.random.key(seed), **choices)
        note = unknown_note(self._vocabulary.unknown(options.prompt))
        if note:
            logger.warning("--prompt: %s.", note)

    def write(self, opening: Sequence[int], conditions: PyTree = None) -> list[str]:
        """Returns B texts for `conditions` [B, ...], or else one. `opening` is fed, not shown."""
        options = self._options
        given = [*opening, *self._vocabulary.encode(options.prompt)]
        rows = 1 if conditions is None else len(jax.tree.leaves(conditions)[0])
        x = np.tile([*given, *[-1] * options.length], (rows, 1))
        with self._precision.scope():
            params = self._precision.policy.cast_to_compute(self._params)
            drawn = np.array(self._sampler.fill(params, x, conditions))[:, len(given) :]
        return [_continued(self._vocabulary, options.prompt, row.tolist()) for row in drawn]


def save_or_return(text: str, output: str | None) -> str:
    """Returns what to print: the text, or where it was saved."""
    if output is None:
        return text
    with predictions.destination(output) as file:
        file.write(text + "\n")
    return f"Wrote {output}."


def _continued(vocabulary: Vocabulary, prompt: str, tokens: list[int]) -> str:
    """The prompt as it was typed, and then what the tokenizer would put after it."""
    before = list(vocabulary.split(prompt))
    after = vocabulary.pieces_of(tokens[: tokens.index(BEGIN) if BEGIN in tokens else None])
    shown, whole = (vocabulary.tokenizer.join(pieces) for pieces in (before, before + after))
    if not whole.startswith(shown):
        return whole
    rest = whole.removeprefix(shown)
    if prompt.endswith(" ") and not shown.endswith(" "):
        rest = rest.removeprefix(" ")
    return prompt + rest
