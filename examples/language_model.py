"""Trains a character-level language model, then prints its validation loss and a sample of its text."""

import argparse
import dataclasses
import functools
import gzip
import time
import unicodedata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

import jaxgrad as jg
import jaxgrad.nnx as layers

SHAKESPEARE = Path(__file__).parent / "data" / "tinyshakespeare.txt.gz"
RECURRENT = {"lstm": layers.LSTM, "gru": layers.GRU, "rnn": layers.RNN, "egru": layers.EGRU}
STEPS_A_CALL = 10
ACTIVITY_PENALTY = 0.2
SHORTEST_TEXT = 200


@dataclasses.dataclass(frozen=True)
class Settings:
    hidden: int
    depth: int
    batch: int
    length: int
    steps: int
    dropout: float
    learning_rate: float
    dtype: str


ON_GPU = Settings(
    hidden=512, depth=2, batch=64, length=256, steps=3000, dropout=0.4, learning_rate=3e-3, dtype="bfloat16"
)
ON_CPU = Settings(
    hidden=192, depth=1, batch=32, length=64, steps=1200, dropout=0.0, learning_rate=1e-2, dtype="float32"
)


class ConvolutionBlock(nnx.Module):
    """A gated projection, a dynamic convolution and a projection back, around a residual."""

    def __init__(self, width: int, taps: int, dropout: float, *, dtype: str, rngs: nnx.Rngs, **options: Any) -> None:
        self.norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
        self.expand = nnx.Linear(width, 2 * width, dtype=dtype, rngs=rngs)
        self.convolve = layers.DynamicConv(width, taps, np.gcd(width, 8).item(), dtype=dtype, rngs=rngs, **options)
        self.project = nnx.Linear(width, width, dtype=dtype, rngs=rngs)
        self.dropout = layers.Dropout(dropout, rngs=rngs, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.dropout(self.project(self.convolve(nnx.glu(self.expand(self.norm(x))))))


class ConvolutionStack(nnx.Module):
    """Called as the recurrent layers are. Its state is in the convolutions' caches."""

    def __init__(self, settings: Settings, **options: Any) -> None:
        widths = [3, 7, 15, 31][: 2 * settings.depth]
        self.blocks = nnx.List(
            [ConvolutionBlock(settings.hidden, taps, settings.dropout / 2, **options) for taps in widths]
        )

    def init_state(self, batch_shape: tuple[int, ...]) -> None:
        for block in self.blocks:
            block.convolve.init_cache((*batch_shape, 1, block.project.in_features))
            block.convolve.decode = True

    def __call__(self, x: jax.Array, state: None) -> tuple[jax.Array, None]:
        for block in self.blocks:
            x = block(x)
        return x, state


def slstm_step(recurrent: jax.Array, state: Any, inputs: jax.Array) -> tuple[Any, jax.Array]:
    """The sLSTM of Beck et al. (2024): exponential gates, which the running maximum `m` keeps in range."""
    h, c, n, m = state  # each [batch, heads, width]
    gates = inputs + jnp.einsum("bnh,nhk->bnk", h.astype(inputs.dtype), recurrent)
    i, f, z, o = jnp.split(gates.astype(h.dtype), 4, -1)
    kept = jax.nn.log_sigmoid(f) + m
    m = jnp.maximum(kept, i)
    i, f = jnp.exp(i - m), jnp.exp(kept - m)
    c, n = f * c + i * jnp.tanh(z), f * n + i
    h = jax.nn.sigmoid(o) * c / n
    return (h, c, n, m), h.astype(inputs.dtype)


class SLSTM(nnx.Module):
    """A cell that jaxgrad does not have. `jg.scan` compiles the step above."""

    def __init__(self, settings: Settings, implementation: Any, *, dtype: str, rngs: nnx.Rngs) -> None:
        hidden, heads, self.implementation = settings.hidden, np.gcd(settings.hidden, 4).item(), implementation
        self.inputs = nnx.List([nnx.Linear(hidden, 4 * hidden, dtype=dtype, rngs=rngs) for _ in range(settings.depth)])
        self.recurrent = nnx.Param(jnp.zeros((settings.depth, heads, hidden // heads, 4 * hidden // heads)))
        self.dropout = layers.Dropout(settings.dropout, implementation=implementation, rngs=rngs)

    def init_state(self, batch_shape: tuple[int, ...]) -> list[Any]:
        zeros = jnp.zeros((*batch_shape, *self.recurrent.shape[1:3]), jnp.float32)
        return [(zeros, zeros, zeros + 1, zeros)] * len(self.inputs)

    def __call__(self, x: jax.Array, states: Any) -> tuple[jax.Array, Any]:
        states, x = list(states or self.init_state(x.shape[:1])), x.swapaxes(0, 1)
        for i, project in enumerate(self.inputs):
            inputs = project(self.dropout(x) if i else x).reshape(*x.shape[:2], self.recurrent.shape[1], -1)
            step = functools.partial(slstm_step, self.recurrent[i].astype(inputs.dtype))
            states[i], y = jg.scan(step, states[i], inputs, implementation=self.implementation)
            x = y.reshape(x.shape)
        return x.swapaxes(0, 1), states


class LanguageModel(nnx.Module):
    def __init__(self, cell: str, vocabulary: int, settings: Settings, implementation: Any, rngs: nnx.Rngs) -> None:
        hidden, options = settings.hidden, {"dtype": settings.dtype, "rngs": rngs}
        self.embed = nnx.Embed(vocabulary, hidden, embedding_init=nnx.initializers.normal(1), **options)
        if cell in RECURRENT:
            stack = {"num_layers": settings.depth, "dropout_rate": settings.dropout}
            self.body: Any = RECURRENT[cell](hidden, hidden, implementation=implementation, **stack, **options)
        else:
            self.body = (SLSTM if cell == "slstm" else ConvolutionStack)(
                settings, implementation=implementation, **options
            )
        self.dropout = layers.Dropout(settings.dropout, implementation=implementation, rngs=rngs)
        self.head = nnx.Linear(hidden, vocabulary, **options)

    def features(self, tokens: jax.Array) -> jax.Array:
        # As a product, whose gradient needs no atomics.
        table = self.embed.embedding[...].astype(self.embed.dtype)
        return jax.nn.one_hot(tokens, len(table), dtype=table.dtype) @ table

    def __call__(self, tokens: jax.Array, state: Any = None) -> tuple[jax.Array, Any, jax.Array]:
        """The logits, the state, and the share of an EGRU's units that fired."""
        if isinstance(self.body, layers.EGRU):
            outputs, state = self.body.all_outputs(self.features(tokens), state)
            y, activity = outputs[-1].y, jnp.stack([out.events.mean(dtype=jnp.float32) for out in outputs]).mean()
        else:
            (y, state), activity = self.body(self.features(tokens), state), jnp.zeros(())
        return self.head(self.dropout(y)).astype(jnp.float32), state, activity


def loss_and_activity(model: LanguageModel, windows: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits, _, activity = model(windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean(), activity


def training_steps(model: LanguageModel, settings: Settings) -> tuple[Any, Any]:
    """A function that takes `STEPS_A_CALL` steps, and the carry to start it from."""
    rate = optax.warmup_cosine_decay_schedule(0, settings.learning_rate, settings.steps // 20, settings.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0.1))
    structure, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params: Any, rest: Any, windows: jax.Array) -> tuple[jax.Array, Any]:
        model = nnx.merge(structure, params, rest, copy=True)
        value, activity = loss_and_activity(model, windows)
        return value + ACTIVITY_PENALTY * activity, nnx.state(model, nnx.Not(nnx.Param))

    def step(tokens: jax.Array, carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        params, rest, moments = carry
        starts = jax.random.randint(key, (settings.batch, 1), 0, len(tokens) - settings.length)
        (value, rest), gradients = jax.value_and_grad(loss, has_aux=True)(
            params, rest, tokens[starts + jnp.arange(settings.length + 1)]
        )
        updates, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), rest, moments), value

    @functools.partial(jax.jit, donate_argnums=0)
    def steps(carry: Any, tokens: jax.Array, seed: int) -> tuple[Any, jax.Array]:
        carry, losses = jax.lax.scan(
            functools.partial(step, tokens), carry, jax.random.split(jax.random.key(seed), STEPS_A_CALL)
        )
        return carry, losses.mean()

    return steps, (params, rest, jax.jit(optimizer.init)(params))


def train(model: LanguageModel, tokens: jax.Array, settings: Settings) -> float:
    """Returns the tokens a second, after the first call has compiled."""
    steps, carry = training_steps(model, settings)
    calls, speed, start = -(-settings.steps // STEPS_A_CALL), float("nan"), 0.0
    with tqdm(total=calls * STEPS_A_CALL, unit="step") as bar:
        for call in range(calls):
            carry, loss = steps(carry, tokens, call)
            shown = f"loss {float(loss):.3f}"
            if call == 0:
                start = time.perf_counter()
            else:
                speed = call * STEPS_A_CALL * settings.batch * settings.length / (time.perf_counter() - start)
                shown += f", {speed:,.0f} tokens/s"
            bar.set_postfix_str(shown, refresh=False)
            bar.update(STEPS_A_CALL)
    nnx.update(model, *carry[:2])
    return speed


@nnx.jit(static_argnums=2)
def evaluate(model: LanguageModel, tokens: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """On up to 2¹⁷ characters."""
    count = min(len(tokens) - 1, 1 << 17) // length
    windows = tokens[length * jnp.arange(count)[:, None] + jnp.arange(length + 1)]
    return loss_and_activity(model, windows)


def sample(model: LanguageModel, first: int, count: int) -> np.ndarray:
    state = model.body.init_state((1,))
    structure, params, caches = nnx.split(model, nnx.Not(nnx.Cache), ...)

    def step(params: Any, carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        token, state, caches = carry
        model = nnx.merge(structure, params, caches, copy=True)
        logits, state, _ = model(token, state)
        token = jax.random.categorical(key, logits / 0.8)
        return (token, state, nnx.state(model, nnx.Cache)), token[0, 0]

    @jax.jit
    def run(params: Any, carry: Any) -> jax.Array:
        return jax.lax.scan(functools.partial(step, params), carry, jax.random.split(jax.random.key(0), count))[1]

    return np.asarray(run(params, (jnp.full((1, 1), first, int), state, caches)))


def read_text(path: Path) -> str:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            text = unicodedata.normalize("NFC", file.read())
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from None
    if len(text) < SHORTEST_TEXT:
        raise SystemExit(f"{path} has {len(text)} characters, and training needs at least {SHORTEST_TEXT}.")
    return text


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a positive number, got {text}")
    return int(text)


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=Path, default=SHAKESPEARE, help="UTF-8 text (default: Tiny Shakespeare)"
    )
    parser.add_argument("--cell", choices=[*RECURRENT, "slstm", "dynamic-conv"], default="lstm")
    parser.add_argument("--implementation", choices=["kernel", "reference"])
    sizes = ("steps", "hidden", "depth", "batch", "length")
    for name in sizes:
        parser.add_argument(f"--{name}", type=positive)
    options = parser.parse_args(arguments)

    text = read_text(options.text)
    alphabet, tokens = np.unique([ord(character) for character in text], return_inverse=True)
    training, validation = (jnp.asarray(part, jnp.int32) for part in np.split(tokens, [len(tokens) * 9 // 10]))
    given = {name: getattr(options, name) for name in sizes if getattr(options, name)}
    settings = dataclasses.replace(ON_CPU if jax.default_backend() == "cpu" else ON_GPU, **given)
    settings = dataclasses.replace(settings, length=min(settings.length, len(validation) - 1))

    model = nnx.jit(lambda: LanguageModel(options.cell, len(alphabet), settings, options.implementation, nnx.Rngs(0)))()
    print(f"{options.cell} on {jax.devices()[0].device_kind}: {len(text):,} characters, {len(alphabet)} distinct")
    speed = train(model, training, settings)

    model.eval()
    loss, activity = evaluate(model, validation, settings.length)
    print(
        f"Validation loss: {loss:.4f} nats a character" + (f" ({speed:,.0f} tokens/s in training)" if speed > 0 else "")
    )
    if options.cell == "egru":
        print(f"Silent units: {1 - activity:.1%}")
    print("\n" + text[0] + "".join(map(chr, alphabet[sample(model, tokens[0], 400)])))
    return float(loss)


if __name__ == "__main__":
    main()
