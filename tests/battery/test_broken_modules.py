"""Each property can fail, and then names the module at fault."""

import dataclasses
import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from broken_cases import (
    BROKEN,
    MORE_PADDING,
    NOTES,
    REAL,
    ROWS,
    SEQUENCES,
    Culprit,
    Dense,
    between,
    in_a_recurrence,
    parameters_in_lax_scan,
    running_sum,
    traced,
)
from haiku_models import battery, nets


def finding(case, name):
    return battery.check(case, only=name)[name].finding


def test_every_property_has_a_broken_module():
    assert {name for name, _ in BROKEN} == set(battery.PROPERTIES)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fault"), BROKEN)
def test_a_broken_module_fails_and_is_named(name, fault):
    make, words = BROKEN[name, fault]
    report = battery.check(make(), only=name)
    assert (report.noted, report.failed) == (
        ([name], []) if (name, fault) in NOTES else ([], [name])
    )
    assert report[name].finding.module == "culprit"
    assert words in " ".join(report[name].lines())
    assert "before" not in report[name].finding.detail or fault == "a stopped branch"


@pytest.mark.slow
def test_the_same_frame_around_a_sound_module_passes_everything():
    case = between(
        lambda x, real: jnp.tanh(x) * real[..., None].astype(x.dtype),
        (SEQUENCES, REAL),
        batch_independence=True,
        data_parallel=True,
        padding=MORE_PADDING,
        causality=battery.Causality(),
        permutation=battery.Permutation(1, 1),
    )
    report = battery.check(case, strict=True, updates_state=False, stochastic=False)
    assert (report.failed, report.skipped) == ([], ["state"])


@pytest.mark.slow
def test_a_sound_memory_streams():
    causality = battery.Causality(streams=True)
    case = between(running_sum(-1), (SEQUENCES,), causality=causality, updates_state=True)
    names = ["state", "causality"]
    assert battery.check(case, only=names, strict=True).passed == names


@pytest.mark.parametrize(
    ("norm", "is_training"),
    [
        (nets.BatchNorm, False),
        (nets.BatchNorm, True),
        (functools.partial(hk.BatchNorm, True, True, 0.9), False),  # Its children hold its state.
    ],
)
def test_a_wrong_mode_is_the_fault_of_the_module_that_passed_it_on(norm, is_training):
    class Block(hk.Module):
        def __call__(self, x, is_training):
            return norm(name="norm")(x, not is_training)

    class Net(hk.Module):
        def __call__(self, x, *, is_training):
            return Block()(x, is_training)

    case = battery.Case(
        lambda x: Net()(x, is_training=is_training), (ROWS,), updates_state=is_training
    )
    found = finding(case, "state")
    assert found.module == "net/block"
    assert f"net/block/norm gets is_training={not is_training}" in found.detail


def test_a_model_that_should_be_stochastic_and_is_not_fails():
    assert "with any key" in finding(between(jnp.tanh, stochastic=True), "rng").summary


def test_the_stop_that_matters_is_named_and_a_softmaxs_is_not():
    def forward(x):
        x = hk.to_module(lambda x: jax.nn.softmax(x))("first")(Dense()(x))
        x = Culprit(lambda x: x * jax.lax.stop_gradient(x))(x)
        return hk.to_module(lambda x: jax.nn.softmax(x))("last")(x)

    assert finding(battery.Case(forward, (ROWS,)), "gradients").module == "culprit"


@pytest.mark.slow
@pytest.mark.parametrize(
    "key",
    [
        ("rank_promotion", "a bare vector"),
        ("dtypes", "a float32 constant"),
        ("tracer_leaks", "a global list"),
        ("gradients", "a rule that is 1% off"),
    ],
)
def test_a_fault_of_one_kind_fails_one_property(key):
    assert battery.check(BROKEN[key][0](), strict=True).failed == [key[0]]


def test_the_size_of_the_gap_is_the_true_one():
    case = battery.Case(lambda x: Culprit(lambda y: y + 0.25 * traced(y))(x), (ROWS,))
    expected = f"differs by 0.25, in values up to {np.abs(ROWS + 0.25).max():.3g}"
    assert expected in finding(case, "jit").detail


def test_of_two_faults_the_one_that_runs_first_is_named():
    class Off(hk.Module):
        def __call__(self, x):
            return x + traced(x)

    def forward(x):
        second, first = Off("a_second"), Off("z_first")
        return first(x) + second(2 * x)

    assert finding(battery.Case(forward, (ROWS,)), "jit").module == "z_first"


def test_in_a_loop_the_first_bad_iteration_counts():
    """From the next iteration on, the module before the culprit has NaN too."""
    found = finding(in_a_recurrence(lambda x: jnp.log(x + 0.3)), "jit")
    assert found.module == "culprit"
    assert " of 4, its output has nan" in found.detail


def test_a_parents_own_code_is_not_blamed_on_its_children():
    def parent(x):
        return Dense("second")(jnp.sqrt(Dense("first")(x)))

    found = finding(battery.Case(lambda x: Culprit(parent)(x), (ROWS,)), "jit")
    assert found.module == "culprit"
    assert "input of culprit/second has nan" in found.detail


def test_code_outside_any_module_is_not_blamed_on_one():
    for forward in (lambda x: jnp.sqrt(Dense()(x)), lambda x: Dense()(jnp.sqrt(x))):
        found = finding(battery.Case(forward, (ROWS,)), "jit")
        assert found.module is None
        assert "outside any module" in found.detail


def test_a_fault_inside_hk_vmap_is_found():
    def forward(x):
        return hk.vmap(lambda row: Dense()(Culprit(jnp.log)(row)), split_rng=False)(x)

    assert finding(battery.Case(forward, (ROWS,)), "jit").module == "culprit"


def test_a_mask_of_minus_infinity_is_not_the_first_bad_value():
    def forward(x):
        mask = jnp.where(jnp.arange(3) < 2, 0, -jnp.inf)[None] + 0 * x
        attend = hk.to_module(lambda x, mask: jax.nn.softmax(x + mask))("attend")
        return Culprit(jnp.log)(attend(x, mask) - 0.5)

    assert finding(battery.Case(forward, (ROWS,)), "jit").module == "culprit"


def test_a_nan_that_a_module_fills_in_is_not_the_first_bad_value():
    def forward(x):
        return Culprit(jnp.log)(hk.to_module(lambda x: jnp.nan_to_num(x))("fill")(x))

    assert (
        finding(battery.Case(forward, (np.where(ROWS > 1, np.nan, ROWS),)), "jit").module
        == "culprit"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "key",
    [
        ("gradients", "a rule that is 1% off"),
        ("causality", "one step ahead"),
        ("jit", "a small error"),
    ],
)
def test_logits_masked_with_a_huge_number_hide_no_fault(key):
    case = BROKEN[key][0]()
    masked = dataclasses.replace(case, forward=lambda x: case.forward(x).at[..., 0].set(-1e9))
    assert finding(masked, key[0]).module == "culprit"


def test_an_index_out_of_range_gets_its_own_hint():
    case = battery.Case(lambda ids: hk.Embed(embedding_matrix=ROWS)(ids), (np.array([0, 4]),))
    assert "out of range" in finding(case, "gradients").hint


def test_a_model_that_raises_fails_every_property_and_is_told_once():
    def refuse(x):
        raise KeyError("no such feature")

    report = battery.check(between(refuse))
    assert report.failed == list(battery.PROPERTIES[:14])
    assert str(report).count("no such feature") == 1
    assert {report[name].finding.module for name in report.failed} == {"culprit"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (parameters_in_lax_scan, "hk.scan in place of jax.lax.scan"),
        (
            lambda x: jax.lax.cond(x[0, 0] > 0, hk.Linear(3), lambda y: y, x),
            "hk.cond in place of jax.lax.cond",
        ),
        (
            lambda x: jax.lax.fori_loop(0, 2, lambda _, y: hk.Linear(3)(y), x),
            "hk.fori_loop in place of jax.lax.fori_loop",
        ),
        (lambda x: jax.remat(hk.Linear(3))(x), "hk.remat in place of jax.remat"),
    ],
)
def test_haiku_inside_a_jax_transform_names_the_replacement(function, advice):
    report = battery.check(between(function), only=["scan", "tracer_leaks"])
    assert report.failed == ["scan", "tracer_leaks"]
    assert all(advice in report[name].finding.hint for name in report.failed)


def test_undeclared_mixing_of_rows_is_a_note_and_declared_a_failure():
    case = BROKEN["pmap", "a batch mean"][0]()
    result = battery.check(dataclasses.replace(case, data_parallel=False), only="pmap")["pmap"]
    assert result.status == "passed"
    assert "changes the results, from culprit on" in result.notes[0]
    assert result.strict().status == "failed"


@pytest.mark.slow
def test_tiny_first_weights_hide_no_fault():
    """At these weights, the leak moves the output by less than its rounding."""

    def forward(x):
        tiny = hk.Linear(3, with_bias=False, w_init=hk.initializers.Constant(1e-7))
        return x + tiny(Culprit(lambda x: jnp.flip(x, 1))(x))

    case = battery.Case(forward, (SEQUENCES,), permutation=battery.Permutation(1, 1))
    assert finding(case, "permutation")
