"""The handlers, called directly with buffers that do not fit each other."""

import functools

import jax
import numpy as np
import pytest
from helpers import rnn_arguments

import jaxgrad as jg
from jaxgrad._ffi.rnn import force_schedule

ROWS = np.ones((5, 2, 4), np.float32)
KERNEL = {"implementation": "kernel"}
KEYED = {"dropout_rate": 0.5, "key": np.zeros(2, np.uint32), **KERNEL}
GRAPH = ([0, 1], [1, 2], 5)
PROGRAMS = {
    "rnn": lambda x: jg.gru(x, rnn_arguments("gru", (), 1, 3, features=4)[1], lengths=1, **KERNEL)[0],
    "scan unitwise": lambda x: jg.scan(lambda h, x: (h * x + x[0], h), x[0], x, **KERNEL)[1],
    "scan with a product": lambda x: jg.scan(lambda h, y: (h @ x[:4, 0] * x[0, 0] + y, h), x[0], x, **KERNEL)[1],
    "graph attention": lambda x: jg.graph_attention(jg.Graph.from_edges(*GRAPH), x, x[..., 0], x[..., 1], **KEYED),
    "graph_pairs": lambda x: jg.graph_attention_v2(jg.Graph.from_edges(*GRAPH), x, x, x[0], edges=x[:2], **KEYED),
    "graph messages": lambda x: jg.send_ue_recv(jg.Graph.from_edges(*GRAPH), x, x[:2], reduce="max", **KERNEL),
    "conv": lambda x: jg.dynamic_conv(x, ROWS.reshape(5, 2, 2, 2), lengths=1, **KEYED),
    "dropout": lambda x: jg.dropout(x, 0.5, KEYED["key"], **KERNEL),
}


def run(name, results, attributes, operands):
    call = functools.partial(jax.ffi.ffi_call(name, results), **attributes)
    jax.block_until_ready(jax.jit(call)(*[np.zeros(x.shape, x.dtype) for x in operands]))


def calls_of(f, monkeypatch):
    """Every call of a handler that lowering f makes for this machine."""
    calls, ffi_call = [], jax.ffi.ffi_call

    def record(name, results, input_output_aliases):
        def call(*operands, **attributes):
            # Aliased operands come last, and are the results themselves.
            own = operands[: len(operands) - len(input_output_aliases)]
            calls.append((name, results, attributes, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in own]))
            return ffi_call(name, results, input_output_aliases=input_output_aliases)(*operands, **attributes)

        return call

    jax.clear_caches()
    traced = jax.jit(f).trace(ROWS)
    with monkeypatch.context() as patch:
        patch.setattr(jax.ffi, "ffi_call", record)
        traced.lower()
    return calls


@pytest.mark.parametrize(
    ("program", "schedule"),
    [
        *((program, "stepwise") for program in PROGRAMS),
        *(pytest.param(name, "grid", marks=pytest.mark.gpu) for name in ("rnn", "scan with a product")),
    ],
)
def test_a_buffer_of_the_wrong_size_is_an_error(program, schedule, monkeypatch):
    with force_schedule(schedule):
        calls = calls_of(jax.value_and_grad(lambda x: PROGRAMS[program](x).sum()), monkeypatch)
    own = [name for name, *_ in calls if name != "jaxgrad_graph_sort"]
    assert len(own) >= 2
    assert all(name.startswith(f"jaxgrad_{program.split()[0]}") for name in own)

    def shrunk(buffers):
        for i, x in enumerate(buffers):
            if x.ndim > 1:
                yield [*buffers[:i], jax.ShapeDtypeStruct((*x.shape[:-1], x.shape[-1] - 1), x.dtype), *buffers[i + 1 :]]

    for name, results, attributes, operands in calls:
        run(name, results, attributes, operands)
        misfits = [(results, wrong) for wrong in shrunk(operands)] + [(wrong, operands) for wrong in shrunk(results)]
        for given, taken in [*misfits, (results, operands[:1])]:
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="INVALID_ARGUMENT"):
                run(name, given, attributes, taken)
