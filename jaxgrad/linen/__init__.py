"""The layers as Flax Linen modules. `docs/layers.md` lists their options and parameters."""

from jaxgrad.linen.base import Dropout
from jaxgrad.linen.conv import DynamicConv, LightweightConv
from jaxgrad.linen.graph import GATConv, GATv2Conv, GCNConv, SAGEConv, TransformerConv
from jaxgrad.linen.recurrent import EGRU, GRU, LSTM, RNN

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
