"""The layers as Flax NNX modules. `docs/layers.md` lists their options and parameters."""

from jaxgrad.nnx.base import Dropout
from jaxgrad.nnx.conv import DynamicConv, LightweightConv
from jaxgrad.nnx.graph import GATConv, GATv2Conv, GCNConv, SAGEConv, TransformerConv
from jaxgrad.nnx.recurrent import EGRU, GRU, LSTM, RNN
from jaxgrad.nnx.scans import fuse_scans

__all__ = [
    "EGRU",
    "GRU",
    "LSTM",
    "RNN",
    "Dropout",
    "DynamicConv",
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "LightweightConv",
    "SAGEConv",
    "TransformerConv",
    "fuse_scans",
]
