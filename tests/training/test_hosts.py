"""Two real processes on loopback, against one."""

import json
import signal
import socket
from pathlib import Path

import pytest

import kinds
from haiku_models.cli.main import main
from haiku_models.errors import UsageError
from haiku_models.hardware import hosts
from processes import Launch, newest, on_hosts
from support import assert_close, assert_same_bits, metric_rows, saved_experiment

pytestmark = pytest.mark.slow

EXPERIMENT = """
import jax, numpy as np
from haiku_models import nets
from haiku_models.config import base
from haiku_models.training.streaming import Stream
from support import Toy

def get_config():
    config = base.gradient_config("rows.py:Rows")
    config.training_steps, config.checkpoint_dir, config.log_train_data_interval = 30, "run", 10.0
    settings = config.experiment_kwargs.config
    settings.batch_size, settings.optimizer.name, settings.optimizer.decay_steps = 16, "sgd", 30
    settings.validation_interval, settings.eval_batch_size = 10, 32
    return config

DATA = Toy.training_data(None)

class Rows(Toy):
    '''Streamed, with batch norm, dropout, and a state for each row.'''

    def training_data(self):
        return None

    def training_stream(self):
        def read(index, rng):
            with open(f"read-by-{jax.process_index()}-of-{jax.process_count()}", "a") as file:
                file.write(f"{rng.bit_generator.seed_seq.entropy}\\n")
            return jax.tree.map(lambda array: array[index].astype("f"), DATA)
        return Stream(103, read)

    def forward(self, inputs, is_training):
        hidden = nets.MLP([99], 7, dropout_rate=0.2)(inputs, is_training)
        return nets.BatchNorm()(hidden, is_training).mean(axis=1)

    def init(self, key):
        return super().init(key)._replace(rows=np.zeros(16, "f"))

    def update(self, state, batch, ctx):
        new, metrics = super().update(state, batch, ctx)
        return new._replace(rows=state.rows + batch["targets"]), metrics

    def validate(self, weights):
        outputs = self.map_examples(self.outputs, weights, DATA["inputs"])
        return {"loss": np.mean((outputs - DATA["targets"]) ** 2), "count": len(outputs)}
"""
TRAIN = ["train", "--config=rows.py"]
ENDLESS = ["--config.training_steps=999999", "--config.save_checkpoint_interval=0.3"]


@pytest.fixture(autouse=True)
def rows(in_scratch_folder):
    Path("rows.py").write_text(EXPERIMENT)


def state(folder):
    return {k: v for k, v in saved_experiment(folder).items() if "/program/state/" in k}


def test_two_by_two_agree_with_one_by_four_in_both_modes_and_checkpoints_cross():
    assert main([*TRAIN, "--devices=4", "--config.checkpoint_dir=one"]) == 0
    chief, other = (
        own.done() for own in on_hosts(*TRAIN, "--devices=2", "--config.training_steps=10")
    )
    assert "on 4 CPU devices in 2 processes" in chief.stderr
    assert "Run folder: run" in chief.stdout
    assert "run" not in other.stdout + other.stderr
    for host in range(2):
        read = map(json.loads, Path(f"read-by-{host}-of-2").read_text().splitlines())
        assert {own[2] for own in read if own} == set(range(8 * host, 8 * host + 8))
    sharded = ["--devices=2", "--config.parallelism=sharded", "--config.training_steps=20"]
    chief, _ = (own.done() for own in on_hosts(*TRAIN, *sharded))
    assert "at step 10" in chief.stderr
    assert main([*TRAIN, "--devices=1"]) == 0
    assert_close(state("run"), state("one"))
    assert_close(metric_rows("run"), metric_rows("one"))
    assert metric_rows("run")[-1]["test/count"] == 103
    evaluated = [own.done() for own in on_hosts(*TRAIN, "--jaxline_mode=eval")]
    assert "test (103 rows)" in evaluated[0].stdout


def test_when_either_process_dies_the_other_says_so_and_a_restart_ends_the_same():
    for victim, number in ((1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGTERM)):
        before, both = newest("run"), on_hosts(*TRAIN, *ENDLESS)
        with both[0], both[1]:
            both[victim].until(lambda before=before: newest("run") > before).send(number)
            if number == signal.SIGKILL:
                assert hosts.LOST in both[1 - victim].done(1).stderr
                assert "Traceback" not in both[1 - victim].stderr
            else:
                said = [own.done(143).stderr for own in both]
                assert all(f"Step {newest('run'):,} is saved" in text for text in said)
    length = f"--config.training_steps={newest('run') + 5}"
    for folder in ("run", "whole"):
        for own in on_hosts(*TRAIN, length, f"--config.checkpoint_dir={folder}"):
            own.done()
    assert_same_bits(kinds.outcome("run"), kinds.outcome("whole"))


def test_slurms_tasks_join_only_when_asked_and_must_have_one_config():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"--coordinator=127.0.0.1:{free.getsockname()[1]}"
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2"}
    tasks = [slurm | {"SLURM_PROCID": k, "SLURM_LOCALID": k} for k in "01"]
    words = [[*TRAIN, "--distributed", address, f"--config.random_seed={k}"] for k in "01"]
    for own in [Launch(*given, **task) for given, task in zip(words, tasks, strict=True)]:
        assert "Process 1 was launched otherwise than process 0" in own.done(2).stderr
        assert "random_seed: 0 there, 1 here" in own.stderr
    assert "on 1 CPU device." in Launch(*TRAIN, **tasks[1]).done().stderr


def test_open_mpi_5s_ranks_find_each_other():
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"JAX_COORDINATOR_PORT": str(free.getsockname()[1])}
    job |= {"PMIX_NAMESPACE": "prterun-node-1-7@1", "OMPI_VERSION": "5.0.11"}
    job |= {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    ranks = [job | {"OMPI_COMM_WORLD_RANK": k, "OMPI_COMM_WORLD_LOCAL_RANK": k} for k in "01"]
    words = [[*TRAIN, "--distributed", f"--config.random_seed={k}"] for k in "01"]
    for own in [Launch(*given, **rank) for given, rank in zip(words, ranks, strict=True)]:
        assert "random_seed: 0 there, 1 here" in own.done(2).stderr


def test_on_several_hosts_open_mpi_5s_ranks_meet_where_mpirun_was_launched(monkeypatch):
    def address(rank, host):
        job = {"PMIX_NAMESPACE": "prterun-node-1-7@1", "OMPI_COMM_WORLD_RANK": rank}
        job |= {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
        for name, value in (job | {"PMIX_HOSTNAME": host}).items():
            monkeypatch.setenv(name, value)
        return hosts.mpirun_address()

    assert address("0", "node-1.cluster") == address("1", "node-2")
    assert address("1", "node-2").partition(":")[0] == "node-1"
    with pytest.raises(UsageError, match="Add --coordinator"):
        address("0", "node-2")
