"""A jaxpr with its calls inlined: steps, and loops and branches that hold steps of their own.

The recursion follows the nesting of the user's functions, not the length of the program.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from jax.core import ShapedArray
from jax.extend import core

from graphloupe.frameworks.jax.compat import bind, called, scan_operands, while_operands
from graphloupe.frameworks.jax.trace.sites import Site, is_users_part, site_of
from graphloupe.frameworks.jax.trace.steps import (
    ROW,
    SELECT,
    STACK,
    Step,
    Variable,
    computation,
    passed_on,
)

_CARRY = "loop carry"


@dataclass(eq=False)
class Body:
    """The function itself, the body of a loop, or one branch."""

    items: list[Step | Control] = field(default_factory=list)
    outputs: Sequence[Variable] = ()


@dataclass(eq=False)
class Control:
    """A `scan`, a `while` or a `cond`. Its bodies read what does not change from outside."""

    step: Step
    """The equation as a whole."""
    bodies: Sequence[Body]
    initial: Sequence[Variable]
    """The first carries; for a `while`, after the first result of its test."""
    carries: Sequence[Variable] = ()
    rows: dict[Variable, Variable] = field(default_factory=dict)
    """From each row that the body reads to its sequence."""


class Inlined:
    """One jaxpr as nested bodies, and as one list of steps in which each body stands once.

    In that list, what a gradient's body reads of a forward one repeats that body's own variable,
    so that the two can be linked.
    """

    def __init__(self, closed: Any, site: Site) -> None:
        self.steps: list[Step] = []
        self.main = self._body = Body()
        self._parts: dict[Variable, Variable] = {}
        """For a stack, the variable of the body that it is made of."""
        self._captured: dict[int, Variable] = {}
        self._forward: dict[Any, tuple[Body, list[Variable]]] = {}
        self.inputs = [Variable(aval) for aval in closed.in_avals]
        self.main.outputs = self._inline(closed, self.inputs, site, root=True)

    def _inline(
        self, closed: Any, operands: Sequence[Variable], outer: Site, *, root: bool = False
    ) -> list[Variable]:
        jaxpr = getattr(closed, "jaxpr", closed)
        variables = dict(zip(jaxpr.invars, operands, strict=True))
        held = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))

        def read(atom: Any, equation: Any, site: Site) -> Variable:
            if not isinstance(atom, core.Literal) and atom not in held:
                return variables[atom]
            value = atom.val if isinstance(atom, core.Literal) else held[atom]
            constant = Variable(atom.aval, value, (equation, site))
            return self._captured.setdefault(id(value), constant) if atom.aval.shape else constant

        for equation in jaxpr.eqns:
            site = site_of(equation, outer)
            args = [read(atom, equation, site) for atom in equation.invars]
            results = self._equation(equation, args, site, root and len(jaxpr.eqns) == 1)
            variables.update(zip(equation.outvars, results, strict=True))
        return [read(atom, None, outer) for atom in jaxpr.outvars]

    def _equation(
        self, equation: Any, args: list[Variable], site: Site, root: bool
    ) -> list[Variable]:
        name, params = equation.primitive.name, equation.params
        if (body := called(equation)) is not None:
            title = params.get("name", "<")
            if (
                not root
                and not title.startswith("<")
                and is_users_part(getattr(body, "jaxpr", body))
            ):
                site = site.within(title)
            return self._inline(body, args, site, root=root)
        if not equation.outvars:
            return []  # Such as `jax.debug.print`, which changes no value.
        if name == "platform_index":
            return [Variable(equation.outvars[0].aval, *bind(equation))]
        if name == "scan":
            return self._scan(equation, args, site)
        if name == "cond" and args[0].scalar is not None:
            return self._inline(params["branches"][int(args[0].scalar)], args[1:], site)
        if name == "cond":
            return self._cond(equation, args, site)
        if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            return self._while(equation, args, site)
        if not site.differentiated or site.backward:
            return self._primitive(equation, args, site)
        # What `jax.checkpoint` computes again is the very value of the forward pass.
        key = computation(equation, site, args)
        if not (site.recomputed and key in self._forward):
            self._forward[key] = self._body, self._primitive(equation, args, site)
        body, results = self._forward[key]
        if body is self._body or body is self.main:
            return results
        again = self._primitive(equation, args, site)
        for ours, theirs in zip(again, results, strict=True):
            ours.repeats = theirs.original
        return again

    def _primitive(self, equation: Any, args: list[Variable], site: Site) -> list[Variable]:
        results = [Variable(variable.aval) for variable in equation.outvars]
        step = Step(equation.primitive.name, site, args, results, equation)
        for result, operand in zip(results, passed_on(step), strict=False):
            result.repeats = operand.original
        self.steps.append(step)
        self._body.items.append(step)
        return results

    def _passed(self, how: str, site: Site, parts: Sequence[Variable], aval: Any) -> Variable:
        """A variable that crosses the edge of a body. Its step is only for following dataflow."""
        self.steps.append(Step(how, site, parts, [Variable(aval)]))
        return self.steps[-1].results[0]

    @contextmanager
    def _new_body(self) -> Iterator[Body]:
        outer, self._body = self._body, Body()
        yield self._body
        self._body = outer

    def _carries(self, initial: Sequence[Variable], site: Site) -> list[Variable]:
        return [self._passed(_CARRY, site, [each], each.aval) for each in initial]

    def _row(self, sequence: Variable, site: Site) -> Variable:
        aval = ShapedArray(sequence.aval.shape[1:], sequence.aval.dtype)
        if sequence.original in self._parts:
            return Variable(aval, repeats=self._parts[sequence.original].original)
        return self._passed(ROW, site, [sequence], aval)

    def _scan(self, equation: Any, args: list[Variable], site: Site) -> list[Variable]:
        constants, initial, sequences = scan_operands(equation, args)
        inner, count = site.within("scan"), len(initial)
        carries = self._carries(initial, inner)
        rows = {self._row(sequence, inner): sequence for sequence in sequences}
        with self._new_body() as body:
            body.outputs = self._inline(
                equation.params["jaxpr"], [*constants, *carries, *rows], inner
            )
        results = self._carries(body.outputs[:count], site)
        for row, stack in zip(body.outputs[count:], equation.outvars[count:], strict=True):
            results.append(self._passed(STACK, site, [row], stack.aval))
            self._parts[results[-1]] = row
        step = Step("scan", site, args, results, equation)
        self._body.items.append(Control(step, [body], initial, carries, rows))
        return results

    def _while(self, equation: Any, args: list[Variable], site: Site) -> list[Variable]:
        asked, constants, initial = while_operands(equation, args)
        test, inner = equation.params["cond_jaxpr"], site.within("while")
        at_first = self._inline(test, [*asked, *initial], inner)
        carries = self._carries([*at_first, *initial], inner)
        with self._new_body() as body:
            after = self._inline(equation.params["body_jaxpr"], [*constants, *carries[1:]], inner)
            body.outputs = [*self._inline(test, [*asked, *after], inner), *after]
        step = Step("while", site, args, self._carries(after, site), equation)
        self._body.items.append(Control(step, [body], [*at_first, *initial], carries))
        return list(step.results)

    def _cond(self, equation: Any, args: list[Variable], site: Site) -> list[Variable]:
        (index, *operands), bodies = args, []
        for at, branch in enumerate(equation.params["branches"]):
            with self._new_body() as body:
                body.outputs = self._inline(branch, operands, site.within(f"cond/branch {at}"))
            bodies.append(body)
        results = [
            self._passed(SELECT, site, [index, *cases], cases[0].aval)
            for cases in zip(*(body.outputs for body in bodies), strict=True)
        ]
        self._body.items.append(
            Control(Step("cond", site, args, results, equation), bodies, [index])
        )
        return results
