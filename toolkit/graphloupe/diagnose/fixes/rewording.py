"""Find a node's operand in the user's code, or else describe an edit to it in words."""

from __future__ import annotations

import ast
import re

from graphloupe.diagnose.fixes.syntax import Site, is_literal, site_of
from graphloupe.diagnose.wording import naming
from graphloupe.diagnose.wording.printing import code
from graphloupe.record.edits import Apply, Expression, Replaced, apply
from graphloupe.record.graph import Graph, Node
from graphloupe.record.recording import Recording
from graphloupe.record.source import Source
from graphloupe.record.traits import Trait, has

_CARRIERS = Trait.CAST | Trait.IDENTITY | Trait.LAYOUT
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.MatMult: "matmul",
}
NORMALISER = re.compile(r"(sync)?(layer|batch|group|rms|instance)_?norm(\dd)?", re.IGNORECASE)
_ROOTS = {"std": "the variance", "norm": "the sum of squares", "vector_norm": "the sum of squares"}


def in_library(node: Node) -> bool:
    """Whether a node is part of a library function, rather than an op that the user wrote."""
    return node.source is not None and node.source.via not in (None, node.op)


def passed_in(graph: Graph, node: Node, position: int) -> Node | None:
    """The tensor from outside that an operand of a library function's node is, if it is one."""
    operand = graph[node.args[position]]
    while operand.source == node.source and has(operand.op, _CARRIERS):
        operand = graph[operand.args[0]]
    outside = operand.source != node.source or operand.op in ("input", "shared")
    return operand if outside else None


def _as_given(graph: Graph, node: Node, position: int) -> Node | None:
    """A node's operand as its line sees it; None if it is a library function's own."""
    source = node.source
    if source is None or source.unit != "line" or not in_library(node):
        return graph[node.args[position]]
    given = passed_in(graph, node, position)
    return None if given and given.op == "shared" and naming.optimizer(source) else given


def typed_operand(recording: Recording, node: Node, position: int) -> tuple[Site, Site] | None:
    """The code of a node, and the part of it that is one operand. None if that is not found."""
    site, operand = site_of(node.source), _as_given(recording.written, node, position)
    if site is None or operand is None:
        return None
    parts = site.operands
    if any(isinstance(part, ast.Starred) for part in parts):
        return None
    if isinstance(site.code, ast.BinOp | ast.AugAssign):
        in_order = _OPERATORS.get(type(site.code.op)) == node.op
        if in_order and _is_reflected(recording, site, node):
            parts = parts[::-1]
    else:
        in_order = not in_library(node) and not site.keywords
    if in_order and len(parts) == len(node.args):
        found: Site | None = site.at(parts[position])
    else:
        found = part_for(recording, site, operand)
    assigned = found and isinstance(site.code, ast.AugAssign) and found.code is site.code.target
    return None if found is None or assigned else (site, found)


def _is_reflected(recording: Recording, site: Site, node: Node) -> bool:
    """Whether code such as `2 * x` ran as `x * 2`, as it does in PyTorch."""
    graph, left = recording.written, site.operands[0]
    if node.op not in ("add", "multiply") or graph[node.args[0]].op == "constant":
        return False
    names = {each.id for each in ast.walk(left) if isinstance(each, ast.Name)}
    first = naming.quote(recording, graph[node.args[0]])
    return names <= {"math"} or site.text_of(site.operands[1]) == first != site.text_of(left)


def part_for(recording: Recording, site: Site, operand: Node) -> Site | None:
    """The argument of a call that is this tensor: by its text, or as the only tensor passed."""
    made = operand.source.expression if operand.source and operand.args else None
    spellings = (naming.quote(recording, operand), made)
    parts = [*site.operands, *site.keywords.values()]
    named = [part for part in parts if site.text_of(part) in spellings]
    if len(named) == 1:
        return site.at(named[0])
    # A module's own weights, and a literal, are operands too, but are not the one tensor passed.
    tensors = [part for part in parts if not is_literal(part)]
    if len(tensors) == 2 and site.callee in ("log_prob", "cdf", "icdf"):
        del tensors[0]  # The distribution.
    is_weight = operand.is_state and not operand.is_data
    own = is_weight or (operand.op == "constant" and not operand.shape)
    return site.at(tensors[0]) if len(tensors) == 1 and not own else None


def described(
    recording: Recording, node: Node, position: int, new: Expression, dialect: str
) -> str | None:
    """An instruction to put `new` in place of an operand that cannot be found on its line.

    None if it lies inside a library's class, where no user can be asked to make it.
    """
    source, operand = node.source, _as_given(recording.written, node, position)
    if operand is None:
        assert source is not None
        return _inside_library(source, node, position, new, dialect)
    name = naming.quote(recording, operand)
    callee = source.via if source and source.via and source.unit == "line" else node.op
    old = name or f"its {_role(node, position)} s"
    return f"pass {code(new, dialect, name or 's')} to {callee}, in place of {old}"


def _role(node: Node, position: int) -> str:
    if len(node.args) == 1:
        return "argument"
    if node.op == "divide" and position:
        return "divisor"
    return f"{('first', 'second', 'third')[min(position, 2)]} operand"


def _inside_library(
    source: Source, node: Node, position: int, new: Expression, dialect: str
) -> str | None:
    """An instruction for an operand that is the function's own: a setting, or a formula."""
    via, optimizer = source.via or "", naming.optimizer(source)
    match new:
        case Apply("add", [Replaced(), eps]) if optimizer or NORMALISER.fullmatch(via):
            return f"give {optimizer or via} an eps of at least {code(eps, dialect)}"
        case Apply("add") if node.op == "sqrt" and via in _ROOTS:
            root = code(apply("sqrt", new), dialect, "s")
            return f"write {root} in place of {source.expression}, where s is {_ROOTS[via]}"
        case Apply("maximum", [Replaced(), 1]) if re.search("entropy|nll", via, re.IGNORECASE):
            divisor = f"{code(new, dialect, 'n')}, where n counts the labels kept"
            return f'pass reduction="sum" to {via}, and divide by {divisor}'
    if not via.islower():
        return None
    inner = "divisor" if _role(node, position) == "divisor" else f"{node.op}'s argument"
    return f"use your own {via}, with {code(new, dialect, 's')} for its {inner} s"
