"""Every op under every transformation, against the reference. A new op needs only a row in `OPS`."""

import dataclasses
import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import steps
from helpers import RNN_OPS, assert_close, assert_identical, normal, rnn_arguments, rnn_weights
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgrad as jg
from jaxgrad._arrays import usual_promotion

BATCH, STEPS, NODES, EDGES = 12, 4, 8, 20


@dataclasses.dataclass
class Op:
    """`f(shared, data, extras, implementation)` on one example. `shared` and `data` get gradients.

    `shared` and `extras["shared"]` serve a whole batch; `data` and `extras["data"]` are one example's.
    """

    f: Callable
    make: Callable  # from a generator to (shared, data, extras)
    split: int | None = None  # an axis of every array of `data`, and of the outputs, that devices may split


def extras(shared=(), data=()):
    return {"shared": shared, "data": data}


def random_key(rng):
    return rng.integers(0, 2**32, 2, np.uint32)


def recurrent(cell, **options):
    def make(rng):
        x, *weights, state = rnn_arguments(cell, (), STEPS, 3, features=2, seed=rng.integers(1000))
        return (
            weights,
            (x, state),
            extras(data={"lengths": np.int32(rng.integers(2, 6)), "resets": rng.random(STEPS) < 0.3}),
        )

    def f(weights, data, extra, implementation):
        return RNN_OPS[cell](data[0], *weights, data[1], **extra["data"], **options, implementation=implementation)

    return Op(f, make)


def stacked(directions):
    def make(rng):
        first = tuple(rnn_weights(rng, "gru", 2, 2) for _ in range(directions))
        layers = [first if directions > 1 else first[0], rnn_weights(rng, "gru", 2 * directions, 2)]
        return layers, normal(rng, STEPS, 2), extras(random_key(rng))

    def f(layers, x, extra, implementation):
        return jg.stacked(jg.gru, x, layers, dropout_rate=0.3, key=extra["shared"], implementation=implementation)

    return Op(f, make)


def scanned_cell(name):
    def make(rng):
        _, weights, states, xs = steps.make(name, STEPS, batch=2, hidden=10, seed=rng.integers(1000))
        flags = [x if x.dtype == bool else None for x in xs]
        return weights, (states, [None if x.dtype == bool else x for x in xs]), extras(data=flags)

    def f(weights, data, extra, implementation):
        xs = [y if x is None else x for x, y in zip(data[1], extra["data"], strict=True)]
        step = functools.partial(usual_promotion()(steps.CELLS[name][0]), weights)
        # On the CPU, the default is `lax.scan`.
        return jg.scan(step, data[0], xs, implementation=implementation or "kernel")

    return Op(f, make)


def on_graph(op, /, *shapes, **options):
    def make(rng):
        graph = jg.Graph.from_edges(*rng.integers(0, NODES, (2, EDGES)), NODES, mask=rng.random(EDGES) < 0.9)
        keyed = {"key": random_key(rng)} if "dropout_rate" in options else {}
        return (), [normal(rng, *shape) for shape in shapes], extras((jax.device_get(graph), keyed))

    def f(_, data, extra, implementation):
        graph, keyed = extra["shared"]
        return op(graph, *data, **keyed, **options, implementation=implementation)

    return Op(f, make, split=1)


def attention_v2(graph, x, y, edges, **options):
    return jg.graph_attention_v2(graph, x, y, jnp.sin(x.sum(0)), edges=edges, **options)


def convolution(dynamic):
    def make(rng):
        x, own = normal(rng, STEPS, 8), extras(random_key(rng), np.int32(rng.integers(2, 6)))
        return ((), (x, normal(rng, STEPS, 4, 3)), own) if dynamic else ((normal(rng, 4, 3),), (x,), own)

    def f(shared, data, extra, implementation):
        op = jg.dynamic_conv if dynamic else jg.lightweight_conv
        return op(
            *data, *shared, lengths=extra["data"], dropout_rate=0.3, key=extra["shared"], implementation=implementation
        )

    return Op(f, make, split=1)


def packed_convolution(basis):
    def make(rng):
        shared = {"bias": normal(rng, 8)} | (
            {"basis": normal(rng, 2, 4, 3)} if basis else {"weights": normal(rng, 4, 3)}
        )
        data = {"x": normal(rng, STEPS, 8)} | ({"weights": normal(rng, STEPS, 2)} if basis else {})
        return shared, data, extras(data=rng.random(STEPS) < 0.3)

    def f(shared, data, extra, implementation):
        op, options = jg.dynamic_conv if basis else jg.lightweight_conv, {"activation": "silu", "residual": True}
        return op(**data, **shared, resets=extra["data"], **options, implementation=implementation)

    return Op(f, make, split=None if basis else 1)


OPS = {
    "lstm": recurrent("lstm"),
    "gru": recurrent("gru", reverse=True),
    "rnn": recurrent("tanh", zoneout_mask=0.8),
    "egru": recurrent("egru"),
    "stacked": stacked(directions=2),
    "stacked in waves": stacked(directions=1),
    "scan": scanned_cell("gru_with_resets"),
    "scan of units": scanned_cell("rg_lru"),
    "scan with a norm": scanned_cell("cfc"),
    "send_uv": on_graph(jg.send_uv, (NODES, 4), (NODES, 4), op="mul"),
    "send_u_recv": on_graph(jg.send_u_recv, (NODES, 4), reduce="mean"),
    "send_ue_recv": on_graph(jg.send_ue_recv, (NODES, 4, 2), (EDGES, 4, 1), reduce="max"),
    "send_e_recv": on_graph(jg.send_e_recv, (EDGES, 4)),
    "edge_softmax": on_graph(jg.edge_softmax, (EDGES, 4)),
    "graph_attention": on_graph(jg.graph_attention, (NODES, 4, 2), (NODES, 4), (NODES, 4), dropout_rate=0.3),
    "graph_dot_attention": on_graph(jg.graph_dot_attention, *[(NODES, 4, 2)] * 3),
    "graph_attention_v2": on_graph(attention_v2, (NODES, 4, 2), (NODES, 4, 2), (EDGES, 4, 2), dropout_rate=0.3),
    "segment_mean": Op(
        lambda _, x, extra, implementation: jg.segment_mean(x, extra["shared"], 3, implementation=implementation),
        lambda rng: ((), normal(rng, EDGES, 4), extras(rng.integers(-1, 4, EDGES, np.int32))),
        split=1,
    ),
    "dynamic_conv": convolution(dynamic=True),
    "lightweight_conv": convolution(dynamic=False),
    "lightweight_conv packed": packed_convolution(basis=False),
    "dynamic_conv from a basis": packed_convolution(basis=True),
    "dropout": Op(
        lambda _, x, extra, implementation: jg.dropout(x, 0.3, extra["shared"], implementation=implementation),
        lambda rng: ((), normal(rng, STEPS, 8), extras(random_key(rng))),
        split=1,
    ),
}
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS.keys())

DATA = (None, 0, extras(None, 0))
SHARED = (0, None, extras(0, None))
BY_BATCH = P("data")


@pytest.fixture(autouse=True)
def _overlap_the_one_way_stack(request):
    if "in waves" in request.node.name:
        request.getfixturevalue("overlapping")


def examples(op, axes, count):
    """Arguments for `vmap(..., axes)`."""
    made = [op.make(np.random.default_rng(seed)) for seed in range(count)]

    def stack(axis, *parts):
        return parts[0] if axis is None else jax.tree.map(lambda *x: np.stack(x), *parts)

    return jax.tree.map(stack, axes, *made, is_leaf=lambda axis: axis is None)


def loss(outputs):
    return sum(jnp.sin(y + i).sum() for i, y in enumerate(jax.tree.leaves(outputs)))


def gradient(f):
    return jax.value_and_grad(lambda *arguments: loss(f(*arguments)), (0, 1))


def bound(op, implementation):
    return functools.partial(op.f, implementation=implementation)


def kernel_calls(f, *arguments):
    return re.findall(r'custom_call_target="jaxgrad_(\w*)', jax.jit(f).lower(*arguments).compile().as_text())


def scanned(f):
    def run(shared, data, extra):
        def body(total, example):
            return total + loss(f(shared, example[0], extras(extra["shared"], example[1]))), None

        return jax.lax.scan(body, 0.0, (data, extra["data"]))[0]

    return run


def mapped_pullback(f):
    def run(shared, data, extra):
        outputs, pullback = jax.vjp(lambda shared, data: f(shared, data, extra), shared, data)
        return jax.vmap(pullback)(jax.tree.map(lambda y: jnp.stack([jnp.cos(y), y, -y]), outputs)), pullback(outputs)

    return run


def penalised(f):
    return lambda *arguments: gradient(f)(*arguments)[1]


def hessian_vector_product(f):
    def run(shared, data, extra):
        return jax.jvp(lambda *x: penalised(f)(*x, extra), (shared, data), jax.tree.map(jnp.cos, (shared, data)))

    return run


def hessian(f):
    def along_two_scales(scales, shared, data, extra):
        return loss(
            f(jax.tree.map(lambda w: scales[0] * w, shared), jax.tree.map(lambda x: scales[1] * x, data), extra)
        )

    return functools.partial(jax.hessian(along_two_scales), jnp.ones(2))


def nested(f):
    """Each of two sets of shared arrays on each example, with the examples outermost and along a later axis."""

    def run(shared, data, extra):
        data = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), data)
        return jax.vmap(jax.vmap(gradient(f), SHARED), (None, -1, extras(None, 0)))(shared, data, extra)

    return run


# Name: (the axes that the arguments are stacked along, the transformation).
TRANSFORMATIONS = {
    "grad of vmap": (DATA, lambda f: gradient(jax.vmap(f, DATA))),
    "per-example gradients": (DATA, lambda f: jax.vmap(gradient(f), DATA)),
    "ensemble": (SHARED, lambda f: gradient(jax.vmap(f, SHARED))),
    "nested vmap": (0, nested),
    "vmap of a pullback": (None, mapped_pullback),
    "grad of scan of checkpoint": (DATA, lambda f: gradient(scanned(jax.checkpoint(f)))),
    "gradient penalty of vmap": (DATA, lambda f: gradient(penalised(jax.vmap(f, DATA)))),
    "hessian-vector product": (None, hessian_vector_product),
    "hessian": (None, hessian),
}


@every_op
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_on_one_device(op, name):
    axes, transform = TRANSFORMATIONS[name]
    arguments = examples(op, axes, 3)
    got, want = (
        jax.jit(transform(bound(op, implementation)))(*arguments) for implementation in ("kernel", "reference")
    )
    assert_close(got, want)


@every_op
def test_vmap_is_one_call_each_way_and_the_default_is_the_kernel(op):
    single = kernel_calls(gradient(bound(op, "kernel")), *examples(op, None, 1))
    mapped = kernel_calls(nested(bound(op, None)), *examples(op, 0, 3))
    assert len(mapped) == len(single) > 0


@pytest.mark.parametrize("name", ["lstm", "stacked", "scan"])
def test_grad_of_vmap_makes_no_weight_gradient_for_each_example(name):
    arguments = examples(OPS[name], DATA, 13)
    text = jax.jit(gradient(jax.vmap(bound(OPS[name], None), DATA))).lower(*arguments).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert not any(re.search(rf"-> tensor<13x(?!{STEPS}x)", line) for line in products)


@pytest.mark.parametrize("name", [name for name in OPS if not name.startswith("stacked")])
def test_a_profile_shows_the_op_by_name_both_ways(name):
    text = jax.jit(gradient(bound(OPS[name], None))).lower(*examples(OPS[name], None, 1)).compile().as_text()
    calls = [line for line in text.splitlines() if 'custom_call_target="jaxgrad_' in line]
    assert len(calls) > 1
    assert all(f"jaxgrad.{'Graph' if 'graph_sort' in line else name.split()[0]}" in line for line in calls)


@every_op
def test_with_strict_promotion_and_without_jit(op):
    f, arguments = gradient(bound(op, None)), examples(op, None, 1)
    want = jax.jit(f)(*arguments)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_close(jax.jit(f)(*arguments), want)
    if op in (OPS["egru"], OPS["graph_attention"]):  # those that take Python scalars
        with jax.disable_jit():
            assert_close(f(*arguments), want)


@every_op
def test_checkpoint_policies_see_the_residuals(op):
    policies, arguments = jax.checkpoint_policies, examples(op, None, 1)
    f = bound(op, "kernel")
    kept = gradient(jax.checkpoint(f, policy=policies.save_only_these_names(jg.RESIDUALS)))
    offload = policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=[jg.RESIDUALS],
        offload_src="device",
        offload_dst="pinned_host",
    )
    assert_close(jax.jit(gradient(jax.checkpoint(f, policy=offload)))(*arguments), jax.jit(gradient(f))(*arguments))
    # Dropout is cheaper to repeat than to keep.
    if op not in (OPS["dropout"], OPS["stacked"], OPS["stacked in waves"]):
        # A graph that is built inside the op is no residual, so a GPU sorts it again.
        calls = ([name for name in kernel_calls(g, *arguments) if name != "graph_sort"] for g in (kept, gradient(f)))
        with_policy, without = map(len, calls)
        assert with_policy == without


@every_op
def test_donation_export_and_other_platforms(op):
    arguments = examples(op, None, 1)
    want = jax.jit(gradient(bound(op, "kernel")))(*arguments)
    leaves, tree = jax.tree.flatten(arguments)

    def flat(*leaves):
        return jax.tree.leaves(gradient(bound(op, None))(*tree.unflatten(leaves)))

    exported = jax.export.export(jax.jit(flat), disabled_checks=jg.EXPORT_CHECKS)(*leaves)
    restored = jax.jit(jax.export.deserialize(exported.serialize()).call, donate_argnums=0)
    assert_close(restored(jnp.array(leaves[0]), *leaves[1:]), jax.tree.leaves(want))
    if op not in [OPS[name] for name in OPS if name.startswith("scan")]:  # whose rows ask for the kernel
        assert "@jaxgrad_" not in jax.jit(flat).trace(*leaves).lower(lowering_platforms=("tpu",)).as_text()


def mesh_of(shape, kind):
    names = ("data", "model")[: len(shape)]
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


def place(arguments, mesh, data_spec, extra_spec=BY_BATCH):
    return jax.device_put(
        arguments, jax.tree.map(functools.partial(NamedSharding, mesh), (P(), data_spec, extras(P(), extra_spec)))
    )


@every_op
@pytest.mark.cpu
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_gathers_nothing(op, kind):
    """With heads or features split too, where the op has them."""
    mesh = mesh_of((4,) if op.split is None else (2, 2), kind)
    spec = P("data") if op.split is None else P("data", *[None] * op.split, "model")
    with jax.set_mesh(mesh):
        shared, *rest = place(examples(op, DATA, BATCH), mesh, spec)
        arguments = (shared if op.split is None else jax.device_put(shared, P("model")), *rest)
        compiled = jax.jit(gradient(jax.vmap(bound(op, None), DATA))).lower(*arguments).compile()
    assert_like_one_device(op, compiled, arguments)


@every_op
@pytest.mark.cpu
def test_per_example_gradients_on_explicit_axes_with_weights_that_were_not_placed(op):
    shared, data, extra = arguments = examples(op, DATA, BATCH)
    f = jax.jit(jax.vmap(gradient(bound(op, None)), DATA))
    with jax.set_mesh(mesh_of((4,), AxisType.Explicit)):
        got = f(
            shared, jax.device_put(data, BY_BATCH), extras(extra["shared"], jax.device_put(extra["data"], BY_BATCH))
        )
    assert_close(got, f(*arguments))


def assert_like_one_device(op, compiled, arguments, may_gather=False):
    assert may_gather or not re.search("all-gather|all-to-all", compiled.as_text())
    assert 'custom_call_target="jaxgrad_' in compiled.as_text()
    want = jax.jit(gradient(jax.vmap(bound(op, "reference"), DATA)))(*jax.device_get(arguments))
    assert_close(compiled(*arguments), want)


@every_op
@pytest.mark.cpu
@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2)], ids=["manual", "partly manual"])
def test_shard_map_sums_the_gradients_of_what_is_replicated(op, mesh_shape):
    mesh = mesh_of(mesh_shape, AxisType.Auto)
    arguments = place(examples(op, DATA, BATCH), mesh, P("data"))
    specs = (P(), P("data"), extras(P(), P("data")))
    f = jax.shard_map(
        jax.vmap(jax.checkpoint(bound(op, None)), DATA),
        mesh=mesh,
        in_specs=specs,
        out_specs=P("data"),
        axis_names={"data"},
    )
    assert_like_one_device(op, jax.jit(gradient(f)).lower(*arguments).compile(), arguments)


@every_op
@pytest.mark.cpu
def test_a_split_of_time_or_of_rows_is_still_right(op):
    mesh = mesh_of((4,), AxisType.Auto)
    shared, data, extra = examples(op, DATA, 3)
    specs = jax.tree.map(lambda x: P(None, "data") if x.shape[1] % 4 == 0 else P(), data)
    arguments = place((shared, data, extra), mesh, specs, P())
    compiled = jax.jit(gradient(jax.vmap(bound(op, "kernel"), DATA))).lower(*arguments).compile()
    assert_like_one_device(op, compiled, arguments, may_gather=True)


@pytest.mark.cpu
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("implementation", ["kernel", "reference"])
def test_a_mask_does_not_depend_on_the_sharding(kind, implementation):
    """Without `vmap`, so that the batch has its own place in the mask."""
    rng, key, mesh = np.random.default_rng(0), jax.random.key(0), mesh_of((2, 2), kind)
    options = {"key": key, "implementation": implementation}

    def run(x, weights):
        return (
            jg.dropout(x, 0.5, **options),
            jg.dropout(x, 0.5, broadcast_dims=[1], **options),
            jg.dynamic_conv(x, weights, dropout_rate=0.5, **options),
        )

    arguments = normal(rng, 6, 10, 6), normal(rng, 6, 10, 2, 3)
    want = run(*arguments)
    for spec in (P("data", None, "model"), P(None, ("model",)), P(("data",), "model")):
        with jax.set_mesh(mesh):
            got = jax.jit(run)(*jax.device_put(arguments, NamedSharding(mesh, spec)))
        assert_identical(got[:2], want[:2])
        assert_close(got[2], want[2])


@pytest.mark.cpu
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_with_unsharded_options(kind):
    rng, mesh = np.random.default_rng(0), mesh_of((4,), kind)
    weights, lengths = rnn_weights(rng, "lstm", 4, 3, projected=2), np.arange(BATCH) % 6
    state, history = jg.LSTMState(normal(rng, 2), normal(rng, 3)), normal(rng, 2, 4)

    def run(weights, x):
        y = jg.lightweight_conv(x, weights.kernel[:2, :3], history=history, lengths=lengths)
        return jg.stacked(jg.lstm, y, [(weights, weights)], [(state, None)], lengths=lengths)

    x = normal(rng, BATCH, STEPS, 4)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(x, NamedSharding(mesh, BY_BATCH))
        compiled = jax.jit(gradient(run)).lower(weights, sharded).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(weights, sharded), jax.jit(gradient(run))(weights, x))
