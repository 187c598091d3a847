"""The built-in recurrent cells."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad.types import EGRUState, LSTMState

State = tuple[jax.Array, ...]
Zoneout = Callable[[jax.Array, jax.Array], jax.Array]


class Spiking(NamedTuple):
    dampening: jax.Array
    support: jax.Array
    trace_decay: jax.Array


class StepInputs(NamedTuple):
    p: jax.Array  # x @ kernel + bias
    q: jax.Array  # state[0] @ recurrent_kernel + recurrent_bias
    state: State
    zoneout: Zoneout
    project: Callable[[jax.Array], jax.Array]
    threshold: Any
    spiking: Any


@dataclasses.dataclass(frozen=True)
class Cell:
    name: str  # as in `src/rnn/cells.h`
    op: str  # the public function
    gates: int
    step: Callable[[StepInputs], tuple[State, State]]  # to the outputs and the next state
    state_type: Any = None  # a named tuple, unless the state is one array
    can_project: bool = False

    @property
    def state_names(self) -> list[str]:
        return [f"state.{name}" for name in self.state_type._fields] if self.state_type else ["state"]

    def as_state(self, parts: Sequence[jax.Array]) -> Any:
        """The state as callers see it."""
        return self.state_type(*parts) if self.state_type else parts[0]


def lstm_cell(p: jax.Array, q: jax.Array, c: jax.Array) -> tuple[jax.Array, jax.Array]:
    i, f, g, o = jnp.split(p + q, 4, axis=-1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def gru_cell(p: jax.Array, q: jax.Array, h: jax.Array) -> jax.Array:
    (p_r, p_z, p_n), (q_r, q_z, q_n) = jnp.split(p, 3, axis=-1), jnp.split(q, 3, axis=-1)
    r, z = jax.nn.sigmoid(p_r + q_r), jax.nn.sigmoid(p_z + q_z)
    return z * h + (1 - z) * jnp.tanh(p_n + r * q_n)


def spike(margin: jax.Array, spiking: Spiking) -> jax.Array:
    """1 where the margin is positive and 0 elsewhere, with a triangle for its derivative."""
    # `change` is a zero with the margin's derivatives. A `custom_jvp` would lose the second ones inside `scan`.
    finite = jnp.where(jnp.isfinite(margin), margin, 0)
    change = finite - jax.lax.stop_gradient(finite)
    slope = spiking.dampening * jnp.maximum(0, 1 - spiking.support * jnp.abs(finite - change / 2))
    return (margin > 0) + slope * change


def _lstm_step(s: StepInputs) -> tuple[State, State]:
    h, c = lstm_cell(s.p, s.q, s.state[1])
    h = s.zoneout(s.state[0], s.project(h))
    return (h,), (h, c)


def _gru_step(s: StepInputs) -> tuple[State, State]:
    h = s.zoneout(s.state[0], gru_cell(s.p, s.q, s.state[0]))
    return (h,), (h,)


def _elman_step(activation: Callable[[jax.Array], jax.Array], s: StepInputs) -> tuple[State, State]:
    h = s.zoneout(s.state[0], activation(s.p + s.q))
    return (h,), (h,)


def _egru_step(s: StepInputs) -> tuple[State, State]:
    _, h, trace = s.state
    level = jnp.broadcast_to(s.threshold, h.shape)
    c = s.zoneout(h, gru_cell(s.p, s.q, h))
    events = spike(c - level, s.spiking)
    y, h = events * c, c - events * level
    trace = s.spiking.trace_decay * trace + (1 - s.spiking.trace_decay) * y
    return (y, h, events, trace), (y, h, trace)


LSTM = Cell("lstm", "lstm", 4, _lstm_step, LSTMState, can_project=True)
GRU = Cell("gru", "gru", 3, _gru_step)
EGRU = Cell("egru", "egru", 3, _egru_step, EGRUState)
ELMAN = {
    name: Cell(name, "rnn", 1, functools.partial(_elman_step, activation))
    for name, activation in (("tanh", jnp.tanh), ("relu", jax.nn.relu))
}
