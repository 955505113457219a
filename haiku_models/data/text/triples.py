"""Reading graphs of (subject, predicate, object) with their texts: WebNLG's XML, or JSON Lines."""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, AnyStr, NamedTuple
from xml.etree import ElementTree

from haiku_models import findings
from haiku_models.data import decoding
from haiku_models.data.in_memory import InMemory
from haiku_models.data.text import reading, sources
from haiku_models.errors import UsageError

logger = findings.logger(__name__)

MAX_BYTES = 2**30
EXAMPLE = '{"triples": [["Aarhus", "country", "Denmark"]], "text": "Aarhus is in Denmark."}'
_TRIPLES_KEYS, _TEXT_KEYS = ("triples", "input"), ("text", "texts", "target", "references")
_PREDICATE_KEYS = ("predicate", "property", "relation")

Triple = tuple[str, str, str]


class Entry(NamedTuple):
    """A graph, the texts that describe it, and where it was found."""

    place: str
    triples: Sequence[Triple]
    texts: Sequence[str]
    error: str = ""  # why it cannot be used


def read(paths: Sequence[str], encoding: str | None) -> list[Entry]:
    """Returns every entry, in the files' order. Other files in a folder get a warning."""
    _check_sizes(paths)
    entries: list[Entry] = []
    for name, blocks in reading.documents(paths, encoding):
        first = next(blocks, "")
        blocks = _limited(name, itertools.chain([first], blocks))
        if first.lstrip().startswith("<"):
            entries += _from_xml(name, blocks)
        elif first.lstrip().startswith(("{", "[")):
            entries += _from_json(name, blocks, is_array=first.lstrip()[0] == "[")
        elif first.strip():
            logger.warning("Leaving out %s, which is neither XML nor JSON.", name)
    if not entries:
        raise UsageError(
            f"{paths[0]}: holds no graph. Expected WebNLG's XML, or lines like {EXAMPLE}"
        )
    return entries


def from_text(text: str) -> Entry:
    """Reads "subject | predicate | object", with semicolons or line breaks between triples."""
    return _entry("--graph", [part for part in re.split("[;\n]", text) if part.strip()], [])


def _check_sizes(paths: Sequence[str]) -> None:
    """Checks sizes in a first pass. A pipe can be read only once, so it is checked later."""
    on_disk = [path for path in paths if not (isinstance(path, InMemory) or Path(path).is_fifo())]
    for member in sources.members(on_disk):
        blocks = iter(functools.partial(member.stream.read, sources.SAMPLE_BYTES), b"")
        with decoding.explained(member.name):
            for _ in _limited(member.name, blocks):
                pass


def _limited(name: str, blocks: Iterator[AnyStr]) -> Iterator[AnyStr]:
    size = 0
    for block in blocks:
        size += len(block)
        if size > MAX_BYTES:
            raise UsageError(
                f"{name}: unpacks to more than {MAX_BYTES / 2**30:g} GiB, the limit for a file of "
                "graphs. Split it."
            )
        yield block


def _from_xml(name: str, blocks: Iterator[str]) -> Iterator[Entry]:
    parser: Any = ElementTree.XMLPullParser(["end"])
    count = itertools.count(1)
    try:
        for index, block in enumerate(blocks):
            if "<!ENTITY" in block:
                raise UsageError(f"{name}: defines XML entities, which are not read. Expand them.")
            parser.feed(block if index else block.lstrip())
            for _, element in parser.read_events():
                if element.tag == "entry":
                    yield _xml_entry(f"{name}, entry {element.get('eid', next(count))}", element)
                    element.clear()
        parser.close()
    except ElementTree.ParseError as error:
        raise UsageError(f"{name}: is not well-formed XML ({error}). Mend it there.") from error


def _xml_entry(place: str, element: ElementTree.Element) -> Entry:
    modified = element.findall("modifiedtripleset/mtriple")
    triples = modified or element.findall("originaltripleset[1]/otriple")
    texts = [lex.findtext("text", lex.text or "") for lex in element.iterfind("lex")]
    return _entry(place, [triple.text or "" for triple in triples], texts)


def _from_json(name: str, blocks: Iterator[str], is_array: bool) -> Iterator[Entry]:
    if is_array:
        try:
            records = json.loads("".join(blocks))
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{name}: is not JSON ({error}). Expected {EXAMPLE}") from error
        yield from (_json_entry(f"{name}, item {i}", record) for i, record in enumerate(records))
        return
    for number, line in enumerate(reading.lines(name, blocks), 1):
        if line.strip():
            place = f"{name}, line {number}"
            try:
                yield _json_entry(place, json.loads(line))
            except (ValueError, RecursionError) as error:
                yield Entry(place, (), (), f"is not one whole JSON object ({error})")


def _json_entry(place: str, record: Any) -> Entry:
    fields = {key.lower(): v for key, v in record.items()} if isinstance(record, dict) else {}
    triples = next((fields[key] for key in _TRIPLES_KEYS if key in fields), None)
    texts: Any = next((fields[key] for key in _TEXT_KEYS if fields.get(key)), [])
    texts = [texts] if isinstance(texts, str) else texts
    if not isinstance(triples, list):
        return Entry(place, (), (), 'has no list called "triples"')
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        return Entry(place, (), (), 'has a "text" that is neither text nor a list of texts')
    return _entry(place, triples, texts)


def _entry(place: str, given: Sequence[Any], texts: Sequence[str]) -> Entry:
    triples, texts = [], [cleaned for text in texts if (cleaned := _cleaned(text))]
    for item in given:
        parts = item
        if isinstance(item, str):
            parts = item.split(" | " if item.count(" | ") == 2 else "|")
        elif isinstance(item, dict):
            predicate = next((item[key] for key in _PREDICATE_KEYS if key in item), None)
            parts = [item.get("subject"), predicate, item.get("object")]
        is_three = isinstance(parts, list) and len(parts) == 3
        if not is_three or not all(isinstance(x, str | int | float) and _cleaned(x) for x in parts):
            problem = f"has {str(item)[:80]!r} where a subject, a predicate and an object belong"
            return Entry(place, (), texts, problem)
        triples.append((_cleaned(parts[0]), _cleaned(parts[1]), _cleaned(parts[2])))
    return Entry(place, triples, texts, "" if triples else "has no triple")


def _cleaned(text: object) -> str:
    """Normalises spaces, and replaces lone surrogates, which JSON allows and UTF-8 does not."""
    return " ".join(reading.normalised(str(text)).encode(errors="replace").decode().split())
