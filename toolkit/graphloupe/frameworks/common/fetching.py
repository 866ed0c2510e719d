"""What a step fetches for itself from an iterator, a queue or a library's environment.

None of those can be rewound. So each answer is kept, and a later run of the call is given it again,
which also takes nothing more from the user's data.
"""

from __future__ import annotations

import builtins
import copy
import functools
import inspect
import queue
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from graphloupe.frameworks.common.batches import leaves_in, rebuilt
from graphloupe.frameworks.common.code_names import names_in
from graphloupe.frameworks.common.interrupts import followed_by
from graphloupe.frameworks.common.reachable import Reachable, is_users_class
from graphloupe.frameworks.common.retyping import replaced
from graphloupe.ir.user_code import is_installed

_MOST_ANSWERS = 4096
_MOST_BYTES = 1 << 30
Ask = Callable[[Any, Callable[[], Any]], Any]
"""Is given a source, and the function that would fetch from it."""

_asking: ContextVar[Ask | None] = ContextVar("asking", default=None)


class Restorable(Protocol):
    def restore(self) -> None: ...


class _Answer(NamedTuple):
    value: Any
    ended: BaseException | None
    """What was raised in place of a value, since the source had no more."""
    random: Restorable
    """As the fetch left it. A loader draws numbers to shuffle and to augment."""


def seen_next(iterator: Any, /, *default: Any) -> Any:
    """Stands for `next` in the user's modules during a call."""
    return _asked(iterator, functools.partial(builtins.next, iterator, *default))


def _asked(source: Any, fetch: Callable[[], Any]) -> Any:
    return fetch() if (ask := _asking.get()) is None else ask(source, fetch)


class Fetches(ABC):
    """The answers that one call had from those of `things` that hand out data."""

    next: Callable[..., Any] = staticmethod(seen_next)

    def __init__(self, reach: Reachable, things: Iterable[Any]) -> None:
        self._sources = {id(each): each for each in things if _is_source(each)}
        self._spaces = _spaces_that_call_next(reach) if self._sources else []
        self._answers: dict[int, list[_Answer]] = {}
        self._closed: set[int] = set()
        """The sources that gave an answer which was not kept. Nor is any after it."""
        self._room = _MOST_BYTES

    def __bool__(self) -> bool:
        return bool(self._answers)

    def leaves(self) -> list[Any]:
        """Those of all the answers that were kept."""
        return leaves_in([each.value for answers in self._answers.values() for each in answers])

    @abstractmethod
    def is_data(self, leaf: Any) -> bool:
        """False for a leaf that was computed with the model, and so is a part of the call."""

    @abstractmethod
    def bytes_to_copy(self, leaf: Any) -> int: ...

    @abstractmethod
    def random_state(self) -> Restorable: ...

    def unobserved(self, ask: Ask, source: Any, fetch: Callable[[], Any]) -> Any:
        """Ask, out of the sight of whatever follows the call."""
        return ask(source, fetch)

    @contextmanager
    def keeping(self, copied: Callable[[Any], Any]) -> Iterator[None]:
        """Keep each answer, with what `copied` makes of its leaves."""

        def ask(source: Any, fetch: Callable[[], Any]) -> Any:
            try:
                value = fetch()
            except (StopIteration, queue.Empty) as error:
                self._keep(id(source), None, error, copied)
                raise
            self._keep(id(source), value, None, copied)
            return value

        with self._intercepted(ask):
            yield

    def _keep(
        self, source: int, value: Any, ended: Exception | None, copied: Callable[[Any], Any]
    ) -> None:
        answers = self._answers.setdefault(source, [])
        if source not in self._closed and len(answers) < _MOST_ANSWERS:
            with suppress(Exception):  # A batch that cannot be copied is still the user's to have.
                leaves = leaves_in(value)
                size = sum(map(self.bytes_to_copy, leaves))
                if size <= self._room and all(map(self.is_data, leaves)):
                    kept = rebuilt(value, copied)
                    answers.append(_Answer(kept, copy.copy(ended), self.random_state()))
                    self._room -= size
                    return
        self._closed.add(source)

    @contextmanager
    def repeating(self, copied: Callable[[Any], Any]) -> Iterator[None]:
        """Give the kept answers, with `copied` leaves. A source is asked only beyond them."""
        counts: Counter[int] = Counter()

        def ask(source: Any, fetch: Callable[[], Any]) -> Any:
            answers, at = self._answers.get(id(source), ()), counts[id(source)]
            if at >= len(answers):
                return fetch()
            counts[id(source)] += 1
            answers[at].random.restore()
            if (ended := answers[at].ended) is not None:
                raise copy.copy(ended)
            return rebuilt(answers[at].value, copied)

        with self._intercepted(ask):
            yield

    @contextmanager
    def _intercepted(self, ask: Ask) -> Iterator[None]:
        outer = _asking.get()

        def ask_if_known(source: Any, fetch: Callable[[], Any]) -> Any:
            if outer is not None:  # A watched step that has called this one needs the answer too.
                fetch = functools.partial(outer, source, fetch)
            if id(source) not in self._sources:
                return fetch()
            token = _asking.set(None)  # What the source itself fetches is its own affair.
            try:
                return self.unobserved(ask, source, fetch)
            finally:
                _asking.reset(token)

        spaces = [space for space in self._spaces if "next" not in space]
        # The classes are changed, so that a source is as it was to whatever copies it.
        kinds = set(map(type, self._sources.values()))
        ways = [(kind, name) for kind in kinds for name in _ways_to_fetch(kind)]

        def withdraw() -> None:
            _asking.set(outer)
            for space in spaces:
                if space.get("next") is self.next:  # The step may have assigned to that name.
                    del space["next"]

        with followed_by(withdraw):
            _asking.set(ask_if_known)
            for space in spaces:
                space["next"] = self.next
            with ExitStack() as stack:
                for kind, name in ways:
                    if name != "__next__" and type(method := _member(kind, name)) is FunctionType:
                        stack.enter_context(replaced(kind, name, _Method(method)))
                yield


class _Method:
    """Stands for a method of a source's class during a call. Other threads get the method."""

    def __init__(self, method: FunctionType) -> None:
        @functools.wraps(method)
        def seen(source: Any, /, *args: Any, **named: Any) -> Any:
            return _asked(source, functools.partial(method, source, *args, **named))

        self.__wrapped__, self._seen = method, seen

    def __get__(self, source: Any, kind: type | None = None) -> Any:
        is_seen = source is not None and _asking.get() is not None
        return (self._seen if is_seen else self.__wrapped__).__get__(source, kind)


def _is_source(thing: Any) -> bool:
    kind: type = type(thing)
    return bool(_ways_to_fetch(kind))


@functools.lru_cache(1024)
def _ways_to_fetch(kind: Any) -> tuple[str, ...]:
    """The methods by which its objects hand out data. The user's own environment is rewound."""
    if hasattr(kind, "__next__"):
        return ("__next__",)
    is_environment = hasattr(kind, "step") and hasattr(kind, "reset")
    ways = ("step", "reset") if is_environment else ("get",) * hasattr(kind, "get_nowait")
    methods = [_member(kind, name) for name in ways]
    if not all(isinstance(each, FunctionType | _Method) for each in methods):
        return ()
    if is_users_class(kind) or (is_environment and not _takes_only_an_action(methods[0])):
        return ()
    return ways


def _member(kind: type, name: str) -> Any:
    return inspect.getattr_static(kind, name, None)


def _takes_only_an_action(step: Any) -> bool:
    """An environment that is given its state too computes, and so can simply be run again."""
    parameters = list(inspect.signature(inspect.unwrap(step)).parameters.values())[1:]
    needed = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    return sum(p.kind is not p.VAR_POSITIONAL for p in needed) <= 1 and bool(needed)


def _spaces_that_call_next(reach: Reachable) -> list[dict[str, Any]]:
    functions = [each for each in reach.seen.values() if type(each) is FunctionType]
    return [
        each.__globals__
        for each in functions
        if "next" in names_in(each.__code__) and not is_installed(each.__code__.co_filename)
    ]
