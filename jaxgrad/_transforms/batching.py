"""Makes a kernel call compose with `vmap` and with sharded `jit`, as one call that gathers nothing it can avoid.

Every buffer of a kernel leads with a *group* axis, and those that hold data then have a *batch* axis. Items of one
group share the buffers without a batch axis: weights, a graph, a key. Mapping only data adds to the batch, and mapping
anything else adds groups. Kernels never sum over either axis, so both ways are right for gradients too.

The axes stay apart until the last moment, since a merged axis cannot keep the sharding of its parts.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxgrad._arrays import Arrays, usual_promotion

Axes = tuple[str | None, ...]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A kernel call, and what the axes of its buffers mean.

    Attributes:
        run: takes and returns buffers with one group axis and, where they have any, one batch axis.
        shared: the buffers without a batch axis.
        divisible: for each buffer, names for those of its own axes that devices may split; `None` for the others.
            Axes of one name are split alike, and every result must have each name.
        time_major: the buffers whose first own axis is time, and that `run` has as `[time, batch, group, ...]`.
        wants_origins: whether `run` also gets, as `origin_<name>`, where its share of each split axis starts.
        batch_rank: how many batch axes the caller's arrays have.
        group_rank: how many group axes they have.
    """

    run: Callable[[Arrays], Arrays]
    shared: frozenset[str] = frozenset()
    divisible: Mapping[str, Axes] = dataclasses.field(default_factory=dict)
    time_major: frozenset[str] = frozenset()
    wants_origins: bool = False
    batch_rank: int = 0
    group_rank: int = 0

    def __call__(self, **operands: jax.Array | None) -> Arrays:
        mappable = jax.custom_batching.custom_vmap(self._partitioned)
        mappable.def_vmap(self._mapped)
        return mappable({name: x for name, x in operands.items() if x is not None})

    def _mapped(self, size: int, is_mapped: list[dict[str, bool]], operands: Arrays) -> tuple[Arrays, dict[str, bool]]:
        (mapped,) = is_mapped
        adds_groups = any(mapped[name] for name in operands if name in self.shared)
        position = 0 if adds_groups else self.group_rank

        def place(name: str, x: jax.Array) -> jax.Array:
            if name in self.shared and not adds_groups:
                return x
            return jnp.moveaxis(x if mapped[name] else jnp.broadcast_to(x, (size, *x.shape)), 0, position)

        larger = dataclasses.replace(
            self, group_rank=self.group_rank + adds_groups, batch_rank=self.batch_rank + (not adds_groups)
        )
        results = larger(**{name: place(name, x) for name, x in operands.items()})
        return {name: jnp.moveaxis(x, position, 0) for name, x in results.items()}, dict.fromkeys(results, True)

    @usual_promotion()
    def _merged(self, operands: Arrays, **origins: jax.Array) -> Arrays:
        """Runs the kernel on one device's share."""
        groups = next(iter(operands.values())).shape[: self.group_rank]
        data = (x for name, x in operands.items() if name not in self.shared)
        batch = next((x.shape[self.group_rank :][: self.batch_rank] for x in data), ())

        def leading(name: str) -> list[tuple[int, ...]]:
            return [groups] if name in self.shared else [groups, batch]

        # Transposed before their axes merge, so that XLA can cancel that with the caller's own transposition.
        time = self.group_rank + self.batch_rank
        moved = (time, *range(self.group_rank, time), *range(self.group_rank)), tuple(range(time + 1))

        def merge(name: str, x: jax.Array) -> jax.Array:
            if name in self.time_major:
                return jnp.moveaxis(x, *moved).reshape(
                    x.shape[time], math.prod(batch), math.prod(groups), *x.shape[time + 1 :]
                )
            return x.reshape(*map(math.prod, leading(name)), *x.shape[sum(map(len, leading(name))) :])

        def part(name: str, x: jax.Array) -> jax.Array:
            if name in self.time_major:
                return jnp.moveaxis(x.reshape(len(x), *batch, *groups, *x.shape[3:]), *moved[::-1])
            return x.reshape(sum(leading(name), ()) + x.shape[len(leading(name)) :])

        results = self.run({name: merge(name, x) for name, x in operands.items()} | origins)
        return {name: part(name, x) for name, x in results.items()}

    def _axes(self, name: str, rank: int) -> Axes:
        groups = [f"group{i}" for i in range(self.group_rank)]
        batch = [f"batch{i}" for i in range(0 if name in self.shared else self.batch_rank)]
        return (*groups, *batch, *self.divisible.get(name, ()), *[None] * rank)[:rank]

    def _partitioned(self, operands: Arrays) -> Arrays:
        # A partitioner would cost a lone device `jax.export` and the compilation cache; `shard_map` needs none.
        mesh = jax.sharding.get_abstract_mesh()
        if jax.device_count() == 1 or mesh.manual_axes:
            return self._merged(operands)

        merged = jax.jit(self._merged)
        call = custom_partitioning(lambda arrays: merged(arrays))
        call.def_partition(self._partition, sharding_rule=self._rule(operands, jax.eval_shape(merged, operands)))
        return call(operands)

    def _rule(self, operands: Arrays, results: Arrays) -> SdyShardingRule:
        whole: list[str] = []

        def factor(axis: str | None) -> str:
            if axis is None:
                whole.append(f"whole{len(whole)}")
            return axis or whole[-1]

        def mappings(arrays: Arrays) -> Any:
            return tuple(ArrayMapping(*map(factor, self._axes(name, arrays[name].ndim))) for name in sorted(arrays))

        return SdyShardingRule(mappings(operands), mappings(results), need_replication_factors=tuple(whole))

    def _partition(self, mesh: Any, arguments: tuple[dict[str, Any]], results: dict[str, Any]) -> tuple[Any, ...]:
        """Keeps each split that the results or the operands have, if the kernel can honour it."""
        (operands,) = arguments
        splits: dict[str | None, tuple[str, ...]] = {}
        for name, x in [*results.items(), *operands.items()]:
            spec = getattr(x.sharding, "spec", ())
            for axis, size, entry in zip(self._axes(name, x.ndim), x.shape, spec, strict=False):
                names = entry if isinstance(entry, tuple) else (entry,)
                is_free = axis and entry and axis not in splits and set(names).isdisjoint(sum(splits.values(), ()))
                if is_free and size % math.prod(mesh.shape[n] for n in names) == 0:
                    splits[axis] = names

        def shardings(arrays: dict[str, Any]) -> dict[str, NamedSharding]:
            return {
                name: NamedSharding(mesh, PartitionSpec(*map(splits.get, self._axes(name, x.ndim))))
                for name, x in arrays.items()
            }

        def run(shares: Arrays) -> Arrays:
            sizes = {a: n for name, x in shares.items() for a, n in zip(self._axes(name, x.ndim), x.shape, strict=True)}
            # This is traced while compiling, under the caller's mesh, whose explicit axes mean nothing to one share.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                origins = {f"origin_{axis}": jax.lax.axis_index(names) * sizes[axis] for axis, names in splits.items()}
                return self._merged(shares, **(origins if self.wants_origins else {}))

        return mesh, run, shardings(results), (shardings(operands),)
