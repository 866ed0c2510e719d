"""Advice for faults that no one edit to the call can mend, so that there is nothing to try."""

from __future__ import annotations

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.causes.masks import through_copies
from graphloupe.diagnose.fixes.editing import is_native
from graphloupe.diagnose.wording import naming
from graphloupe.diagnose.wording.printing import code
from graphloupe.record.diagnosis import Cause, Fix
from graphloupe.record.edits import Named, X, apply

_BEFORE_THE_CALL = "That happens before the call, so it was not tried."
_YOUR_CHOICE = "Only you know what those elements should hold, so it was not tried."
_MANY_EDITS = "It takes more than one edit, so it was not tried."


def other_advice(case: Case) -> list[Fix]:
    """What to do about a fault for which no edit has worked."""
    if {Cause.BAD_INPUT, Cause.MASKED_GRADIENT} <= set(case.causes):
        return [_masking_first(case)]
    origin = case.origin
    if origin.node.op == "astype" and Cause.OVERFLOW in origin.causes and is_native(case):
        text = (
            f"Leave out the cast to {origin.node.dtype} in {case.call(origin)}: compute on in "
            "float32, and cast only a result that is small enough."
        )
        if case.call(origin) != naming.quote(case.recording, origin.node):
            return []  # The user wrote no such cast.
        return [Fix(text, False, source=origin.node.source, outcome=_MANY_EDITS)]
    if case.trouble and case.trouble.kind == "uninitialised" and not case.trouble.node.given:
        text = "Write every element of the empty tensor, or make it with zeros in place of empty."
        return [Fix(text, False, source=case.trouble.node.source, outcome=_YOUR_CHOICE)]
    start = _initialisation(case)
    return [Fix(start, False, outcome=_BEFORE_THE_CALL)] if start else []


def learnt_logarithm(case: Case) -> list[Fix]:
    """Advice for a parameter whose own exponential overflows, as a learnt temperature's may."""
    if case.origin.node.op != "exp" or Cause.OVERFLOW not in case.origin.causes:
        return []
    evidence = case.evidence
    exponent = evidence.node(through_copies(evidence, evidence.operands(case.origin.element)[0]))
    if not (is_native(case) and exponent.is_state):
        return []
    name = case.call(exponent)
    text = (
        f"{name} holds a logarithm: start it at the logarithm of the value that you want, and "
        "clamp it after each update."
    )
    return [Fix(text, False, outcome=_BEFORE_THE_CALL)]


def kept_logits(case: Case) -> list[Fix]:
    """Advice for the logarithm of a sigmoid that saturated in another function or layer."""
    origin, source = case.origin.node, case.origin.node.source
    spoilt = (clue for clue in case.clues if {Cause.ROUNDING, Cause.UNDERFLOW} & {*clue.causes})
    sigmoid = next((clue for clue in spoilt if clue.node.op == "sigmoid"), None)
    if sigmoid is None or origin.op not in ("log", "log1p") or case.dialect == "graphloupe":
        return []
    of_p, of_rest = (code(apply("log_sigmoid", X), case.dialect, each) for each in ("s", "-s"))
    text = (
        f"To keep the gradient, leave out the sigmoid that makes {case.call(sigmoid)}. With its "
        f"input s, write {of_p} for log(p), and {of_rest} for log(1 − p)."
    )
    return [Fix(text, False, source=source, outcome=_MANY_EDITS)]


def _initialisation(case: Case) -> str | None:
    """How to start a tensor whose first values are at fault."""
    kind = case.trouble.kind if case.trouble else None
    if case.trouble and kind == "uninitialised" and case.trouble.node.is_state:
        return (
            f"Give {case.call(case.trouble.node)} its values where it is made or loaded: "
            "a tensor that is made empty holds whatever was in its memory."
        )
    if kind == "poisoned-statistics" and Cause.BAD_INPUT in case.causes:
        return (
            "Load the running statistics from a checkpoint, or reset them and run a few sound "
            "batches in training mode. Then restore them after any batch that is skipped."
        )
    if case.mask and Cause.BAD_INPUT in case.causes and case.origin.node.is_state:
        return f"Fill the unused part of {case.call(case.origin)} with zeros when you make it."
    if case.origin.node.given and case.call(case.origin).startswith("the lr "):
        scheduler, line = case.origin.node.attrs.get("scheduler"), case.origin.node.source
        setter = f"the schedule of {scheduler}" if scheduler else "what sets the rate"
        if line is not None:
            setter += f" at {line.place}"
        return (
            f"Mend {setter}. A schedule gives NaN or Inf if it divides by a step or a length of "
            "0, or runs past its last step. Floor each divisor, as in step / max(warmup_steps, 1), "
            "and keep the progress within 0 and 1."
        )
    stored = next((clue for clue in case.clues if clue.node.is_state), None)
    if stored and case.causes == [Cause.DOMAIN] and case.call(stored) in "".join(case.because):
        return (
            f"Put {case.call(stored)} back in range where it is loaded or updated. If it is "
            "learnt, learn its logarithm instead."
        )
    if case.trouble and kind == "out-of-range":
        return (
            f"Keep {case.call(case.trouble.node)} within range: enlarge the table or the number of "
            "classes, or mend the data. If that index marks padding, replace it by 0 and mask "
            "the result."
        )
    if case.trouble and kind == "masked-label":
        return (
            f"Do not mask label {case.trouble.facts['label']} for a sample whose target holds it, "
            "or drop such samples. A finite fill would only make their loss enormous."
        )
    if kind == "negative-determinant":
        return (
            "Build the matrix so that its determinant stays positive, as that of a matrix "
            "exponential does. Only if its sign means nothing, as in a flow, take slogdet(…)[1]."
        )
    if case.trouble and kind == "repeated-factor":
        return (
            f"Make {case.call(case.trouble.node)} smaller, so that it no longer enlarges what it "
            "multiplies: initialise it as an orthogonal matrix, or bound each step with tanh."
        )
    if case.trouble and kind == "zero-weights":
        return (
            f"Start {case.call(case.trouble.node)} from small random values, and not from 0, "
            "before it is normalised. For a layer that begins at 0, multiply its result by a "
            "learnt gain of 0."
        )
    return None


def _masking_first(case: Case) -> Fix:
    """Advice for bad data whose mask is made from the very values that it should guard."""
    name = case.call(case.origin)
    keep = code(apply("isfinite", X), case.dialect, name)
    guarded = code(apply("where", Named(None, "keep"), X, 0), case.dialect, name)
    text = (
        f"Mask before computing, not after: keep = {keep}, compute with {guarded}, "
        "and reduce over only the elements in keep."
    )
    return Fix(text, False, outcome=_MANY_EDITS)
