"""Running steps in an order that holds few arrays at once. Each goes after its last use."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphloupe.frameworks.jax.trace.scheduling import in_lean_order
from graphloupe.frameworks.jax.trace.steps import Ran, Variable


@dataclass(eq=False, slots=True)
class Held:
    """A variable with its array, once that is made. The array lives as long as this does."""

    variable: Variable
    array: Any = None


class Task(NamedTuple):
    """A step that is yet to run."""

    operands: Sequence[Held]
    results: Sequence[Held]


def execute(tasks: dict[Ran, Task]) -> Iterator[tuple[Ran, Task]]:
    """Run the tasks, and give each as it is done. They are taken out of the dict one by one."""
    for step in in_lean_order(list(tasks)):
        task = tasks.pop(step)
        _run(step, task)
        yield step, task


def _run(step: Ran, task: Task) -> None:
    arrays = step.run(*(each.array for each in task.operands))
    for result, array in zip(task.results, arrays, strict=True):
        result.array = array


def replay(
    steps: Sequence[Ran],
    known: Mapping[Variable, Any],
    wanted: Collection[Variable],
    pulse: Callable[[], None] = lambda: None,
) -> Iterator[tuple[Variable, Any]]:
    """Each wanted variable with its array, as it is made. `pulse` is called after each step."""
    yield from ((variable, known[variable]) for variable in wanted if variable in known)
    missing = {variable for variable in wanted if variable not in known}
    for _, task in execute(_tasks(_leading_to(missing, steps, known), known)):
        pulse()
        yield from (
            (each.variable, each.array) for each in task.results if each.variable in missing
        )


def _tasks(steps: Sequence[Ran], known: Mapping[Variable, Any]) -> dict[Ran, Task]:
    made = {variable: Held(variable) for step in steps for variable in step.results}

    def read(variable: Variable) -> Held:
        return Held(variable, known[variable]) if variable in known else made[variable]

    return {
        step: Task(list(map(read, step.operands)), [made[each] for each in step.results])
        for step in steps
    }


def _leading_to(
    targets: Collection[Variable], steps: Sequence[Ran], known: Collection[Variable]
) -> list[Ran]:
    missing, needed = set(targets), []
    for step in reversed(steps):
        if not missing.isdisjoint(step.results):
            needed.append(step)
            missing.update(operand for operand in step.operands if operand not in known)
    return needed[::-1]
