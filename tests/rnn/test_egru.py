"""What is particular to the event-based GRU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_identical, assert_matches_reference, pull_back, rnn_arguments

import jaxgrad as jg


@pytest.mark.parametrize(("batch", "hidden"), [(1, 70), (13, 37)])
@pytest.mark.parametrize(("bias", "support"), [(-1.0, 8.0), (0.5, 1.0)], ids=["sparse", "busy"])
def test_all_gradients_at_sizes_that_fit_no_tile(batch, hidden, bias, support):
    x, weights, *rest = rnn_arguments("egru", (batch,), 9, hidden)
    weights = weights._replace(bias=weights.bias + np.repeat(np.float32([0, 0, bias]), hidden))
    op = functools.partial(jg.egru, support=support, dampening=0.6, trace_decay=0.8)
    (out, _), (_, _, d_threshold, _) = assert_matches_reference(op, (x, weights, *rest))
    assert (0 < out.events.mean() < 0.15) if bias < 0 else out.events.mean() > 0.3
    assert np.any(d_threshold)


def test_the_surrogates_shape_may_be_traced_and_gets_no_gradient():
    arguments = rnn_arguments("egru", (2,), 5, 6)

    def events(*arguments, shape):
        return jg.egru(*arguments, dampening=shape[0], support=shape[1], implementation="kernel")[0].events

    traced = pull_back(lambda shape, *arguments: events(*arguments, shape=shape), (np.float32([0.5, 2]), *arguments))
    assert_identical(traced[1][0], np.zeros(2))
    assert_close(traced[1][1:], pull_back(functools.partial(events, shape=(0.5, 2.0)), arguments)[1])


def test_the_second_derivative_of_an_event_is_the_slope_of_the_triangle():
    x, weights, *_ = rnn_arguments("egru", (), 1, 4)
    op = functools.partial(jg.egru, x, weights, dampening=0.5, support=2.0, implementation="kernel")
    thresholds = op(np.full(4, 9.0))[0].h[0] + np.float32([-0.6, -0.1, 0.2, 0.7])
    hessian = jax.jit(jax.hessian(lambda threshold: op(threshold)[0].events.sum()))(thresholds)
    assert_close(hessian, np.diag([0, -1, 1, 0]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_backward_pass_uses_the_events_that_were_emitted(dtype):
    """With no surrogate, one step's `h` has slope −1 in the threshold just where it fired, however narrowly."""
    x, weights, *_ = rnn_arguments("egru", (), 1, 64, dtype)
    op = functools.partial(jg.egru, x, weights, dampening=0.0, implementation="kernel")
    near = op(np.full(64, 9, np.float32))[0].h[0].astype(jnp.float32)  # rounded, so on either side of the true value
    events = op(near)[0].events[0]
    assert 0 < events.sum() < 64
    assert_identical(jax.grad(lambda threshold: op(threshold)[0].h.sum())(near), -events)


def test_unused_outputs_send_no_cotangent_to_the_kernel():
    x, weights, threshold, _ = rnn_arguments("egru", (3,), 7, 16)

    def cotangents(*names):
        def loss(x):
            out, _ = jg.egru(x, weights, threshold)
            return sum(getattr(out, name).sum() for name in names)

        text = jax.jit(jax.grad(loss)).trace(x).lower(lowering_platforms=("cpu",)).as_text()
        call = next(line for line in text.splitlines() if "@jaxgrad_rnn_backward" in line)
        return call.count("tensor<1x3x7x1x16xf32>") - 1  # less the previous state

    assert [cotangents("y"), cotangents("trace"), cotangents("y", "h", "events")] == [1, 1, 3]
