"""The layers as Equinox modules. `docs/layers.md` lists their options and parameters."""

from jaxgrad.equinox.base import Dropout
from jaxgrad.equinox.conv import DynamicConv, LightweightConv
from jaxgrad.equinox.graph import GATConv, GATv2Conv, GCNConv, SAGEConv, TransformerConv
from jaxgrad.equinox.recurrent import EGRU, GRU, LSTM, RNN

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
]
