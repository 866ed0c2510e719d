"""Fixes for linear algebra: jitter on a diagonal, and a solver at a scale that it can work at."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.fixes.editing import Proposal, around_part, is_native, retyping
from graphloupe.diagnose.fixes.rewording import part_for
from graphloupe.diagnose.fixes.syntax import Site, is_variable, site_of
from graphloupe.diagnose.search.unrolling import template_of
from graphloupe.diagnose.wording.printing import atom, typed
from graphloupe.ir.dtypes import FLOAT64, cast
from graphloupe.record.edits import Edit, Expression, Named, X, apply
from graphloupe.record.graph import Node
from graphloupe.record.notation import Array, epsilon, number

DEGENERATE = ("not-positive-definite", "singular", "rank-deficient")
_REPEATED = ("repeated-eigenvalues", "repeated-singular-values")
_SOLVERS = ("cg", "bicgstab", "gmres")
_MOST_JITTER = 1e-2
"""Beyond this share of a matrix's size, an addition to its diagonal is another model."""


def jitter(case: Case) -> Iterator[Proposal]:
    """Add a little to a matrix's diagonal: evenly to lift it, or as a ramp to part equal values."""
    trouble = case.trouble
    if trouble is None or trouble.kind not in (*DEGENERATE, *_REPEATED):
        return
    operand = _matrix(case)
    if operand is None or (site := site_of(trouble.node.source)) is None:
        return
    if (part := _matrix_part(case, site, operand)) is None:
        return
    matrices = cast(case.evidence.trace.value(operand.id).numpy(), FLOAT64)
    if not np.isfinite(matrices).all():
        return
    scale = float(np.abs(matrices).max(initial=0)) or 1.0
    least = 10 * epsilon(operand.dtype) * scale
    if trouble.kind == "not-positive-definite":
        lowest = _lowest_eigenvalue(matrices)
        least = max(least, -2 * lowest)
        if least > _MOST_JITTER * scale:
            case.notes.append(
                f"No jitter is offered: an eigenvalue is {number(lowest)}, which is no rounding "
                "error. Build the matrix so that it is positive definite, as L @ L.T is."
            )
            return
    ramp = trouble.kind in _REPEATED
    purpose = ", to part the equal values" if ramp else ", as jitter on the diagonal"
    first = math.ceil(math.log10(least * (10 if ramp else 1)))
    for size in (float(f"1e{power}") for power in range(first, first + 3)):
        if size <= _MOST_JITTER * scale:
            new = apply("add", X, _diagonal(case, part, operand, size, ramp=ramp))
            proposal = around_part(case, site, part, new, purpose)
            yield replace(proposal, changes_maths=True, edit=_edit(case, operand, new))


def _matrix(case: Case) -> Node | None:
    """The matrix as the line was given it, before the library's own casts and symmetrising."""
    assert case.trouble is not None
    graph = case.evidence.graph if case.evidence.loops else case.recording.written
    node, source = case.trouble.node, case.trouble.node.source
    node = graph[node.gradient_of] if node.gradient_of is not None else node
    node = case.evidence.whole(node)
    while node.source == source and node.args:
        matrices = [graph[id] for id in node.args if len(graph[id].shape) >= 2]
        if not matrices:
            return None
        node = case.evidence.whole(matrices[0])
    return node


def _matrix_part(case: Case, site: Site, operand: Node) -> Site | None:
    named = [value for key, value in site.keywords.items() if key.startswith(("cov", "precision"))]
    fallback = [*named, *site.operands][:1]
    return part_for(case.recording, site, operand) or (site.at(fallback[0]) if fallback else None)


def _lowest_eigenvalue(matrices: Array) -> float:
    return float(np.linalg.eigvalsh((matrices + np.swapaxes(matrices, -1, -2)) / 2).min())


def _diagonal(case: Case, part: Site, operand: Node, size: float, *, ramp: bool) -> Expression:
    """A diagonal of the matrix's shape. Only a variable is asked for that; other code is long."""
    rows, columns = operand.shape[-2:]
    module = {"torch": "torch", "jax": "jnp"}.get(case.dialect, "gl")
    device, height, width = f'"{case.recording.device}"', str(rows), str(columns)
    if is_variable(part.code):
        device, height, width = "{x}.device", "{x}.shape[-2]", "{x}.shape[-1]"
    options = f", device={device}" if case.dialect == "torch" and device != '"cpu"' else ""
    shape = width if rows == columns else f"{height}, {width}"
    values = apply("multiply", size, apply("eye", rows, columns, dtype=operand.dtype))
    text = f"{typed(size)} * {module}.eye({shape}{options})"
    if ramp:
        values = apply("multiply", values, apply("arange", 1, columns + 1, dtype=operand.dtype))
        text += f" * ({module}.arange({width}{options}) + 1)"
    return Named(values, text)


def _edit(case: Case, operand: Node, new: Expression) -> Edit | None:
    if is_native(case):
        return None
    assert case.trouble is not None
    graph, source = case.recording.written, case.trouble.node.source
    operand = template_of(operand)
    readers = [graph[id] for id in graph.users.get(operand.id, ()) if graph[id].source == source]
    return Edit(operands={(each.id, each.args.index(operand.id)): new for each in readers})


def unit_right_hand_side(case: Case) -> Iterator[Proposal]:
    """Solve for a right-hand side of size 1, and scale back, in the gradient's solve as well."""
    site = site_of(case.origin.node.source)
    if case.dialect != "jax" or site is None or site.callee not in _SOLVERS:
        return
    if not isinstance(site.code, ast.Call) or len(site.code.args) < 2:
        return
    operator, given = map(site.text_of, site.code.args[:2])
    # A starting guess is for the right-hand side as given, and so for no other.
    options = [
        f", {key}={site.text_of(each)}" for key, each in site.keywords.items() if key != "x0"
    ]
    solver = site.text_of(site.code.func)
    solve = (
        "lambda A, r: (s := jnp.abs(r).max() + jnp.finfo(r.dtype).tiny)"
        f" * {solver}(A, r / s{''.join(options)})[0]"
    )
    transposed = "symmetric=True" if site.callee == "cg" else f"transpose_solve={solve}"
    forms = [operator, f"lambda v: {atom(operator)} @ v"]
    for matvec in forms[:1] if isinstance(site.code.args[0], ast.Lambda) else forms:
        new = f"(jax.lax.custom_linear_solve({matvec}, {given}, {solve}, {transposed}), None)"
        yield retyping(case, site, new, ", so that every solve has a right-hand side of size 1")
