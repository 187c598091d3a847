"""`Graph`: a list of edges, with the two indexes that the kernels walk."""

import contextlib
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxgrad._arrays import as_size, usual_promotion
from jaxgrad._checks import Checks
from jaxgrad._ffi.graph_check import describe_report, find_bad_index, is_out_of_range, raise_at_run_time
from jaxgrad._ffi.graph_sort import sort_edges
from jaxgrad._transforms.explicit_axes import with_automatic_axes

_LARGEST = 2**31 - 2
_CHECK = Checks("Graph.from_edges")


class Index(NamedTuple):
    """The edges in order of one end, and within that in the caller's order. Masked edges follow the last offset."""

    offsets: jax.Array  # [nodes + 1]
    neighbours: jax.Array  # [edges]: the node at the other end
    ids: jax.Array  # [edges]: the place in the caller's order


class _Sizes(NamedTuple):
    senders: int
    receivers: int
    edges: int


@jax.tree_util.register_pytree_with_keys_class
class Graph:
    """A directed graph, as a pytree. Build it with `Graph.from_edges`, once, and reuse it.

    Its arrays belong together, so none can be changed or cut. It keeps its sizes apart from them, for ops to check.

    Attributes:
        senders: `int32[edges]` in the caller's order, with -1 for a masked edge.
        receivers: the same for the other end.
        has_self_loops: whether it came from `with_self_loops`.
    """

    senders: jax.Array
    receivers: jax.Array
    by_sender: Index
    by_receiver: Index
    has_self_loops: bool
    _sizes: _Sizes

    _ARRAYS = ("senders", "receivers", "by_sender", "by_receiver")

    def __init__(
        self, senders: Any, receivers: Any, by_sender: Index, by_receiver: Index, has_self_loops: bool = False
    ) -> None:
        """From arrays that are known to agree. They may lead with axes for several graphs."""
        sizes = _Sizes(by_sender.offsets.shape[-1] - 1, by_receiver.offsets.shape[-1] - 1, senders.shape[-1])
        self._fill((sizes, has_self_loops), (senders, receivers, by_sender, by_receiver))

    def _fill(self, static: Any, arrays: Any) -> "Graph":
        vars(self).update(zip(("_sizes", "has_self_loops", *self._ARRAYS), (*static, *arrays), strict=True))
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Graph: {name} cannot be set; build another graph with Graph.from_edges")

    def __repr__(self) -> str:
        return "Graph(num_senders={}, num_receivers={}, num_edges={})".format(*self._sizes)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        arrays = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in self._ARRAYS]
        return arrays, (self._sizes, self.has_self_loops)

    def tree_flatten(self) -> tuple[Any, Any]:
        return [getattr(self, name) for name in self._ARRAYS], (self._sizes, self.has_self_loops)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> "Graph":
        return object.__new__(cls)._fill(static, arrays)

    @staticmethod
    @usual_promotion()
    def from_edges(
        senders: ArrayLike,
        receivers: ArrayLike,
        num_nodes: int | tuple[int, int],
        *,
        mask: ArrayLike | None = None,
        mode: Literal["raise", "drop"] = "raise",
    ) -> "Graph":
        """Builds a graph on the device, eagerly or under `jit`.

        Args:
            senders: `[edges]` of any integer type, in any order, with duplicates and self loops.
            receivers: the same for the other end.
            num_nodes: a count, or `(senders, receivers)` for a bipartite graph.
            mask: `bool[edges]`. A false edge is padding, and may hold any index.
            mode: `"drop"` masks an edge whose index is out of range. It checks nothing, and so never waits.

        Raises:
            ValueError: for an index out of range. Under `jit` the same message comes as a run-time error.
        """
        _CHECK.choice("mode", mode, ("raise", "drop"))
        counts = _node_counts(num_nodes)
        ends = [_index_array(name, end) for name, end in (("senders", senders), ("receivers", receivers))]
        if ends[0].ndim != 1 or not _fits(ends[0].size):
            raise _CHECK.error("senders", f"shape (edges,), with at most {_LARGEST} of them", ends[0].shape)
        _CHECK.shape("receivers", ends[1], "(edges,)", ends[0].shape)
        if mask is not None:
            mask = _edge_mask(_CHECK, mask, ends[0].size)

        words = tuple(map(_as_words, ends))
        signed = tuple(bool(jnp.issubdtype(end.dtype, jnp.signedinteger)) for end in ends)
        is_traced = any(isinstance(x, jax.core.Tracer) for x in (*ends, mask))
        with _placed_as(*ends, mask):
            if mode == "raise" and not is_traced:
                with jax.ensure_compile_time_eval():
                    if problem := describe_report(np.asarray(find_bad_index(words, mask, counts, signed))):
                        raise ValueError(f"{_CHECK.op}: {problem}")
            return _build(words, mask, counts, signed, mode == "raise" and is_traced)

    @property
    def num_senders(self) -> int:
        return self._sizes.senders

    @property
    def num_receivers(self) -> int:
        return self._sizes.receivers

    @property
    def num_edges(self) -> int:
        """Masked ones included."""
        return self._sizes.edges

    @property
    def mask(self) -> jax.Array:
        return self.senders >= 0

    @property
    def in_degrees(self) -> jax.Array:
        return jnp.diff(self.by_receiver.offsets)

    @property
    def out_degrees(self) -> jax.Array:
        return jnp.diff(self.by_sender.offsets)

    def reverse(self) -> "Graph":
        """The same edges in the same order, each from its receiver to its sender. It sorts nothing."""
        checked_graph(Checks("Graph.reverse"), self)
        return Graph(self.receivers, self.senders, self.by_receiver, self.by_sender, self.has_self_loops)

    def with_mask(self, mask: ArrayLike) -> "Graph":
        """The graph without the edges where `mask` is false. Those that were masked stay so. It sorts nothing."""
        check = Checks("Graph.with_mask")
        graph, mask = checked_graph(check, self), _edge_mask(check, mask, self.num_edges)
        with _placed_as(graph.senders, mask):
            return _edited(graph, mask, loops=False)

    def with_self_loops(self) -> "Graph":
        """The graph with exactly one self loop at each node: those it had are masked, and new ones follow its edges.

        It sorts nothing, and costs nothing on its own result. It is remembered, unless it is traced or a mesh is set.
        """
        graph = checked_graph(Checks("Graph.with_self_loops"), self)
        if self.has_self_loops:
            return self
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(self))
        if is_traced or not jax.sharding.get_abstract_mesh().empty:
            return _add_self_loops(graph)
        return self._looped

    @functools.cached_property
    def _looped(self) -> "Graph":
        with jax.ensure_compile_time_eval():
            return _add_self_loops(self)


def checked_graph(check: Checks, graph: Any) -> Graph:
    """One whole graph, in a form that ops can use here."""
    if not isinstance(graph, Graph):
        raise check.error("graph", "a Graph, from Graph.from_edges", type(graph).__name__, TypeError)
    senders, receivers, edges = graph._sizes
    lengths = (edges, edges, senders + 1, edges, edges, receivers + 1, edges, edges)
    for (path, x), length in zip(jax.tree.leaves_with_path(graph, lambda x: x is None), lengths, strict=True):
        shape, dtype = np.shape(x), getattr(x, "dtype", type(x).__name__)
        if (shape, dtype) != ((length,), jnp.int32):
            is_stack = len(shape) > 1 and shape[-1] == length
            needed = "to be one graph (use vmap for several)" if is_stack else "its arrays whole, as they were built"
            got = f"graph{jax.tree_util.keystr(path)} of {dtype}{list(shape)}, in place of int32[{length}]"
            raise check.error("graph", needed, got)
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return graph
    # `shard_map` cannot close over an array with explicit axes, but it can over a copy on the host.
    return jax.tree.map(lambda x: np.asarray(x) if _has_explicit_axes(x) else x, graph)


def _has_explicit_axes(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer) and bool(jax.typeof(x).sharding.mesh.explicit_axes)


def _placed_as(*inputs: Any) -> contextlib.AbstractContextManager[Any]:
    """A graph outlives the mesh that is set while it is built, so it is on that mesh only if its inputs are."""
    if all(x is None or isinstance(x, np.ndarray) or jax.typeof(x).sharding.mesh.empty for x in inputs):
        with contextlib.suppress(ValueError):  # under a transformation, where nothing outlives it
            return jax.set_mesh(None)
    return contextlib.nullcontext()


def _fits(size: Any) -> bool:
    return jax.export.is_symbolic_dim(size) or 0 <= size <= _LARGEST


def _node_counts(num_nodes: Any) -> tuple[int, int]:
    try:
        senders, receivers = map(as_size, num_nodes if isinstance(num_nodes, tuple | list) else [num_nodes] * 2)
    except (TypeError, ValueError):
        raise _CHECK.error(
            "num_nodes", "an integer or a pair of them, known while tracing", num_nodes, TypeError
        ) from None
    if not (_fits(senders) and _fits(receivers)):
        raise _CHECK.error("num_nodes", f"a count from 0 to {_LARGEST}, to fit the int32 index", num_nodes)
    return senders, receivers


def _host_or_device_array(name: str, value: Any) -> Any:
    """Keeps host data in NumPy, since JAX would wrap 64-bit indices around before they were checked."""
    on_device = any(isinstance(leaf, jax.Array) for leaf in (value if isinstance(value, list | tuple) else [value]))
    return _CHECK.array(name, value) if on_device else np.asarray(value)


def _edge_mask(check: Checks, value: Any, edges: int) -> Any:
    mask = _host_or_device_array("mask", value)
    check.boolean("mask", mask)
    check.shape("mask", mask, "(edges,)", (edges,))
    return mask


def _index_array(name: str, value: Any) -> Any:
    array = _host_or_device_array(name, value)
    if array.size == 0:
        return array.astype(np.int32)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise _CHECK.error(name, "an integer type", array.dtype, TypeError)
    return array


def _as_words(end: Any) -> tuple[Any, Any]:
    """The low 32 bits of each index, and the high ones if it has any."""
    return (end, None) if end.dtype.itemsize < 8 else (end.astype(np.uint32), (end >> 32).astype(np.uint32))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _build(words: Any, mask: jax.Array | None, counts: tuple[int, int], signed: tuple[bool, ...], check: bool) -> Graph:
    def build(words: Any, mask: jax.Array | None) -> Graph:
        real = jnp.ones(words[0][0].shape, bool) if mask is None else mask
        for (low, high), count in zip(words, counts, strict=True):
            real &= ~is_out_of_range(low, high, count)
        if check:
            # A graph with a bad index has no edges, and every array of it waits for the error.
            report = find_bad_index(words, mask, counts, signed)
            real &= (report[0] == 0) & (raise_at_run_time(report) == 0)
        senders, receivers = (jnp.where(real, low.astype(jnp.int32), -1) for low, _ in words)
        by_sender, by_receiver = sort_edges(senders, receivers, counts)
        return Graph(senders, receivers, Index(*by_sender), Index(*by_receiver))

    with jax.named_scope("jaxgrad.Graph.from_edges"):
        return with_automatic_axes(build, lambda *_: PartitionSpec(), words, mask)


def _add_self_loops(graph: Graph) -> Graph:
    return _edited(graph, graph.senders != graph.receivers, loops=True)


@functools.partial(jax.jit, static_argnames="loops")
def _edited(graph: Graph, kept: jax.Array, *, loops: bool) -> Graph:
    return with_automatic_axes(functools.partial(_edit, loops), lambda *_: PartitionSpec(), graph, kept)


@usual_promotion()
def _edit(adds_loops: bool, graph: Graph, stays: jax.Array) -> Graph:
    edges = graph.num_edges
    loops = jnp.arange(jax.core.min_dim(graph.num_senders, graph.num_receivers) * adds_loops, dtype=jnp.int32)
    if not _fits(edges + loops.size):
        raise ValueError(f"Graph.with_self_loops: needs at most {_LARGEST} edges, got {edges + loops.size}")
    senders, receivers = (
        jnp.concatenate([jnp.where(stays, end, -1), loops]) for end in (graph.senders, graph.receivers)
    )

    def insert(index: Index, own: jax.Array, other: jax.Array) -> Index:
        """Each edge that stays moves past the loops of earlier nodes, and each loop ends its node's run."""
        node = own[index.ids]
        kept = jnp.cumulative_sum(node >= 0, dtype=jnp.int32, include_initial=True)
        offsets = kept[index.offsets] + jnp.arange(index.offsets.size, dtype=jnp.int32).clip(max=loops.size)
        places = jnp.where(
            node >= 0, kept[:-1] + node.clip(max=loops.size), offsets[-1] + jnp.arange(edges) - kept[:-1]
        )
        places = jnp.concatenate([places, offsets[loops + 1] - 1])
        ids = jnp.zeros_like(own).at[places].set(jnp.concatenate([index.ids, edges + loops]), unique_indices=True)
        return Index(offsets, other[ids], ids)

    by_sender, by_receiver = insert(graph.by_sender, senders, receivers), insert(graph.by_receiver, receivers, senders)
    return Graph(senders, receivers, by_sender, by_receiver, adds_loops)
