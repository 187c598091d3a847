"""A recurrent layer as kernels: the sweeps do what is sequential, and XLA the four large products."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgrad._arrays import ALIGNED_DEPTH, pad_axis, round_up, wide
from jaxgrad._ffi.devices import Built
from jaxgrad._ffi.rnn_sweeps import HIDDEN_MULTIPLE, OUTPUTS, Sweep, sizes_of
from jaxgrad._transforms.batching import Kernel
from jaxgrad._transforms.operation import Operation
from jaxgrad._transforms.platforms import Platform
from jaxgrad.reference import rnn as reference
from jaxgrad.reference.cells import Cell, Spiking, State
from jaxgrad.reference.rnn import Controls
from jaxgrad.types import RNNWeights

_DEAD, _CLEAR = 1, 2

# `with force_schedule(name)` makes what is traced inside run one of `native.Schedule`. For tests and benchmarks.
force_schedule = jax.make_user_context("any")


class Inputs(NamedTuple):
    x: jax.Array
    weights: tuple[RNNWeights, ...]  # one for each direction
    states: tuple[State, ...]
    thresholds: tuple[jax.Array | None, ...]


class Constants(NamedTuple):
    controls: Controls
    spiking: Spiking | None


class _Packed(NamedTuple):
    """The inputs as the sweeps want them: directions side by side, and the hidden size padded."""

    x: jax.Array  # [..., T, input]
    kernel: jax.Array  # [input, directions · gates · hidden]
    weights: jax.Array  # [directions, hidden, gates · hidden]
    parameters: jax.Array  # [directions, learned, hidden]
    initial: jax.Array  # [..., directions, states, hidden]


@dataclasses.dataclass(frozen=True)
class Recurrent(Built, Operation):
    """Gives `(outputs, states)`: each output with its directions concatenated, and a final state for each direction."""

    cell: Cell
    reverse: bool
    schedule: str

    is_data = (Inputs(x=True, weights=False, states=True, thresholds=False), Constants(controls=True, spiking=False))  # type: ignore[arg-type]

    def prefers_reference(self, platform: Platform, inputs: Inputs, constants: Constants) -> bool:
        """XLA does a single step in fewer launches, and a few steps in less time than padding large weights takes."""
        (*batch, steps, _), hidden = inputs.x.shape, inputs.states[0][0].shape[-1]

        def pads(least_hidden: int, times_batch: int) -> bool:
            return hidden % HIDDEN_MULTIPLE != 0 and hidden >= max(least_hidden, times_batch * math.prod(batch))

        if platform == "cuda":
            return steps <= (2 if pads(1024, times_batch=4) else 1)
        most_steps = 7 if pads(192, times_batch=4) else 4 if pads(64, times_batch=1) else 1
        return not sizes_of(self.cell).sparse and steps <= most_steps

    @property
    def name(self) -> str:
        return self.cell.op

    def reference(self, inputs: Inputs, constants: Constants) -> Any:
        runs = [
            reference.recur(
                self.cell,
                inputs.x,
                weights,
                state,
                constants.controls,
                reverse=self.reverse != (direction == 1),
                threshold=inputs.thresholds[direction],
                spiking=constants.spiking,
            )
            for direction, (weights, state) in enumerate(zip(inputs.weights, inputs.states, strict=True))
        ]
        outputs, states = zip(*runs, strict=True)
        return tuple(jnp.concatenate(y, axis=-1) for y in zip(*outputs, strict=True)), states

    def forward(self, platform: Platform, inputs: Inputs, constants: Constants, *, save: bool) -> tuple[Any, Any]:
        packed = self._pack(inputs)
        rows = (*inputs.x.shape[:-1], len(inputs.weights))
        projected = (packed.x @ packed.kernel).reshape(*rows, packed.weights.shape[-1])
        results = self._sweep(platform, packed, constants, packed.initial, {"input": projected}, save=save)

        hidden = inputs.states[0][0].shape[-1]
        outputs = [results[name][..., :hidden] for name in OUTPUTS[: sizes_of(self.cell).outputs]]
        final = self._cut_at_end(results["carried"], constants.controls)[..., :hidden]
        states = tuple(tuple(jnp.unstack(state, axis=-2)) for state in jnp.unstack(final, axis=-3))
        residuals = {name: results[name] for name in ("saved", "previous") if save}
        return (tuple(y.reshape(*rows[:-1], rows[-1] * hidden) for y in outputs), states), residuals

    def backward(
        self, platform: Platform, inputs: Inputs, constants: Constants, residuals: Any, cotangents: Any
    ) -> Inputs:
        packed, unpack = jax.vjp(self._pack, inputs)
        d_outputs, d_states = cotangents
        rows, padded = residuals["previous"].shape[:-1], packed.weights.shape[1]
        hidden = inputs.states[0][0].shape[-1]
        d_states = jax.tree.map(lambda s, d: jnp.zeros_like(s) if d is None else d, inputs.states, d_states)
        given = {name: d for name, d in zip(OUTPUTS, d_outputs, strict=False) if d is not None}
        results = self._sweep(
            platform,
            packed,
            constants,
            self._cut_at_end(_pack_states(d_states, padded), constants.controls),
            residuals | {name: pad_axis(d.reshape(*rows, hidden), -1, padded) for name, d in given.items()},
            backward=True,
        )

        d_input = results["d_input"].reshape(*rows[:-1], packed.kernel.shape[1])
        d_initial, d_parameters = jnp.split(results["carried"], [sizes_of(self.cell).states], axis=-2)
        x = constants.controls.without_dead(packed.x)
        d_recurrent = results.get("d_recurrent", results["d_input"])
        gradients = _Packed(
            x=d_input @ packed.kernel.T,
            kernel=jnp.einsum("...h,...k->hk", x, d_input),
            weights=jnp.einsum("...dh,...dk->dhk", residuals["previous"], d_recurrent),
            parameters=d_parameters.sum(range(len(rows) - 2)),
            initial=d_initial,
        )
        return unpack(gradients)[0]

    def _pack(self, inputs: Inputs) -> _Packed:
        gates, hidden, features = self.cell.gates, inputs.states[0][0].shape[-1], inputs.x.shape[-1]
        padded, aligned = round_up(hidden, HIDDEN_MULTIPLE), round_up(features, ALIGNED_DEPTH)

        weights = [
            pad_weights(self.cell, w._replace(bias=None, recurrent_bias=None), aligned, padded) for w in inputs.weights
        ]

        def parameters(w: RNNWeights, threshold: jax.Array | None) -> jax.Array:
            dtype = wide(inputs.x.dtype)
            bias, recurrent = (
                jnp.zeros((gates, hidden), dtype) if b is None else b.astype(dtype).reshape(gates, hidden)
                for b in (w.bias, w.recurrent_bias)
            )
            if not sizes_of(self.cell).split_gradient:
                return bias + recurrent
            own = [] if threshold is None else [threshold[None]]
            return jnp.concatenate([bias[:2] + recurrent[:2], bias[2:], recurrent[2:], *own])

        return _Packed(
            x=pad_axis(inputs.x, -1, aligned),
            kernel=jnp.concatenate([w.kernel for w in weights], axis=1),
            weights=jnp.stack([w.recurrent_kernel for w in weights]),
            parameters=_pad_units(jnp.stack(list(map(parameters, inputs.weights, inputs.thresholds))), padded),
            initial=_pack_states(inputs.states, padded),
        )

    def _sweep(
        self,
        platform: Platform,
        packed: _Packed,
        constants: Constants,
        initial: jax.Array,
        rows: dict[str, jax.Array],
        *,
        backward: bool = False,
        save: bool = False,
    ) -> dict[str, jax.Array]:
        directions, _, padded = packed.parameters.shape
        fixed = [jnp.broadcast_to(value, (directions, 1, padded)) for value in constants.spiking or ()]
        zoneout = constants.controls.zoneout_mask
        if zoneout is not None:
            zoneout = jnp.stack([pad_axis(zoneout, -1, padded)] * directions, axis=-2)
        sweep = Sweep(
            platform, self.cell, self.reverse, self.schedule, jax.default_matmul_precision.value, backward, save
        )
        return Kernel(sweep, shared=frozenset({"weights", "parameters"}), batch_rank=packed.x.ndim - 2)(
            weights=packed.weights,
            parameters=jnp.concatenate([packed.parameters, *fixed], axis=1),
            flags=self._flags(constants.controls, packed.x.shape[-2], directions),
            zoneout=zoneout,
            initial=initial,
            **rows,
        )

    def _flags(self, controls: Controls, steps: int, directions: int) -> jax.Array | None:
        """`[..., T, directions]`: which steps are dead, and which start from a zero state."""
        if (live := controls.live(steps)) is None and controls.resets is None:
            return None
        dead = 0 if live is None else _DEAD * ~live
        clears = [
            0 if controls.resets is None else _CLEAR * clearing(controls, back)[0]
            for back in self._reversed(directions)
        ]
        return jnp.stack([dead + clear for clear in clears], axis=-1).astype(jnp.uint32)

    def _cut_at_end(self, final: jax.Array, controls: Controls) -> jax.Array:
        """A cut that no live step follows clears the final state, or its cotangent."""
        backwards = self._reversed(final.shape[-3])
        if controls.resets is None or not (any(backwards) or controls.mask is not None):
            return final
        return jnp.where(jnp.stack([clearing(controls, back)[1] for back in backwards], -1)[..., None, None], 0, final)

    def _reversed(self, directions: int) -> list[bool]:
        return [self.reverse, not self.reverse][:directions]


def clearing(controls: Controls, reverse: bool) -> tuple[jax.Array, jax.Array]:
    """With resets: the steps that start from a zero state, `[..., T]`, and whether the final state is zero, `[...]`."""
    cuts: Any = controls.cuts()
    steps, time = cuts.shape[-1], cuts.ndim - 1
    # A cut lies before its step in time, and so comes after it in reverse.
    before, at_end = (
        (pad_axis(cuts[..., 1:], -1, steps), cuts[..., :1].any(-1)) if reverse else (cuts, cuts[..., :0].any(-1))
    )
    if controls.mask is None or steps == 0:
        return before, at_end
    # The kernels clear only at a live step, so a cut waits for the next.
    live: Any = controls.live(steps)
    passed = jax.lax.cumsum(before.astype(jnp.int32), time, reverse)
    served = jax.lax.cummax(jnp.where(live, passed, 0), time, reverse)
    earlier = jnp.roll(served, -1 if reverse else 1, -1).at[..., -1 if reverse else 0].set(0)
    return live & (passed > earlier), at_end | (passed.max(-1) > served.max(-1))


def pad_weights(cell: Cell, weights: RNNWeights, features: int, hidden: int) -> RNNWeights:
    """For a wider input, and more units."""

    def pad(w: jax.Array) -> jax.Array:
        by_gate = w.reshape(*w.shape[:-1], cell.gates, w.shape[-1] // cell.gates)
        return jax.lax.collapse(_pad_units(by_gate, hidden), -2)

    w: RNNWeights = jax.tree.map(pad, weights)
    return w._replace(kernel=pad_axis(w.kernel, 0, features), recurrent_kernel=pad_axis(w.recurrent_kernel, 0, hidden))


def _pad_units(columns: jax.Array, padded: int) -> jax.Array:
    """A padding unit copies a real one, so it is finite when that is. Its row of the weights is zero, and so is its
    gradient, which XLA would take several passes over the weights to add."""
    missing = padded - columns.shape[-1]
    if missing == 0:
        return columns
    copies = jnp.broadcast_to(jax.lax.stop_gradient(columns[..., -1:]), (*columns.shape[:-1], missing))
    return jnp.concatenate([columns, copies], axis=-1)


def _pack_states(states: tuple[State, ...], padded: int) -> jax.Array:
    return pad_axis(jnp.stack([jnp.stack(state, axis=-2) for state in states], axis=-3), -1, padded)
