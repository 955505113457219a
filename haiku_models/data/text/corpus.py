"""Running text as one array of tokens: made once, a block at a time, and mapped from the disk."""

import collections
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from haiku_models import findings
from haiku_models.data import cache, decoding, parallel, splits
from haiku_models.data.text import reading, sources
from haiku_models.data.text.spec import CorpusSpec
from haiku_models.data.text.vocabulary import BEGIN, PADDING, UNKNOWN, Vocabulary
from haiku_models.errors import UsageError, counted

logger = findings.logger(__name__)

MAX_DISTINCT_PIECES = 2**24
_CACHE_VERSION = 1  # Raise it when the same files and settings would give other tokens.
_BLOCK_TOKENS = 2**22
_NEW_DOCUMENT = ""  # No tokenizer has this piece.
_MANY_UNKNOWN = 0.2

Spans = dict[str, tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Each part's tokens [N], in which BEGIN starts a file, and its count of each token [V]."""

    vocabulary: Vocabulary
    parts: Mapping[str, np.ndarray]
    counts: Mapping[str, np.ndarray]
    fingerprints: dict[str, str]


def load(spec: CorpusSpec, given: Vocabulary | None = None) -> Corpus:
    """Reads the corpus with the `given` vocabulary, or else with a newly fitted vocabulary."""
    paths = sources.by_part(spec.path or "", spec.validation_path, spec.test_path)
    vocabulary = given or Vocabulary.empty(spec)
    key = _cache_key(spec, paths, vocabulary)
    stored = cache.get_mapped("tokens", key)
    if stored is None:
        logger.info("Tokenising %s, once: the result is kept in %s.", spec.path, cache.folder())
        stored = _tokenise(spec, paths, vocabulary, key)
    tokens, facts = stored
    corpus = Corpus(
        dataclasses.replace(vocabulary, pieces=facts["pieces"]),
        {part: tokens[start:stop] for part, (start, stop) in facts["spans"].items()},
        {part: np.array(counts) for part, counts in facts["counts"].items()},
        sources.fingerprints(facts["digests"], spec),
    )
    _describe(corpus, spec)
    return corpus


def held_out(path: str, spec: CorpusSpec, vocabulary: Vocabulary) -> Corpus:
    """Reads all the text at `path` as the test part of a finished run."""
    paths = {"test": [path]}
    key = _cache_key(spec, paths, vocabulary)
    tokens, facts = cache.get_mapped("tokens", key) or _tokenise(spec, paths, vocabulary, key)
    return Corpus(vocabulary, {"test": tokens}, {"test": np.array(facts["counts"]["test"])}, {})


def _cache_key(spec: CorpusSpec, paths: Mapping[str, Sequence[str]], vocabulary: Vocabulary) -> str:
    def digest(file: Any) -> str:
        with decoding.explained(str(file)):
            if file.exists() and not file.is_file():
                raise UsageError(f"{file}: is a pipe or a device. Save the text in a file.")
            with file.open("rb") as opened:
                return hashlib.file_digest(opened, "sha256").hexdigest()

    contents = {part: list(map(digest, sources.files(names))) for part, names in paths.items()}
    unnamed = dataclasses.replace(spec, path="", tokenizer="", stream=None)
    return json.dumps([_CACHE_VERSION, contents, repr(unnamed), vocabulary.to_json()])


def _tokenise(
    spec: CorpusSpec, paths: Mapping[str, Sequence[str]], vocabulary: Vocabulary, key: str
) -> tuple[np.ndarray, Any]:
    """Numbers the pieces in order of appearance, then renumbers them by training frequency."""
    numbers: dict[str, int] = collections.defaultdict(itertools.count().__next__)
    _ = numbers[_NEW_DOCUMENT]  # Looking a piece up gives it the next number.
    with cache.scratch() as scratch:
        spans = {}
        end = 0
        for part, part_paths in paths.items():
            start = end
            for pieces in parallel.in_threads(
                lambda text: vocabulary.split(text) if text else [_NEW_DOCUMENT],
                _blocks(part_paths, spec.encoding),
                parallel.cores(),
                chunk=1,
            ):
                block = np.fromiter(map(numbers.__getitem__, pieces), np.int32, len(pieces))
                scratch.write(block.data)
                end += len(pieces)
                if len(numbers) > MAX_DISTINCT_PIECES:
                    raise UsageError(
                        f"{part_paths[0]}: has over {MAX_DISTINCT_PIECES:,} different words, the "
                        "limit. Set data.tokenizer to a tokenizer.json, or to characters."
                    )
            spans[part] = start, end
        if "train" in spans:
            spans = _divide(spans, spec)

        piece_counts = {
            part: sum(np.bincount(b, minlength=len(numbers)) for b in _read_span(scratch, span))
            for part, span in spans.items()
        }
        if not vocabulary.pieces:
            counts = dict(zip(numbers, np.asarray(piece_counts["train"]).tolist(), strict=True))
            del counts[_NEW_DOCUMENT]
            vocabulary = vocabulary.fit(counts, spec.min_count, spec.max_vocabulary)
        tokens = vocabulary.number(list(numbers)).astype(np.min_scalar_type(vocabulary.size))
        tokens[numbers[_NEW_DOCUMENT]] = BEGIN
        facts = {
            "pieces": vocabulary.pieces,
            "spans": spans,
            "counts": {
                p: np.bincount(tokens, n, vocabulary.size).tolist() for p, n in piece_counts.items()
            },
            "digests": {p: _digest(vocabulary, tokens, scratch, span) for p, span in spans.items()},
        }
        blocks = (tokens[block] for block in _read_span(scratch, (0, end)))
        return cache.put_mapped("tokens", key, blocks, facts), facts


def _blocks(paths: Sequence[str], encoding: str | None) -> Iterator[str]:
    """Yields the text, with "" before each file that is not empty."""
    is_empty = True
    for _, blocks in reading.documents(paths, encoding):
        for first in itertools.islice(blocks, 1):
            is_empty = False
            yield from ("", first)
        yield from blocks
    if is_empty:
        raise UsageError(f"{paths[0]}: holds no text. Give a text file, or a folder of them.")


def _divide(spans: Spans, spec: CorpusSpec) -> Spans:
    """Takes the test part off the end of the training text, and then the validation part."""
    count = spans["train"][1] - 1
    end = spans["train"][1]
    for part, share in (("test", spec.test_fraction), ("validation", spec.validation_fraction)):
        if part not in spans and share:
            size = min(count - int((1 - share) * count), spec.max_held_out)
            spans[part], end = (end - size, end), end - size
    spans["train"] = 0, end
    for part, (start, stop) in spans.items():
        if stop - start < 2:
            raise UsageError(
                f"{spec.path}: the {part} part gets {counted(max(stop - start, 0), 'token')}. Give "
                "more text, or change data.validation_fraction and data.test_fraction."
            )
    return {part: spans[part] for part in splits.PARTS if part in spans}


def _read_span(scratch: IO[bytes], span: tuple[int, int]) -> Iterator[np.ndarray]:
    for start in range(*span, _BLOCK_TOKENS):
        scratch.seek(4 * start)
        yield np.frombuffer(scratch.read(4 * min(_BLOCK_TOKENS, span[1] - start)), np.int32)


def _digest(vocabulary: Vocabulary, tokens: np.ndarray, scratch: Any, span: tuple[int, int]) -> str:
    digest = hashlib.sha256(json.dumps(vocabulary.pieces).encode())
    for block in _read_span(scratch, span):
        digest.update(tokens[block])
    return digest.hexdigest()


def _describe(corpus: Corpus, spec: CorpusSpec) -> None:
    sizes = {part: n.sum() - n[BEGIN] - n[PADDING] for part, n in corpus.counts.items()}
    unknown = corpus.counts["validation"][UNKNOWN] / max(sizes["validation"], 1)
    logger.info(
        "%s: %s tokens, by %s. The vocabulary has %s; %.1f%% of the validation tokens are unknown.",
        *(spec.path, ", ".join(f"{size:,.0f} {part}" for part, size in sizes.items())),
        *(corpus.vocabulary.tokenizer.name, f"{corpus.vocabulary.size:,}", 100 * unknown),
    )
    if unknown > _MANY_UNKNOWN:
        logger.warning(
            "So many unknown tokens flatter the perplexity. Try data.tokenizer=words_and_marks, "
            "characters or a tokenizer.json."
        )
