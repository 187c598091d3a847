"""Runs a traced step's routine, on whichever schedule suits. `src/rnn/traced_binding.cc` has the layouts."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._arrays import Arrays, vary_together
from jaxgrad._compiler import binaries
from jaxgrad._compiler.binaries import Binary
from jaxgrad._compiler.core import Core
from jaxgrad._compiler.emit import TYPES, emit_step, step_name
from jaxgrad._compiler.jaxprs import Loop
from jaxgrad._compiler.nodes import LIBRARY_CALLS
from jaxgrad._compiler.passes import Exchange, Passes, cut_into_passes
from jaxgrad._compiler.routines import Routine
from jaxgrad._ffi import devices
from jaxgrad._ffi.library import invoke, native
from jaxgrad._transforms.batching import Kernel
from jaxgrad._transforms.platforms import Platform

_HEADERS = Path(native.__file__).parent / "include"
_Schedule = native.Schedule
_RNN = "jaxgrad::rnn::"

# Of the unitwise kernel: the registers for one batch of loads, and the operations that unrolling it may come to.
_FETCHED_WORDS, _UNROLLED_NODES, _LIBRARY_CALL_NODES = 80, 1500, 30
_FULL_GPU_THREADS = 1 << 17
# Helper warps leave the cells fewer registers. Beyond this, a step is compiled again without them.
_HARMLESS_SPILL_BYTES = 48

_CPU_ENTRY = """
extern "C" __attribute__((visibility("default"))) void sweep(const void* a, const void* pass) {{
  using namespace jaxgrad::rnn;
  using Sweep = TracedSweep<{step}, cpu::Lanes<{real}>>;
  cpu::{kernel}<Sweep>(*static_cast<const Sweep::Arguments*>(a), *static_cast<const PassArguments<{real}>*>(pass));
}}
"""


def obstacle(platform: Platform) -> str | None:
    if platform == "cpu":
        return None if binaries.find_cxx() else "a step for the CPU needs a C++ compiler: `c++` on the path, or CXX"
    if found := devices.obstacle(platform):
        return found
    if len({device.device_kind for device in devices.cuda_devices()}) > 1:
        return "a step is compiled for one kind of GPU, and this process has several"
    return None if binaries.find_nvrtc() else "scans need NVRTC 12.8 or later, which comes with JAX's CUDA plugin"


def _template(name: str, *arguments: str | int) -> str:
    return f"{_RNN}{name}<{', '.join(x if isinstance(x, str) else str(int(x)) for x in arguments)}>"


def _architecture() -> str:
    gpus = devices.cuda_devices()
    capability = gpus[0].compute_capability.replace(".", "") if gpus else "80"
    return f"sm_{capability}{'a' * devices.gpu_limits()[0].moves_registers}"


@dataclasses.dataclass(frozen=True)
class Sweep:
    platform: Platform
    core: Core
    routine: Routine
    loop: Loop
    schedule: str
    likely_next: Routine | None = None  # compiled meanwhile, for the same sizes

    def __call__(
        self, initial: jax.Array, parameters: Any, weights: Any, flags: Any, streams: dict[Any, jax.Array]
    ) -> tuple[jax.Array, dict[Any, jax.Array]]:
        """Gives what is carried at the end, and the streams that were written."""
        frame, reads = self.core.axes.frame, {f"read{i}": streams[s.key] for i, s in enumerate(self.routine.reads)}
        writes = {f"write{i}": stream.key for i, stream in enumerate(self.routine.writes)}
        # Units that never meet can lie on different devices.
        units = dict.fromkeys([*reads, *writes], (None, None, "units")) | dict.fromkeys(
            ("initial", "carried"), (None, "units")
        )
        kernel = Kernel(
            self._run,
            shared=frozenset({"weights", "parameters"}),
            divisible={} if self.core.has_exchange else units,
            time_major=frozenset({"flags", *reads, *writes} if self.loop.time_major else ()),
            batch_rank=len(frame.batch),
            group_rank=len(frame.groups),
        )
        results = kernel(initial=initial, parameters=parameters, weights=weights, flags=flags, **reads)
        results = vary_together(results, like=initial)
        return results["carried"], {key: results[name] for name, key in writes.items()}

    def _stored_as(self, dtype: Any) -> Any:
        return dtype if self.platform == "cuda" else self.core.real

    def _run(self, arrays: Arrays) -> Arrays:
        groups, batch, slots, hidden = arrays["initial"].shape
        rows = (groups, batch, self.loop.length)[:: -1 if self.loop.time_major else 1]
        shapes = {f"write{i}": (s.dtype, s.planes) for i, s in enumerate(self.routine.writes)}
        if self.platform == "shapes":
            return {name: jnp.zeros((*rows, planes, hidden), dtype) for name, (dtype, planes) in shapes.items()} | {
                "carried": arrays["initial"]
            }

        parameters = arrays["parameters"].shape[1] if "parameters" in arrays else 0
        sizes = groups, batch, hidden, parameters, "flags" in arrays
        with ThreadPoolExecutor() as pool:
            if self.likely_next:  # just to fill the cache: a failure comes again when that routine is lowered
                pool.submit(dataclasses.replace(self, routine=self.likely_next)._choose, *sizes)
            call = self._choose(*sizes)
        spare = call.passes.carried - slots
        operands = {
            "initial": jnp.pad(arrays["initial"], [(0, 0), (0, 0), (0, spare), (0, 0)]),
            "parameters": arrays.get("parameters"),
            "weights": arrays.get("weights") if call.scratch_bytes is not None else None,
            "flags": arrays.get("flags"),
        }
        for i, stream in enumerate(self.routine.reads):
            operands[f"read{i}"] = (
                arrays[f"read{i}"].reshape(*rows, stream.planes * hidden).astype(self._stored_as(stream.dtype))
            )
        results = {"carried": jax.ShapeDtypeStruct((groups, batch, slots + spare, hidden), self.core.real)}
        results |= {
            name: jax.ShapeDtypeStruct((*rows, planes * hidden), self._stored_as(dtype))
            for name, (dtype, planes) in shapes.items()
        }

        attributes = self._attributes(call, hidden, parameters, "flags" in arrays)
        if call.schedule == _Schedule.stepwise:
            outputs = self._stepwise(call.passes, operands, results, arrays.get("weights"), attributes)
        else:
            scratch = (
                {}
                if call.scratch_bytes is None
                else {"scratch": jax.ShapeDtypeStruct((call.scratch_bytes,), jnp.uint8)}
            )
            outputs = invoke("scan", operands, results | scratch, **attributes)
        written = {
            name: outputs[name].astype(dtype).reshape(*rows, planes, hidden) for name, (dtype, planes) in shapes.items()
        }
        return written | {"carried": outputs["carried"][:, :, :slots]}

    def _choose(self, groups: int, batch: int, hidden: int, parameters: int, has_flags: bool) -> "_Call":
        core = self.core

        def source(header: str, passes: Passes) -> str:
            return f'#include "rnn/{header}"\n#include "rnn/traced.h"\n' + emit_step(
                core, passes, hidden, parameters, self._stored_as
            )

        def for_cuda(passes: Passes, header: str, kernel: str, dtype: Any, lanes: int, *options: Any) -> Binary:
            own_lanes = _template("cuda::Lanes", f"{'jaxgrad::' * (dtype.itemsize == 2)}{TYPES[dtype.name]}", lanes)
            sweep = _template("TracedSweep", f"{_RNN}{step_name(self.routine)}", own_lanes)
            name = _template(f"cuda::{kernel}", sweep, *options)
            return binaries.compile_for_cuda(source(f"cuda/{header}.cuh", passes), name, _architecture(), _HEADERS)

        if self.platform == "cuda" and core.products:
            passes = cut_into_passes(core, self.routine, sums_inline=True)
            # Two sums in a row leave too few registers for helpers, and finding that out doubles the time to compile.
            for fits_helpers in (len(passes.inline) < 2, False):
                problem = self._problem(passes, groups, batch, hidden, fits_helpers)
                plan = native.plan(problem, devices.gpu_limits()[0], _Schedule[self.schedule])
                if plan.schedule == _Schedule.stepwise:
                    break
                if plan.schedule == _Schedule.block:
                    lanes = native.lone_lanes(hidden)
                    binary = for_cuda(passes, "lone_block", "block_sweep", core.product_type, lanes, hidden)
                    return _Call(plan.schedule, passes, binary, lanes, plan, problem.scratch_bytes)
                is_grid = plan.schedule == _Schedule.grid
                team = is_grid, passes.totals, plan.blocks, plan.units, core.axes.frame.units
                options = is_grid, plan.helpers, *[_template("cuda::TeamTotals", *team)] * (passes.totals > 0)
                binary = for_cuda(passes, "persistent", "persistent_sweep", core.product_type, 2, *options)
                if not plan.helpers or binary.spilled_bytes <= _HARMLESS_SPILL_BYTES:
                    return _Call(plan.schedule, passes, binary, 2, plan, problem.scratch_bytes)
            if self.schedule not in ("any", "stepwise") and devices.cuda_devices() and groups * batch:
                raise ValueError(f"scan: the {self.schedule} schedule does not fit this problem and GPU")

        passes = cut_into_passes(core, self.routine, sums_inline=False)
        schedule, kernel = (
            (_Schedule.stepwise, "stepwise_pass") if core.has_exchange else (_Schedule.unitwise, "unitwise_sweep")
        )
        if self.platform == "cpu":
            text = source("cpu/traced.h", passes) + _CPU_ENTRY.format(
                step=step_name(self.routine), real=TYPES[core.real.name], kernel=kernel
            )
            return _Call(schedule, passes, binaries.compile_for_cpu(text, "sweep", _HEADERS), 1)
        if core.has_exchange:
            return _Call(schedule, passes, for_cuda(passes, "stepwise", kernel, core.real, 2), 2)
        lanes, ahead = self._unitwise_tuning(groups * batch * hidden, hidden, has_flags)
        return _Call(schedule, passes, for_cuda(passes, "unitwise", kernel, core.real, lanes, ahead), lanes)

    def _unitwise_tuning(self, units: int, hidden: int, has_flags: bool) -> tuple[int, int]:
        """The units of a thread, and the steps that it loads ahead: with many threads, few are enough."""
        routine, fills_gpu = self.routine, units >= 2 * _FULL_GPU_THREADS
        lanes = 2 if fills_gpu and hidden % 2 == 0 else 1
        words = sum(stream.planes * -(-lanes * stream.dtype.itemsize // 4) for stream in routine.reads) + has_flags
        nodes = lanes * sum(_LIBRARY_CALL_NODES if x.op in LIBRARY_CALLS else 1 for x in routine.order)
        # A power of two, so that few binaries serve all batch sizes.
        enough = 2 << (4 * _FULL_GPU_THREADS // max(units, 1)).bit_length()
        return lanes, max(1, min(_FETCHED_WORDS // max(words, 1), _UNROLLED_NODES // nodes, enough, 32))

    def _problem(self, passes: Passes, groups: int, batch: int, hidden: int, fits_helpers: bool) -> Any:
        return native.Problem(
            layers=groups,
            batch=batch,
            steps=self.loop.length * len(passes.stages),
            hidden=hidden,
            sums=passes.sums,
            sent=passes.sent,
            carried=passes.carried,
            element_bytes=self.core.product_type.itemsize,
            backward=self.routine.backward,
            precise=self._is_precise,
            fits_helpers=fits_helpers,
            read_bytes=sum(stream.planes * stream.dtype.itemsize for stream in self.routine.reads),
            written_bytes=sum(stream.planes * stream.dtype.itemsize for stream in self.routine.writes),
            totals=passes.totals,
            totals_a_step=len(passes.inline) / len(passes.stages),
        )

    @property
    def _is_precise(self) -> bool:
        return self.core.is_precise and self.core.product_type == jnp.float32

    def _attributes(self, call: "_Call", hidden: int, parameters: int, has_flags: bool) -> dict[str, Any]:
        passes, core = call.passes, self.core

        def listed(streams: Any) -> list[int]:
            return [n for stream in streams for n in (stream.planes, self._stored_as(stream.dtype).itemsize)]

        numbers = {
            "schedule": call.schedule.value,
            "steps": self.loop.length,
            "units": min(core.axes.frame.units, hidden),
            "hidden": hidden,
            "lanes": call.lanes,
            "blocks": call.plan.blocks if call.plan else 0,
            "block_units": call.plan.units if call.plan else 0,
            "parameters": parameters,
            "sums": passes.sums,
            "sent": passes.sent,
            "carried": passes.carried,
            "stages": len(passes.stages),
            "totals": passes.totals,
            "exchanges": len(passes.inline),
            "element_bytes": core.product_type.itemsize,
            "real_bytes": core.real.itemsize,
            "reads": listed(self.routine.reads),
            "writes": listed(self.routine.writes),
        }
        flags = {"reverse": self.loop.reverse, "backward": self.routine.backward, "precise": self._is_precise}
        flags |= {
            "helpers": bool(call.plan and call.plan.helpers),
            "time_major": self.loop.time_major,
            "reads_flags": has_flags,
        }
        binary = {"binary": call.binary.code, "digest": call.binary.digest, "entry": call.binary.entry}
        return {name: np.asarray(value, np.int64)[()] for name, value in numbers.items()} | flags | binary

    def _stepwise(
        self,
        passes: Passes,
        operands: dict[str, Any],
        results: dict[str, Any],
        weights: Any,
        attributes: dict[str, Any],
    ) -> Arrays:
        """XLA does each exchange, and a kernel the rest, in place in the whole sequence's buffers."""
        groups, batch, _, hidden = results["carried"].shape
        sent = jax.ShapeDtypeStruct((groups, batch, passes.sent * hidden), self.core.real)
        outputs = results | {"pass": jax.ShapeDtypeStruct((), jnp.int32), "sent": sent}
        exchanges = [stage.sends if self.routine.backward else stage.arrived for stage in passes.stages]
        in_place = {f"old_{name}": name for name in results}

        def step(last: Arrays, _: None) -> tuple[Arrays, None]:
            for exchange in exchanges:
                sums = self._exchange(exchange, last["sent"].reshape(groups, batch, passes.sent, hidden), weights)
                sums = jnp.pad(sums, [(0, 0), (0, 0), (0, passes.sums * hidden - sums.shape[-1])])
                old = {name: last[result] for name, result in in_place.items()}
                last = invoke(
                    "scan", {**operands, "pass": last["pass"], "sums": sums, **old}, outputs, in_place, **attributes
                )
            return last, None

        unroll = -(-8 // len(exchanges)) if self.platform == "cuda" else 1
        return jax.lax.scan(
            step,
            invoke("scan", {**operands, "pass": None, "sums": None}, outputs, **attributes),
            length=self.loop.length,
            unroll=unroll,
        )[0]

    def _exchange(self, exchange: Exchange, sent: jax.Array, weights: Any) -> jax.Array:
        """From `[groups, batch, planes, hidden]` to the first planes of the sums, flat."""
        core, (groups, batch, _, hidden) = self.core, sent.shape
        if exchange.product is None:
            values, units = sent[:, :, : len(exchange.sent)], core.axes.frame.units
            sums = values.sum(-1, keepdims=True)
            distances = values[:, :, : exchange.spreads, :units] - sums[:, :, : exchange.spreads] / units
            totals = jnp.concatenate([sums, jnp.square(distances).sum(-1, keepdims=True)], axis=2)
            return jnp.broadcast_to(totals, (*totals.shape[:-1], hidden)).reshape(
                groups, batch, totals.shape[2] * hidden
            )

        product, first = core.products[exchange.product], exchange.product * len(core.products[0].columns) * hidden
        rows, columns = slice(product.rows * hidden), slice(first, first + len(product.columns) * hidden)
        operand = jax.lax.collapse(sent, 2)[..., columns if self.routine.backward else rows].astype(weights.dtype)
        sums = jnp.einsum(
            "gbc,grc->gbr" if self.routine.backward else "gbr,grc->gbc",
            operand,
            weights[:, rows, columns],
            precision=core.precision,
            preferred_element_type=core.real,
        )
        return jnp.pad(sums, [(0, 0), (0, 0), (0 if self.routine.backward else first, 0)])


@dataclasses.dataclass(frozen=True)
class _Call:
    schedule: Any
    passes: Passes
    binary: Binary
    lanes: int
    plan: Any = None
    scratch_bytes: int | None = None  # of the persistent schedules
