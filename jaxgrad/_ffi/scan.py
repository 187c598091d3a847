"""A whole `scan` as an op: XLA runs what is hoisted and the weights' gradients, and the sweeps what is sequential."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxgrad._arrays import round_up, vary_together
from jaxgrad._compiler.core import LAST, Core
from jaxgrad._compiler.hoisting import Arrays, run_around
from jaxgrad._compiler.jaxprs import Loop
from jaxgrad._compiler.nodes import Node
from jaxgrad._compiler.packing import Packing
from jaxgrad._compiler.planes import WITHIN
from jaxgrad._compiler.program import Value
from jaxgrad._compiler.routines import Operands, Training, inference_routine
from jaxgrad._ffi import scan_sweeps
from jaxgrad._ffi.rnn_sweeps import HIDDEN_MULTIPLE
from jaxgrad._transforms.explicit_axes import on_one_mesh, with_automatic_axes
from jaxgrad._transforms.operation import Operation
from jaxgrad._transforms.platforms import Platform

FEWEST_STEPS = 9  # XLA runs fewer in about as many launches
_UNITS_ON_CHIP, _MOST_PADDING = 1024, 4


class _Packed(NamedTuple):
    """The kernel's float operands."""

    initial: jax.Array
    held: jax.Array | None
    parameters: jax.Array | None
    weights: jax.Array | None
    inputs: list[jax.Array]


# From the packed operands, the flags and any residuals, to the final slots, the outputs and any residuals.
_Sweeps = Callable[[_Packed, Any, list[jax.Array]], tuple[jax.Array, list[jax.Array], list[jax.Array]]]


@dataclasses.dataclass(frozen=True)
class FusedScan(Operation):
    """`inputs` and `constants` are the loop's operands, with `None` in each where the other has the array."""

    loop: Loop
    core: Core
    schedule: str
    perturbed: tuple[bool, ...] = ()

    name = "scan"
    varies_together = False

    def obstacle(self, platform: Platform) -> str | None:
        return scan_sweeps.obstacle(platform)

    def prefers_reference(self, platform: Platform, inputs: Any, constants: Any) -> bool:
        """Sums without a product would take a launch each, as in XLA. Padded weights cost in full, off the chip."""
        core = self.core
        return (
            platform != "cuda"
            or self.loop.length < FEWEST_STEPS
            or (core.has_exchange and not core.products)
            or (core.axes.frame.units > _UNITS_ON_CHIP and core.padding > _MOST_PADDING)
        )

    def differentiated(self, perturbed: Any) -> Self:
        return dataclasses.replace(self, perturbed=tuple(map(bool, perturbed)))

    def reference(self, inputs: Any, constants: Any) -> list[jax.Array]:
        return self.loop.run(*_merged(inputs, constants))

    def forward(self, platform: Platform, inputs: Any, constants: Any, *, save: bool) -> tuple[Any, Any]:
        operands = _operands(self.core)
        routine = self._training.forward if save else inference_routine(operands)
        backward = self._training.usual_backward if save and platform == "cuda" else None
        run = scan_sweeps.Sweep(platform, self.core, routine, self.loop, self.schedule, likely_next=backward)

        def sweep(packed: _Packed, flags: Any, _: Any) -> Any:
            streams = {stream.key: x for stream, x in zip(operands.inputs, packed.inputs, strict=True)}
            carried, written = _sweep(run, [packed.initial, packed.held], packed, flags, streams)
            residuals = [(streams | written)[stream.key] for stream in (self._training.residuals if save else ())]
            return carried[..., : len(self.core.slots), :], [written["output", y] for y in self.core.outputs], residuals

        results, residuals = self._run(
            _merged(inputs, constants), sweep, [], len(self._training.residuals) if save else 0
        )
        return results, residuals if save else None

    def backward(self, platform: Platform, inputs: Any, constants: Any, residuals: Any, cotangents: Any) -> Any:
        """JAX differentiates all around the sweep, whose results are not needed again unless they are residuals."""

        def sweep(packed: _Packed, flags: Any, residuals: list[jax.Array]) -> Any:
            return *_replay(self, platform, packed, flags, residuals), []

        def given(inputs: Any) -> list[jax.Array]:
            results, _ = self._run(_merged(inputs, constants), sweep, residuals, 0)
            return [y for y, d in zip(results, cotangents, strict=True) if d is not None]

        return jax.vjp(given, inputs)[1]([d for d in cotangents if d is not None])[0]

    @property
    def _training(self) -> Training:
        return _training(self.core, self.perturbed)

    @property
    def _packing(self) -> Packing:
        units = self.core.axes.frame.units
        return Packing(
            self.core, self.loop.length, round_up(units, HIDDEN_MULTIPLE) if self.core.has_exchange else units
        )

    def _run(
        self, operands: Sequence[Any], sweep: _Sweeps, residuals: list[jax.Array], saves: int
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        core, packing = self.core, self._packing
        saved: list[jax.Array] = []

        def run_core(sources: Arrays, starts: Arrays) -> tuple[Arrays, Arrays]:
            def packed_sweep(own_sources: list[Any], own_starts: list[Any], residuals: list[jax.Array]) -> Any:
                arrays = dict(zip(sources, own_sources, strict=True)), dict(zip(starts, own_starts, strict=True))
                final, outputs, residuals = sweep(*vary_together(self._pack(*arrays), like=own_starts), residuals)
                states = [
                    packing.unpack(x, jnp.stack([final[..., i, :] for i in slots], -2))
                    for x, slots in core.finals.items()
                ]
                return (
                    states,
                    [packing.unpack(y, x, timed=True) for y, x in zip(core.outputs, outputs, strict=True)],
                    residuals,
                )

            specs = (
                [x.aval.sharding.spec for x in core.finals],
                [jax.P(None, *y.aval.sharding.spec) for y in core.outputs],
                [packing.explicit_spec(timed=True)] * saves,
            )
            arrays = [[jnp.asarray(x) for x in own.values()] for own in (sources, starts)]
            states, outputs, saved[:] = with_automatic_axes(packed_sweep, lambda *_: specs, *arrays, residuals)
            return dict(zip(core.finals, states, strict=True)), dict(zip(core.outputs, outputs, strict=True))

        return run_around(core, self.loop, on_one_mesh(operands), run_core), saved

    def _pack(self, sources: Arrays, starts: Arrays) -> tuple[_Packed, jax.Array | None]:
        core, packing, operands = self.core, self._packing, _operands(self.core)
        frame, steps, back = core.axes.frame, self.loop.length, self.loop.reverse

        def stacked(planes: Sequence[tuple[Any, int]], arrays: Arrays, shared: bool = False) -> Any:
            def pack(x: Any) -> jax.Array:
                if x is not WITHIN:
                    return packing.pack(x, arrays[x], core.real, shared=shared)
                within = jnp.arange(packing.hidden) < frame.narrow_units
                return jnp.broadcast_to(within.astype(core.real), (*(f.size for f in frame.groups), 1, packing.hidden))

            packed = {x: jnp.unstack(pack(x), axis=-2) for x in dict.fromkeys(x for x, _ in planes)}
            return jnp.stack([packed[x][plane] for x, plane in planes], -2) if planes else None

        def over_time(kind: str, x: Value) -> jax.Array:
            """No step follows the last, which gets zeros ahead."""
            shift = [(1, -1, 0) if back else (-1, 1, 0), *[(0, 0, 0)] * len(x.shape)]
            return jax.lax.pad(sources[x], jnp.zeros((), x.dtype), shift) if kind == "ahead" else sources[x]

        def stream(kind: str, x: Any, dtype: Any) -> jax.Array:
            if x not in core.projections:
                return packing.pack(x, over_time(kind, x), dtype, timed=True)
            rows, weights = core.projections[x].inputs
            return packing.project(x, over_time(kind, rows), sources[weights], self.loop.time_major).astype(dtype)

        def flag(node: Node) -> jax.Array:
            x, plane = node.detail
            if x is not LAST:
                return packing.flag(x, over_time(node.op, x))[..., plane]
            return jnp.broadcast_to(
                jnp.arange(steps) == (0 if back else steps - 1),
                (*(f.size for f in (*frame.groups, *frame.batch)), steps),
            )

        flags = [flag(node).astype(jnp.uint32) << bit for bit, node in enumerate(operands.flags)]
        packed = _Packed(
            initial=stacked([slot.start for slot in core.slots], starts),
            held=stacked([node.detail for node in operands.held], sources),
            parameters=stacked([node.detail for node in operands.parameters], sources, shared=True),
            weights=packing.weights(sources) if core.products else None,
            inputs=[stream(*s.key, s.dtype) for s in operands.inputs],
        )
        return packed, sum(flags[1:], flags[0]) if flags else None

    def sweep_back(
        self,
        platform: Platform,
        packed: _Packed,
        flags: Any,
        residuals: Any,
        d_final: jax.Array,
        d_outputs: Sequence[Any],
    ) -> _Packed:
        core, training, operands = self.core, self._training, _operands(self.core)
        given = {y: d for y, d in zip(core.outputs, d_outputs, strict=True) if d is not None}
        routine, product_keys = training.backward(frozenset(given))
        streams = {stream.key: x for stream, x in zip(training.residuals, residuals, strict=True)}
        streams |= {("d_output", y): d for y, d in given.items()}
        sums = jnp.zeros_like(d_final, shape=(*d_final.shape[:-2], len(training.learned), d_final.shape[-1]))
        run = scan_sweeps.Sweep(platform, core, routine, self.loop, self.schedule)
        carried, written = _sweep(run, [d_final, packed.held, sums], packed, flags, streams)

        first_sum, groups = len(core.slots) + len(operands.held), len(core.axes.frame.groups)
        learned = {x: carried[..., first_sum + i, :] for i, x in enumerate(training.learned)}

        def gradients(constants: list[Node]) -> Any:
            return (
                jnp.stack([learned.get(x, jnp.zeros_like(carried[..., 0, :])) for x in constants], -2)
                if constants
                else None
            )

        d_parameters = gradients(operands.parameters)
        d_weights = {i: self._weight_gradient(streams["operand", i], written[key]) for i, key in product_keys.items()}
        return _Packed(
            initial=carried[..., : len(core.slots), :],
            held=gradients(operands.held),
            parameters=None if d_parameters is None else d_parameters.sum(range(groups, carried.ndim - 2)),
            weights=self._side_by_side(d_weights, packed.weights),
            inputs=[written.get((f"d_{s.key[0]}", s.key[1])) for s in operands.inputs],
        )

    def _weight_gradient(self, operand: jax.Array, d_columns: jax.Array) -> jax.Array:
        """`[groups..., rows · hidden, columns · hidden]`. The axes go back to their order in memory: no copy."""
        groups, time = len(self.core.axes.frame.groups), operand.ndim - 3
        order = (time, *range(groups, time), *range(groups)) if self.loop.time_major else tuple(range(time + 1))
        a, b = (jax.lax.collapse(x, time + 1).transpose(*order, time + 1) for x in (operand, d_columns))
        summed, shared = ([order.index(i) for i in own] for own in ([i for i in order if i >= groups], range(groups)))
        return jax.lax.dot_general(a, b, ((summed, summed), (shared, shared)), self.core.precision)

    def _side_by_side(self, gradients: dict[int, jax.Array], weights: Any) -> jax.Array | None:
        def placed(i: int, x: jax.Array) -> jax.Array:
            first = i * len(self.core.products[0].columns) * self._packing.hidden
            widths = [(0, weights.shape[-2] - x.shape[-2]), (first, weights.shape[-1] - first - x.shape[-1])]
            return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + widths)

        parts = [placed(i, x) for i, x in gradients.items()]
        return sum(parts[1:], parts[0]) if parts else None

    def replayed(self, packed: _Packed, residuals: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        """Stands in for the forward sweep's results. Only those that were kept can reach a gradient."""
        kept = {stream.key: x for stream, x in zip(self._training.residuals, residuals, strict=True)}
        *outer, _, hidden = packed.initial.shape

        def output(y: Value) -> jax.Array:
            stream = _operands(self.core).stream("output", y)
            return kept.get(
                stream.key,
                jnp.zeros_like(packed.initial, stream.dtype, (*outer, self.loop.length, stream.planes, hidden)),
            )

        return jnp.zeros_like(packed.initial), [output(y) for y in self.core.outputs]


def _sweep(
    run: scan_sweeps.Sweep, initial: list[Any], packed: _Packed, flags: Any, streams: dict[Any, jax.Array]
) -> Any:
    carry = jnp.concatenate([x for x in initial if x is not None], -2)
    return run(carry, packed.parameters, packed.weights, flags, streams)


def _merged(inputs: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
    return [y if x is None else x for x, y in zip(inputs, constants, strict=True)]


@functools.lru_cache
def _operands(core: Core) -> Operands:
    return Operands(core)


@functools.lru_cache
def _training(core: Core, perturbed: tuple[bool, ...]) -> Training:
    return Training(_operands(core), core.split.moved_by(perturbed))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _replay(op: FusedScan, platform: Platform, packed: _Packed, flags: Any, residuals: list[jax.Array]) -> Any:
    return op.replayed(packed, residuals)


def _replay_forward(op: FusedScan, platform: Platform, *arguments: Any) -> Any:
    packed, flags, residuals = jax.custom_derivatives.custom_vjp_primal_tree_values(arguments)
    return op.replayed(packed, residuals), (packed, flags, residuals)


def _replay_backward(op: FusedScan, platform: Platform, saved: Any, cotangents: Any) -> Any:
    d_final, d_outputs = jax.tree.map(lambda d: None if isinstance(d, SymbolicZero) else d, cotangents)
    packed, flags, residuals = saved
    d_final = jnp.zeros_like(packed.initial) if d_final is None else d_final
    return op.sweep_back(platform, packed, flags, residuals, d_final, d_outputs), None, None


_replay.defvjp(_replay_forward, _replay_backward, symbolic_zeros=True)
