"""What is settled before JAX starts, on made-up machines."""

import os
import time
from pathlib import Path

import jax
import pytest

from haiku_models import console
from haiku_models.cli.main import main
from haiku_models.config import loading
from haiku_models.config.resolve import resolve
from haiku_models.hardware import backends, hosts, nvidia
from haiku_models.training import devices

VISIBLE = "CUDA_VISIBLE_DEVICES"


@pytest.fixture(autouse=True)
def four_gpus(tmp_path, monkeypatch):
    tool = Path("nvidia-smi")
    tool.write_text(
        "#!/bin/sh\nprintf 'GPU-a, 900\\nGPU-b, 81000\\nGPU-c, 81000\\nGPU-d, 40000\\n'"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(nvidia.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(nvidia, "_held", [])
    monkeypatch.setenv(VISIBLE, "")
    monkeypatch.delenv(VISIBLE)


def test_runs_that_start_together_take_the_emptiest_gpus_in_turn():
    taken = []
    for count in (1, 2, 2):
        nvidia.take(count)
        taken.append(os.environ.pop(VISIBLE))
    assert taken == ["GPU-b", "GPU-c,GPU-d", "GPU-a,GPU-b"]


def test_a_users_list_of_gpus_is_kept_to():
    os.environ[VISIBLE] = "3,0,2"
    nvidia.take(2)
    assert os.environ[VISIBLE] == "3,0"


def slurm(tasks, index, node=0, **more):
    given = {"STEP_TASKS_PER_NODE": tasks, "LOCALID": index, "NODEID": node} | more
    return {f"SLURM_{name}": value for name, value in given.items()}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (slurm("1(x2)", 0, 1), [0, 1, 2, 3]),
        (slurm("4(x2),2", 1, 2), [2, 3]),
        (slurm("4", 3), [3]),
        (slurm("4", 3) | {VISIBLE: "3"}, [0]),
        (slurm("2", 1, GPUS_PER_TASK=2) | {VISIBLE: "2,3"}, [0, 1]),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_RANK": 0}, [0, 1]),
        (slurm("1", 0) | {"JAX_LOCAL_DEVICE_IDS": "2"}, None),
        ({}, None),
    ],
)
def test_a_nodes_gpus_are_divided_among_its_tasks(variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert nvidia.share_of_task() == expected


@pytest.mark.parametrize(
    ("words", "preallocates"),
    [
        ("predict run new.csv", False),
        ("sweep --config=none --over=a=1", False),
        ("train --config=none --jaxline_mode=eval", False),
        ("train --config=none", True),
    ],
)
def test_only_a_trainer_claims_a_gpus_memory_at_the_start(words, preallocates, monkeypatch):
    monkeypatch.setenv(name := "XLA_PYTHON_CLIENT_PREALLOCATE", "")
    monkeypatch.delenv(name)
    assert main(words.split()) == 2
    assert os.environ.get(name) == (None if preallocates else "false")


@pytest.mark.parametrize(
    ("recipe", "settings", "expected"),
    [
        ("table_mlp", {}, 1),
        ("table_mlp", {"batch_size": 4096}, 4),
        ("table_gln", {}, 1),
        ("rl_ppo", {}, 1),
        ("crystal_cgcnn", {"batch_size": 256}, 2),
        ("text_transformer_xl", {}, 1),
        ("text_transformer_xl", {"batch_size": 48, "sequence_length": 512}, 8),
        ("image_imagenet", {}, 8),
    ],
)
def test_by_default_a_small_batch_is_not_spread_over_eight_gpus(recipe, settings, expected):
    config = resolve(recipe, settings | ({} if recipe == "rl_ppo" else {"data.path": "unread"}))
    experiment = loading.load_class(config.experiment)("train", **config.experiment_kwargs)
    least = experiment.task.least_rows_per_device()
    assert devices.default_count(8, experiment.config.batch_size, least) == expected


def test_the_compilation_cache_loses_its_oldest_programs(monkeypatch):
    monkeypatch.setattr(backends, "MOST_COMPILED_BYTES", 25)
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    monkeypatch.setattr(type(jax.config), "values", {"jax_compilation_cache_dir": None})
    backends.keep_compilations(Path("cache"))
    (folder,) = Path("cache").iterdir()
    for name, (read, written) in {"a": (1, 9), "b": (5, 5), "c": (2, 2), "d": (8, 8)}.items():
        (folder / name).write_bytes(b"0123456789")
        os.utime(folder / name, (time.time() - read * 60, time.time() - written * 60))
    backends.keep_compilations(Path("cache"))
    assert sorted(path.name for path in folder.iterdir()) == ["a", "c"]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("INTERNAL: NCCL operation ncclCommInitRank failed: invalid usage", "NCCL_DEBUG=INFO"),
        ("NCCL operation failed: remote process exited or there was a network error", hosts.LOST),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9GiB", "haiku-models plan"),
    ],
)
def test_a_devices_error_is_told_as_what_it_is(text, told, capsys, monkeypatch):
    monkeypatch.setattr(hosts, "has_joined", lambda: True)
    monkeypatch.setattr(console, "exit_now", lambda status: None)

    def fail():
        raise RuntimeError(text)

    assert console.run_command(fail) == 1
    said = capsys.readouterr().err
    assert told in said
    assert (hosts.LOST in said) == (told == hosts.LOST)
