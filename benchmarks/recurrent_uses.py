"""The recurrent layers as they are used: with options, stacked, mapped, for inference, and past the chip's capacity."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgrad as jg
from benchmarks import recurrent
from benchmarks.harness import ON_GPU, Case, normal, torch_peer
from benchmarks.recurrent import DTYPES, WORKLOADS

DTYPE = DTYPES[0]
plain = functools.partial(recurrent.layer, "lstm")


def controlled(lengths: jax.Array, resets: jax.Array, *arguments: Any, **options: Any) -> jax.Array:
    return plain(*arguments, lengths=lengths, resets=resets, **options)


def controls(steps: int, batch: int) -> tuple[jax.Array, jax.Array]:
    rng = np.random.default_rng(0)
    return jax.device_put((rng.integers(steps // 2, steps + 1, batch, np.int32), rng.random((batch, steps)) < 0.02))


def two_way_arguments(steps: int, batch: int, hidden: int, dtype: str) -> tuple[Any, ...]:
    weights = functools.partial(recurrent.weights, "lstm", hidden=hidden, dtype=dtype)
    layers = [tuple(weights(i * hidden, seed=10 * i + 5 * d) for d in range(2)) for i in (1, 2)]
    return normal(0, (batch, steps, hidden), dtype), layers


def two_way(x: jax.Array, layers: Any, **options: Any) -> jax.Array:
    return jg.stacked(jg.lstm, x, layers, **options)[0]


def cases() -> Iterator[Case]:
    for name, shape in WORKLOADS.items():
        arguments = functools.partial(recurrent.arguments, "lstm", *shape)
        yield Case(
            f"lstm with lengths and resets {name}",
            DTYPE,
            arguments,
            controlled,
            functools.partial(controlled, implementation="reference"),
            {"without": lambda lengths, resets, *arguments: plain(*arguments)},
            constants=controls(*shape[:2]),
            peer_dtypes=(DTYPE,),
        )
        mapped = jax.vmap(plain, (0, None))
        yield Case(f"lstm under vmap {name}", DTYPE, arguments, mapped, None, {"batched": plain}, peer_dtypes=(DTYPE,))
        torch = torch_peer("recurrent", "lstm", *shape, num_layers=2, bidirectional=True)
        yield Case(
            f"two-layer two-way lstm {name}",
            DTYPE,
            functools.partial(two_way_arguments, *shape),
            two_way,
            None,
            foreign={"cuDNN" if ON_GPU else "PyTorch": torch},
        )

    def beside_scan(name: str, shape: tuple[int, int, int], dtype: str = DTYPE, **changes: Any) -> Case:
        case = recurrent.case("lstm", name, shape, dtype)
        return dataclasses.replace(case, name=name, foreign={}, peer_dtypes=(dtype,), **changes)

    yield beside_scan("lstm inference medium", WORKLOADS["medium"], backward=False)
    for hidden in (256, 1024):
        yield beside_scan(f"lstm decoding {hidden}", (1, 1, hidden), backward=False, **decoding(hidden))
    if ON_GPU:
        yield beside_scan("lstm stepwise 4096", (64, 32, 4096))


def inference_cases() -> Iterator[Case]:
    """One sequence at a time, as models are deployed."""
    for cell, hidden, steps in itertools.product(("lstm", "gru"), (64, 128, 256, 512), (8, 32, 256)):
        case = recurrent.case(cell, f"inference {steps}x{hidden}", (steps, 1, hidden), "float32")
        foreign = dict.fromkeys(case.foreign, torch_peer("inference", cell, steps, hidden))
        yield dataclasses.replace(case, foreign=foreign, backward=False)


def decoding(hidden: int, steps: int = 256) -> dict[str, Any]:
    """Single steps at batch 1, each fed the last one's output, as in sampling."""

    def decode(x: jax.Array, weights: jg.RNNWeights, **options: Any) -> jax.Array:
        def step(carry: Any, _: None) -> tuple[Any, None]:
            return jg.lstm(carry[0], weights, carry[1], **options), None

        return jax.lax.scan(step, (x, jg.LSTMState(*jnp.zeros((2, 1, hidden)))), length=steps)[0][0]

    reference = functools.partial(decode, implementation="reference")
    return {"ours": decode, "reference": reference, "peers": {"plain JAX": reference}}
