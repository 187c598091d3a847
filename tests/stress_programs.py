"""A program for each GPU schedule. As a script it runs those whose names match, for compute-sanitizer to watch."""

import functools
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from helpers import RNN_OPS, normal, rnn_arguments
from scan.steps import make as make_step

import jaxgrad as jg
from jaxgrad._ffi.rnn import force_schedule


def recurrent(cell, schedule, batch, hidden, dtype):
    def f(*arguments):
        with force_schedule(schedule):
            return RNN_OPS[cell](*arguments, lengths=np.arange(batch) % 40)

    return lambda: (f, rnn_arguments(cell, (batch,), 36, hidden, dtype))


def traced(cell, schedule, batch, hidden, dtype):
    def make():
        step, *arguments = make_step(cell, 36, batch, hidden, dtype)

        def f(weights, states, xs):
            with force_schedule(schedule):
                return jg.scan(functools.partial(step, weights), states, xs, implementation="kernel")

        return f, arguments

    return make


def shaped(op, *shapes, dtype="float32"):
    return lambda: (op, [normal(np.random.default_rng(0), *shape, dtype=dtype) for shape in shapes])


def packed(op):
    def f(x, weights, bias):
        return op(x, weights, bias=bias, activation="silu", residual=True, padding=1, resets=x[..., 0] > 1)

    return f


def from_basis(x, weights, basis):
    return jg.dynamic_conv(x, weights, basis=basis, softmax=False)


def on_a_fresh_graph(x, ends):
    return jg.send_u_recv(jg.Graph.from_edges(*(ends * 150).astype(int), len(x), mode="drop"), x)


def on_graph(op, /, *shapes, nodes=500, **options):
    def make():
        ends = (np.random.default_rng(0).random((2, 20_000)) ** 3 * nodes).astype(int)
        return shaped(functools.partial(op, jg.Graph.from_edges(*ends, nodes), **options), *shapes)()

    return make


KEYED = {"dropout_rate": 0.2, "key": np.zeros(2, np.uint32)}
PROGRAMS = {
    "lstm block": recurrent("lstm", "block", 531, 40, "float32"),
    "gru wide block": recurrent("gru", "block", 21, 100, "bfloat16"),
    "lstm cluster": recurrent("lstm", "cluster", 40, 250, "bfloat16"),
    "gru wide cluster": recurrent("gru", "cluster", 600, 200, "bfloat16"),
    "lstm grid": recurrent("lstm", "grid", 40, 1000, "bfloat16"),
    "gru grid": recurrent("gru", "grid", 9, 300, "float32"),
    "egru": recurrent("egru", "any", 300, 100, "float16"),
    "rnn stepwise": recurrent("tanh", "stepwise", 5, 50, "float32"),
    "scan unitwise": traced("adaptive_lif", "any", 37, 131, "float32"),
    "scan with two products in a block": traced("reset_first_gru", "block", 13, 40, "bfloat16"),
    "scan by heads": traced("slstm", "cluster", 13, 40, "bfloat16"),
    "scan with norms in a cluster": traced("norm_lstm", "cluster", 43, 250, "bfloat16"),
    "scan with norms in a grid": traced("norm_lstm", "grid", 21, 300, "float32"),
    "scan with two products in a cluster": traced("reset_first_gru", "cluster", 77, 203, "float32"),
    "scan with two widths in a grid": traced("cfc", "grid", 21, 300, "bfloat16"),
    "scan stepwise": traced("cfc", "stepwise", 5, 50, "float32"),
    "send_uv": on_graph(jg.send_uv, (500, 20), (500, 20), op="dot"),
    "send_u_recv": on_graph(jg.send_u_recv, (500, 64), reduce="max"),
    "send_u_recv on a fresh graph": shaped(on_a_fresh_graph, (300, 8), (2, 5001)),
    "send_u_recv in two launches": on_graph(jg.send_u_recv, (100_000, 33), nodes=100_000),
    "send_u_recv of whole rows": on_graph(jg.send_u_recv, (500, 501), reduce="min"),
    "send_ue_recv": on_graph(jg.send_ue_recv, (500, 33), (20_000, 1)),
    "send_e_recv": on_graph(jg.send_e_recv, (20_000, 3), reduce="mean"),
    "edge_softmax": on_graph(jg.edge_softmax, (20_000, 4)),
    "graph_dot_attention": on_graph(jg.graph_dot_attention, *[(500, 3, 24)] * 3),
    "graph_attention_v2": on_graph(jg.graph_attention_v2, (500, 4, 8), (500, 4, 8), (4, 8), **KEYED),
    "graph_attention": on_graph(jg.graph_attention, (500, 4, 8), (500, 4), (500, 4), **KEYED),
    "banded conv": shaped(functools.partial(jg.lightweight_conv, **KEYED), (3, 300, 64), (2, 19), dtype="bfloat16"),
    "banded conv in float32": shaped(jg.dynamic_conv, (3, 300, 88), (3, 300, 2, 11)),
    "sliding conv": shaped(functools.partial(jg.dynamic_conv, **KEYED), (3, 300, 192), (3, 300, 3, 7)),
    "sliding conv with wide lanes": shaped(jg.dynamic_conv, (3, 300, 176), (3, 300, 11, 3), dtype="bfloat16"),
    "sliding lightweight conv": shaped(jg.lightweight_conv, (3, 300, 136), (17, 3), dtype="bfloat16"),
    "sliding lightweight conv of odd heads": shaped(jg.lightweight_conv, (3, 300, 180), (4, 6)),
    "conv from a basis": shaped(from_basis, (3, 300, 132), (3, 300, 13), (13, 132, 4), dtype="bfloat16"),
    "conv from a basis of fewer taps": shaped(from_basis, (3, 300, 132), (3, 300, 13), (13, 132, 3), dtype="bfloat16"),
    "direct conv": shaped(jg.dynamic_conv, (3, 70, 18), (3, 70, 2, 67)),
    "direct lightweight conv": shaped(jg.lightweight_conv, (2, 70, 602), (2, 9)),
    "long conv": shaped(functools.partial(jg.dynamic_conv, **KEYED), (2, 300, 6), (2, 300, 2, 261)),
    "long lightweight conv": shaped(jg.lightweight_conv, (2, 300, 8), (2, 261), dtype="bfloat16"),
    "packed sliding conv": shaped(packed(jg.dynamic_conv), (3, 300, 352), (3, 300, 11, 3), (352,), dtype="bfloat16"),
    "packed lightweight conv": shaped(packed(jg.lightweight_conv), (3, 300, 136), (17, 4), (136,), dtype="bfloat16"),
    "packed narrow conv": shaped(packed(jg.dynamic_conv), (3, 300, 18), (3, 300, 18, 4), (18,)),
    "packed direct conv": shaped(packed(jg.dynamic_conv), (3, 70, 18), (3, 70, 2, 9), (18,)),
    "narrow conv": shaped(jg.dynamic_conv, (3, 300, 18), (3, 300, 18, 3), dtype="bfloat16"),
    "dropout": shaped(lambda x: jg.dropout(x, 0.2, KEYED["key"]), (333, 333)),
}


@functools.cache
def compiled(name):
    """A call that gives a checksum of the bits of every output and gradient."""
    f, arguments = PROGRAMS[name]()

    @jax.jit
    def checksum(*arguments):
        outputs, pullback = jax.vjp(f, *arguments)
        leaves = jax.tree.leaves((outputs, pullback(jax.tree.map(jnp.cos, outputs))))
        words = jnp.concatenate([x.ravel().astype("float32").view("uint32") for x in leaves])
        return (words * (2 * jnp.arange(len(words), dtype="uint32") + 1)).sum()

    return functools.partial(checksum, *jax.device_put(arguments))


def checksums(name, runs):
    return {int(x) for x in jax.device_get([compiled(name)() for _ in range(runs)])}


if __name__ == "__main__":
    for name in filter(re.compile(sys.argv[1]).search, PROGRAMS):
        print(name, *checksums(name, 1), flush=True)
