"""Fixes for JAX's distributions, segment reductions and masked means."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.causes.library import QUANTILES
from graphloupe.diagnose.fixes.editing import (
    Proposal,
    around_part,
    is_native,
    reassigning,
    retyping,
    users,
)
from graphloupe.diagnose.fixes.rewording import NORMALISER
from graphloupe.diagnose.fixes.syntax import Site, site_of
from graphloupe.diagnose.wording.printing import code
from graphloupe.record.diagnosis import Cause, Fix
from graphloupe.record.edits import Named, X, apply

_LOGARITHMS = {name: f"log{name}" for name in ("pdf", "pmf", "cdf", "sf")} | {"ndtr": "log_ndtr"}
_MARGIN = 1e-6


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


def _own_logarithm(case: Case, logarithm: Site) -> Iterator[Proposal]:
    """Write log(norm.cdf(z)) as norm.logcdf(z), which does not underflow."""
    argument = logarithm.at(logarithm.operands[0])
    made = argument.definition() or argument
    if isinstance(made.code, ast.Call) and (name := _LOGARITHMS.get(made.callee or "")):
        function = made.text_of(made.code.func)
        owner = function.rpartition(".")[0] or "jax.scipy.special" * (name == "log_ndtr")
        if owner:
            yield retyping(case, logarithm, f"{owner}.{name}{made.text.removeprefix(function)}")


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
