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
