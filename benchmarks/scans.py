"""Steps written in plain JAX, through `jg.scan` and `jg.fuse_scans`, beside the unrolled `lax.scan`."""

import dataclasses
import functools
import importlib.util
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid

import jaxgrad as jg
from benchmarks import recurrent
from benchmarks.harness import Case, normal, torch_peer

State = tuple[jax.Array, ...]


@jax.custom_vjp
def spike(u: jax.Array) -> jax.Array:
    return (u > 0).astype(u.dtype)


spike.defvjp(lambda u: (spike(u), u), lambda u, g: (g * 0.7 * jnp.maximum(0, 1 - jnp.abs(u)),))


def norm(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def lif(w: Any, state: State, x: jax.Array) -> tuple[State, jax.Array]:
    v = sigmoid(w[0]) * state[0] * (1 - state[1]) + x
    s = spike(v - 1)
    return (v, s), s


def min_gru(_: Any, state: State, x: jax.Array) -> tuple[State, jax.Array]:
    z, n = jnp.split(x, 2, -1)
    h = (1 - sigmoid(z)) * state[0] + sigmoid(z) * n
    return (h,), h


def associative_min_gru(_: Any, xs: jax.Array) -> jax.Array:
    z, n = jnp.split(xs, 2, -1)
    pairs = (1 - sigmoid(z)).astype(jnp.float32), (sigmoid(z) * n).astype(jnp.float32)
    return jax.lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), pairs)[1]


def adaptive_lif(w: Any, state: State, x: jax.Array) -> tuple[State, jax.Array]:
    v, a, s = state
    a, v = 0.95 * a + s, sigmoid(w[0]) * v + x + s @ w[1] - s
    s = spike(v - 1 - 0.2 * a)
    return (v, a, s), s


def slstm(w: Any, state: State, x: jax.Array) -> tuple[State, jax.Array]:
    """xLSTM's. The gates of `x` go head by head, as the weights' do."""
    heads, (h, c, n, m) = len(w[0]), state
    recurrent = jnp.einsum("bnh,nhk->bnk", h.astype(x.dtype).reshape(len(h), heads, -1), w[0])
    gates = (x.reshape(recurrent.shape) + recurrent).astype(jnp.float32)
    i, f, z, o = (gate.reshape(h.shape) for gate in jnp.split(gates, 4, -1))
    kept = jax.nn.log_sigmoid(f) + m
    m = jnp.maximum(kept, i)
    i, f = jnp.exp(i - m), jnp.exp(kept - m)
    c, n = f * c + i * jnp.tanh(z), f * n + i
    h = sigmoid(o) * c / n
    return (h, c, n, m), h


def norm_lstm(w: Any, state: State, x: jax.Array) -> tuple[State, jax.Array]:
    i, f, g, o = jnp.split(x + (1 + w[1] / 8) * norm(state[0].astype(x.dtype) @ w[0]) / 2, 4, -1)
    c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh((1 + w[2] / 8) * norm(c))
    return (h, c), h


def reset_first_gru(w: Any, state: State, x: jax.Array) -> tuple[State, jax.Array]:
    (h,), (gates, candidate) = state, jnp.split(x, [2 * len(w[1])], -1)
    r, z = jnp.split(sigmoid(gates + h.astype(x.dtype) @ w[0]), 2, -1)
    h = z * h + (1 - z) * jnp.tanh(candidate + (r * h).astype(x.dtype) @ w[1])
    return (h,), h


class Cell(NamedTuple):
    step: Callable[..., tuple[State, jax.Array]]
    gates: int
    states: int
    weights: Callable[[int], list[tuple[int, ...]]]  # their shapes, from the hidden size


CELLS = {
    "lif": Cell(lif, 1, 2, lambda h: [(h,)]),
    "min-gru": Cell(min_gru, 2, 1, lambda h: []),
    "adaptive-lif": Cell(adaptive_lif, 1, 3, lambda h: [(h,), (h, h)]),
    "slstm-1": Cell(slstm, 4, 4, lambda h: [(1, h, 4 * h)]),
    "slstm-4": Cell(slstm, 4, 4, lambda h: [(4, h // 4, h)]),
    "slstm-12": Cell(slstm, 4, 4, lambda h: [(12, h // 12, h // 3)]),
    "norm-lstm": Cell(norm_lstm, 4, 2, lambda h: [(h, 4 * h), (4 * h,), (h,)]),
    "reset-first-gru": Cell(reset_first_gru, 3, 1, lambda h: [(h, 2 * h), (h, h)]),
}
# Name: (cell, (steps, batch, hidden), type).
WORKLOADS = {
    "lif": ("lif", (500, 128, 512), "float32"),
    "min-gru": ("min-gru", (4096, 16, 1024), "bfloat16"),
    "adaptive-lif": ("adaptive-lif", (250, 128, 256), "float32"),
    "slstm-12": ("slstm-12", (1024, 16, 768), "bfloat16"),
    "slstm-4": ("slstm-4", (1024, 16, 768), "bfloat16"),
}
# Its faster back end, and the heads. It is a peer only where it is installed.
FLASHRNN = {"slstm-12": ("triton_fused", 12), "slstm-4": ("cuda_fused", 4)}
STAGED_WORKLOADS = {
    "norm-lstm-512": ("norm-lstm", (256, 64, 512), "bfloat16"),
    "norm-lstm-128": ("norm-lstm", (512, 32, 128), "float32"),
    "reset-first-gru": ("reset-first-gru", (256, 64, 256), "float32"),
}


def arguments(cell: Cell, steps: int, batch: int, hidden: int, dtype: str) -> tuple[Any, ...]:
    # Exact in TF32, or rounding the weights would move spikes.
    weights = [
        normal(i, shape, "bfloat16", (3 * shape[-2]) ** -0.5 if shape[1:] else 1)
        for i, shape in enumerate(cell.weights(hidden), 1)
    ]
    return [w.astype(dtype) for w in weights], normal(0, (steps, batch, cell.gates * hidden), dtype)


def run(scan: Callable[..., Any], cell: Cell, weights: Any, xs: jax.Array, unroll: int = 8) -> jax.Array:
    zeros = jnp.zeros((xs.shape[1], xs.shape[2] // cell.gates))
    return scan(functools.partial(cell.step, weights), (zeros,) * cell.states, xs, unroll=unroll)[1]


def case(name: str, kind: str, shape: tuple[int, int, int], dtype: str) -> Case:
    cell = CELLS[kind]
    peers = {"scan": functools.partial(run, jax.lax.scan, cell)}
    return Case(
        name,
        dtype,
        functools.partial(arguments, cell, *shape),
        ours=functools.partial(run, jg.scan, cell),
        reference=functools.partial(run, jax.lax.scan, cell, unroll=1),
        peers=peers | ({"associative scan": associative_min_gru} if kind == "min-gru" else {}),
        peer_dtypes=(dtype,),
        # Another order of a sum moves a spike now and then, and with it all that follow in its sequence.
        tolerance=0.25 if kind == "adaptive-lif" else None,
    )


def cases() -> Iterator[Case]:
    for name, (kind, shape, dtype) in WORKLOADS.items():
        each = case(f"scan {name}", kind, shape, dtype)
        if kind in FLASHRNN and importlib.util.find_spec("flashrnn"):
            each.foreign["FlashRNN"] = torch_peer("flash_slstm", *FLASHRNN[kind], *shape)
        yield each


def staged_cases() -> Iterator[Case]:
    return (case(f"staged {name}", *workload) for name, workload in STAGED_WORKLOADS.items())


def sweep_cases() -> Iterator[Case]:
    """Seeded shapes. A third have 1 to 8 units, and another third 2 to 8 steps."""
    rng, kinds = np.random.default_rng(0), [kind for kind in CELLS if kind not in ("slstm-4", "slstm-12")]
    for i in range(24):
        steps = int(rng.integers(2, 9) if i % 3 == 1 else 2 ** rng.uniform(3.2, 9))
        hidden = int(rng.integers(1, 9) if i % 3 == 0 else 2 ** rng.uniform(3, 10))
        kind, batch = kinds[i // 3 % len(kinds)], int(2 ** rng.uniform(0, 10))
        shape, dtype = (steps, min(batch, 2**24 // (steps * hidden)), hidden), str(rng.choice(["float32", "bfloat16"]))
        yield dataclasses.replace(case(f"sweep {kind}:{'x'.join(map(str, shape))}", kind, shape, dtype), reference=None)


def flax_cases() -> Iterator[Case]:
    """Flax's own layers through `fuse_scans`. The peer is the built-in op, so a lead under 1 is the price."""
    from flax import linen

    for kind, cell in (("lstm", linen.OptimizedLSTMCell), ("gru", linen.GRUCell)):
        for dtype in recurrent.DTYPES:
            for name, shape in recurrent.WORKLOADS.items():
                model = linen.RNN(cell(shape[2], dtype=dtype))

                def both(dtype: str, kind: str = kind, shape: Any = shape, model: Any = model) -> tuple[Any, ...]:
                    x, weights = recurrent.arguments(kind, *shape, dtype)
                    params = jax.eval_shape(functools.partial(model.init, jax.random.key(0)), x.astype("float32"))
                    return x, weights, jax.tree.map(lambda w: normal(1, w.shape, dtype, (3 * shape[2]) ** -0.5), params)

                yield Case(
                    f"flax {kind} {name}",
                    dtype,
                    both,
                    ours=lambda x, _, params, model=model: jg.fuse_scans(model.apply)(params, x),
                    reference=None,
                    peers={"op": lambda x, weights, _, kind=kind: recurrent.layer(kind, x, weights)},
                    peer_dtypes=(dtype,),
                )


def first_calls(names: Iterable[str]) -> None:
    """Seconds from a function to its first result. Run it twice: the second time, the steps' cache is warm."""
    jax.block_until_ready(
        jax.grad(lambda w: jg.scan(lambda h, _: (jnp.sin(h @ w), h), w, length=20)[1].sum())(jnp.ones((32, 32)))
    )
    for name in names:
        kind, shape, dtype = (WORKLOADS | STAGED_WORKLOADS)[name]
        inputs, seconds = arguments(CELLS[kind], *shape, dtype), []
        for scan in (jax.lax.scan, jg.scan):
            start = time.perf_counter()
            step = jax.value_and_grad(lambda *x: run(scan, CELLS[kind], *x, unroll=1).sum(), (0, 1))  # noqa: B023
            jax.block_until_ready(jax.jit(step)(*inputs))
            seconds.append(time.perf_counter() - start)
        print(f"{name:16} {seconds[1]:.2f} s, where lax.scan takes {seconds[0]:.2f}")


if __name__ == "__main__":
    first_calls(sys.argv[1:] or [*WORKLOADS, *STAGED_WORKLOADS])
