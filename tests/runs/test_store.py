import errno
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest

from haiku_models.errors import RunError
from haiku_models.runs import store
from support import assert_same_bits


def tree(value):
    return {"net/~/a.b": {"w": np.full((3, 2), value, np.float32)}, "note": "é", "step": value}


def series_with(*steps, keep=5):
    series = store.Series(Path("series"), keep)
    for step in steps:
        series.save(step, tree(step))
    series.wait()
    return series


def test_every_kind_of_leaf_comes_back_as_it_was():
    leaves = {"half": np.ones(2, ml_dtypes.bfloat16), "double": np.array(1 / 3), "flag": True}
    leaves |= {"none": np.zeros((0, 3), np.int8), "worst": float("-inf")} | tree(1)
    series = store.Series(Path("series"))
    series.save(1, leaves)
    series.wait()
    step, loaded = store.Series(Path("series")).load()
    assert_same_bits((step, loaded), (1, leaves))
    assert [loaded[k].dtype for k in ("half", "double", "none")] == [
        ml_dtypes.bfloat16,
        float,
        "i1",
    ]


def test_orbax_by_itself_reads_the_arrays():
    series_with(1)
    restored = ocp.PyTreeCheckpointer().restore(Path("series/1/arrays").resolve())
    np.testing.assert_array_equal(restored["net/~/a.b"]["w"], np.ones((3, 2)))


def test_only_the_newest_are_kept():
    series_with(8, 9, 10, keep=2)
    assert {path.name for path in Path("series").iterdir()} == {"9", "10"}


def test_a_flipped_bit_in_any_file_is_noticed(caplog):
    series_with(1, 2)
    files = [path for path in Path("series/2").rglob("*") if path.is_file() and path.stat().st_size]
    assert len(files) > 5
    for file in files:
        content, damaged = file.read_bytes(), bytearray(file.read_bytes())
        damaged[-5] ^= 1
        file.write_bytes(damaged)
        caplog.clear()
        assert store.Series(Path("series")).load()[0] == 1
        assert "series/2 is damaged" in caplog.text
        file.write_bytes(content)
    assert store.Series(Path("series")).load()[0] == 2


def test_with_no_whole_checkpoint_it_is_an_error_and_not_a_fresh_start():
    series = series_with(1)
    Path("series/1/values.json").unlink()
    with pytest.raises(RunError, match=r"series/1 is damaged.*--restart"):
        series.load()


def test_a_save_is_in_the_background_and_unseen_until_it_is_whole(monkeypatch):
    series, written, release = series_with(1), threading.Event(), threading.Event()
    write = store._write_content

    def slow(folder, content):
        write(folder, content)
        written.set()
        release.wait(60)

    monkeypatch.setattr(store, "_write_content", slow)
    series.save(2, tree(2))
    assert written.wait(60)
    assert series.steps() == [1]
    release.set()
    series.wait()
    assert series.steps() == [1, 2]


def test_a_full_disk_is_reported_by_the_next_save_and_the_older_checkpoint_survives(monkeypatch):
    series = series_with(1, keep=1)

    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store, "_sync", full)
    series.save(2, tree(2))
    with pytest.raises(RunError, match="No space left"):
        series.save(3, tree(3))
    assert [path.name for path in Path("series").iterdir()] == ["1"]
    assert_same_bits(series.load(), (1, tree(1)))


def test_a_checkpoint_that_is_being_read_is_kept_until_a_later_save(monkeypatch):
    trainer, read = series_with(1, keep=1), store._read

    def overtaken(folder):
        trainer.save(2, tree(2))
        trainer.wait()
        return read(folder)

    monkeypatch.setattr(store, "_read", overtaken)
    assert_same_bits(store.Series(Path("series")).load(), (1, tree(1)))
    assert series_with(3, keep=1).steps() == [3]


def test_what_a_killed_save_left_is_cleared():
    Path("series/.temporary-new/arrays").mkdir(parents=True)
    series_with(1)
    assert [path.name for path in Path("series").iterdir()] == ["1"]
