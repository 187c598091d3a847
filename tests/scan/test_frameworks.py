"""Stock models through `fuse_scans`, as they stand."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compare import SCHEDULES, assert_compiles_for_cuda, assert_like_lax_scan
from helpers import NeedsFlax, assert_close, forced, like, linen, nnx, normal

import jaxgrad as jg

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X, LENGTHS, HIDDEN = normal(RNG, 3, 7, 5), np.array([7, 2, 5]), 19


@pytest.fixture
def _schedule(request):
    with forced(request.param):
        yield


def in_schedules(*names):
    chosen = pytest.mark.parametrize(
        "_schedule", ["any", *(pytest.param(name, marks=pytest.mark.gpu) for name in names)], indirect=True
    )
    return lambda test: chosen(pytest.mark.usefixtures("_schedule")(test))


def check(apply, params, *inputs):
    """With random biases and gains too."""
    params = jax.tree.map(lambda x: x / 3, like(np.random.default_rng(1), params))

    def run(*arguments, implementation):
        return jg.fuse_scans(apply, implementation=implementation)(*arguments)

    report = jg.explain_scans(apply, params, *inputs)
    assert report
    assert all(entry.fused for entry in report), str(report)
    assert_like_lax_scan(run, (params, *inputs))
    assert_compiles_for_cuda(functools.partial(run, implementation="kernel"), (params, *inputs))


def check_linen(model, **options):
    check(
        functools.partial(model.apply, **options), jax.eval_shape(functools.partial(model.init, **options), KEY, X), X
    )


def check_nnx(model, **options):
    structure, params, rest = nnx.split(model, nnx.Param, ...)
    check(lambda params, x: nnx.merge(structure, params, rest, copy=True)(x, **options), nnx.to_pure_dict(params), X)


@pytest.mark.parametrize("name", ["LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell", "MGUCell"])
def test_linen(name):
    check_linen(linen.RNN(getattr(linen, name)(HIDDEN), return_carry=True), seq_lengths=LENGTHS)


def test_linen_in_both_directions():
    both = linen.Bidirectional(linen.RNN(linen.OptimizedLSTMCell(HIDDEN)), linen.RNN(linen.GRUCell(HIDDEN)))
    check_linen(both, seq_lengths=LENGTHS)


@pytest.mark.parametrize("name", ["LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell"])
def test_nnx(name):
    check_nnx(nnx.RNN(getattr(nnx, name)(5, HIDDEN, rngs=nnx.Rngs(0)), return_carry=True), seq_lengths=LENGTHS)


def test_nnx_in_both_directions():
    ahead, back = (nnx.RNN(kind(5, HIDDEN, rngs=nnx.Rngs(0))) for kind in (nnx.GRUCell, nnx.LSTMCell))
    check_nnx(nnx.Bidirectional(ahead, back), seq_lengths=LENGTHS)


def test_nnx_state_is_carried():
    class Model(nnx.Module):
        def __init__(self):
            self.rnn = nnx.RNN(nnx.GRUCell(5, HIDDEN, rngs=nnx.Rngs(0)))
            self.norm, self.dropout = nnx.BatchNorm(HIDDEN, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1))

        def __call__(self, x, label="unused"):
            return self.dropout(self.norm(self.rnn(x)))

    def loss(model, x, label):
        return model(x, label).sum()

    fuse = functools.partial(NeedsFlax("jaxgrad.nnx").fuse_scans, implementation="kernel")
    fused, plain = Model(), Model()
    assert [entry.fused for entry in jg.explain_scans(fused, X)] == [True]
    assert_close(fuse(fused)(X, label="text"), plain(X))
    assert_close(fuse(fused.__call__)(X), plain(X))
    assert_close(
        nnx.jit(nnx.grad(fuse(loss)), static_argnums=2)(fused, X, "text"), nnx.grad(loss)(plain, X, "text"), 1e-4
    )
    assert_close(
        nnx.state(fused, nnx.Any(nnx.BatchStat, nnx.RngCount)), nnx.state(plain, nnx.Any(nnx.BatchStat, nnx.RngCount))
    )


def test_a_linen_policy_with_resets_under_vmap_over_seeds():
    class Policy(linen.Module):
        @functools.partial(linen.scan, variable_broadcast="params", split_rngs={"params": False})
        @linen.compact
        def __call__(self, h, inputs):
            x, done = inputs
            return linen.GRUCell(HIDDEN)(jnp.where(done[:, None], jnp.zeros_like(h), h), x)

    h, done = normal(RNG, 2, 7, HIDDEN), RNG.random((2, 3, 7)) < 0.3
    params = jax.eval_shape(jax.vmap(lambda key: Policy().init(key, h[0], (X, done[0]))), jax.random.split(KEY))
    check(lambda params, h, x: jax.vmap(Policy().apply)(params, h, (jnp.stack([x, -x]), done)), params, h, X)


@in_schedules(*SCHEDULES)
def test_a_linen_cell_with_layer_norms_and_dropout():
    class Cell(linen.Module):
        @functools.partial(linen.scan, variable_broadcast="params", split_rngs={"params": False, "dropout": True})
        @linen.compact
        def __call__(self, carry, x):
            h, c = carry
            gates = linen.LayerNorm()(linen.Dense(4 * HIDDEN)(x)) + linen.LayerNorm()(linen.Dense(4 * HIDDEN)(h))
            i, f, g, o = jnp.split(gates, 4, -1)
            c = linen.sigmoid(f) * c + linen.sigmoid(i) * linen.Dropout(0.2, deterministic=False)(jnp.tanh(g))
            h = linen.sigmoid(o) * jnp.tanh(linen.LayerNorm()(c))
            return (h, c), h

    carry = normal(RNG, 7, HIDDEN), normal(RNG, 7, HIDDEN)
    check(functools.partial(Cell().apply, rngs={"dropout": KEY}), jax.eval_shape(Cell().init, KEY, carry, X), carry, X)


@in_schedules(*SCHEDULES)
def test_an_nnx_cell_with_an_rms_norm():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.dense, self.norm = nnx.Linear(5 + HIDDEN, 2 * HIDDEN, rngs=rngs), nnx.RMSNorm(2 * HIDDEN, rngs=rngs)

        def step(self, h, x):
            z, n = jnp.split(self.norm(self.dense(jnp.concatenate([x, h], -1))), 2, -1)
            return (nnx.sigmoid(z) * h + jnp.tanh(n),) * 2

        def __call__(self, x):
            return nnx.scan(Model.step, in_axes=(None, nnx.Carry, 1), out_axes=(nnx.Carry, 1))(
                self, jnp.ones((3, HIDDEN)), x
            )

    check_nnx(Model(nnx.Rngs(0)))


class EquinoxModel(eqx.Module):
    cell: eqx.Module
    norm: eqx.Module

    def __call__(self, xs):
        is_lstm, zeros = isinstance(self.cell, eqx.nn.LSTMCell), jnp.zeros(HIDDEN)

        def step(state, x):
            state = self.cell(x, state)
            return ((self.norm(state[0]), state[1]), state[0]) if is_lstm else (self.norm(state), state)

        return jax.lax.scan(step, (zeros, zeros) if is_lstm else zeros, xs)


@in_schedules(*SCHEDULES)
@pytest.mark.parametrize("kind", [eqx.nn.LSTMCell, eqx.nn.GRUCell])
@pytest.mark.parametrize("norm", [eqx.nn.Identity, eqx.nn.LayerNorm])
def test_equinox_under_vmap(kind, norm):
    params, rest = eqx.partition(EquinoxModel(kind(5, HIDDEN, key=KEY), norm(HIDDEN)), eqx.is_array)
    check(lambda params, x: jax.vmap(eqx.combine(params, rest))(x), params, X)
    model = eqx.combine(params, rest)
    assert_close(jax.vmap(jg.fuse_scans(model, implementation="kernel"))(X), jax.vmap(model)(X))


@in_schedules("block", *SCHEDULES)
@pytest.mark.parametrize("name", ["LSTM", "GRU", "VanillaRNN"])
def test_haiku(name):
    hk = pytest.importorskip("haiku", exc_type=ImportError)
    resets = RNG.random((3, 7)) < 0.3

    @hk.without_apply_rng
    @hk.transform
    def model(x):
        core = hk.ResetCore(getattr(hk, name)(HIDDEN))
        return hk.dynamic_unroll(core, (x, resets), core.initial_state(3), time_major=False)

    check(model.apply, jax.eval_shape(model.init, KEY, X), X)


def test_a_haiku_stack_with_skip_connections():
    hk = pytest.importorskip("haiku", exc_type=ImportError)

    @hk.without_apply_rng
    @hk.transform
    def model(x):
        core = hk.deep_rnn_with_skip_connections([hk.LSTM(HIDDEN), hk.GRU(7), hk.LSTM(HIDDEN)])
        return hk.dynamic_unroll(core, x, core.initial_state(3), time_major=False)

    check(model.apply, jax.eval_shape(model.init, KEY, X), X)


@pytest.mark.parametrize(("name", "options"), [("LSTM", {}), ("GRU", {}), ("GRU", {"reset_after": False})])
@pytest.mark.parametrize("masked", [False, True])
def test_keras(name, options, masked):
    layer = getattr(pytest.importorskip("keras").layers, name)(
        HIDDEN, return_sequences=True, use_cudnn=False, **options
    )
    layer.build(X.shape)
    mask, fixed = jnp.arange(7) < LENGTHS[:, None] if masked else None, [x.value for x in layer.non_trainable_variables]
    check(
        lambda params, x: layer.stateless_call(params, fixed, x, mask=mask)[0],
        [x.value for x in layer.trainable_variables],
        X,
    )
