"""Memory for a second run: a trace's copies of what its call donates, and room beside them."""

from __future__ import annotations

import ctypes
import platform
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax.numpy as jnp

from graphloupe.frameworks.common.interrupts import finish
from graphloupe.frameworks.jax.compat import refill


class Spares:
    """Some arrays, of which those at the `donated` positions are copied."""

    def __init__(self, given: Sequence[Any], donated: Sequence[int]) -> None:
        return_freed_memory()
        self.arrays = list(given)
        for at in donated:
            self.arrays[at] = jnp.array(given[at], copy=True)
        self._pairs = [(weakref.ref(given[at]), self.arrays[at]) for at in donated]
        self._thread = threading.get_ident()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Make room for runs of the call: meanwhile, a copy shares its original's memory.

        Only the thread that trains may, since no other can tell that the originals will last.
        """
        is_safe = threading.get_ident() == self._thread
        pairs = [(original(), copy) for original, copy in self._pairs if is_safe]
        pairs = [(x, copy) for x, copy in pairs if x is not None and not x.is_deleted()]

        def copy_again() -> None:
            return_freed_memory()
            for original, copy in pairs:
                refill(copy, jnp.array(original, copy=True))

        try:
            for original, copy in pairs:
                refill(copy, original)
            yield
        finally:
            finish(copy_again)


def return_freed_memory() -> None:
    """Hand back what glibc keeps of freed arrays. It never uses that for XLA's one large block."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
