"""Put nodes and elements into the user's own words."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphloupe.diagnose.search.evidence import Element, Evidence
from graphloupe.diagnose.search.shadow import Real, as_decimal
from graphloupe.diagnose.search.unrolling import template_of
from graphloupe.diagnose.wording import places
from graphloupe.ir.op import OPS
from graphloupe.ops.primitives.elementwise import Elementwise
from graphloupe.record.graph import Node
from graphloupe.record.notation import Index, brackets, counted, number
from graphloupe.record.recording import Recording
from graphloupe.record.source import Source
from graphloupe.record.traits import Trait, has

_LONGEST_QUOTE = 48
_UNCHANGED = Trait.CAST | Trait.IDENTITY
_OUR_OPENINGS = re.compile(
    r"the |every |a (literal|constant|[a-z ]+ with Inf)|(output|row|column|all) \d"
)
_NOUNS = {
    "add": "sum",
    "subtract": "difference",
    "multiply": "product",
    "divide": "quotient",
    "astype": "cast",
    "flush": "result",
    **dict.fromkeys(("fft", "fft_r2c", "fft_c2c", "fft_c2r"), "FFT"),
    **dict.fromkeys(("empty", "empty_like", "new_empty", "empty_strided"), "empty tensor"),
    "prod": "product",
    "matmul": "matrix product",
    "scatter_add": "indexed sum",
    "cumsum": "running sum",
    "conv2d": "convolution",
    "conv2d_input_grad": "convolution",
    "conv2d_weight_grad": "convolution",
}


def noun(node: Node) -> str:
    """What to call an op's result: "sum" for add."""
    return _NOUNS.get(op_name(node), op_name(node))


def op_name(node: Node) -> str:
    """A node's op, or the name that its own framework has for it: "eigh" for `_linalg_eigh`."""
    if node.op != "foreign":
        return node.op
    name: str = node.attrs.get("name", "an op").removeprefix("aten.").removesuffix(".default")
    return re.sub(r"^_*(linalg_|special_|native_)?|_ex$", "", name)


def function_name(node: Node) -> str:
    """The function that a node's line called, or failing that, its op."""
    via = node.source.via if node.source else None
    if "::" in op_name(node):  # A custom op is called through the framework's own plumbing.
        return op_name(node)
    return via if via and not places.is_stock(node) else op_name(node).removesuffix("_backward")


def quote(recording: Recording, node: Node) -> str | None:
    """The user's code for a node's value: its variable, or its expression. None if it has none.

    The nodes inside a library function share its call's source, but only the last is its value.
    """
    node = template_of(node)
    source, written = node.source, recording.written
    if node.op == "constant" and not node.shape:
        return repr(node.attrs.get("written", node.attrs["value"].item()))
    if source is None or node.id not in written or not source.span:
        return node.name if not node.args else None
    if not node.args:
        return (
            source.target if source.via in ("tensor", "shared", "constant") else None
        ) or node.name
    is_unpacked = node.name in source.targets and source.target is None
    if is_unpacked or written[node.id].op in ("carry", "row"):
        return node.name
    users = [written[user] for user in written.users[node.id]]
    if node.op == "astype" and source.via != "astype" and _all_within(users, source):
        return quote(recording, written[node.args[0]])  # Promotion put this cast in.
    composite = source.via not in (None, op_name(node))
    if composite and node.id not in written.results and _all_within(users, source):
        return None
    if any(_is_next_step(source, user.source) for user in users if user.phase == node.phase):
        return None
    if source.via == "Sequential" and any(_is_next_layer(node, user) for user in users):
        return None
    expression = source.expression
    if "= " in expression and isinstance(statement := _parsed(source), ast.AugAssign):
        return ast.unparse(statement.target)
    whole = expression.count("(") == expression.count(")")
    return source.target or (expression if whole and len(expression) <= _LONGEST_QUOTE else None)


def _is_next_step(source: Source, reader: Source | None) -> bool:
    """Whether another op of the same call reads a value. A monitor names each such op by itself."""
    return reader is not None and reader != source and replace(reader, via=source.via) == source


def _is_next_layer(node: Node, user: Node) -> bool:
    """Whether a value is read inside the container whose layer made it."""
    container = node.scope[: node.scope.rfind("/") + 1]
    return user.phase == "forward" and bool(user.scope) and user.scope.startswith(container)


def _all_within(users: Sequence[Node], source: Source) -> bool:
    return bool(users) and all(user.source == source for user in users)


def unmoved(recording: Recording, node: Node) -> Node:
    """The value that a transfer moves. The user wrote no transfers."""
    return recording.nodes[node.args[0]] if node.op == "transfer" else node


def is_by_hand(recording: Recording, node: Node) -> bool:
    """Whether a gradient's node has a line of its own, in a hand-written backward function."""
    forward = None if node.gradient_of is None else recording.nodes.get(node.gradient_of)
    own, other = node.source, forward and forward.source
    return bool(own and other and own.span and (own.file, own.line) != (other.file, other.line))


def forward_of(recording: Recording, node: Node) -> Node:
    """The forward node that a backward one differentiates, through any number of orders."""
    seen = {node.id}
    while node.gradient_of is not None and node.gradient_of not in seen:
        if is_by_hand(recording, node):
            break
        seen.add(node.gradient_of)
        id = node.gradient_of
        node = recording.written[id] if id in recording.written else recording.nodes[id]
    return node


def call(recording: Recording, node: Node) -> str:
    """What a sentence calls a node."""
    node = unmoved(recording, node)
    if node.name:  # A translation may name a value after an operand that it knows only by id.
        name = places.in_model(recording, node.name) if "." in node.name else node.name
        return re.sub(r"^%(\d+)", lambda id: call(recording, recording.nodes[int(id[1])]), name)
    if node.phase == "backward" and not is_by_hand(recording, node):
        if node.gradient_of is None:  # Its own op belongs to the derivative's formula.
            return "the gradient"
        forward = forward_of(recording, node)
        through = places.stock_module(recording, forward) or _via(forward) or op_name(forward)
        return f"the gradient through {through}"
    if (text := quote(recording, node)) is not None:
        return text
    scaled = node
    while scaled.source == node.source and (scaled.op == "multiply" or has(scaled.op, _UNCHANGED)):
        tensors = [recording.nodes[id] for id in scaled.args if recording.nodes[id].shape]
        if len(tensors) != 1:
            break
        if (scaled := tensors[0]).name:
            return call(recording, scaled)  # To a reader, a scaled m is still m.
    if node.op == "constant":
        return "a constant"
    if node.given:
        return "the tensor from outside the call"
    if (module := places.stock_module(recording, node)) and _leaves_its_module(recording, node):
        return f"the output of {module}"
    if has(node.op, Trait.LAYOUT | Trait.IDENTITY):
        below = recording.nodes[node.args[0]]
        node = below if below.source == node.source and below.args else node
    within = places.stock_module(recording, node) or _via(node)
    return f"the {noun(node)}" + (f" in {within}" if within else "")


def _leaves_its_module(recording: Recording, node: Node) -> bool:
    written = recording.written
    readers = (written[id] for id in written.users.get(node.id, ()))
    return any(each.phase == "forward" and each.scope != node.scope for each in readers)


def _via(node: Node) -> str | None:
    via = node.source.via if node.source else None
    return via if via != op_name(node) else None


def sides(source: Source | None) -> tuple[str, str] | None:
    """The two operands of code such as `w / h` or `w /= h`, as written; None for any other."""
    match _parsed(source):
        case ast.Expr(ast.BinOp(left, _, right)) | ast.AugAssign(left, _, right):
            texts = ast.unparse(left), ast.unparse(right)
            return texts if max(map(len, texts)) <= _LONGEST_QUOTE else None
    return None


def _parsed(source: Source | None) -> ast.stmt | None:
    """The code that made a node; None if its columns are unknown, or it runs past its line."""
    try:
        statements = ast.parse(source.expression if source and source.span else "").body
    except SyntaxError:
        return None
    return next(iter(statements), None)


def selector(source: Source | None) -> str:
    """What to call a `where`, which the user may have written as a triangle."""
    via = ((source.via if source else None) or "").rstrip("_")
    return f"`{via if via in ('tril', 'triu') else 'where'}`"


def optimizer(source: Source | None) -> str | None:
    """The stock optimizer that a line called, as its user would name it; None if it called none."""
    via = (source.via if source else None) or ""
    if via in ("sgd", "adam", "adamw", "rmsprop"):
        return f"gl.optim.{via}"
    if via.startswith("optax."):
        return "the optax optimizer"
    return via.removesuffix(".step") if via.endswith(".step") else None


def title(evidence: Evidence, element: Element) -> str:
    """What to call a symptom: the output, or the variable that it would update."""
    results = evidence.graph.results
    if element.id in results:
        return places.in_model(evidence.recording, evidence.trace.titles[results.index(element.id)])
    return call(evidence.recording, evidence.node(element))


def at(index: Sequence[Any]) -> str:
    """An index as " at [1, 2]", or nothing for a scalar."""
    return f" at {brackets(index)}" if len(index) else ""


def indexed(name: str, index: Index) -> str:
    """Name one element: "x[1, 2]", or "a - b at [1, 2]" where the name is no plain word."""
    if not index:
        return name
    is_item = re.search(r"\[\d+\]$", name)  # In batch[1][2], the two indices would read as one.
    return f"{name}{brackets(index)}" if _is_word(name) and not is_item else name + at(index)


def _is_word(name: str) -> bool:
    return re.fullmatch(r"[\w.]+(\[[\w'\"]+\][\w.]*)*", name) is not None


def part(recording: Recording, node: Node, elements: Sequence[Element]) -> str:
    """Name the part of a node that holds some elements: "row 1 of keep" or "keep[0, 2, :]"."""
    name = call(recording, node)
    axes = zip(*(element.at for element in elements), strict=True)
    index = [_stretch(along, size) for along, size in zip(axes, node.shape, strict=True)]
    if all(at == ":" or size == 1 for at, size in zip(index, node.shape, strict=True)):
        return name
    if len(index) == 2 and index.count(":") == 1 and any(map(str.isdigit, index)):
        return f"row {index[0]} of {name}" if index[1] == ":" else f"column {index[1]} of {name}"
    return f"{name if _is_word(name) else f'({name})'}[{', '.join(index)}]"


def _stretch(along: Sequence[int], size: object) -> str:
    """The index or the slice that covers some positions on one axis."""
    low, high = min(along), max(along)
    if low == high:
        return str(low)
    return ":" if (low, high + 1) == (0, size) else f"{low}:{high + 1}"


def figure(evidence: Evidence, element: Element, digits: int = 3) -> str:
    """An element's value, as `precise` writes it."""
    return precise(evidence.scalar(element), digits)


def precise(value: Any, digits: int = 3) -> str:
    """A number, with more digits where fewer would make it look whole."""
    if isinstance(value, np.bool_ | np.integer) or not math.isfinite(value):
        return number(value)
    exact = float(value)
    while digits < 17 and 0.5 < abs(exact) < 100 and exact != round(exact):
        if float(f"{exact:.{digits}g}") != round(exact):
            break
        digits += 1
    return number(exact, digits)


def formula(evidence: Evidence, element: Element, digits: int = 3) -> str:
    """How an element was computed, with its operands' values: "4.8e-7 / 0"."""
    node, terms = evidence.node(element), evidence.terms(element)
    op = OPS[node.op]
    if isinstance(op, Elementwise):
        figures = [figure(evidence, each, digits) for each in evidence.operands(element)]
        if op.formula.endswith("²") or "**" in op.formula:
            figures = [f"({text})" if "e" in text or text[0] == "−" else text for text in figures]
        return op.formula.format(**dict(zip("xyz", figures, strict=False)))
    if terms.how == "opaque":
        return f"what {function_name(node)} gave"
    parts = terms.summands()
    if not len(parts):
        return f"the {noun(node)} of no elements"
    what = "sum" if terms.how == "dot" else noun(node)
    things = counted(len(parts), "product" if terms.how == "dot" else "value")
    return f"the {what} of {things} (the largest {number(np.max(np.abs(parts)))})"


def wide_number(value: Real) -> str | None:
    """A result before rounding, even beyond float64's range; None if that too is out of range."""
    if value == 0 or not abs(value) < np.inf:
        return None
    if 1e-300 < abs(value) < 1e300:
        return number(float(value))
    return f"{as_decimal(value):.1e}".replace(".0e", "e").replace("e+", "e")


def place(source: Source, origin: Source | None) -> str:
    """Name a line: "line 7", with its cell or file too if that is not the origin's."""
    return f"{source.unit} {source.line}" if origin and origin.file == source.file else source.place


def lines(sources: Sequence[Source]) -> str:
    """Name some lines, from the first one's file: "lines 3, 8–9 and cell 2, line 4"."""
    first = sources[0]
    numbers = sorted({source.line for source in sources if source.file == first.file})
    runs: list[list[int]] = []
    for line in numbers:
        if runs and line == runs[-1][-1] + 1:
            runs[-1].append(line)
        else:
            runs.append([line])
    spans = ", ".join(f"{run[0]}–{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    elsewhere = dict.fromkeys(source.place for source in sources if source.file != first.file)
    unit = f"{first.unit}s" if len(numbers) > 1 else first.unit
    return " and ".join([f"{unit} {spans}", *elsewhere])


def sentence(text: str) -> str:
    """Capitalise our own opening words, and never the user's identifiers."""
    return text[0].upper() + text[1:] if _OUR_OPENINGS.match(text) else text
