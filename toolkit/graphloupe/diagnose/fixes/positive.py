"""Fixes for a learnt value that must be positive, and that nothing keeps so."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from graphloupe.diagnose.causes.case import Case, Clue
from graphloupe.diagnose.causes.masks import is_learnt
from graphloupe.diagnose.fixes.editing import (
    Proposal,
    around_part,
    at_its_source,
    retyping_all,
    users,
)
from graphloupe.diagnose.fixes.rewording import in_library, typed_operand
from graphloupe.diagnose.fixes.syntax import Site, site_of
from graphloupe.diagnose.wording import naming, places
from graphloupe.diagnose.wording.printing import code
from graphloupe.record.edits import Setting, X, apply
from graphloupe.record.graph import Graph, Node
from graphloupe.record.traits import Trait, has

_POSITIVE = apply("softplus", X)
_MOVES_ALL = "It moves the sound values too: to keep one, first set it to log(expm1(value))."
_PURPOSE = ": nothing else keeps it positive"


def _learnt_culprit(case: Case) -> Clue | None:
    """The parameter that the diagnosis blames for a negative value, if it blames one."""
    stored = (clue for clue in case.clues if clue.node.is_state)
    learnt = (clue for clue in stored if is_learnt(case.evidence, clue.node))
    return next((clue for clue in learnt if case.element_name(clue) in "".join(case.because)), None)


def made_positive(case: Case, node: Node, position: int) -> Iterator[Proposal]:
    """Pass a parameter or a layer's output through softplus, so that every reader sees that."""
    graph = case.recording.written
    while (inner := _scaled_operand(graph, graph[node.args[position]])) is not None:
        node, position = graph[node.args[position]], inner
    if (weight := _learnt_culprit(case)) is not None:
        yield from _parametrized(case, weight.node)
        node, position = _reader(case, weight) or (node, position)
    steps = _unmoved(graph, graph[node.args[position]])
    made = steps[-1]
    by_layer = made.op == "add" and any(graph[id].op == "matmul" for id in made.args)
    is_weight = made.is_state and (made.op != "shared" or is_learnt(case.evidence, made))
    if not (by_layer or is_weight or made.op == "matmul"):
        return
    site = site_of(node.source)
    passed = _parameters_of_distribution(case, site, steps) if site and in_library(node) else []
    if not passed and (found := typed_operand(case.recording, node, position)):
        passed = [found]
    for site, part in passed:
        yield from for_every_reader(case, site, part)


def _scaled_operand(graph: Graph, node: Node) -> int | None:
    """Which operand a node only scales by a literal, or gives a library's epsilon; None if none."""
    if node.op != "multiply" and not (node.op == "add" and in_library(node)):
        return None
    is_literal = [_unmoved(graph, graph[id])[-1].op == "constant" for id in node.args]
    return is_literal.index(False) if sum(is_literal) == 1 else None


def _reader(case: Case, weight: Clue) -> tuple[Node, int] | None:
    """The node that computes with a weight on the way to the origin, and as which operand."""
    graph = case.recording.written
    for clue, reader in pairwise(weight.ancestry()):
        if reader.node.id in graph and not _only_moves(reader.node):
            return graph[reader.node.id], reader.node.args.index(clue.node.id)
    return None


def _only_moves(node: Node) -> bool:
    return has(node.op, Trait.CAST | Trait.LAYOUT | Trait.IDENTITY) or node.op == "slice"


def _unmoved(graph: Graph, node: Node) -> list[Node]:
    """A node, and those that it is moved, cast or sliced from, back to the one that computed it."""
    steps = [node]
    while _only_moves(steps[-1]):
        steps.append(graph[steps[-1].args[0]])
    return steps


def _parameters_of_distribution(
    case: Case, method: Site, steps: Sequence[Node]
) -> list[tuple[Site, Site]]:
    """The call that made the distribution whose method is called, with its argument at fault."""
    owners = (method.at(each).definition() or method.at(each) for each in method.operands)
    spellings = {naming.quote(case.recording, node) for node in steps}
    return [
        (maker, maker.at(argument))
        for maker in owners
        if (maker.callee or "")[:1].isupper()
        for argument in (*maker.operands, *maker.keywords.values())
        if maker.text_of(argument) in spellings
    ]


def for_every_reader(case: Case, site: Site, part: Site) -> Iterator[Proposal]:
    if isinstance(part.code, ast.Name) and part.assignments(part.text):
        yield from at_its_source(case, part, _POSITIVE, _PURPOSE)
    elif len(readings := part.readings()) > 1:
        # A reader that still saw the raw value would be paid for driving it below 0.
        new = code(_POSITIVE, case.dialect, part.text)
        wording = f"write {new} in place of each {part.text}{_PURPOSE}"
        yield retyping_all(case, [(each, new) for each in readings], wording)
    else:
        yield replace(around_part(case, site, part, _POSITIVE, _PURPOSE), changes_maths=True)


def _parametrized(case: Case, weight: Node) -> Iterator[Proposal]:
    """Make every reader of a PyTorch module's parameter see it through softplus."""
    path, _, name = weight.label.rpartition(".")
    if case.dialect != "torch":
        return
    if any(node.attrs.get("module") == path for node in case.evidence.native.graph):
        module = places.in_model(case.recording, path) or places.model_name(case.recording)
        module = re.sub(r"\.(\d+)", r"[\1]", module)
        text = (
            "Call torch.nn.utils.parametrize.register_parametrization("
            f'{module}, "{name}", torch.nn.Softplus()){_PURPOSE}.'
        )
        setting = Setting("parametrization", weight.label, "softplus")
        source = users(case.origin.node.source)
        yield Proposal(text, source, changes_maths=True, changes=(setting,), warning=_MOVES_ALL)
