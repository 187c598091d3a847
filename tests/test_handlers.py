"""The handlers, called directly with buffers that do not fit each other."""

import contextlib
import functools

import jax
import jax.extend
import numpy as np
import pytest
from helpers import rnn_arguments

import jaxgrad as jg
from jaxgrad._ffi.rnn import force_schedule

ROWS = np.ones((5, 2, 4), np.float32)
KEYED = {"dropout_rate": 0.5, "key": np.zeros(2, np.uint32), "implementation": "kernel"}
PROGRAMS = {
    "rnn": lambda x: jg.gru(x, rnn_arguments("gru", (), 1, 3, features=4)[1], lengths=1, implementation="kernel")[0],
    "graph": lambda x: jg.graph_attention(jg.Graph.from_edges([0, 1], [1, 2], 5), x, x[..., 0], x[..., 1], **KEYED),
    "conv": lambda x: jg.dynamic_conv(x, ROWS.reshape(5, 2, 2, 2), lengths=1, **KEYED),
    "dropout": lambda x: jg.dropout(x, 0.5, KEYED["key"], implementation="kernel"),
}


def run(name, results, attributes, operands):
    call = functools.partial(jax.ffi.ffi_call(name, results), **attributes)
    jax.block_until_ready(jax.jit(call)(*[np.zeros(x.shape, x.dtype) for x in operands]))


def calls_of(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "ffi_call":
            results = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.outvars]
            attributes = {name: getattr(value, "val", value) for name, value in equation.params["attributes"]}
            # Aliased operands come last, and are the results themselves.
            operands = equation.invars[: len(equation.invars) - len(equation.params["input_output_aliases"])]
            yield equation.params["target_name"], results, attributes, [x.aval for x in operands]
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from calls_of(inner)


@pytest.mark.parametrize(
    ("family", "schedule"),
    [*((family, "stepwise") for family in PROGRAMS), pytest.param("rnn", "grid", marks=pytest.mark.gpu)],
)
def test_a_buffer_of_the_wrong_size_is_an_error(family, schedule):
    with force_schedule(schedule):
        traced = jax.make_jaxpr(jax.grad(lambda x: PROGRAMS[family](x).sum()))(ROWS)
    # Both platforms' calls are traced. Those that run as they are, are this one's.
    sound = {}
    for call in calls_of(traced.jaxpr):
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
            run(*call)
            sound[call[0]] = call
    assert any(name.startswith(f"jaxgrad_{family}") for name in sound)

    def shrunk(buffers):
        for i, x in enumerate(buffers):
            if x.ndim > 1:
                yield [*buffers[:i], jax.ShapeDtypeStruct((*x.shape[:-1], x.shape[-1] - 1), x.dtype), *buffers[i + 1 :]]

    for name, results, attributes, operands in sound.values():
        misfits = [(results, wrong) for wrong in shrunk(operands)] + [(wrong, operands) for wrong in shrunk(results)]
        for given, taken in [*misfits, (results, operands[:1])]:
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="INVALID_ARGUMENT"):
                run(name, given, attributes, taken)
