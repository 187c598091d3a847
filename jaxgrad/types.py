"""The named tuples of weights, states and outputs."""

from typing import NamedTuple

import jax


class RNNWeights(NamedTuple):
    """One direction of one layer. Gates are ordered i, f, g, o (LSTM) and r, z, n (GRU and EGRU)."""

    kernel: jax.Array
    """`[input, gates · hidden]`"""
    recurrent_kernel: jax.Array
    """`[hidden, gates · hidden]`, or `[projected, 4 · hidden]` with a projection"""
    bias: jax.Array | None = None
    """`[gates · hidden]`"""
    recurrent_bias: jax.Array | None = None
    """`[gates · hidden]`"""
    projection: jax.Array | None = None
    """`[hidden, projected]`, for the LSTM only"""


class LSTMState(NamedTuple):
    """The LSTM's output state `h` and cell state `c`."""

    h: jax.Array
    c: jax.Array


class EGRUState(NamedTuple):
    """What the event-based GRU last said, what it holds back, and the running mean of what it said."""

    y: jax.Array
    h: jax.Array
    trace: jax.Array


class EGRUOutput(NamedTuple):
    """The event-based GRU's state after each step, and where it fired (1) or kept silent (0)."""

    y: jax.Array
    h: jax.Array
    events: jax.Array
    trace: jax.Array


class ConvState(NamedTuple):
    """What a causal convolution layer keeps between the chunks that it decodes."""

    history: jax.Array
    """`[..., taps - 1, channels]`: the last inputs"""
    history_lengths: jax.Array
    """`[...]`: how many of them are real"""


Layer = RNNWeights | tuple[RNNWeights, RNNWeights]  # one direction, or (forward, backward)
