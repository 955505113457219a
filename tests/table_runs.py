"""Small runs of `table_mlp`, whose few shapes share their compiled programs."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd

import haiku_models as hm
from haiku_models.config.resolve import resolve
from haiku_models.data import in_memory
from haiku_models.launch import job

SMALL = {"hidden_sizes": (16,), "num_members": 2, "training_steps": 200, "batch_size": 64}
SETTINGS = {"model.hidden_sizes": [16], "model.num_members": 2, "training_steps": 200}
SETTINGS |= {"batch_size": 64, "data.target": "y", "checkpoint_dir": "run"}


def dotted(keys):
    """Keys with a dot are given with two underscores."""
    return {key.replace("__", "."): value for key, value in keys.items()}


def train(frame, **keys):
    return hm.train("table_mlp", SETTINGS | dotted(keys), data=frame, devices=1)


def prepared(frame, cls=None, **keys):
    """The experiment with its data loaded, and nothing trained."""
    settings = SETTINGS | {"data.path": in_memory.labelled(frame, "data")} | dotted(keys)
    return job.prepare(resolve("table_mlp", settings), cls, 1).experiment


def numbers(count, columns="abc", seed=0):
    """A frame of normal columns, and a generator for whatever is added."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.normal(size=(count, len(columns))), columns=[*columns]), rng


def exported(model):
    model.export("out")
    return jax.export.deserialize(bytearray(Path("out/model.jax").read_bytes()))
