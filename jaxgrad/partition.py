"""Full-graph training over many devices: each holds some receivers with their edges, and fetches the rows it needs."""

import dataclasses
import operator
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgrad._arrays import along_rows, wide
from jaxgrad._checks import Checks
from jaxgrad._transforms.implementation import Implementation
from jaxgrad.graph import Graph, Index, checked_graph
from jaxgrad.ops.graph import send_u_recv, send_ue_recv

_HEAVY_SHARE = 0.01  # of a part's edges: a node with more is placed by itself


class Block(NamedTuple):
    """The edges from one part to another, as a small graph between just the nodes that they touch."""

    graph: Graph
    sent: Any  # the sending part's rows that it needs; held by the sending part
    received: Any  # the receiving part's rows that it adds to
    edge_ids: Any  # each edge's place in the whole graph


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PartitionedGraph:
    """A graph cut by receiver. Every array leads with the parts, so one `PartitionSpec` shards it all.

    Attributes:
        node_ids: `[parts, rows]`: the node in each row of each part, or -1 for padding.
        in_degrees: `[parts, rows]`.
        local: the edges within each part.
        remote: `[parts, parts - 1, ...]`: those from the part that is 1, 2, ... places further round the ring.
        num_nodes: of the whole graph.
    """

    node_ids: Any
    in_degrees: Any
    local: Block
    remote: Block
    num_nodes: int = dataclasses.field(metadata={"static": True})

    @property
    def edge_counts(self) -> Any:
        return self.in_degrees.sum(-1)

    def split_nodes(self, x: ArrayLike) -> Any:
        """From `[nodes, ...]` to `[parts * rows, ...]`, with zeros as padding. Unless traced, it runs on the host."""
        x = _arrays_for(x, self).asarray(x)
        Checks("PartitionedGraph.split_nodes").shape("x", x, "(nodes, ...)", (self.num_nodes, *x.shape[1:]))
        return _take(x, self.node_ids.ravel())

    def merge_nodes(self, x: ArrayLike) -> Any:
        """The inverse of `split_nodes`."""
        arrays, rows = _arrays_for(x, self), self.node_ids.size
        x = arrays.asarray(x)
        Checks("PartitionedGraph.merge_nodes").shape("x", x, "(parts * rows, ...)", (rows, *x.shape[1:]))
        return x[arrays.argsort(arrays.asarray(self.node_ids).ravel())[rows - self.num_nodes :]]

    def split_edges(self, e: ArrayLike) -> tuple[Any, Any]:
        """From `[edges, ...]` to the `edge_weights` of `aggregate`."""
        return _take(e, self.local.edge_ids), _take(e, self.remote.edge_ids)

    def without_self_loops(self) -> tuple["PartitionedGraph", jax.Array]:
        """Inside `shard_map`. Also gives, for each local edge, the row whose loop it was, or one past the last."""
        block, rows = jax.tree.map(lambda a: a[0], self.local), self.node_ids.shape[1]
        senders, receivers = block.sent[block.graph.senders], block.received[block.graph.receivers]
        is_loop = block.graph.mask & (senders == receivers)
        loops = jnp.where(is_loop, receivers, rows)
        local = self.local._replace(graph=jax.tree.map(lambda a: a[None], block.graph.with_mask(~is_loop)))
        degrees = self.in_degrees.at[0, loops].add(-1, mode="drop")
        return dataclasses.replace(self, in_degrees=degrees, local=local), loops

    def aggregate(
        self,
        x: jax.Array,
        axis_name: Hashable,
        reduce: Literal["sum", "mean"] = "sum",
        *,
        edge_weights: Any = None,
        implementation: Implementation = None,
    ) -> jax.Array:
        """Inside `shard_map`: `send_u_recv` over the whole graph, on this part's rows of `x`.

        The parts take turns round a ring, so a device holds one other part's rows at a time, backward too.
        """
        check, parts = Checks("PartitionedGraph.aggregate"), jax.lax.axis_size(axis_name)
        check.choice("reduce", reduce, ("sum", "mean"))
        if self.remote.sent.shape[:2] != (1, parts - 1):
            raise check.error(
                "the graph",
                f"{parts} parts, one on each device",
                f"{len(self.node_ids)} of {self.remote.sent.shape[1] + 1}",
            )
        check.shape("x", x, "(rows, ...)", (self.node_ids.shape[1], *x.shape[1:]))
        weights = (None, None) if edge_weights is None else edge_weights
        local, remote = jax.tree.map(lambda a: a[0], tuple(zip((self.local, self.remote), weights, strict=True)))

        def fetch(distance: int) -> Any:
            pairs = [((part + distance) % parts, part) for part in range(parts)]
            return lambda rows: jax.lax.ppermute(rows, axis_name, pairs)

        # Recomputed, or the pullback would keep every turn's rows.
        @jax.checkpoint
        def add_block(sums: jax.Array, turn: Any) -> tuple[jax.Array, None]:
            index, (block, weights) = turn
            rows = x.at[block.sent].get(mode="fill", fill_value=0, unique_indices=True)
            if index is not None:
                rows = jax.lax.switch(index, [fetch(distance) for distance in range(1, parts)], rows)
            # Widened, so that the blocks' sums are not rounded to 16 bits one by one.
            rows = rows.astype(sums.dtype)
            part = (
                send_u_recv(block.graph, rows, implementation=implementation)
                if weights is None
                else send_ue_recv(block.graph, rows, weights, implementation=implementation)
            )
            return sums.at[block.received].add(part.astype(sums.dtype), mode="drop", unique_indices=True), None

        sums, _ = add_block(jnp.zeros_like(x, wide(x.dtype)), (None, local))
        if parts > 1:
            sums, _ = jax.lax.scan(add_block, sums, (jnp.arange(parts - 1), remote))
        if reduce == "mean":
            sums /= along_rows(jnp.maximum(self.in_degrees[0], 1).astype(sums.dtype), sums)
        return sums.astype(x.dtype)


def partition_graph(graph: Graph, num_parts: int, *, owners: ArrayLike | None = None) -> PartitionedGraph:
    """Cuts a graph by receiver into parts with equal numbers of edges, on the host. The result holds NumPy arrays.

    Args:
        graph: with one set of nodes.
        num_parts: the size of the mesh axis that will hold it.
        owners: `[nodes]`, each node's part, to use a partitioner of your own that keeps neighbours together.
    """
    check = Checks("partition_graph")
    graph = checked_graph(check, graph)
    parts, nodes = operator.index(num_parts), graph.num_receivers
    if graph.num_senders != nodes:
        raise check.error("graph", "one set of nodes", (graph.num_senders, nodes))
    if parts < 1:
        raise check.error("num_parts", "a positive integer", parts)
    degrees = np.asarray(graph.in_degrees)
    owners = _balance(degrees, parts) if owners is None else np.asarray(owners)
    if owners.shape != (nodes,) or not np.isin(owners, np.arange(parts)).all():
        raise check.error(
            "owners",
            f"one of the {parts} parts for each of the {nodes} nodes",
            f"shape {owners.shape}, or other values",
        )

    members = _groups(owners, parts)
    node_ids = _stack(members, -1)
    rows = np.empty(nodes, np.int32)
    rows[node_ids[node_ids >= 0]] = np.nonzero(node_ids >= 0)[1]

    ids = np.flatnonzero(graph.mask)
    senders, receivers = np.asarray(graph.senders), np.asarray(graph.receivers)
    home = owners[receivers[ids]].astype(np.int64)
    edges = [ids[group] for group in _groups(home * parts + (owners[senders[ids]] - home) % parts, parts * parts)]

    def blocks(distances: range) -> Block:
        """Shaped `[parts, distances, ...]`."""
        chosen = [edges[part * parts + distance] for part in range(parts) for distance in distances]
        block = _compact(chosen, rows, senders, receivers, node_ids.shape[1])
        block = jax.tree.map(lambda a: a.reshape(parts, len(distances), a.shape[-1]), block)
        asker = (np.arange(parts)[:, None] - np.array(distances, int)) % parts
        return block._replace(sent=block.sent[asker, np.arange(len(distances))])

    local = jax.tree.map(lambda a: a[:, 0], blocks(range(1)))
    return PartitionedGraph(node_ids, _take(degrees, node_ids), local, blocks(range(1, parts)), nodes)


def _balance(degrees: np.ndarray, parts: int) -> np.ndarray:
    """Hubs go one by one to the lightest part. The others, shuffled so that node counts even out too, fill the rest."""
    owners, loads = np.zeros(len(degrees), np.int32), np.zeros(parts)
    is_heavy = degrees > _HEAVY_SHARE * degrees.sum() / parts
    for node in sorted(np.flatnonzero(is_heavy), key=lambda node: -degrees[node]):
        owners[node] = loads.argmin()
        loads[owners[node]] += degrees[node]

    def deal(nodes: np.ndarray, weights: np.ndarray, held: np.ndarray) -> None:
        room = np.maximum((held.sum() + weights.sum()) / parts - held, 0) + 1e-9
        limits = np.cumsum(room) / room.sum() * weights.sum()
        owners[nodes] = np.searchsorted(limits[:-1], np.cumsum(weights) - weights / 2)

    light = np.random.default_rng(0).permutation(np.flatnonzero(~is_heavy & (degrees > 0)))
    deal(light, degrees[light], loads)
    deal(np.flatnonzero(degrees == 0), np.ones((degrees == 0).sum()), np.bincount(owners[degrees > 0], minlength=parts))
    return owners


def _compact(
    edges: list[np.ndarray], rows: np.ndarray, senders: np.ndarray, receivers: np.ndarray, limit: int
) -> Block:
    """One block for each list of edges, stacked and padded alike."""

    def side(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = [np.unique(rows[ends[ids]], return_inverse=True) for ids in edges]
        touched = _stack([unique for unique, _ in found], -1)
        # Padding points past the last row, each to a place of its own.
        return np.where(touched < 0, limit + np.arange(touched.shape[1], dtype=np.int32), touched), _stack(
            [i for _, i in found], -1
        )

    def index(own: np.ndarray, other: np.ndarray, count: int) -> Index:
        keys = np.where(own < 0, count, own)
        ids = np.argsort(keys, axis=1, kind="stable").astype(np.int32)
        offsets = [np.searchsorted(row, np.arange(count + 1)) for row in np.take_along_axis(keys, ids, 1)]
        arrays: Any = np.array(offsets, np.int32).reshape(len(own), count + 1), np.take_along_axis(other, ids, 1), ids
        return Index(*arrays)

    (sent, sources), (received, targets) = side(senders), side(receivers)
    indexes = index(sources, targets, sent.shape[1]), index(targets, sources, received.shape[1])
    graph = Graph(sources, targets, *indexes)
    return Block(graph, sent, received, _stack(edges, -1))


def _groups(labels: np.ndarray, count: int) -> list[np.ndarray]:
    """The positions of each label."""
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels, minlength=count))[:-1])


def _stack(lists: list[np.ndarray], padding: int) -> np.ndarray:
    stacked = np.full((len(lists), max([1, *map(len, lists)])), padding, np.int32)
    for row, values in zip(stacked, lists, strict=True):
        row[: len(values)] = values
    return stacked


def _arrays_for(*trees: Any) -> Any:
    """NumPy unless something is traced: a whole graph's arrays may not fit one device."""
    return jnp if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees)) else np


def _take(x: Any, ids: Any) -> Any:
    """The rows that `ids` names, and zeros for -1."""
    if _arrays_for(x, ids) is jnp:
        x = jnp.asarray(x)
        return jnp.concatenate([x, jnp.zeros_like(x, shape=(1, *x.shape[1:]))])[ids]
    x, ids = np.asarray(x), np.asarray(ids)
    taken = np.zeros(ids.shape + x.shape[1:], x.dtype)
    taken[ids >= 0] = x[ids[ids >= 0]]
    return taken
