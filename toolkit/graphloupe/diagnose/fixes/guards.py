"""Fixes that apply a mask before a bad value is computed with, rather than after."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.causes.masks import is_indicator
from graphloupe.diagnose.fixes.editing import (
    Proposal,
    around_operand,
    is_native,
    repeats,
    written_nodes,
)
from graphloupe.diagnose.fixes.syntax import site_of
from graphloupe.diagnose.search.unrolling import template_of
from graphloupe.diagnose.wording import naming
from graphloupe.ir.dtypes import BOOL
from graphloupe.ir.op import OPS
from graphloupe.record.diagnosis import Cause
from graphloupe.record.edits import Expression, Named, ValueOf, X, apply
from graphloupe.record.graph import Graph, Node, topological
from graphloupe.record.traits import Trait, has


def guard(case: Case) -> Iterator[Proposal]:
    """Keep the bad value out before it is computed with, by the mask that was meant to."""
    if case.mask is None or not (found := written_nodes(case, case.mask.node or case.origin.node)):
        return
    # Indexing leaves no mask in the graph, but bad data shows by itself which elements it is in.
    mask = None if case.mask.node is None else _as_written(case, found[0])
    if Cause.BAD_INPUT in case.causes:
        targets, safe_values = _readers_of_bad_data(case, mask), [0.0, 1.0]
    elif mask is None and _indexing_mask(case) is None:
        return
    else:
        targets = _failed_operands(case)
        safe_values = [_harmless(node.op) for node, _ in targets[:1]]
    purpose = ", so that the masked elements never become NaN or Inf"
    for node, position in targets[:1]:
        if triangle := _triangle(case):
            yield replace(
                around_operand(case, node, position, triangle, purpose), only_bad_elements=True
            )
        for safe in safe_values:
            guarded = partial(_guarded, case, mask, safe)
            if (new := guarded(node)) is not X:
                proposal = around_operand(case, node, position, new, purpose, varying=guarded)
                yield replace(proposal, only_bad_elements=True)


def _triangle(case: Case) -> Expression | None:
    """The `tril` or `triu` that masks a result, to go round an operand: it has no mask to reuse."""
    site = site_of(case.mask.source) if case.mask and is_native(case) else None
    if site is None or site.callee not in ("tril", "triu") or not site.operands:
        return None
    return Named(None, site.replacing(site.operands[0], "_masked_").replace("_masked_", "{x}"))


def _indexing_mask(case: Case) -> str | None:
    """The mask of a selection such as `error[valid]`, as it can be written on the origin's line."""
    selection = site_of(case.mask.source) if case.mask and is_native(case) else None
    reader = site_of(case.origin.node.source)
    if selection is None or reader is None:
        return None
    match selection.code:
        case ast.Subscript(_, ast.Name() | ast.Compare() | ast.UnaryOp() | ast.BinOp() as index):
            mask = selection.at(index)
        case ast.Call() if selection.callee == "masked_select" and selection.operands[1:]:
            mask = selection.at(selection.operands[1])
        case _:
            return None
    if (made := mask.definition()) is not None and made.code.lineno > reader.code.lineno:
        mask = made
    return mask.text if reader.can_read(mask.text) else None


def _as_written(case: Case, mask: Node) -> Node:
    """A mask without the casts and broadcasts that were put in for the user."""
    written = case.recording.written
    while has(mask.op, Trait.CAST | Trait.IDENTITY) or mask.op in ("broadcast_to", "reshape"):
        # JAX adds the axes that a mask lacks by a step of the op that reads it.
        if mask.op == "reshape":
            if not (_is_implied(written, mask) and is_native(case)):
                break
            if not is_indicator(case.evidence, mask):  # A factor may be 0 by chance.
                break
        elif naming.quote(case.recording, mask):
            break
        mask = written[mask.args[0]]
    promoted = mask.op == "astype" and (mask.source is None or mask.source.via != "astype")
    # A cast may also be the last step of a function such as `jnp.tri`.
    promoted = promoted and (case.dialect != "jax" or _is_implied(written, mask))
    return written[mask.args[0]] if promoted else mask


def _is_implied(graph: Graph, node: Node) -> bool:
    """Whether a node is a step of the op that reads it."""
    return all(graph[id].source == node.source for id in graph.users[node.id])


def _guarded(case: Case, mask: Node | None, safe: float, reader: Node) -> Expression:
    """An operand of `reader`, with a safe value wherever the mask leaves it out."""
    if mask is None and Cause.BAD_INPUT in case.causes:
        return apply("where", apply("isfinite", X), X, safe)
    if mask is None:
        return apply("where", Named(None, _indexing_mask(case) or ""), X, safe)
    written = case.recording.written
    id = _counterpart(written, reader, mask)
    if reader.id in topological([id], lambda each: written[each].args):
        return X  # The mask is computed from this very node.
    text, site = _mask_text(case, mask, reader), site_of(reader.source)
    if is_native(case) and (site is None or not site.can_read(text)):
        return X
    keep: Expression = Named(ValueOf(id), text)
    if mask.dtype != BOOL:
        if math.prod(mask.shape) > math.prod(reader.shape):
            return X  # Each value meets many factors, and one of 0 says nothing of the others.
        keep = apply("not_equal", keep, 0)
    inverted = case.mask is not None and case.mask.inverted
    return apply("where", keep, safe, X) if inverted else apply("where", keep, X, safe)


def _mask_text(case: Case, mask: Node, reader: Node) -> str:
    """A mask's code at the line that it is to guard, where its variable may not be set yet."""
    made, read = mask.source, reader.source
    if mask.args and made and read and made.target and made.file == read.file:
        site, later = site_of(made), site_of(read)
        if site and later and made.line > read.line and site.function is later.function:
            return site.text
    return naming.quote(case.recording, mask) or "mask"


def _failed_operands(case: Case) -> list[tuple[Node, int]]:
    """The origin's written nodes, each with the operand that put it at its singularity."""
    hazard = case.evidence.hazard(case.origin.element)
    nodes = [node for node in written_nodes(case, case.origin.node) if node.args]
    if hazard is not None and case.origin.node.phase != "backward":
        return [(node, hazard.blame[0]) for node in nodes]
    return [(node, int(node.op == "divide")) for node in nodes]


def _readers_of_bad_data(case: Case, mask: Node | None) -> list[tuple[Node, int]]:
    """The written nodes that take the bad value on, each with the operand, the earliest first.

    Those that the mask is itself computed from are left out, as they must go on seeing it.
    """
    written = case.recording.written
    before = set(topological([mask.id], lambda id: written[id].args)) if mask else set()
    path = [template_of(clue.node) for clue in case.origin.ancestry() if clue.node.op != "transfer"]
    return [
        (node, node.args.index(value.id))
        for value, reader in pairwise(path)
        if value.id in written and value.phase != "backward"
        for node in map(written.table.__getitem__, written.users[value.id])
        if node.source == reader.source and node.phase != "backward" and node.id not in before
        if not node.regions and node.op not in ("carry", "row")
    ]


def _counterpart(graph: Graph, node: Node, model: Node) -> int:
    """In a loop, the repeat of `model` that belongs with this repeat `node` of the edited one."""
    models = repeats(graph, model)
    peers = [each.id for each in repeats(graph, node)]
    return models[peers.index(node.id)].id if len(models) == len(peers) else model.id


def _harmless(op: str) -> float:
    """An argument at which the op and its derivative are harmless."""
    if op == "multiply":
        return 0.0
    low, high = getattr(OPS[op], "domain", None) or (-math.inf, math.inf)
    return next(value for value in (1.0, 0.0, 2.0) if low < value < high)
