"""Fixes for a statistic of too little: the spread of one sample or a constant, the mean of none."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.fixes.editing import (
    Proposal,
    instruction,
    is_native,
    passing,
    repeats,
    retyping,
    rewritten,
    users,
    written_nodes,
)
from graphloupe.diagnose.fixes.syntax import Site, site_of
from graphloupe.diagnose.wording.printing import atom
from graphloupe.record.diagnosis import Cause, Fix
from graphloupe.record.edits import Edit, ValueOf, apply
from graphloupe.record.graph import Node

_SPREADS = ("std", "var", "std_mean", "var_mean", "cov")
_CORRECTIONS = ("correction", "ddof", "unbiased")


def skipped_batch(case: Case) -> list[Fix]:
    """Advice for a library's loss over a batch in which every label is ignored."""
    source = case.origin.node.source
    in_a_loss = source and source.caller and re.search("entropy|nll", source.via or "", re.I)
    if not in_a_loss or Cause.ALL_MASKED not in case.causes:
        return []
    text = (
        "Skip a batch in which every label is ignored: train only `if (labels != -100).any():`. "
        "If that is every batch, the labels are masked or truncated wrongly."
    )
    return [Fix(text, False, source=users(source), outcome="A skipped call leaves nothing to try.")]


def one_sample(case: Case) -> Iterator[Proposal]:
    """Leave a single sample as it is, or else take its spread to be 0."""
    site = site_of(case.origin.node.source)
    if site is None or site.callee not in _SPREADS or not site.operands:
        return
    if case.trouble is None or case.trouble.kind != "one-sample":
        return
    data = site.text_of(site.operands[0])
    if (scaled := _normalised(site, data)) is not None:
        test = f"{sample_count(site, case.dialect)} > 1"
        new = f"{scaled.text} if {test} else {data}"
        proposal = retyping(case, scaled, new, changes_maths=True)
        match scaled.statement:
            case ast.Assign([ast.Name(name)], value) if value is scaled.code and name == data:
                text = f"normalise only if there is more than one sample: put it under `if {test}:`"
            case _:
                text = f"normalise only if there is more than one sample: write ({new})"
        yield replace(proposal, text=rewritten(case, scaled, text), full_text="")
    given = next((name for name in _CORRECTIONS if name in site.keywords), None)
    name = given or ("ddof" if case.dialect == "jax" else "correction")
    setting = "False" if name == "unbiased" else "0"
    yield passing(case, site, name, setting, ", so that one sample has a spread of 0")


def constant_correlation(case: Case) -> Iterator[Proposal]:
    """Write `corrcoef` out, so that an epsilon can go under the root of the variances."""
    site = site_of(case.origin.node.source) if is_native(case) else None
    if site is None or site.callee != "corrcoef" or case.trouble is not None:
        return
    if Cause.DIVISION_BY_ZERO in case.origin.causes:
        module = "torch" if case.dialect == "torch" else "jnp"
        before, _, after = site.text.partition("corrcoef(")
        variances = f"{module}.outer({module}.diag(_cov), {module}.diag(_cov))"
        new = f"((_cov := {before}cov({after}) / {module}.sqrt({variances} + 1e-12))"
        purpose = ", so that what does not vary has a correlation of 0"
        yield retyping(case, site, new, purpose, changes_maths=True)


def _normalised(spread: Site, data: str) -> Site | None:
    """The quotient that scales the data by its spread."""
    for holder in spread.outward():
        if isinstance(holder, ast.BinOp) and isinstance(holder.op, ast.Div):
            return spread.at(holder) if data in spread.text_of(holder.left) else None
    return None


def sample_count(site: Site, dialect: str) -> str:
    """Code for the number of elements that a reduction takes together."""
    data, *rest = site.operands
    name = atom(site.text_of(data))
    axis = next(
        iter([*rest, *(site.keywords[k] for k in ("dim", "axis") if k in site.keywords)]), None
    )
    if axis is not None and not isinstance(axis, ast.Tuple | ast.List):
        return f"{name}.shape[{site.text_of(axis)}]"
    return f"{name}.numel()" if dialect == "torch" else f"{name}.size"


def empty_mean(case: Case) -> Iterator[Proposal]:
    """Make the mean of an empty selection 0, as its sum is."""
    nodes = written_nodes(case, case.origin.node)
    if not nodes or Cause.DIVISION_BY_ZERO not in case.origin.causes:
        return
    written, source = case.recording.written, nodes[0].source
    if is_native(case):
        yield from _empty_mean_as_typed(case, nodes[0])
        return
    if nodes[0].op != "mean":
        return
    values = {}
    for mean in repeats(written, nodes[0]):
        size = math.prod(written[mean.args[0]].shape[axis] for axis in mean.attrs["axis"])
        count = apply("astype", apply("asarray", size), mean.dtype)
        total = apply("sum", ValueOf(mean.args[0]), **mean.attrs)
        values[mean.id] = apply("divide", total, apply("maximum", count, 1))
    text = "take the sum and divide by max(n, 1), where n is the number of elements selected"
    yield Proposal(instruction(case, source, text), source, Edit(values), changes_maths=True)


def _empty_mean_as_typed(case: Case, node: Node) -> Iterator[Proposal]:
    site, graph = site_of(node.source), case.recording.written
    inside = [graph[id] for id in node.args]
    inside += [graph[id] for each in inside for id in each.args]
    if site is None or not site.operands or not any(0 in each.shape for each in inside):
        return
    count = f"max({sample_count(site, case.dialect)}, 1)"
    if site.callee == "mean":
        before, _, after = site.text.rpartition("mean(")
        new = f"{before}sum({after} / {count}"
    else:  # A loss, whose own reduction is a mean.
        data = atom(site.text_of(site.operands[0]))
        new = f"{site.text} if len({data}) else {data}.sum()"
    parent = site.file.parents[site.code]
    new = new if isinstance(parent, ast.stmt) else f"({new})"
    yield retyping(case, site, new, ", so that no elements give 0", changes_maths=True)
