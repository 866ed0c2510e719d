"""Where a call's values go, apart from the plain nest that it returns and the state that it keeps.

They may be inside an object that it returns, or be left in the user's lists, variables and arrays.
Nothing of the user's is called to find them.
"""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from graphloupe.frameworks.common.reachable import (
    MOST_OBJECTS,
    PLAIN,
    Found,
    Reachable,
    attributes_of,
    is_unrelated,
)
from graphloupe.frameworks.common.slots import Slot

_DEEPEST = 6
_FEW = 16
_CODE = (type, ModuleType, FunctionType, MethodType)
_LOSS = re.compile(r"(^|[.'])loss(es)?\b[^a-z]*$")
_ITEM = re.compile(r"\[-?\d+\]$")
_SEQUENCES = (list, tuple, deque, set, frozenset)


def values_in(
    roots: Found, tensor: type, opens: Callable[[type], bool], old: Container[int]
) -> Iterator[tuple[str, Any]]:
    """The floats, NumPy arrays and instances of `tensor` in and among `roots`, by their paths.

    Containers are looked into, and objects of each class that `opens` accepts. What has its id in
    `old` was there before the call, and is passed over.
    """
    pending = [(path, thing, 0) for path, thing in roots]
    seen: set[int] = set()
    for path, thing, depth in itertools.islice(pending, MOST_OBJECTS):
        if id(thing) in seen or id(thing) in old:
            continue
        seen.add(id(thing))
        if issubclass(type(thing), (tensor, float, np.floating)) or type(thing) is np.ndarray:
            yield path, thing
        elif type(thing) is list and len(thing) > _FEW and set(map(type, thing)) == {float}:
            yield path, np.array(thing)
        elif depth < _DEEPEST and type(thing) not in PLAIN:
            parts = itertools.islice(_parts(path, thing, opens), MOST_OBJECTS)
            pending += [(name, part, depth + 1) for name, part in parts]


def is_on_purpose(path: str, value: Any, *, has_nan: bool, lacks_data: Callable[[], bool]) -> bool:
    """Whether a value that `values_in` found, and that is not finite, is no fault.

    An Inf is a mask's or a sentinel, unless a scalar was computed so. If `lacks_data` says that
    the call's data holds a NaN, one in an array or a list of numbers is a missing value passed on.
    """
    is_number = isinstance(value, float)
    if not is_number and not np.ndim(value):
        return False
    if not has_nan:
        return not (is_number and _LOSS.search(path))
    return (not is_number or _ITEM.search(path) is not None) and lacks_data()


def _parts(path: str, thing: Any, opens: Callable[[type], bool]) -> Found:
    kind = type(thing)
    if issubclass(kind, dict | MappingProxyType):
        items = dict.items(thing) if issubclass(kind, dict) else thing.items()
        return [(f"{path}[{key!r}]" if path else str(key), item) for key, item in items]
    if base := next((each for each in _SEQUENCES if issubclass(kind, each)), None):
        return ((f"{path}[{at}]", item) for at, item in enumerate(base.__iter__(thing)))
    if issubclass(kind, _CODE) or is_unrelated(kind) or not opens(kind):
        return ()
    public_first = sorted(attributes_of(thing).items(), key=lambda each: str(each[0])[:1] == "_")
    return [(f"{path}.{key}".lstrip("."), value) for key, value in public_first]


class Logs:
    """The lists and deques that a step reaches, as long as they are before its call."""

    def __init__(self, reach: Reachable, queues: Iterable[deque[Any]] = ()) -> None:
        self._names = reach.names
        self._lists = [(each, len(each)) for each in reach.containers if isinstance(each, list)]
        self._queues = [(each, each[-1] if each else None) for each in queues]
        self._cut: dict[int, tuple[list[Any], int, list[Any]]] = {}

    def appended(self) -> Iterator[tuple[str, Any]]:
        """Each item that has been added at the end since, by its path."""
        for log, length in self._lists:
            for at, item in enumerate(log[length:], length):
                yield f"{self._names[id(log)]}[{at}]", item
        for queue, last in self._queues:
            for back, item in enumerate(reversed(queue.copy()), 1):
                if item is last:
                    break
                yield f"{self._names[id(queue)]}[-{back}]", item

    def cut_back_to(self, earlier: Logs, longer_than: int) -> None:
        """Take from each long list, of which there is no copy, what it has gained since then."""
        for log, length in earlier._lists:
            if longer_than < length <= len(log):
                self._cut.setdefault(id(log), (log, length, log[length:]))
                del log[length:]

    def restore(self) -> None:
        """Give the lists that were cut their own ends again."""
        for log, length, end in self._cut.values():
            log[length:] = end

    def assigned(self, slots: Iterable[Slot]) -> Iterator[tuple[str, Any]]:
        """What each of these changed slots holds now, by its path."""
        for slot in slots:
            is_item = isinstance(slot.holder, dict | list) and id(slot.holder) in self._names
            path = item_name(self._names[id(slot.holder)], slot.key) if is_item else slot.name
            yield path, slot.get()


def item_name(container: str, key: Any) -> str:
    """The name of an object's attribute dict ends with a dot."""
    return f"{container}{key}".lstrip(".") if container.endswith(".") else f"{container}[{key!r}]"
