"""The recurrent and convolution layers against the ops that they wrap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks import Equinox, Flax, both_frameworks, by_name, with_parameters
from helpers import assert_close, assert_identical, like, nnx, normal, rnn_arguments, rnn_weights

import jaxgrad as jg


@both_frameworks
def test_a_stack_from_weights_is_stacked(framework):
    rng = np.random.default_rng(0)
    layers = [tuple(rnn_weights(rng, "lstm", inputs, 3) for _ in range(2)) for inputs in (5, 6)]
    layer, x = framework.layers.LSTM.from_weights(layers), normal(rng, 2, 6, 5)
    state = like(rng, layer.init_state((2,)))
    controls = {"lengths": np.array([6, 3]), "resets": rng.random((2, 6)) < 0.2}
    assert_identical(layer(x, state, **controls), jg.stacked(jg.lstm, x, layers, state, **controls))


@both_frameworks
def test_from_weights_fills_in_a_missing_bias_and_refuses_another_cell(framework):
    x, weights, _ = rnn_arguments("gru", (), 4, 3)
    weights = weights._replace(recurrent_bias=None)
    assert_close(framework.layers.GRU.from_weights(weights)(x)[0], jg.gru(x, weights)[0])
    with pytest.raises(ValueError, match=r"LSTM.from_weights: .*bias.* needs shape \(12,\), got \(9,\)"):
        framework.layers.LSTM.from_weights(weights)


@both_frameworks
def test_egru_gives_every_output(framework):
    x, weights, threshold, _ = rnn_arguments("egru", (2,), 6, 5)
    layer = framework.layers.EGRU.from_weights(weights, threshold, dampening=0.5)
    out, state = jg.egru(x, weights, threshold, dampening=0.5)
    assert_identical(layer.all_outputs(x), ([out], [state]))
    assert_identical(layer(x)[0], out.y)


def test_zoneout_takes_its_expected_value_at_inference():
    x, weights, _ = rnn_arguments("gru", (2,), 6, 5)
    layer = Equinox.layers.GRU.from_weights(weights, zoneout_rate=0.25, inference=True)
    assert_identical(layer(x)[0], jg.gru(x, weights, zoneout_mask=0.75)[0])


def test_thresholds_stay_in_range_and_keep_their_gradient():
    layer = Flax.make("EGRU", 4, 200)
    assert 0.28 < layer.thresholds[0].mean() < 0.32
    stored = np.array([-2.5, -1, -0.2, 0, 0.3, 1, 1.2, 2, 3.1], np.float32)
    layer = Flax.make("EGRU", 4, len(stored))
    named = by_name(Flax.split(layer)[0])

    def thresholds(stored):
        return with_parameters(Flax, layer, named | {"layers/0/forward/threshold": stored}).thresholds[0]

    assert_close(thresholds(stored), np.array([0.5, 1, 0.2, 0, 0.3, 1, 0.8, 0, 0.9]))
    assert_identical(jnp.abs(jax.grad(lambda x: thresholds(x).sum())(stored)), np.ones(len(stored)))


def test_dynamic_conv_predicts_its_filters_from_the_query():
    rng, layer = np.random.default_rng(0), Equinox.make("DynamicConv", 4, 3, 2, query_features=5, use_bias=True)
    params, x, query = like(rng, layer.params), normal(rng, 6, 4), normal(rng, 6, 5)
    want = jg.dynamic_conv(x, (query @ params["kernel"]).reshape(6, 2, 3)) + params["bias"]
    assert_close(with_parameters(Equinox, layer, params)(x, query), want)


@pytest.mark.parametrize("name", ["DynamicConv", "LightweightConv"])
def test_decoding_gives_what_one_call_gives(name):
    x, options = normal(np.random.default_rng(0), 2, 9, 4), {"renormalize": True, "use_bias": True}
    chunks = np.split(x, [1, 2, 7, 8], axis=1)

    layer = Flax.make(name, 4, 4, 2, **options)
    want = layer(x)
    with pytest.raises(ValueError, match="init_cache"):
        layer(x, decode=True)
    layer.init_cache(x.shape)
    step = nnx.jit(lambda layer, chunk: layer(chunk, decode=True))
    assert_close(np.concatenate([step(layer, chunk) for chunk in chunks], axis=1), want)

    # A padded prompt, then one more step.
    layer, lengths = Equinox.make(name, 4, 4, 2, **options), np.array([2, 6])
    prompt = np.where(np.arange(7)[:, None] < lengths[:, None, None], x[:, :7], np.nan)
    y, state = layer.decode(prompt, layer.init_state((2,)), lengths=lengths)
    assert_close(y, np.where(np.isnan(prompt), 0, layer(x)[:, :7]))
    assert_close(layer.decode(x[[0, 1], lengths][:, None], state)[0][:, 0], layer(x)[[0, 1], lengths])


@both_frameworks
def test_a_short_convolution_from_a_basis(framework):
    rng, options = np.random.default_rng(0), {"activation": "silu", "residual": True, "softmax": False}
    layer = framework.make("DynamicConv", 4, 3, 2, basis_rank=5, use_bias=True, use_predictor_bias=True, **options)
    params, x, resets = like(rng, by_name(framework.split(layer)[0])), normal(rng, 6, 4), np.array([0, 0, 1, 0, 1, 1])
    shapes = {"kernel": (4, 5), "predictor_bias": (5,), "basis": (5, 2, 3), "bias": (4,)}
    assert {name: p.shape for name, p in params.items()} == shapes
    weights = x @ params["kernel"] + params["predictor_bias"]
    want = jg.dynamic_conv(x, weights, basis=params["basis"], bias=params["bias"], resets=resets, **options)
    assert_close(with_parameters(framework, layer, params)(x, resets=resets), want)


def test_decoding_remembers_a_cut():
    x, layer = normal(np.random.default_rng(0), 2, 9, 4), Equinox.make("LightweightConv", 4, 4, activation="silu")
    resets, state, pieces = (
        np.stack([np.isin(np.arange(9), cuts) for cuts in ([1, 6], [3, 7])]),
        layer.init_state((2,)),
        [],
    )
    for chunk, cuts in zip(*(np.split(a, [1, 2, 7, 8], axis=1) for a in (x, resets)), strict=True):
        y, state = layer.decode(chunk, state, resets=cuts)
        pieces.append(y)
    assert_close(np.concatenate(pieces, axis=1), layer(x, resets=resets))
    # One in the padding cuts nothing.
    assert layer.decode(x, state, lengths=np.array([1, 4]), resets=resets)[1].history_lengths.tolist() == [3, 1]


@both_frameworks
def test_from_weights_keeps_float64(framework, x64):
    x, weights, _ = rnn_arguments("gru", (), 4, 3, "float64")
    weights = jax.tree.map(lambda w: w + 1e-9, weights._replace(recurrent_bias=None))
    assert_close(framework.layers.GRU.from_weights(weights)(x)[0], jg.gru(x, weights)[0], 1e-13)


def test_errors_of_decoding():
    x, layer = np.ones((3, 1, 4), np.float32), Equinox.make("LightweightConv", 4, 3)
    with pytest.raises(TypeError, match="state needs a ConvState, from init_state"):
        layer.decode(x, None)
    with pytest.raises(ValueError, match=r"decoding cache needs shape \(x's batch.*\(3, 2, 4\).*got \(2, 2, 4\)"):
        layer.decode(x, layer.init_state((2,)))
    layer = Flax.make("LightweightConv", 4, 3)
    for batch, message in ((2, "decoding cache needs shape"), (1, "x needs the batch of init_cache")):
        layer.init_cache((batch, 1, 4))
        with pytest.raises(ValueError, match=message):
            layer(x, decode=True)


def stream(layer, x, state):
    """One step at a time."""

    def step(state, x):
        y, state = getattr(layer, "decode", layer)(x[:, None], state)
        return state, y[:, 0]

    return jax.lax.scan(step, state, x.swapaxes(0, 1))[1].swapaxes(0, 1)


@pytest.mark.cpu
@pytest.mark.parametrize(("name", "sizes"), [("LSTM", (4, 3)), ("DynamicConv", (4, 3, 2)), ("LightweightConv", (4, 3))])
def test_states_on_a_mesh(name, sizes):
    layer, x = Equinox.make(name, *sizes), normal(np.random.default_rng(0), 8, 5, 4)
    want = stream(layer, x, layer.init_state((8,)))

    def run(x):
        return stream(layer, x, layer.init_state(like=x))

    with jax.set_mesh(jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(x, jax.P("x"))
        assert_close(jax.jit(run)(x), want)
        assert_close(jax.jit(jax.shard_map(run, in_specs=jax.P("x"), out_specs=jax.P("x")))(x), want)
        assert_close(getattr(layer, "decode", layer)(x, layer.init_state((8,)))[0], want)
