"""What a function can reach and rebind: its globals, its closure, and the objects in them.

A JAX array never changes, so remembering where each was held is enough to put a call back. Tracing
needs the same, or a function that stores its result would leave tracers in the user's variables.
"""

from __future__ import annotations

import functools
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

import jax
import numpy as np

from graphloupe.frameworks.common.authorship import Authorship, Witness
from graphloupe.frameworks.common.interrupts import followed_by
from graphloupe.frameworks.common.outcome import item_name
from graphloupe.frameworks.common.reachable import MOST_OBJECTS, Found, Reachable
from graphloupe.frameworks.common.slots import ABSENT, Slot
from graphloupe.frameworks.common.variables import Variables
from graphloupe.frameworks.jax.trace.fetching import JaxFetches, leaves_of
from graphloupe.frameworks.jax.trace.stores import Stores, is_store
from graphloupe.monitor.host_state import GENERATORS, HostState

_CLOSED = (sys.stdlib_module_names - {"types", "argparse", "collections", "abc"}) | {
    *("graphloupe", "jax", "jaxlib", "torch", "tqdm", "IPython", "ipykernel", "ipywidgets")
}
"""Their objects hold no weights, and other threads may be using them."""
_OPEN = (dict, list, tuple, FunctionType, MethodType, functools.partial, *GENERATORS)


class State(Reachable):
    """A shallow snapshot of all that is reachable from a function and its arguments."""

    deepest = 64
    most_items = 500

    def __init__(self, fn: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self.slots: list[Slot] = []
        self.tensors: dict[Any, Any] = {}
        """Every JAX array that was met, by its name."""
        self.modules: dict[str, type] = {}
        """The class of each Flax NNX or Equinox module that was met, by its name."""
        self._dicts: list[tuple[str, Any, int]] = []
        self._stores: list[tuple[str, Any]] = []
        self.queues: list[deque[Any]] = []
        super().__init__(fn, arguments, "self")
        # Flax NNX keeps a variable's array in a slot, which goes by the variable's own name.
        self.slots[:0] = [
            Slot(re.sub(r"\._?raw_value$", "", slot.name), slot.holder, slot.key, slot.value)
            for slot in self.variables
        ]
        firsts = (next(iter(c.values() if isinstance(c, dict) else c)) for _, c in self.long)
        self.is_whole = len(self.seen) < MOST_OBJECTS and not any(map(_holds_tensor, firsts))
        """False if the search gave up on something that may hold JAX arrays."""
        lists = [each for each in self.containers if isinstance(each, list)]
        self._lists = Variables(each for each in lists if len(each) <= self.most_items)
        self._authorship = Authorship(self.codes)
        self.fetches = JaxFetches(self)
        self.stores = Stores(self._stores, self._authorship, _is_traced)

    @property
    def is_alone(self) -> bool:
        """Whether no other thread can have been running the user's code since."""
        return self._authorship.alone_in_users_code

    def host(self) -> HostState:
        """The NumPy arrays and random generators that were found, as they are now."""
        shapes = {array.shape for array in self.tensors.values()}
        return HostState(self.arrays, self.host_generators, shapes)

    def visit(self, name: str, thing: Any) -> Found:
        if isinstance(thing, jax.Array):
            self.tensors[(name, id(thing)) if name in self.tensors else name] = thing
            return ()
        if isinstance(thing, jax.stages.Wrapped) or hasattr(type(thing), "__graphloupe_look__"):
            return [(name, getattr(thing, "__wrapped__", None))]
        kind: type = type(thing)
        if is_store(kind):
            self._stores.append((name, thing))
        if kind is deque:
            self.queues.append(thing)
            self.names[id(thing)] = name
        if _is_module(kind):
            self.modules[name] = kind
        is_closed = type(thing).__module__.partition(".")[0] in _CLOSED
        return () if is_closed and not isinstance(thing, _OPEN) else super().visit(name, thing)

    def keep(self, name: str, container: Any) -> None:
        super().keep(name, container)
        is_dict = isinstance(container, dict)
        if is_dict:
            self._dicts.append((name, container, len(container)))
        if len(container) <= self.most_items:
            keys = list(container) if is_dict else range(len(container))
            self.slots += [Slot.of(item_name(name, key), container, key) for key in keys]

    def moved(self) -> list[Slot]:
        """The slots that the step has changed since, new keys and attributes included."""
        slots = [slot for slot in self.slots if slot.get() is not slot.value]
        for prefix, holder, size in self._dicts:
            for key in list(holder)[size:] if len(holder) > size else ():
                slots.append(Slot(item_name(prefix, key), holder, key, ABSENT))
        distinct = {slot.place: slot for slot in reversed(slots)}
        # The items of a queue move along without being assigned to.
        assigned = {slot.place for slot in self._lists.differences(self._authorship)}
        return [
            slot
            for slot in reversed(distinct.values())
            if (slot.place in assigned or not isinstance(slot.holder, list))
            and self._authorship.owns(slot)
        ]

    def changed(self) -> list[Slot]:
        """The slots that the step has changed, and that held JAX arrays or now hold new state."""
        return [slot for slot in self.moved() if is_state(slot)]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Give the block the call's data. On leaving, take back what this thread has done."""
        with self.stores.rewound():
            slots = [slot.again() for slot in self.slots]
            singles = [slot for slot in slots if not isinstance(slot.holder, list)]
            variables, host = Variables(self.containers, singles), self.host()
            witness = Witness(_is_traced)
            with (
                followed_by(host.restore),
                followed_by(lambda: variables.restore(witness)),
                witness.observing(self.containers),
                self.fetches.during_a_run(tracing=True),
            ):
                yield

    def name_of(self, array: Any) -> str | None:
        """The variable that holds an array with these elements."""
        for slot in self.slots:
            value = slot.value
            if isinstance(value, np.ndarray | jax.Array) and value.shape == array.shape:
                usable = isinstance(value.dtype, np.dtype) and value.dtype.kind == array.dtype.kind
                if usable and not (isinstance(value, jax.Array) and value.is_deleted()):
                    with np.errstate(all="ignore"):
                        if np.asarray(value).astype(array.dtype).tobytes() == array.tobytes():
                            return slot.name
        return None


@functools.lru_cache(1024)
def _is_module(kind: Any) -> bool:
    if kind.__module__.startswith("equinox._"):  # Such as the wrapper that `filter_jit` makes.
        return False
    bases = (base for base in kind.__mro__ if base.__name__ == "Module")
    return any(base.__module__.startswith(("flax.nnx", "equinox")) for base in bases)


def is_state(slot: Slot) -> bool:
    """Whether a changed slot holds state. A newly stored scalar is only a metric."""
    if (now := slot.get()) is ABSENT:
        return False
    return holds(slot.value, jax.Array) or _holds_tensor(now)


def _holds_tensor(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array) and leaf.ndim for leaf in leaves_of(value))


def _is_traced(value: Any) -> bool:
    return holds(value, jax.core.Tracer)


def holds(value: Any, kind: type) -> bool:
    return any(isinstance(leaf, kind) for leaf in leaves_of(value))
