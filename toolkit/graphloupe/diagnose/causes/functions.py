"""Library functions that fail in a way of their own: CTC, a spread of one sample, and solvers."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphloupe.diagnose.causes.case import Case, Clue, Trouble
from graphloupe.diagnose.wording import naming
from graphloupe.record.diagnosis import Cause
from graphloupe.record.graph import Node
from graphloupe.record.notation import Array, counted
from graphloupe.record.traits import Trait, has

_SPREADS = ("var", "std", "var_mean", "std_mean", "nanvar", "nanstd", "cov", "corrcoef")
_SOLVERS = ("cg", "bicgstab", "gmres")
_MOST_SEARCHED = 60


def _argument(case: Case, op: Node, name: str) -> Any:
    """An argument of a framework's op, whether it was a tensor or not; None if it has none."""
    if name in (names := op.attrs.get("operands", ())):
        return case.evidence.tensor(op.args[names.index(name)]).numpy()
    return op.attrs.get("settings", {}).get(name)


def check_alignment(case: Case, clue: Clue) -> bool:
    """Blame a CTC loss whose sample has fewer frames than its labels need."""
    op = case.evidence.whole(clue.node)
    if not _is_ctc_loss(op) or (samples := _samples(case, clue)) is None:
        return False
    texts, frames = samples
    repeats = [int((text[1:] == text[:-1]).sum()) for text in texts]
    short = [at for at, text in enumerate(texts) if frames[at] < len(text) + repeats[at]]
    clue = case.enclosing(clue)
    if (sample := clue.element.at[0]) not in short:
        return False
    labels, has_frames = counted(len(texts[sample]), "label"), counted(int(frames[sample]), "frame")
    text = (
        f"Sample {sample} has {has_frames} for {labels}, and each label takes at least one frame."
    )
    if repeats[sample]:
        text += f" Equal neighbours need a blank between them, which takes {repeats[sample]} more."
    if short[1:]:
        text += f" {len(short)} of the {len(texts)} samples are too short."
    case.origin, case.trouble = clue, Trouble("no-alignment", op, facts={"samples": short})
    case.blame(clue, Cause.DOMAIN, f"{has_frames} for {labels}")
    case.what = f"the CTC loss of sample {sample} is Inf"
    needed = len(texts[sample]) + repeats[sample]
    case.because.append(f"no alignment exists: it has {has_frames}, and its labels need {needed}")
    case.say(clue, "The input is too short for its target.", text)
    return True


def check_masked_label(case: Case, path: Sequence[Clue]) -> None:
    """Blame a CTC loss whose sample needs a label that is −Inf in every one of its frames."""
    loss = next((clue for clue in path if _is_ctc_loss(case.evidence.whole(clue.node))), None)
    if loss is None or (samples := _samples(case, loss)) is None:
        return
    loss, (texts, frames) = case.enclosing(loss), samples
    sample, scores = loss.element.at[0], case.evidence.tensor(loss.node.args[0])
    for label in np.unique(texts[sample]).tolist():
        places = np.ravel_multi_index((np.arange(frames[sample]), sample, label), scores.shape)
        if np.isneginf(scores.take(places)).all():
            case.trouble = Trouble("masked-label", loss.node, facts={"label": label})
            case.blame(loss, Cause.DOMAIN, f"label {label} is masked")
            case.what = f"the CTC loss of sample {sample} is Inf"
            case.because.insert(0, f"its label {label} is masked in every frame")
            text = f"Sample {sample} needs label {label}, whose log-probability is always −Inf."
            case.say(loss, "No alignment exists.", text)
            return


def _is_ctc_loss(op: Node) -> bool:
    return naming.op_name(op).endswith("ctc_loss") and len(op.shape) == 1


def _samples(case: Case, loss: Clue) -> tuple[list[Array], Array] | None:
    """The labels of each sample of a CTC loss, and its number of frames; None if not known."""
    op = case.evidence.whole(loss.node)
    given = [_argument(case, op, name) for name in ("targets", "input_lengths", "target_lengths")]
    if any(each is None for each in given):
        return None
    targets, frames, lengths = map(np.asarray, given)
    return _texts(targets, lengths), frames


def _texts(targets: Array, lengths: Array) -> list[Array]:
    """Each sample's labels, from targets that are padded or joined end to end."""
    if targets.ndim == 2:
        return [row[:length] for row, length in zip(targets, lengths, strict=True)]
    return np.split(targets, np.cumsum(lengths))[:-1]


def check_one_sample(case: Case, clue: Clue) -> bool:
    """Blame an unbiased variance, or the like, of a single element."""
    op = case.evidence.whole(clue.node)
    function = (op.source.via if op.source else None) or naming.op_name(op)
    if function not in _SPREADS or not math.isnan(case.evidence.value(clue.element)):
        return False
    if (found := _folded(case, clue.node)) is None or found[1] != 1:
        return False
    # A method's tensor is best known by the variable on its line.
    variable = op.source and re.fullmatch(rf"(\w+)\.{function}\((\w+=.*)?\)", op.source.expression)
    name = variable[1] if variable else case.call(found[0])
    case.origin, case.trouble = clue, Trouble("one-sample", op, facts={"samples": found[0]})
    case.blame(clue, Cause.DIVISION_BY_ZERO, "0 / 0")
    case.what = f"{function} of a single sample is NaN"
    case.because.append(f"{name} has too few elements for a division by n − 1")
    text = f"The unbiased {function} divides by n − 1 = 0, so no epsilon added to it can help."
    case.say(clue, f"{name} has one sample along the reduced axes.", text)
    return True


def _folded(case: Case, start: Node) -> tuple[Node, int] | None:
    """The tensor that a library function reduces, and how many elements go into each result."""
    node = case.evidence.trace.node
    found = [start.id] if start.gradient_of is None else [start.id, start.gradient_of]
    for id in found:  # It grows as it is read: a breadth-first search.
        each = node(id)
        if each.source != start.source or len(found) > _MOST_SEARCHED:
            continue
        if has(each.op, Trait.REDUCTION) or each.op == "matmul":
            given = operand = node(each.args[0])
            while given.source == start.source and given.args:
                given = node(given.args[0])
            axes = each.attrs.get("axis", (-1,))
            return given, math.prod(operand.shape[axis] for axis in axes)
        found += [arg for arg in each.args if arg not in found]
    return None


def solver_of(node: Node) -> str | None:
    """The iterative solver that a node is a step of, if any."""
    via = node.source.via if node.source else None
    return via if via in _SOLVERS else None


def note_solver(case: Case) -> None:
    """Say what a pole inside an iterative solver means."""
    node = case.origin.node
    if (solver := solver_of(node)) is None or not node.args:
        return
    backward = node.phase == "backward"
    case.trouble = Trouble("solver-breakdown", case.evidence.whole(node), facts={"solver": solver})
    where = f"the transposed solve that gives the gradient of {solver}" if backward else solver
    case.what = f"{where} broke down"
    is_sound = backward and case.evidence.forward_is_finite(node)
    text = "The forward solve is finite. " if is_sound else ""
    if Cause.UNDERFLOW in case.causes:
        case.because = [f"its inner products underflowed {node.dtype}, and it divided by 0"]
        text += "Its right-hand side is so small that the squares of the residual vanish."
    elif Cause.DIVISION_BY_ZERO in case.causes:
        case.because.insert(0, "it divided by an inner product of 0")
        text += "That happens with a singular matrix, or past an exact solution."
    case.say(case.origin, f"An iteration of {solver} broke down.", text.strip())
