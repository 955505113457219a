"""Numbering a tokenizer's pieces by falling frequency, as an adaptive softmax needs."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from haiku_models.data.text import reading, tokenizing
from haiku_models.data.text.spec import TextSpec
from haiku_models.data.text.tokenizing import UNKNOWN_PIECE, Tokenizer

PADDING, BEGIN, UNKNOWN = RESERVED = range(3)


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Tokens 0 to 2 are `RESERVED`, and the `pieces` follow them."""

    tokenizer: Tokenizer
    lowercase: bool = False
    pieces: Sequence[str] = ()

    @classmethod
    def empty(cls, spec: TextSpec) -> Self:
        """Returns an unfitted vocabulary, which can already `split`."""
        return cls(tokenizing.named(spec.tokenizer), spec.lowercase)

    def fit(self, counts: Mapping[str, int], min_count: int | None, most: int) -> Self:
        """Keeps a tokenizer file's pieces, or else the `most` frequent of the training part.

        Words that occur once are left out by default, so that a model learns how likely an unknown
        word is, unless the text already marks unknown words with <unk>.
        """
        if min_count is None:
            is_words = isinstance(self.tokenizer, tokenizing.Words)
            min_count = 2 if is_words and not counts.get(UNKNOWN_PIECE) else 1
        kept = self.tokenizer.pieces or [
            piece for piece, n in counts.items() if n >= min_count and piece != UNKNOWN_PIECE
        ]
        ranked = sorted(kept, key=lambda piece: (-counts.get(piece, 0), piece))
        limit = None if self.tokenizer.pieces else most - len(RESERVED)
        return dataclasses.replace(self, pieces=ranked[:limit])

    def fit_texts(self, texts: Iterable[str], min_count: int | None, most: int) -> Self:
        """As `fit`, on the training texts themselves."""
        pieces = itertools.chain.from_iterable(map(self.split, texts))
        return self.fit(collections.Counter(pieces), min_count, most)

    @property
    def size(self) -> int:
        """How many tokens there are."""
        return len(RESERVED) + len(self.pieces)

    def split(self, text: str) -> Sequence[str]:
        """Returns the pieces of `text`."""
        text = reading.normalised(text)
        return self.tokenizer.split(text.lower() if self.lowercase else text)

    def number(self, pieces: Sequence[str]) -> np.ndarray:
        """Returns the tokens [N] of N pieces."""
        return np.array([self._tokens.get(piece, UNKNOWN) for piece in pieces], np.int32)

    def encode(self, text: str) -> np.ndarray:
        """Returns the tokens [N] of `text`."""
        return self.number(self.split(text))

    def unknown(self, text: str) -> list[str]:
        """Returns each piece of `text` that is not in the vocabulary, once."""
        lacking = (p for p in self.split(text) if p not in self._tokens and p != UNKNOWN_PIECE)
        return list(dict.fromkeys(lacking))

    def pieces_of(self, tokens: Iterable[int]) -> list[str]:
        """The inverse of `number`."""
        return [self.pieces[t - len(RESERVED)] if t > UNKNOWN else UNKNOWN_PIECE for t in tokens]

    def to_json(self) -> dict[str, Any]:
        """Returns all that `from_json` needs, a tokenizer's file included."""
        tokenizer_keys = {"tokenizer": self.tokenizer.name, "definition": self.tokenizer.definition}
        return tokenizer_keys | {"lowercase": self.lowercase, "pieces": list(self.pieces)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `to_json`."""
        return cls(tokenizing.restored(stored), stored["lowercase"], stored["pieces"])

    @functools.cached_property
    def _tokens(self) -> dict[str, int]:
        return {piece: token for token, piece in enumerate(self.pieces, len(RESERVED))}
