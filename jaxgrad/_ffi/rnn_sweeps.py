"""The sequential part of a recurrent layer, on whichever schedule suits. `src/rnn/arguments.h` has the layouts."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._arrays import Arrays, round_up, wide
from jaxgrad._ffi import devices
from jaxgrad._ffi.library import Shapes, invoke, invoke_on, native
from jaxgrad._transforms.platforms import Platform
from jaxgrad.reference.cells import Cell

HIDDEN_MULTIPLE: int = native.hidden_multiple
OUTPUTS = tuple(f"output{i}" for i in range(4))

_REDUCED_PRECISIONS = (None, "default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32", "BF16_BF16_F32")


class CellSizes(NamedTuple):
    """As `src/rnn/cells.h` declares them."""

    gates: int
    states: int
    outputs: int
    saved: int
    learned: int
    split_gradient: bool
    sparse: bool


def sizes_of(cell: Cell) -> CellSizes:
    return CellSizes(*native.cell_sizes[cell.name])


def sweeps_microseconds(cell: Cell, element_bytes: int, batch: int, hidden: int, layers: int, steps: int) -> float:
    """The planner's estimate for both ways on this machine's GPU. Without a persistent schedule it is infinite."""
    problems = (
        native.cell_problem(
            cell.name, layers, batch, steps, round_up(hidden, HIDDEN_MULTIPLE), element_bytes, backward, False
        )
        for backward in (False, True)
    )
    plans = (native.plan(problem, devices.gpu_limits()[0], native.Schedule.any) for problem in problems)
    return sum(math.inf if plan.schedule == native.Schedule.stepwise else plan.microseconds for plan in plans)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """One direction of differentiation through time, for `Kernel.run`."""

    platform: Platform
    cell: Cell
    reverse: bool
    schedule: str
    precision: Any
    backward: bool = False
    save: bool = False

    def __call__(self, arrays: Arrays) -> Arrays:
        own = ("saved", "previous", *OUTPUTS) if self.backward else ("input",)
        operands = {name: arrays.get(name) for name in ("weights", "parameters", "flags", "zoneout", "initial", *own)}
        rows = arrays[own[0]].shape[:4]
        results = self._results(arrays["weights"], rows)
        return self._on_cuda(operands, results, rows) if self.platform == "cuda" else self._on_cpu(operands, results)

    @property
    def _handler(self) -> str:
        return "rnn_backward" if self.backward else "rnn_forward"

    def _results(self, weights: jax.Array, rows: tuple[int, ...]) -> Shapes:
        sizes, hidden = sizes_of(self.cell), weights.shape[2]
        groups, batch, _, directions = rows

        def planes(count: int) -> jax.ShapeDtypeStruct | None:
            return jax.ShapeDtypeStruct((*rows, count * hidden), weights.dtype) if count else None

        slots = sizes.states + self.backward * sizes.learned
        carried = jax.ShapeDtypeStruct((groups, batch, directions, slots, hidden), wide(weights.dtype))
        if self.backward:
            d_recurrent = planes(sizes.gates * sizes.split_gradient)
            return {"carried": carried, "d_input": planes(sizes.gates), "d_recurrent": d_recurrent}
        outputs = {name: planes(i < sizes.outputs) for i, name in enumerate(OUTPUTS)}
        return {"carried": carried, "saved": planes(sizes.saved * self.save), "previous": planes(self.save), **outputs}

    def _on_cpu(self, operands: dict[str, Any], results: Shapes) -> Arrays:
        if not self.backward:
            # Unless it is first pinned as a matrix, XLA copies the projection just to add the axis of directions.
            projected = operands["input"]
            matrix = jax.lax.optimization_barrier(jax.lax.collapse(projected, 0, -1))
            operands = operands | {"input": matrix.reshape(projected.shape)}
        outputs = invoke_on("cpu", self._handler, operands, results, cell=self.cell.name, reverse=self.reverse)
        if "saved" in outputs and outputs["saved"].dtype == jnp.float16:
            largest = jnp.finfo(jnp.float16).max
            outputs["saved"] = jax.lax.clamp(-largest, outputs["saved"], largest)
        return outputs

    def _on_cuda(self, operands: dict[str, Any], results: Shapes, rows: tuple[int, ...]) -> Arrays:
        groups, batch, steps, directions = rows
        weights = operands["weights"]
        precise = weights.dtype == jnp.float32 and self.precision not in _REDUCED_PRECISIONS
        sizes = groups * directions, batch, steps, weights.shape[2], weights.dtype.itemsize
        problem = native.cell_problem(self.cell.name, *sizes, self.backward, precise)
        wanted = native.Schedule[self.schedule]
        if any(native.plan(problem, gpu, wanted).schedule == native.Schedule.stepwise for gpu in devices.gpu_limits()):
            if self.schedule not in ("any", "stepwise") and devices.cuda_devices() and batch * groups:
                raise ValueError(f"{self.cell.op}: the {self.schedule} schedule does not fit this problem and GPU")
            return self._stepwise(operands, results, rows)

        outputs = invoke(
            self._handler,
            operands,
            {**results, "scratch": jax.ShapeDtypeStruct((problem.scratch_bytes,), jnp.uint8)},
            cell=self.cell.name,
            reverse=self.reverse,
            precise=precise,
            schedule=np.int32(wanted.value),
        )
        del outputs["scratch"]
        return outputs

    def _stepwise(self, operands: dict[str, Any], results: Shapes, rows: tuple[int, ...]) -> Arrays:
        """XLA does each step's product, and a kernel the rest, in place in the whole sequence's buffers."""
        groups, batch, steps, directions = rows
        matrices = operands["weights"].reshape(groups * directions, *operands["weights"].shape[2:])
        sent = jax.ShapeDtypeStruct((len(matrices), batch, matrices.shape[1 + self.backward]), matrices.dtype)
        kept = [name for name, shape in results.items() if shape is not None]
        run_pass = functools.partial(
            invoke,
            f"{self._handler}_pass",
            results={**results, "pass": jax.ShapeDtypeStruct((), jnp.int32), "sent": sent},
            cell=self.cell.name,
            reverse=self.reverse,
        )

        def body(last: Arrays, _: None) -> tuple[Arrays, None]:
            product = "lbk,lhk->lbh" if self.backward else "lbh,lhk->lbk"
            with jax.default_matmul_precision(self.precision):
                sums = jnp.einsum(product, last["sent"], matrices, preferred_element_type=wide(matrices.dtype))
            in_place = {f"old_{name}": last[name] for name in kept}
            aliases = dict(zip(in_place, kept, strict=True))
            return run_pass({**operands, "pass": last["pass"], "sums": sums, **in_place}, aliases=aliases), None

        last, _ = jax.lax.scan(body, run_pass({**operands, "pass": None, "sums": None}), length=steps, unroll=8)
        return {name: last[name] for name in kept}
