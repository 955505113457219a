"""Deliberately broken modules, each called "culprit", between two sound ones."""

import itertools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from haiku_models.battery import Case, Causality, Padding, Permutation

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(4, 3)).astype(np.float32)
SEQUENCES = RNG.normal(size=(2, 5, 3)).astype(np.float32)
KEPT = []


class Culprit(hk.Module):
    def __init__(self, function):
        super().__init__(name="culprit")
        self.function = function

    def __call__(self, *arguments):
        return self.function(*arguments)


class Dense(hk.Module):
    """A linear layer that needs no random numbers, which take most of the time to compile."""

    def __call__(self, x):
        weights = hk.get_parameter("w", (3, 3), x.dtype, hk.initializers.Constant(ROWS[:3] / 2))
        return x @ weights


def between(function, inputs=(ROWS,), **declared):
    def forward(x, *rest):
        return Dense("after")(Culprit(function)(Dense("before")(x), *rest))

    return Case(forward, inputs, **declared)


def parameter(x, value=0.5):
    return hk.get_parameter("p", (), x.dtype, hk.initializers.Constant(value))


def counts_its_calls():
    calls = itertools.count(1)
    return lambda x: x * next(calls)


def wrong_backward(factor):
    @jax.custom_vjp
    def square(x):
        return x * x

    square.defvjp(lambda x: (x * x, x), lambda x, g: (factor(x) * 2 * x * g,))
    return square


def is_split():
    return jax.lax.axis_size("i") > 1


def keeps_its_mean(x):
    hk.set_state("mean", hk.get_state("mean", (), x.dtype, jnp.zeros) + x.mean())
    return x


def traced(x):
    return isinstance(x, jax.core.Tracer)


@jax.custom_batching.custom_vmap
def wrong_when_mapped(x):
    return x


wrong_when_mapped.def_vmap(lambda size, batched, x: (x - x.mean(axis=0, keepdims=True), True))


def noise_from_the_host():
    """The backward pass needs the noise. Under remat it draws again, and gets other numbers."""
    draws = []

    def draw(x):
        draws.append(x)
        return np.full(x.shape, 1 + (len(draws) > 1 and np.array_equal(draws[-2], x)), np.float32)

    def function(x):
        like = jax.ShapeDtypeStruct(x.shape, jnp.float32)
        draws.clear()
        return x * jax.pure_callback(draw, like, jax.lax.stop_gradient(x))

    return function


def counter_in_python():
    """It means to count steps, but a compiled loop traces it once."""
    calls = itertools.count()

    def function(x):
        hk.set_state("steps", hk.get_state("steps", (), init=jnp.zeros) + 1)
        return x + next(calls)

    return function


def growing_state(x):
    hk.set_state("seen", jnp.concatenate([hk.get_state("seen", (1, 3), init=jnp.zeros), x]))
    return x


def parameters_in_lax_scan(x):
    return jax.lax.scan(lambda _, row: (None, row * parameter(row)), None, x)[1]


def key_in_lax_scan(x):
    def step(_, row):
        return None, row + jax.random.normal(hk.next_rng_key(), row.shape)

    return jax.lax.scan(step, None, x)[1]


def one_key_twice(x):
    key = hk.next_rng_key()
    return x * jax.random.uniform(key, x.shape) + jax.random.normal(key, x.shape)


def in_place(x):
    x *= 2
    return x


def memory_order(x):
    return x.flatten("K").reshape(x.shape) if isinstance(x, np.ndarray) else x


def first(function):
    """With the culprit first, so that it gets the NumPy arrays."""
    return Case(lambda x: Dense("after")(Culprit(function)(x)), (ROWS,))


def keeps_its_input(x):
    KEPT.append(x)
    return x


class NoRepr(hk.Module):
    def __call__(self, x):
        return 2 * x

    def __repr__(self):
        raise NotImplementedError("no summary")


def mean_over_everything(x, real):
    return (x * real[..., None]).mean(axis=1)


def with_capacity(x):
    chosen = jax.nn.one_hot(x.argmax(axis=1), 3)
    return x * chosen * (chosen.cumsum(axis=0) <= 1)


def variance_from_squares(x):
    x = x + 1000
    variance = jnp.mean(x * x, axis=0, keepdims=True) - jnp.mean(x, axis=0, keepdims=True) ** 2
    return x / jnp.sqrt(jnp.abs(variance) + 1)


def counter(step):
    def function(x):
        hk.set_state("steps", hk.get_state("steps", (), init=jnp.zeros) + step)
        return x

    return function


def running_sum(stored):
    """Along axis 1, and from call to call. It should store the last of its sums."""

    def function(x):
        sums = x.cumsum(axis=1) + hk.get_state("sum", (len(x), 1, 3), x.dtype, jnp.zeros)
        hk.set_state("sum", sums[:, stored][:, None])
        return sums

    return function


def only_in_float32(function):
    return lambda x: function(x) if x.dtype == jnp.float32 else x


def padded(array, value):
    return np.concatenate([array, np.full_like(array[:, :2], value)], axis=1)


def in_a_recurrence(function):
    def forward(x):
        def step(carry, row):
            carry = jnp.tanh(after(culprit(before(carry + row))))
            return carry, carry

        before, culprit, after = Dense("before"), Culprit(function), Dense("after")
        return hk.scan(step, jnp.zeros(3, x.dtype), x)[1]

    return Case(forward, (ROWS,))


REAL = np.ones((2, 5), np.float32)
MORE_PADDING = Padding((padded(SEQUENCES, 7), padded(REAL, 0)))

# By property and fault: a function that makes the case, and words that the finding must have.
BROKEN = {
    ("jit", "a Python counter"): (lambda: between(counts_its_calls()), "forward, its output"),
    ("jit", "a branch on a value"): (
        lambda: between(lambda x: x if x.sum() > 0 else -x),
        "jnp.where or hk.cond",
    ),
    ("jit", "a sum that XLA simplifies"): (
        lambda: between(lambda x: (x + 1e8) - 1e8),
        "forward, its output differs",
    ),
    ("jit", "a small error"): (
        lambda: between(lambda x: x * (1.001 if traced(x) else 1)),
        "rounding explains",
    ),
    ("jit", "only the gradient"): (
        lambda: between(wrong_backward(lambda x: 2 if traced(x) else 1)),
        "backward, the gradient of its input",
    ),
    ("jit", "NumPy's numbers in init"): (
        lambda: between(lambda x: x * parameter(x, RNG.normal())),
        "its initial 'p'",
    ),
    ("jit", "a NaN"): (lambda: between(jnp.log), "its output has nan"),
    ("vmap", "mixing the mapped axis"): (lambda: between(wrong_when_mapped), "forward"),
    ("vmap", "a callback that cannot be mapped"): (
        lambda: between(lambda x: jax.pure_callback(np.tanh, jax.typeof(x), x)),
        "vmap_method",
    ),
    ("remat", "a side effect"): (lambda: between(noise_from_the_host()), "visit 2 of 2"),
    ("scan", "a Python counter"): (lambda: between(counter_in_python()), "Python code runs once"),
    ("scan", "growing state"): (lambda: between(growing_state), "float32[5, 3] after apply"),
    ("scan", "parameters in lax.scan"): (
        lambda: between(parameters_in_lax_scan),
        "Use hk.scan in place of jax.lax.scan",
    ),
    ("numpy_inputs", "writing in place"): (lambda: first(in_place), "writes into its argument"),
    ("numpy_inputs", "a JAX method"): (lambda: first(lambda x: x.at[0].set(0)), "jnp.asarray"),
    ("numpy_inputs", "memory order"): (lambda: first(memory_order), "transposed"),
    ("pmap", "a batch mean"): (
        lambda: between(lambda x: x - x.mean(axis=0, keepdims=True), data_parallel=True),
        "cross_replica_axis",
    ),
    ("pmap", "a sum where a mean belongs"): (
        lambda: between(
            lambda x: x - jax.lax.psum(x.mean(axis=0, keepdims=True), "i"), axis_name="i"
        ),
        "split over 4 devices",
    ),
    ("pmap", "no gradient through the exchange"): (
        lambda: between(
            lambda x: x - jax.lax.pmean(jax.lax.stop_gradient(x) if is_split() else x, "i").mean(),
            axis_name="i",
        ),
        "backward",
    ),
    ("pmap", "an average that each device keeps to itself"): (
        lambda: between(keeps_its_mean, axis_name="i"),
        "devices end with different state",
    ),
    ("pmap", "a look at the devices"): (
        lambda: between(lambda x: x * (1 + len(jax.sharding.get_abstract_mesh().axis_names))),
        "on 4 devices differs",
    ),
    ("gradients", "a rule that is 1% off"): (
        lambda: between(wrong_backward(lambda x: 1.01)),
        "finite differences give",
    ),
    ("gradients", "a wrong rule in a loop"): (
        lambda: in_a_recurrence(wrong_backward(lambda x: 2)),
        "finite differences give",
    ),
    ("gradients", "a wrong rule beside stop_gradient"): (
        lambda: between(lambda x: wrong_backward(lambda x: 2)(x) + jax.lax.stop_gradient(x)),
        "finite differences give",
    ),
    ("gradients", "a NaN from the other branch"): (
        lambda: between(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0)),
        "backward, the gradient of its input has nan",
    ),
    ("gradients", "a norm of zeros at the start"): (
        lambda: between(lambda x: x + jnp.linalg.norm(parameter(x, 0.0)[None])),
        "the gradient of its parameter 'p'",
    ),
    ("gradients", "a while loop"): (
        lambda: between(lambda x: jax.lax.while_loop(lambda y: y.max() < 9, lambda y: y + 1, x)),
        "A while loop has no gradient",
    ),
    ("gradients", "a wrong rule that float64 would not reach"): (
        lambda: between(only_in_float32(wrong_backward(lambda x: 2))),
        "finite differences give",
    ),
    ("gradients", "a stopped branch"): (
        lambda: between(lambda x: x + jax.lax.stop_gradient(jnp.tanh(x))),
        "stop_gradient (in culprit) changes",
    ),
    ("precision", "a variance that cancels"): (
        lambda: between(variance_from_squares),
        "They are lost at",
    ),
    ("precision", "an overflow on the way"): (
        lambda: between(lambda x: jnp.log1p(jnp.exp(x + 100))),
        "lost at exp (broken_cases.py, line",
    ),
    ("precision", "a detour through float16"): (
        lambda: between(lambda x: x.astype(jnp.float16).astype(x.dtype)),
        "rounded to half precision",
    ),
    ("precision", "digits lost in a loop"): (
        lambda: in_a_recurrence(lambda x: jnp.abs(x + 1e6) - 1e6),
        "lost at add",
    ),
    ("state", "a counter that stands still"): (
        lambda: between(counter(0), updates_state=True),
        "does not update",
    ),
    ("state", "a counter that should stand still"): (
        lambda: between(counter(1), updates_state=False),
        "apply changes state",
    ),
    ("state", "a counter that serves nothing"): (lambda: between(counter(0)), "neither used"),
    ("rng", "dropout in evaluation"): (
        lambda: between(lambda x: hk.dropout(hk.next_rng_key(), 0.5, x), stochastic=False),
        "with another key differs",
    ),
    ("rng", "dropout with a fixed key"): (
        lambda: between(lambda x: hk.dropout(jax.random.key(0), 0.5, x), stochastic=True),
        "a fixed key",
    ),
    ("causality", "a memory of the wrong step"): (
        lambda: between(running_sum(0), (SEQUENCES,), causality=Causality(streams=True)),
        "in two calls differs",
    ),
    ("dtypes", "a promotion that the next layer refuses"): (
        lambda: Case(
            lambda x: hk.to_module(lambda a, b: jax.lax.add(a, b))("next")(
                Culprit(lambda y: y * ROWS)(x), x
            ),
            (ROWS,),
        ),
        "its output is float32[4, 3], and",
    ),
    ("dtypes", "a float32 constant"): (
        lambda: between(lambda x: x * jnp.ones((1, 3), jnp.float32)),
        "becomes float32[4, 3] (broken_cases.py, line",
    ),
    ("dtypes", "a logarithm of what rounds to 0"): (
        lambda: between(lambda x: jnp.log(1 - jax.nn.sigmoid(jnp.abs(x) + 7))),
        "-inf",
    ),
    ("dtypes", "a NumPy scalar"): (lambda: between(lambda x: x / np.sqrt(2)), "silently promoted"),
    ("dtypes", "cancellation"): (
        lambda: between(lambda x: jnp.abs(x + 1000) - 1000),
        "differs from float32",
    ),
    ("dtypes", "a division by a lost difference"): (
        lambda: between(lambda x: x / (jnp.abs(x * x + 1e4) - 9999)),
        "not finite",
    ),
    ("rng", "NumPy's numbers"): (
        lambda: between(lambda x: x + RNG.normal(size=x.shape).astype(x.dtype)),
        "two results for the same key",
    ),
    ("rng", "one key twice"): (lambda: between(one_key_twice), "uses a key twice"),
    ("rng", "a key in lax.scan"): (lambda: between(key_in_lax_scan), "hk.scan"),
    ("tracer_leaks", "a global list"): (lambda: between(keeps_its_input), "float32[4, 3] is still"),
    ("rank_promotion", "a bare vector"): (
        lambda: between(lambda x: x + jnp.ones(3, x.dtype)),
        "b[None, :]",
    ),
    ("introspection", "a shape that depends on data"): (
        lambda: between(lambda x: x[x[:, 0] > 0]),
        "depends on the data",
    ),
    ("introspection", "a repr that raises"): (
        lambda: Case(lambda x: NoRepr("culprit")(Dense("before")(x)), (ROWS,)),
        "tabulate raised",
    ),
    ("batch_independence", "a softmax over rows"): (
        lambda: between(lambda x: jax.nn.softmax(x, axis=0), batch_independence=True),
        "changes the others",
    ),
    ("batch_independence", "one row leaks into one"): (
        lambda: between(lambda x: x.at[1].add(x[3] / 100), batch_independence=True),
        "changing rows 2, 3",
    ),
    ("padding", "a mean over the padded length"): (
        lambda: between(mean_over_everything, (SEQUENCES, REAL), padding=MORE_PADDING),
        "with more padding differs",
    ),
    ("padding", "no mask"): (
        lambda: between(
            lambda x, real: jax.nn.softmax(x, axis=1), (SEQUENCES, REAL), padding=MORE_PADDING
        ),
        "forward, its output",
    ),
    ("padding", "a NaN gradient from the padding"): (
        lambda: between(
            lambda x, real: jnp.where(real[..., None], x / real[..., None], 0),
            (SEQUENCES, REAL),
            padding=MORE_PADDING,
        ),
        "backward",
    ),
    ("causality", "one step ahead"): (
        lambda: between(
            lambda x: x.at[:, 2].add(x[:, 3] / 100), (SEQUENCES,), causality=Causality()
        ),
        "from position 3 on",
    ),
    ("causality", "only the sign of the future"): (
        lambda: between(
            lambda x: 1.0 * (jnp.roll(x, -1, 1) > 0), (SEQUENCES,), causality=Causality()
        ),
        "changes earlier outputs",
    ),
    ("batch_independence", "experts with a capacity"): (
        lambda: between(with_capacity, batch_independence=True),
        "changes the others",
    ),
    ("permutation", "a running sum"): (
        lambda: between(lambda x: x.cumsum(1), (SEQUENCES,), permutation=Permutation(1, 1)),
        "reordered inputs differs",
    ),
    ("permutation", "the first member"): (
        lambda: between(lambda x: x[:, 0], (SEQUENCES,), permutation=Permutation(1, None)),
        "forward, its output",
    ),
}

# These are no wrong number and no crash, so they fail only a strict case.
NOTES = {
    ("pmap", "an average that each device keeps to itself"),
    ("gradients", "a stopped branch"),
    ("precision", "a detour through float16"),
    ("dtypes", "a float32 constant"),
    ("dtypes", "a NumPy scalar"),
    ("state", "a counter that serves nothing"),
    ("rank_promotion", "a bare vector"),
}
