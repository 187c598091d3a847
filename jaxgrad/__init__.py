"""Hand-written CUDA and CPU kernels, forward and backward, for the layers that XLA runs badly."""

from jaxgrad._ffi.operation import RESIDUALS
from jaxgrad.ops.dropout import dropout
from jaxgrad.ops.rnn import egru, gru, lstm, rnn, stacked
from jaxgrad.types import EGRUOutput, EGRUState, LSTMState, RNNWeights

__version__ = "0.1.0"

__all__ = [
    "RESIDUALS",
    "EGRUOutput",
    "EGRUState",
    "LSTMState",
    "RNNWeights",
    "dropout",
    "egru",
    "gru",
    "lstm",
    "rnn",
    "stacked",
]
