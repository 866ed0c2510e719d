"""What the fixes share: a proposal, and finding and editing the user's node or line."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.fixes import rewording
from graphloupe.diagnose.fixes.rewording import in_library, passed_in
from graphloupe.diagnose.fixes.syntax import Site
from graphloupe.diagnose.wording import naming
from graphloupe.diagnose.wording.printing import atom, code
from graphloupe.ir.user_code import is_installed
from graphloupe.record.diagnosis import Fix
from graphloupe.record.edits import Change, Edit, Expression, nodes_in
from graphloupe.record.graph import Graph, Node
from graphloupe.record.source import Source

_SHORT = 24
"""Longer code than this is not quoted again, if the diagnosis has underlined it."""


@dataclass(frozen=True)
class Proposal:
    """A fix before it is tried: by `edit` in a compiled call, and by `changes` in a native one."""

    text: str
    source: Source | None
    edit: Edit | None = None
    changes_maths: bool = False
    only_bad_elements: bool = False
    """The edit claims to leave every result that was finite as it is."""
    cancels_out: bool = False
    """The edit changes values on the way, and claims that in exact arithmetic no result changes."""
    changes: tuple[Change, ...] = ()
    milder: Proposal | None = None
    """For a bound on invalid values, the same bound farther from the pole."""
    moves_data: bool = False
    """It moves the call's own data off a pole, where a loss may have no floor."""
    farther: tuple[Change, ...] = ()
    """The changes that move that data, or a shift, farther: they show what the loss depends on."""
    warning: str = ""
    """What to add if it works."""
    full_text: str = ""
    """The text with the old code quoted too, for where no underline shows it."""
    in_a_copy: bool = False
    """It changes a library's own code, and so is a last resort."""
    keeps_loss: bool = False
    """It saves the state, and leaves the loss of this one call as it was."""

    def fix(self, verified: bool, outcome: str = "") -> Fix:
        return Fix(self.text, verified, self.changes_maths, self.source, outcome)


@dataclass(frozen=True)
class Verdict:
    """What a trial showed."""

    fix: Fix
    weak: bool = False
    """It works, but so barely that a larger edit of its kind is to be preferred."""
    harm: str = ""
    """Why it must not be made, although the results are finite with it."""

    @classmethod
    def harmful(cls, proposal: Proposal, harm: str) -> Verdict:
        return cls(proposal.fix(False), harm=harm)


Family = Callable[[Case], Iterator[Proposal]]
"""Gives the proposals of one kind, from the smallest edit to the largest."""


def is_native(case: Case) -> bool:
    """Whether the call is its framework's own, so that a trial runs the user's code."""
    return case.evidence.trace.compiler is None


def written_nodes(case: Case, node: Node) -> list[Node]:
    """The written node behind a final one: itself, the one it differentiates, or its line's."""
    written = case.recording.written
    node = naming.forward_of(case.recording, naming.unmoved(case.recording, node))
    if node.id in written:
        return [written[node.id]]
    return [each for each in written.nodes if each.source == node.source and each.op == node.op]


def repeats(graph: Graph, node: Node) -> list[Node]:
    """The nodes that an edit to this one's line would change, itself among them."""
    if node.source is None:
        return [node]
    return [each for each in graph if each.op == node.op and each.source == node.source]


def retyping(
    case: Case, site: Site, text: str, purpose: str = "", *, changes_maths: bool = False
) -> Proposal:
    """Propose new text for some code."""
    origin = case.origin.node.source
    plain = origin is not None and (site.line.line, site.text) == (origin.line, origin.expression)
    plain = plain and len(site.text) > _SHORT
    proposal = _writing(case, site, text, purpose, site.line, quoting=not plain)
    return replace(proposal, changes_maths=changes_maths)


def retyping_all(case: Case, edits: Sequence[tuple[Site, str]], wording: str) -> Proposal:
    """Propose new text for several pieces of one function, in one sentence."""
    first = edits[0][0]
    text = f"On {naming.lines([site.line for site, _ in edits])}, {wording}."
    if in_a_copy := is_installed(first.source.file):
        text = rewritten(case, first, wording)
    changes = tuple(site.retyped(new) for site, new in edits)
    return Proposal(text, users(first.line), None, True, changes=changes, in_a_copy=in_a_copy)


def _writing(
    case: Case, site: Site, text: str, purpose: str, source: Source, *, quoting: bool
) -> Proposal:
    full = rewritten(case, site, f"write {text} in place of {site.text}{purpose}")
    quoting = quoting or is_installed(site.source.file)
    wording = full if quoting else rewritten(case, site, f"write {text}{purpose}")
    return replace(_changing(site, text, wording, source), full_text=full)


def passing(case: Case, site: Site, name: str, value: str, purpose: str = "") -> Proposal:
    """Propose a keyword argument for a call."""
    wording = rewritten(case, site, f"pass {name}={value} to {site.callee}{purpose}")
    proposal = _changing(site, site.with_keyword(name, value), wording, site.line)
    return replace(proposal, changes_maths=True)


def rewritten(case: Case, site: Site, text: str) -> str:
    """A sentence that says where to change some code. A library's is changed in a copy."""
    if not is_installed(site.source.file):
        return instruction(case, site.line, text)
    return f"In your own copy of {site.owner}, {text}."


def users(source: Source | None) -> Source | None:
    """The user's own line: this one, or the one that led to it."""
    return source and (source.caller or source)


def around_operand(
    case: Case,
    node: Node,
    position: int,
    expression: Expression,
    purpose: str = "",
    *,
    changes_maths: bool = False,
    varying: Callable[[Node], Expression] | None = None,
) -> Proposal:
    """Propose an expression in place of one operand, in which `X` is that operand.

    `varying` gives the expression for each edited node, if it is not the same for all.
    """
    edit = None
    if not is_native(case):
        readings = _readings(case.recording.written, node, position)
        operands = {
            (each.id, at): varying(each) if varying else expression for each, at in readings
        }
        edit = Edit(operands=operands)
    if found := rewording.typed_operand(case.recording, node, position):
        proposal = around_part(case, *found, expression, purpose)
        return replace(proposal, edit=edit, changes_maths=changes_maths)
    text = rewording.described(case.recording, node, position, expression, case.dialect)
    if text is None:
        return Proposal("", None)
    return Proposal(
        instruction(case, node.source, text + purpose), node.source, edit, changes_maths
    )


def around_part(
    case: Case, site: Site, part: Site, expression: Expression, purpose: str = ""
) -> Proposal:
    """Propose an expression in place of a part of some code, in which `X` is that part."""
    alone = not list(nodes_in([expression]))
    if alone and is_installed(site.source.file) and (maker := part.method_behind()):
        text = (
            f"Wrap or override {site.owner}.{maker.callee}, so that it returns "
            f"{code(expression, case.dialect, part.text)} in place of {part.text}{purpose}."
        )
        change = maker.retyped(code(expression, case.dialect, maker.text))
        return Proposal(text, users(site.source), changes=(change,))
    text = site.replacing(part.code, code(expression, case.dialect, part.text))
    return _writing(case, site, text, purpose, site.source, quoting=False)


def _changing(site: Site, text: str, wording: str, source: Source) -> Proposal:
    in_a_copy = is_installed(site.source.file)
    return Proposal(wording, users(source), changes=(site.retyped(text),), in_a_copy=in_a_copy)


def reassigning(
    case: Case, statement: Site, name: str, expression: Expression, purpose: str
) -> Proposal | None:
    """Propose a line that gives a variable a new value, after the statement that assigns it."""
    match statement.code:
        case ast.Assign([ast.Name()], value):
            function = f"lambda _given: {code(expression, case.dialect, '_given')}"
            new = f"({function})({statement.at(value).text})"
        case ast.Assign([ast.Tuple(targets)], value):
            given = [f"_given{position}" for position in range(len(targets))]
            results = [
                code(expression, case.dialect, each) if statement.text_of(target) == name else each
                for each, target in zip(given, targets, strict=True)
            ]
            function = f"lambda {', '.join(given)}: ({', '.join(results)},)"
            new = f"({function})(*{atom(statement.at(value).text)})"
        case _:
            return None
    place = naming.place(statement.line, users(case.origin.node.source))
    added = f"add {name} = {code(expression, case.dialect, name)}{purpose}"
    wording = f"After {place}, {added}."
    if is_installed(statement.source.file):
        wording = rewritten(case, statement, f"after {statement.text}, {added}")
    return _changing(statement.at(value), new, wording, statement.line)


def at_its_source(case: Case, name: Site, new: Expression, purpose: str = "") -> Iterator[Proposal]:
    """Change a variable where it is assigned, so that every reader sees the change."""
    if (value := name.definition()) is not None:
        text = code(new, case.dialect, value.text)
        yield retyping(case, value, text, purpose, changes_maths=True)
    elif earlier := [s for s in name.assignments(name.text) if s.lineno < name.code.lineno]:
        added = reassigning(case, name.at(earlier[-1]), name.text, new, purpose)
        yield from [replace(added, changes_maths=True)] if added else []


def _readings(graph: Graph, node: Node, position: int) -> list[tuple[Node, int]]:
    """Each node, with the position, that would see an edit to this operand."""
    given = passed_in(graph, node, position) if in_library(node) else None
    if given is None:
        return [(each, position) for each in repeats(graph, node)]
    # What is passed to a library function changes for every node of it, and not for this alone.
    remade = {each.id for each in repeats(graph, given)} if given.args else {given.id}
    found = (passed_in(graph, each, position) for each in repeats(graph, node))
    passed = remade & {each.id for each in found if each is not None}
    inside = (each for each in graph if each.source == node.source)
    return [(each, at) for each in inside for at, arg in enumerate(each.args) if arg in passed]


def instruction(case: Case, source: Source | None, text: str) -> str:
    """A whole sentence, which says where to make an edit."""
    if source is None:
        return f"{text[0].upper()}{text[1:]}."
    return f"On {naming.place(source, users(case.origin.node.source))}, {text}."
