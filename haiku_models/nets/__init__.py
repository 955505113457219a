"""Haiku modules and their registry. They know nothing of files, training or the command line."""

from haiku_models.nets.byol import BYOL
from haiku_models.nets.control import ControlMLP, GridNet
from haiku_models.nets.convolution import Conv2D
from haiku_models.nets.dropout import row_dropout
from haiku_models.nets.gln.bernoulli import BernoulliGLN
from haiku_models.nets.gln.gaussian import GaussianGLN
from haiku_models.nets.gln.layer import NormalizedRandomNormal
from haiku_models.nets.gln.wrappers import ConstantInputSigma, LastNeuronAggregator
from haiku_models.nets.graphs.cgcnn import CGCNN, get_model_fn_t
from haiku_models.nets.graphs.gcn import PadGCN, PadGCNPredicator, SparseGCN, SparseGCNPredicator
from haiku_models.nets.graphs.gcn_layers import PadGCNLayer, SparseGCNLayer
from haiku_models.nets.graphs.schnet import SchNet
from haiku_models.nets.lenet import LeNet
from haiku_models.nets.mlp import MLP, MLPEnsemble, gaussian_head
from haiku_models.nets.norms import BatchNorm, BatchRenorm, FilterResponseNorm
from haiku_models.nets.points import PointMLP, chamfer_distance
from haiku_models.nets.registry import MODELS, get_model
from haiku_models.nets.resnet.network import ResNet
from haiku_models.nets.resnet.sizes import (
    resnet1,
    resnet18,
    resnet20,
    resnet20_frn,
    resnet20_frn_swish,
    resnet34,
    resnet50,
    resnet101,
    resnet152,
    resnet200,
    resnext50_32x4d,
    resnext101_32x8d,
    resnext101_64x4d,
    wide_resnet50_2,
    wide_resnet101_2,
)
from haiku_models.nets.resnet.stochastic import StochasticResNet, resnet50_fsvi
from haiku_models.nets.table_ensemble import TableEnsemble
from haiku_models.nets.text.cnn_lstm import CNNLSTM
from haiku_models.nets.text.conditioned import Bow2TextTransformer, Graph2TextTransformer
from haiku_models.nets.text.graph_encoder import GraphsTuple, pad_graphs
from haiku_models.nets.text.sampling import (
    Bow2TextTransformerSampler,
    Graph2TextTransformerSampler,
    TransformerXLSampler,
)
from haiku_models.nets.text.transformer_xl import TransformerXL
from haiku_models.nets.video.s3d import S3D, S3DClassifier, get_normalize_fn

__all__ = [
    "BYOL",
    "CGCNN",
    "CNNLSTM",
    "MLP",
    "MODELS",
    "S3D",
    "BatchNorm",
    "BatchRenorm",
    "BernoulliGLN",
    "Bow2TextTransformer",
    "Bow2TextTransformerSampler",
    "ConstantInputSigma",
    "ControlMLP",
    "Conv2D",
    "FilterResponseNorm",
    "GaussianGLN",
    "Graph2TextTransformer",
    "Graph2TextTransformerSampler",
    "GraphsTuple",
    "GridNet",
    "LastNeuronAggregator",
    "LeNet",
    "MLPEnsemble",
    "NormalizedRandomNormal",
    "PadGCN",
    "PadGCNLayer",
    "PadGCNPredicator",
    "PointMLP",
    "ResNet",
    "S3DClassifier",
    "SchNet",
    "SparseGCN",
    "SparseGCNLayer",
    "SparseGCNPredicator",
    "StochasticResNet",
    "TableEnsemble",
    "TransformerXL",
    "TransformerXLSampler",
    "chamfer_distance",
    "gaussian_head",
    "get_model",
    "get_model_fn_t",
    "get_normalize_fn",
    "pad_graphs",
    "resnet1",
    "resnet18",
    "resnet20",
    "resnet20_frn",
    "resnet20_frn_swish",
    "resnet34",
    "resnet50",
    "resnet50_fsvi",
    "resnet101",
    "resnet152",
    "resnet200",
    "resnext50_32x4d",
    "resnext101_32x8d",
    "resnext101_64x4d",
    "row_dropout",
    "wide_resnet50_2",
    "wide_resnet101_2",
]
