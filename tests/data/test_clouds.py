import gzip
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


@pytest.mark.parametrize("name", FILES)
def test_a_cloud_is_the_same_however_it_was_saved(name):
    Path(name).write_bytes(FILES[name])
    np.testing.assert_allclose(reading.whole("data.path", name), POINTS, rtol=1e-15)


@pytest.mark.parametrize("array", [POINTS, POINTS.T, POINTS[None]])
def test_an_array_may_lie_either_way(array):
    np.save("a.npy", array)
    np.testing.assert_array_equal(reading.whole("data.path", "a.npy"), POINTS)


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
            reading.whole("data.path", name, 3)
