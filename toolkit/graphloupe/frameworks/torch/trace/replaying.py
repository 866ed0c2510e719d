"""Any value of a traced call, by running the ops behind it again on their own device.

The user's code does not run, and nothing of the user's is written to.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from graphloupe.frameworks.torch.trace.observer import plainly
from graphloupe.frameworks.torch.trace.recipes import (
    Made,
    OpCall,
    Outside,
    Unseen,
    View,
    blank,
    copied,
    is_allocated,
    seen_as,
)
from graphloupe.frameworks.torch.trace.tracer import ALLOCATORS
from graphloupe.frameworks.torch.trace.values import measure
from graphloupe.record.errors import UnavailableError
from graphloupe.record.graph import topological
from graphloupe.record.values import Stats

_DRIFT = 0.05
"""The share of its range by which a value may move, as kernels that add in any order make it."""


class Replayer:
    """Holds at most `budget` bytes of values. A view is had for nothing from what it looks at.

    `pulse` is called before each op, and `describe` names a value for an error.
    """

    def __init__(
        self,
        values: Sequence[Made],
        budget: int,
        pulse: Callable[[], None],
        describe: Callable[[int], str],
    ) -> None:
        self.budget = budget
        self.runs = 0
        self._values = values
        self._pulse = pulse
        self._describe = describe
        self._held: dict[int, Any] = {}
        """The most recently used come last."""
        self._checked: set[int] = set()
        self._seen_unchanged: set[int] | None = None

    def holds(self, id: int) -> bool:
        return self._is_at_hand(self._root(id))

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Inside, the user changes nothing, so each tensor of theirs is checked only once."""
        self._seen_unchanged = set()
        try:
            yield
        finally:
            self._seen_unchanged = None

    def release(self) -> None:
        self._held = {}

    def tensor(self, id: int) -> Any:
        """One value that is held. It is refused if it is not what the traced call had."""
        root = self._root(id)
        if root in self._held:
            self._held[root] = self._held.pop(root)
        with plainly():
            tensor = self._at_hand(root)
            self._check(root, tensor)
            return seen_as(self._values[id].ref, tensor, self._values[root].ref)

    def fetch(self, ids: Collection[int]) -> None:
        """Hold as many of these as fit the budget, the first ones first, and the first anyway."""
        chosen: set[int] = set()
        room = self.budget
        for root in dict.fromkeys(map(self._root, ids)):
            size = self._values[root].ref.nbytes
            if (root in self._held or not self._is_at_hand(root)) and (size <= room or not chosen):
                chosen.add(root)
                room -= size
        missing = chosen - self._held.keys()
        if not missing:
            return
        run = self.stream(missing)  # It takes what it starts from before room is made.
        spare = [id for id in self._held if id not in chosen]
        room -= sum(self._values[id].ref.nbytes for id in spare)
        for id in spare:
            if room < 0:
                room += self._values[id].ref.nbytes
                del self._held[id]
        for id, tensor in run:
            self._held[id] = tensor
            self._checked.discard(id)

    def stream(self, wanted: Collection[int]) -> Iterator[tuple[int, Any]]:
        """The wanted values, each as it is made. The others are let go after their last use."""
        order = sorted(topological(wanted, self._needs))
        live = {id: self._held[id] for id in order if id in self._held}
        self.runs += not all(map(self.holds, wanted))
        return self._run(order, live, set(wanted))

    def _run(
        self, order: Sequence[int], live: dict[int, Any], wanted: set[int]
    ) -> Iterator[tuple[int, Any]]:
        needs = {id: () if id in live else self._needs(id, held=False) for id in order}
        readers = Counter(arg for id in order for arg in needs[id])
        for id in order:
            if id not in live:
                self._pulse()
                with plainly():
                    operands = [live[arg] for arg in needs[id]]
                    made = self._computed(id, operands) if operands else self._first(id)
                live.update((each, made[each]) for each in made if each in needs and each >= id)
                del operands, made
            if id in wanted:
                yield id, live[id]
            readers.subtract(needs[id])
            for spent in (id, *needs[id]):
                if not readers[spent]:
                    live.pop(spent, None)

    def _needs(self, id: int, *, held: bool = True) -> tuple[int, ...]:
        is_known = self._is_kept(id) or (held and id in self._held)
        return (
            () if is_known or isinstance(self._values[id].recipe, Unseen) else self._values[id].args
        )

    def _first(self, id: int) -> dict[int, Any]:
        """A value that needs no other."""
        made = self._values[id]
        if self._is_kept(id):
            return {id: self._at_hand(id)}
        if isinstance(made.recipe, Unseen):
            if not made.recipe.name.startswith(ALLOCATORS):
                raise self._not_kept(id)
            return {id: blank(made.ref).zero_()}  # It is usually overwritten before it is read.
        return self._computed(id, [])

    def _computed(self, id: int, operands: Sequence[Any]) -> dict[int, Any]:
        made = self._values[id]
        results = self.compute(made, operands)
        ids = made.recipe.results if isinstance(made.recipe, OpCall) else [id]
        return {each: tensor for each, tensor in zip(ids, results, strict=True) if each is not None}

    def compute(self, made: Made, operands: Sequence[Any]) -> list[Any]:
        """All results of a value's recipe, from tensors laid out as its operands were."""
        bases = [self._values[arg].ref for arg in made.args]
        if isinstance(made.recipe, OpCall):
            return made.recipe.run(operands, bases)
        if isinstance(made.recipe, View):
            return [seen_as(made.ref, operands[0], bases[0])]
        whole = copied(seen_as(made.ref, operands[0], bases[0]), made.ref)
        seen_as(bases[1], whole, made.ref).copy_(operands[1])
        return [whole]

    def _root(self, id: int) -> int:
        while isinstance(self._values[id].recipe, View):
            id = self._values[id].args[0]
        return id

    def _is_kept(self, id: int) -> bool:
        made = self._values[id]
        if isinstance(made.recipe, Unseen) and made.recipe.copy is not None:
            return True
        return made.scalar is not None or isinstance(made.recipe, Outside)

    def _is_at_hand(self, id: int) -> bool:
        return id in self._held or self._is_kept(id)

    def _at_hand(self, id: int) -> Any:
        made = self._values[id]
        if id in self._held:
            return self._held[id]
        if made.scalar is not None:
            return made.scalar
        assert isinstance(made.recipe, Outside | Unseen)
        if made.recipe.copy is not None:
            return made.recipe.copy
        assert isinstance(made.recipe, Outside)
        return self._unchanged(id, made.recipe.memory)

    def _unchanged(self, id: int, memory: Any) -> Any:
        """The user's own tensor, if it still has the values that the call found."""
        made = self._values[id]
        seen = set() if self._seen_unchanged is None else self._seen_unchanged
        if is_allocated(made.ref, memory) and (id in seen or _same(measure(memory), made.stats)):
            seen.add(id)
            return memory
        raise UnavailableError(
            f"{self._describe(id)} has changed since this call, and no copy of it was kept.",
            "Look at a call before the next update.",
        )

    def _check(self, id: int, tensor: Any) -> None:
        made = self._values[id]
        if id in self._checked or self._is_kept(id):
            return
        if isinstance(made.recipe, Unseen):
            raise self._not_kept(id)
        # An op's later results may be workspaces, which it fills only in part.
        is_first = not isinstance(made.recipe, OpCall) or made.recipe.results[0] == id
        if is_first and not _alike(measure(tensor), made.stats):
            raise UnavailableError(
                f"{self._describe(id)} had other values when its ops were run again.",
                "Code that PyTorch does not see, such as a kernel of your own, may write to it.",
            )
        self._checked.add(id)

    def _not_kept(self, id: int) -> UnavailableError:
        return UnavailableError(
            f"{self._describe(id)} cannot be computed again, and there was no room to keep it.",
            "A larger memory_budget keeps more.",
        )


def _same(now: Stats, then: Stats) -> bool:
    """Equal, but for the mean's last digits, which depend on the way that it was measured."""
    slack = 1e-6 * max(abs(then.min or 0), abs(then.max or 0))
    is_near = math.isclose(now.mean or 0, then.mean or 0, abs_tol=slack)
    return is_near and replace(now, mean=then.mean) == then


def _alike(again: Stats, first: Stats) -> bool:
    kinds = [(bool(each.nan), bool(each.inf), each.min is None) for each in (again, first)]
    if kinds[0] != kinds[1] or again.size != first.size:
        return False
    ends = [(a, b) for a, b in ((again.min, first.min), (again.max, first.max)) if b is not None]
    slack = _DRIFT * max((abs(b) for _, b in ends), default=0)
    return all(math.isclose(a or 0, b, abs_tol=slack) for a, b in ends)
