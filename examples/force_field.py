"""A small SchNet learns the energies and forces of clusters of atoms, from a fresh padded batch at each step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxgrad as jg

CLUSTERS, MOST_ATOMS, CUTOFF, RADIAL, WIDTH = 16, 8, 2.5, 16, 32
ATOMS = CLUSTERS * MOST_ATOMS
MOST_EDGES = ATOMS * (MOST_ATOMS - 1)

# From the graph and its edges' lengths to each atom's energy.
Model = Callable[[jg.Graph, jax.Array], jax.Array]


def make_batch(key: jax.Array) -> tuple[jax.Array, jg.Graph, jax.Array]:
    """The positions, the pairs within the cutoff, and each atom's cluster. Padding has an index out of range."""
    first, second = jax.random.split(key)
    positions, sizes = (
        3 * jax.random.uniform(first, (ATOMS, 3)),
        jax.random.randint(second, (CLUSTERS,), 3, MOST_ATOMS + 1),
    )
    cluster, place = jnp.divmod(jnp.arange(ATOMS), MOST_ATOMS)
    cluster = jnp.where(place < sizes[cluster], cluster, CLUSTERS)
    distances = jnp.linalg.norm(positions[:, None] - positions, axis=-1)
    are_near = (cluster[:, None] == cluster) & (cluster < CLUSTERS) & (distances > 0) & (distances < CUTOFF)
    senders, receivers = jnp.nonzero(are_near, size=MOST_EDGES, fill_value=ATOMS)
    return positions, jg.Graph.from_edges(senders, receivers, ATOMS, mode="drop"), cluster


def fade(lengths: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * jnp.cos(jnp.pi * lengths / CUTOFF)


def truth(graph: jg.Graph, lengths: jax.Array) -> jax.Array:
    """Pairs repel, and each atom likes to be embedded among others."""
    repulsion, density = (jg.send_e_recv(graph, fade(lengths) * jnp.exp(-rate * lengths)) for rate in (2, 0.5))
    return 4 * repulsion - 3 * jnp.log1p(density)


def schnet(weights: Any, graph: jg.Graph, lengths: jax.Array) -> jax.Array:
    radial = jnp.exp(-16 * (lengths[:, None] - jnp.linspace(0, CUTOFF, RADIAL)) ** 2) * fade(lengths)[:, None]
    h = jnp.ones((ATOMS, WIDTH))
    for filters, before, after in weights["layers"]:
        h += jax.nn.silu(jg.send_ue_recv(graph, h @ before, radial @ filters)) @ after
    return h @ weights["readout"]


def energies_and_forces(model: Model, positions: jax.Array, graph: jg.Graph, cluster: jax.Array) -> Any:
    def energies(positions: jax.Array) -> jax.Array:
        squares = jnp.square(jg.send_uv(graph, positions, positions, "sub")).sum(-1)
        # A masked edge's vector is zero, where the root has no gradient.
        return jg.segment_sum(model(graph, jnp.sqrt(jnp.where(graph.mask, squares, 1))), cluster, CLUSTERS)

    values, pullback = jax.vjp(energies, positions)
    return values, pullback(-jnp.ones_like(values))[0]


def main(steps: int = 500) -> float:
    init, keys = jax.nn.initializers.lecun_normal(), iter(jax.random.split(jax.random.key(0), 6))
    layers = [[init(next(keys), (rows, WIDTH)) for rows in (RADIAL, WIDTH, WIDTH)] for _ in range(2)]
    weights = {"layers": layers, "readout": jnp.zeros(WIDTH)}
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, steps))

    def loss(weights: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        batch = make_batch(key)
        got, want = (energies_and_forces(model, *batch) for model in (lambda *x: schnet(weights, *x), truth))
        energy, force = (jnp.square(a - b).mean() / jnp.square(b).mean() for a, b in zip(got, want, strict=True))
        return energy + force, jnp.sqrt(force)

    def update(carry: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        gradients, error = jax.grad(loss, has_aux=True)(carry[0], key)
        updates, moments = optimizer.update(gradients, carry[1])
        return (optax.apply_updates(carry[0], updates), moments), error

    _, errors = jax.lax.scan(update, (weights, optimizer.init(weights)), jax.random.split(jax.random.key(1), steps))
    print(
        f"Relative error of the forces: {errors[0]:.1%} at first, and {errors[-10:].mean():.1%} on the last ten batches"
    )
    return float(errors[-10:].mean())


if __name__ == "__main__":
    main()
