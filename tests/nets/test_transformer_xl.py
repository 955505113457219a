import functools
import itertools
import re

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from haiku_models import nets
from support import assert_close, jitted

V, D, H = 23, 8, 2
SMALL = {"vocab_size": V, "emb_dim": D, "num_layers": 2, "num_heads": H, "dense_dim": 12}
SMALL |= {"cutoffs": (6, 14), "dropout_prob": 0.0}
TOKENS = np.random.default_rng(0).integers(2, V, (3, 13))
X, LABELS = TOKENS[:, :-1], TOKENS[:, 1:]
EXTRA = np.random.default_rng(1).normal(size=(3, 4, 5)).astype("f")
EXTRA_MASK = np.arange(4)[None] < np.array([[4], [2], [0]])


@functools.cache
def model(method="__call__", memory=12, **sizes):
    def forward(*args, **kwargs):
        network = nets.TransformerXL(**SMALL | sizes)
        return getattr(network, method)(*args, is_training=False, cache_steps=memory, **kwargs)

    return jitted(forward)


def weights(transformed, *args, **kwargs):
    """Far larger than fresh ones, and nowhere zero, so that every term matters."""
    shapes = jax.eval_shape(transformed.init, jax.random.key(0), *args, **kwargs)[0]
    rng = np.random.default_rng(2)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype("f"), shapes)


def by_hand(params, tokens, extra, shrink, clamp):
    """One row's log-probabilities [T, V], from the paper's formulae, a query at a time."""
    named = {f"{m.replace('~/', '').partition('/')[2]}/{k}": v.astype(float) for m, k, v in
             hk.data_structures.traverse(params)}  # fmt: skip
    tables = [named[f"embedding/embeddings_{i}"] for i in range(3)]
    projections = [named.get(f"embedding/projection_{i}", np.eye(D)) for i in range(3)]
    vectors = np.concatenate([e @ p for e, p in zip(tables, projections, strict=True)])
    h, (u, v) = vectors[tokens] * D**0.5, (named[f"/r_{c}_bias"][0, 0] for c in "wr")
    frequencies = 10_000.0 ** (-2 * np.arange(D // 2) / D)

    for block in ("block_0", "block_1"):
        w = {name.removeprefix(f"{block}/"): value for name, value in named.items()}

        def heads(x, name, w=w):
            return (x @ w[f"attention/{name}"]).reshape(len(x), H, D // H)

        def norm(x, name, w=w):
            x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
            return x * w[f"{name}/scale"] + w[f"{name}/offset"]

        mixed = []
        for i, q in enumerate(heads(h, "query")):
            angles = np.outer(np.minimum(i - np.arange(i + 1), clamp), frequencies)
            r = heads(np.hstack([np.sin(angles), np.cos(angles)]), "position")
            own = ((q + u) * heads(h[: i + 1], "key") + (q + v) * r).sum(-1)
            scores = np.vstack([own, (q * heads(extra, "extra_key")).sum(-1)]) / (D // H) ** 0.5
            values = np.vstack([heads(h[: i + 1], "value"), heads(extra, "extra_value")])
            mixed.append((softmax(scores, axis=0)[..., None] * values).sum(0).ravel())
        h = norm(h + np.array(mixed) @ w["attention/output"], "attention_norm")
        hidden = np.maximum(h @ w["expand/w"] + w["expand/b"], 0)
        h = norm(h + hidden @ w["contract/w"] + w["contract/b"], "dense_norm")

    if shrink > 1:
        vectors[:6] = tables[0] @ named["embedding/output_projection"]
    logits = h @ vectors.T + named["embedding/bias"] - 10 * (np.arange(V) == 0)
    clusters = h @ named["embedding/cluster_weights"] + named["embedding/cluster_bias"]
    head = log_softmax(np.hstack([logits[:, :6], clusters]), axis=1)
    tails = [head[:, [6 + i]] + log_softmax(t, axis=1) for i, t in
             enumerate([logits[:, 6:14], logits[:, 14:]])]  # fmt: skip
    return np.hstack([head[:, :6], *tails])


@pytest.mark.slow
@pytest.mark.parametrize(("shrink", "clamp"), [(1, None), (2, 3)])
def test_it_computes_the_papers_formulae(shrink, clamp):
    whole = model(tail_shrink_factor=shrink, relative_pos_clamp_len=clamp)
    given = {"extra": EXTRA, "extra_mask": EXTRA_MASK}
    params = weights(whole, X, **given)
    found, _ = whole.apply(params, {}, None, X, **given)
    for row, tokens, extra, mask in zip(found, X, EXTRA, EXTRA_MASK, strict=True):
        expected = by_hand(params, tokens, extra[mask], shrink, clamp or 99)
        np.testing.assert_allclose(row, expected, atol=2e-5)
    assert np.abs(found[0] - by_hand(params, X[0], EXTRA[0], shrink, 2)).max() > 0.01


WIKITEXT = {"vocab_size": 267_735, "emb_dim": 210, "num_layers": 2, "num_heads": 10}
WIKITEXT |= {"cutoffs": (20_000, 40_000, 200_000)}
TINY = {"vocab_size": 7, "emb_dim": 16, "num_layers": 2, "cutoffs": []}


@pytest.mark.parametrize(
    ("sizes", "extra", "count"),
    [
        (WIKITEXT, None, 58_704_438),
        (WIKITEXT | {"tail_shrink_factor": 4}, None, 10_105_773),
        (TINY, None, 141_471),
        (TINY, np.zeros((3, 2, 16), "f"), 142_495),
    ],
)
def test_it_has_the_references_count_of_parameters(sizes, extra, count):
    network = hk.transform_with_state(lambda: nets.TransformerXL(**sizes)(X % 7, extra=extra))
    assert hk.data_structures.tree_size(jax.eval_shape(network.init, jax.random.key(0))[0]) == count


def fed(transformed, params, cuts, **given):
    state, found = {}, []
    for start, stop in itertools.pairwise(cuts):
        part, state = transformed.apply(params, state, None, X[:, start:stop], **given)
        found.append(part)
    return np.concatenate(found, axis=1)


@pytest.mark.slow
def test_whole_in_chunks_and_token_by_token_agree_while_the_memory_lasts():
    whole, given = model(), {"extra": EXTRA, "extra_mask": EXTRA_MASK}
    params = weights(whole, X, **given)
    expected = fed(whole, params, [0, 12], **given)
    for cuts in ([0, 5, 7, 12], range(13)):
        np.testing.assert_allclose(fed(whole, params, cuts, **given), expected, atol=2e-5)
    short = fed(model(memory=4), params, range(13), **given)
    np.testing.assert_allclose(short[:, :5], expected[:, :5], atol=2e-5)
    assert np.abs(short[:, 5:] - expected[:, 5:]).max(axis=2).min() > 1e-3


@pytest.mark.slow
def test_a_document_scores_the_same_alone_and_after_another():
    whole = model()
    params, second = weights(whole, X), np.insert(X[::-1, :7], 0, 1, axis=1)
    alone, state = whole.apply(params, {}, None, second)
    after, _ = whole.apply(params, state, None, second)
    inside, _ = whole.apply(params, state, None, np.hstack([X[:, :4], second]))
    np.testing.assert_allclose(after, alone, atol=2e-5)
    np.testing.assert_allclose(inside[:, 4:], alone, atol=2e-5)
    kept, _ = whole.apply(params, state, None, second, should_reset=np.zeros(second.shape, bool))
    assert np.abs(kept - alone).max() > 0.1


def test_padding_stays_hidden_in_the_memory():
    whole, mask = model(), np.tile(np.arange(12) < 9, (3, 1))
    params = weights(whole, X)
    states = [whole.apply(params, {}, None, x, mask)[1] for x in (X, np.where(mask, X, 5))]
    states[1] = jax.tree.map(lambda x: x.at[:, 9:].set(7) if x.ndim == 3 else x, states[1])
    np.testing.assert_array_equal(*(whole.apply(params, s, None, X, mask)[0] for s in states))


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"tail_shrink_factor": 2}, {"cutoffs": (), "remat": True}])
def test_the_loss_its_metrics_and_its_gradient_are_those_of_the_full_array(sizes):
    tokens = np.random.default_rng(3).integers(1, V, (40, 13))  # several blocks in each cluster
    x, mask = tokens[:, :-1], np.arange(12)[None] < np.arange(40)[:, None] % 13
    full, blocked = model(**sizes | {"remat": False}), model("loss", **sizes)
    params = weights(full, x)
    likeliest = np.argmax(full.apply(params, {}, None, x, mask)[0], axis=2)
    labels = np.where(np.arange(40)[:, None] % 3 == 1, likeliest, tokens[:, 1:])

    def plain(params):
        log_probs = full.apply(params, {}, None, x, mask)[0]
        return -(jnp.take_along_axis(log_probs, labels[..., None], 2)[..., 0] * mask).sum()

    total, expected = jax.value_and_grad(plain)(params)
    found, metrics = jax.grad(
        lambda params: blocked.apply(params, {}, None, x, labels, mask)[0], has_aux=True
    )(params)
    assert_close(found, jax.tree.map(lambda leaf: leaf / mask.sum(), expected))
    correct, total = np.array(likeliest == labels), float(total)
    assert jax.tree.map(float, metrics) == pytest.approx(
        {
            "loss": total / mask.sum(),
            "total_loss": total,
            "total_count": mask.sum(),
            "token_accuracy": correct[mask].mean(),
            "seq_accuracy": (correct | ~mask).all(axis=1).mean(),
            "log_probs": -total / 40,
        },
        rel=1e-5,
    )


@pytest.mark.slow
def test_the_loss_and_its_gradient_make_no_array_of_every_token_and_word_on_a_cpu():
    x, sizes = np.ones((8, 128), int), {"vocab_size": 5000, "cutoffs": (), "num_layers": 1}

    def largest(method, *args):
        network = model(method, **sizes)
        params = jax.eval_shape(network.init, jax.random.key(0), *args)[0]
        gradient = jax.grad(lambda p: jax.tree.leaves(network.apply(p, {}, None, *args))[0].sum())
        shapes = re.findall(r"<([\dx]+)xf32>", jax.jit(gradient).lower(params).as_text())
        return max(np.prod([*map(int, shape.split("x"))]) for shape in shapes)

    assert largest("__call__", x) == x.size * 5000
    assert largest("loss", x, x) <= x.size * 5000 / 4


@pytest.mark.parametrize(
    ("sizes", "given", "message"),
    [
        ({"cutoffs": (20_001,)}, {}, "below vocab_size, 23.*give an empty list"),
        ({"cutoffs": (9, 4)}, {}, "increasing"),
        ({"num_heads": 3}, {}, "multiple of num_heads, 3, got 8"),
        ({"tail_shrink_factor": 3}, {}, "tail_shrink_factor"),
        ({}, {"mask": np.ones((3, 11))}, r"mask: expected shape \[3, 12\], got \[3, 11\]"),
        ({}, {"extra": EXTRA[:2]}, r"extra: expected \[3, E, width\]"),
    ],
)
def test_wrong_arguments_are_named(sizes, given, message):
    with pytest.raises(ValueError, match=message):
        weights(model(**sizes), X, **given)


def test_a_memory_of_another_size_is_refused_and_a_token_out_of_range_is_not_clipped():
    whole = model()
    params = weights(whole, X)
    found, state = whole.apply(params, {}, None, np.where(np.arange(3)[:, None] == 1, V, X))
    assert np.isnan(found).any(axis=(1, 2)).tolist() == [False, True, False]
    with pytest.raises(ValueError, match=r"memory of 2 rows.*passing \{\} as the state"):
        whole.apply(params, state, None, X[:2])


def test_the_default_arguments_build():
    model = hk.transform_with_state(
        lambda x: nets.TransformerXL(num_layers=1)(x, is_training=False)
    )
    tokens = np.ones((2, 5), np.int32)
    params, state = jax.eval_shape(model.init, jax.random.key(0), tokens)
    assert jax.eval_shape(model.apply, params, state, None, tokens)[0].shape == (2, 5, 256)


@pytest.mark.slow
def test_fused_attention_has_the_same_parameters_outputs_and_gradients():
    mask = np.arange(12)[None] < np.array([[12], [7], [12]])

    def results(transformed, params):
        def loss(params):
            _, state = transformed.apply(params, {}, None, X, mask)
            log_probs, _ = transformed.apply(params, state, None, LABELS, mask)
            return jnp.sin(log_probs).mean()

        return jax.jit(jax.value_and_grad(loss))(params)

    plain, fused = (model(num_layers=1, fused_attention=flag) for flag in (False, True))
    params = weights(plain, X)
    assert jax.tree.structure(weights(fused, X)) == jax.tree.structure(params)
    assert_close(results(fused, params), results(plain, params))
