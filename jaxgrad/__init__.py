"""Hand-written CUDA and CPU kernels, forward and backward, for the layers that XLA runs badly."""

from jaxgrad._ffi.library import EXPORT_CHECKS
from jaxgrad._transforms.implementation import default_implementation
from jaxgrad._transforms.multilinear import RESIDUALS
from jaxgrad.graph import Graph
from jaxgrad.ops.conv import dynamic_conv, lightweight_conv
from jaxgrad.ops.dropout import dropout
from jaxgrad.ops.graph import (
    edge_softmax,
    graph_attention,
    send_e_recv,
    send_u,
    send_u_recv,
    send_ue_recv,
    send_uv,
    send_v,
)
from jaxgrad.ops.graph_attention import graph_attention_v2, graph_dot_attention
from jaxgrad.ops.rnn import egru, gru, lstm, rnn, stacked
from jaxgrad.ops.scan import explain_scans, fuse_scans, scan
from jaxgrad.ops.segments import segment_max, segment_mean, segment_min, segment_softmax, segment_sum
from jaxgrad.partition import PartitionedGraph, partition_graph
from jaxgrad.types import ConvState, EGRUOutput, EGRUState, LSTMState, RNNWeights

__version__ = "0.2.0"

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
    "graph_attention_v2",
    "graph_dot_attention",
    "gru",
    "lightweight_conv",
    "lstm",
    "partition_graph",
    "rnn",
    "scan",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_softmax",
    "segment_sum",
    "send_e_recv",
    "send_u",
    "send_u_recv",
    "send_ue_recv",
    "send_uv",
    "send_v",
    "stacked",
]
