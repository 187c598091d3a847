"""Hand-written CUDA and CPU kernels, forward and backward, for the layers that XLA runs badly."""

from jaxgrad._ffi.library import EXPORT_CHECKS
from jaxgrad._transforms.implementation import default_implementation
from jaxgrad._transforms.operation import RESIDUALS
from jaxgrad.graph import Graph
from jaxgrad.ops.conv import dynamic_conv, lightweight_conv
from jaxgrad.ops.dropout import dropout
from jaxgrad.ops.graph import edge_softmax, graph_attention, send_e_recv, send_u_recv, send_ue_recv, send_uv
from jaxgrad.ops.rnn import egru, gru, lstm, rnn, stacked
from jaxgrad.ops.scan import explain_scans, fuse_scans, scan
from jaxgrad.partition import PartitionedGraph, partition_graph
from jaxgrad.types import ConvState, EGRUOutput, EGRUState, LSTMState, RNNWeights

__version__ = "0.1.0"

__all__ = [
    "EXPORT_CHECKS",
    "RESIDUALS",
    "ConvState",
    "EGRUOutput",
    "EGRUState",
    "Graph",
    "LSTMState",
    "PartitionedGraph",
    "RNNWeights",
    "default_implementation",
    "dropout",
    "dynamic_conv",
    "edge_softmax",
    "egru",
    "explain_scans",
    "fuse_scans",
    "graph_attention",
    "gru",
    "lightweight_conv",
    "lstm",
    "partition_graph",
    "rnn",
    "scan",
    "send_e_recv",
    "send_u_recv",
    "send_ue_recv",
    "send_uv",
    "stacked",
]
