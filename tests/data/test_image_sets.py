"""Folders, arrays and tensorflow-datasets, to checked and divided sets."""

import gzip
import os
import pickle
import shutil
import socket
import struct
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from haiku_models.data import cache
from haiku_models.data.images import arrays, dataset, decoding, opening
from haiku_models.data.images.views import View
from haiku_models.errors import UsageError
from pictures import class_folders, encoded, tinted


def load(path, **options):
    return dataset.Images({"data": {"path": str(path), **options}}).load()


def contents(data, size=8, channels=3, dtype="uint8"):
    """Each part's pixels and class names."""
    view = View(size, size, channels, dtype)
    return {
        name: (
            part.inputs.stacked(view, 2).tolist(),
            [data.target.classes[label] for label in part.targets],
        )
        for name, part in data.parts.items()
    }


def sizes(data):
    return {name: len(part) for name, part in data.parts.items()}


def test_class_folders_give_each_image_once_with_its_class():
    images, labels = class_folders("set")
    data = load("set")
    assert list(sizes(data).values()) == pytest.approx([24, 3, 3], abs=2)
    assert sorted(np.concatenate([part.rows for part in data.parts.values()])) == [*range(30)]
    for part in data.parts.values():
        np.testing.assert_array_equal(part.inputs.stacked(View(8, 8, 3), 2), images[part.rows])
        np.testing.assert_array_equal(part.targets, labels[part.rows])


def test_an_untidy_folder_equals_a_clean_one():
    class_folders("clean", names=("blü", "green", "red"))
    class_folders("download/untidy", names=("blu\u0308", "green", "red"))
    root = Path("download/untidy")
    for stray in (
        ".DS_Store",
        "README.txt",
        "red/Thumbs.db",
        "red/._0020.png",
        "__MACOSX/red/a.png",
    ):
        (root / stray).parent.mkdir(parents=True, exist_ok=True)
        (root / stray).write_bytes(b"\0\5\x16\7")
    (root / "empty").mkdir()
    (root / "green/again").symlink_to("../green")
    os.mkfifo(root / "green/pipe.png")
    (root / "red/0020.png").rename(root / "red/0020.JPG")
    (root / "red/0021.png").rename(root / os.fsdecode(b"red/0021\xff"))
    (root / "red/later").mkdir()
    (root / "red/0029.png").rename(root / "red/later/1.png")
    clean, untidy = load("clean"), load("download")
    assert contents(untidy) == contents(clean)
    assert untidy.fingerprints == clean.fingerprints
    assert untidy.parts["train"].name(21) == "red/0021\\xff"


def test_parts_in_folders_share_the_training_classes(caplog):
    class_folders("set/Train")
    class_folders("set/val", 4, names=("green", "red"), seed=1)
    Path("set/test").mkdir()
    Path("set/test/1.png").write_bytes(encoded(tinted(1)[0][0]))
    data = load("set")
    assert (sizes(data)["train"] + sizes(data)["test"], sizes(data)["validation"]) == (30, 4)
    assert data.parts["validation"].targets.tolist() == [1, 1, 2, 2]
    assert "set/test: has no class folders" in caplog.text
    Path("set/val/red").rename("set/val/Red")
    with pytest.raises(UsageError, match="has classes that the training part lacks: Red"):
        load("set")


@pytest.mark.parametrize(
    ("train", "test"), [("training_set", "test_set"), ("train/train", "test/test"), (".", "test")]
)
def test_parts_as_downloads_name_them(train, test):
    class_folders(f"set/{train}")
    class_folders(f"set/{test}", 6, seed=1)
    data = load("set")
    assert data.target.classes == ("blue", "green", "red")
    assert sizes(data) == {"train": 27, "validation": 3, "test": 6}


def test_images_in_two_parts_are_reported(caplog):
    class_folders("set")
    load("set")
    assert "flatter" not in caplog.text
    trained = sizes(load("set", test_path="set"))["train"]
    assert f"{trained} of the 30 test images repeat a training image" in caplog.text


def test_copies_of_an_image_stay_in_one_part_whatever_their_names_and_formats():
    class_folders("set")
    expected = {name: sorted(pixels) for name, (pixels, _) in contents(load("set")).items()}
    for index, path in enumerate(sorted(Path("set").glob("*/*.png"))):
        Image.open(path).save(path.with_name(f"{index * 7 % 30}.bmp"))
    for name, (pixels, _) in contents(load("set")).items():
        assert sorted(pixels) == sorted(expected[name] * 2)


def test_a_passing_fault_is_not_remembered(monkeypatch):
    class_folders("set")
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "FORMATS", ["JPEG"])
        with pytest.raises(UsageError, match="30 of 30 images"):
            load("set")
    assert sum(sizes(load("set")).values()) == 30


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ((9, 7, 3), (1, 9, 7, 3)),
        ((16, 16), (1, 16, 16, 1)),
        ((5, 64), (5, 8, 8, 1)),
        ((5, 8, 8), (5, 8, 8, 1)),
        ((2, 13, 8, 8), (2, 8, 8, 13)),
    ],
)
def test_an_array_may_be_one_image_or_several(stored, expected):
    np.save("new.npy", np.zeros(stored))
    assert opening.unlabelled("new.npy", (8, 8, 1)).images.shape == expected


def test_train_may_be_a_class():
    class_folders("set", names=("bus", "train"))
    assert load("set").target.classes == ("bus", "train")


def test_corrupt_images_are_all_named_and_skipped_only_on_request(caplog):
    class_folders("set")
    whole = contents(load("set"))
    Path("set/blue/cut.png").write_bytes(Path("set/blue/0000.png").read_bytes()[:100])
    Path("set/red/gone.jpg").symlink_to("nowhere")
    with pytest.raises(
        UsageError, match=r"(?s)2 of 32 images.*cut.png is damaged.*gone.jpg cannot be"
    ):
        load("set")
    assert contents(load("set", skip_corrupt=True)) == whole
    assert "Leaving out 2 of 32 images" in caplog.text


def test_the_survey_is_cached_until_a_file_changes(monkeypatch):
    images, _ = class_folders("set")
    first = load("set").fingerprints
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "decode", None)
        assert load("set").fingerprints == first
    for entry in cache.folder().iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert load("set").fingerprints == first
    Path("set/blue/0000.png").write_bytes(encoded(images[1]))
    assert load("set").fingerprints != first


def test_arrays_as_people_save_them_equal_plain_ones():
    images, labels = tinted(30)
    np.savez("plain.npz", images=images, labels=labels)
    expected = contents(load("plain.npz"))
    for variant in [
        {"X": images / 255, "y": labels[:, None]},
        {"x_train": images.transpose(0, 3, 1, 2).astype(int), "y_train": np.eye(3)[labels]},
        {"arr_0": images.astype(np.uint16) * 257, "arr_1": labels.astype("S")},
        {"data": images.astype(">f4"), "target": labels.astype(float), "target_names": ["a"]},
    ]:
        np.savez_compressed("variant.npz", **variant)
        assert contents(load("variant.npz")) == expected, list(variant)
    np.savez("named.npz", images=images, labels=labels, image_ids=labels, classes=[*"xyz"])
    assert load("named.npz").target.classes == ("x", "y", "z")


def test_a_dark_test_array_is_scaled_as_the_training_array_is():
    images, labels = tinted(30)
    np.savez("set.npz", x_train=images * 1.0, y_train=labels, x_test=images / 255, y_test=labels)
    assert np.max(contents(load("set.npz"), dtype="float32")["test"][0]) < 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": np.array([{}, {}]), "labels": [0, 1]}, "pickled objects"),
        ({"a": np.zeros((4, 2, 2)), "b": np.zeros(4)}, "it has a, b"),
        ({"x": np.zeros((4, 2, 2)), "y": [0, 1]}, "one label for each of 4"),
        ({"x": np.zeros((2, 2, 2)), "y": [0, 0.5]}, "got 0.5 for image 1"),
        ({"x": np.zeros((4, 5)), "y": [0, 1, 0, 1]}, r"got float64 \[4, 5\]"),
        ({"x": np.full((2, 2, 2), np.nan), "y": [0, 1]}, "image 1 has pixels that are not finite"),
        ({"x": np.zeros((9, 2, 2)), "y": [1] * 9}, "has only '1'"),
        ({"x": np.zeros((2, 2, 2)), "y": [0, 1]}, "too few to split"),
    ],
)
def test_wrong_arrays_are_refused(content, message):
    np.savez("set.npz", **content)
    with pytest.raises(UsageError, match=message):
        load("set.npz")


def idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        + array.astype("u1").tobytes()
    )


def test_idx_files_packed_or_not(monkeypatch):
    images, labels = tinted(30)
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images[..., 0])))
    Path("train-labels-idx1-ubyte.gz").write_bytes(idx(labels))
    Path("t10k-images.idx3-ubyte").write_bytes(idx(images[5:15, ..., 1]))
    Path("t10k-labels.idx1-ubyte").write_bytes(idx(labels[5:15]))
    data = load(".")
    assert sizes(data) == {"train": 27, "validation": 3, "test": 10}
    expected = images[5:15, ..., 1:2].tolist(), list("0000011111")
    assert contents(data, channels=1)["test"] == expected
    Path("t10k-images.idx3-ubyte").write_bytes(idx(images[5:15, ..., 1])[:-1])
    with pytest.raises(UsageError, match=r"t10k-images.idx3-ubyte: is no whole IDX file"):
        load(".")
    monkeypatch.setattr(arrays, "MAX_BYTES", 100)
    with pytest.raises(UsageError, match="unpacks to"):
        load(".")


def test_an_archive_or_loose_images_are_explained():
    class_folders("set")
    with pytest.raises(UsageError, match="Unpack it first"):
        load(shutil.make_archive("set", "gztar", "set"))
    with pytest.raises(UsageError, match="10 images in no class folder"):
        load("set/red")


@pytest.fixture
def prepared(shared, monkeypatch):
    looked_up = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **_: looked_up.append(arguments))
    monkeypatch.setenv("TFDS_DATA_DIR", str(shared / "images/tfds/tfrecord"))
    yield shared / "images/tfds"
    assert not looked_up
    assert "tensorflow" not in sys.modules


def test_both_tfds_formats_give_what_the_library_itself_reads(prepared):
    import tensorflow_datasets as tfds

    folder, split = prepared / "array_record/cifar10_small/1.0.0", "train[30%:35%]+test[:7]"
    builder = tfds.builder_from_directory(folder)
    examples = list(builder.as_data_source(split))
    names = [builder.info.features["label"].int2str(int(e["label"])) for e in examples]
    expected = [example["image"].tolist() for example in examples], names
    for path in (f"tfds:{folder}", "tfds:cifar10_small", "tfds:cifar10_small:1.*.*"):
        data = load(path, train_split="train[:100]", test_split=split)
        assert contents(data, 32)["test"] == expected


@pytest.mark.parametrize("kind", ["array_record", "tfrecord"])
def test_a_tfds_set_can_be_sent_to_a_worker_process(prepared, kind):
    source = load(f"tfds:{prepared / kind}/cifar10_small/1.0.0").parts["train"].inputs.source
    expected = source.read(5)
    assert pickle.loads(pickle.dumps(source)).read(5) == expected


def test_tfds_splits_are_used_once(prepared):
    assert sizes(load("tfds:cifar10_small")) == {"train": 900, "validation": 100, "test": 210}
    found = sizes(load("tfds:cifar10_small", validation_split="test"))
    assert (found["train"] + found["test"], found["validation"]) == (1000, 210)
    for options, message in [
        ({"validation_split": "train[90%:]"}, "share examples"),
        ({"train_split": "trian"}, "Unknown split 'trian'"),
        ({"train_split": "train[50:10]"}, "selects no example"),
        ({"target": "labl"}, "Did you mean 'label'"),
        ({"tfds_dir": "empty"}, "tfds build cifar10_small --data_dir=empty"),
    ]:
        with pytest.raises(UsageError, match=message):
            load("tfds:cifar10_small", **options)


@pytest.mark.parametrize("kind", ["tfrecord", "array_record"])
def test_a_damaged_shard_is_named(prepared, kind):
    shutil.copytree(prepared / kind / "cifar10_small", "set", copy_function=shutil.copyfile)
    (shard,) = Path("set/1.0.0").glob("*test*00001*")
    data = bytearray(shard.read_bytes())
    data[700] ^= 1
    for damaged in (data, data[:30_000]):
        shard.write_bytes(damaged)
        with pytest.raises(UsageError, match=shard.name):
            load("set", train_split="train[:50]")


@pytest.mark.parametrize(
    ("values", "keys", "is_numeric"),
    [
        (np.arange(30) / 7, {}, True),
        (np.arange(30) % 5, {}, True),
        (np.arange(30) % 5, {"task": "classification"}, False),
        (np.arange(30) % 2, {}, False),
        (["oak", "ash"] * 15, {}, False),
        (["oak", "ash"] * 15, {"path": "set"}, False),
    ],
)
def test_a_numeric_target_is_found_with_no_image_decoded(values, keys, is_numeric, caplog):
    class_folders("set")
    files = sorted(map(str, Path("set").rglob("*.png")))
    pd.DataFrame({"file": files, "y": values}).to_csv("t.csv", index=False)
    images = dataset.Images({"data": {"path": "t.csv", **keys}})
    with mock.patch.object(Image, "open") as opening:
        assert images.has_numeric_target() is is_numeric
    assert not opening.called
    assert not caplog.messages
    assert (images.loaded.target.task == "regression") is is_numeric
