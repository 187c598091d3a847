"""The stand-ins for `jax.ops` and jraph, and graphs that are made from others."""

import functools

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
from helpers import assert_close, assert_identical, normal, pull_back

import jaxgrad as jg

IDS = np.array([3, 0, -1, 3, 7, 1, 3, 5, 0, -9])


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_segments_match_jraph(name):
    ours, theirs = (
        functools.partial(getattr(own, f"segment_{name}"), segment_ids=IDS, num_segments=5) for own in (jg, jraph)
    )
    data = normal(np.random.default_rng(0), len(IDS), 3)
    assert_close(pull_back(ours, (data,)), pull_back(theirs, (data,)))


@pytest.mark.parametrize("name", ["sum", "max", "min"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32"])
def test_integers(name, dtype):
    info = np.iinfo(dtype)
    data = np.array([info.min, 2, 9, info.max, 4, info.min, 1, 1, 5, 3], dtype)
    got, want = (getattr(own, f"segment_{name}")(data, IDS, 5) for own in (jg, jax.ops))
    assert got.dtype == dtype
    assert_identical(got, want)
    graph = jg.Graph.from_edges(np.arange(10), IDS, (10, 5), mode="drop")
    assert_identical(jg.send_u_recv(graph, data, name), np.where(graph.in_degrees > 0, want, 0))
    if dtype != "int32":
        with pytest.raises(TypeError, match="implementation='kernel', x needs a float type, int32 or int64"):
            jg.send_u_recv(graph, data, name, implementation="kernel")


def test_ids_of_any_rank_and_size():
    data, ids = np.arange(4.0).reshape(2, 2), np.array([[1, 2**32], [1, -(2**32)]])
    assert jg.segment_sum(data, ids, 2).tolist() == [0, 2]
    assert jg.segment_softmax(0 * data, ids, 2).tolist() == [[0.5, 0], [0.5, 0]]
    assert jg.segment_sum(data, ids, 0).shape == (0,)
    with pytest.raises(TypeError, match="segment_max: num_segments needs an integer"):
        jg.segment_max(data, ids, None)


def test_a_graph_network_of_jraph():
    rng = np.random.default_rng(0)
    ends = rng.integers(0, 5, (2, 14)) + np.repeat([0, 5], [8, 6])
    arrays = normal(rng, 10, 3), normal(rng, 14, 3), normal(rng, 2, 3)

    def run(own, nodes, edges, globals_):
        network = jraph.GraphNetwork(
            *[lambda *parts: jnp.tanh(sum(parts))] * 3,
            aggregate_edges_for_nodes_fn=own.segment_sum,
            aggregate_nodes_for_globals_fn=own.segment_mean,
            aggregate_edges_for_globals_fn=own.segment_max,
            attention_logit_fn=lambda *parts: sum(parts).sum(-1, keepdims=True),
            attention_normalize_fn=own.segment_softmax,
            attention_reduce_fn=jnp.multiply,
        )
        out = network(jraph.GraphsTuple(nodes, edges, *ends, globals_, np.array([5, 5]), np.array([8, 6])))
        return out.nodes, out.edges, out.globals

    assert_close(*(pull_back(functools.partial(run, own), arrays) for own in (jg, jraph)))


def real_parts(graph):
    """All but the order of the masked edges, which nothing reads."""
    count = int(graph.mask.sum())
    indexes = [(i.offsets, i.neighbours[:count], i.ids[:count]) for i in (graph.by_sender, graph.by_receiver)]
    return graph.senders, graph.receivers, indexes


@pytest.mark.parametrize("edges", [0, 60])
def test_dropping_masking_and_reversing_give_what_building_does(edges):
    rng = np.random.default_rng(0)
    (senders, receivers), mask = rng.integers(-2, 9, (2, edges)), rng.random(edges) < 0.6
    fits = (senders >= 0) & (senders < 7) & (receivers >= 0) & (receivers < 8)
    build = jax.jit(functools.partial(jg.Graph.from_edges, num_nodes=(7, 8), mode="drop"))
    graph = build(senders, receivers)
    assert "graph_check" not in build.lower(senders, receivers).as_text()
    assert_identical(graph, jg.Graph.from_edges(senders, receivers, (7, 8), mask=fits))

    edit = jax.jit(lambda graph, mask: graph.with_mask(mask).reverse())
    assert "sort" not in edit.lower(graph, mask).as_text().replace("indices_are_sorted", "")
    want = jg.Graph.from_edges(receivers, senders, (8, 7), mask=fits & mask)
    assert_identical(real_parts(edit(graph, mask)), real_parts(want))


def test_the_error_for_another_type_names_integers_too():
    with pytest.raises(TypeError, match="segment_max: data needs a float or an integer type, got bool"):
        jg.segment_max(np.ones(3, bool), np.arange(3), 3)
