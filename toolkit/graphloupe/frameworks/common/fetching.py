"""What a step fetches for itself from an iterator, a queue or a library's environment.

None of those can be rewound. So each answer is kept, and a later run of the call is given it again,
which also takes nothing more from the user's data.
"""

from __future__ import annotations

import builtins
import copy
import functools
import queue
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from graphloupe.frameworks.common.code_names import names_in
from graphloupe.frameworks.common.reachable import Reachable, is_users_class
from graphloupe.frameworks.common.retyping import replaced
from graphloupe.ir.user_code import is_installed

_MOST_ANSWERS = 4096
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
    if (ask := _asking.get()) is None:
        return builtins.next(iterator, *default)
    return ask(iterator, functools.partial(builtins.next, iterator, *default))


class Fetches(ABC):
    """The answers that one call had from those of `things` that hand out data."""

    next: Callable[..., Any] = staticmethod(seen_next)

    def __init__(self, reach: Reachable, things: Iterable[Any]) -> None:
        self._sources = {id(each): each for each in things if _ways_to_fetch(each)}
        self._spaces = _spaces_that_call_next(reach) if self._sources else []
        self._answers: dict[int, list[_Answer]] = {}

    def __bool__(self) -> bool:
        return bool(self._answers)

    @abstractmethod
    def is_data(self, value: Any) -> bool:
        """False for an answer that was computed with the model, and so is a part of the call."""

    @abstractmethod
    def random_state(self) -> Restorable: ...

    def unobserved(self) -> AbstractContextManager[Any]:
        """The context in which a source does its work."""
        return nullcontext()

    @contextmanager
    def keeping(self, copied: Callable[[Any], Any]) -> Iterator[None]:
        """Keep what `copied` makes of each answer."""

        def ask(source: Any, fetch: Callable[[], Any]) -> Any:
            answers = self._answers.setdefault(id(source), [])
            try:
                value = fetch()
            except (StopIteration, queue.Empty) as error:
                answers.append(_Answer(None, copy.copy(error), self.random_state()))
                raise
            if len(answers) < _MOST_ANSWERS and self.is_data(value):
                answers.append(_Answer(copied(value), None, self.random_state()))
            else:
                self._sources.pop(id(source), None)
            return value

        with self._intercepted(ask):
            yield

    @contextmanager
    def repeating(self, copied: Callable[[Any], Any]) -> Iterator[None]:
        """Give what `copied` makes of the kept answers. A source is asked only beyond them."""
        counts: Counter[int] = Counter()

        def ask(source: Any, fetch: Callable[[], Any]) -> Any:
            answers, at = self._answers.get(id(source), ()), counts[id(source)]
            if at >= len(answers):
                return fetch()
            counts[id(source)] += 1
            answers[at].random.restore()
            if (ended := answers[at].ended) is not None:
                raise copy.copy(ended)
            return copied(answers[at].value)

        with self._intercepted(ask):
            yield

    @contextmanager
    def _intercepted(self, ask: Ask) -> Iterator[None]:
        def ask_if_known(source: Any, fetch: Callable[[], Any]) -> Any:
            if id(source) not in self._sources:
                return fetch()
            token = _asking.set(None)  # What the source itself fetches is its own affair.
            try:
                with self.unobserved():
                    return ask(source, fetch)
            finally:
                _asking.reset(token)

        with ExitStack() as stack:
            stack.callback(_asking.reset, _asking.set(ask_if_known))
            for space in self._spaces:
                if "next" not in space:
                    stack.callback(space.pop, "next", None)
                    space["next"] = self.next
            for source in list(self._sources.values()):
                for name in _ways_to_fetch(source):
                    if name != "__next__" and name not in vars(source):
                        stack.enter_context(replaced(source, name, _Method(source, name)))
            yield


class _Method:
    """Stands for a source's method during a call. A copy of the source gets its own."""

    def __init__(self, source: Any, name: str) -> None:
        self._source, self._name = source, name

    def __call__(self, *args: Any, **named: Any) -> Any:
        method = getattr(type(self._source), self._name)
        fetch = functools.partial(method, self._source, *args, **named)
        return fetch() if (ask := _asking.get()) is None else ask(self._source, fetch)


def _ways_to_fetch(thing: Any) -> tuple[str, ...]:
    """The methods by which an object hands out data. The user's own environment is rewound."""
    kind = type(thing)
    if kind in (dict, list, tuple, FunctionType):
        return ()
    if hasattr(kind, "__next__"):
        return ("__next__",)
    is_environment = hasattr(kind, "step") and hasattr(kind, "reset")
    ways = ("step", "reset") if is_environment else ("get",) * hasattr(kind, "get_nowait")
    return ways if ways and kind.__dictoffset__ and not is_users_class(kind) else ()


def _spaces_that_call_next(reach: Reachable) -> list[dict[str, Any]]:
    functions = [each for each in reach.seen.values() if type(each) is FunctionType]
    return [
        each.__globals__
        for each in functions
        if "next" in names_in(each.__code__) and not is_installed(each.__code__.co_filename)
    ]
