"""What was found: diagnoses, their links and fixes, findings, and a rewrite's verdict."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from graphloupe.record.display import Displayable
from graphloupe.record.graph import Node, Phase
from graphloupe.record.immutable import Immutable
from graphloupe.record.internals import internal
from graphloupe.record.notation import Array, DType, Index, brackets, float_limits, number
from graphloupe.record.outputs import output
from graphloupe.record.source import Source
from graphloupe.record.steps import Step

SAVED_BYTES = 16_000_000
REPORT_BYTES = 8_000_000
"""The default budgets of a `.loupe` file's tensors, and of an HTML report's pictures and tiles."""


class Cause(StrEnum):
    """Why a value went wrong. docs/diagnosis.md defines each."""

    BAD_INPUT = "bad-input"
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    LOST_CONSTANT = "lost-constant"
    ROUNDING = "rounding"
    CANCELLATION = "cancellation"
    DOMAIN = "domain"
    DIVISION_BY_ZERO = "division-by-zero"
    INDETERMINATE = "indeterminate"
    SINGULAR_GRADIENT = "singular-gradient"
    MASKED_GRADIENT = "masked-gradient"
    ALL_MASKED = "all-masked"
    LITERAL = "literal"
    REWRITE = "rewrite"


def as_written(node: Node) -> Any:
    """A constant's value before it was rounded to its dtype, as far as that is known."""
    return node.attrs.get("written", node.attrs.get("original", node.attrs["value"]))


def lost_literal(node: Node, index: Index = ()) -> str:
    """Say how a constant was lost: "1e-8 is 0 in float16, whose smallest value is 6e-8"."""
    smallest, _, largest = float_limits(node.dtype)
    value = float(node.attrs["value"][index])
    written = as_written(node)[index] if index else as_written(node)
    limit = f"largest value is {number(largest)}"
    if value == 0:
        limit = f"smallest value is {number(smallest, 2)}"
    return f"{number(written, 6)} is {number(value)} in {node.dtype}, whose {limit}"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Link:
    """One element of one node, on the path from a symptom back to its cause."""

    node: Node
    index: Index
    value: Any
    operands: tuple[Any, ...]
    """The operands' elements. For a sum or a product, those of the term that matters."""
    feeds: int | None = None
    """The position in the chain of the link that reads this one; None for the symptom."""
    causes: tuple[str, ...] = ()
    note: str = ""
    """A few words on what happened here, such as "0.001 · 9.6e-6 → 0"."""
    removed_by: int | None = None
    """For a literal that the optimizer took out, the number of that rewrite."""
    operation: str | None = None
    """If the node is a framework's own op: the step within it that matters, or else its name."""
    iteration: int | None = None
    """For a node in the body of a loop, the iteration of the innermost one, from 0."""

    @property
    def op(self) -> str:
        return self.operation or self.node.op

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def phase(self) -> Phase:
        return self.node.phase

    @property
    def source(self) -> Source | None:
        return self.node.source

    def __repr__(self) -> str:
        element = brackets(self.index) if self.index else ""
        note = f" ({self.note})" if self.note else ""
        when = "" if self.iteration is None else f" in iteration {self.iteration}"
        return f"%{self.node.id} {self.node.label}{element}{when} = {number(self.value)}{note}"


@dataclass(frozen=True, slots=True)
class Fix:
    """An edit to the user's program. `verified` says that it was tried on the call, and worked."""

    text: str
    verified: bool
    changes_maths: bool = False
    source: Source | None = None
    outcome: str = ""
    """For a fix that is not verified, what happened when it was tried; else a warning, if any."""

    def __str__(self) -> str:
        maths = " This changes the maths." if self.changes_maths else ""
        if self.verified:
            return f"✓ tried: {self.text}{maths} {self.outcome}".rstrip()
        return f"? not verified: {self.text}{maths} {self.outcome}".rstrip()


@dataclass(frozen=True, slots=True)
class Reason:
    """One numbered sentence of a diagnosis: a short `lead`, then the evidence."""

    lead: str
    text: str
    source: Source | None = None
    node: int | None = None
    step: int | None = None


@internal("subject")
@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Diagnosis(Displayable, Immutable):
    """Why one element is not finite.

    `chain[0]` is the symptom. The chain runs through the origin and on to the root causes, where
    it may fork: each link says which one it `feeds`.
    """

    headline: str
    chain: Sequence[Link]
    origin: Link
    causes: Sequence[str]
    reasons: Sequence[Reason]
    """From the root cause to the symptom."""
    fixes: Sequence[Fix] = ()
    notes: Sequence[str] = ()
    """What else is known, and where the evidence ran out."""
    others: Sequence[Diagnosis] = ()
    """Independent faults in the same call."""
    folds: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """Long stretches `chain[start:stop]` that read better as one phrase."""
    step: Step | None = None
    """For the cause "rewrite", the step at fault."""
    call: int | None = None
    subject: Any = None
    """The `Subject` that the explorer asks for this call's values."""
    rank: int | None = None
    """The rank on which it was born, in a distributed run; otherwise None."""

    @property
    def symptom(self) -> Link:
        return self.chain[0]

    @property
    def source(self) -> Source | None:
        """The innermost line of the user's own code on the way to the origin.

        `origin.source` may lie in a library. An origin with no line, such as an imported
        argument, gives the line of the first op that read it.
        """
        link = self.origin
        while link.source is None and link.feeds is not None:
            link = self.chain[link.feeds]
        return link.source and (link.source.caller or link.source)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        values: bool = True,
        source: bool = True,
        audit: bool = False,
        budget: int = SAVED_BYTES,
    ) -> Path:
        """Write a `.loupe` file of this diagnosis and its call. The options are `Recording.save`'s.

        >>> gl.explain(f, x).save("failure.loupe")
        """
        return output("file")(self, path, values=values, source=source, audit=audit, budget=budget)

    def to_html(
        self,
        path: str | os.PathLike[str],
        *,
        values: bool = True,
        source: bool = True,
        audit: bool = False,
        budget: int = REPORT_BYTES,
    ) -> Path:
        """Write an HTML report of this diagnosis and its call, as `Recording.to_html` does.

        >>> error.diagnosis.to_html("failure.html")
        """
        options = {"values": values, "source": source, "audit": audit, "budget": budget}
        return output("report")(self, path, **options)

    def __str__(self) -> str:
        lines = [self.headline]
        shown = self.origin.source
        if shown is not None:
            if shown.caller is not None:
                lines += [shown.caller.quoted(), shown.quoted("  which led to ")]
            else:
                lines.append(shown.quoted())
        elif self.source is not None:
            lines.append(self.source.quoted("  read at "))
        for count, reason in enumerate(self.reasons, 1):
            place = reason.source.place if reason.source else None
            elsewhere = f" ({place})" if place and (not shown or place != shown.place) else ""
            lines.append(f"  {count}. {reason.lead} {reason.text}{elsewhere}")
        lines += [f"  {note}" for note in self.notes]
        for other in self.others:
            place = other.origin.source.place if other.origin.source else None
            lines.append(f"  Separately: {other.headline}" + (f" ({place})" if place else ""))
        if self.fixes:
            lines += ["Fixes:", *(f"  {fix}" for fix in self.fixes)]
        return "\n".join(lines)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Finding(Displayable):
    """Something worth a look, in a recording or in a call whose result is finite."""

    code: str
    message: str
    source: Source | None
    node: Node | None
    steps: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" + (f" ({self.source.place})" if self.source else "")


class Errors(dict[Any, float]):
    """Errors by node id. A tensor's name or a module's path is a key too."""

    def __init__(self, errors: Mapping[int, float], names: Mapping[str, int]) -> None:
        super().__init__(errors)
        self.by_name = {name: errors[id] for name, id in names.items() if id in errors}
        """The errors of the nodes that have a name or are a module's output."""

    def __missing__(self, name: str) -> float:
        return self.by_name[name]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self.by_name

    def get(self, key: Any, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class Audit(list[Finding], Displayable):
    """The findings for one call. `errors` gives each float node's error against float64.

    An error is the largest absolute difference, over the largest float64 magnitude of that node.
    """

    def __init__(
        self,
        findings: Sequence[Finding],
        errors: Mapping[int, float],
        names: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(findings)
        self.errors = Errors(errors, names or {})

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "No findings."

    __repr__ = __str__


@internal("subject")
@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Bisection(Displayable, Immutable):
    """What changed a result: a `step`, or with no step, the generated `kernel`."""

    step: Step | None
    before: Array
    after: Array
    """The result that changed, on either side of the culprit."""
    verdict: Literal["better", "worse"]
    message: str
    node: Node
    kernel: str | None = None
    subject: Any = None
    """The `Subject` that the explorer asks for this call's values."""

    def __str__(self) -> str:
        return self.message
