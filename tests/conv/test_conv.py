import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    FLOATS,
    assert_close,
    assert_finite,
    assert_identical,
    assert_matches_reference,
    check_golden,
    golden_names,
    normal,
    pull_back,
)

import jaxgrad as jg
from jaxgrad._ffi.conv_call import gpu_plan

OPS = {"dynamic": jg.dynamic_conv, "lightweight": jg.lightweight_conv}
both = pytest.mark.parametrize("kind", OPS)


def arguments(kind, batch, steps, heads, depth, taps, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    weights = (*batch, steps, heads, taps) if kind == "dynamic" else (heads, taps)
    return normal(rng, *batch, steps, heads * depth, dtype=dtype), normal(rng, *weights, dtype=dtype)


@pytest.mark.parametrize(
    ("implementation", "dtype"), [("kernel", "float64"), ("kernel", "float32"), ("reference", "float64")]
)
@pytest.mark.parametrize("name", golden_names("conv"))
def test_golden(name, implementation, dtype):
    def run(meta, inputs):
        y = getattr(jg, meta["op"])(
            inputs["x"].swapaxes(0, 1),
            inputs["weight"].swapaxes(0, 1) if meta["op"] == "dynamic_conv" else inputs["weight"][:, 0],
            padding=meta["padding_l"],
            softmax=meta["weight_softmax"],
            renormalize=meta.get("renorm_padding", False),
            implementation=implementation,
        )
        return {"y": y.swapaxes(0, 1) + inputs.get("bias", inputs.get("conv_bias", 0))}

    check_golden(name, dtype, run)


@both
@pytest.mark.parametrize(
    ("taps", "steps", "heads", "depth", "dtype"),
    [
        (1, 9, 2, 16, "bfloat16"),
        (2, 131, 6, 1, "float32"),
        (4, 300, 8, 1, "bfloat16"),
        (7, 75, 5, 1, "float32"),
        (17, 261, 3, 80, "bfloat16"),
        (17, 5, 2, 7, "float64"),
        (31, 300, 2, 64, "float16"),
        (33, 20, 2, 32, "bfloat16"),
        (65, 140, 2, 36, "float32"),
        (255, 40, 1, 4, "float32"),
    ],
)
def test_widths(kind, taps, steps, heads, depth, dtype):
    with jax.enable_x64(dtype == "float64"):
        op = functools.partial(OPS[kind], padding="same" if steps % 2 else "causal")
        assert_matches_reference(op, arguments(kind, (2,), steps, heads, depth, taps, dtype), dtype)


@both
def test_a_filter_too_long_for_registers(kind):
    """Without a softmax, only the last few taps of a causal filter matter to a short sequence."""
    x, weights = arguments(kind, (2,), 4, 2, 4, 2500)
    got = pull_back(functools.partial(OPS[kind], softmax=False, implementation="kernel"), (x, weights))
    assert_close(
        got, pull_back(lambda x, w: OPS[kind](x, w[..., -4:], softmax=False, implementation="reference"), (x, weights))
    )


def assert_random_options_match(kind, seed, dtype, heads, depth, taps, extras=False):
    rng = np.random.default_rng(seed)
    batch, steps = tuple(rng.integers(1, 4, seed % 3)), int(rng.integers(1, 300))
    options = {"softmax": rng.random() < 0.8, "renormalize": rng.random() < 0.5, "key": jax.random.key(seed)}
    options |= {"lengths": rng.integers(-1, steps + 3, batch)} if rng.random() < 0.6 else {}
    options["dropout_rate"] = rng.choice([0, 0.3])
    arrays = dict(zip(("x", "weights"), arguments(kind, batch, steps, heads, depth, taps, dtype, seed), strict=True))
    if rng.random() < 0.5:
        options["history_lengths"] = rng.integers(0, taps + 1, batch)
        arrays["history"] = normal(rng, *batch, taps - 1, heads * depth, dtype=dtype)
    else:
        options["padding"] = int(rng.integers(taps))
    if extras:
        options |= {"activation": "silu" if rng.random() < 0.6 else None, "residual": rng.random() < 0.5}
        options |= {"resets": rng.random((*batch, steps)) < rng.choice([0.03, 0.4])} if rng.random() < 0.6 else {}
        arrays |= {"bias": normal(rng, heads * depth, dtype=dtype)} if rng.random() < 0.6 else {}
    if extras and kind == "dynamic" and rng.random() < 0.4:
        rank = int(rng.integers(1, 20))
        arrays["weights"] = normal(rng, *batch, steps, rank, dtype=dtype)
        arrays["basis"] = normal(rng, rank, heads, taps, dtype=dtype, scale=rank**-0.5)

    def op(arrays, *, implementation):
        return OPS[kind](**arrays, implementation=implementation, **options)

    with jax.enable_x64(dtype == "float64"):
        assert_matches_reference(op, (arrays,), dtype)


@both
@pytest.mark.parametrize("seed", range(12))
def test_random_options(kind, seed):
    rng = np.random.default_rng(100 + seed)
    depth = int(rng.choice([16, 48] if seed % 4 > 1 and seed < 8 else [1, 5, 8]))
    assert_random_options_match(kind, seed, FLOATS[seed % 4], int(rng.integers(1, 4)), depth, int(rng.integers(1, 20)))


@both
@pytest.mark.parametrize("seed", range(16))
def test_random_extras(kind, seed):
    rng = np.random.default_rng(200 + seed)
    heads, depth, taps = (
        int(rng.choice([1, 3, 21])),
        int(rng.choice([1, 1, 5, 16])),
        int(rng.choice([2, 3, 4, 4, 7, 18])),
    )
    assert_random_options_match(kind, seed, FLOATS[seed % 4], heads, depth, taps, extras=True)


# (type, heads, depth, taps). Sliding: every window and width, with whole and ragged warps. Banded: one slab and
# several, whole and not. Direct: with vectors and without.
SIZES = {
    ("sliding", "dynamic"): [("bfloat16", 5, 64, 3), ("float16", 9, 32, 4), ("bfloat16", 1, 256, 1),
                             ("bfloat16", 19, 16, 4), ("float16", 7, 8, 2), ("bfloat16", 37, 4, 4),
                             ("bfloat16", 67, 2, 2), ("bfloat16", 70, 1, 4), ("float16", 6, 1, 3),
                             ("bfloat16", 8, 1, 8), ("bfloat16", 3, 8, 5), ("float32", 11, 16, 2),
                             ("float32", 3, 128, 7), ("float32", 5, 8, 8), ("float32", 33, 4, 3),
                             ("float32", 9, 2, 6), ("float32", 41, 1, 4)],
    ("sliding", "lightweight"): [("bfloat16", 5, 64, 3), ("float16", 136, 1, 4), ("bfloat16", 10, 2, 7),
                                 ("float32", 3, 128, 8), ("float32", 33, 4, 1), ("float32", 1, 48, 5),
                                 ("float16", 2, 100, 7), ("float32", 8, 33, 2), ("bfloat16", 8, 50, 3)],
    ("banded", None): [("bfloat16", 3, 64, 31), ("float16", 2, 72, 9), ("float32", 3, 64, 33), ("float32", 2, 44, 17),
                       ("float32", 5, 8, 10), ("bfloat16", 2, 80, 65), ("float16", 3, 16, 34)],
    ("direct", None): [("bfloat16", 2, 260, 10), ("float32", 1, 257, 9), ("float32", 301, 1, 9), ("float64", 3, 3, 2),
                       ("float16", 5, 37, 3)],
}  # fmt: skip


def schedule_of(kind, dtype, heads, depth, taps):
    x = jax.ShapeDtypeStruct((1, heads * depth), dtype)
    return gpu_plan(x, heads, taps, dynamic=kind == "dynamic").schedule.name


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("schedule", "kind", "dtype", "sizes", "seed"),
    [
        (schedule, kind, dtype, sizes, seed)
        for (schedule, only), cases in SIZES.items()
        for kind in ([only] if only else OPS)
        for seed, (dtype, *sizes) in enumerate(case for case in cases for _ in range(3))
    ],
)
def test_each_schedule(schedule, kind, dtype, sizes, seed):
    assert schedule_of(kind, dtype, *sizes) == schedule
    assert_random_options_match(kind, seed, dtype, *sizes)
    assert_random_options_match(kind, seed, dtype, *sizes, extras=True)


@both
@pytest.mark.parametrize("renormalize", [False, True])
def test_chunks_shorter_than_the_filter(kind, renormalize):
    op = functools.partial(OPS[kind], renormalize=renormalize, implementation="kernel")

    def chunked(x, weights):
        history, pieces = jnp.zeros((2, 6, 8)), []
        for start, stop in ((0, 1), (1, 4), (4, 13), (13, 15)):
            own = weights[:, start:stop] if kind == "dynamic" else weights
            pieces.append(op(x[:, start:stop], own, history=history, history_lengths=start))
            history = jnp.concatenate([history, x[:, start:stop]], axis=1)[:, -6:]
        return jnp.concatenate(pieces, axis=1)

    inputs = arguments(kind, (2,), 15, 2, 4, 7)
    assert_close(pull_back(chunked, inputs), pull_back(op, inputs))


@both
@pytest.mark.parametrize(("dtype", "renormalize"), [("float32", True), ("bfloat16", False)])
@pytest.mark.parametrize("taps", [4, 9])
def test_padding_is_never_read(kind, dtype, renormalize, taps):
    lengths = np.array([3, 0, 40])
    x, weights = arguments(kind, (3,), 40, 2, 32, taps, dtype)
    dead, d_y = np.arange(40) >= lengths[:, None], x.copy()
    for array in (x, d_y, weights)[: 2 + (kind == "dynamic")]:
        array[dead] = np.nan
    op = functools.partial(OPS[kind], padding="same", lengths=lengths, renormalize=renormalize)
    y, gradients = got = assert_matches_reference(op, (x, weights), dtype, d_y)
    assert_finite(got)
    assert not any(np.asarray(a)[dead].any() for a in (y, *gradients) if a.ndim > 2)


@pytest.mark.parametrize(
    ("schedule", "dtype", "heads", "taps"),
    [
        ("sliding", "float32", 2, 3),
        ("sliding", "float32", 4, 3),
        ("sliding", "bfloat16", 2, 3),
        ("sliding", "float32", 32, 3),
        ("banded", "bfloat16", 2, 9),
        ("banded", "float32", 2, 9),
        ("direct", "float32", 2, 65),
    ],
)
def test_nan_stays_inside_its_window(schedule, dtype, heads, taps):
    x, weights = arguments("dynamic", (), 150, heads, 32 // heads, taps, dtype)
    assert schedule_of("dynamic", dtype, heads, 32 // heads, taps) == schedule
    d_y = x.copy()
    x[20, 3], d_y[130, 20] = np.nan, np.nan
    y, (d_x, _) = assert_matches_reference(jg.dynamic_conv, (x, weights), dtype, d_y)
    assert np.argwhere(jnp.isnan(y)).tolist() == [[20 + k, 3] for k in range(taps)]
    assert np.argwhere(jnp.isnan(d_x)).tolist() == [[131 - taps + k, 20] for k in range(taps)]


@pytest.mark.parametrize(("depth", "taps"), [(1, 9), (3, 9), (5, 9), (19, 9), (12, 3)])
def test_a_head_leaves_its_neighbours_alone(depth, taps):
    """The CPU's vectors and the GPU's idle lanes run past such heads. This many rows are shared among CPU threads."""
    x, weights = arguments("dynamic", (3,), 2000, 3, depth, taps)
    x[..., depth : 2 * depth], weights[..., 1, :] = np.nan, np.nan
    op = functools.partial(jg.dynamic_conv, padding="same", lengths=np.array([700, 0, 2000]))
    y, gradients = assert_matches_reference(op, (x, weights), "float32", x)
    assert_finite([array.reshape(3, 2000, 3, -1)[:, :, ::2] for array in (y, *gradients)])


@both
def test_the_mask_is_dropouts_own(kind):
    op, key = functools.partial(OPS[kind], implementation="kernel"), jax.random.key(7)
    inputs = arguments(kind, (3,), 10, 2, 4, 5)
    by_parts = pull_back(lambda x, w: op(x, jg.dropout(jax.nn.softmax(w), 0.4, key), softmax=False), inputs)
    assert_close(pull_back(functools.partial(op, dropout_rate=0.4, key=key), inputs), by_parts)


@both
@pytest.mark.parametrize(("batch", "steps", "depth"), [((0,), 4, 16), ((2,), 0, 16), ((2,), 4, 0)])
def test_empty_axes(kind, batch, steps, depth):
    _, (_, d_weights) = assert_matches_reference(
        OPS[kind], arguments(kind, batch, steps, 2, depth, 3, "bfloat16"), "bfloat16"
    )
    assert_identical(d_weights, np.zeros(d_weights.shape))


X, WEIGHTS = arguments("dynamic", (2,), 5, 2, 3, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": WEIGHTS[0, 0]}, r"dynamic_conv: weights needs shape \(..., time, heads, taps\), got \(2, 4\)"),
        ({"weights": WEIGHTS[:, :4]}, r"weights needs shape .* \(2, 5, 2, 4\)"),
        ({"x": X[..., :5]}, "heads that divide x's 5 channels"),
        ({"padding": 4}, "padding needs 'causal', 'same' or an integer from 0 to 3, got 4"),
        ({"history": X[:, :2]}, r"history needs shape .* \(2, 3, 6\)"),
        ({"history": X[:, :3], "padding": "same"}, "history needs causal padding"),
        ({"history": X[:, :3], "renormalize": True}, "history_lengths needs a value"),
        ({"dropout_rate": 0.1}, "key needs a PRNG key"),
        ({"activation": "relu"}, "activation needs one of None, 'silu', got 'relu'"),
        ({"bias": X[0, 0, :1]}, r"bias needs shape \(channels,\) = \(6,\), got \(1,\)"),
        ({"resets": X[:, :1, 0]}, r"resets needs shape \(..., time\) = \(2, 5\)"),
        ({"basis": WEIGHTS[0, 0]}, r"basis needs shape \(rank, heads, taps\), got \(2, 4\)"),
        ({"basis": WEIGHTS[0]}, r"weights needs shape \(..., time, rank\), with the basis's rank 5"),
        ({"basis": WEIGHTS[0, :4]}, r"weights needs shape \(..., time, rank\) = \(2, 5, 4\)"),
        ({"basis": np.ones((6, 4, 3)), "weights": X}, "basis needs .* heads that divide x's 6 channels"),
    ],
)
def test_errors(changes, message):
    with pytest.raises(ValueError, match=message):
        jg.dynamic_conv(**{"x": X, "weights": WEIGHTS} | changes)
