import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical

import jaxgrad as jg


@jax.jit
def degrees(senders, receivers, mask=None):
    graph = jg.Graph.from_edges(senders, receivers, (4, 3), mask=mask)
    return jg.send_u_recv(graph, jnp.ones(4), implementation="kernel")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "int64", "uint64"])
def test_any_integer_type(dtype):
    senders, receivers = np.array([[3, 0, 3, 1], [2, 2, 2, 0]], dtype)
    assert_identical(jg.Graph.from_edges(senders, receivers, (4, 300)).in_degrees[:3], np.array([1, 0, 3]))
    with jax.enable_x64():
        assert_identical(degrees(senders, receivers), np.array([1, 0, 3]))


@pytest.mark.parametrize(
    ("senders", "receivers", "message"),
    [
        ([0, 4, 9], [0, 1, 2], r"senders\[1\] needs an index in \[0, 4\), got 4"),
        ([0, 1, 2], [0, 1, -1], r"receivers\[2\] needs an index in \[0, 3\), got -1"),
        ([2**32 + 1, 1, 2], [0, 1, 2], r"senders\[0\] needs an index in \[0, 4\), got 4294967297"),
    ],
)
def test_an_index_out_of_range(senders, receivers, message):
    senders, receivers = np.array(senders), np.array(receivers)
    with pytest.raises(ValueError, match=message):
        jg.Graph.from_edges(senders, receivers, (4, 3))
    with jax.enable_x64(bool(senders.max() > 2**31)):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            degrees(senders, receivers).block_until_ready()
        assert_identical(degrees(senders % 4, receivers % 3).sum(), 3)
        mask = (senders < 4) & (receivers >= 0)
        assert_identical(degrees(senders, receivers, mask).sum(), mask.sum())


def test_a_batch_of_padded_graphs():
    senders, receivers = np.array([[[0, 1, 77], [3, 3, 3]], [[2, 2, -5], [0, 1, 1]]])
    assert_identical(jax.vmap(degrees)(senders, receivers, senders < 4), np.array([[0, 0, 2], [1, 2, 0]]))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"senders\[2\]"):
        jax.vmap(degrees)(senders, receivers).block_until_ready()


@pytest.mark.parametrize(
    ("nodes", "edges"),
    [((1, 1), 0), ((0, 3), 5), ((255, 256), 33), ((700, 5), 9001), ((2**14, 300), 70_001), ((20_000, 9), 99)],
)
def test_the_indexes_are_stable_sorts(nodes, edges):
    rng = np.random.default_rng(0)
    ends = (rng.random((2, 2, edges)) ** 3 * np.array(nodes)[:, None, None]).astype(int)
    mask = (rng.random((2, edges)) < 0.9) & (min(nodes) > 0)
    graphs = jax.vmap(lambda *ends, mask: jg.Graph.from_edges(*ends, nodes, mask=mask, mode="drop"))(*ends, mask=mask)
    for side, index in enumerate((graphs.by_sender, graphs.by_receiver)):
        keys = np.where(mask, ends[side], nodes[side])
        ids = np.argsort(keys, kind="stable")
        offsets = np.stack([np.searchsorted(row, np.arange(nodes[side] + 1)) for row in np.sort(keys)])
        assert_identical(tuple(index), (offsets, np.take_along_axis(np.where(mask, ends[1 - side], -1), ids, 1), ids))


@pytest.mark.parametrize("nodes", [(6, 6), (4, 7), (7, 4)])
def test_self_loops_give_the_index_of_a_fresh_build(nodes):
    rng = np.random.default_rng(0)
    graph = jg.Graph.from_edges(*(rng.integers(0, n, 40) for n in nodes), nodes, mask=rng.random(40) < 0.8)
    looped = graph.with_self_loops()
    is_loop = np.asarray((looped.senders == looped.receivers) & looped.mask)
    assert_identical(is_loop.nonzero()[0], 40 + np.arange(min(nodes)))
    fresh = jg.Graph.from_edges(looped.senders, looped.receivers, nodes, mask=looped.mask)
    for got, want in ((looped.by_sender, fresh.by_sender), (looped.by_receiver, fresh.by_receiver)):
        real = int(want.offsets[-1])
        assert_identical(
            (got.offsets, got.ids[:real], got.neighbours[:real]),
            (want.offsets, want.ids[:real], want.neighbours[:real]),
        )
        assert_identical(np.sort(got.ids), np.sort(want.ids))
    assert graph.with_self_loops() is looped is looped.with_self_loops()


def test_errors():
    with pytest.raises(TypeError, match="senders needs an integer type, got float64"):
        jg.Graph.from_edges([0.0], [0], 1)
    with pytest.raises(ValueError, match=r"receivers needs shape \(edges,\) = \(1,\), got \(2,\)"):
        jg.Graph.from_edges([0], [0, 0], 1)
    with pytest.raises(ValueError, match="num_nodes needs a count from 0 to"):
        jg.Graph.from_edges([0], [0], 2**31)
    with pytest.raises(TypeError, match="num_nodes needs an integer"):
        jax.jit(lambda n: jg.Graph.from_edges([0], [0], n))(1)
    too_many = jax.ShapeDtypeStruct((2**31,), "int32")
    with pytest.raises(ValueError, match="senders needs shape"):
        jax.eval_shape(lambda ends: jg.Graph.from_edges(ends, ends, 1), too_many)


GRAPH = ([0, 1, 2, 3, 3, 6, 5, 4], [1, 2, 3, 0, 1, 1, 6, 6], 7)
ROWS = np.arange(28, dtype=np.float32).reshape(7, 4)


def test_a_graph_cannot_be_changed():
    graph = jg.Graph.from_edges(*GRAPH)
    with pytest.raises(TypeError):
        dataclasses.replace(graph, senders=graph.receivers)
    with pytest.raises(AttributeError, match="senders cannot be set"):
        graph.senders = graph.receivers
    assert_identical(pickle.loads(pickle.dumps(graph)), graph)


@pytest.mark.parametrize("change", [lambda x: x[:4], lambda x: jnp.tile(x, 2), lambda x: x.astype("float32")])
def test_a_graph_that_was_cut_is_refused(change):
    graph = jax.tree.map(change, jg.Graph.from_edges(*GRAPH))
    uses = [jg.Graph.with_self_loops, lambda g: jg.send_u_recv(g, ROWS), lambda g: jg.partition_graph(g, 2)]
    for use in uses:
        with pytest.raises(ValueError, match=r"graph needs its arrays whole.* in place of int32\[8\]"):
            use(graph)


@pytest.mark.cpu
def test_a_graph_that_shard_map_cut_is_refused():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    f = jax.shard_map(lambda g: jg.send_u_recv(g, ROWS), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    with pytest.raises(ValueError, match="send_u_recv: graph needs its arrays whole"):
        f(jg.Graph.from_edges(*GRAPH))


def test_a_stack_of_graphs_has_no_self_loops_outside_vmap():
    graphs = jax.tree.map(lambda x: jnp.stack([x, x]), jg.Graph.from_edges(*GRAPH))
    with pytest.raises(ValueError, match=r"with_self_loops: graph needs to be one graph \(use vmap"):
        graphs.with_self_loops()
    assert jax.vmap(jg.Graph.with_self_loops)(graphs).senders.shape == (2, 15)


@pytest.mark.parametrize(("senders", "edges"), [(50, 3000), (0, 200)])
@pytest.mark.parametrize("seed", range(3))
def test_no_numbers_in_a_graph_make_a_kernel_read_out_of_bounds(seed, senders, edges):
    rng = np.random.default_rng(seed)
    graph = jg.Graph.from_edges(*np.zeros((2, edges), int), (senders, 9), mask=np.full(edges, senders > 0))

    def scramble(x):
        wild = rng.integers(-(2**31), 2**31, x.shape)
        return np.where(rng.random(x.shape) < seed / 2, rng.integers(-5, edges + 5, x.shape), wild).astype(np.int32)

    def total(x, e, graph):
        ones, options = jnp.ones((9, 4)), {"implementation": "kernel"}
        sums = jg.send_ue_recv(graph, x, e, **options), jg.send_uv(graph, x, ones, **options)
        return sum(y.sum() for y in sums)

    x, e = np.ones((senders, 4), np.float32), np.ones((edges, 4), np.float32)
    for y in jax.tree.leaves(jax.jit(jax.value_and_grad(total, (0, 1)))(x, e, jax.tree.map(scramble, graph))):
        assert not np.isnan(y).any()


@pytest.mark.cpu
@pytest.mark.parametrize("way", ["shard_map", "unchecked shard_map", "vmap"])
def test_a_bad_index_on_one_shard_is_raised_by_all(way):
    mesh, senders = jax.sharding.Mesh(jax.devices(), ("x",)), np.zeros((4, 3), np.int32)

    def on_shard(senders):
        return jax.lax.psum(degrees(senders[0], senders[0] % 3), "x")

    if way == "vmap":
        f = jax.jit(lambda senders: jax.vmap(degrees)(senders, senders % 3).sum(0))
    else:
        f = jax.jit(jax.shard_map(on_shard, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P(), check_vma=way[0] == "s"))
    place = functools.partial(jax.device_put, device=jax.NamedSharding(mesh, jax.P("x")))
    assert f(place(senders)).tolist() == [12, 0, 0]
    senders[2, 1] = 17
    with pytest.raises(
        (jax.errors.JaxRuntimeError, ValueError), match=r"senders\[1\] needs an index in \[0, 4\), got 17"
    ):
        f(place(senders)).block_until_ready()


@pytest.mark.parametrize("nodes", [5, 2**22 - 1, 2**22], ids=["few", "just in a word", "in pairs"])
def test_the_index_is_a_stable_sort(nodes):
    rng = np.random.default_rng(0)
    receivers, mask = nodes - 1 - rng.integers(0, 5, 1000), rng.random(1000) < 0.8
    index = jg.Graph.from_edges(np.arange(1000), receivers, (1000, nodes), mask=mask).by_receiver
    assert_identical(index.ids, np.argsort(np.where(mask, receivers, nodes), kind="stable"))
    assert_identical(np.diff(index.offsets, prepend=0), np.bincount(receivers[mask] + 1, minlength=nodes + 1))


def test_building_takes_no_scatter():
    traced = jax.jit(lambda ids: jg.Graph.from_edges(ids, ids, 9, mode="drop")).trace(np.arange(20))
    assert "scatter" not in traced.lower(lowering_platforms=("cuda",)).as_text()
