"""The Linen layers, beside the Equinox ones."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks import Equinox, by_name, with_parameters
from helpers import NeedsFlax, assert_close, assert_identical, linen, rnn_weights
from test_layers import LAYERS, X, call, make

import jaxgrad as jg

layers, serialization, traverse_util = map(NeedsFlax, ("jaxgrad.linen", "flax.serialization", "flax.traverse_util"))
KEY = jax.random.key(0)


def named_as(module, f):
    """`call` knows a layer by its type's name."""
    return type(type(module).__name__, (), {"__call__": staticmethod(f)})()


@pytest.mark.parametrize("name", LAYERS)
def test_it_stores_and_computes_the_same(name):
    (sizes, options, shapes), twin = LAYERS[name], make(Equinox, name)
    module, is_stochastic = getattr(layers, name)(*sizes[name != "Dropout" :], **options), twin.design.is_stochastic
    module = pickle.loads(pickle.dumps(module))
    mode = {"deterministic": True} if is_stochastic else {}
    variables = jax.jit(lambda: call(named_as(module, lambda *x: module.init(KEY, *x, **mode)), X))()
    variables = serialization.msgpack_restore(serialization.msgpack_serialize(variables))
    named = traverse_util.flatten_dict(variables.get("params", {}), sep="/")
    assert {key: x.shape for key, x in named.items()} == shapes

    def run(**options):
        return call(named_as(module, lambda *x: module.apply(variables, *x, **options)), X)

    twin = with_parameters(Equinox, twin, named) if named else twin
    assert_identical(run(**mode), call(Equinox.for_inference(twin), X))
    if is_stochastic:
        assert not np.array_equal(run(deterministic=False, rngs={"dropout": KEY}), run(**mode))


def test_a_checkpoint_of_another_layer_is_refused():
    from_gru = layers.GRU(3).init(KEY, X)
    with pytest.raises(Exception, match="shape"):
        layers.LSTM(3).apply(from_gru, X)
    with pytest.raises(Exception, match="layers/1"):
        layers.GRU(3, num_layers=2).apply(from_gru, X)


def test_weights_in_and_out_with_unequal_widths():
    rng = np.random.default_rng(0)
    weights = [rnn_weights(rng, "lstm", 4, 5), rnn_weights(rng, "lstm", 5, 2)]
    (module, variables), twin = layers.LSTM.from_weights(weights), Equinox.layers.LSTM.from_weights(weights)
    assert_identical([module.to_weights(variables), twin.to_weights()], [weights] * 2)
    want = jg.stacked(jg.lstm, X, weights)
    assert_close([module.apply(variables, X, module.init_state(())), twin(X, twin.init_state(()))], [want] * 2)


def test_decoding_and_annotations():
    init = linen.with_partitioning(jax.nn.initializers.normal(1), (None, "model"))
    module = layers.DynamicConv(
        3, 2, kernel_init=init, use_predictor_bias=True, bias_init=jax.nn.initializers.normal(1)
    )
    decoder = module.clone(decode=True)
    variables, pieces = decoder.init(KEY, X[:1]), []
    assert linen.get_partition_spec(variables)["params"]["kernel"] == jax.P(None, "model")
    for x in np.split(X, [1, 5]):
        y, changed = decoder.apply(variables, x, mutable="cache")
        variables, pieces = variables | changed, [*pieces, y]
    params = by_name(linen.unbox(variables["params"]))
    want = jg.dynamic_conv(X, (X @ params["kernel"] + params["predictor_bias"]).reshape(-1, 2, 3))
    assert_close([jnp.concatenate(pieces), module.apply(variables, X)], [want] * 2)


def test_a_depthwise_filter_starts_at_the_scale_of_its_taps():
    kernel = layers.LightweightConv(4, 4096).init(KEY, np.ones((1, 4096)))["params"]["kernel"]
    assert abs(kernel.std() - 0.5) < 0.02
