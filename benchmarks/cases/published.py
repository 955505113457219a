"""Models from published Haiku packages, each called as its own docs call it, in a small size.

Install the packages without their dependencies, several of which would bring another JAX:

    .venv/bin/pip install --no-deps --target=DIR -r benchmarks/cases/requirements.txt

Each function imports its own package, so that one that is missing costs only its own cases.
"""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from haiku_models.battery import Case, Causality

SENDERS = np.array([0, 1, 1, 2, 3, 4, 5, 5, 2])
RECEIVERS = np.array([1, 0, 2, 3, 2, 5, 4, 0, 4])
TOKENS = np.array([1, 4, 2, 6, 3, 0, 5, 2])
NODES = 6


def normal(*shape: int) -> np.ndarray:
    """Seeded noise."""
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def _graph(nodes: Any, edges: Any = None, whole: Any = None) -> Any:
    import jraph

    sizes = np.array([NODES]), np.array([len(SENDERS)])
    return jraph.GraphsTuple(nodes, edges, RECEIVERS, SENDERS, whole, *sizes)


def _geometric(name: str, arguments: Callable[[], tuple[Any, ...]]) -> Callable[[], Case]:
    def make() -> Case:
        from haiku_geometric import nn

        def forward(nodes: Any, senders: Any, receivers: Any) -> Any:
            return getattr(nn, name)(*arguments())(nodes, senders, receivers)

        return Case(forward, (normal(NODES, 3), SENDERS, RECEIVERS))

    return make


def _graph_network() -> Case:
    import jraph

    def update() -> Any:
        return jraph.concatenated_args(hk.nets.MLP([4, 3]))

    def forward(graph: Any) -> Any:
        return jraph.GraphNetwork(update(), update(), update())(graph).globals

    return Case(forward, (_graph(normal(NODES, 3), normal(len(SENDERS), 2), normal(1, 2)),))


def _egnn() -> Case:
    from egnn_jax import EGNN

    def forward(graph: Any, positions: Any) -> Any:
        return EGNN(4, 2, num_layers=1)(graph, positions)

    return Case(forward, (_graph(normal(NODES, 2)), normal(NODES, 3)))


def _e3nn(make: Callable[[Any], Any], **declared: Any) -> Callable[[], Case]:
    def case() -> Case:
        import e3nn_jax as e3nn

        def forward(x: Any) -> Any:
            return make(e3nn)(e3nn.IrrepsArray("2x0e + 2x1o", x)).array

        return Case(forward, (normal(4, 8),), **declared)

    return case


def _alphafold(name: str, settings: dict[str, Any], *inputs: Any) -> Callable[[], Case]:
    def make() -> Case:
        from alphafold.model import modules

        config = ConfigDict(settings)
        shared = ConfigDict({"zero_init": True, "subbatch_size": 2, "deterministic": False})
        shared.update(use_flash_attention=False, use_flash=False)
        sizes = [] if name == "TriangleMultiplication" else [3]
        return Case(lambda *given: getattr(modules, name)(config, shared, *sizes)(*given), inputs)

    return make


def _mlp_gpt() -> Case:
    from mlp_gpt_jax.mlp_gpt_jax import MLPGpt

    def forward(tokens: Any) -> Any:
        return MLPGpt(num_tokens=7, dim=4, seq_len=len(TOKENS), depth=1, attn_dim=2)(tokens)

    return Case(forward, (TOKENS,), causality=Causality(0, 0))


def _progen() -> Case:
    from progen_transformer.progen import ProGenBase

    sizes = {"num_tokens": 7, "dim": 6, "seq_len": len(TOKENS), "heads": 2, "dim_head": 4}

    def forward(tokens: Any) -> Any:
        return ProGenBase(depth=1, window_size=4, **sizes)(tokens)

    return Case(forward, (TOKENS,), causality=Causality(0, 0))


def _made() -> Case:
    from surjectors.nn import MADE

    return Case(
        lambda y: MADE(3, [6], 2)(y),
        (normal(4, 3),),
        batch_independence=True,
        causality=Causality(),
    )


def _masked_autoregressive_flow() -> Case:
    import distrax
    from surjectors import MaskedAutoregressive
    from surjectors.nn import MADE

    def affine(params: jax.Array) -> Any:
        return distrax.ScalarAffine(params[..., 0], jnp.exp(params[..., 1]))

    def forward(y: Any) -> Any:
        return MaskedAutoregressive(MADE(3, [6], 2), affine).inverse_and_likelihood_contribution(y)

    return Case(forward, (normal(4, 3),), batch_independence=True)


def _periodic_convolution() -> Case:
    from jax_cfd.ml.layers import PeriodicConv2D

    return Case(lambda x: PeriodicConv2D(2, (3, 3))(x), (normal(4, 6, 3),))


_TRIANGLE = {"equation": "ikc,jkc->ijc", "num_intermediate_channel": 2}
CASES: dict[str, Callable[[], Case]] = {
    "haiku-geometric GCNConv": _geometric("GCNConv", lambda: (4,)),
    "haiku-geometric GATConv": _geometric("GATConv", lambda: (4, 2)),
    "haiku-geometric SAGEConv": _geometric("SAGEConv", lambda: (4,)),
    "haiku-geometric GINConv": _geometric("GINConv", lambda: (hk.nets.MLP([4, 2]),)),
    "haiku-geometric EdgeConv": _geometric("EdgeConv", lambda: (hk.nets.MLP([4, 2]),)),
    "haiku-geometric GatedGraphConv": _geometric("GatedGraphConv", lambda: (4, 2)),
    "jraph GraphNetwork": _graph_network,
    "egnn-jax EGNN": _egnn,
    "e3nn-jax Linear": _e3nn(lambda e3nn: e3nn.haiku.Linear("0e + 1o"), batch_independence=True),
    "e3nn-jax BatchNorm": _e3nn(lambda e3nn: e3nn.haiku.BatchNorm()),
    "alphafold Attention": _alphafold(
        "Attention",
        {"num_head": 2, "gating": True},
        *(normal(2, 3, 4), normal(2, 5, 4), np.zeros((2, 1, 1, 5), np.float32)),
    ),
    "alphafold TriangleMultiplication": _alphafold(
        "TriangleMultiplication",
        _TRIANGLE | {"fuse_projection_weights": True},
        *(normal(4, 4, 6), np.ones((4, 4), np.float32)),
    ),
    "alphafold GlobalAttention": _alphafold(
        "GlobalAttention",
        {"num_head": 2, "gating": True},
        *(normal(2, 3, 4), normal(2, 3, 4), np.ones((2, 3, 1), np.float32)),
    ),
    "mlp-gpt-jax MLPGpt": _mlp_gpt,
    "progen-transformer ProGen": _progen,
    "surjectors MADE": _made,
    "surjectors MaskedAutoregressive": _masked_autoregressive_flow,
    "jax-cfd PeriodicConv2D": _periodic_convolution,
}
