"""What a researcher writes in an experiment of their own works, or is refused in words."""

import signal
from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from haiku_models.errors import UsageError
from haiku_models.launch import job
from haiku_models.runs import directions
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.streaming import Stream
from processes import Launch
from support import (
    Linear,
    advance,
    assert_same_bits,
    metric_rows,
    run,
    shared_state,
    toy,
    toy_config,
)

CELL = """
import functools, numpy as np, support
SCALE, HP = 1.0, {"power": 2}
def helper(x, factor):
    return x * SCALE * factor
class Squash:
    def __init__(self, width):
        self.width = width
    def __call__(self, x):
        return x / self.width
squash, doubled = Squash(3), functools.partial(helper, factor=5)
class Mine(support.Toy):
    dropout_rate, shift, history = 0.1, np.array([7.0]), []
    def loss(self, outputs, batch):
        self.history.append(len(outputs))
        return squash(doubled(outputs - batch["targets"] + self.shift)) ** HP["power"]
"""


def cell(source=CELL):
    names = {"__name__": "__main__"}
    exec(source, names)
    return names["Mine"]


def folder_of(cls):
    return job.prepare(toy_config(checkpoint_dir=None), cls).folder.path


def test_editing_a_notebooks_class_or_what_it_uses_starts_a_new_run():
    first = folder_of(cell())
    assert folder_of(cell(f"# A remark.\nunused = 3\n{CELL}\nMine.history.append(1)")) == first
    edits = [(": 2", ": 4"), ("x * S", "x / S"), ("1.0", "2.0"), ("0.1", "0.2"), ("7.0", "8.0")]
    edits += [("(3)", "(4)"), ("=5", "=6"), ("x / self", "x * self"), ("+ self", "- self")]
    assert len({first, *(folder_of(cell(CELL.replace(*edit))) for edit in edits)}) == 10


@pytest.mark.slow
def test_a_notebooks_run_that_was_named_without_its_code_is_found(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(job.notebooks, "hashes", lambda cls: {})
        older, _ = run(toy_config(checkpoint_dir=None, training_steps=1), cell())
    assert (
        run(toy_config(checkpoint_dir=None, training_steps=1), cell())[0].folder.path
        == older.folder.path
    )
    assert folder_of(cell()) == older.folder.path != folder_of(cell(CELL.replace("0.1", "0.2")))


@pytest.mark.parametrize(
    ("higher", "names"),
    [
        (True, "r2 validation/R2 top5_accuracy f1_macro roc_auc_SR-p53 neg_mse log_likelihood"),
        (True, "returns accuracy5 roc_auc_hearing_loss"),
        (False, "rmse_return dice_loss negative_log_likelihood calibration_error greedy_regret"),
        (None, "score coverage mapping"),
    ],
)
def test_a_metrics_name_gives_its_direction_or_none(higher, names):
    assert {directions.is_higher_better(name) for name in names.split()} == {higher}


class Scored(Linear):
    def validate(self, weights):
        r2 = 1 - super().validate(weights)["loss"] / self.data["targets"].var()
        return {"r2": r2, "merit": r2}


@pytest.mark.slow
def test_the_best_r2_is_the_highest_and_an_unknown_metric_must_be_told():
    _, result = run(toy_config(best_model_eval_metric="r2"), Scored)
    seen = [row["validation/r2"] for row in metric_rows("run") if "validation/r2" in row]
    assert result["metrics"]["validation/r2"] == max(seen) > min(seen)
    unknown = {"best_model_eval_metric": "merit", "checkpoint_dir": "other"}
    with pytest.raises(UsageError, match="is a higher or a lower 'merit' better"):
        run(toy_config(**unknown), Scored)
    told = toy_config(best_model_eval_metric_higher_is_better=True, **unknown)
    assert run(told, Scored)[1]["step"] == result["step"]


def with_loss(function):
    loss = lambda self, outputs, batch: function(outputs[:, None], batch["targets"])  # noqa: E731
    return toy(type("Mine", (Linear,), {"loss": loss}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        lambda column, y: (column - y) ** 2,
        lambda column, y: jnp.abs(y - column * jnp.ones(1)).mean(axis=-1),
        lambda column, y: jnp.where(y > 0, -column, column),
        lambda column, y: (column.reshape(16, 1) - y) ** 2,
    ],
)
def test_a_loss_that_sets_a_column_against_a_row_is_refused(loss):
    for _ in range(2):  # JAX's caches must not hide it the second time.
        with pytest.raises(UsageError, match=r"shapes \[16, 1\] and \[16\], .* to \[16, 16\]"):
            advance(with_loss(loss), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        lambda column, y: (column - y[None, :]) ** 2,
        lambda column, y: (jnp.exp(column.T - column) * (y[:, None] > y)).mean(axis=1),
        lambda column, y: jnp.abs(column * jnp.arange(16.0) - y[:, None]),
    ],
)
def test_a_loss_that_means_pairs_or_has_another_axis_of_that_size_is_allowed(loss):
    with jax.numpy_rank_promotion("allow"):
        experiment = advance(with_loss(loss), 1)
    assert np.isfinite(experiment.trainer.program.metrics()[0]["loss"]).all()


ROWS = Linear.training_data(None)


def example(index):
    return {name: array[index] for name, array in ROWS.items()}


class WithoutData(GradientExperiment):
    def forward(self, inputs, is_training):
        return hk.Linear(1, name="line")(inputs)[:, 0]

    def loss(self, outputs, batch):
        return (outputs - batch["targets"]) ** 2

    def validate(self, weights):
        return {"loss": 0.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    "stream",
    [
        (103, example),
        (103, list(map(example, range(103))).__getitem__),
        Stream(103, lambda i, rng: example(i)),
    ],
)
def test_a_stream_alone_trains_as_the_same_data_on_the_devices_does(stream):
    streamed = toy(type("Mine", (WithoutData,), {"training_stream": lambda self: stream}))
    weights = [shared_state(advance(own, 5)).weights for own in (streamed, toy(Linear))]
    streamed.close()
    np.testing.assert_allclose(*(own.params["line"]["w"] for own in weights), rtol=1e-5)


def test_a_batch_source_is_made_once_is_given_each_step_once_and_needs_no_seed_axis():
    def trained(shaped):
        steps = []

        def batch_source(self):
            own = []

            def batch(step):
                own.append(step)
                steps[:] = own
                rows = example(np.arange(16) + step)
                return {name: shaped(array) for name, array in rows.items()}

            return batch

        cls = type("Mine", (WithoutData,), {"batch_source": batch_source})
        state = shared_state(advance(toy(cls), 2, 4))
        assert steps == [0, 1, 2, 3]
        return state

    assert_same_bits(trained(lambda array: array), trained(lambda array: array[None]))
    with pytest.raises(UsageError, match=r"batch_source: expected arrays \[16, ...\] or \[1, 16"):
        trained(lambda array: array[:5])


SCRIPT = """
import pathlib, time, support
from absl import app
from jaxline import platform, utils
class Mine(support.Linear):
    def validate(self, weights):
        pathlib.Path("validating").touch()
        time.sleep(0.3)
        return super().validate(weights)
app.run(lambda argv: platform.main(Mine, argv, checkpointer_factory=utils.InMemoryCheckpointer))
"""


@pytest.mark.slow
def test_a_script_with_a_flagfile_and_its_own_checkpointer_stops_cleanly():
    Path("mine.py").write_text(SCRIPT)
    Path("recipe.py").write_text("from support import toy_config as get_config")
    Path("flags.txt").write_text("# A remark\n--config=recipe.py\n--config.training_steps=54321\n")
    words = "run", "mine.py", "--flagfile=flags.txt", "--config.validation_interval=10"
    with Launch(*words) as launch:
        launch.until(Path("validating").exists).send(signal.SIGTERM).done(128 + signal.SIGTERM)
    assert "for 54,321 steps" in launch.stderr
    assert launch.stderr.endswith("was left to the script's own checkpointer_factory.\n")
    assert "Traceback" not in launch.stderr
