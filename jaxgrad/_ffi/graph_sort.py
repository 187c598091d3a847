"""Sorts a graph's edges by each end: in plain JAX, or for a small graph on a GPU in one launch."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgrad._arrays import Arrays, is_symbolic
from jaxgrad._ffi import devices, library
from jaxgrad._transforms.batching import Kernel
from jaxgrad._transforms.implementation import resolve
from jaxgrad._transforms.platforms import Platform, by_platform

Sorted = tuple[jax.Array, jax.Array, jax.Array]  # the fields of an `Index`

# Each block of the kernel reads all the edges, which beyond these takes longer than XLA's sort.
_MOST_NODES, _MOST_EDGES = 2**14, 2**17


def sort_edges(senders: jax.Array, receivers: jax.Array, counts: tuple[int, int]) -> tuple[Sorted, Sorted]:
    """By sender and by receiver. A masked edge has -1 at both ends."""

    def in_one_launch(ends: Arrays) -> Arrays:
        *graphs, edges = ends["senders"].shape
        results = {
            f"{name}{side}": jax.ShapeDtypeStruct((*graphs, size), jnp.int32)
            for side, nodes in enumerate(counts)
            for name, size in (("offsets", nodes + 1), ("neighbours", edges), ("ids", edges))
        }
        operands = {name: ends[name] for name in ("senders", "receivers")}
        return library.invoke(
            "graph_sort", operands, results, senders=np.int64(counts[0]), receivers=np.int64(counts[1])
        )

    def run(platform: Platform, senders: jax.Array, receivers: jax.Array) -> tuple[Sorted, Sorted]:
        if platform in ("cpu", "other") or devices.obstacle(platform):
            return _sorted(senders, receivers, counts[0]), _sorted(receivers, senders, counts[1])
        arrays = Kernel(in_one_launch)(senders=senders, receivers=receivers)
        first, second = ((arrays[f"offsets{i}"], arrays[f"neighbours{i}"], arrays[f"ids{i}"]) for i in range(2))
        return first, second

    is_static = not any(map(jax.export.is_symbolic_dim, (*counts, senders.size)))
    if is_static and max(counts) <= _MOST_NODES and senders.size <= _MOST_EDGES and resolve(None) != "reference":
        return by_platform(run, senders, receivers)
    return run("other", senders, receivers)


def _sorted(own: jax.Array, other: jax.Array, nodes: int) -> Sorted:
    # As unsigned, a masked edge sorts last.
    keys, ids = own.astype(jnp.uint32), jnp.arange(own.size, dtype=jnp.uint32)
    every_node = jnp.arange(nodes + 1, dtype=jnp.uint32)
    is_static = not is_symbolic((keys, every_node))
    if is_static and (nodes + 1) << (bits := own.size.bit_length()) <= 2**32:
        words = jax.lax.sort(keys << bits | ids, is_stable=False)  # which is quicker than pairs
        keys, ids = words >> bits, words & (1 << bits) - 1
    else:
        keys, ids = jax.lax.sort_key_val(keys, ids)
    if is_static:  # a search takes fewer kernels than counting, and no scatter, but JAX's needs the sizes
        offsets = jnp.searchsorted(keys, every_node, method="scan_unrolled")
    else:
        offsets = jnp.zeros_like(own, shape=nodes + 1).at[own + 1].add((own >= 0).astype(jnp.int32)).cumsum()
    return offsets.astype(jnp.int32), other[ids], ids.astype(jnp.int32)
