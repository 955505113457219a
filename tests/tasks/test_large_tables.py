"""What bounds the memory of a run on a wide or a long table."""

import tracemalloc

import jax
import numpy as np
import pandas as pd

from haiku_models.config.resolve import resolve
from haiku_models.data import in_memory
from haiku_models.data.tables import choose_features, encoder
from haiku_models.data.tables.spec import TableSpec
from haiku_models.launch import job
from support import loaded_table


def count_parameters(num_columns, **settings):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, num_columns + 1)))
    settings |= {"data.path": in_memory.labelled(frame, "rows"), "data.target": "0"}
    experiment = job.prepare(resolve("table_mlp", settings), device_count=1).experiment
    return sum(leaf.size for leaf in jax.tree.leaves(experiment.weight_shapes().params))


def test_a_wide_table_gets_no_embeddings_unless_they_are_asked_for():
    plain = count_parameters(1001, **{"model.num_frequencies": 0})
    assert count_parameters(1001) == plain
    assert count_parameters(1001, max_embedded=None) > 6 * plain


def shops(num_rows):
    rng = np.random.default_rng(0)
    shop = rng.geometric(0.02, num_rows)
    names = np.char.add("shop ", shop.astype(str))
    return in_memory.labelled({"shop": names, "y": shop + rng.normal(size=num_rows)}, "rows")


def test_on_a_long_table_rarer_values_lose_their_flag_and_keep_their_mean(monkeypatch):
    spec = TableSpec(path=shops(2000), target="y", target_encoding=True)
    full = loaded_table(spec).parts["test"].inputs
    monkeypatch.setattr(choose_features, "_MOST_FLAGS", 2000 * 20)
    loaded = loaded_table(spec)
    fewer = loaded.parts["test"].inputs
    assert (full.shape[1], fewer.shape[1]) == (1 + 100, 1 + 20)
    np.testing.assert_array_equal(fewer[:, 0], full[:, 0])
    assert "shop 1" in loaded.encoder.features[0].values
    chosen = TableSpec(path=spec.path, target="y", target_encoding=True, max_categories=50)
    assert loaded_table(chosen).parts["test"].inputs.shape[1] == 1 + 50


def test_encoding_takes_little_more_memory_than_its_result(monkeypatch):
    monkeypatch.setattr(encoder, "_ROWS_AT_ONCE", 1000)
    loaded = loaded_table(TableSpec(path=shops(20_000), target="y", target_encoding=True))
    columns = loaded.parts["train"].columns
    tracemalloc.start()
    inputs = loaded.encoder.encode(columns, np.float32, np.arange(20_000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * inputs.values.nbytes
