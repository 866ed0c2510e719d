"""Tracing a step whose Python reads values, as `float(loss)` and `if loss > 1` do.

JAX cannot trace past a read. So the trace stops at the first one that has no answer yet, the
program up to there is run, and the step is traced again with that answer.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np

from graphloupe.frameworks.jax.compat import trace_of
from graphloupe.frameworks.jax.trace.sites import users_line
from graphloupe.ir import provenance
from graphloupe.record.notation import Array
from graphloupe.record.source import Source

MOST_READS = 100
"""Each costs one more trace."""
_READERS = (
    *("__float__", "__int__", "__bool__", "__index__", "__format__", "__array__"),
    *("item", "tolist"),
)
_patching = threading.RLock()


class Read(NamedTuple):
    value: Array
    source: Source | None

    @property
    def title(self) -> str:
        """The expression that read it, such as `float(loss)`."""
        source = self.source
        text = source.text[slice(*source.span)] if source and source.span else ""
        return text if len(text) <= 40 and text.endswith(")") else "the value that Python read"


class _Unanswered(BaseException):
    """Not an `Exception`, which the step may catch."""


class Reads:
    """The values that one call's Python reads, in order."""

    def __init__(self) -> None:
        self.answered: list[Read] = []
        self.tracers: list[Any] = []
        """What the latest trace read. There is one more than there are answers if it stopped."""
        self._source: Source | None = None

    @property
    def complete(self) -> bool:
        return len(self.tracers) <= len(self.answered)

    def answer(self, value: Any) -> None:
        """Give the value at which the latest trace stopped."""
        self.answered.append(Read(np.asarray(value), self._source))

    def call(self, function: Callable[[], Any]) -> Any:
        """Call it within a trace. The result is None if it stops."""
        self.tracers = []
        trace = trace_of(jax.lax.iota("int32", 1))
        methods = {name: self._reader(name, trace) for name in _READERS}
        with _patched({**methods, "block_until_ready": lambda tracer: tracer}):
            try:
                return function()
            except _Unanswered:
                return None
            except Exception:
                if self.complete:  # Or NumPy has raised its own error in the place of ours.
                    raise
                return None

    def _reader(self, name: str, trace: Any) -> Callable[..., Any]:
        original = vars(jax.core.Tracer).get(name)

        def read(tracer: Any, *args: Any, **named: Any) -> Any:
            if trace_of(tracer) is trace:
                return getattr(self._value(tracer), name)(*args, **named)
            # Inside the step's own jit or grad, or in another thread, JAX decides as ever.
            if original is not None:
                return original(tracer, *args, **named)
            inherited = getattr(super(jax.core.Tracer, tracer), name, None)
            return (inherited or tracer.__getattr__(name))(*args, **named)

        return read

    def _value(self, tracer: Any) -> Array:
        at = next((at for at, each in enumerate(self.tracers) if each is tracer), None)
        if at is None:
            at = len(self.tracers)
            self.tracers.append(tracer)
        if at >= len(self.answered):
            self._source = users_line(provenance.frames_from(inspect.currentframe()))
            raise _Unanswered
        return self.answered[at].value


@contextmanager
def _patched(methods: dict[str, Any]) -> Iterator[None]:
    kind = jax.core.Tracer
    with _patching:
        originals = {name: vars(kind).get(name) for name in methods}
        try:
            for name, method in methods.items():
                setattr(kind, name, method)
            yield
        finally:
            for name, original in originals.items():
                if original is None:
                    delattr(kind, name)
                else:
                    setattr(kind, name, original)
