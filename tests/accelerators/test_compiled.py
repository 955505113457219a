"""The real updates, compiled for eight H100s that are not here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from accept import models
from haiku_models.training import blocks

pytestmark = pytest.mark.slow

RESNET = {
    "data.path": "icons.npz",
    "precision": "bfloat16",
    "batch_size": 256,  # too large for blocks of steps
    "model.name": "resnet",
    "model.blocks_per_group": "1,1",
    "model.channels_per_group": "32,64",
}
ONE_GROUP = RESNET | {"model.blocks_per_group": 1, "model.channels_per_group": 32}
RUNS = {
    "resnet": ("image_cifar10", RESNET),
    "resnet, per device": ("image_cifar10", ONE_GROUP | {"batch_norm": "per_device"}),
    "gln": ("table_gln", {}),
    "cgcnn": ("crystal_cgcnn", {"data.path": "crystals", "model.num_convs": 1}),
    "transformer_xl": (
        "text_transformer_xl",
        {"data.path": "book.txt", "batch_size": 16, "model.num_layers": 1},
    ),
    "mlp": ("table_mlp", {}),
    "ppo": ("rl_ppo", {"env.name": "brax:inverted_pendulum", "env.kwargs.backend": "spring"}),
}


def with_norms(count):
    """Batch norm exchanges once in each pass. Gradients and metrics share one all-reduce."""
    return {"all-gather": count, "all-reduce": 1, "reduce-scatter": count}


COLLECTIVES = {
    "resnet": with_norms(5),  # A shortcut's goes with that of the convolution beside it.
    "resnet, per device": {"all-reduce": 1},
    "gln": {"all-gather": 1, "all-reduce": 1},
    "cgcnn": with_norms(2),
    "transformer_xl": {"all-reduce": 1},
    "mlp": {"all-reduce": 1},
    "ppo": {"all-reduce": 64 + 5},  # one in each update, and the advantages' and other statistics
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    models.write_images(folder / "icons.npz", 320, 32)
    models.write_crystals(folder / "crystals", 80)
    models.write_book(folder / "book.txt", 2000)
    command = sys.executable, Path(__file__).with_name("compile_for_h100.py"), json.dumps(RUNS)
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if "from the `plan` extra" in done.stderr:
        pytest.skip("needs the `plan` extra, or the environment that ./run.sh makes")
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", RUNS)
def test_the_state_is_wholly_donated_and_nothing_calls_the_host(programs, name):
    assert programs[name]["donated"] == programs[name]["state"] > 0
    assert programs[name]["host_calls"] == 0


@pytest.mark.parametrize("name", RUNS)
def test_the_collectives_are_those_expected(programs, name):
    assert programs[name]["collectives"] == COLLECTIVES[name]


@pytest.mark.parametrize("target", ["lowered", "tpu"])
@pytest.mark.parametrize("name", RUNS)
def test_no_work_around_of_a_cpus_is_in_it(programs, name, target):
    """Each of those has a barrier, which tests/accelerators/test_platforms.py shows."""
    text = programs[name][target]
    assert "stablehlo.while" in text
    assert "optimization_barrier" not in text
    assert "callback" not in text


def test_convolutions_go_to_cudnn_in_bfloat16(programs):
    calls = [line for line in programs["resnet"]["compiled"].splitlines() if "__cudnn$conv" in line]
    assert len(calls) == 3 * 6 - 1  # One 1x1 layer is a product, and the images need no gradient.
    assert all("= (bf16[" in line for line in calls)


def test_an_agent_has_thousands_of_environments_there(programs):
    assert programs["ppo"]["batch_size"] == 2048


def test_a_gln_adds_without_atomics(programs):
    assert " scatter(" not in programs["gln"]["compiled"]


@pytest.mark.parametrize("name", ["gln", "mlp", "cgcnn", "transformer_xl", "ppo"])
def test_short_steps_are_in_a_loop_that_never_waits_for_the_host(programs, name):
    """A GPU waits at a conditional, and in a loop of unknown length."""
    of_a_block = f"{blocks.SCOPE}/while/body/while"
    lines = [line for line in programs[name]["compiled"].splitlines() if of_a_block in line]
    length = blocks.STEPS_WITHOUT_DATA if name == "ppo" else blocks.STEPS
    (loop,) = (line for line in lines if f'{of_a_block}"' in line and " while(" in line)
    assert f'"known_trip_count":{{"n":"{length}"}}' in loop
    assert not [line for line in lines if " while(" in line and "known_trip_count" not in line]
    assert not [line for line in lines if " conditional(" in line]


def test_batch_norm_reads_its_input_once_for_both_statistics(programs):
    """The kernels that sum a convolution's whole output. A guess at the mean reads a slice."""
    text = programs["resnet, per device"]["compiled"]
    fusions = re.findall(r"^%?\S+ \((.*)\) -> .*\{\n((?:.+\n)*?)\}", text, re.MULTILINE)
    sums = [
        len(re.findall(r" reduce\(.*/jvp\(.*batchnorm", body))
        for parameters, body in fusions
        if "bf16[32,32,32,32]" in parameters and " slice(" not in body
    ]
    assert [count for count in sums if count] == [2] * 3


def test_the_compiler_without_a_gpu_leaves_other_commands_quiet(programs):
    script = (
        "from haiku_models.planning import compiler; compiler.use(); "
        "from haiku_models.hardware import backends; print(backends.start()[0].platform)"
    )
    variables = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    variables["CUDA_VISIBLE_DEVICES"] = ""
    command = sys.executable, "-c", script
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("cpu\n", "")
