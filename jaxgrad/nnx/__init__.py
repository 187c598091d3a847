"""The layers as Flax NNX modules. `docs/layers.md` lists their options and parameters."""

from jaxgrad.nnx.base import Dropout
from jaxgrad.nnx.conv import DynamicConv, LightweightConv
from jaxgrad.nnx.graph import GATConv, GCNConv, SAGEConv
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
    "GCNConv",
    "LightweightConv",
    "SAGEConv",
    "fuse_scans",
]
