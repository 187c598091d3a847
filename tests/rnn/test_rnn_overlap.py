"""A stack's layers side by side, against the same layers in turn. The CPU runs it too, given a stand-in for a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import H100, TOLERANCE, assert_close, normal, pull_back, rnn_weights

import jaxgrad as jg
import jaxgrad.equinox
from jaxgrad.ops import rnn_overlap
from jaxgrad.reference import cells

STEPS, FEATURES, HIDDEN = 23, 5, 19


def make(cell, batch, steps=STEPS, features=FEATURES, hidden=HIDDEN, count=3, dtype="float32"):
    rng = np.random.default_rng(0)
    layers = [rnn_weights(rng, cell, hidden if i else features, hidden, dtype) for i in range(count)]
    return normal(rng, *batch, steps, features, dtype=dtype), layers


@pytest.mark.usefixtures("overlapping")
@pytest.mark.parametrize(
    ("cell", "dtype", "steps", "features"),
    [("lstm", "float32", 23, 5), ("gru", "float32", 24, 37), ("gru", "bfloat16", 23, 19), ("tanh", "float32", 2, 5)],
)
@pytest.mark.parametrize("with_options", [False, True])
def test_waves_give_what_the_layers_give_in_turn(cell, dtype, steps, features, with_options):
    rng, op = np.random.default_rng(1), {"lstm": jg.lstm, "gru": jg.gru, "tanh": jg.rnn}[cell]
    x, layers = make(cell, (4,), steps, features, dtype=dtype)
    state, options = normal(rng, HIDDEN), {}
    states = [None, jg.LSTMState(state, 2 * state) if cell == "lstm" else state, None]
    if with_options:
        options = {"lengths": [steps + 2, 9, 0, 16], "dropout_rate": 0.3, "key": jax.random.key(0)}
        options |= {"mask": rng.random((4, steps)) < 0.7, "resets": rng.random(steps) < 0.2}
    run = functools.partial(jg.stacked, op, **options)
    want = pull_back(functools.partial(run, implementation="reference"), (x, layers, states))
    got = pull_back(functools.partial(run, implementation="kernel"), (x, layers, states))
    assert "run_overlapped" in str(jax.make_jaxpr(run)(x, layers, states))
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    assert_close(got, want, TOLERANCE[dtype])


@pytest.mark.usefixtures("overlapping")
def test_vmap_over_sequences_and_over_weights():
    x, layers = make("gru", (2, 3))
    many = jax.tree.map(lambda w: jnp.stack([w, -w]), layers)

    def mapped(x, layers, implementation):
        run = functools.partial(jg.stacked, jg.gru, implementation=implementation)
        return jax.vmap(jax.vmap(run, (0, None)))(x, layers)

    got, want = (pull_back(functools.partial(mapped, implementation=name), (x, many)) for name in (None, "reference"))
    assert_close(got, want)


@pytest.mark.usefixtures("overlapping")
def test_bad_arguments_get_the_usual_errors():
    x, layers = make("gru", (4,))
    with pytest.raises(ValueError, match=r"gru: resets needs shape \(..., time\)"):
        jg.stacked(jg.gru, x, layers, resets=np.ones(3, bool))


@pytest.mark.parametrize(
    ("batch", "steps", "hidden", "overlaps"),
    [
        (16, 1000, 256, True),
        (32, 2048, 64, True),
        (4096, 1000, 256, False),
        (16, 12, 256, False),
        (16, 500, 4096, False),
    ],
)
def test_only_long_stacks_that_leave_the_gpu_idle_overlap(batch, steps, hidden, overlaps, gpus):
    gpus(H100)
    layer = jg.RNNWeights(None, np.empty((hidden, 0), jnp.bfloat16))
    x = jax.ShapeDtypeStruct((batch, steps, hidden), jnp.bfloat16)
    assert (rnn_overlap.choose_chunks(cells.GRU, x, [layer] * 3) > 1) == overlaps


def test_a_layer_overlaps_by_itself_with_its_dropouts(gpus):
    if jax.default_backend() != "gpu":
        gpus(H100)
    x = normal(np.random.default_rng(0), 3, 4001, 9)

    def run(x, implementation):
        rates = {"dropout_rate": 0.2, "recurrent_dropout_rate": 0.3}
        layer = jaxgrad.equinox.GRU(9, 24, num_layers=2, **rates, implementation=implementation, key=jax.random.key(0))
        return jax.vmap(layer)(x, key=jax.random.split(jax.random.key(1), 3))

    assert "run_overlapped" in str(jax.make_jaxpr(functools.partial(run, implementation=None))(x))
    assert_close(*(pull_back(functools.partial(run, implementation=name), (x,)) for name in (None, "reference")))
