"""Models that are unusual but right pass, and what cannot apply is skipped."""

import dataclasses
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from broken_cases import REAL, ROWS, SEQUENCES, Dense, between, padded, parameter
from haiku_models import battery
from haiku_models.battery import Case, Padding, Permutation
from haiku_models.errors import UsageError


class Graph(NamedTuple):
    nodes: np.ndarray
    senders: np.ndarray
    receivers: np.ndarray


def result(case, name):
    return battery.check(case, only=name)[name]


def propagate(graph):
    messages = Dense()(graph.nodes)[graph.senders]
    return jax.ops.segment_sum(messages, graph.receivers, len(graph.nodes))


GRAPH = Graph(ROWS, np.array([0, 1, 1, 3, 2]), np.array([1, 0, 2, 2, 3]))


@pytest.mark.slow
def test_a_stateful_stochastic_model_of_a_tree_with_integers_and_flags():
    def forward(batch, is_training, mode):
        x = hk.Embed(embedding_matrix=ROWS)(batch["ids"]) * batch["numbers"][0]
        x = hk.dropout(hk.next_rng_key(), 0.5, x) if is_training and mode == "noisy" else x
        hk.set_state("calls", hk.get_state("calls", (), jnp.int32, jnp.zeros) + 1)
        return {"scores": Dense()(x), "best": x.argmax(axis=1), "nothing": None}

    batch = {"ids": np.array([3, 0, 1, 1]), "numbers": [ROWS.astype(np.float64)], "name": "a"}
    report = battery.check(forward, (batch, True, "noisy"))
    assert report.passed == list(battery.PROPERTIES[:14]), report


def test_a_model_of_integers_alone_skips_what_needs_floats():
    report = battery.check(lambda x: x // 2, (np.arange(8).reshape(4, 2),))
    assert report.ok, report
    assert report["gradients"].summary == "the model has no floating-point output"
    assert {"gradients", "dtypes", "padding"} <= set(report.skipped) - set(report.passed)


def test_results_that_are_not_finite_are_never_passed_as_equal():
    report = battery.check(between(jnp.log))
    assert report.failed == ["jit", "gradients"]
    assert {"vmap", "remat", "scan", "numpy_inputs", "pmap", "dtypes"} <= set(report.skipped)


def test_masked_logits_may_be_minus_infinity():
    case = Case(lambda x: jnp.where(np.arange(3)[None] < 2, Dense()(x), -jnp.inf), (ROWS,))
    assert battery.check(case, only=["jit", "gradients", "dtypes"]).failed == []


def test_parameters_without_a_gradient_are_listed():
    found = result(between(lambda x: x * jax.lax.stop_gradient(parameter(x))), "gradients")
    assert found.status == "passed"
    assert "these parameters get no gradient: culprit/p" in found.notes


@pytest.mark.slow
def test_a_head_that_is_not_used_is_a_note():
    def forward(x):
        Dense("value")(x)
        return Dense("policy")(x)

    report = battery.check(forward, (ROWS,))
    assert (report.failed, report.noted) == ([], ["gradients", "introspection"])
    assert {report[name].finding.module for name in report.noted} == {"value"}


def test_float64_draws_the_same_samples_and_widens_explicit_casts():
    def noisy(x):
        return hk.dropout(hk.next_rng_key(), 0.5, x) + jax.random.normal(hk.next_rng_key(), x.shape)

    assert result(between(noisy), "precision").verdict == "passed"
    lossy = between(lambda x: jnp.abs(x.astype(jnp.float32) + 1e6) - 1e6)
    assert result(lossy, "precision").verdict == "failed"


def test_a_last_layer_of_zeros_hides_no_gradient():
    case = Case(lambda x: hk.Linear(2, w_init=jnp.zeros)(Dense()(x)), (ROWS,))
    assert result(case, "gradients").notes == ()


def test_a_straight_through_estimator_in_a_loop_is_taken_as_meant():
    def rounded(x):
        return jax.lax.map(lambda row: row + jax.lax.stop_gradient(jnp.round(row) - row), x)

    found = result(between(rounded), "gradients")
    assert found.status == "passed"
    assert "stop_gradient (in culprit) changes the gradients" in found.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype),
        lambda x: jax.lax.scan(lambda c, y: (c + y, c), jnp.zeros(3, "f"), x.astype("f"))[1],
        lambda x: jax.lax.add(x, jnp.ones(x.shape, jnp.float32)),
        lambda x: jnp.maximum(x, x[:1]) + jnp.abs(x - x[:1]),
    ],
    ids=["a cast inside", "a float32 loop", "only float32", "ties and kinks"],
)
def test_finite_differences_raise_no_false_alarm(function):
    assert result(between(function), "gradients").status == "passed"


def test_an_explicit_cast_is_not_a_silent_promotion():
    found = result(between(lambda x: x.astype(jnp.float32) * np.float32(2)), "dtypes")
    assert found.status == "passed"
    assert "output is float32" in found.notes[0]


@pytest.mark.slow
def test_a_model_that_computes_in_bfloat16_is_judged_at_that_precision():
    def half(x):
        x = x.astype(jnp.bfloat16)
        return (jnp.exp(x * 0.3 + 0.1) * x - x).astype(jnp.float32)

    report = battery.check(between(half), only=["jit", "remat", "gradients"])
    assert report.ok, report
    assert "0.0078" in report.tolerance


@pytest.mark.slow
def test_every_kind_of_draw_uses_its_key_once():
    def draws(x):
        key = hk.next_rng_key()
        either = jax.lax.cond(x[0, 0] > 0, jax.random.normal, jax.random.uniform, key)
        folded = hk.next_rng_key()
        steps = jax.lax.map(
            lambda i: jax.random.normal(jax.random.fold_in(folded, i)), jnp.arange(2)
        )
        others = [
            jax.random.randint(hk.next_rng_key(), (), 0, 5),
            jax.random.permutation(hk.next_rng_key(), 3)[0],
            hk.scan(lambda c, _: (c + jax.random.normal(hk.next_rng_key()), None), 0.0, x)[0],
        ]
        return x + either + steps.sum() + sum(others)

    assert result(between(draws), "rng").status == "passed"


def test_a_fixed_key_is_noted():
    case = between(lambda x: x + jax.random.normal(jax.random.key(0), x.shape))
    assert "culprit draws from a fixed key" in result(case, "rng").notes[0]


@pytest.mark.slow
def test_initialising_from_the_data_is_allowed():
    def centred(x):
        start = lambda shape, dtype: x.mean(axis=0, keepdims=True)  # noqa: E731
        return x - hk.get_parameter("centre", (1, 3), x.dtype, start)

    report = battery.check(between(centred), only=["jit", "vmap", "scan"])
    assert report.ok, report
    assert "not tried in init" in report["vmap"].notes[0]


@pytest.mark.slow
def test_a_graph_is_permuted_with_its_edges_relabelled():
    def relabel(order, graph):
        new = np.argsort(order)
        return (graph._replace(senders=new[graph.senders], receivers=new[graph.receivers]),)

    axes = (Graph(0, None, None),)
    right = Case(propagate, (GRAPH,), permutation=Permutation(axes, 0, relabel))
    assert result(right, "permutation").status == "passed"
    unmended = Case(propagate, (GRAPH,), permutation=Permutation(axes, 0))
    assert result(unmended, "permutation").status == "failed"


@pytest.mark.slow
def test_outputs_in_the_padding_may_change_if_they_are_declared():
    x, real = padded(SEQUENCES, 1), padded(REAL, 0)

    def check(**more):
        padding = Padding((padded(SEQUENCES, 9), real), **more)
        return result(between(lambda x, real: x, (x, real), padding=padding), "padding").status

    assert (check(), check(real=real)) == ("failed", "passed")


def test_rows_that_are_copies_are_made_to_differ():
    case = between(lambda x, ids: x[::-1], (np.ones((4, 3)), np.arange(4)), batch_independence=True)
    report = battery.check(case, only="batch_independence")
    assert report.failed == ["batch_independence"]
    assert "copies of each other" in report.tolerance


@pytest.mark.slow
def test_state_and_keys_with_a_row_for_each_example_are_split_with_the_batch():
    def forward(x, keys):
        memory = hk.get_state("memory", x.shape, x.dtype, jnp.ones) * Dense()(x)
        hk.set_state("memory", memory)
        return memory + jax.vmap(lambda key: jax.random.uniform(key, (3,)))(keys)

    inputs, names = (
        (ROWS, jax.random.split(jax.random.key(0), 4)),
        ["vmap", "pmap", "batch_independence"],
    )
    report = battery.check(forward, inputs, only=names, batch_independence=True, data_parallel=True)
    assert report.passed == names, report


def test_noise_in_the_inputs_dtype_is_no_loss_of_accuracy():
    case = between(lambda x: x + jax.random.normal(hk.next_rng_key(), x.shape, x.dtype))
    assert "other samples in bfloat16" in result(case, "dtypes").notes[0]


def test_bytes_may_be_cast_to_float32():
    case = Case(
        lambda x: Dense()(x.astype(jnp.float32) / 255),
        (np.arange(12, dtype=np.uint8).reshape(4, 3),),
    )
    assert result(case, "dtypes").status == "passed"


def test_a_step_that_half_precision_swallows_is_no_wrong_gradient():
    case = between(lambda x: (100 + parameter(x, 1e-4) * x).astype(jnp.bfloat16))
    assert result(case, "gradients").verdict == "passed"


def test_a_dataclass_works_once_it_is_registered():
    @dataclasses.dataclass
    class Pair:
        x: np.ndarray

    def forward(pair):
        return Pair(Dense()(pair.x))

    with pytest.raises(UsageError, match="register_dataclass"):
        battery.check(forward, (Pair(ROWS),))
    jax.tree_util.register_dataclass(Pair)
    assert battery.check(forward, (Pair(ROWS),), only=["jit", "introspection"]).ok


def test_a_time_major_batch_is_split_along_its_own_axis():
    case = between(
        lambda x: x.cumsum(axis=0),
        (SEQUENCES.swapaxes(0, 1),),
        batch_axis=1,
        batch_independence=True,
        data_parallel=True,
        causality=battery.Causality(0, 0),
    )
    names = ["pmap", "batch_independence", "causality"]
    assert battery.check(case, only=names).passed == names


@pytest.mark.slow
def test_the_callers_modes_and_arrays_are_left_as_they_were():
    before, x = dict(jax.config.values), jnp.array(ROWS)
    with jax.enable_x64(True), jax.debug_nans(True):
        assert battery.check(lambda x: Dense()(x), (x,), only=["jit", "pmap", "gradients"]).ok
    assert dict(jax.config.values) == before
    np.testing.assert_array_equal(x, ROWS)
