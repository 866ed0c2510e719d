"""Linear algebra that failed, forward or backward, and what is wrong with its matrix.

A cause is named only if the matrix itself, decomposed in float64, bears it out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphloupe.diagnose.causes.case import Case, Clue, Trouble
from graphloupe.diagnose.search.evidence import Element
from graphloupe.diagnose.wording import naming
from graphloupe.ir.dtypes import FLOAT64, cast
from graphloupe.record.diagnosis import Cause
from graphloupe.record.graph import Node
from graphloupe.record.notation import Array, Index, epsilon, is_float, number

_MOST_SEARCHED = 200
_MOST_WORK = 4096**3


class _Flaw(NamedTuple):
    kind: str
    state: str
    """What follows the matrix's name, as in "is singular"."""
    proof: str
    causes: tuple[Cause, ...] = (Cause.DIVISION_BY_ZERO,)


def _not_positive_definite(matrix: Array, noise: float) -> _Flaw | None:
    values = np.linalg.eigvalsh(matrix)
    low, size = values[0], np.abs(values).max()
    if low > noise * size:
        return None
    proof = f"Its eigenvalues run from {number(low)} to {number(values[-1])}"
    causes: tuple[Cause, ...] = (Cause.DOMAIN,)
    if size and low >= -noise * size:
        proof += ", so the smallest is lost in the rounding of the largest"
        causes += (Cause.ROUNDING,)
    return _Flaw("not-positive-definite", "is not positive definite", f"{proof}.", causes)


def _singular(matrix: Array, noise: float) -> _Flaw | None:
    values = np.linalg.svd(matrix, compute_uv=False)
    if (rank := int((values > noise * values[0]).sum())) == len(values):
        return None
    proof = (
        f"Its rank is {rank} of {len(values)}: the singular values run from {number(values[0])} "
        f"down to {number(values[-1])}."
    )
    if matrix.shape[0] == matrix.shape[1]:
        return _Flaw("singular", "is singular", proof)
    return _Flaw("rank-deficient", "does not have full rank", proof)


def _repeated(values: Array, noun: str, noise: float) -> _Flaw | None:
    gaps = np.abs(np.diff(values))
    if not len(gaps) or gaps.min() > noise * np.abs(values).max():
        return None
    first = int(np.argmin(gaps))
    value = values[first] if abs(values[first]) > noise * np.abs(values).max() else 0
    shown = f"{value:.3g}" if np.imag(value) else number(np.real(value))
    proof = (
        f"Numbers {first} and {first + 1} are both {shown}, "
        "and the derivative divides by their difference."
    )
    return _Flaw(f"repeated-{noun.replace(' ', '-')}", f"has repeated {noun}", proof)


def _repeated_eigenvalues(matrix: Array, noise: float) -> _Flaw | None:
    return _repeated(np.linalg.eigvalsh(matrix), "eigenvalues", noise)


def _repeated_general_eigenvalues(matrix: Array, noise: float) -> _Flaw | None:
    return _repeated(np.sort(np.linalg.eigvals(matrix)), "eigenvalues", noise)


def _repeated_singular_values(matrix: Array, noise: float) -> _Flaw | None:
    return _repeated(np.linalg.svd(matrix, compute_uv=False), "singular values", noise)


def _negative_determinant(matrix: Array, noise: float) -> _Flaw | None:
    if np.iscomplexobj(matrix) or np.linalg.slogdet(matrix)[0] >= 0:
        return None
    proof = "The logarithm of a negative number is NaN."
    kind = "not-positive-definite" if np.allclose(matrix, matrix.T) else "negative-determinant"
    return _Flaw(kind, "has a negative determinant", proof, (Cause.DOMAIN,))


_Test = Callable[[Array, float], _Flaw | None]
_INVERTING = (
    "lu",
    "lu_factor",
    "solve",
    "inv",
    "inverse",
    "slogdet",
    "det",
    "lstsq",
    "qr",
    "geqrf",
)
_TRIANGULAR = ("triangular_solve", "solve_triangular", "cholesky_solve", "cholesky_inverse")
_TESTS: dict[str, tuple[_Test, ...]] = {
    "cholesky": (_not_positive_definite,),
    "eigh": (_repeated_eigenvalues,),
    "eig": (_repeated_general_eigenvalues,),
    "svd": (_repeated_singular_values, _singular),
    **dict.fromkeys((*_INVERTING, *_TRIANGULAR), (_singular,)),
}
_SPECTRA: dict[str, tuple[_Test, ...]] = {
    **dict.fromkeys(("cholesky", "eigh", "eigvalsh"), (_not_positive_definite,)),
    **dict.fromkeys(("svd", "svdvals"), (_singular,)),
    "det": (_singular, _negative_determinant),
}
_ONLY_IN_DERIVATIVES = ("eigh", "eig", "svd", "qr", "geqrf", "det")


def check_matrix(case: Case, clue: Clue) -> bool:
    """Blame a matrix, if the element was born in its decomposition or in the derivative of that."""
    origin = case.evidence.whole(clue.node)
    for op in _decompositions(case, origin):
        name = _function(op)
        if name in _ONLY_IN_DERIVATIVES and op.id == origin.id:
            continue
        tests = _TESTS[name]
        if op.source and op.source.via == "logdet" and origin.phase != "backward":
            tests += (_negative_determinant,)
        if (flaw := _blame(case, clue, op, tests)) is None:
            continue
        function = (op.source.via if op.source else None) or name
        case.origin, case.what = clue, f"{function} failed"
        for cause in flaw.causes:
            case.blame(clue, cause, f"the matrix {flaw.state}")
        in_derivative = origin.phase == "backward" or name in _ONLY_IN_DERIVATIVES
        if in_derivative and case.evidence.forward_is_finite(op):
            case.blame(clue, Cause.SINGULAR_GRADIENT)
            case.what = f"{function} is finite, but its gradient is not"
        return True
    return False


def check_spectrum(case: Case, clue: Clue) -> bool:
    """Blame a matrix for an eigenvalue, singular value, determinant or factor that is 0 or less."""
    op = case.evidence.whole(clue.node)
    if (name := _function(op)) == "det":
        op = next(iter(_decompositions(case, op)), op)
    tests = _SPECTRA.get(name)
    if tests is None or case.evidence.value(clue.element) > 0:
        return False
    matrices = case.evidence.native.node(op.args[0])
    is_vectors = name not in ("cholesky", "det") and len(op.shape) >= len(matrices.shape)
    if is_vectors or (flaw := _blame(case, clue, op, tests)) is None:
        return False
    if Cause.ROUNDING in flaw.causes and case.evidence.value(clue.element):
        case.blame(clue, Cause.ROUNDING)
    return True


def _decompositions(case: Case, origin: Node) -> list[Node]:
    """The linear algebra in the call that made a node, or that it differentiates, in order."""
    node = case.evidence.native.node
    found = [origin.id] if origin.gradient_of is None else [origin.id, origin.gradient_of]
    for id in found:  # It grows as it is read: a breadth-first search.
        if len(found) < _MOST_SEARCHED and origin.source is not None:
            args = dict.fromkeys(node(id).args)
            found += [arg for arg in args if node(arg).source == origin.source and arg not in found]
    ops = [node(id) for id in sorted(found) if _function(node(id)) in _TESTS and node(id).args]
    # Of a formula, only a step that is given the matrix counts.
    ops = [op for op in ops if naming.op_name(op) in _TESTS or node(op.args[0]).source != op.source]
    return list({op.args: op for op in reversed(ops)}.values())[::-1]


def _function(op: Node) -> str:
    """An op's name. A step of a determinant goes by that, as JAX has a formula for a small one."""
    name, via = naming.op_name(op), op.source and op.source.via
    return via if name not in _TESTS and via in ("det", "slogdet") else name


def _matrices(case: Case, op: Node, near: Index) -> Iterator[tuple[int, Index, Array]]:
    """The op's finite matrices, each with its operand's position and its place in the batch."""
    names = op.attrs.get("operands", ())
    position = next((at for at, name in enumerate(names) if name in ("A", "L", "input2")), 0)
    operand = case.evidence.native.node(op.args[position])
    is_complex = bool(operand.attrs.get("complex"))
    if not is_float(operand.dtype) or len(operand.shape) < 2 + is_complex or 0 in operand.shape:
        return
    shape = operand.shape[-2 - is_complex :]
    batches = operand.shape[: -2 - is_complex]
    likeliest = near[: len(batches)]
    order = sorted(np.ndindex(batches), key=lambda batch: batch != likeliest)
    value, size = case.evidence.tensor(operand.id), math.prod(shape)
    for batch in order[: min(_MOST_WORK // max(shape) ** 3, 4096)]:
        first = int(np.ravel_multi_index(batch, batches)) * size if batches else 0
        matrix = cast(value.take(first + np.arange(size)), FLOAT64).reshape(shape)
        if np.isfinite(matrix).all():
            yield position, batch, matrix[..., 0] + 1j * matrix[..., 1] if is_complex else matrix


def _blame(case: Case, clue: Clue, op: Node, tests: Sequence[_Test]) -> _Flaw | None:
    """Record the first flaw that the tests find in any of an op's matrices."""
    for position, batch, matrix in _matrices(case, op, clue.element.at):
        operand = case.evidence.native.node(op.args[position])
        noise = 4 * math.sqrt(max(matrix.shape)) * epsilon(operand.dtype)
        if flaw := next(filter(None, (test(matrix, noise) for test in tests)), None):
            precision = f" in {operand.dtype}" if Cause.ROUNDING in flaw.causes else ""
            fact = f"{naming.indexed(_name(case, op, operand), batch)} {flaw.state}{precision}"
            corner = Element(operand.id, batch + (0,) * (len(operand.shape) - len(batch)))
            case.trouble = Trouble(flaw.kind, op, position, {"batch": batch})
            case.because.append(fact)
            case.say(case.add(corner, clue), f"{fact}.", flaw.proof)
            return flaw
    return None


def _name(case: Case, op: Node, matrix: Node) -> str:
    """What the user calls a matrix. Their function may first have symmetrised it."""
    given = matrix
    while given.source == op.source and given.args:
        given = case.evidence.native.node(given.args[0])
    return case.call(given if given.shape == matrix.shape else matrix)
