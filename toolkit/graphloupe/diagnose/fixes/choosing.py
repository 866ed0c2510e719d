"""Choose the smallest edits that might remove a fault, and try each before it is shown."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, product

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.fixes.advice import kept_logits, learnt_logarithm, other_advice
from graphloupe.diagnose.fixes.edges import (
    capped_exponent,
    inside_the_support,
    off_the_edge,
    without_the_poles,
)
from graphloupe.diagnose.fixes.editing import Family, Proposal, Verdict, is_native
from graphloupe.diagnose.fixes.forms import (
    removable_zero,
    shifted_exponent,
    sum_of_logs,
    two_pass_variance,
)
from graphloupe.diagnose.fixes.guards import guard
from graphloupe.diagnose.fixes.library import library_advice, library_form
from graphloupe.diagnose.fixes.literals import finite_fill, floored_mask, representable_literal
from graphloupe.diagnose.fixes.matrices import jitter, unit_right_hand_side
from graphloupe.diagnose.fixes.retrial import NativeTrials
from graphloupe.diagnose.fixes.rules import leave_out_rule, stable_form
from graphloupe.diagnose.fixes.samples import (
    constant_correlation,
    empty_mean,
    one_sample,
    skipped_batch,
)
from graphloupe.diagnose.fixes.stable import stable_text
from graphloupe.diagnose.fixes.switches import (
    fused_attention,
    library_epsilon,
    library_switch,
    restored_statistics,
)
from graphloupe.diagnose.fixes.trial import MENDS, CompiledTrials
from graphloupe.diagnose.fixes.widening import wider_dtype
from graphloupe.diagnose.wording import naming
from graphloupe.record.diagnosis import Cause, Fix
from graphloupe.record.edits import Edit
from graphloupe.record.notation import counted

_MOST_FIXES = 2
_MOST_TRIALS = 8
_MOST_LARGE_TRIALS = 3
_MOST_JOINT_TRIALS = 6
_MOST_FAULTS = 3
_TAILORED = (
    library_switch,
    library_form,
    one_sample,
    constant_correlation,
    jitter,
    unit_right_hand_side,
    removable_zero,
)
"""Each is made for one fault, and if it works, no general edit is worth a place beside it."""


def tried_fixes(case: Case, others: Sequence[Case] = ()) -> list[Fix]:
    """The best fixes that worked; failing that, those that at least mended the symptom.

    `others` are the call's independent faults, which a fix may have to mend as well.
    """
    if case.diverged_at is not None:
        # A wider dtype would get this one call through, and only put the failure off.
        since = case.diverged_at
        text = f"Lower the learning rate or clip the gradients, and go back to call {since}."
        return [Fix(text, False, True, outcome="A divergence cannot be tried on one call.")]
    if math.isfinite(case.evidence.value(case.symptom.element)):
        return []
    if (wrapped := case.blamed(Cause.OVERFLOW)) and wrapped.node.dtype.kind in "iu":
        # A clamp or an epsilon would give a finite result, and a wrong one.
        text = f"Compute {case.call(wrapped)} in a dtype wider than {wrapped.node.dtype}."
        outcome = "It changes the dtypes of what follows, so it was not tried."
        return [Fix(text, False, source=wrapped.node.source, outcome=outcome)]
    return _Search(case, others).fixes()


class _Search:
    """The trials for one diagnosis, and what came of them."""

    def __init__(self, case: Case, others: Sequence[Case]) -> None:
        self._case, self._others = case, others
        self._trials = NativeTrials(case) if is_native(case) else CompiledTrials(case)
        self._tried: list[Proposal] = []
        self._failed: list[Proposal] = []
        self._verified: list[Fix] = []
        self._weak: list[Fix] = []
        self._partial: list[Fix] = []
        self._advice: list[Fix] = []
        self._untried: list[Fix] = []
        self._harmful: list[Verdict] = []
        self._refusal = ""
        self._has_exact_form = False

    def fixes(self) -> list[Fix]:
        case = self._case
        self._advice += [*skipped_batch(case), *learnt_logarithm(case)]
        for family in _families(case):
            if self._may_go_on():
                self._try_family(family)
            if self._verified and family in _TAILORED:
                break
        if not self._verified and not self._weak:
            self._try_together()
        verified = [*self._verified, *self._weak][:_MOST_FIXES]
        if not verified:
            self._advice += library_advice(case) or other_advice(case)
        if all(fix.changes_maths for fix in verified):
            self._advice += kept_logits(case)
        self._advice += self._untried[:1]
        for verdict in self._harmful[:1]:
            case.notes.append(f"Not recommended, as {verdict.harm}: {verdict.fix.text}")
        if verified:
            return [*verified, *self._advice]
        if self._refusal and not self._untried:
            case.notes.append(f"A fix could not be tried: {self._refusal}")
        elif self._failed and not (self._partial or self._advice or self._harmful):
            tried = counted(len(self._tried), "edit")
            case.notes.append(f"No fix is offered: {tried} tried, and none worked.")
        # Of edits that fell short in the same way, the smallest says it all.
        partial: dict[str, Fix] = {}
        for fix in self._partial:
            partial.setdefault(fix.outcome, fix)
        return [*self._advice, *partial.values()][:_MOST_FIXES]

    def _may_go_on(self) -> bool:
        if self._trials.large:
            most = 1 if self._others else _MOST_LARGE_TRIALS
            return not self._verified and len(self._tried) < most
        return len(self._verified) < _MOST_FIXES and len(self._tried) < _MOST_TRIALS

    def _is_new(self, proposal: Proposal) -> bool:
        return self._trials.applies(proposal) and all(
            proposal.text != each.text and (not each.changes or proposal.changes != each.changes)
            for each in self._tried
        )

    def _try_family(self, family: Family) -> None:
        """Try a family's proposals, the smallest first, until one works."""
        weak: list[Fix] = []
        for proposal in filter(self._is_new, family(self._case)):
            if not self._may_go_on():
                break
            if proposal.in_a_copy and (self._verified or self._advice):
                continue
            if proposal.changes_maths and self._verified and (self._advice or self._has_exact_form):
                continue  # A cap or an epsilon must not stand beside an exact form.
            verdict = self._attempt(proposal)
            if verdict is not None and verdict.weak:
                weak.append(verdict.fix)
            elif verdict is not None and verdict.fix.verified:
                self._verified.append(verdict.fix)
                self._has_exact_form |= family is _stable_forms
                return
        self._weak += weak[-1:]

    def _attempt(self, proposal: Proposal) -> Verdict | None:
        """Try a proposal, and file it unless it works."""
        self._tried.append(proposal)
        verdict = self._trials.attempt(proposal)
        if verdict is None and self._trials.refusal:
            self._refusal = self._trials.refusal
            outcome = f"It could not be tried: {self._refusal}"
            if not proposal.moves_data:  # Only a trial shows whether that rewards the data.
                self._untried.append(proposal.fix(False, outcome))
        elif verdict is None:
            self._failed.append(proposal)
        elif verdict.harm:
            self._harmful.append(verdict)
        elif _only_forward(self._case, proposal, verdict.fix):
            outcome = "It mends this fault, but an imported gradient keeps the old form here."
            self._advice.append(replace(verdict.fix, outcome=outcome))
        elif not verdict.fix.verified:
            self._partial.append(verdict.fix)
            self._failed.append(proposal)
        return verdict

    def _try_together(self) -> None:
        """Mend several faults in one trial: those found, or those that a fix lays bare."""
        most = _MOST_LARGE_TRIALS - 1 if self._trials.large else _MOST_JOINT_TRIALS
        for parts in islice(self._joint_proposals(), most):
            verdict = self._trials.attempt(_joined(parts))
            if verdict is not None and verdict.fix.verified:
                self._verified.append(verdict.fix)
                return

    def _joint_proposals(self) -> Iterator[Sequence[Proposal]]:
        if self._others and len(self._others) < _MOST_FAULTS:
            choices = [self._first_proposals(each) for each in (self._case, *self._others)]
            places = sorted(product(*(range(len(each)) for each in choices)), key=sum)
            for chosen in places[: _MOST_JOINT_TRIALS // 2]:
                yield [proposals[at] for proposals, at in zip(choices, chosen, strict=True)]
        for first in [each for each in self._failed if not each.milder][:2]:
            yield from self._continued([first], [self._case])

    def _continued(self, parts: list[Proposal], mended: list[Case]) -> Iterator[Sequence[Proposal]]:
        """Proposals for the fault that is left once `parts` have been tried, and so on."""
        left = self._trials.remaining(_joined(parts), mended) if len(parts) < _MOST_FAULTS else []
        for case in left[:1]:
            # If a widened result does not fit where it is cast back, nothing has been gained.
            is_cast_back = case.origin.node.op == "astype" and case.origin.node.phase == "backward"
            if len(parts) == 1 and not is_cast_back:
                outcome = f"{MENDS}, but then {case.described().headline}"
                self._partial.append(parts[0].fix(False, outcome))
            for proposal in self._first_proposals(case):
                yield [*parts, proposal]
                yield from self._continued([*parts, proposal], [*mended, case])

    def _first_proposals(self, case: Case) -> list[Proposal]:
        proposals = chain.from_iterable(family(case) for family in _families(case))
        # What a bound on invalid values does to the loss can only be judged by itself.
        usable = (each for each in proposals if self._trials.applies(each) and not each.milder)
        return list(islice(usable, 3))


def _joined(parts: Sequence[Proposal]) -> Proposal:
    """One proposal that makes all the edits of several."""
    texts = list(dict.fromkeys(part.full_text or part.text for part in parts))
    if len(texts) == 1:
        return parts[0]
    farther = (part.farther if part.cancels_out else part.changes for part in parts)
    steps = " ".join(f"({count}) {text}" for count, text in enumerate(texts, 1))
    return Proposal(
        f"Make {'both' if len(texts) == 2 else 'all these'} changes. {steps}",
        parts[0].source,
        _merged([part.edit for part in parts if part.edit is not None]),
        any(part.changes_maths for part in parts),
        cancels_out=any(part.cancels_out and part.farther for part in parts),
        changes=tuple(dict.fromkeys(change for part in parts for change in part.changes)),
        farther=tuple(dict.fromkeys(chain.from_iterable(farther))),
        warning=" ".join(part.warning for part in parts if part.warning),
    )


def _merged(edits: Sequence[Edit]) -> Edit:
    dtypes = [edit.dtype for edit in edits if edit.dtype is not None]
    return Edit(
        {id: new for edit in edits for id, new in edit.values.items()},
        {place: new for edit in edits for place, new in edit.operands.items()},
        {id for edit in edits for id in edit.widened},
        max(dtypes, key=lambda dtype: dtype.itemsize, default=None),
        {name: value for edit in edits for name, value in edit.options.items()},
    )


def _only_forward(case: Case, proposal: Proposal, fix: Fix) -> bool:
    """Whether a stable form fell short where it had to: a rule leaves an imported gradient be."""
    if proposal.edit is None or "mode" not in proposal.edit.options:
        return False
    imported = any(node.gradient_of is not None for node in case.recording.written.nodes)
    return imported and fix.outcome.startswith(MENDS)


def _families(case: Case) -> Sequence[Family]:
    """What is made for this very fault comes first; then edits that keep the maths; then others."""
    if case.step is not None:
        return [leave_out_rule]
    if case.trouble is not None and case.trouble.kind in ("uninitialised", "masked-label"):
        return []
    masked_gradient = Cause.MASKED_GRADIENT in case.causes
    # A zero factor beside a value that precision spoilt is a coincidence, not a mask.
    spoilt = {Cause.UNDERFLOW, Cause.ROUNDING, Cause.LOST_CONSTANT}.intersection(case.causes)
    if case.mask is not None and (masked_gradient or Cause.BAD_INPUT in case.causes):
        # A hand-written backward function cannot see the mask, and must be safe by itself.
        by_hand = naming.is_by_hand(case.recording, case.origin.node)
        return [guard, stable_form, stable_text, _bounds if by_hand else wider_dtype]
    return [
        *_TAILORED,
        restored_statistics,
        fused_attention,
        floored_mask,
        *([] if spoilt else [guard]),
        _stable_forms,
        two_pass_variance,
        sum_of_logs,
        lambda case: (each for each in off_the_edge(case) if not each.changes_maths),
        wider_dtype,
        lambda case: chain(library_epsilon(case), representable_literal(case)),
        finite_fill,
        empty_mean,
        capped_exponent,
        _bounds,
    ]


def _stable_forms(case: Case) -> Iterator[Proposal]:
    return chain(stable_form(case), stable_text(case), shifted_exponent(case))


def _bounds(case: Case) -> Iterator[Proposal]:
    """Bounds and epsilons: those in the user's own file, and then those in a library's."""
    edges = (each for each in off_the_edge(case) if each.changes_maths)
    later = []
    for proposal in chain(edges, inside_the_support(case), without_the_poles(case)):
        if proposal.in_a_copy:
            later.append(proposal)
        else:
            yield proposal
    yield from later
