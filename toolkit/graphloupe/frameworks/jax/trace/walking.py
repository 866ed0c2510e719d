"""Running a jaxpr one equation at a time, and writing down each as a step.

Calls are entered, and a `cond` takes its branch. A short loop is walked whole. Of a long one, only
the first turn and those where NaN or Inf begins are walked; each stretch between them is one step.
Steps run only when the walk needs a value, or at its end, so that their order can be chosen. The
recursion follows the nesting of the user's functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend import core

from graphloupe.frameworks.common.errors import UnsupportedError
from graphloupe.frameworks.jax import compat
from graphloupe.frameworks.jax.arrays import require_array
from graphloupe.frameworks.jax.trace.kernels import run_equation
from graphloupe.frameworks.jax.trace.loops import NEVER, Scan, While, unbatched
from graphloupe.frameworks.jax.trace.replaying import Held, Task, execute
from graphloupe.frameworks.jax.trace.sites import Site, is_users_part, site_of
from graphloupe.frameworks.jax.trace.steps import ROW, STACK, Ran, Variable, computation, passed_on
from graphloupe.record.errors import UnavailableError

MOST_WALKED = 5000
"""A loop of more equations than this, over all its turns, is walked only in part."""
_MOST_SHARED_TURNS = 8


Observe = Callable[[Ran, Sequence[Any], Sequence[Any]], None]
"""It is given each step, with the arrays of its operands and of its results."""

_row = jax.jit(lambda sequence, at: [lax.dynamic_index_in_dim(sequence, at, keepdims=False)])


@partial(jax.jit, static_argnums=0)
def _joined(rank: int, *pieces: Any) -> list[Any]:
    return [jnp.concatenate([each if each.ndim == rank else each[None] for each in pieces])]


class Walk:
    """The steps of one call of a jaxpr, in order."""

    def __init__(self, observe: Observe) -> None:
        self._observe, self._bind = observe, run_equation
        self._scan_of, self._while_of = cache(Scan), cache(While)
        self._troubled: dict[Any, set[int]] = {}
        """The rows at which a scan went bad. A forward scan shares them with its backward twin."""
        self.is_lopsided = False
        """Whether a backward scan went bad at a row that was not walked in the forward one."""

    def run(self, closed: Any, arrays: Sequence[Any], site: Site) -> None:
        """Walk the jaxpr afresh, with what earlier walks have found out about its scans."""
        self.steps: list[Ran] = []
        self._tasks: dict[Ran, Task] = {}
        self._observed: set[Ran] = set()
        self.inputs = [Variable(aval) for aval in closed.in_avals]
        self.is_lopsided, self._allowance = False, MOST_WALKED
        self._rows: dict[Variable, dict[int, Variable]] = {}
        self._captured: dict[int, Variable] = {}
        self._forward: dict[Any, Sequence[Variable]] = {}
        operands = list(map(Held, self.inputs, arrays))
        self.outputs = [each.variable for each in self._inline(closed, operands, site, root=True)]
        self._catch_up()

    def _catch_up(self) -> None:
        for step, task in execute(self._tasks):
            self._observe(step, _arrays(task.operands), _arrays(task.results))
            self._observed.add(step)

    def cut(self) -> None:
        """After an error, keep only the steps that have run. The walk then has no outputs."""
        self._tasks.clear()
        self.steps, self.outputs = [step for step in self.steps if step in self._observed], []

    def _values(self, held: Sequence[Held]) -> list[Any]:
        """The arrays that the walk needs to find its way."""
        if any(each.array is None for each in held):
            self._catch_up()
        return _arrays(held)

    def leaves(self, arrays: Sequence[Any]) -> dict[Variable, Any]:
        """The value of each input, given these, and of each constant."""
        read = [*(operand for step in self.steps for operand in step.operands), *self.outputs]
        constants = {each: each.constant for each in read if each.constant is not None}
        return dict(zip(self.inputs, arrays, strict=True)) | constants

    def _inline(
        self, closed: Any, operands: Sequence[Held], outer: Site, *, root: bool = False
    ) -> list[Held]:
        jaxpr, constants = compat.opened(closed)
        living = dict(zip(jaxpr.invars, operands, strict=True))
        captured = dict(zip(jaxpr.constvars, constants, strict=True))

        def read(atom: Any, equation: Any, site: Site) -> Held:
            if not isinstance(atom, core.Literal) and atom not in captured:
                return living[atom]
            value = atom.val if isinstance(atom, core.Literal) else captured[atom]
            constant = Variable(atom.aval, value, (equation, site))
            if atom.aval.shape:
                constant = self._captured.setdefault(id(value), constant)
            return Held(constant, value)

        for equation, dying in zip(jaxpr.eqns, compat.last_uses(jaxpr), strict=True):
            if not compat.only_has_effects(equation):
                site = site_of(equation, outer)
                args = [read(atom, equation, site) for atom in equation.invars]
                results = self._equation(equation, args, site, root and len(jaxpr.eqns) == 1)
                living.update(zip(equation.outvars, results, strict=True))
                del args, results
            for variable in dying:
                living.pop(variable, None)
        return [read(atom, None, outer) for atom in jaxpr.outvars]

    def _equation(self, equation: Any, args: list[Held], site: Site, root: bool) -> list[Held]:
        if (body := compat.called(equation)) is not None:
            title = equation.params.get("name", "<")
            if not root and not title.startswith("<") and is_users_part(compat.opened(body)[0]):
                site = site.within(title)
            return self._inline(body, args, site, root=root)
        return self._control(equation, args, site)

    def _control(self, equation: Any, args: list[Held], site: Site) -> list[Held]:
        """Enter a loop, a branch or a solver, and take any other equation as one step."""
        name, params = equation.primitive.name, equation.params
        if name == "custom_linear_solve":
            return self._inline(*compat.solver(equation, args), site.within("solve"))
        if name == "cond":
            taken = min(max(int(self._values(args[:1])[0]), 0), len(params["branches"]) - 1)
            inner = site if compat.is_by_platform(equation) else site.within(f"cond/branch {taken}")
            return self._inline(params["branches"][taken], args[1:], inner)
        _refuse_side_effects(equation, site)
        if name == "scan" and params["length"]:
            return self._scan(equation, args, site)
        if name == "while" and params["cond_jaxpr"].out_avals[0].shape:
            return self._inline(unbatched(equation), args, site)
        if name == "while":
            return self._while(equation, args, site)
        return self._primitive(equation, args, site)

    def _primitive(self, equation: Any, args: list[Held], site: Site) -> list[Held]:
        operands = [each.variable for each in args]
        results = [Variable(variable.aval) for variable in equation.outvars]
        for variable in (*operands, *results):
            require_array(variable.aval)
        run = partial(self._bind, equation)
        step = Ran(equation.primitive.name, site, operands, results, equation, run=run)
        repeated = passed_on(step) if results else ()
        if site.differentiated and not site.backward:
            # What `jax.checkpoint` computes again is the very value of the forward pass.
            key = computation(equation, site, operands)
            if site.recomputed and key in self._forward:
                repeated = self._forward[key]
            self._forward[key] = results
        for result, earlier in zip(results, repeated, strict=False):
            result.repeats = earlier.original
        return self._take(step, args)

    def _take(
        self, step: Ran, args: Sequence[Held], arrays: Sequence[Any] | None = None
    ) -> list[Held]:
        """Add a step. It is run later, unless its `arrays` are at hand."""
        self.steps.append(step)
        if arrays is not None:
            self._observe(step, _arrays(args), arrays)
            self._observed.add(step)
            return list(map(Held, step.results, arrays))
        results = list(map(Held, step.results))
        self._tasks[step] = Task(args, results)
        return results

    def _turn(self, body: Any, args: Sequence[Held], site: Site, share: int) -> list[Held]:
        """Walk one of `share` turns, which divide the allowance for loops inside among them."""
        allowance, self._allowance = self._allowance, self._allowance // share
        results = self._inline(body, args, site)
        self._allowance = allowance
        return results

    def _stretch(
        self, name: str, loop: Scan | While, turns: tuple[int, int], args: list[Held], site: Site
    ) -> tuple[int, list[Held]]:
        """Run some turns as one step. Give the turn at which it stopped, and its results."""
        stretch = loop.run(*turns, *self._values(args))
        turns, arrays = (turns[0], stretch.stop), [*stretch.carry, *stretch.stacks]

        def run(*operands: Any) -> list[Any]:
            again = loop.run(*turns, *operands)
            return [*again.carry, *again.stacks]

        results = [Variable(ShapedArray(array.shape, array.dtype)) for array in arrays]
        operands = [each.variable for each in args]
        step = Ran(name, site.within(name), operands, results, run=run, turns=turns)
        return stretch.stop, self._take(step, args, arrays)

    def _scan(self, equation: Any, args: list[Held], site: Site) -> list[Held]:
        constants, carry, sequences = compat.scan_operands(equation, args)
        loop, carried = self._scan_of(equation), len(carry)
        walked = self._turns_to_walk(equation, args, site)
        pieces: dict[int, list[Held]] = {}
        turn = 0
        while turn < loop.length:
            at = loop.row(turn)
            if turn in walked:
                inner = site.within(f"scan/step {at}")
                rows = [self._row(sequence, at, inner) for sequence in sequences]
                operands = [*constants, *carry, *rows]
                results = self._turn(equation.params["jaxpr"], operands, inner, len(walked))
                turn += 1
            else:
                turns = turn, _next(walked, turn, loop.length)
                operands = [*constants, *carry, *sequences]
                turn, results = self._stretch("scan", loop, turns, operands, site)
            carry, pieces[at] = results[:carried], results[carried:]
        stacks = []
        for position, variable in enumerate(equation.outvars[carried:]):
            parts = {at: pieces[at][position] for at in sorted(pieces)}
            stacks.append(self._stack(parts, variable.aval, site.within("scan")))
        return [*carry, *stacks]

    def _turns_to_walk(self, equation: Any, args: list[Held], site: Site) -> set[int]:
        loop = self._scan_of(equation)
        if _size([equation]) <= self._allowance:
            return set(range(loop.length))
        onsets = loop.run(0, loop.length, *self._values(args)).onsets
        own = {loop.row(turn) for turn in _with_forerunners(onsets)}
        shared = self._troubled.setdefault((site.source, loop.length), set())
        if len(shared) < _MOST_SHARED_TURNS and not own <= shared:
            self.is_lopsided |= site.backward
            shared |= own
        return {0, *map(loop.row, own | shared)}

    def _stack(self, parts: dict[int, Held], aval: Any, site: Site) -> Held:
        operands = [each.variable for each in parts.values()]
        step = Ran(STACK, site, operands, [Variable(aval)], run=partial(_joined, aval.ndim))
        [stack] = self._take(step, list(parts.values()))
        rows = {at: part.variable for at, part in parts.items()}
        self._rows[stack.variable] = {at: x for at, x in rows.items() if x.aval.ndim < aval.ndim}
        return stack

    def _row(self, sequence: Held, at: int, site: Site) -> Held:
        """A row that a walked turn made is that turn's own variable, with no stack in between."""
        whole, rows = sequence.variable, self._rows.setdefault(sequence.variable.original, {})
        row = Variable(ShapedArray(whole.aval.shape[1:], whole.aval.dtype))
        row.repeats = rows[at].original if at in rows else None
        rows.setdefault(at, row)
        step = Ran(ROW, site, [whole], [row], turn=at, run=lambda array: _row(array, at))
        return self._take(step, [sequence])[0]

    def _while(self, equation: Any, args: list[Held], site: Site) -> list[Held]:
        asked, constants, carry = compat.while_operands(equation, args)
        loop, body = self._while_of(equation), equation.params["body_jaxpr"]
        length, _, _, onsets = loop.run(0, NEVER, *self._values(args))
        walked, share = {0, *_with_forerunners(onsets)}, 1 + 2 * len(onsets)
        if length * _size(body.eqns) <= self._allowance:
            # Without XLA's fusions the turns round otherwise, and there may be a few more.
            walked, share = set(range(2 * length + 1)), max(length, 1)
        turn, limit = 0, min(10 * length + 1000, NEVER)
        while loop.goes_on(*self._values([*asked, *constants, *carry])):
            if turn in walked:
                inner = site.within(f"while/step {turn}")
                turn, carry = turn + 1, self._turn(body, [*constants, *carry], inner, share)
            elif turn < limit:
                turns, operands = (turn, _next(walked, turn, limit)), [*asked, *constants, *carry]
                turn, carry = self._stretch("while", loop, turns, operands, site)
            else:
                raise UnavailableError(
                    f"a loop that ends after {length:,} turns when compiled whole has not ended "
                    f"after {limit:,} when run in parts.",
                    "Its test hangs on rounding. Give it a limit on its turns.",
                    site.source,
                )
        return carry


class Outline(Walk):
    """A walk that runs nothing. A loop or a `cond` is one step, which `apply` can run later."""

    def __init__(self, apply: Callable[..., Any]) -> None:
        super().__init__(lambda step, operands, results: None)
        self._bind = apply

    def _control(self, equation: Any, args: list[Held], site: Site) -> list[Held]:
        _refuse_side_effects(equation, site)
        return self._primitive(equation, args, site)

    def _catch_up(self) -> None:
        self._tasks.clear()


def _arrays(held: Iterable[Held]) -> list[Any]:
    return [each.array for each in held]


def _with_forerunners(turns: Iterable[int]) -> set[int]:
    """The value that makes a turn go bad was often made by the turn before."""
    return {each for turn in turns for each in (max(turn - 1, 0), turn)}


def _next(walked: Iterable[int], turn: int, end: int) -> int:
    return min((each for each in walked if each > turn), default=end)


def _refuse_side_effects(equation: Any, site: Site) -> None:
    inside = compat.nested([equation]) if equation.effects else ()
    if any(each.primitive.name == "io_callback" and each.outvars for each in inside):
        raise UnsupportedError(
            "an io_callback has side effects, so its result cannot be computed again.",
            "Use jax.pure_callback, or pass the value in as an argument.",
            site.source,
        )


def _size(equations: Sequence[Any]) -> int:
    """How many steps the equations become, counting one turn of a `while`."""
    total = 0
    for equation in equations:
        inner = 1 + sum(map(_size, compat.bodies(equation)))
        is_scan = equation.primitive.name == "scan"
        total += inner * (equation.params["length"] if is_scan else 1)
    return total
