"""An order for a call's steps that holds few arrays at once.

A jaxpr's own order is wasteful. It computes a derivative's factors in the forward pass, and an
optimizer takes every weight through one stage before the next. So a cheap step waits until its
result is needed, unless running it frees as much memory as it takes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from graphloupe.frameworks.jax.trace.kernels import EXACT, MOVES
from graphloupe.frameworks.jax.trace.steps import Ran, Variable

_CHEAP = {*EXACT, *MOVES, "exp", "log", "log1p", "tanh", "logistic", "erf", "rsqrt", "pow"}


def in_lean_order(steps: Sequence[Ran]) -> list[Ran]:
    """The same steps, each still after those that make its operands."""
    schedule = _Schedule(steps)
    ends = {step for step in steps if not schedule.readers_of(step)}
    for step in steps:
        if step in ends or step.primitive not in _CHEAP:
            schedule.reach(step)
    return list(schedule.done)


class _Schedule:
    def __init__(self, steps: Sequence[Ran]) -> None:
        self.done: dict[Ran, None] = {}
        self._position = {step: at for at, step in enumerate(steps)}
        self._maker = {result: step for step in steps for result in step.results}
        self._waiting: dict[Variable, dict[Ran, None]] = {result: {} for result in self._maker}
        """For each result, its readers that have not run."""
        for step in steps:
            for operand in self._computed(step):
                self._waiting[operand][step] = None

    def _computed(self, step: Ran) -> list[Variable]:
        return [each for each in dict.fromkeys(step.operands) if each in self._maker]

    def readers_of(self, step: Ran) -> list[Ran]:
        return [reader for result in step.results for reader in self._waiting[result]]

    def reach(self, goal: Ran) -> None:
        """Add a step, after those of its ancestors that have not run."""
        needed, pending = set(), [goal]
        while pending:
            if (step := pending.pop()) not in needed and step not in self.done:
                needed.add(step)
                pending += [self._maker[each] for each in self._computed(step)]
        for step in sorted(needed, key=self._position.__getitem__):
            self._add(step)

    def _add(self, first: Ran) -> None:
        """Add a step, and then each that frees memory as a result."""
        pending = [first]
        while pending:
            if (step := pending.pop()) in self.done:
                continue
            self.done[step] = None
            for operand in self._computed(step):
                del self._waiting[operand][step]
            touched = (self._waiting[each] for each in (*self._computed(step), *step.results))
            last_readers = [next(iter(readers)) for readers in touched if len(readers) == 1]
            pending += filter(self._is_free, last_readers)

    def _is_free(self, step: Ran) -> bool:
        """Whether a step can run now, and frees as many bytes as its results take."""
        operands = self._computed(step)
        freed = [each for each in operands if len(self._waiting[each]) == 1]
        is_ready = all(self._maker[each] in self.done for each in operands)
        return is_ready and _bytes(step.results) <= _bytes(freed)


def _bytes(variables: Iterable[Variable]) -> int:
    return sum(each.aval.size * each.aval.dtype.itemsize for each in variables)
