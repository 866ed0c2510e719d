"""The jaxpr of one call. Tracing leaves the user's variables as they were."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from graphloupe.frameworks.common.errors import UnsupportedError
from graphloupe.frameworks.common.parameters import Parameters
from graphloupe.frameworks.common.slots import Slot
from graphloupe.frameworks.jax import compat
from graphloupe.frameworks.jax.arrays import to_host
from graphloupe.frameworks.jax.nests import (
    NUMBERS,
    Arguments,
    Results,
    is_array,
    with_records_opened,
)
from graphloupe.frameworks.jax.trace.modules import parts_of, prefixes_of
from graphloupe.frameworks.jax.trace.own_rules import showing_rules, uses_own_rule
from graphloupe.frameworks.jax.trace.reads import MOST_READS, Read, Reads
from graphloupe.frameworks.jax.trace.repeating import unlike_outputs
from graphloupe.frameworks.jax.trace.sites import is_users, library_of
from graphloupe.frameworks.jax.trace.state import State
from graphloupe.frameworks.jax.trace.titles import Titles
from graphloupe.frameworks.jax.translate.literals import Literals
from graphloupe.frameworks.jax.translate.running import as_called, settings
from graphloupe.ir.provenance import source_at
from graphloupe.record.errors import ArgumentError
from graphloupe.record.graph import Phase

_MOST_COPIED_BYTES = 64 << 20
_NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)

Naming = Callable[["Traced", str, Phase], str | None]
"""Gives a result's name from its path in the pytree, and the phase in which it was made."""


class Traced:
    """A call as JAX traces it. Python numbers are traced too, unless their value is needed.

    The jaxpr gives each value that Python read, and then the function's results. `state` is what
    the function can reach, for one that the search cannot look into.
    """

    _latest: Results

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        named: Mapping[str, Any],
        state: State | None = None,
    ) -> None:
        self._fn, self.call = fn, (args, named)
        parameters = Parameters(fn)
        self.state = state or State(fn, parameters.bind(args, named))
        self.rebound: list[Slot] = []
        """The slots in which the function keeps state."""
        self.literals = Literals(self._jaxpr)
        choices = [Arguments(parameters, args, named, kinds) for kinds in (NUMBERS, (float,), ())]
        choices = list({len(choice.names): choice for choice in choices}.values())
        attempts: list[tuple[Arguments, Reads | None]] = [(choice, None) for choice in choices]
        if choices[-1].are_concrete:
            attempts += [(choice, Reads()) for choice in choices]
        for attempt in attempts:
            self.arguments, self._reads = attempt
            try:
                self.closed = self._whole_jaxpr()
                break
            except Exception as error:
                if attempt is not attempts[-1]:
                    continue
                if isinstance(error, _NEEDS_A_VALUE):
                    raise _untraceable(error) from None
                raise
        self._rules = showing_rules if uses_own_rule(self.closed) else nullcontext
        if self._rules is showing_rules:
            with showing_rules():
                self.closed = self._whole_jaxpr()
        self.reads: list[Read] = self._reads.answered if self._reads else []
        self.arguments.avals = self.closed.in_avals
        self.results = self._latest
        self.results.avals = self.closed.out_avals[len(self.reads) :]

    def anew(self, args: Sequence[Any], named: Mapping[str, Any]) -> Traced:
        """The call as the user's code now stands, with these arguments."""
        return Traced(self._fn, args, named, self.state)

    def unrepeatable_outputs(self) -> set[int]:
        """The jaxpr's outputs for which the call's Python, run once more, gives other data."""
        with self._rules():
            return unlike_outputs(self.closed, self._jaxpr())

    def operands(self, copied: Collection[int] | None = None) -> list[Any]:
        """The call's arrays. NumPy's are copied, as are those at `copied`, or else the donated."""
        copied, arrays = set(self.donated() if copied is None else copied), []
        for at, (name, leaf) in enumerate(
            zip(self.arguments.names, self.arguments.examples, strict=True)
        ):
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise ArgumentError(f"{name} has a shape but no values.", "Give real arrays.")
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise ArgumentError(
                    f"{name} was donated to a jitted function, which deleted it.",
                    "Pass that function's result, or a copy that was made before the call.",
                )
            is_safe = isinstance(leaf, jax.Array) and at not in copied
            arrays.append(leaf if is_safe else jnp.array(leaf, copy=True))
        return arrays

    def donated(self) -> list[int]:
        """The positions of the arrays that the call deletes."""
        jaxpr = compat.opened(self.closed)[0]
        taken = {id(atom) for equation in jaxpr.eqns for atom in compat.donated(equation)}
        return [at for at, variable in enumerate(jaxpr.invars) if id(variable) in taken]

    def batch_on_the_cpu(self) -> Iterator[int]:
        """The positions of some megabytes of data that may be the memory of a NumPy array too."""
        room, weights = _MOST_COPIED_BYTES, self.weights()
        for at, (name, leaf) in enumerate(
            zip(self.arguments.names, self.arguments.examples, strict=True)
        ):
            is_data = isinstance(leaf, jax.Array) and name not in weights and not leaf.is_deleted()
            if is_data and next(iter(leaf.devices())).platform == "cpu" and leaf.nbytes <= room:
                room -= leaf.nbytes
                yield at

    def keep(self, arrays: Sequence[Any]) -> None:
        """Stand on these copies of the call's arrays from now on."""
        pairs = zip(self.arguments.examples, arrays, strict=True)
        self.arguments.examples = [copy if is_array(leaf) else leaf for leaf, copy in pairs]
        self.call = self.arguments.rebuilt(self.arguments.examples)

    def title(self, path: str, is_assigned: bool, phase: Phase) -> str | None:
        """A result's name; None if it is better known by its variable, or by its position."""
        by_position = not self.reads and all(map(_is_flat, self.results.paths))
        if not self._titles.is_named(path) and _is_flat(path) and (is_assigned or by_position):
            return None
        return self._titles.of(path, phase)

    def code_of(self, path: str | None) -> str | None:
        """The expression that the function returns at a place of its result, if that is short."""
        return self._titles.code_of(path) if path else None

    @cached_property
    def _titles(self) -> Titles:
        return Titles(self._fn, self.shapes(), Parameters(self._fn).bind(*self.call))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """That of each result, by its path."""
        pairs = zip(self.results.paths, self.results.avals, strict=True)
        return {path: aval.shape for path, aval in pairs}

    @cached_property
    def handed(self) -> dict[int, str]:
        """What the user's jitted functions call each array that Python hands them, by its `id`."""
        jaxpr, constants = compat.opened(self.closed)
        arrays, names = dict(zip(jaxpr.constvars, constants, strict=True)), dict[int, str]()
        for equation in jaxpr.eqns:
            given = [
                atom.val if isinstance(atom, core.Literal) else arrays.get(atom)
                for atom in equation.invars
            ]
            if equation.primitive.name in ("device_put", "convert_element_type"):
                arrays.update(zip(equation.outvars, given, strict=True))
            elif "jaxpr" in equation.params and equation.primitive.name == "jit":
                body = compat.opened(equation.params["jaxpr"])[0]
                for array, name in zip(given, compat.argument_names(body), strict=False):
                    if array is not None and is_users(body) and name:
                        names.setdefault(id(array), "the batch" if "args[" in name else name)
        return names

    def weights(self) -> set[str]:
        """The names of the arguments' leaves that are a model's or an optimizer's, and not data."""
        modules = set(map(parts_of, self.state.modules))
        held = {name for name in self.arguments.names if modules & prefixes_of(name)}
        return held | set(self._titles.counterparts.values())

    def _whole_jaxpr(self) -> Any:
        closed, reads = self._jaxpr(), self._reads
        while reads is not None and not reads.complete:
            if len(reads.answered) == MOST_READS:
                raise UnsupportedError(
                    f"Python reads more than {MOST_READS} arrays in this call.",
                    "Import or watch only the part that jax.jit accepts.",
                    reads.answered[-1].source,
                )
            with settings(compat.has_wide_types()):
                reads.answer(to_host(as_called(closed, self.arguments.examples)[-1]))
            closed = self._jaxpr()
        if reads is not None:
            del reads.answered[len(reads.tracers) :]
        return closed

    def _jaxpr(self) -> Any:
        def flat(*traced: Any) -> list[Any]:
            args, named = self.arguments.rebuilt(traced)
            if self._reads is None:
                result, read = self._fn(*args, **named), []
            else:
                result = self._reads.call(lambda: self._fn(*args, **named))
                read = self._reads.tracers
            result = with_records_opened(result)
            self._latest = Results(result, on_host=not read)
            return [*read, *self._latest.traced(result)]

        def traced(make: Callable[..., Any]) -> Any:
            # NumPy would warn of each literal that JAX rounds to Inf. The diagnosis says it better.
            with self.state.preserved(), np.errstate(over="ignore"), compat.mutable_variables():
                closed = make(*self.arguments.examples)
                self.rebound = self.state.changed()
            return closed

        try:
            return traced(jax.make_jaxpr(flat))
        except ValueError as error:
            if "compiler_options" not in str(error):
                raise
        return traced(partial(compat.keeping_compiler_options, jax.make_jaxpr(flat)))


def _is_flat(path: str) -> bool:
    return not path or path[1:-1].isdigit()


def _untraceable(error: Exception) -> UnsupportedError:
    source, traceback = None, error.__traceback__
    while traceback is not None:
        file = traceback.tb_frame.f_code.co_filename
        if library_of(file) is None:
            source = source_at(file, traceback.tb_lineno, None, None, None, None)
        traceback = traceback.tb_next
    return UnsupportedError(
        f"Python needs an array's value here, so JAX cannot trace it ({type(error).__name__}).",
        "Import or watch only the part that jax.jit accepts, or use jnp.where or lax.cond.",
        source,
    )
