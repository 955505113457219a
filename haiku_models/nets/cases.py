"""Small cases of the registry's models, for the battery."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import haiku as hk
import jax
import numpy as np

from haiku_models.case import Case
from haiku_models.nets.gln.gaussian import GaussianGLN
from haiku_models.nets.gln.wrappers import ConstantInputSigma, LastNeuronAggregator

Build = Callable[..., Any]
"""Builds an entry's model, inside a transform, from a `DataInfo` and any of its arguments."""
Cases = Callable[[Build], Mapping[str, Case]]

REGRESSION, CLASSES = {"num_targets": 2}, {"num_classes": 3}
WIDTH = 5
"""Of inputs and layers alike: layers of one shape share their compiled operations."""
LAYERS = (WIDTH, WIDTH)
_GLN_SKIPS = {"dtypes": "a GLN computes in float32 or float64, as rounding would flip its gates"}


def _rows(columns: int = WIDTH) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(4, columns)).astype(np.float32)


def images(height: int, width: int) -> np.ndarray:
    """Four images of four channels."""
    return np.random.default_rng(0).normal(size=(4, height, width, 4)).astype(np.float32)


def _predicting(build: Build, info: Mapping[str, int], **arguments: Any) -> Case:
    return Case(
        lambda x, is_training: build(info, **arguments)(x, is_training),
        (_rows(), True),
        batch_independence=True,
        data_parallel=True,
    )


def mlp(info: Mapping[str, int], **arguments: Any) -> Cases:
    """An MLP in training, with `arguments` that make it small."""
    return lambda build: {"training": _predicting(build, info, **arguments)}


def control(build: Build) -> dict[str, Case]:
    """An agent's MLP, and in evaluation with batch renormalisation, which leaves rows apart."""
    case = _predicting(build, CLASSES, hidden_sizes=(WIDTH,))
    normed = _predicting(build, CLASSES, hidden_sizes=(WIDTH,), norm="batch")
    evaluating = dataclasses.replace(normed, inputs=(_rows(), False))
    return {"training": case, "batch renormalisation": evaluating}


def grid(build: Build) -> dict[str, Case]:
    """A convolutional network on grids of 3 by 5."""
    case = _predicting(
        build, CLASSES, channels=(WIDTH,), kernel_size=2, hidden_sizes=(), norm="layer"
    )
    return {"training": dataclasses.replace(case, inputs=(_rows(30).reshape(4, 3, 5, 2), True))}


def gln(info: Mapping[str, int]) -> Cases:
    """A GLN's prediction."""

    def cases(build: Build) -> dict[str, Case]:
        case = _predicting(build, info, output_sizes=(WIDTH,), context_dim=2)
        return {"predicting": dataclasses.replace(case, skip=_GLN_SKIPS)}

    return cases


def learning_gln(info: Mapping[str, int], targets: np.ndarray) -> Cases:
    """A GLN's prediction, and its local update on `targets` [4, ...]."""

    def cases(build: Build) -> dict[str, Case]:
        def learn(x: jax.Array, y: jax.Array) -> Any:
            model = build(info, output_sizes=LAYERS, context_dim=2)
            return model.learn(x, y, 0.1, clip_norm=1.0, axis_name="i")

        learning = Case(learn, (_rows(), targets), axis_name="i", skip=_GLN_SKIPS)
        return {**gln(info)(build), "learning": learning}

    return cases


def gaussian_gln(build: Build) -> dict[str, Case]:
    """`learning_gln`, and the paper's form, in which the last neuron predicts."""

    def last_neuron(x: jax.Array) -> jax.Array:
        network = LastNeuronAggregator(
            lambda: ConstantInputSigma(lambda: GaussianGLN((1,), context_dim=2), 1.0)
        )
        return hk.vmap(lambda row: network.inference(row, row, 0.1), split_rng=False)(x)

    paper = Case(last_neuron, (_rows(),), batch_independence=True, skip=_GLN_SKIPS)
    return {**learning_gln(REGRESSION, np.tanh(_rows(2)))(build), "last neuron": paper}
