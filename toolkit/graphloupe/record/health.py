"""Each node's health, from its statistics alone. A diagnosis then looks at single elements."""

from __future__ import annotations

import re
from collections.abc import Mapping

from graphloupe.record.graph import Graph, Node
from graphloupe.record.values import Health, Stats

_HAS_WORKSPACES = re.compile(
    r"(aten\.)?_(ctc_loss|(scaled_dot_product_\w+|flash|efficient|cudnn)_attention"
    r"(_for_cpu|_overrideable|_forward)?)(\.\w+)?"
)


def has_workspaces(kernel: str) -> bool:
    """Whether all but the first result of this kernel of PyTorch's is for its own gradient.

    Those may hold anything: padding, a seed that was never drawn, memory that was never written.
    """
    return _HAS_WORKSPACES.fullmatch(kernel) is not None


def nan_born(node: Node, stats: Mapping[int, Stats]) -> bool:
    return bool(stats[node.id].nan) and not any(stats[arg].nan for arg in node.args)


def inf_born(node: Node, stats: Mapping[int, Stats]) -> bool:
    return bool(stats[node.id].inf) and not any(stats[arg].inf for arg in node.args)


def with_accidental_inf(graph: Graph, stats: Mapping[int, Stats]) -> set[int]:
    """The nodes that hold an Inf that no literal put there."""
    accidental: set[int] = set()
    for node in graph.nodes:
        born = inf_born(node, stats) and not on_purpose(node)
        if born or (stats[node.id].inf and accidental.intersection(node.args)):
            accidental.add(node.id)
    return accidental


def assess(graph: Graph, stats: Mapping[int, Stats]) -> dict[int, Health]:
    """NaN and Inf are followed apart, so that a mask's −Inf stays harmless beside a real fault."""
    accidental = with_accidental_inf(graph, stats)
    nan_matters = {id for id in graph.results if stats[id].nan}
    inf_matters = {id for id in graph.results if stats[id].inf}
    health: dict[int, Health] = {}
    for node in reversed(graph.nodes):
        nan, inf = node.id in nan_matters, node.id in inf_matters
        makes_nan = nan and nan_born(node, stats)
        accidents = accidental.intersection(node.args)
        if nan:
            nan_matters.update(arg for arg in node.args if stats[arg].nan)
        if inf:
            inf_matters.update(accidents or (arg for arg in node.args if stats[arg].inf))
        elif makes_nan:  # An Inf that was put there on purpose is not the fault: its misuse is.
            inf_matters.update(accidents)
        if stats[node.id].finite:
            health[node.id] = "finite"
        elif not (nan or inf):
            health[node.id] = "harmless"
        elif (inf and inf_born(node, stats)) or (makes_nan and not accidents):
            health[node.id] = "born"
        else:
            health[node.id] = "inherited"
    return {node.id: health[node.id] for node in graph.nodes}


def on_purpose(node: Node) -> bool:
    """Whether a non-finite value in this node was written as such in the program."""
    return node.op == "constant" and not node.lost
