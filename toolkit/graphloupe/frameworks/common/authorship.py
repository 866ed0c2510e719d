"""Telling a step's changes to Python variables from those that other threads make meanwhile.

Python does not record who wrote what. While no other thread of the user's exists, every change is
the step's. In company, the evidence is which names each side's code assigns to, and which list
and dict methods this thread was seen to call.
"""

from __future__ import annotations

import functools
import sys
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from graphloupe.frameworks.common.code_names import assigned_in, names_in
from graphloupe.frameworks.common.slots import Slot
from graphloupe.ir.user_code import is_installed

_BYSTANDERS = frozenset(
    {"graphloupe", "ipykernel", "IPython", "debugpy", "pydevd", "_pydevd_bundle", "tqdm", "torch"}
)
"""The packages whose threads leave the user's variables alone."""
_FEEDS_WORKERS = "multiprocessing.queues"
_IMPLICIT = ("__call__", "forward")
_MUTATORS = frozenset(
    {"append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault", "popitem"}
)


class Authorship:
    """Tells which changes an unobserved call made: all, unless the evidence shows otherwise.

    The call starts now. `codes` is the step's code, and then all other code that it can reach.
    """

    def __init__(self, codes: Sequence[CodeType] = ()) -> None:
        self._reachable = codes
        self._company = _company()

    @property
    def alone(self) -> bool:
        """Whether no other thread can have made a change."""
        return not self._company and not _company()

    @property
    def alone_in_users_code(self) -> bool:
        """Whether any other threads are in libraries' code, as a logger's is."""
        return self.alone or all(is_installed(code.co_filename) for code in self._foreign_codes)

    def owns(self, slot: Slot) -> bool:
        """Whether the step, and no other thread, changed this slot."""
        if self.alone:
            return True
        return self.assigns(slot) if slot.is_new else not self.is_foreign(slot)

    def assigns(self, slot: Slot) -> bool:
        """Whether the step's code assigns to this name."""
        return any(slot.word in assigned_in(code) for code in self._own_codes)

    def is_foreign(self, slot: Slot) -> bool:
        """Whether only another thread's code assigns to this name."""
        theirs = any(slot.word in assigned_in(code) for code in self._foreign_codes)
        return theirs and not self.assigns(slot)

    def who_names(self, names: frozenset[str]) -> tuple[bool, bool]:
        """Whether the step's code uses one of these names, and whether another thread's does."""

        def uses(code: CodeType) -> bool:
            return not is_installed(code.co_filename) and not names.isdisjoint(names_in(code))

        return any(map(uses, self._own_codes)), any(map(uses, self._foreign_codes))

    @functools.cached_property
    def _own_codes(self) -> set[CodeType]:
        return _callable_from(self._reachable) - self._foreign_codes

    @functools.cached_property
    def _foreign_codes(self) -> set[CodeType]:
        company, frames = {**self._company, **_company()}, sys._current_frames()
        codes = {getattr(target, "__code__", None) for target in company.values()}
        for ident in company.keys() & frames.keys():
            codes.update(frame.f_code for frame, _ in traceback.walk_stack(frames[ident]))
        return {code for code in codes if code is not None}

    def without_own_changes(self, before: list[Any], now: list[Any], key: int) -> list[Any]:
        """What the list with the id `key` would hold now, had the step not run."""
        return before if self.alone else now


class Witness(Authorship):
    """Tells which changes a call made under `observing`: in company, only those that were seen.

    `made` says whether a value can only have come from the call, as a tracer does.
    """

    def __init__(self, made: Callable[[Any], bool]) -> None:
        super().__init__()
        self._made = made
        self._own_codes = set()
        self._claimed: set[tuple[int, Any]] = set()
        self._changed_dicts: set[int] = set()
        self._added: dict[int, list[Any]] = defaultdict(list)
        self._removed: dict[int, list[Any]] = defaultdict(list)
        self._entered: list[Any] = []

    @property
    def alone(self) -> bool:
        return super().alone and threading.Thread.start.__code__ not in self._own_codes

    def may_have_run(self, is_wanted: Callable[[CodeType], bool]) -> bool:
        """Whether the call ran such code. Under a profiler nothing is seen, so it may have."""
        return not self._own_codes or any(map(is_wanted, self._own_codes))

    def claim(self, slot: Slot) -> None:
        """Note a change that was made on the call's behalf."""
        self._claimed.add(slot.place)

    def claim_items(self, container: list[Any], before: list[Any]) -> None:
        """Note that a list was changed from `before` on the call's behalf."""
        now = container[:]
        self._removed[id(container)] += without(before, now)
        self._added[id(container)] += without(now, before)

    def owns(self, slot: Slot) -> bool:
        if self.alone or slot.place in self._claimed or self._made(slot.get()):
            return True
        by_method = id(slot.holder) in self._changed_dicts and not self.is_foreign(slot)
        return by_method or self.assigns(slot)

    @contextmanager
    def observing(self, containers: Iterable[Any]) -> Iterator[None]:
        """Note the code that this thread runs, and its calls of these containers' methods."""
        if sys.getprofile() is not None:  # A profiler has the hook, and could not be put back.
            yield
            return
        known, note_code = {id(each) for each in containers}, self._own_codes.add

        def observe(frame: FrameType, event: str, function: Any) -> None:
            if event == "call":
                note_code(frame.f_code)
            elif function is not None and event != "return" and function.__name__ in _MUTATORS:
                container = getattr(function, "__self__", None)
                if id(container) in known:
                    self._note(container, function.__name__, event)

        try:
            sys.setprofile(observe)
            yield
        finally:
            sys.setprofile(None)

    def _note(self, container: Any, method: str, event: str) -> None:
        if not isinstance(container, list):
            self._changed_dicts.add(id(container))
        elif event == "c_call":
            self._entered = container[:]
        elif method == "append":
            # If it grew by more, another thread came between, and the new items are left alone.
            new = container[len(self._entered) :]
            self._added[id(container)] += new if len(new) == 1 else []
        elif method in ("extend", "insert"):
            self.claim_items(container, self._entered)
        else:
            self._removed[id(container)] += without(self._entered, container[:])

    def without_own_changes(self, before: list[Any], now: list[Any], key: int) -> list[Any]:
        if self.alone:
            return before
        survivors = without([*self._removed[key], *now], self._added[key])
        taken_by_others = without(before, survivors)
        added_by_others = [each for each in without(survivors, before) if not self._made(each)]
        return [*without(before, taken_by_others), *added_by_others]


def without(items: list[Any], others: list[Any]) -> list[Any]:
    """`items` with one occurrence of each of `others` taken out, by identity."""
    unwanted, rest = Counter(map(id, others)), []
    for item in items:
        if unwanted[id(item)]:
            unwanted[id(item)] -= 1
        else:
            rest.append(item)
    return rest


def _company() -> dict[Any, Any]:
    """What each other thread that may use the user's variables runs, by the thread's id."""
    found, this = {}, threading.current_thread()
    for thread in threading.enumerate():
        target = vars(thread).get("_target") or type(thread).run
        module = str(getattr(target, "__module__", ""))
        is_bystander = module.partition(".")[0] in _BYSTANDERS or module == _FEEDS_WORKERS
        if thread is not this and not is_bystander:
            found[thread.ident] = target
    return found


def _callable_from(codes: Sequence[CodeType]) -> set[CodeType]:
    """The first code and all functions, but of the methods only those that these name."""
    methods = {each for each in codes if _is_method(each)} - set(codes[:1])
    found = [each for each in codes if each not in methods]
    for code in found:
        named = {each for each in methods if each.co_name in (*names_in(code), *_IMPLICIT)}
        methods -= named
        found += named
    return set(found)


def _is_method(code: CodeType) -> bool:
    return "." in code.co_qualname.rpartition("<locals>.")[2]
