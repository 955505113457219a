import gzip
import os
from pathlib import Path

import numpy as np
import pytest

from haiku_models.data.points import reading
from haiku_models.errors import UsageError

POINTS = np.random.default_rng(0).normal(size=(20, 3)).round(4) + np.array([[5e5, 0, 0]])


def rows(form):
    return "".join(form.format(*point) + "\n" for point in POINTS)


FILES = {
    "plain.xyz": rows("{} {} {}").encode(),
    "aligned.xyz": rows("{:14.4f}{:10.4f}{:10.4f}").replace("\n", "\r\n").encode(),
    "colours.xyz": rows("{} {} {} 255 0 0").encode(),
    "counted.xyz": ("20\n" + rows("{}\t{}\t{}")).encode("utf-16"),
    "atoms.xyz": ("20\nsome carbon\n" + rows("C {} {} {}")).encode(),
    "named.csv": ("id,Z (m),X (m),Y (m)\n" + rows("7,{2},{0},{1}")).encode("utf-8-sig"),
    "german.csv": ("x;y;z\n" + rows("{};{};{}").replace(".", ",")).encode(),
    "packed.csv.gz": gzip.compress(rows("{},{},{}").encode()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_cloud_is_the_same_however_it_was_saved(name):
    Path(name).write_bytes(FILES[name])
    np.testing.assert_allclose(reading.whole("data.path", name)[0], POINTS, rtol=1e-15)


@pytest.mark.parametrize("array", [POINTS, POINTS.T, POINTS[None]])
def test_an_array_may_lie_either_way(array):
    np.save("a.npy", array)
    np.testing.assert_array_equal(reading.whole("data.path", "a.npy")[0], POINTS)


def test_what_is_no_cloud_is_refused_with_its_cause(monkeypatch):
    np.save("objects.npy", np.array([{}]))
    np.save("flat.npy", POINTS[:, :2])
    np.save("many.npy", np.ones((31, 3)))
    Path("hole.csv").write_text("x,y,z\n1,2,3\n4,,6\n")
    Path("a.ply").write_text("ply\nformat ascii 1.0\n")
    monkeypatch.setattr(reading, "MAX_POINTS", 30)
    for name, message in {
        "objects.npy": "never unpickled",
        "flat.npy": "expected 3 coordinates on each row, got 2",
        "many.npy": "the limit is 30",
        "hole.csv": "line 3",
        "a.ply": "PLY",
        "missing.xyz": "missing.xyz",
    }.items():
        with pytest.raises(UsageError, match=message):
            reading.whole("data.path", name, reading.AXES)


def test_columns_go_by_the_names_of_the_first_cloud_and_an_empty_row_keeps_its_place(caplog):
    Path("first.csv").write_text("east,north,up\n" + rows("{},{},{}"))
    Path("second.csv").write_text("up,east,north\n,,\n" + rows("{2},{0},{1}"))
    found, _ = reading.read("", "second.csv", reading.whole("", "first.csv")[1], keep_rows=True)
    np.testing.assert_array_equal(found.values[1:], POINTS)
    assert [*found.unreadable] == [0]
    Path("flat.csv").write_text("x,y,elevation\n" + rows("{},{},{}"))
    assert reading.whole("", "flat.csv")[1] == ["x", "y"]
    assert "elevation" in caplog.text


def test_a_pipe_is_read_whole():
    outlet, inlet = os.pipe()
    with os.fdopen(inlet, "wb") as file:
        file.write(FILES["plain.xyz"])
    np.testing.assert_array_equal(reading.whole("", f"/dev/fd/{outlet}")[0], POINTS)
    os.close(outlet)
