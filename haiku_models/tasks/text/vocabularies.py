"""What every task on text does with its vocabulary."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from haiku_models.data.text.spec import TextSpec
from haiku_models.data.text.vocabulary import Vocabulary
from haiku_models.errors import listing

MEANING = "Token 2 is unknown, and 3 + K is piece K of the vocabulary in preprocessing.json."


def fit_vocabulary(spec: TextSpec, texts: Iterable[str]) -> dict[str, Any]:
    """Returns, as JSON, a vocabulary for these training texts."""
    return Vocabulary.empty(spec).fit_texts(texts, spec.min_count, spec.max_vocabulary).to_json()


def fingerprints(vocabulary: Mapping[str, Any]) -> dict[str, str]:
    """Hashes the tokenizer's file, if a vocabulary's JSON has one."""
    definition = vocabulary["definition"]
    return {"data.tokenizer": hashlib.sha256(definition.encode()).hexdigest()} if definition else {}


def unknown_note(pieces: list[str]) -> str:
    """Lists an input's pieces that are not in the vocabulary."""
    return f"not in the vocabulary: {listing([repr(p[:30]) for p in pieces], 5)}" if pieces else ""
