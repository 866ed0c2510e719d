"""Nodes and graphs as plain, immutable data. An id names a value, in every step's graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from graphloupe.record.display import Displayable
from graphloupe.record.immutable import Immutable
from graphloupe.record.notation import DType, counted, is_float, number, type_text
from graphloupe.record.outputs import output
from graphloupe.record.source import Source

if TYPE_CHECKING:
    import graphviz

Phase = Literal["forward", "backward", "update"]


@dataclass(frozen=True, slots=True, eq=False)
class Node(Immutable):
    """One value of a graph: the op that makes it from `args`, which are node ids.

    An op with several results has a node for each, numbered by the attribute `result`.
    """

    id: int
    op: str
    args: tuple[int, ...]
    attrs: Mapping[str, Any]
    dtype: DType
    shape: tuple[Any, ...]
    """Each dim is an int, or a symbolic dim that prints as its formula."""
    name: str | None = None
    scope: str = ""
    """Nested scopes joined by "/"."""
    phase: Phase = "forward"
    source: Source | None = None
    gradient_of: int | None = None
    """For a backward node, the forward node that it differentiates."""
    step: int = 0
    """The step that gave the node its present op; 0 if it stands as written."""
    device: str | None = None
    kernel: str | None = None

    @property
    def type(self) -> str:
        return type_text(self.dtype, self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def given(self) -> bool:
        """Whether the call is given this value, as an argument or as state."""
        return self.op in ("input", "shared")

    @property
    def is_state(self) -> bool:
        """Whether this is a weight, or other state. JAX is given its state as arguments."""
        return self.op == "shared" or "state" in self.attrs

    @property
    def is_data(self) -> bool:
        """Whether this is an argument, or a tensor that the call only reads and no model owns."""
        return (self.given and not self.is_state) or "data" in self.attrs

    @property
    def lost(self) -> bool:
        """Whether this is a literal that became 0 or Inf in its dtype."""
        written = self.attrs.get("written") if self.op == "constant" else None
        if written is None or not is_float(self.dtype) or written == 0:
            return False
        value = float(self.attrs["value"])
        return math.isfinite(written) and (value == 0 or math.isinf(value))

    @property
    def literal(self) -> str | None:
        """A scalar constant as the user wrote it, with what it became if it was lost."""
        if self.op != "constant" or self.shape:
            return None
        value = self.attrs["value"][()]
        if self.lost:
            return f"{number(value)} (written {number(self.attrs['written'], 6)})"
        return number(self.attrs.get("written", value), 6)

    @property
    def operation(self) -> str:
        """What a user calls the op. A framework's own op goes by the framework's name for it."""
        return str(self.attrs.get("name", self.op)) if self.op == "foreign" else self.op

    @property
    def label(self) -> str:
        """What to call the node: its name, else its literal, else its op."""
        return self.name or self.literal or self.attrs.get("name", self.op)

    @property
    def call(self) -> Hashable | None:
        """A key that the results of one op share, and by which it runs once for them all."""
        if "result" not in self.attrs:
            return None
        shared = (v for key, v in self.attrs.items() if key not in ("result", "dtype", "shape"))
        return self.op, self.args, *(v if isinstance(v, Hashable) else id(v) for v in shared)

    @property
    def regions(self) -> tuple[Region, ...]:
        """The body of a loop, or the branches of a cond. All the op's results share them."""
        return self.attrs.get("regions", ())

    def __reduce__(self) -> tuple[Any, ...]:
        """An attribute that is code, such as a foreign op's, is left out, as it is from a file."""
        parts = {each.name: getattr(self, each.name) for each in fields(self)}
        parts["attrs"] = {key: value for key, value in self.attrs.items() if not callable(value)}
        return type(self), tuple(parts.values())

    def __repr__(self) -> str:
        operands = self.literal or ", ".join(f"%{arg}" for arg in self.args)
        name = f" {self.name!r}" if self.name else ""
        return f"%{self.id}{name}: {self.type} = {self.operation}({operands})"


def topological(roots: Iterable[int], args_of: Callable[[int], Sequence[int]]) -> list[int]:
    """The roots and all that they depend on, operands first, found without recursion."""
    order: list[int] = []
    seen: set[int] = set()
    stack: list[tuple[int, Iterator[int]]] = [(-1, iter(roots))]
    while stack:
        parent, pending = stack[-1]
        for child in pending:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(args_of(child))))
                break
        else:
            order.append(parent)
            stack.pop()
    return order[:-1]


@dataclass(frozen=True, eq=False, repr=False)
class Graph(Displayable):
    """Nodes in topological order. In a fragment, such as a step's, some `args` lie outside."""

    nodes: Sequence[Node]
    outputs: tuple[int, ...]
    """The ids of the values returned."""
    updates: Mapping[int, int] = field(default_factory=dict)
    """From the id of each updated shared variable to the id of its new value."""

    @cached_property
    def table(self) -> Mapping[int, Node]:
        return {node.id: node for node in self.nodes}

    @cached_property
    def users(self) -> Mapping[int, Sequence[int]]:
        """For each node, the nodes that read it, each once."""
        users: dict[int, list[int]] = {node.id: [] for node in self.nodes}
        for node in self.nodes:
            for arg in dict.fromkeys(node.args):
                if arg in users:
                    users[arg].append(node.id)
        return users

    @property
    def results(self) -> tuple[int, ...]:
        """What a call produces: the outputs, then the updates' new values."""
        return (*self.outputs, *self.updates.values())

    @cached_property
    def regions(self) -> Mapping[int, Region]:
        """Every region within the graph, at any depth, by its id. Outer ones come first."""
        found: dict[int, Region] = {}
        for region in dict.fromkeys(each for node in self.nodes for each in node.regions):
            found |= {region.id: region, **region.regions}
        return found

    def all_nodes(self) -> Iterator[Node]:
        """The graph's own nodes, and then those of every region within it."""
        for graph in (self, *self.regions.values()):
            yield from graph.nodes

    def __getitem__(self, id: int) -> Node:
        return self.table[id]

    def __contains__(self, id: object) -> bool:
        return id in self.table

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def to_graphviz(self) -> graphviz.Digraph:
        """The graph as a `graphviz.Digraph`, which displays in a notebook with no system `dot`."""
        return output("digraph")(self)

    def __str__(self) -> str:
        head = f"Graph of {counted(len(self.nodes), 'node')}"
        if len(self.nodes) > 20:
            return f"{head}; gl.pprint lists them"
        return "\n  ".join([head, *map(repr, self.nodes)])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Region(Graph):
    """The body of a loop or of a branch. It reads only its inputs, and has no state.

    Its id, and those of its nodes, are unique within the whole recording.
    """

    inputs: tuple[int, ...]
    """The node that stands for each operand, or for a row of it."""
    id: int


def with_regions(nodes: Iterable[Node], change: Callable[[Region], Region]) -> list[Node]:
    """The nodes with each region changed, once for all the results of its op."""
    changed: dict[Hashable, tuple[Region, ...]] = {}
    found = []
    for node in nodes:
        if node.regions:
            if node.call not in changed:
                changed[node.call] = tuple(map(change, node.regions))
            if changed[node.call] != node.regions:
                node = replace(node, attrs={**node.attrs, "regions": changed[node.call]})
        found.append(node)
    return found


def ordered_graph(
    table: Mapping[int, Node],
    outputs: Sequence[int],
    updates: Mapping[int, int] | None = None,
) -> Graph:
    """Every node of `table`, ordered: inputs, then what the results need, then the rest."""
    updates = dict(updates or {})
    inputs = sorted(node.id for node in table.values() if node.op == "input")
    roots = [root for root in (*inputs, *outputs, *updates.values(), *table) if root in table]
    order = topological(roots, lambda id: [arg for arg in table[id].args if arg in table])
    return Graph(tuple(table[id] for id in order), tuple(outputs), updates)
