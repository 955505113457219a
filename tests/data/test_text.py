import gzip
import io
import json
import tarfile
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from haiku_models.data import cache
from haiku_models.data.split_plan import Plan
from haiku_models.data.text import corpus, described, labelled, reading, tokenizing, triples
from haiku_models.data.text.spec import CorpusSpec, LabelledSpec, TriplesSpec
from haiku_models.data.text.vocabulary import BEGIN, UNKNOWN, Vocabulary
from haiku_models.errors import UsageError

TEXT = "Über the café, the façade.\nहिन्दी में the 日本語 text\n\nthe end 🙂 of it\n" * 20


def load(path, **keys):
    return corpus.load(CorpusSpec(path, **keys))


def text_of(loaded, part):
    tokens = loaded.parts[part]
    return loaded.vocabulary.tokenizer.join(loaded.vocabulary.pieces_of(tokens[tokens != BEGIN]))


def packed(kind, files):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for name, content in files.items():
                info = tarfile.TarInfo(name)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def test_the_parts_are_the_text_in_order_and_the_vocabulary_goes_by_frequency():
    Path("a.txt").write_text(TEXT)
    loaded = load("a.txt")
    assert "".join(text_of(loaded, part) for part in ("train", "validation", "test")) == TEXT
    assert text_of(loaded, "test") == TEXT[int(0.9 * len(TEXT)) :]
    counts = [text_of(loaded, "train").count(piece) for piece in loaded.vocabulary.pieces]
    assert counts == sorted(counts, reverse=True) == loaded.counts["train"][3:].tolist()


@pytest.mark.parametrize("tokenizer", tokenizing.BUILT_IN)
@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
        TEXT.rstrip().encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
        gzip.compress(TEXT.encode(), mtime=0),
        packed("zip", {"__MACOSX/._b": b"\0\5", "in/b.txt": TEXT.encode()}),
    ],
    ids=["bom", "crlf", "cr", "utf16", "no last newline", "nfd", "gzip", "zip"],
)
def test_however_a_file_is_saved_it_is_the_same_corpus(content, tokenizer):
    Path("a.txt").write_text(TEXT)
    Path("b").write_bytes(content)
    clean, other = (load(path, tokenizer=tokenizer) for path in ("a.txt", "b"))
    assert other.fingerprints == clean.fingerprints
    np.testing.assert_array_equal(other.parts["train"], clean.parts["train"])


@pytest.mark.parametrize("tokenizer", tokenizing.BUILT_IN)
def test_blocks_cut_no_word_or_accent_and_tokens_are_made_once(monkeypatch, caplog, tokenizer):
    Path("a.txt").write_text(unicodedata.normalize("NFD", TEXT).replace("\n", "\r\n"))
    monkeypatch.setattr(reading, "_BLOCK_CHARACTERS", 11)
    monkeypatch.setattr(corpus, "_BLOCK_TOKENS", 7)
    for _ in range(2):
        loaded = load("a.txt", tokenizer=tokenizer)
        tokens = np.concatenate(list(loaded.parts.values()))
        assert tokens.tolist() == [BEGIN, *loaded.vocabulary.encode(TEXT)]
    assert isinstance(loaded.parts["train"], np.memmap)
    assert caplog.text.count("Tokenising") == 1
    (file,) = cache.folder().glob("*.bin")
    file.write_bytes(file.read_bytes()[::-1])
    again = load("a.txt", tokenizer=tokenizer)
    np.testing.assert_array_equal(np.concatenate(list(again.parts.values())), tokens)


def test_a_folder_or_its_archive_has_a_document_for_each_text_file(caplog):
    files = {"b.txt": b"bb bb\n", "a/z.txt.gz": gzip.compress(b"aa aa"), ".DS_Store": b"x"}
    files |= {"c.png": b"\x89PNG" + bytes(range(256)), "empty.txt": b""}
    for name, content in files.items():
        Path("set", name).parent.mkdir(exist_ok=True, parents=True)
        Path("set", name).write_bytes(content)
    Path("set.tgz").write_bytes(packed("tar", files))
    Path("held.txt").write_text("aa cc\n")
    for path in ("set", "set.tgz"):
        loaded = load(path, tokenizer="words", validation_path="held.txt", test_fraction=0)
        assert loaded.vocabulary.pieces == ["\n", "aa", "bb"]
        assert loaded.parts["train"].tolist() == [BEGIN, 4, 4, 3, BEGIN, 5, 5, 3]
        assert loaded.parts["validation"].tolist() == [BEGIN, 4, UNKNOWN, 3]
        assert f"Leaving out {path}/c.png" in caplog.text


def test_files_named_after_parts_are_those_parts():
    Path("set").mkdir()
    for name in ("x.train.txt", "x.valid.txt", "x.test.txt", "README.md"):
        Path("set", name).write_text(f"{name} a a <unk>\n")
    loaded = load("set", tokenizer="words")
    assert text_of(loaded, "train") == "x.train.txt a a <unk>\n"
    assert text_of(loaded, "test") == "<unk> a a <unk>\n"


def test_words_and_marks_knows_many_scripts():
    pieces = tokenizing.WordsAndMarks().split("It's 3.5km, हिन्दी (日本)!")
    assert pieces == ["It's", "3.5km", ",", "हिन्दी", "(", "日", "本", ")", "!"]
    assert tokenizing.WordsAndMarks().join(pieces) == "It's 3.5km, हिन्दी (日本)!"


@pytest.mark.slow
@given(st.text())
def test_no_tokenizer_loses_anything_but_spaces(text):
    for kind in tokenizing.BUILT_IN.values():
        assert "".join("".join(kind().split(text)).split()) == "".join(text.split())


def test_a_tokenizer_file_cuts_as_it_does_itself_and_is_kept_with_the_vocabulary():
    pieces = sorted({*TEXT, "Ω", "th", "the"})
    merges = [("t", "h"), ("th", "e")]
    own = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, merges))
    own.decoder = tokenizers.decoders.Fuse()
    compiled = own.compile() if hasattr(own, "compile") else own
    expected = [pieces[number] for number in compiled.encode(TEXT + "Ω").ids]
    assert "the" in expected
    cut = {"max_length": 8, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    Path("tokenizer.json").write_text(json.dumps(json.loads(own.to_str()) | {"truncation": cut}))
    Path("a.txt").write_text(TEXT)
    stored = json.dumps(load("a.txt", tokenizer=".").vocabulary.to_json())
    Path("tokenizer.json").unlink()
    vocabulary = Vocabulary.from_json(json.loads(stored))
    assert vocabulary.pieces_of(vocabulary.encode(TEXT + "Ω")) == expected
    assert vocabulary.tokenizer.join(expected) == TEXT + "Ω"


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (b"", {}, "a.txt: holds no text"),
        (b"abc", {}, "the test part gets 1 token"),
        (b"%PDF-1.7", {}, "is a PDF file. Save it as plain text"),
        (gzip.compress(TEXT.encode())[:-20], {}, "damaged or cut short"),
        (TEXT.encode(), {"encoding": "ascii"}, "cannot be read as ascii"),
        (TEXT.encode(), {"tokenizer": "word"}, "Did you mean 'words'"),
        (TEXT.encode(), {"tokenizer": "a.txt"}, "is not a Hugging Face tokenizer.json"),
    ],
    ids=range(7),
)
def test_what_is_wrong_with_a_corpus_is_named(content, keys, message):
    Path("a.txt").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load("a.txt", **keys)


XML = """<?xml version="1.0" ?><benchmark><entries><entry eid="Id7">
<originaltripleset><otriple>x | y | z</otriple></originaltripleset>
<modifiedtripleset><mtriple>Köln_Bonn | cityServed | "R &amp; D"</mtriple>
<mtriple>Köln_Bonn | runways | 3</mtriple></modifiedtripleset>
<lex lid="1">It serves
  R &amp; D.</lex><lex lid="2"><text>It has three.</text></lex></entry></entries></benchmark>"""
RECORD = {
    "triples": [["Köln_Bonn", "cityServed", '"R & D"'], ["Köln_Bonn", "runways", 3]],
    "text": ["It serves R & D.", "It has three."],
}


def test_webnlg_and_json_give_the_same_graph():
    Path("a.xml").write_text(XML.replace("\n", "\r\n"), "utf-8-sig")
    Path("a.jsonl").write_text(json.dumps(RECORD) + "\n\n")
    Path("a.json").write_text(json.dumps([RECORD], indent=1), "utf-16")
    entries = triples.read(["a.xml", "a.jsonl", "a.json"], None)
    assert [entry.place for entry in entries[:2]] == ["a.xml, entry Id7", "a.jsonl, line 1"]
    expected = [("Köln_Bonn", "cityServed", '"R & D"'), ("Köln_Bonn", "runways", "3")]
    assert [entry[1:] for entry in entries] == [(expected, RECORD["text"], "")] * 3
    words = described.GraphWords.fit(entries)
    arrays = words.arrays(entries)
    assert words.edges.pieces_of(arrays["edges"][0, 0]) == ["city", "served"]
    assert words.nodes.pieces_of(arrays["nodes"][0, 0, :2]) == ["köln", "bonn"]
    assert arrays["ends"][0].tolist() == [[0, 1], [0, 2]]


def test_a_graph_is_in_one_part_however_often_it_comes():
    records = ({"triples": [[f"n{i % 40}", "p", "o"]], "text": f"t{i}"} for i in range(200))
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    parts, _ = described.load(TriplesSpec("a.jsonl"), Plan())
    assert [len(own) for own in parts.values()] == pytest.approx([160, 20, 20], abs=10)
    assert sum(len({entry.triples[0] for entry in own}) for own in parts.values()) == 40


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (XML, {"max_nodes": 2}, "entry Id7: has 3 nodes; data.max_nodes is 2"),
        (XML[:-30], {}, "not well-formed XML"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><a/>', {}, "defines XML entities"),
        (json.dumps(RECORD) + '\n{"triples": [["a", "b"]]}', {}, "line 2: has .* where a subject"),
        ('{"triples": [["a", "b", "c"]]}', {}, "has no text, nor has any other"),
        ("plain words", {}, "holds no graph"),
    ],
    ids=range(6),
)
def test_what_is_wrong_with_graphs_is_named(content, keys, message):
    Path("a").write_text(content)
    with pytest.raises(UsageError, match=message):
        described.load(TriplesSpec("a", **keys), Plan())


@pytest.mark.parametrize("form", ["tabs", "commas", "title", "id,text,label"])
def test_the_texts_and_classes_of_a_table_are_found(form):
    texts = [f'"well , it is film {i}' if i % 2 else f"no film {i} ; dull" for i in range(40)]
    labels = ["bad", "good"] * 20
    if form == "tabs":
        lines = [f"{label}\t{text}" for text, label in zip(texts, labels, strict=True)]
    else:
        quoted = ['"' + text.replace('"', '""') + '"' for text in texts]
        lines = [f"{text},{label}" for text, label in zip(quoted, labels, strict=True)]
    if form.startswith("id"):
        lines = [form, *(f"{i},{line}" for i, line in enumerate(lines))]
    elif form == "title":
        lines = ["My reviews,", ",", "review,mood", *lines]
    Path("a.txt").write_text("\r\n".join(lines), "utf-8-sig")
    loaded = labelled.LabelledTexts({"data": {"path": "a.txt"}}).load()
    found = {
        row: (text, loaded.target.classes[label])
        for part in loaded.parts.values()
        for row, text, label in zip(part.rows, part.inputs, part.targets, strict=True)
    }
    assert found == dict(enumerate(zip(texts, labels, strict=True)))


@pytest.mark.parametrize("suffix", [".bin", ".npz"])
def test_a_token_cache_that_is_cut_short_or_damaged_anywhere_is_rebuilt(suffix):
    Path("a.txt").write_text(TEXT)
    expected = np.array(load("a.txt").parts["train"])
    (file,) = cache.folder().glob(f"*{suffix}")
    whole = file.read_bytes()
    places = [*range(0, len(whole), 97), *range(len(whole) - 80, len(whole), 2)]
    flipped = [whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :] for at in places]
    zeroed = [whole[:-count] + bytes(count) for count in (14, 18, 100)]
    for content in [whole[:at] for at in places[::4]] + flipped + zeroed:
        file.unlink()
        file.write_bytes(content)
        np.testing.assert_array_equal(load("a.txt").parts["train"], expected)


def test_a_tsv_with_no_tabs_is_a_text_a_line_and_json_lines_are_a_table():
    Path("new.tsv").write_text("so good, really\nvery bad\n")
    Path("new.jsonl").write_text('{"body": "so good, really"}\n{"body": "very bad"}\n')
    for path in ("new.tsv", "new.jsonl"):
        texts = labelled.to_predict(path, LabelledSpec(), "review")[1]
        assert texts == ["so good, really", "very bad"]
