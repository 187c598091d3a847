"""Decides how a loop is fused: as one kernel each way, as a chain of such, or not at all."""

import dataclasses
import functools

from jaxgrad._arrays import usual_promotion
from jaxgrad._compiler.chains import Chain, find_chain
from jaxgrad._compiler.core import Core, find_core
from jaxgrad._compiler.jaxprs import Loop
from jaxgrad._compiler.program import Unfit
from jaxgrad._compiler.split import Split, split_step


def fit(loop: Loop) -> Core | Chain | str:
    """A string says why the loop cannot be fused."""
    if not isinstance(loop.length, int):
        return "its length is symbolic"
    return _fit(dataclasses.replace(loop, length=1, reverse=False, unroll=1, time_major=True))


@functools.lru_cache
@usual_promotion()
def _fit(loop: Loop) -> Core | Chain | str:
    try:
        split = split_step(loop)
    except Unfit as reason:
        return str(reason)
    whole = _core_or_reason(split)
    if _has_one_pass(whole) or (chain := find_chain(split)) is None:
        return whole
    links = [fit(link.loop(loop)) for link in chain.links]
    if isinstance(whole, str):
        return next((link for link in links if isinstance(link, str)), chain)
    # One kernel would multiply each layer's state by the weights of both, and XLA makes a link's inputs at once.
    return chain if all(map(_has_one_pass, links)) else whole


def _core_or_reason(split: Split) -> Core | str:
    try:
        return find_core(split)
    except Unfit as reason:
        return str(reason)


def _has_one_pass(found: Core | Chain | str) -> bool:
    return isinstance(found, Core) and len(found.products) < 2
