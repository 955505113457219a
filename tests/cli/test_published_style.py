"""An experiment with the habits of published jaxline code, and nothing of ours in it."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest

from haiku_models.compat import legacy
from processes import Launch, Python, newest, on_hosts
from support import assert_same_bits, metric_rows, saved, saved_experiment

pytestmark = pytest.mark.slow

FILES = {
    "paper/shapes.py": """
import enum, chex
class Split(enum.Enum):
    TRAIN, TEST = 1, 2

@chex.dataclass
class Tally:
    seen: chex.Array
""",
    "paper/tokenizers.py": "SCALE = 2.0\n",  # An installed package has this name too.
    "paper/config.py": """
from jaxline import base_config
from ml_collections import ConfigDict
from paper import shapes

def get_config():
    config = base_config.get_base_config()
    config.training_steps, config.checkpoint_dir, config.restore_path = 6, "run", None
    config.interval_type, config.log_train_data_interval = "steps", 1
    config.save_checkpoint_interval, config.best_model_eval_metric = 2, "score"
    own = dict(split=shapes.Split.TRAIN, decay=None, epochs=3, training_steps=1)
    config.experiment_kwargs = ConfigDict(dict(config=dict(own, model=dict(name="resnet50", k=1))))
    return config.lock()
""",
    "paper/experiment.py": """
import functools, sys
from absl import app, flags, logging
import jax, jax.numpy as jnp, numpy as np, optax
from jax.config import config as jax_config
from jaxline import experiment, platform, utils
from paper import shapes
import tokenizers

FLAGS = flags.FLAGS
flags.DEFINE_float("rate", 0.1, "The learning rate.")

class Experiment(experiment.AbstractExperiment):
    NON_BROADCAST_CHECKPOINT_ATTRS = {"_noise": "noise"}

    @property
    def CHECKPOINT_ATTRS(self):
        return {"_params": "params", "_opt_state": "opt_state", "_tally": "tally"}

    def __init__(self, mode, init_rng, config):
        super().__init__(mode=mode, init_rng=init_rng)
        assert config.split is shapes.Split.TEST and config.decay == 0.5 and tokenizers.SCALE == 2
        assert FLAGS.config.checkpoint_dir and FLAGS.config.restore_path is None
        self._params = self._opt_state = self._tally = None
        self._noise, self._optimizer = np.random.default_rng(0), optax.adam(FLAGS.rate)
        self._update = jax.pmap(self._one_step, "i", donate_argnums=(0, 1))

    def _one_step(self, params, opt_state, tally, rng, x):
        target = x + jax.random.normal(rng, [2])
        grads = jax.lax.pmean(jax.tree_map(lambda w: w - target, params), "i")
        updates, opt_state = self._optimizer.update(grads, opt_state)
        tally = tally.replace(seen=tally.seen + jax.lax.axis_index("i") + 1)
        return jax.tree_multimap(jnp.add, params, updates), opt_state, tally

    def step(self, global_step, rng, writer):
        devices = jax.local_devices()
        if self._params is None:
            logging.info("Initialising on host %d of %d.", jax.host_id(), jax.host_count())
            self._params = jax.device_put_replicated({"w": jnp.zeros(np.product([1, 2]))}, devices)
            self._opt_state = jax.pmap(self._optimizer.init)(self._params)
            self._tally = utils.bcast_local_devices(shapes.Tally(seen=jnp.zeros(())))
        x = jax.device_put_sharded([self._noise.normal(3.0)] * len(devices), devices)
        self._params, self._opt_state, self._tally = self._update(
            self._params, self._opt_state, self._tally, rng, x)
        writer.write_images(utils.get_first(global_step), {"weights": np.eye(2)})
        return {"w": utils.get_first(self._params)["w"][0], "seen": self._tally.seen}

    def evaluate(self, global_step, rng, writer):
        assert isinstance(self._opt_state[0], optax.ScaleByAdamState)
        return {"score": jnp.clip(utils.get_first(self._tally).seen, a_max=99)}

def main(argv):
    FLAGS.config.training_steps += 1
    factory = functools.partial(platform.create_checkpointer)
    platform.main(Experiment, argv, checkpointer_factory=factory)

if __name__ == "__main__":
    flags.mark_flag_as_required("config")
    app.run(main)
""",
}
OWN = ["--config=paper/config.py", "--rate", "0.2", "--config.experiment_kwargs.config.split=TEST"]
OWN += ["--config.experiment_kwargs.config.decay=0.5"]
TRAIN = ["train", "--experiment=paper/experiment.py:Experiment", *OWN, "--legacy_jax"]


@pytest.fixture(autouse=True)
def paper(in_scratch_folder):
    Path("paper").mkdir()
    for name, source in FILES.items():
        Path(name).write_text(source)


def test_it_resumes_to_the_same_bits_and_runs_in_every_mode():
    whole = Launch(*TRAIN, "--devices=2", "--config.checkpoint_dir=whole").done()
    assert "Initialising on host 0 of 1." in whole.stderr
    Launch(*TRAIN, "--devices=2", "--config.training_steps=3").done()
    Launch(*TRAIN, "--devices=2", "--jaxline_mode=train_eval_multithreaded").done()
    assert_same_bits(saved_experiment("run"), saved_experiment("whole"))
    assert saved("run")[1]["devices/_tally/0"].tolist() == [6, 12]
    assert [row for row in metric_rows("run") if "train/w" in row] == metric_rows("whole")
    assert saved("run", "best")[1]["jaxline/best_eval_metric_value"] == 6
    assert any(b"\x89PNG" in file.read_bytes() for file in Path("run/tensorboard").iterdir())

    other = Launch(*TRAIN, "--jaxline_mode=eval_test", "--config.random_seed=1").done()
    assert "was trained otherwise: random_seed" in other.stderr
    assert "_tally differed between the 2 devices" in other.stderr
    assert metric_rows("run")[-1] == {"step": 6, "eval_test/score": 6}
    assert saved("run", "best-eval_test")[0] == 6
    assert "--rate: 0.2 there, 0.3 here" in Launch(*TRAIN, "--rate=0.3").done(2).stderr
    assert "unknown flag --rat." in Launch(*TRAIN, "--rat=0.3").done(2).stderr.replace(";", ".")


def test_a_script_with_its_own_main_runs_and_stops_on_a_signal():
    script = ["run", "--devices=2", "paper/experiment.py", *OWN, "--legacy_jax", "--logtostderr"]
    assert "Run folder: run" in Launch(*script).done().stdout
    assert newest("run") == 7
    with Launch(*script, "--config.training_steps=999999") as endless:
        endless.until(lambda: newest("run") > 7).send(signal.SIGTERM).done(143)
    assert [row["step"] for row in metric_rows("run")] == [*range(1, newest("run") + 1)]


def test_each_device_of_each_host_gets_its_own_state_back():
    for steps in (3, 6):
        for own in on_hosts(*TRAIN, "--devices=2", f"--config.training_steps={steps}"):
            own.done()
    np.testing.assert_array_equal(saved("run")[1]["devices/_tally/0"], [6, 12, 18, 24])


def test_without_the_flag_the_error_suggests_it():
    assert "jax.config has been removed. To run old" in Launch(*TRAIN[:-1]).done(2).stderr
    Path("old.py").write_text("import jax\njax.tree_map(abs, 1)")
    assert Launch("run", "old.py").done(1).stderr.endswith(f"add {legacy.FLAG}.\n")
    Path("old.py").write_text("import jax\njax.tree_mop(abs, 1)")
    assert legacy.FLAG not in Launch("run", "old.py").done(1).stderr


def test_the_deterministic_switch_gives_xla_flags_that_it_knows():
    Launch(*TRAIN, "--deterministic").done()
    flags = json.loads(Path("run/environment.json").read_text())["xla_flags"]
    assert "--xla_gpu_deterministic_ops=true" in flags


def test_jaxlines_own_suite_passes_but_for_a_test_of_jax_itself():
    """That one expects a ZeroDivisionError from pmap over no devices."""
    words = ["--pyargs", "jaxline", "-p", "haiku_models.compat", "-p", "no:cacheprovider", "-q"]
    shorter_naps = "import time; nap = time.sleep; time.sleep = lambda long: nap(min(long, 0.5))"
    done = Python("-m", "pytest", *words, first=shorter_naps)
    assert "1 failed, 42 passed" in done.done(1).stdout
    assert "FAILED utils_test.py::TreePsumTest::testEmpty - ValueError" in done.stdout


OPEN_ENDED = """
import threading
import optax
from absl import app, flags
from jaxline import base_config, experiment, platform, utils
from ml_collections import ConfigDict

def get_config(rate):
    config = base_config.get_base_config()
    config.update(checkpoint_dir="run", interval_type="steps", log_train_data_interval=1)
    config.training_steps, config.schedule = None, optax.cosine_decay_schedule(float(rate), 9)
    return config

class Experiment(experiment.AbstractExperiment):
    NON_BROADCAST_CHECKPOINT_ATTRS = {"_w": "w"}

    def __init__(self, mode, init_rng):
        self._w = 0

    def should_run_step(self, global_step, config):
        return global_step < 12

    def step(self, **unused):
        self._w += 1
        return {"test/w": self._w, "parts": {"a": 1}}

    def evaluate(self, **unused):
        return {"remark": "words", "w": self._w + flags.FLAGS.config.random_seed}

def main(argv):
    state = ConfigDict(dict(global_step=10, experiment_module={"w": 100}))
    utils.GLOBAL_CHECKPOINT_DICT["latest"] = utils.CheckpointNT(
        threading.local(), [utils.SnapshotNT(0, state)])
    platform.main(Experiment, argv)
    newest = utils.GLOBAL_CHECKPOINT_DICT["latest"].history[-1]
    print("kept", newest.pickle_nest.experiment_module.w)

if __name__ == "__main__":
    app.run(main)
"""


def test_a_script_that_restores_and_ends_its_run_by_itself():
    Path("own.py").write_text(OPEN_ENDED)
    words = ["run", "own.py", "--config=own.py:0.1"]
    once = ["--jaxline_mode=eval", "--config.one_off_evaluate", "--config.checkpoint_dir=none"]
    assert "evaluated step 10  w 142" in Launch(*words, *once).done().stderr
    assert "kept 102" in Launch(*words).done().stdout
    assert "Resuming run at step 12" in Launch(*words).done().stderr
    for seed in (0, 1):
        Launch(*words, "--jaxline_mode=eval", f"--config.random_seed={seed}").done()
    assert metric_rows("run") == [
        *({"step": step, "test/w": 90 + step, "train/parts/a": 1} for step in (11, 12)),
        *({"step": 12, "validation/w": w} for w in (102, 103)),
    ]
    assert "inside of schedule" in Launch(*words[:2], "--config=own.py:0.5").done(2).stderr
