"""Seeded random shapes, in search of cliffs between the named workloads. The peer is plain JAX."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import jaxgrad as jg
from benchmarks import convolution, graph, recurrent, recurrent_uses
from benchmarks.harness import ON_GPU, Case, random_arrays
from benchmarks.recurrent import DTYPES

SHAPES = 40
MOST_ELEMENTS = 2**27 if ON_GPU else 2**19


def shapes(seed: int, *ranges: tuple[int, int]) -> Iterator[tuple[int, ...]]:
    """Sizes that are uniform in their logarithm."""
    rng, low, high = np.random.default_rng(seed), *np.log(ranges).T
    draws = (tuple(map(round, np.exp(row))) for row in rng.uniform(low, high, (100 * SHAPES, len(ranges))))
    yield from [shape for shape in draws if math.prod(shape) <= MOST_ELEMENTS][:SHAPES]


def label(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def recurrent_cases() -> Iterator[Case]:
    for i, shape in enumerate(shapes(0, (1, 4096), (1, 4096), (8, 4096))):
        dtype = DTYPES[i % len(DTYPES)]
        case = recurrent.case("gru" if i % 3 == 1 else "lstm", label(shape), shape, dtype)
        case = dataclasses.replace(case, foreign={}, peer_dtypes=(dtype,), backward=i % 5 != 4)
        if i % 3 == 2:
            reference = functools.partial(recurrent_uses.controlled, implementation="reference")
            case.ours, case.reference, case.peers = recurrent_uses.controlled, reference, {"reference": reference}
            case.constants = recurrent_uses.controls(*shape[:2])
        yield case


def convolution_cases() -> Iterator[Case]:
    for i, (batch, steps, heads, depth, taps) in enumerate(shapes(1, (1, 256), (1, 4096), (1, 64), (1, 128), (2, 40))):
        shape, dtype = (batch, steps, heads * depth, heads, taps), DTYPES[i % len(DTYPES)]
        case = convolution.case(("dynamic", "lightweight")[i // 2 % 2], label(shape), shape, dtype)
        case.peers.pop("band", None)
        yield dataclasses.replace(case, peer_dtypes=(dtype,))


def graph_cases() -> Iterator[Case]:
    drawn = list(shapes(2, (100, 10**6), (1, 500), (1, 602)))
    with ThreadPoolExecutor() as pool:  # each compiles a sort
        graphs = [pool.submit(graph.skewed_graph, nodes, nodes * degree) for nodes, degree, _ in drawn]
    for i, (nodes, degree, features) in enumerate(drawn):
        reduce, segment = [("sum", jax.ops.segment_sum), ("max", jax.ops.segment_max)][i % 2]
        xla = functools.partial(graph.xla_reduce, segment)
        yield Case(
            f"{reduce} {label((nodes, degree, features))}",
            "float32",
            random_arrays((nodes, features)),
            functools.partial(jg.send_u_recv, reduce=reduce),
            xla,
            {"XLA": xla},
            constants=(graphs[i].result(),),
        )
