import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FLOATS, assert_identical, assert_matches_reference, normal, pull_back

import jaxgrad as jg
from jaxgrad.reference import dropout as reference

KEY = jax.random.key(42)
dropout = functools.partial(jg.dropout, implementation="kernel")


def kept(shape, rate, key=KEY, **options):
    return np.asarray(dropout(jnp.ones(shape), rate, key, **options) != 0)


def test_the_generator_is_philox():
    """The known answers of Random123, for all-zero and all-one inputs."""
    for word, want in (
        (0, [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
        (2**32 - 1, [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662]),
    ):
        words = jnp.full(4, np.uint32(word))
        assert [int(x) for x in reference.philox(words[:2], tuple(words))] == want


def test_positions_carry_past_32_bits():
    low, high = reference.positions((3, 5), (2**33 + 7, 2**31 + 1))
    want = np.arange(3)[:, None] * (2**33 + 7) + np.arange(5) * (2**31 + 1)
    np.testing.assert_array_equal(np.asarray(high).astype(int) << 32 | np.asarray(low), want)


@pytest.mark.parametrize(
    ("shape", "shared", "dtype"),
    [
        ((), (), "float32"),
        ((0, 3), (), "float32"),
        ((1031,), (), "bfloat16"),
        ((7, 33, 5), (), "float64"),
        ((4, 9, 24), (1,), "float16"),
        ((5, 6, 17), (-1,), "bfloat16"),
        ((3, 4, 5, 11), (0, 2), "float32"),
    ],
)
def test_matches_the_reference(shape, shared, dtype):
    x = np.asarray(normal(np.random.default_rng(0), *shape, dtype=dtype))
    with jax.enable_x64(dtype == "float64"):
        y, _ = assert_matches_reference(
            functools.partial(jg.dropout, rate=0.3, key=KEY, broadcast_dims=shared), (x,), dtype
        )
    # The mask in another type, from the reference on the CPU.
    with jax.default_device(jax.devices("cpu")[0]):
        mask = (
            jg.dropout(jnp.ones(shape), 0.3, jax.random.key(42), broadcast_dims=shared, implementation="reference") != 0
        )
    np.testing.assert_array_equal(np.asarray(y) != 0, mask)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.usefixtures("x64")
def test_rates_0_and_1_are_exact(dtype):
    x = jnp.array([1.1, -3, np.nan, np.inf] * 5, dtype)
    assert dropout(x, 0) is x
    assert dropout(x, 0.5, deterministic=True) is x
    traced = jax.jit(lambda rate: dropout(x, rate, KEY))
    assert_identical((traced(0.0), traced(1.0), dropout(x, 1, KEY)), (x, np.zeros(20), np.zeros(20)))


@pytest.mark.parametrize("rate", [1e-5, 0.001, 0.1, 0.5, 0.999])
def test_no_bias(rate):
    y = np.asarray(dropout(jnp.ones(1 << 22), rate, KEY), np.float64)
    assert abs(y.mean() - 1) < 4 * np.sqrt(rate / (1 - rate) / y.size)
    assert abs((y == 0).mean() - rate) < 4 * np.sqrt(rate * (1 - rate) / y.size)


def test_no_correlation_along_axes_or_between_keys():
    shape = (64, 128, 128)
    signs = 2.0 * kept(shape, 0.5) - 1
    others = [np.roll(signs, shift, axis) for axis in range(3) for shift in (1, 2, 3, 4, 8, 32)]
    keys = [jax.random.key(43), jax.random.fold_in(KEY, 0), *jax.random.split(KEY), jax.random.key(42, impl="rbg")]
    others += [2.0 * kept(shape, 0.5, key) - 1 for key in keys]
    # A shift by half an axis pairs each element up twice.
    assert max(abs((signs * other).mean()) for other in others) < 4 * np.sqrt(2 / signs.size)
    for axis in range(3):
        sums = signs.sum(axis) / np.sqrt(shape[axis])
        assert abs(sums.var() - 1) < 4 * np.sqrt(2 / sums.size)


def test_raw_and_typed_keys_agree():
    np.testing.assert_array_equal(kept(99, 0.5, jax.random.PRNGKey(42)), kept(99, 0.5))
    wide = [jax.random.key(seed, impl="rbg") for seed in (1, 2)]
    np.testing.assert_array_equal(kept(99, 0.5, jax.random.key_data(wide[0])), kept(99, 0.5, wide[0]))
    assert (kept(99, 0.5, wide[0]) != kept(99, 0.5, wide[1])).any()


def test_the_backward_pass_makes_the_mask_again():
    x, op = jnp.ones((50, 40)), functools.partial(dropout, rate=0.5, key=KEY)
    y, pullback = jax.vjp(op, x)
    assert sum(leaf.size for leaf in jax.tree.leaves(pullback)) <= 4
    assert_identical((pullback(x), pull_back(jax.checkpoint(op), (x,), x)), ((y,), (y, (y,))))


def test_errors():
    x = jnp.ones((2, 3))
    with pytest.raises(ValueError, match=r"dropout: rate needs a value in \[0, 1\], got 1.5"):
        dropout(x, 1.5, KEY)
    with pytest.raises(ValueError, match="dropout: key needs a PRNG key"):
        dropout(x, 0.5)
    with pytest.raises(ValueError, match="key needs shape"):
        dropout(x, 0.5, jax.random.split(KEY))
    with pytest.raises(ValueError, match="broadcast_dims needs axes of x"):
        dropout(x, 0.5, KEY, broadcast_dims=(2,))
    with pytest.raises(TypeError, match="x needs float32"):
        dropout(x.astype(int), 0.5, KEY)
