"""Random inputs, golden files, and comparisons of values and gradients."""

import functools
import importlib
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad as jg
from jaxgrad._ffi.devices import gpu_limits
from jaxgrad._ffi.library import native
from jaxgrad._ffi.rnn import force_schedule

GOLDEN = Path(__file__).parent / "golden"
GATES = {"lstm": 4, "gru": 3, "egru": 3, "tanh": 1, "relu": 1}
FLOATS = ["float64", "float32", "bfloat16", "float16"]
# Of max|got - want| / max(1, max|want|). The 16-bit ones are four units in the last place of the largest value.
TOLERANCE = {"float64": 1e-10, "float32": 2e-5, "bfloat16": 4 * 2.0**-7, "float16": 4 * 2.0**-10}
TOLERANCE["tf32"] = TOLERANCE["float16"]
H100 = native.DeviceLimits(132, 227 << 10, [0, 132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7], True)


class NeedsFlax:
    """A module that skips the tests which use it if Flax cannot be imported, as happens when Flax lags behind jax."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        pytest.importorskip("flax.nnx", exc_type=ImportError)
        return getattr(importlib.import_module(self._name), attribute)


linen, nnx = NeedsFlax("flax.linen"), NeedsFlax("flax.nnx")


def golden_names(family):
    return sorted(path.stem for path in GOLDEN.glob(f"{family}_*.npz"))


def load_golden(name, dtype):
    """The metadata, and the inputs, outputs, cotangents and gradients as dictionaries."""
    case = np.load(GOLDEN / f"{name}.npz", allow_pickle=False)

    def part(prefix, cast):
        arrays = {key.removeprefix(prefix): case[key] for key in case if key.startswith(prefix)}
        return {key: x.astype(dtype) if cast and x.dtype.kind == "f" else x for key, x in arrays.items()}

    return (
        json.loads(str(case["meta"])),
        part("in.", True),
        part("out.", False),
        part("cot.", True),
        part("grad.", False),
    )


def check_golden(name, dtype, run):
    """`run(meta, inputs)` gives a dictionary of outputs. Returns them, after checking them and all gradients."""
    with jax.enable_x64(dtype == "float64"):
        meta, inputs, outputs, cotangents, gradients = load_golden(name, dtype)
        varied = {key: inputs[key] for key in gradients}
        got = pull_back(lambda varied: run(meta, inputs | varied), (varied,), cotangents)
        assert all(y.dtype == dtype for y in jax.tree.leaves(got))
        assert_close(got, (outputs, (gradients,)), TOLERANCE[dtype])
    return got[0], outputs


def assert_close(got, want, tolerance=TOLERANCE["float32"]):
    """NaN and infinity must be in the same places."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a).astype(np.float64), np.asarray(b).astype(np.float64)
        assert a.shape == b.shape, jax.tree_util.keystr(path)
        finite = np.isfinite(b)
        np.testing.assert_array_equal(a[~finite], b[~finite], err_msg=jax.tree_util.keystr(path))
        error = np.abs(a[finite] - b[finite]).max(initial=0) / np.abs(b[finite]).max(initial=1)
        assert error <= tolerance, f"{jax.tree_util.keystr(path)}: error {error:.3g} is over {tolerance:.3g}"


def assert_identical(got, want):
    assert_close(got, want, 0)


def assert_finite(tree):
    assert all(np.isfinite(np.asarray(x).astype(np.float64)).all() for x in jax.tree.leaves(tree))


def normal(rng, *shape, dtype="float32", scale=1.0):
    return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))


def like(rng, tree):
    return jax.tree.map(lambda x: normal(rng, *x.shape, dtype=x.dtype), tree)


def pull_back(f, arguments, cotangents=None):
    """`(outputs, gradients)`. The default cotangents depend on the outputs' shapes alone, and are exact in any type."""
    if cotangents is None:
        rng = np.random.default_rng(1)
        cotangents = jax.tree.map(
            lambda y: rng.integers(-16, 17, y.shape, np.int8) / np.float32(8), jax.eval_shape(f, *arguments)
        )

    @jax.jit
    def run(arguments, cotangents):
        outputs, pullback = jax.vjp(f, *arguments)
        return outputs, pullback(jax.tree.map(lambda y, dy: dy.astype(y.dtype), outputs, cotangents))

    return run(arguments, cotangents)


def assert_matches_reference(f, arguments, dtype="float32", cotangents=None):
    """Compares `f(*arguments, implementation=...)`, and its gradients, with the reference in at least float32."""
    got = pull_back(functools.partial(f, implementation="kernel"), arguments, cotangents)
    assert jax.tree.map(lambda x: x.dtype, got[1]) == jax.tree.map(lambda x: x.dtype, tuple(arguments))
    widened = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, "float32")), tuple(arguments))
    with jax.default_matmul_precision("highest"):
        want = pull_back(functools.partial(f, implementation="reference"), widened, cotangents)
    assert_close(got, want, TOLERANCE[dtype])
    return got


def rnn_weights(rng, cell, features, hidden, dtype="float32", projected=None):
    width, fed_back = GATES[cell] * hidden, projected or hidden
    return jg.RNNWeights(
        normal(rng, features, width, dtype=dtype, scale=max(features, 1) ** -0.5),
        normal(rng, fed_back, width, dtype=dtype, scale=0.7 * fed_back**-0.5),
        normal(rng, width, dtype=dtype, scale=0.3),
        normal(rng, width, dtype=dtype, scale=0.3),
        normal(rng, hidden, projected, dtype=dtype, scale=hidden**-0.5) if projected else None,
    )


def rnn_arguments(cell, batch, steps, hidden, dtype="float32", features=5, projected=None, seed=0):
    """The positional arguments of `RNN_OPS[cell]`."""
    rng = np.random.default_rng(seed)
    x = normal(rng, *batch, steps, features, dtype=dtype)
    weights = rnn_weights(rng, cell, features, hidden, dtype, projected)

    def part(width=hidden):
        return normal(rng, *batch, width, dtype=jnp.promote_types(dtype, "float32"), scale=0.5)

    if cell == "egru":
        return x, weights, rng.uniform(0.1, 0.5, hidden).astype(x.dtype), jg.EGRUState(part(), part(), part())
    return x, weights, jg.LSTMState(part(projected or hidden), part()) if cell == "lstm" else part()


RNN_OPS = {
    "lstm": jg.lstm,
    "gru": jg.gru,
    "tanh": jg.rnn,
    "relu": functools.partial(jg.rnn, activation="relu"),
    "egru": jg.egru,
}


def forced(schedule):
    if schedule == "cluster" and not any(gpu_limits()[0].clusters):
        pytest.skip("this GPU has no clusters")
    return force_schedule(schedule)
