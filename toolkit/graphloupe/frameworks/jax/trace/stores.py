"""The containers and files that a step takes its data from, rewound for each later run of a call.

After that run each is as the run found it. What another thread has added or taken stays so.
"""

from __future__ import annotations

import io
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from graphloupe.frameworks.common.authorship import Authorship, without
from graphloupe.frameworks.common.interrupts import followed_by
from graphloupe.frameworks.jax.trace.fetching import leaves_of
from graphloupe.record.errors import UnavailableError

_CONTAINERS = (list, deque, dict, set)
_MOST_ITEMS = 20_000
"""So many are copied before each call. Of the sequences beyond that, only the ends are."""
_END = 256
_TAKING = frozenset({"pop", "popleft", "popitem"})
_DRAWING = frozenset({"sample", "choice", "choices", "integers", "randint", "randrange"})


@lru_cache(1024)
def is_store(kind: Any) -> bool:
    return issubclass(kind, (*_CONTAINERS, io.IOBase))


class Stores:
    """What each of these named containers holds now, and where each file stands.

    `is_made` tells an item that only a later run can have added.
    """

    def __init__(
        self,
        found: Iterable[tuple[str, Any]],
        authorship: Authorship,
        is_made: Callable[[Any], bool],
    ) -> None:
        self._authorship, self._is_made = authorship, is_made
        self._files: list[tuple[Any, int]] = []
        self._contents: list[_Contents] = []
        room = _MOST_ITEMS
        for name, store in found:
            if not isinstance(store, _CONTAINERS):
                with suppress(OSError, ValueError):  # It is closed, a pipe, or being iterated.
                    self._files += [(store, store.tell())] if store.readable() else []
            else:
                is_whole = len(store) <= max(room, 2 * _END)
                room -= len(store) * is_whole
                self._contents.append(_Contents(name, store, is_whole=is_whole))

    def settle(self) -> None:
        """Keep what the call that has just run needs, before training changes the stores again."""
        for each in self._contents:
            each.complete()
            if not self._can_repeat(each):
                raise UnavailableError(
                    f"the step may take its data from {each.name}, which cannot be rewound.",
                    "Fetch the batch outside the step, and pass it as an argument.",
                )

    def _can_repeat(self, contents: _Contents) -> bool:
        store, (lost, gained) = contents.store, contents.changes()
        if not lost and not gained:
            return True
        takes, others_take = self._authorship.who_names(_TAKING)
        if self._authorship.alone:
            # A set that is filled again gives its items in another order.
            return not lost or (contents.is_known and not (takes and isinstance(store, set)))
        if lost and takes and (others_take or not contents.can_be_lent):
            return False
        is_fed = any(np.ndim(x) for x in leaves_of(gained) if isinstance(x, np.ndarray | jax.Array))
        return not (is_fed and self._authorship.who_names(_DRAWING)[0])

    @contextmanager
    def rewound(self) -> Iterator[None]:
        is_alone, takes = self._authorship.alone, self._authorship.who_names(_TAKING)[0]
        with ExitStack() as stack:
            for each in self._contents:
                if is_alone:
                    stack.enter_context(each.rewound())
                elif each.can_be_lent:
                    stack.enter_context(each.lent(self._is_made, takes=takes))
            for file, position in self._files if is_alone else ():
                with suppress(OSError, ValueError):
                    stack.enter_context(_standing_at(file, position))
            yield


class _Contents:
    """The items of one container. A dict's are its keys, and then its values."""

    def __init__(self, name: str, store: Any, *, is_whole: bool) -> None:
        self.name, self.store, self._length = name, store, len(store)
        self._items = _items_of(store) if is_whole else None
        self._ends: tuple[list[Any], list[Any]] | None = None
        if not is_whole and isinstance(store, list | deque):
            last = list(itertools.islice(reversed(store), _END))
            self._ends = list(itertools.islice(store, _END)), last[::-1]

    def complete(self) -> None:
        """Find the middle of a long sequence in it, if the step has changed only its ends."""
        if self._ends is None:
            return
        (head, tail), self._ends, now = self._ends, None, list(self.store)
        for kept in range(_END, 0, -1):
            end = kept + self._length - 2 * _END
            rest = now[end : end + _END]
            if _same(now[:kept], head[-kept:]) and _goes_on_as(rest, tail):
                self._items = [*head, *now[kept:end], *tail]
                return

    @property
    def is_known(self) -> bool:
        return self._items is not None

    @property
    def can_be_lent(self) -> bool:
        return self.is_known and isinstance(self.store, list | deque)

    def changes(self) -> tuple[bool, list[Any]]:
        """Whether it has lost items, and those that a sequence is known to have gained."""
        if not self.can_be_lent:
            return len(self.store) < self._length or isinstance(self.store, deque), []
        before, now = self._items or [], list(self.store)
        if _same(before, now):
            return False, []
        return bool(without(before, now)), without(now, before)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        if self._items is None:
            yield
            return
        present = _items_of(self.store)
        if isinstance(self.store, list | dict) and _same(present, self._items):
            yield  # `Variables` looks after those, and minds the threads that the run may start.
            return
        with followed_by(lambda: _fill(self.store, present)):
            _fill(self.store, self._items)
            yield

    @contextmanager
    def lent(self, is_made: Callable[[Any], bool], *, takes: bool) -> Iterator[None]:
        """Among other threads, give back only what was taken, one item at a time."""
        store, before = self.store, self._items or []
        present = list(store)
        taken = without(before, present) if takes and not _same(before, present) else []
        is_from_the_front = _same(taken, before[: len(taken)])

        def take_out() -> None:
            unwanted = [*taken, *filter(is_made, without(list(store), present))]
            for item in unwanted:
                if places := [at for at, each in enumerate(list(store)) if each is item]:
                    del store[places[0]]

        with followed_by(take_out):
            for at, item in enumerate(taken):
                if len(store) != getattr(store, "maxlen", None):
                    store.insert(at if is_from_the_front else len(store), item)
            yield


@contextmanager
def _standing_at(file: Any, position: int) -> Iterator[None]:
    """A file that is written at its end is a log, and is left there."""
    present = file.tell()
    if file.writable() and file.seek(0, io.SEEK_END) == present:
        yield
        return
    with followed_by(lambda: file.closed or file.seek(present)):
        file.seek(position)
        yield


def _items_of(store: Any) -> list[Any]:
    if isinstance(store, dict):
        return [*store, *store.values()]
    return list(store)


def _fill(store: Any, items: list[Any]) -> None:
    if _same(_items_of(store), items):
        return
    store.clear()
    if isinstance(store, dict):
        for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            store[key] = value
    else:
        (store.update if isinstance(store, set) else store.extend)(items)


def _goes_on_as(items: list[Any], tail: list[Any]) -> bool:
    """Whether they are a sequence's last items, of which up to half may have been replaced."""
    return _same(items[: _END // 2], tail[: _END // 2])


def _same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
