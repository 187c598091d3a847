"""What all layers share: checkpoint names, mixed precision, modes and the frameworks' own conventions."""

import io
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from frameworks import Equinox, Flax, both_frameworks, by_name, with_parameters
from helpers import NeedsFlax, assert_close, assert_identical, like, linen, nnx, normal

import jaxgrad as jg


def recurrent(width, prefix="layers/0/forward", inputs=4, fed_back=3, **more):
    shapes = {"kernel": (inputs, width), "recurrent_kernel": (fed_back, width), "bias": (width,)}
    return {f"{prefix}/{name}": shape for name, shape in (shapes | {"recurrent_bias": (width,)} | more).items()}


# Released checkpoints hold exactly these names and shapes: (sizes, options, parameters).
LAYERS = {
    "LSTM": (
        (4, 3),
        {"projected_features": 2, "zoneout_rate": 0.3},
        recurrent(12, fed_back=2, projection=(3, 2)),
    ),
    "GRU": (
        (4, 3),
        {"num_layers": 2, "bidirectional": True, "dropout_rate": 0.3},
        recurrent(9)
        | recurrent(9, "layers/0/backward")
        | recurrent(9, "layers/1/forward", 6)
        | recurrent(9, "layers/1/backward", 6),
    ),
    "RNN": ((4, 3), {"recurrent_dropout_rate": 0.3}, recurrent(3)),
    "EGRU": ((4, 3), {"zoneout_rate": 0.3}, recurrent(9, threshold=(3,))),
    "DynamicConv": ((4, 3, 2), {"use_bias": True, "dropout_rate": 0.3}, {"kernel": (4, 6), "bias": (4,)}),
    "LightweightConv": ((4, 3, 2), {"use_bias": True, "dropout_rate": 0.3}, {"kernel": (2, 3), "bias": (4,)}),
    "GCNConv": ((4, 3), {}, {"kernel": (4, 3), "bias": (3,)}),
    "SAGEConv": ((4, 3), {}, {"kernel": (4, 3), "root_kernel": (4, 3), "bias": (3,)}),
    "GATConv": (
        (4, 3, 2),
        {"dropout_rate": 0.3},
        {"kernel": (4, 6), "sender_attention": (2, 3), "receiver_attention": (2, 3), "bias": (6,)},
    ),
    "GATv2Conv": (
        (4, 3, 2),
        {"dropout_rate": 0.3},
        {
            f"{end}_{name}": shape
            for end in ("sender", "receiver")
            for name, shape in (("kernel", (4, 6)), ("bias", (6,)))
        }
        | {"attention": (2, 3), "bias": (6,)},
    ),
    "TransformerConv": (
        (4, 3, 2),
        {"dropout_rate": 0.3, "beta": True},
        {f"{part}_kernel": (4, 6) for part in ("query", "key", "value", "root")}
        | {f"{part}bias": (6,) for part in ("query_", "key_", "value_", "")}
        | {"beta_kernel": (18, 1)},
    ),
    "Dropout": ((0.3,), {}, {}),
}
X = normal(np.random.default_rng(0), 9, 4)


def make(framework, name, **more):
    sizes, options, _ = LAYERS[name]
    return framework.make(name, *sizes, **options, **more)


def call(layer, x, **options):
    is_graph = type(layer).__name__.startswith(("GCN", "SAGE", "GAT", "Transformer"))
    graph = [jg.Graph.from_edges(*np.random.default_rng(0).integers(0, len(x), (2, 30)), len(x))] if is_graph else []
    y = layer(*graph, x, **options)
    return y[0] if isinstance(y, tuple) else y


@pytest.mark.parametrize("name", LAYERS)
def test_both_frameworks_store_and_compute_the_same(name):
    narrow = {} if name == "Dropout" else {"dtype": "bfloat16"}
    flax, equinox = make(Flax, name, **narrow), make(Equinox, name, **narrow)
    named = by_name(like(np.random.default_rng(0), Flax.split(flax)[0]))
    assert {key: x.shape for key, x in named.items()} == LAYERS[name][2]
    assert all(x.dtype == jnp.float32 for x in named.values())

    is_stochastic = flax.design.is_stochastic
    results = []
    for framework, layer in ((Flax, flax), (Equinox, equinox)):
        layer = with_parameters(framework, layer, named) if named else layer

        @jax.jit
        def run(layer, framework=framework):
            if not is_stochastic:
                return [call(layer, X)]
            training = [call(layer, X, **framework.randomness(seed)) for seed in (1, 2)]
            return [*training, call(framework.for_inference(layer), X)]

        results.append(run(layer) if framework is Flax else eqx.filter_jit(run.__wrapped__)(layer))
    assert_identical(*results)
    assert all(y.dtype == ("float32" if name == "Dropout" else "bfloat16") for y in results[0])
    assert len({np.asarray(y).tobytes() for y in results[0]}) == len(results[0])


def test_nnx_draws_new_keys_until_eval():
    layer = make(Flax, "Dropout")
    step = nnx.jit(call)
    assert not np.array_equal(step(layer, X), step(layer, X))
    layer.eval()
    assert_identical(step(layer, X), X)
    layer.train()
    assert (step(layer, X) == 0).any()


def test_training_without_a_key_raises():
    with pytest.raises(ValueError, match="GRU: a key"):
        call(make(Equinox, "GRU"), X)
    with pytest.raises(ValueError, match="Dropout: a key"):
        Flax.layers.Dropout(0.5)(X)


@both_frameworks
@pytest.mark.parametrize(
    ("name", "sizes", "options", "message"),
    [
        ("LSTM", (4, 0), {}, "hidden_features needs a positive integer"),
        ("SAGEConv", (4, (1, 2)), {}, "out_features needs a positive integer"),
        ("GRU", (4, 3), {"zoneout_rate": 1.5}, r"zoneout_rate needs a value in \[0, 1\]"),
        ("RNN", (4, 3), {"activation": "gelu"}, "activation needs one of"),
        ("DynamicConv", (4, 3, 3), {}, "num_heads needs to divide"),
        ("EGRU", (4, 3), {"trace_decay": 5}, r"trace_decay needs a value in \[0, 1\]"),
        ("SAGEConv", (4, 3), {"reduce": "median"}, "reduce needs one of"),
        ("SAGEConv", (4, 3), {"implementation": "fast"}, "implementation needs one of"),
    ],
)
def test_errors(framework, name, sizes, options, message):
    with pytest.raises(ValueError, match=f"{name}: {message}"):
        framework.make(name, *sizes, **options)


def test_errors_of_type():
    with pytest.raises(TypeError, match=r"GRU: rngs needs an nnx.Rngs, got a PRNG key"):
        Flax.layers.GRU(4, 3, rngs=jax.random.key(0))
    with pytest.raises(TypeError, match=r"Dropout: rngs needs an nnx.Rngs, got a PRNG key"):
        Flax.layers.Dropout(0.5, rngs=jax.random.PRNGKey(0))
    with pytest.raises(TypeError, match="Dropout: dtype needs to be left out"):
        Equinox.make("Dropout", dtype="bfloat16")
    with pytest.raises(TypeError, match="GRU: dtype needs float32"):
        Equinox.make("GRU", 4, 3, dtype="int32")
    with pytest.raises(TypeError, match=r"dropout: rate needs a number \(the key comes after it\), got a PRNG key"):
        jg.dropout(X, jax.random.key(0), 0.5)


def test_setting_an_option_works_or_raises():
    def calls_kernel(layer):
        return "@jaxgrad_" in jax.jit(lambda layer: call(layer, X, deterministic=True)).lower(layer).as_text()

    layer = make(Flax, "GRU")
    assert calls_kernel(layer)
    layer.implementation = "reference"
    assert layer.implementation == "reference"
    assert not calls_kernel(layer)
    layer.set_attributes(dropout_rate=0.0)
    assert_identical(call(layer, X), call(layer, X, deterministic=True))
    for name, value in {"hidden_features": 7, "use_bias": False, "param_dtype": "float16", "bias_init": None}.items():
        with pytest.raises(AttributeError, match=f"GRU: {name} made the parameters"):
            setattr(layer, name, value)
    with pytest.raises(ValueError, match="implementation needs one of"):
        layer.implementation = "fast"
    with pytest.raises(AttributeError):
        make(Equinox, "GRU").implementation = "reference"


@both_frameworks
@pytest.mark.parametrize("name", LAYERS)
def test_pickled_and_under_strict_promotion(framework, name):
    layer = framework.for_inference(make(framework, name, **({} if name == "Dropout" else {"dtype": "bfloat16"})))
    want = call(layer, X)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_identical(call(pickle.loads(pickle.dumps(layer)), X), want)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "Dropout"])
def test_an_equinox_layer_without_dropout_is_a_plain_argument(name):
    layer = Equinox.make(name, *LAYERS[name][0])
    want = call(layer, X)
    assert_close(jax.jit(call)(layer, X), want)
    assert_close(jax.lax.scan(lambda layer, x: (layer, call(layer, x)), layer, X[None])[1][0], want)


@both_frameworks
def test_widths_may_be_lists(framework):
    assert framework.make("GRU", 4, [5, 2], num_layers=2).design.hidden_features == (5, 2)
    assert framework.make("SAGEConv", [3, 2], 1).design.in_features == (3, 2)


def test_a_traced_mode_is_named():
    with pytest.raises(TypeError, match=r"inference needs to be known while tracing: use eqx\.filter_jit"):
        jax.jit(call)(make(Equinox, "GRU"), X)


def save_and_load_flax(model, fresh):
    serialization = NeedsFlax("flax.serialization")
    saved = serialization.msgpack_serialize(jax.device_get(by_name(Flax.split(model)[0])))
    return with_parameters(Flax, fresh, serialization.msgpack_restore(saved))


def save_and_load_equinox(model, fresh):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, model)
    return eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), fresh)


@pytest.mark.parametrize(("framework", "save_and_load"), [(Flax, save_and_load_flax), (Equinox, save_and_load_equinox)])
def test_train_in_bfloat16_then_save_and_load(framework, save_and_load):
    model, fresh = (framework.make("LSTM", 4, 4, num_layers=2, dtype=jnp.bfloat16, seed=seed) for seed in (0, 1))
    params, merge = framework.split(model)
    optimizer, target = optax.adam(0.05), 0.5 * np.tanh(np.pad(X[:-1], ((1, 0), (0, 0))))

    def step(carry, _):
        loss, gradients = jax.value_and_grad(lambda p: jnp.square(call(merge(p), X) - target).mean())(carry[0])
        updates, moments = optimizer.update(gradients, carry[1])
        return (optax.apply_updates(carry[0], updates), moments), loss

    (params, _), losses = jax.jit(lambda p: jax.lax.scan(step, (p, optimizer.init(p)), length=200))(params)
    assert losses[-1] < losses[0] / 10
    assert all(x.dtype == jnp.float32 for x in jax.tree.leaves(params))
    want = call(merge(params), X)
    assert want.dtype == jnp.bfloat16
    assert not np.array_equal(call(fresh, X), want)
    assert_identical(call(save_and_load(merge(params), fresh), X), want)


def test_linen_through_the_bridge():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            y, _ = nnx.bridge.to_linen(Flax.layers.GRU, 4, 3, name="gru")(x)
            return y

    variables = jax.jit(Model().init)(jax.random.key(0), X)
    same = with_parameters(Flax, Flax.make("GRU", 4, 3), by_name(variables["params"]["gru"]))
    params, merge = Flax.split(same)
    got = jax.jit(jax.value_and_grad(lambda variables: Model().apply(variables, X).sum()))(variables)
    want = jax.jit(jax.value_and_grad(lambda params: call(merge(params), X).sum()))(params)
    assert_close((got[0], by_name(got[1]["params"]["gru"])), (want[0], by_name(want[1])))


@pytest.mark.cpu
def test_sharding_annotations():
    mesh = jax.make_mesh((4,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
    with jax.set_mesh(mesh):
        layer = Flax.make("LSTM", 4, 4, kernel_init=init, recurrent_kernel_init=init)
        got = nnx.jit(call)(layer, X)
    params = by_name(Flax.split(layer)[0])
    assert params["layers/0/forward/recurrent_kernel"].sharding.spec == jax.P(None, "model")
    assert_close(got, call(with_parameters(Flax, Flax.make("LSTM", 4, 4), jax.device_get(params)), X))
