"""Graphs as text: typed SSA with a provenance margin, and Theano's tree.

Each node is written out once, so time and size are linear however much the graph shares.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from graphloupe.record.display import Text
from graphloupe.record.errors import OptionError
from graphloupe.record.graph import Graph, Node
from graphloupe.record.log import LogNode
from graphloupe.record.notation import brackets, number, suggestion
from graphloupe.views.drawing.regions import region_title

_MARGIN_COLUMN = 72
_DEEPEST_INDENT = 24
"""A deeper branch continues as a tree of its own, or a chain's indents would be quadratic."""
_SHOWN_ELEMENTS = 6
_TOLD_BY_TYPE = ("shape", "dtype")
_NO_SETTINGS = ("name", "model", "module", "module_type", "view", "op")
_IN_MARGIN = ("block", "depth", "inlined")


class Row(NamedTuple):
    """One statement of the SSA form."""

    id: int
    code: str
    margin: str


def pprint(graph: Graph, style: str = "ssa") -> Text:
    """The graph as text, in the style "ssa" or "tree".

    >>> print(pprint(f.recording.graph(at=0), style="tree"))
    """
    styles = {"ssa": _ssa, "tree": _tree}
    if not isinstance(style, str) or style not in styles:
        raise OptionError(f"there is no style {style!r}.", suggestion(style, styles))
    return Text("\n".join(styles[style](graph)))


def node_line(node: Node) -> str:
    """A node as one statement: "%7 h: f32[batch, 10] = sum(%6, axis=(1,))"."""
    # A log may name a value by its number, and write its operands among literals.
    name = f" {_one_line(node.name)}" if node.name and node.name != f"%{node.id}" else ""
    if isinstance(node, LogNode) and "operands" in node.attrs:
        operands = _one_line(str(node.attrs["operands"]))
    else:
        operands = ", ".join([*(f"%{arg}" for arg in node.args), *_details(node)])
    return f"%{node.id}{name}: {node.type} = {node.operation}" + (
        f"({operands})" if operands else ""
    )


def ssa_rows(graph: Graph) -> list[Row]:
    """A statement for each node. Its margin has the scope, line and what it differentiates."""
    return [Row(node.id, node_line(node), _margin(node)) for node in graph.nodes]


def settings(node: Node) -> Mapping[str, Any]:
    """A node's attributes. For a framework's own op, its arguments other than tensors."""
    if node.regions:
        bodies = [f"%{min(body.table)}…%{max(body.table)}" for body in node.regions]
        own = {key: value for key, value in node.attrs.items() if key != "regions"}
        return own | {"body" if len(bodies) == 1 else "branches": " or ".join(bodies)}
    if node.op != "foreign":
        return node.attrs
    if isinstance(given := node.attrs.get("settings"), Mapping):
        return {key: value for key, value in given.items() if value is not None}
    return {
        key: it for key, it in node.attrs.items() if key not in _NO_SETTINGS and not callable(it)
    }


def _one_line(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def _details(node: Node) -> list[str]:
    """The attributes that the node's type does not tell already."""
    if node.op == "constant" and "value" in node.attrs:
        return [node.literal or _elements(node.attrs["value"])]
    if node.op == "size" and "size" in node.attrs:
        return [_one_line(str(node.attrs["size"]))]
    return [
        ("" if key.startswith("argument ") else f"{key}=") + _one_line(_attribute(value))
        for key, value in settings(node).items()
        if key not in _TOLD_BY_TYPE and value is not False
    ]


def _attribute(value: Any) -> str:
    return _elements(value) if isinstance(value, np.ndarray) else str(value)


def _elements(array: Any) -> str:
    shown = [number(element, 4) for element in array.flat[:_SHOWN_ELEMENTS]]
    return brackets(shown + ["…"] * (array.size > _SHOWN_ELEMENTS))


def _margin(node: Node) -> str:
    parts = [node.scope, node.source.place if node.source else ""]
    if isinstance(node, LogNode):
        parts += [f"{key} {node.attrs[key]}" for key in _IN_MARGIN if key in node.attrs]
    if node.gradient_of is not None:
        parts.append(f"gradient of %{node.gradient_of}")
    elif node.phase == "update":
        parts.append("update")
    if node.kernel:
        parts.append(f"in {node.kernel}")
    return _one_line(" · ".join(part for part in parts if part))


def _ssa(graph: Graph) -> Iterator[str]:
    rows = ssa_rows(graph)
    width = min(max((len(row.code) for row in rows), default=0), _MARGIN_COLUMN)
    printed: set[int] = set()
    for node, row in zip(graph.nodes, rows, strict=True):
        for body in node.regions:
            if body.id not in printed:
                printed.add(body.id)
                yield f"{region_title(node, body)}:"
                yield from (f"    {line}" for line in _ssa(body))
        yield f"{row.code:<{width}}  │ {row.margin}" if row.margin else row.code
    for target, value in graph.updates.items():
        name = graph[target].name if target in graph else None
        yield f"update %{target}{f' {_one_line(name)}' if name else ''} ← %{value}"
    if graph.outputs:
        yield "return " + ", ".join(f"%{output}" for output in graph.outputs)


def _tree(graph: Graph) -> Iterator[str]:
    """Results first and operands indented below. A node met again ends in "···"."""
    roots = [(output, "") for output in graph.outputs]
    for target, value in graph.updates.items():
        name = graph[target].name if target in graph else None
        roots.append((value, f" (update of {_one_line(name or f'%{target}')})"))
    table, expanded = graph.table, set[int]()
    continued: set[int] = set()
    for root, note in roots:  # Deep branches join the list as it is read.
        stack = [(root, "", "")]
        while stack:
            id, lead, indent = stack.pop()
            line = lead + _heading(id, table) + ("" if lead else note)
            args = table[id].args if id in table else ()
            if args and (id in expanded or (lead and id in continued)):
                yield f"{line} ···"
            elif args and len(indent) > 3 * _DEEPEST_INDENT:
                yield f"{line} ··· (continued below)"
                continued.add(id)
                roots.append((id, " (continued)"))
            else:
                yield line
                expanded.add(id)
                for position in reversed(range(len(args))):
                    last = position == len(args) - 1
                    branch, below = (" └─ ", "   ") if last else (" ├─ ", " │ ")
                    stack.append((args[position], indent + branch, indent + below))


def _heading(id: int, table: Mapping[int, Node]) -> str:
    if (node := table.get(id)) is None:
        return f"[id {id}]"
    details = ", ".join(_details(node))
    op = f"{node.operation}{{{details}}}" if details else node.operation
    name = f" '{_one_line(node.name)}'" if node.name else ""
    return f"{op} [id {id}] <{node.type}>{name}"
