"""Where in a model a fault lies: the module's path, and the sample of the batch."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from graphloupe.diagnose.search.evidence import Element, Evidence, spread
from graphloupe.record.graph import Node, topological
from graphloupe.record.recording import Recording
from graphloupe.record.values import Value

_NO_MODULE = re.compile(
    r"_orig_mod|_\w+_wrapped_module|while|scan|cond|solve|shard_map|(steps?|branch) \d.*"
)
_PARAMETRIZATION = re.compile(r"(^|/)parametrizations/\w+(/\d+)?$")
_NOT_DATA = re.compile(r"param|state|weight|variable|model|key|rng")
_NUMBERED = re.compile(r"^(the new |\w+'s update of |)(?=\d+(\.\w+)*$)")
_NEAR = 12
_MOST_SAMPLES = 6


def module_path(recording: Recording, node: Node) -> str:
    """The path of the module that ran a node, as its owner writes it; empty outside any."""
    return in_model(recording, _path(node))


def in_model(recording: Recording, name: str) -> str:
    """Put the model's variable before a path that begins with a number, as a Sequential's do."""
    return _NUMBERED.sub(lambda start: f"{start[0]}{model_name(recording)}.", name, count=1)


def model_name(recording: Recording) -> str:
    """The variable that holds the model, which the paths of its modules leave out."""
    named = (node.attrs.get("model") for node in recording.written.table.values())
    return next(filter(None, named), "model")


def _path(node: Node) -> str:
    scope = _PARAMETRIZATION.sub("", node.scope)
    parts = [part for part in scope.split("/") if not _NO_MODULE.fullmatch(part)]
    if parts[1:] and node.source and node.source.via == f"{parts[0]}.step":
        return f"{parts[0]}'s update of {'.'.join(parts[1:])}"
    for at, part in reversed(list(enumerate(parts))):
        if part.count(".") == 1:  # Linen names a module's other methods, as in "encoder.embed".
            owner, neighbours = part.partition(".")[0], parts[max(at - 1, 0) : at + 2]
            parts[at : at + 1] = [] if owner in neighbours else [owner]
    return ".".join(parts)


def iteration(node: Node) -> int | None:
    """The turn of the innermost loop that a framework ran a node in, if any."""
    turns = re.findall(r"(?:while|scan)/step (\d+)", node.scope)
    return int(turns[-1]) if turns else None


def is_stock(node: Node) -> bool:
    """Whether a node's line only called a module of the framework's own, which has a path."""
    via = (node.source.via if node.source else None) or ""
    return via[:1].isupper() and "." not in via and bool(_path(node))


def stock_module(recording: Recording, node: Node) -> str:
    """The path of a stock module that ran a node; empty for any other node."""
    return module_path(recording, node) if is_stock(node) else ""


def sample_of(evidence: Evidence, origin: Element, others: Sequence[Element]) -> int | None:
    """The sample that a fault is in; None if there is no batch, or no sure way to tell.

    `others` are the elements nearest to the origin, on its way to the symptom and behind it.
    """
    graph = evidence.native.graph
    start = evidence.whole(evidence.node(origin)).id
    behind = map(graph.table.__getitem__, topological([start], lambda id: graph[id].args))
    given = [node for node in behind if node.is_data and not _NOT_DATA.search(node.label)]
    # Beside arguments, a tensor from a closure is more often a constant than a part of the batch.
    data = [node for node in given if not node.is_state] or given
    sizes = {node.shape[0] for node in data if len(node.shape) > 1}
    has_model = any(node.scope or "module" in node.attrs for node in graph)
    if len(sizes) != 1 or not has_model or (batch := sizes.pop()) < 2:
        return None
    # Under `pmap` and `shard_map`, the first axis is that of the devices.
    if evidence.node(origin).phase == "update" or "shard_map" in evidence.node(origin).scope:
        return None
    is_square = any(batch in node.shape[1:] for node in data)
    for element in [origin, *others[:_NEAR]]:
        node = evidence.node(element)
        is_passed = any(node.id == each.id for each in data) or not node.is_state
        if not is_passed or not node.shape or (is_square and len(node.shape) < 2):
            continue
        if node.shape[0] == batch and (node.given or _is_batched(evidence, node)):
            # What is −Inf in every sample, as masked scores are, may become NaN in only one.
            spoilt = {start, evidence.whole(node).id} - {node.id if node.given else None}
            bad = [id for id in spoilt if not evidence.stats(graph[id]).finite] or [start]
            if any(_spares_a_sample(evidence.tensor(id), batch) for id in bad):
                return element.at[0]
    return None


def _spares_a_sample(value: Value, batch: int) -> bool:
    """Whether some sample's share of a tensor is finite. If none is, no one sample is at fault."""
    share = math.prod(value.shape) // batch
    for sample in spread(np.arange(batch), _MOST_SAMPLES).tolist():
        bad = value.next_bad(sample * share - 1)
        if bad is None or not 0 <= bad - sample * share < share:
            return True
    return False


def _is_batched(evidence: Evidence, node: Node) -> bool:
    """Whether a first axis of the batch's size is the batch's, and not a width that equals it."""
    batch, *rest = node.shape
    # After the batch may come as many heads or channels. Only in a matrix is that in doubt.
    if batch in rest[-2:] or evidence.whole(node).id not in evidence.from_arguments:
        return False
    if node.phase != "backward" or node.gradient_of is None:
        return True
    forward = evidence.native.node(node.gradient_of)
    return forward.shape[:1] == (batch,) and batch not in forward.shape[1:]
