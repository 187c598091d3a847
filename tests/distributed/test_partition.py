import functools

import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import assert_close, assert_identical, normal, pull_back
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxgrad as jg
import jaxgrad.equinox


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("parts", "nodes", "edges", "reduce", "owners"),
    [
        (4, 37, 300, "sum", None),
        (3, 20, 50, "mean", np.arange(20) // 10),
        (1, 5, 9, "sum", None),
        (4, 2, 0, "sum", None),
    ],
)
def test_aggregation_is_the_whole_graphs(parts, nodes, edges, reduce, owners):
    rng, mesh = np.random.default_rng(0), Mesh(jax.devices()[:parts], ("parts",))
    graph = jg.Graph.from_edges(*rng.integers(0, nodes, (2, edges)), nodes, mask=rng.random(edges) < 0.9)
    x, d_y, weights = normal(rng, nodes, 3), normal(rng, nodes, 3), normal(rng, edges)
    split = jg.partition_graph(graph, parts, owners=owners)
    assert_identical(split.merge_nodes(split.split_nodes(x)), x)

    @jax.shard_map(mesh=mesh, in_specs=P("parts"), out_specs=P("parts"))
    def aggregate(graph, x, weights):
        return graph.aggregate(x, "parts", reduce, edge_weights=weights)

    y, (d_x, d_weights) = pull_back(
        lambda *arguments: aggregate(split, *arguments),
        (split.split_nodes(x), split.split_edges(weights)),
        split.split_nodes(d_y),
    )
    want = pull_back(lambda x, e: jg.send_ue_recv(graph, x, e, "mul", reduce), (x, weights), d_y)
    assert_close((split.merge_nodes(y), split.merge_nodes(d_x)), (want[0], want[1][0]))
    assert_close(d_weights, split.split_edges(want[1][1]))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "options", "is_weighted"),
    [("GCNConv", {}, False), ("GCNConv", {}, True), ("GCNConv", {"normalize": False}, True), ("SAGEConv", {}, False)],
)
def test_the_stock_layers_run_on_parts(name, options, is_weighted):
    rng, mesh = np.random.default_rng(0), Mesh(jax.devices()[:3], ("parts",))
    graph = jg.Graph.from_edges(*rng.integers(0, 11, (2, 90)), 13, mask=rng.random(90) < 0.9)
    layer, parts = getattr(jaxgrad.equinox, name)(4, 3, key=jax.random.key(0), **options), jg.partition_graph(graph, 3)
    arguments = layer.params, normal(rng, 13, 4), [rng.random(90, np.float32)] * is_weighted

    def call(params, graph, x, weights, **options):
        return eqx.tree_at(lambda layer: layer.params, layer, params)(graph, x, *weights, **options)

    @jax.jit
    def on_parts(parts, params, x, weights):
        run = functools.partial(call, axis_name="parts")
        run = jax.shard_map(run, mesh=mesh, in_specs=(P(), *[P("parts")] * 3), out_specs=P("parts"))
        return parts.merge_nodes(run(params, parts, parts.split_nodes(x), [parts.split_edges(e) for e in weights]))

    want = pull_back(lambda params, *others: call(params, graph, *others), arguments)
    assert_close(pull_back(functools.partial(on_parts, parts), arguments), want)
    with pytest.raises(ValueError, match=f"{name}: axis_name needs"):
        layer(parts, arguments[1])


def test_errors():
    with pytest.raises(ValueError, match="one set of nodes"):
        jg.partition_graph(jg.Graph.from_edges([0], [0], (1, 2)), 2)
    with pytest.raises(ValueError, match="owners needs one of the 2 parts"):
        jg.partition_graph(jg.Graph.from_edges([0], [0], 2), 2, owners=[0, 2])
