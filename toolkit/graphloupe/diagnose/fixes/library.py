"""Fixes for JAX's distributions, segment reductions, masked means and the like."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from dataclasses import replace

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.causes.library import QUANTILES
from graphloupe.diagnose.fixes.editing import (
    Proposal,
    around_part,
    is_native,
    passing,
    reassigning,
    retyping,
    users,
)
from graphloupe.diagnose.fixes.positive import for_every_reader
from graphloupe.diagnose.fixes.rewording import NORMALISER, part_for
from graphloupe.diagnose.fixes.syntax import Site, site_of
from graphloupe.diagnose.wording.printing import code, typed
from graphloupe.record.diagnosis import Cause, Fix
from graphloupe.record.edits import Named, X, apply
from graphloupe.record.graph import Node, topological

_HAVE_LOGARITHMS = ("pdf", "pmf", "cdf", "sf")
_MARGIN = 1e-6
_REMEDIES = {
    "logsumexp": "Keep b positive, or pass return_sign=True, and use the sign beside the result.",
    "expm": "Bound the matrix, as with tanh or a smaller time step, or raise max_squarings.",
}


def library_form(case: Case) -> Iterator[Proposal]:
    site = site_of(case.origin.node.source) if case.dialect == "jax" and is_native(case) else None
    if site is None or not site.operands:
        return
    kind = case.trouble and case.trouble.kind
    if kind == "empty-segment":
        yield _zero_for_no_elements(case, site)
    elif kind == "outside-support" and site.callee in QUANTILES:
        inside = apply("clip", X, _MARGIN, Named(1 - _MARGIN, "1 - 1e-6"))
        yield replace(
            around_part(case, site, site.at(site.operands[-1]), inside), changes_maths=True
        )
    elif kind == "outside-support":
        yield from _positive_parameter(case, site)
    elif option := _epsilon_of_zero(case, site):
        yield passing(case, site, option, typed(_MARGIN))
    elif site.callee == "log" and Cause.UNDERFLOW in case.causes:
        yield from _own_logarithm(case, site)
    elif site.callee == "mean" and "where" in site.keywords and Cause.ALL_MASKED in case.causes:
        yield _floored_count(case, site)


def _zero_for_no_elements(case: Case, site: Site) -> Proposal:
    zeroed, purpose = apply("where", apply("isinf", X), 0, X), ", so that an empty segment gives 0"
    match site.statement:
        case ast.Assign([ast.Name(name)], value) if value is site.code:
            if added := reassigning(case, site.at(site.statement), name, zeroed, purpose):
                return replace(added, changes_maths=True)
    return retyping(case, site, code(zeroed, case.dialect, site.text), purpose, changes_maths=True)


def _positive_parameter(case: Case, density: Site) -> Iterator[Proposal]:
    """Pass a distribution's learnt parameter through softplus, where it is made."""
    assert case.trouble is not None
    evidence, argument = case.evidence, case.trouble.facts["argument"]
    node = evidence.whole(evidence.node(argument))
    part = part_for(case.recording, density, node)
    if part is None or part.code is density.operands[0] or evidence.value(argument) > 0:
        return
    if math.isnan(evidence.value(case.origin.element)) and _is_learnt(case, node):
        yield from for_every_reader(case, density, part)


def _is_learnt(case: Case, node: Node) -> bool:
    graph = case.recording.written
    return any(graph[id].is_state for id in topological([node.id], lambda id: graph[id].args))


def _epsilon_of_zero(case: Case, call: Site) -> str | None:
    """The keyword by which a call has turned off the epsilon that would keep it from a pole."""
    zeros = (name for name, value in call.keywords.items() if getattr(value, "value", 1) == 0)
    found = (name for name in zeros if name in ("eps", "epsilon"))
    return next(found, None) if Cause.DIVISION_BY_ZERO in case.causes else None


def _own_logarithm(case: Case, logarithm: Site) -> Iterator[Proposal]:
    """Write log(norm.cdf(z)) as norm.logcdf(z), which does not underflow."""
    argument = logarithm.at(logarithm.operands[0])
    made = argument.definition() or argument
    match made.code:
        case ast.Call(ast.Attribute(owner, name) as function) if name in _HAVE_LOGARITHMS:
            arguments = made.text.removeprefix(made.text_of(function))
            yield retyping(case, logarithm, f"{made.text_of(owner)}.log{name}{arguments}")


def _floored_count(case: Case, mean: Site) -> Proposal:
    """Write a mean under `where=` as a sum over a count of at least 1."""
    data = mean.at(mean.operands[0])
    ones = mean.replacing(data.code, f"jnp.ones_like({data.text})")
    total, count = ("sum(".join(text.rsplit("mean(", 1)) for text in (mean.text, ones))
    new = f"{total} / jnp.maximum({count}, 1)"
    new = new if isinstance(mean.file.parents[mean.code], ast.stmt) else f"({new})"
    return retyping(case, mean, new, ", so that no elements give 0", changes_maths=True)


def library_advice(case: Case) -> list[Fix]:
    """What to do where no edit to the call is right."""
    source, trouble = case.origin.node.source, case.trouble
    if case.dialect != "jax" or source is None:
        return []
    if trouble and trouble.kind == "outside-support" and source.via not in QUANTILES:
        text = (
            f"Keep the arguments of {trouble.facts['function']} where it is finite: mend or leave "
            "out such data, constrain what is learnt, or choose a wider distribution. A clip would "
            "only hide the mismatch."
        )
    elif trouble and trouble.kind == "refused":
        text = _REMEDIES[trouble.facts["function"]]
    elif Cause.ALL_MASKED in case.causes and NORMALISER.fullmatch(source.via or ""):
        text = (
            f"Leave one element unmasked in each group that {source.via} normalises, as in "
            "mask | ~mask.any(axis, keepdims=True), or keep empty samples out of the batch."
        )
    else:
        return []
    return [
        Fix(text, False, source=users(source), outcome="It is no single edit, so it was not tried.")
    ]
