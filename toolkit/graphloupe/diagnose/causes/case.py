"""A diagnosis while it is being put together: the elements met, and what was learnt at each."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np

from graphloupe.diagnose.search.evidence import Element, Evidence
from graphloupe.diagnose.search.route import OutOfReachError
from graphloupe.diagnose.search.unrolling import iteration_of, template_of
from graphloupe.diagnose.wording import naming, places
from graphloupe.diagnose.wording.loops import when
from graphloupe.record.diagnosis import Cause, Diagnosis, Link, Reason
from graphloupe.record.errors import UnavailableError
from graphloupe.record.graph import Node
from graphloupe.record.notation import listed
from graphloupe.record.source import Source
from graphloupe.record.steps import Step
from graphloupe.record.traits import Trait, has

HIDDEN = ", which a later op hides from the result but not from the gradient"
_ENDS = "The evidence ends at"
_INNER_STEP = re.compile(r"a constant|the [\w ]+ in [\w.]+")
_LONG_NAME = 24
_REFUSED = re.compile(r"the result of (\S*linalg\S+) became")
"""The title of what linear algebra raised in place of, which the user never saw."""


@dataclass(eq=False)
class Clue:
    """One link in the making."""

    element: Element
    node: Node
    parent: Clue | None
    causes: list[Cause] = field(default_factory=list)
    note: str = ""
    removed_by: int | None = None

    def ancestry(self) -> list[Clue]:
        """This clue, and each one that it feeds, up to the symptom."""
        clues = [self]
        while clues[-1].parent is not None:
            clues.append(clues[-1].parent)
        return clues


@dataclass(frozen=True)
class Mask:
    """A value that was meant to be ignored: `node` is non-zero where it is wanted, or with
    `inverted` where it is not. It is None if indexing left the value out."""

    node: Node | None
    inverted: bool = False
    source: Source | None = None
    """The call that applies it."""


@dataclass(frozen=True)
class Trouble:
    """A fault that has a name of its own, with the facts that a fix needs.

    `kind` is "not-positive-definite", "singular", "rank-deficient", "repeated-eigenvalues",
    "repeated-singular-values", "no-alignment", "one-sample", "solver-breakdown",
    "uninitialised", "poisoned-statistics", "zero-weights", "repeated-factor", "zero-magnitude",
    "outside-support", "empty-segment", "refused",
    "negative-determinant", "out-of-range", "emptied-row", "masked-class",
    "masked-label" or "probed".
    """

    kind: str
    node: Node
    """The framework's own op, or the state, that is at fault."""
    operand: int | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)


class Case:
    """One fault. Only causes that were shown on the element's own path are ever recorded."""

    def __init__(self, evidence: Evidence, symptom: Element) -> None:
        self.evidence = evidence
        self.recording = evidence.recording
        self.dialect = evidence.trace.dialect
        """The framework that the user wrote in."""
        self.clues: list[Clue] = []
        self._by_element: dict[Element, Clue] = {}
        self.symptom = self.origin = self.add(symptom, None)
        self.what = ""
        """What happened at the origin, as a clause of the headline."""
        self.because: list[str] = []
        """The root causes, as clauses of the headline."""
        self.reasons: list[Reason] = []
        self.notes: list[str] = []
        self.folds: dict[tuple[int, int], str] = {}
        self.mask: Mask | None = None
        """The `where` or the zero factor that should have kept the bad value out."""
        self.step: Step | None = None
        self.swollen: list[Clue] = []
        """The trails behind huge values, where a divergence may show."""
        self.diverged_at: int | None = None
        self.trouble: Trouble | None = None
        self.recurrence: tuple[int, int] | None = None
        """The region and the position of a carry whose growth or decay is the root cause."""

    def add(self, element: Element, parent: Clue | None) -> Clue:
        if element not in self._by_element:
            self.evidence.scalar(element)  # Later, its tensor may have been given back.
            self._by_element[element] = Clue(element, self.evidence.node(element), parent)
            self.clues.append(self._by_element[element])
        return self._by_element[element]

    def extend(self, elements: list[Element], parent: Clue) -> Clue:
        """Add a stretch of path below `parent`, and return its far end."""
        for element in elements:
            parent = self.add(element, parent)
        return parent

    def enclosing(self, clue: Clue) -> Clue:
        """The clue of the framework's own op that this one lies inside; else the clue itself."""
        whole = self.evidence.whole
        return next((each for each in clue.ancestry() if whole(each.node).id == each.node.id), clue)

    @contextmanager
    def digging(self) -> Iterator[None]:
        """Look for root causes as far as that can be afforded."""
        try:
            with self.evidence.rationed():
                yield
        except UnavailableError as error:
            if self.evidence.route is None:
                raise
            last = self.clues[-1]
            path = places.module_path(self.recording, last.node)
            if not any(note.startswith(_ENDS) for note in self.notes):
                name, note = self.call(last), error.fact
                if isinstance(error, OutOfReachError):
                    id, at = self.enclosing(last).element
                    onward = f"gl.trace_element({self.recording.name}, {id}, {at})"
                    note += f" {onward} goes on from there."
                where = "" if path in name else f" in {path}"
                self.notes.append(f"{_ENDS} {name}{where}: {note}")

    def __contains__(self, element: Element) -> bool:
        return element in self._by_element

    def blame(self, clue: Clue, cause: Cause, note: str = "") -> bool:
        """Record a cause, and say whether it is the first of its kind, which gets a sentence."""
        first = cause not in self.causes
        if cause not in clue.causes:
            clue.causes.append(cause)
        clue.note = note or clue.note
        return first

    def say(
        self, clue: Clue, lead: str, text: str = "", *, first: bool = False, step: int | None = None
    ) -> None:
        """Add a sentence. They run from the root cause to the symptom."""
        node = clue.node
        source = None if node.given else node.source
        id = template_of(self.evidence.whole(node)).id
        reason = Reason(naming.sentence(lead), text, source, id, step or clue.removed_by)
        self.reasons.insert(0 if first else len(self.reasons), reason)

    @property
    def causes(self) -> list[Cause]:
        """The origin's first, then along the chain."""
        clues = [self.origin, *self.clues]
        return list(dict.fromkeys(cause for clue in clues for cause in clue.causes))

    def across_loops(self, clue: Clue) -> Clue:
        """The clue itself, or for a loop's result, carry or row, that of what it repeats."""
        while self.evidence.loops and (clue.node.regions or clue.node.op in ("carry", "row")):
            if (source := self.evidence.copied_from(clue.element)) is None:
                break
            clue = self.add(source, clue)
        return clue

    def state_value(self, clue: Clue, *, innocent: bool = False) -> None:
        """Say what a finite element is and where it came from, and show its operands."""
        clue = self.across_loops(clue)
        while self.evidence.opened and self._is_unnamed_copy(clue.node):
            if (source := self.evidence.copied_from(clue.element)) is None:
                break
            clue = self.add(source, clue)
        evidence, node = self.evidence, clue.node
        name, value = self.element_name(clue), naming.figure(evidence, clue.element)
        if node.op == "constant" and not node.shape:
            return
        if not node.args:
            how = {"input": "as passed in.", "shared": "from before the call."}.get(node.op)
            self.say(clue, f"{name} is {value}{',' if how else '.'}", how or "")
            return
        formula = naming.formula(evidence, clue.element)
        is_copy = evidence.opened and evidence.terms(clue.element).how == "copy"
        if node.op == "foreign" or is_copy:
            self.say(clue, f"{name} is {value}.")
            return
        clue.note = clue.note or f"{formula} = {value}"
        cleared = ", in float64 too" if innocent else ""
        self.say(clue, f"{name} is {value}.", f"It is {formula}{cleared}.")
        for operand in evidence.terms(clue.element).operands[:3]:
            if len(operand.values) == 1 and operand.node.op != "constant":
                self.add(operand.element(), clue)

    def as_the_user_sees(self, clue: Clue) -> Clue:
        """For a step inside a library's function, the user's tensor that repeats it, if any."""
        evidence, value = self.evidence, self.evidence.value(clue.element)
        if not evidence.opened or not _INNER_STEP.fullmatch(self.call(clue)):
            return clue
        alike = takewhile(lambda each: evidence.value(each.element) == value, clue.ancestry())
        return next((each for each in alike if naming.quote(self.recording, each.node)), clue)

    def _is_unnamed_copy(self, node: Node) -> bool:
        return has(node.op, Trait.LAYOUT) and not naming.quote(self.recording, node)

    def element_name(self, clue: Clue) -> str:
        (id, at), name = clue.element, self.call(clue)
        if not self.evidence.native.graph.table.get(id, clue.node).attrs.get("complex"):
            return naming.indexed(name, at)
        other = self.evidence.value(Element(id, (*at[:-1], 1 - at[-1])))
        part = f"the {('real', 'imaginary')[at[-1]]} part of " if other else ""
        return part + naming.indexed(name, at[:-1])

    def blamed(self, cause: Cause) -> Clue | None:
        return next((clue for clue in self.clues if cause in clue.causes), None)

    def call(self, clue: Clue | Element | Node) -> str:
        """What a sentence calls the node of a clue or an element."""
        id = clue.node.id if isinstance(clue, Clue) else clue.id
        return naming.call(self.recording, self.evidence.trace.node(id))

    def _place(self, said: str) -> str:
        """The module and the sample, as far as `said` lacks them, to go before what happened."""
        origin, parts = self.origin, []
        if turn_of_loop := when(origin.node):
            return f"{turn_of_loop}, "
        if self.dialect == "graphloupe" or origin.node.given:
            return ""
        if (path := places.module_path(self.recording, origin.node)) not in said:
            parts.append(f"in {path}, ")
        if self.evidence.opened and (turn := places.iteration(origin.node)) is not None:
            parts.append(f"in iteration {turn}, ")
        behind = [clue for clue in self.swollen if clue.node.is_data]
        behind = [clue for clue in behind if abs(self.evidence.value(clue.element)) != 1]
        # Only as long as elements are neither repeated nor summed do they keep their sample.
        size = math.prod(origin.node.shape)
        above = takewhile(lambda clue: math.prod(clue.node.shape) == size, origin.ancestry()[1:])
        masked = Cause.ALL_MASKED in self.causes
        mask = [clue for clue in self.clues if masked and clue.node.dtype.kind == "b"][-1:]
        near = [clue.element for clue in (*behind, *mask, *above)]
        if "sample" not in said:
            sample = places.sample_of(self.evidence, origin.element, near)
            parts += [] if sample is None else [f"for sample {sample} of the batch, "]
        return "".join(parts)

    def described(self) -> Diagnosis:
        """The case as a record, with its opening sentence."""
        evidence, symptom = self.evidence, self.symptom.element
        call = evidence.trace.call
        verb = "is" if math.isfinite(evidence.value(symptom)) else "became"
        headline = f"{naming.title(evidence, symptom)} {verb} {naming.figure(evidence, symptom)}"
        headline += naming.at(symptom.at)
        if refused := _REFUSED.match(headline):
            headline = f"{refused[1]} raised an error"
        headline += f" on call {call}" if call else ""
        headline += f": {self._place(self.what)}{self.what}" if self.what else ""
        if Cause.MASKED_GRADIENT in self.causes:
            headline = headline.removesuffix(HIDDEN)
            skipped = "an element that the result"
            if self.mask is not None and self.mask.node is not None:
                skipped = f"a branch that {naming.selector(self.mask.source)}"
            headline += f", in {skipped} skips but its gradient does not"
        if self.because and (
            Cause.MASKED_GRADIENT not in self.causes or Cause.LOST_CONSTANT in self.causes
        ):
            headline += f", because {listed(list(dict.fromkeys(self.because))[:3])}"
        title = naming.title(evidence, symptom)
        if len(title) > _LONG_NAME:  # An optimizer's state is named after its parameter.
            headline = headline.replace(f"the new {title}.", "its new ")
            headline = headline.replace(f" {title}.", " its ")
        positions = self._positions()
        links = self._links(positions)
        folds = {
            (positions[self.clues[start]], positions[self.clues[stop - 1]] + 1): phrase
            for (start, stop), phrase in self.folds.items()
        }
        return Diagnosis(
            f"{naming.sentence(headline)}.",
            links,
            links[positions[self.origin]],
            [cause.value for cause in self.causes],
            self.reasons,
            notes=self.notes,
            folds=folds,
            step=self.step,
            call=call,
        )

    def _positions(self) -> dict[Clue, int]:
        """Each clue's place in the chain. Those inside a framework's op share that op's link."""
        positions: dict[Clue, int] = {}
        count = 0
        for clue in self.clues:
            if clue.parent is None or self.evidence.whole(clue.node).id == clue.node.id:
                positions[clue], count = count, count + 1
            else:
                positions[clue] = positions[clue.parent]
        return positions

    def _links(self, positions: Mapping[Clue, int]) -> list[Link]:
        children = {clue.parent: clue for clue in reversed(self.clues)}
        groups: dict[int, list[Clue]] = {}
        for clue, position in positions.items():
            groups.setdefault(position, []).append(clue)
        links = []
        for group in groups.values():
            outer, node = group[0], self.evidence.whole(group[0].node)
            blamed = [clue for clue in group if clue.causes] or group
            telling = self.origin if self.origin in group else blamed[0]
            operands: tuple[object, ...] = ()
            with suppress(OutOfReachError), self.evidence.rationed():
                if telling.causes or self.evidence.at_hand(telling.element):
                    operands = self._operands(telling, children.get(telling))
            links.append(
                Link(
                    template_of(node),
                    outer.element.at,
                    self.evidence.scalar(outer.element),
                    operands,
                    positions[outer.parent] if outer.parent else None,
                    tuple(dict.fromkeys(cause.value for clue in group for cause in clue.causes)),
                    telling.note,
                    outer.removed_by,
                    naming.op_name(telling.node) if self.evidence.opened else None,
                    iteration_of(node),
                )
            )
        return links

    def _operands(self, clue: Clue, child: Clue | None) -> tuple[object, ...]:
        evidence = self.evidence
        if has(clue.node.op, Trait.ELEMENTWISE):
            return tuple(map(evidence.scalar, evidence.operands(clue.element)))
        terms = evidence.terms(clue.element)
        operands = [operand for operand in terms.operands if len(operand.values)]
        if not operands:
            return ()
        chosen, term = operands[0], np.argmax(np.abs(operands[0].values))
        for operand in operands:
            if child is not None and operand.node.id == child.element.id and operand.node.shape:
                position = np.ravel_multi_index(child.element.at, operand.node.shape)
                if (matches := np.flatnonzero(operand.positions == position)).size:
                    chosen, term = operand, matches[0]
        shown = operands if terms.how == "dot" else [chosen]
        return tuple(evidence.scalar(operand.element(term)) for operand in shown)
