"""Cutting text into pieces and joining them again: characters, words, or a `tokenizer.json`."""

import functools
import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from haiku_models import stores
from haiku_models.data import decoding
from haiku_models.errors import UsageError, nearest

UNKNOWN_PIECE = "<unk>"
MAX_TOKENIZER_BYTES = 2**27
# Thai, Lao, Myanmar, Khmer, kana and Han are written without spaces.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_NO_SPACE = re.compile(
    rf"(?<=[(\[{{/-]) | (?=[.,;:!?%)\]}}/-])|(?<=[{_UNSPACED}\u3000-\u303f\uff00-\uff65]) "
    rf"| (?=[{_UNSPACED}\u3000-\u303f\uff00-\uff65])"
)


class Tokenizer:
    """Each character is a piece."""

    name = "characters"
    pieces: Sequence[str] = ()
    """Every possible piece, if the tokenizer has a fixed set."""
    definition: str | None = None
    """The content of the tokenizer's file, if it has one."""

    def split(self, text: str) -> Sequence[str]:
        """Returns the pieces of `text`."""
        return text

    def join(self, pieces: Sequence[str]) -> str:
        """Returns text that has these pieces."""
        return "".join(pieces)


class Words(Tokenizer):
    """What stands between spaces is a piece, and so is a line's end."""

    name = "words"

    def split(self, text: str) -> Sequence[str]:
        return re.findall(r"\S+|\n", text)

    def join(self, pieces: Sequence[str]) -> str:
        return re.sub(" ?\n ?", "\n", " ".join(pieces))


class WordsAndMarks(Words):
    """As `Words`, but a mark or a symbol is a piece, and so is a character of Chinese or Thai."""

    name = "words_and_marks"

    def split(self, text: str) -> Sequence[str]:
        return _word_or_mark().findall(text)

    def join(self, pieces: Sequence[str]) -> str:
        return _NO_SPACE.sub("", super().join(pieces))


class FromFile(Tokenizer):
    """A tokenizer of Hugging Face's, without its padding, truncation and special tokens."""

    name = "tokenizer.json"

    def __init__(self, definition: str, source: str) -> None:
        import tokenizers

        try:
            stored = json.loads(definition) | {"padding": None, "truncation": None}
            if stored["model"].get("dropout"):  # Dropout would make the pieces random.
                stored["model"]["dropout"] = None
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(stored))
            # tokenizers 1.0 splits text only with a compiled tokenizer, and 0.x has no such class.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # The library raises plain Exception.
            raise UsageError(
                f"data.tokenizer: {source} is not a Hugging Face tokenizer.json ({error}). "
                "A model's folder has one, and `tokenizer.save_pretrained` writes one."
            ) from error
        self.definition, self._numbers = definition, self._tokenizer.get_vocab()
        self._by_number = {number: piece for piece, number in self._numbers.items()}
        self.pieces = sorted(self._numbers)

    def split(self, text: str) -> Sequence[str]:
        try:  # The form for batches lets other threads run.
            (found,) = self._tokenizer.encode_batch([text], add_special_tokens=False)
        except Exception as error:
            raise UsageError(f"data.tokenizer: cannot cut {text[:30]!r}: {error}.") from error
        return [self._by_number[number] for number in found.ids]

    def join(self, pieces: Sequence[str]) -> str:
        numbers = [self._numbers[piece] for piece in pieces if piece in self._numbers]
        return self._tokenizer.decode(numbers, skip_special_tokens=False)


BUILT_IN = {kind.name: kind for kind in (Tokenizer, Words, WordsAndMarks)}


def named(name: str) -> Tokenizer:
    """Returns what `data.tokenizer` names: a built-in tokenizer, a file, or a model's folder."""
    if name in BUILT_IN:
        return BUILT_IN[name]()
    file = stores.local(name)
    file = file / FromFile.name if file.is_dir() else file
    if not file.is_file():
        close = nearest(name, BUILT_IN)
        raise UsageError(
            f"data.tokenizer: expected {', '.join(BUILT_IN)} or a tokenizer.json, but there is no "
            f"file {file}." + (f" Did you mean {close!r}?" if close else "")
        )
    with decoding.explained(str(file)), file.open("rb") as opened:
        content = opened.read(MAX_TOKENIZER_BYTES + 1)
    if len(content) > MAX_TOKENIZER_BYTES:
        raise UsageError(f"data.tokenizer: {file} is over 128 MiB, the limit for a tokenizer.")
    return FromFile(content.decode("utf-8-sig", "replace").replace("\r\n", "\n"), str(file))


def restored(stored: dict[str, Any]) -> Tokenizer:
    """Returns the tokenizer with this "tokenizer" name and "definition"."""
    definition = stored["definition"]
    return FromFile(definition, "the run's copy") if definition else BUILT_IN[stored["tokenizer"]]()


@functools.cache
def _word_or_mark() -> re.Pattern[str]:
    """Python's class of word characters lacks the vowel signs of Indian scripts, and accents."""
    signs = "".join(c for c in map(chr, range(0x300, 0xFE30)) if unicodedata.category(c)[0] == "M")
    signs += "\u200c\u200d"  # the joiners of Persian, and of emoji
    letters = rf"(?:[^\W{_UNSPACED}][{signs}]*)+"
    inside = r"(?:['\u2019]|(?<=\d)[.,](?=\d))"
    return re.compile(rf"{UNKNOWN_PIECE}|{letters}(?:{inside}{letters})*|\S[{signs}]*|\n")
