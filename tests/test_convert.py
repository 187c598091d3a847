"""Against real Flax and Equinox cells. The golden tests cover PyTorch's, Paddle's and EvNN's names."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import GOLDEN, assert_close, assert_identical, like, linen, nnx, normal, rnn_weights

import jaxgrad as jg
from jaxgrad import convert

X = normal(np.random.default_rng(0), 5, 4)
FLAX_CELLS = {"LSTMCell": jg.lstm, "OptimizedLSTMCell": jg.lstm, "GRUCell": jg.gru, "SimpleCell": jg.rnn}


def outputs_of(step, op):
    zeros = jnp.zeros(3)
    return jax.lax.scan(step, (zeros, zeros) if op is jg.lstm else zeros, X)[1]


@pytest.mark.parametrize("name", FLAX_CELLS)
def test_nnx_cells(name):
    structure, params, rest = nnx.split(nnx.jit(lambda: getattr(nnx, name)(4, 3, rngs=nnx.Rngs(0)))(), nnx.Param, ...)
    cell, op = nnx.merge(structure, like(np.random.default_rng(1), params), rest), FLAX_CELLS[name]
    assert_close(op(X, convert.rnn_from_flax(cell))[0], outputs_of(lambda *both: cell(*both), op))


@pytest.mark.parametrize("name", FLAX_CELLS)
def test_linen_parameters(name):
    cell, op, key = getattr(linen, name)(3), FLAX_CELLS[name], jax.random.key(0)
    variables = like(np.random.default_rng(1), jax.eval_shape(cell.init, key, cell.initialize_carry(key, (4,)), X[0]))
    assert_close(op(X, convert.rnn_from_flax(variables))[0], outputs_of(lambda *both: cell.apply(variables, *both), op))


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize(("kind", "op"), [(eqx.nn.LSTMCell, jg.lstm), (eqx.nn.GRUCell, jg.gru)])
def test_equinox_cells(kind, op, use_bias):
    cell = kind(4, 3, use_bias, key=jax.random.key(0))

    def step(state, x):
        state = cell(x, state)
        return state, state[0] if op is jg.lstm else state

    assert_close(op(X, convert.rnn_from_equinox(cell))[0], outputs_of(step, op))


@pytest.mark.parametrize(("kind", "op"), [("LSTMCell", jg.lstm), ("GRUCell", jg.gru), ("RNNCell", jg.rnn)])
def test_a_cell_inside_a_pytorch_model(kind, op):
    golden = np.load(GOLDEN / "cells_torch.npz")
    state = {key.removeprefix(f"{kind}.state."): golden[key] for key in golden if key.startswith(f"{kind}.state.")}
    for prefix in ("decoder", "decoder."):
        assert_close(jg.stacked(op, golden[f"{kind}.x"], convert.rnn_from_torch(state, prefix))[0], golden[f"{kind}.y"])
    with pytest.raises(ValueError, match=r"pass the prefix of one recurrent module: \['decoder'\]"):
        convert.rnn_from_torch(state)
    with pytest.raises(ValueError, match="no key starts with 'encoder'"):
        convert.rnn_from_torch(state, "encoder")


def test_to_pytorch_and_back():
    rng = np.random.default_rng(0)
    layers = [tuple(rnn_weights(rng, "lstm", 4, 3, projected=2) for _ in range(2)) for _ in range(2)]
    assert_identical(convert.rnn_from_torch(convert.rnn_to_torch(layers)), layers)
    assert not convert.rnn_to_torch(layers[0][0]._replace(recurrent_bias=None))["bias_hh_l0"].any()
    with pytest.raises(ValueError, match="one width"):
        convert.rnn_to_torch([layers[0], layers[1][0]])


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize(("kind", "op"), [("LSTM", jg.lstm), ("GRU", jg.gru), ("SimpleRNN", jg.rnn)])
def test_keras_layers(kind, op, use_bias):
    keras = pytest.importorskip("keras", exc_type=ImportError)
    one = getattr(keras.layers, kind)(3, return_sequences=True, use_bias=use_bias, bias_initializer="normal")
    for layer in (keras.layers.Bidirectional(one), one):
        want = layer(X[None])[0]
        weights = convert.rnn_from_keras(layer.get_weights(), reset_after=None if use_bias else True)
        assert_close(jg.stacked(op, X, [weights])[0], want)


def test_a_keras_gru_with_its_reset_first_is_refused():
    kernels = [np.ones((4, 9)), np.ones((3, 9))]
    with pytest.raises(ValueError, match=r"reset_after=False.*fuse_scans"):
        convert.rnn_from_keras([*kernels, np.ones(9)])
    with pytest.raises(ValueError, match="reset_after needs"):
        convert.rnn_from_keras(kernels)


def test_errors_name_the_key():
    torch = {"weight_ih_l0": np.ones((9, 4)), "weight_hh_l0": np.ones((9, 3)), "bias_ih_l0": np.ones(9)}
    with pytest.raises(ValueError, match="'bias_hh_l0' is missing"):
        convert.rnn_from_torch(torch)
    with pytest.raises(ValueError, match=r"'bias_hh_l0' needs shape \(9,\)"):
        convert.rnn_from_torch(torch | {"bias_hh_l0": np.ones(8)})
    with pytest.raises(ValueError, match=r"unknown keys \['decoder.weight'\]"):
        convert.rnn_from_torch(torch | {"decoder.weight": np.ones(8)})
    with pytest.raises(ValueError, match=r"egru_from_evnn: unknown keys .*weight_hh_l0"):
        convert.egru_from_evnn(torch)
    with pytest.raises(ValueError, match="'weight_ih' is missing"):
        convert.rnn_from_equinox(eqx.nn.Linear(2, 2, key=jax.random.key(0)))
    with pytest.raises(ValueError, match=r"'dense_i.kernel' is missing"):
        convert.rnn_from_flax(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="activation_fn, relu"):
        convert.rnn_from_flax(nnx.eval_shape(lambda: nnx.GRUCell(2, 2, activation_fn=nnx.relu, rngs=nnx.Rngs(0))))


def test_what_the_weights_cannot_carry_is_refused():
    def simple(**options):
        return nnx.SimpleCell(4, 3, rngs=nnx.Rngs(0), **options)

    def tanh(x):
        return x

    class Doubled(nnx.SimpleCell):
        def __call__(self, carry, x):
            return super().__call__(carry, 2 * x)

    class Halved(eqx.nn.GRUCell):
        def __call__(self, x, h):
            return super().__call__(x, h) / 2

    for function in (functools.partial(nnx.leaky_relu, negative_slope=0.1), tanh):
        with pytest.raises(ValueError, match="no op here has the cell's activation_fn"):
            convert.rnn_from_flax(simple(activation_fn=function))
    with pytest.raises(ValueError, match="Doubled has a __call__ of its own"):
        convert.rnn_from_flax(Doubled(4, 3, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="Halved has a __call__ of its own"):
        convert.rnn_from_equinox(Halved(4, 3, key=jax.random.key(0)))
    with pytest.raises(ValueError, match=r"activation_fn = tanh.*pass activation='tanh'"):
        convert.rnn_from_flax(simple(), activation="relu")
    cell = simple(activation_fn=nnx.relu)
    with pytest.raises(ValueError, match=r"activation_fn = relu.*pass activation='relu'"):
        convert.rnn_from_flax(cell)
    y, _ = jg.rnn(X, convert.rnn_from_flax(cell, activation="relu"), activation="relu")
    assert_close(y, outputs_of(lambda *both: cell(*both), jg.rnn))


def test_partitioned_linen_parameters():
    cell = linen.GRUCell(3, kernel_init=linen.with_partitioning(linen.initializers.lecun_normal(), (None, "model")))
    variables = cell.init(jax.random.key(0), jnp.zeros(3), X[0])
    assert_close(convert.rnn_from_flax(variables), convert.rnn_from_flax(linen.unbox(variables)))


@pytest.mark.parametrize(
    ("key", "option"),
    [("dampening_factor", "dampening"), ("pseudo_derivative_support", "support"), ("_max_norm", "grad_clip")],
)
def test_a_whole_evnn_checkpoint(key, option):
    shapes = {"kernel": (4, 9), "recurrent_kernel": (3, 9), "bias": (9,), "recurrent_bias": (9,), "thr": (3,)}
    weights = {name: normal(np.random.default_rng(0), *shape) for name, shape in shapes.items()}
    settings = {"dampening_factor": 0.7, "pseudo_derivative_support": 1, "_max_norm": -1}
    checkpoint = weights | {name: np.float32([value]) for name, value in settings.items()}
    want = convert.egru_from_evnn(weights)
    assert_close(convert.egru_from_evnn(checkpoint), want)
    checkpoint[key] = np.float32([0.3])
    with pytest.raises(ValueError, match=f"{key} = 0.3.*pass {option}=0.3"):
        convert.egru_from_evnn(checkpoint)
    assert_close(convert.egru_from_evnn(checkpoint, **{option: 0.3}), want)
