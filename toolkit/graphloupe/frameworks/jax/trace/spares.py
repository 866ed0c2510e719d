"""Memory for a second run: a trace's copies of what its call donates, and room beside them."""

from __future__ import annotations

import ctypes
import platform
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from graphloupe.frameworks.common.interrupts import finish
from graphloupe.frameworks.jax.compat import refill


class Spares:
    """The copies among `operands` of the arrays at the `donated` positions of those `given`."""

    def __init__(
        self, given: Sequence[Any], operands: Sequence[Any], donated: Sequence[int]
    ) -> None:
        self._pairs = [
            (weakref.ref(given[at]), operands[at])
            for at in donated
            if isinstance(given[at], jax.Array)
        ]

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Make room for a run of the call: meanwhile, a copy shares its original's memory."""
        pairs = [(original(), copy) for original, copy in self._pairs]
        pairs = [(x, copy) for x, copy in pairs if x is not None and not x.is_deleted()]

        def copy_again() -> None:
            return_freed_memory()
            for original, copy in pairs:
                refill(copy, jnp.array(original, copy=True))

        try:
            for original, copy in pairs:
                refill(copy, original)
            return_freed_memory()
            yield
        finally:
            finish(copy_again)


def return_freed_memory() -> None:
    """Hand back what glibc keeps of freed arrays. It never uses that for XLA's one large block."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
