"""Every option and edge of the recurrent ops, kernel against reference and against what the option means."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    FLOATS,
    RNN_OPS,
    TOLERANCE,
    assert_close,
    assert_finite,
    assert_identical,
    assert_matches_reference,
    like,
    normal,
    pull_back,
    rnn_arguments,
    rnn_weights,
)

import jaxgrad as jg
from jaxgrad._ffi.library import HAS_CUDA

IMPLEMENTATIONS = ["kernel", "reference"]


@pytest.mark.parametrize("seed", range(20))
def test_random_options(seed):
    rng = np.random.default_rng(seed)
    cell = list(RNN_OPS)[seed % 5]
    batch = tuple(rng.integers(1, 6, rng.integers(0, 3)))
    steps, hidden = int(rng.integers(1, 12)), int(rng.integers(1, 70))
    # Rounding flips events and relu's slope, so those cells' 16-bit types have tests of their own.
    dtype = FLOATS[seed // 5 % (2 if cell in ("egru", "relu") else 4)]
    options = {
        "lengths": rng.integers(-1, steps + 3, batch),
        "resets": rng.random((*batch, steps)) < 0.3,
        "zoneout_mask": [0.9, rng.random((*batch, steps, hidden)) < 0.7, rng.random(hidden)][rng.integers(3)],
        "reverse": True,
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.6}
    x, weights, *rest = rnn_arguments(cell, batch, steps, hidden, dtype, int(rng.integers(1, 20)), seed=seed)
    weights = weights._replace(**{name: None for name in ("bias", "recurrent_bias") if rng.random() < 0.3})
    with jax.enable_x64(dtype == "float64"):
        rest = jax.tree.map(jnp.asarray, rest)
        assert_matches_reference(functools.partial(RNN_OPS[cell], **options), (x, weights, *rest), dtype)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("cell", "projected"), [("lstm", None), ("lstm", 3), ("gru", None), ("egru", None)])
def test_a_mask_with_lengths_and_resets_as_numbers(cell, projected, reverse):
    rng = np.random.default_rng(0)
    (mask, resets), lengths = rng.random((2, 40, 6)) < [[[0.5]], [[0.2]]], rng.integers(0, 9, 40)
    x, *rest = rnn_arguments(cell, (40,), 6, 5, projected=projected)
    op = functools.partial(RNN_OPS[cell], mask=2 * mask, resets=0.5 * resets, lengths=lengths, reverse=reverse)
    assert_finite(assert_matches_reference(op, (np.where(mask[..., None], x, np.nan), *rest)))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_masked_step_is_left_out_but_its_reset_cuts(reverse, implementation):
    x, weights, state = rnn_arguments("gru", (), 7, 4)
    op, mask = (
        functools.partial(jg.gru, reverse=reverse, implementation=implementation),
        np.array([0, 1, 1, 0, 1, 1, 0]),
    )
    y, final = op(x, weights, state, mask=mask, resets=np.arange(7) == 3)
    assert not y[mask == 0].any()
    assert_close((y[mask == 1], final), op(x[mask == 1], weights, state, resets=np.arange(4) == 2))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("zoneout", [None, np.linspace(0, 1, 3)])
def test_projection_with_every_option(reverse, zoneout):
    resets = np.zeros((5, 6), bool)
    resets[[0, 1, 1, 2], [0, 2, 5, 4]] = True
    op = functools.partial(jg.lstm, lengths=[6, 9, 4, 0, 1], resets=resets, reverse=reverse, zoneout_mask=zoneout)
    assert_matches_reference(op, rnn_arguments("lstm", (5,), 6, 7, projected=3))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("cell", "projected"), [("lstm", None), ("lstm", 3), ("gru", None), ("egru", None)])
def test_padding_is_never_read(cell, projected, reverse):
    lengths = np.array([3, 0])
    x, *rest = rnn_arguments(cell, (2,), 5, 6, projected=projected)
    dead = (np.arange(5) >= lengths[:, None])[..., None]
    mask = None if projected else np.where(dead, np.nan, 0.8)
    op = functools.partial(RNN_OPS[cell], lengths=lengths, reverse=reverse, zoneout_mask=mask)
    d_outputs, d_state = like(np.random.default_rng(0), jax.eval_shape(op, x, *rest))
    d_outputs = jax.tree.map(lambda d: np.where(dead, np.nan, d), d_outputs)

    got = assert_matches_reference(op, (np.where(dead, np.nan, x), *rest), cotangents=(d_outputs, d_state))

    assert_finite(got)
    (outputs, state), gradients = got
    assert not any(np.where(dead, y, 0).any() for y in jax.tree.leaves((outputs, gradients[0])))
    second = functools.partial(jax.tree.map, lambda a: a[1])
    assert_identical(second((state, gradients[-1])), second((rest[-1], d_state)))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_reverse_with_lengths_past_the_end(implementation):
    x, weights, state = rnn_arguments("lstm", (3,), 5, 4)

    def flipped(x, *rest):
        y, final = jg.lstm(x[:, ::-1], *rest, implementation=implementation)
        return y[:, ::-1], final

    op = functools.partial(jg.lstm, lengths=np.array([5, 6, 2**40]), reverse=True, implementation=implementation)
    assert_close(pull_back(op, (x, weights, state)), pull_back(flipped, (x, weights, state)))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("reverse", [False, True])
def test_nothing_crosses_a_reset(reverse, implementation):
    x, weights, state = rnn_arguments("lstm", (), 7, 4)
    clean, poisoned = (slice(0, 3), slice(3, 7)) if reverse else (slice(3, 7), slice(0, 3))
    x[poisoned] = np.nan
    op = functools.partial(jg.lstm, reverse=reverse, implementation=implementation)
    resets = np.arange(7) == 3

    def whole(x):
        y, final = op(x, weights, state, resets=resets)
        return y[clean], final

    got, (d_x,) = pull_back(whole, (x,))
    assert_close((got, (d_x[clean],)), pull_back(lambda x: op(x, weights), (x[clean],)))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_reset_at_step_0(implementation):
    x, weights, state = rnn_arguments("gru", (), 4, 4)
    op = functools.partial(jg.gru, x, weights, implementation=implementation)
    resets = np.arange(4) == 0
    assert_close(op(state, resets=resets), op())
    y, final = op(state, resets=resets, reverse=True)
    assert_close((y, final), (op(state, reverse=True)[0], np.zeros(4)))
    assert_identical(op(state, resets=resets, lengths=0, reverse=True)[1], state)


def test_an_infinite_input_saturates_the_gates():
    x, weights, _ = rnn_arguments("lstm", (2,), 4, 5)
    x[0, 1, 2] = np.inf
    got = jg.lstm(x, weights, implementation="kernel")
    assert_finite(got)
    assert_close(got, jg.lstm(x, weights, implementation="reference"))


@pytest.mark.parametrize("cell", ["lstm", "gru", "egru"])
@pytest.mark.parametrize(("batch", "steps", "features"), [((0,), 4, 3), ((2,), 0, 3), ((2,), 4, 0)])
def test_empty_axes(cell, batch, steps, features):
    op = functools.partial(RNN_OPS[cell], lengths=np.full(batch, 9), resets=np.zeros(steps, bool), reverse=True)
    assert_matches_reference(op, rnn_arguments(cell, batch, steps, 5, features=features))


@pytest.mark.parametrize(("batch", "steps"), [(1, 65_600), (65_600, 2)])
@pytest.mark.usefixtures("x64")
def test_past_65535(batch, steps):
    arguments = rnn_arguments("lstm", (batch,), steps, 3, features=2)
    op = functools.partial(jg.lstm, lengths=np.full(batch, 65_590))
    want = pull_back(functools.partial(op, implementation="reference"), jax.tree.map(np.float64, arguments))
    assert_close(pull_back(functools.partial(op, implementation="kernel"), arguments), want)


@pytest.mark.parametrize(("cell", "dtype"), [("lstm", "float32"), ("gru", "bfloat16"), ("egru", "float32")])
def test_chunks_give_what_one_call_gives(cell, dtype):
    op = functools.partial(RNN_OPS[cell], implementation="kernel")

    def chunked(x, *rest):
        *fixed, state = rest
        pieces = []
        for chunk in jnp.split(x, [1, 5], axis=1):
            y, state = op(chunk, *fixed, state)
            pieces.append(y)
        return jax.tree.map(lambda *y: jnp.concatenate(y, axis=1), *pieces), state

    arguments = rnn_arguments(cell, (3,), 9, 21, dtype)
    assert_close(pull_back(chunked, arguments), pull_back(op, arguments), TOLERANCE[dtype])


def test_state_types_and_broadcasting():
    x, weights, _ = rnn_arguments("lstm", (2, 3), 4, 5, "bfloat16")
    y, state = jg.lstm(x, weights, zoneout_mask=np.float32(0.5), implementation="kernel")
    assert (y.dtype, state.h.dtype, state.c.shape) == (jnp.bfloat16, jnp.float32, (2, 3, 5))
    learned = jg.LSTMState(jnp.ones(5, "float16"), jnp.ones((3, 5), "float32"))
    (y, state), _ = assert_matches_reference(jg.lstm, (x, weights, learned), "bfloat16")
    assert (y.dtype, state.h.dtype, state.h.shape) == (jnp.bfloat16, jnp.float16, (2, 3, 5))
    assert jg.lstm(x.astype("float32"), weights)[0].dtype == jnp.float32


def test_stacked_is_its_layers_with_dropout_between():
    rng, key = np.random.default_rng(0), jax.random.key(3)
    shapes = [(4, 5), (4, 5), (10, 6), (6, 3), (6, 2)]
    a, b, c, d, e = (rnn_weights(rng, "gru", *shape) for shape in shapes)
    options = {"lengths": np.array([6, 2, 0]), "resets": rng.random((3, 6)) < 0.3}

    def by_hand(x, layers):
        (a, b), c, (d, e) = layers
        op = functools.partial(jg.gru, implementation="reference", **options)
        (ahead, h_a), (back, h_b) = op(x, a), op(x, b, reverse=True)
        y, h_c = op(jg.dropout(jnp.concatenate([ahead, back], -1), 0.3, jax.random.fold_in(key, 1)), c)
        y = jg.dropout(y, 0.3, jax.random.fold_in(key, 2))
        (ahead, h_d), (back, h_e) = op(y, d), op(y, e, reverse=True)
        return jnp.concatenate([ahead, back], -1), [(h_a, h_b), h_c, (h_d, h_e)]

    op = functools.partial(jg.stacked, jg.gru, dropout_rate=0.3, key=key, implementation="kernel", **options)
    arguments = (normal(rng, 3, 6, 4), [(a, b), c, (d, e)])
    assert_close(pull_back(op, arguments), pull_back(by_hand, arguments))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("cell", "batch", "steps", "hidden"),
    [("lstm", 1, 9, 330), ("lstm", 1, 30, 170), ("gru", 2, 9, 420), ("egru", 1, 9, 420), ("tanh", 3, 9, 730)],
)
def test_threads_share_a_large_layer(cell, batch, steps, hidden):
    op = functools.partial(RNN_OPS[cell], lengths=np.array([steps - 1, steps, 2][:batch]))
    assert_matches_reference(op, rnn_arguments(cell, (batch,), steps, hidden))


def test_inference_writes_no_residuals():
    x, weights, _ = rnn_arguments("lstm", (3,), 7, 16)
    op = functools.partial(jg.lstm, weights=weights, implementation="kernel")
    saved = "1x3x7x1x80xf32"
    assert saved not in jax.jit(op).lower(x).as_text()
    assert saved in jax.jit(jax.grad(lambda x: op(x)[0].sum())).lower(x).as_text()


@pytest.mark.parametrize(
    ("platform", "cell", "batch", "hidden", "first_kernel_step"),
    [
        ("cpu", "lstm", 2, 20, 2),
        ("cpu", "lstm", 2, 256, 2),
        ("cpu", "gru", 100, 65, 2),
        ("cpu", "gru", 2, 65, 5),
        ("cpu", "gru", 100, 257, 5),
        ("cpu", "gru", 2, 257, 8),
        ("cpu", "egru", 2, 257, 1),
        ("cuda", "gru", 300, 1025, 2),
        ("cuda", "gru", 2, 1025, 3),
    ],
)
def test_inference_and_both_passes_of_a_short_default_call_agree(platform, cell, batch, hidden, first_kernel_step):
    if platform == "cuda" and not HAS_CUDA:
        pytest.skip("built without CUDA")

    def loss(*arguments):
        return jax.tree.leaves(RNN_OPS[cell](*arguments))[0].sum()

    def kernels(f, steps):
        traced = jax.jit(f).trace(*rnn_arguments(cell, (batch,), steps, hidden))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        return [f"@jaxgrad_rnn_{way}" in text for way in ("forward", "backward")]

    for steps in range(max(first_kernel_step - 1, 1), first_kernel_step + 1):
        assert kernels(loss, steps) == [steps == first_kernel_step, False]
        assert kernels(jax.grad(loss, 1), steps) == [steps == first_kernel_step] * 2


@pytest.mark.cpu
def test_a_short_default_call_does_not_repeat_its_forward_pass():
    def flops(implementation):
        step = jax.value_and_grad(lambda *arguments: jg.gru(*arguments, implementation=implementation)[0].sum(), 1)
        return jax.jit(step).lower(*rnn_arguments("gru", (2,), 3, 257)).compile().cost_analysis()["flops"]

    assert flops(None) <= 1.05 * flops("reference")


X, WEIGHTS, STATE = rnn_arguments("lstm", (2,), 3, 4)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, r"lstm: x needs shape \(..., time, input\), got \(5,\)"),
        ({"x": X[..., :3]}, ValueError, r"weights.kernel needs shape \(x's last axis, .* \(3, 16\), got \(5, 16\)"),
        ({"x": X.astype(np.complex64)}, TypeError, "x and weights.*complex64"),
        ({"weights": tuple(WEIGHTS)}, TypeError, "weights needs an RNNWeights"),
        ({"weights": WEIGHTS._replace(recurrent_kernel=np.ones((4, 12)))}, ValueError, "weights.recurrent_kernel"),
        ({"weights": WEIGHTS._replace(bias=np.ones(4))}, ValueError, r"weights.bias .* \(16,\), got \(4,\)"),
        ({"state": tuple(STATE)}, TypeError, r"state needs an LSTMState\(h, c\)"),
        ({"state": STATE._replace(c=np.ones((3, 4)))}, ValueError, r"state.c .* \(2, 4\).* got \(3, 4\)"),
        ({"lengths": np.ones(3, int)}, ValueError, "lengths needs shape"),
        ({"lengths": np.ones(2)}, TypeError, "lengths needs an integer type"),
        ({"mask": np.ones((2, 1))}, ValueError, "mask needs shape"),
        ({"resets": np.ones((3, 2), bool)}, ValueError, "resets needs shape"),
        ({"zoneout_mask": np.ones(5)}, ValueError, "zoneout_mask needs shape"),
        ({"implementation": "cudnn"}, ValueError, "implementation needs one of"),
    ],
)
def test_errors_name_the_argument(changes, error, message):
    with pytest.raises(error, match=message):
        jg.lstm(**{"x": X, "weights": WEIGHTS, "state": STATE} | changes)


def test_stacked_errors():
    with pytest.raises(ValueError, match="stacked: key needs a PRNG key"):
        jg.stacked(jg.lstm, X, [WEIGHTS, WEIGHTS], dropout_rate=0.1)
    with pytest.raises(ValueError, match="stacked: states needs a list"):
        jg.stacked(jg.lstm, X, [WEIGHTS, WEIGHTS], STATE)
    with pytest.raises(TypeError, match="stacked: cell needs"):
        jg.stacked(jg.egru, X, [WEIGHTS])
    with pytest.raises(ValueError, match="rnn: activation needs"):
        jg.rnn(X, WEIGHTS, activation="gelu")
