"""What a step fetches for itself from an iterator, a queue or a library's environment.

None of those can be rewound. So each answer is kept, and a later run of the call is given it again,
which also takes nothing more from the user's data.
"""

from __future__ import annotations

import builtins
import copy
import functools
import queue
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from graphloupe.frameworks.common.code_names import names_in
from graphloupe.frameworks.common.reachable import is_users_class
from graphloupe.frameworks.common.retyping import replaced
from graphloupe.frameworks.torch import compat, nests
from graphloupe.frameworks.torch.arrays import is_plain
from graphloupe.frameworks.torch.monitor import interception
from graphloupe.frameworks.torch.monitor.lineage import RandomState
from graphloupe.frameworks.torch.reach import Reach
from graphloupe.frameworks.torch.trace.observer import plainly
from graphloupe.ir.user_code import is_installed

_MOST_ANSWERS = 4096
Ask = Callable[[Any, Callable[[], Any]], Any]
"""Is given a source, and the function that would fetch from it."""

_asking: ContextVar[Ask | None] = ContextVar("asking", default=None)


class _Answer(NamedTuple):
    value: Any
    ended: BaseException | None
    """What was raised in place of a value, since the source had no more."""
    random: RandomState
    """As the fetch left it. A loader draws numbers to shuffle and to augment."""


class Fetches:
    """The answers that one call had from the sources within its reach."""

    def __init__(self, reach: Reach) -> None:
        self._sources = {id(each): each for each in reach.others if _ways_to_fetch(each)}
        self._spaces = _spaces_that_call_next(reach) if self._sources else []
        self._answers: dict[int, list[_Answer]] = {}
        self._stand_ins: dict[int, Any] = {}
        """For each kept tensor, by its id, the one that every later run is handed."""

    def __bool__(self) -> bool:
        return bool(self._answers)

    @contextmanager
    def keeping(self, fetched: Callable[[Any], None]) -> Iterator[None]:
        """Keep each answer. `fetched` is shown those of its tensors that are kept."""

        def ask(source: Any, fetch: Callable[[], Any]) -> Any:
            answers = self._answers.setdefault(id(source), [])
            try:
                value = fetch()
            except (StopIteration, queue.Empty) as error:
                answers.append(_Answer(None, copy.copy(error), RandomState.now()))
                raise
            with plainly():
                tensors = list(filter(is_plain, nests.leaves(value).values()))
                if len(answers) < _MOST_ANSWERS and all(t.grad_fn is None for t in tensors):
                    answers.append(_Answer(_rebuilt(value, _cloned), None, RandomState.now()))
                    for tensor in tensors:
                        fetched(tensor)
                else:  # It computes with the model, and so is a part of the call.
                    self._sources.pop(id(source), None)
            return value

        with self._intercepted(ask):
            yield

    @contextmanager
    def repeating(self, fetched: Callable[[Any], None]) -> Iterator[None]:
        """Give the kept answers again. A source is asked only for what goes beyond them."""
        counts: Counter[int] = Counter()

        def stand_in(kept: Any) -> Any:
            if id(kept) not in self._stand_ins:
                self._stand_ins[id(kept)] = _cloned(kept)
            tensor = self._stand_ins[id(kept)]
            tensor.grad = None
            tensor.data.copy_(kept)  # An earlier run may have written to it.
            fetched(tensor)
            return tensor

        def ask(source: Any, fetch: Callable[[], Any]) -> Any:
            answers, at = self._answers.get(id(source), ()), counts[id(source)]
            if at >= len(answers):
                return fetch()
            counts[id(source)] += 1
            answers[at].random.restore()
            if (ended := answers[at].ended) is not None:
                raise copy.copy(ended)
            with plainly():
                return _rebuilt(answers[at].value, stand_in)

        with self._intercepted(ask):
            yield

    @contextmanager
    def _intercepted(self, ask: Ask) -> Iterator[None]:
        def ask_if_known(source: Any, fetch: Callable[[], Any]) -> Any:
            if id(source) not in self._sources:
                return fetch()
            token = _asking.set(None)  # What the source itself fetches is its own affair.
            try:
                with interception.suspended():
                    return ask(source, fetch)
            finally:
                _asking.reset(token)

        with ExitStack() as stack:
            stack.callback(_asking.reset, _asking.set(ask_if_known))
            for space in self._spaces:
                if "next" not in space:
                    stack.callback(space.pop, "next", None)
                    space["next"] = _next
            for source in list(self._sources.values()):
                for name in _ways_to_fetch(source):
                    if name != "__next__" and name not in vars(source):
                        stack.enter_context(replaced(source, name, _Method(source, name)))
            yield


@compat.never_compiled
def _next(iterator: Any, /, *default: Any) -> Any:
    """Stands for `next` in the user's modules during a call."""
    if torch.compiler.is_dynamo_compiling() or (ask := _asking.get()) is None:
        return builtins.next(iterator, *default)
    return ask(iterator, functools.partial(builtins.next, iterator, *default))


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


def _spaces_that_call_next(reach: Reach) -> list[dict[str, Any]]:
    functions = [each for each in reach.seen.values() if type(each) is FunctionType]
    return [
        each.__globals__
        for each in functions
        if "next" in names_in(each.__code__) and not is_installed(each.__code__.co_filename)
    ]


def _cloned(tensor: Any) -> Any:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a batch, which a step may well change in place, with `change` of each tensor."""
    if is_plain(value):
        return change(value)
    if type(value) is np.ndarray:
        return value.copy()
    if type(value) in (list, tuple):
        return type(value)([_rebuilt(each, change) for each in value])
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        twin.update({key: _rebuilt(each, change) for key, each in value.items()})
        return twin
    parts: Mapping[str, Any] = nests.leaves(value)
    if "" in parts:
        return value
    return nests.replaced(value, {path: _rebuilt(each, change) for path, each in parts.items()})
