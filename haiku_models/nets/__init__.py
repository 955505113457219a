"""Haiku modules and their registry. They know nothing of files, training or the command line."""

from haiku_models.nets.control import ControlMLP, GridNet
from haiku_models.nets.dropout import row_dropout
from haiku_models.nets.gln.bernoulli import BernoulliGLN
from haiku_models.nets.gln.gaussian import GaussianGLN
from haiku_models.nets.gln.layer import NormalizedRandomNormal
from haiku_models.nets.gln.wrappers import ConstantInputSigma, LastNeuronAggregator
from haiku_models.nets.mlp import MLP, MLPEnsemble, gaussian_head
from haiku_models.nets.registry import MODELS, get_model

__all__ = [
    "MLP",
    "MODELS",
    "BernoulliGLN",
    "ConstantInputSigma",
    "ControlMLP",
    "GaussianGLN",
    "GridNet",
    "LastNeuronAggregator",
    "MLPEnsemble",
    "NormalizedRandomNormal",
    "gaussian_head",
    "get_model",
    "row_dropout",
]
