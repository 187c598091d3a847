"""Registers the compiled handlers with XLA, and calls them."""

import importlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgrad._arrays import Arrays, vary_together, wide
from jaxgrad._transforms.platforms import Platform

Shapes = Mapping[str, jax.ShapeDtypeStruct | None]

native: Any = importlib.import_module("jaxgrad._ffi._native")
HAS_CUDA = bool(native.cuda_architectures)

for _name, _platform, _stages in native.handlers():
    jax.ffi.register_ffi_target(f"jaxgrad_{_name}", _stages, platform=_platform)

EXPORT_CHECKS = tuple(
    jax.export.DisabledSafetyCheck.custom_call(f"jaxgrad_{name}")
    for name in sorted({name for name, _, _ in native.handlers()})
)
"""The `disabled_checks` that `jax.export` needs. What it exports then runs wherever this version is imported."""


def invoke(
    handler: str,
    operands: Mapping[str, jax.Array | None],
    results: Shapes,
    aliases: Mapping[str, str] | None = None,
    **attributes: Any,
) -> Arrays:
    """Calls a handler on buffers in the order given. `None` is an absent buffer; `aliases` maps operands to results."""
    absent = jax.ShapeDtypeStruct((0,), jnp.uint8)
    buffers = vary_together([jnp.zeros((0,), jnp.uint8) if x is None else x for x in operands.values()])
    call = jax.ffi.ffi_call(
        f"jaxgrad_{handler}",
        [absent if shape is None else shape for shape in results.values()],
        input_output_aliases={list(operands).index(a): list(results).index(b) for a, b in (aliases or {}).items()},
    )
    outputs = vary_together(list(call(*buffers, **attributes)), like=buffers)
    return {name: x for (name, shape), x in zip(results.items(), outputs, strict=True) if shape is not None}


def invoke_on(
    platform: Platform, handler: str, operands: Mapping[str, jax.Array | None], results: Shapes, **attributes: Any
) -> Arrays:
    """`invoke` for any platform's handler. Those of the CPU compute in float32 where the arrays have 16 bits."""
    if platform == "cuda":
        return invoke(handler, operands, results, **attributes)

    def widened(dtype: Any) -> Any:
        return wide(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype

    outputs = invoke(
        handler,
        {name: x if x is None else x.astype(widened(x.dtype)) for name, x in operands.items()},
        {name: x if x is None else jax.ShapeDtypeStruct(x.shape, widened(x.dtype)) for name, x in results.items()},
        **attributes,
    )
    return {name: outputs[name].astype(shape.dtype) for name, shape in results.items() if shape is not None}
