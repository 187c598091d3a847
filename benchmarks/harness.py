"""How every benchmark is compiled, checked, timed and printed."""

import dataclasses
import functools
import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import profile

ON_GPU = jax.default_backend() == "gpu"
MIB = 2**20
RUNS = 7
# A call this short goes at the pace of the host, which varies by a quarter from run to run.
SHORT_MILLISECONDS, SHORT_RUNS = 0.2, 35
# What a card's memory delivers, for the floors.
_BANDWIDTHS = {"H100": 3e9, "H200": 4.3e9}
BYTES_A_MILLISECOND = next((rate for card, rate in _BANDWIDTHS.items() if card in jax.devices()[0].device_kind), None)
# For what is never timed.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
# Of ‖got − want‖ / ‖want‖ in any one array, against the reference in true float32.
TOLERANCE = {"bfloat16": 3e-2, "float32": 4e-3 if ON_GPU else 1e-4}


@dataclasses.dataclass
class Timer:
    step: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready

    def run(self, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = self.step()
        self.wait(result)
        return (time.perf_counter() - start) * 1e3 / calls

    def warm_runs(self) -> Iterator[float]:
        """Each is of calls back to back: 100, or as many as last 15 ms. A step of over a second is timed once."""
        self.run(1)
        estimate = self.run(1)
        calls = min(100, 1 + int(15 / estimate))
        while True:
            if not ON_GPU:
                time.sleep(0.03)  # the last program's idle threads spin for a while, on the same cores
            if calls > 1:
                self.run(1)  # another program has had the caches
            yield estimate if estimate > 1000 else self.run(calls)


def milliseconds(*timers: Timer) -> list[float]:
    """The median run of each. They take turns, so that the machine's slow spells fall on all alike."""
    rounds = zip(*(timer.warm_runs() for timer in timers), strict=True)
    times = list(itertools.islice(rounds, RUNS))
    if np.min(times) < SHORT_MILLISECONDS:
        times += itertools.islice(rounds, SHORT_RUNS - RUNS)
    return np.median(times, axis=0).tolist()


@dataclasses.dataclass
class Case:
    """One row of a table. `ours`, `reference` and `peers` are JAX functions of the same arguments."""

    name: str
    dtype: str
    arguments: Callable[[str], tuple[Any, ...]]  # from the type; traceable
    ours: Callable[..., Any]
    reference: Callable[..., Any] | None
    peers: dict[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    foreign: dict[str, Callable[[str], Timer]] = dataclasses.field(default_factory=dict)  # other frameworks, by type
    constants: tuple[Any, ...] = ()  # passed first, and not differentiated
    peer_dtypes: tuple[str, ...] | None = None
    floor_bytes: int | None = None
    backward: bool = True
    tolerance: float | None = None


def torch_peer(name: str, *arguments: Any, **options: Any) -> Callable[[str], Timer]:
    """One of `torch_peers`, for `Case.foreign`. PyTorch is imported only if it is timed."""
    return lambda dtype: getattr(importlib.import_module("benchmarks.torch_peers"), name)(*arguments, dtype, **options)


def normal(seed: int, shape: Sequence[int], dtype: str, scale: float = 1.0) -> jax.Array:
    return (scale * jax.random.normal(jax.random.key(seed, impl="rbg"), shape)).astype(dtype)


def random_arrays(*shapes: tuple[int, ...]) -> Callable[[str], tuple[jax.Array, ...]]:
    return lambda dtype: tuple(normal(i, shape, dtype) for i, shape in enumerate(shapes))


@dataclasses.dataclass
class _Program:
    make_inputs: Any
    step: Any
    distance: Any = None  # for the exact program: from jaxgrad's results to its own

    @property
    def temporary_mib(self) -> float:
        return self.step.memory_analysis().temp_size_in_bytes / MIB


def _step(case: Case, f: Callable[..., Any], constants: Any, arguments: Any, cotangents: Any) -> Any:
    if not case.backward:
        return f(*constants, *arguments)
    outputs, pullback = jax.vjp(functools.partial(f, *constants), *arguments)
    return outputs, pullback(cotangents)


def _compile(case: Case, f: Callable[..., Any], dtype: str, exact: bool = False) -> _Program:
    """With `exact`, f runs in true float32 on the same rounded inputs."""

    def make_inputs() -> Any:
        arguments = case.arguments(dtype)
        outputs = jax.eval_shape(f, *case.constants, *arguments) if case.backward else ()
        return arguments, jax.tree.map(lambda y: normal(99, y.shape, y.dtype), outputs)

    def step(constants: Any, *inputs: Any) -> Any:
        with jax.default_matmul_precision("highest" if exact else None):
            return _step(case, f, constants, *jax.tree.map(lambda x: x.astype("float32") if exact else x, inputs))

    maker = jax.jit(make_inputs).lower()
    lowered = jax.jit(step).lower(case.constants, *maker.out_info)
    if not exact:
        return _Program(maker.compile(_UNTUNED), lowered.compile())
    ours = jax.eval_shape(functools.partial(_step, case, case.ours), case.constants, *maker.out_info)
    return _Program(None, lowered.compile(_UNTUNED), distance.lower(ours, lowered.out_info).compile(_UNTUNED))


@jax.jit
def distance(got: Any, want: Any) -> jax.Array:
    def relative(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.linalg.norm((a - b).ravel()) / jnp.maximum(jnp.linalg.norm(b.ravel()), 1e-30)

    return jnp.stack(jax.tree.leaves(jax.tree.map(relative, got, want))).max()


def _peer_dtypes(case: Case) -> tuple[str, ...]:
    return case.peer_dtypes or (("bfloat16", "float16") if case.dtype == "bfloat16" else (case.dtype,))


@dataclasses.dataclass
class Compiled:
    case: Case
    ours: _Program
    exact: _Program | None
    peers: list[tuple[str, _Program]]

    def step(self, program: _Program) -> Callable[[], Any]:
        return functools.partial(program.step, self.case.constants, *program.make_inputs())


def compile_all(cases: Sequence[Case], checked: bool) -> list[Compiled]:
    """In parallel, and before any timing, so that nothing else runs then."""
    with ThreadPoolExecutor() as pool:
        start = functools.partial(pool.submit, _compile)
        started = [
            (
                start(case, case.ours, case.dtype),
                start(case, case.reference, case.dtype, exact=True) if checked and case.reference else None,
                [(name, start(case, f, dtype)) for name, f in case.peers.items() for dtype in _peer_dtypes(case)],
            )
            for case in cases
        ]
    return [
        Compiled(case, ours.result(), exact and exact.result(), [(name, peer.result()) for name, peer in peers])
        for case, (ours, exact, peers) in zip(cases, started, strict=True)
    ]


def measure(compiled: Compiled) -> dict[str, Any]:
    case, step = compiled.case, compiled.step(compiled.ours)
    row: dict[str, Any] = {"name": case.name, "dtype": case.dtype, "peers": {}, "peer_mib": {}}
    if compiled.exact:
        got, want = step(), compiled.exact.step(*step.args)
        row["error"] = float(compiled.exact.distance(got, want))
        del got, want
        row["wrong"] = not row["error"] <= (case.tolerance or TOLERANCE[case.dtype])
    if case.floor_bytes and BYTES_A_MILLISECOND:
        row["floor"] = case.floor_bytes / BYTES_A_MILLISECOND

    def keep_least(table: str, name: str, value: float) -> None:
        row[table][name] = min(value, row[table].get(name, np.inf))

    peers = [(name, Timer(compiled.step(peer))) for name, peer in compiled.peers]
    peers += [(name, build(dtype)) for name, build in case.foreign.items() for dtype in _peer_dtypes(case)]
    ours, *theirs = milliseconds(Timer(step), *(timer for _, timer in peers))
    for (name, _), ms in zip(peers, theirs, strict=True):
        keep_least("peers", name, ms)
    for name, peer in compiled.peers:
        keep_least("peer_mib", name, peer.temporary_mib)
    return row | {"ms": ours, "mib": compiled.ours.temporary_mib}


def add_profiles(compiled: Sequence[Compiled], rows: Sequence[dict[str, Any]]) -> None:
    for row, kernels in zip(rows, profile.kernel_milliseconds(each.step(each.ours) for each in compiled), strict=True):
        row["parts"] = profile.by_part(kernels)


def speedup(row: dict[str, Any]) -> float:
    return min(row["peers"].values(), default=np.nan) / row["ms"]


def describe(row: dict[str, Any]) -> str:
    parts = [f"{row['name']:26} {row['dtype']:8} {row['ms']:8.3f} ms {row['mib']:6.0f} MiB"]
    if row["peers"]:
        parts.append(f"{speedup(row):5.2f}x")
    if "floor" in row:
        parts.append(f"{row['ms'] / row['floor']:.2f} of floor")
    if "error" in row:
        parts.append(f"error {row['error']:.0e}" + " WRONG" * row["wrong"])
    for name, ms in row["peers"].items():
        parts.append(f"{name} {ms:.3f}" + (f" ({row['peer_mib'][name]:.0f} MiB)" if name in row["peer_mib"] else ""))
    return " | ".join(parts)


def summarise(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    """One line for each op and type: the geometric mean of the lead over the best peer, and the lowest."""
    groups: dict[str, list[float]] = {}
    for row in rows:
        if row["peers"]:
            groups.setdefault(f"{row['name'].rpartition(' ')[0]} {row['dtype']}", []).append(speedup(row))
    for name, leads in groups.items():
        yield f"{name}: {statistics.geometric_mean(leads):.2f}x the best peer, at least {min(leads):.2f}x"
