"""The whole training step of the example's language model, beside the same model on Flax's `nnx.RNN`."""

import time
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.harness import ON_GPU, Timer, milliseconds
from examples import language_model as example

VOCABULARY = 65


class FlaxStack(nnx.Module):
    def __init__(self, settings: example.Settings, rngs: nnx.Rngs) -> None:
        def cell() -> nnx.Module:
            return nnx.OptimizedLSTMCell(settings.hidden, settings.hidden, dtype=settings.dtype, rngs=rngs)

        self.layers = nnx.List([nnx.RNN(cell(), unroll=8) for _ in range(settings.depth)])
        self.dropout = nnx.Dropout(settings.dropout, rngs=rngs)

    def __call__(self, x: jax.Array, state: None) -> tuple[jax.Array, None]:
        for i, layer in enumerate(self.layers):
            x = layer(self.dropout(x) if i else x, initial_carry=(jnp.zeros_like(x[:, 0]),) * 2)
        return x, state


def measure(on_flax: bool) -> tuple[float, float]:
    """Seconds to trace and compile, and milliseconds a step."""
    settings = example.ON_GPU if ON_GPU else example.ON_CPU

    @nnx.jit
    def build() -> Any:
        model = example.LanguageModel("lstm", VOCABULARY, settings, None, nnx.Rngs(0))
        if on_flax:
            model.body = FlaxStack(settings, nnx.Rngs(0))
        return model

    steps, carry = example.training_steps(build(), settings)
    tokens = jax.random.randint(jax.random.key(0), (100_000,), 0, VOCABULARY)
    start = time.perf_counter()
    compiled = steps.lower(carry, tokens, 0).compile()
    seconds = time.perf_counter() - start

    def step() -> jax.Array:
        nonlocal carry
        carry, loss = compiled(carry, tokens, 0)
        return loss

    return seconds, milliseconds(Timer(step))[0] / example.STEPS_A_CALL


if __name__ == "__main__":
    print(jax.devices()[0].device_kind)
    # jaxgrad goes first, so that any tuning which the two share counts against it.
    for name in ("jaxgrad", "nnx.RNN"):
        print("{}: compiles in {:.1f} s, {:.2f} ms a step".format(name, *measure(name == "nnx.RNN")))
