"""The `implementation` argument, and what `None` means."""

from contextlib import AbstractContextManager
from typing import Literal

import jax

from jaxgrad._checks import Checks

Implementation = Literal["kernel", "reference"] | None

_default = jax.make_user_context(None)


def default_implementation(implementation: Implementation) -> AbstractContextManager[None]:
    """A context in which ops and layers that are traced with `implementation=None` take this one.

    It is part of `jit`'s cache key, and holds for the calling thread.
    """
    Checks("default_implementation").implementation(implementation)
    return _default(implementation)


def resolve(implementation: Implementation) -> Implementation:
    return implementation or _default.value
