"""`fuse_scans` for functions of NNX modules."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from flax import nnx

from jaxgrad._transforms.implementation import Implementation
from jaxgrad.ops import scan

_TAG = "jaxgrad.fuse_scans"


def fuse_scans(fn: Callable[..., Any], *, implementation: Implementation = None) -> Callable[..., Any]:
    """`jaxgrad.fuse_scans` for a module, or a function of modules. Their state is updated, as under `nnx.jit`."""
    # A bound method's module is an argument like the others.
    call, own = fn, []
    if inspect.ismethod(fn) and isinstance(fn.__self__, nnx.Module):
        call, own = fn.__func__, [fn.__self__]

    def pure(inputs: Any) -> Any:
        call, arguments, keywords = nnx.from_tree(inputs, ctxtag=_TAG, is_inner=True)
        results = call(*arguments, **keywords)
        return nnx.to_tree((nnx.extract.clear_non_graph_nodes((call, arguments, keywords)), results), ctxtag=_TAG)

    fused_pure = scan.fuse_scans(pure, implementation=implementation)

    @functools.wraps(fn, updated=())
    def fused(*arguments: Any, **keywords: Any) -> Any:
        with nnx.update_context(_TAG):
            outputs = fused_pure(nnx.to_tree((call, (*own, *arguments), keywords), ctxtag=_TAG))
            return nnx.from_tree(outputs, ctxtag=_TAG, is_inner=False)[1]

    return fused
