"""Try a fix natively: run the user's own call again with it, and judge the result."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.fixes import effects
from graphloupe.diagnose.fixes.editing import Proposal, Verdict
from graphloupe.diagnose.fixes.matrices import DEGENERATE
from graphloupe.diagnose.fixes.widening import PRECISION
from graphloupe.diagnose.search.evidence import Evidence
from graphloupe.diagnose.search.faults import find_faults
from graphloupe.diagnose.wording import places
from graphloupe.ir.dtypes import is_half
from graphloupe.record.edits import Change, Extent, Recast, Retyped
from graphloupe.record.errors import Error, UnavailableError
from graphloupe.record.notation import number
from graphloupe.record.source import Source
from graphloupe.record.trace import Readings, Retried

_LARGE = 256 << 20
"""A call whose values take more bytes than this, in all, is run again as seldom as can be."""
_HUGE = 1e8
_MOST_LINES = 12
_DATA_REWARDED = "it rewards data on the pole: the loss falls without limit as the bound nears it"


class NativeTrials:
    """Trials of one call in its own framework."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._trace = trace = case.evidence.native
        self.large = sum(node.nbytes for node in trace.graph) > _LARGE
        self.refusal = ""
        """Why the latest change could not be tried, if it could not."""
        failing, stats = case.evidence.failing, trace.stats()
        results = zip(trace.graph.results, trace.titles, strict=True)
        self._excused = {
            title
            for id, title in results
            if failing.nodes and id not in failing.nodes and not stats[id].finite
        }
        self._truths: dict[Recast, Readings | None] = {}
        self._unfinished: dict[tuple[Change, ...], Retried] = {}

    def applies(self, proposal: Proposal) -> bool:
        return bool(proposal.changes)

    def _run(self, changes: Sequence[Change]) -> Retried | None:
        self.refusal = ""
        try:
            return self._trace.retried(changes)
        except UnavailableError as error:
            self.refusal = str(error).splitlines()[0]
        except Exception:  # The changed code raised, as it would have for the user.
            pass
        return None

    def attempt(self, proposal: Proposal) -> Verdict | None:
        """Try a proposal. None if it cannot be applied, or the call still fails."""
        if (trial := self._run(proposal.changes)) is None:
            return None
        failed = set(trial.failed) - self._excused
        if proposal.keeps_loss:
            failed -= self._returned_scalars()
        if failed:
            if not self.large:
                self._unfinished[proposal.changes] = trial
            return None
        if harm := self._reward(proposal, trial.readings):
            return Verdict.harmful(proposal, harm)
        remarks = [trial.remark, proposal.warning]
        rough = judged = False
        if (truth := self._truth(proposal) or self._unchanged(proposal)) is not None:
            effect = effects.effect_of(trial.readings, truth)
            if effect.turned and self._has_true_gradient():
                name = places.in_model(self._case.recording, effect.turned)
                return Verdict.harmful(proposal, f"it turns the gradient of {name} round")
            rough = not self._keeps_its_claim(proposal, effect)
            if rough and not self._is_exact(proposal, truth):
                return None
            rough = rough and max(effect.gaps.values()) >= effects.NEAR_ZERO
            remarks.append(str(effect))
            judged = effect.whole
        if proposal.cancels_out and not judged and not self._cancels(proposal, trial.readings):
            return None
        largest = effects.largest_gradient(trial.readings)
        if weak := proposal.changes_maths and largest >= _HUGE:
            remarks.append(f"But it leaves a gradient of {number(largest)}.")
        elif weak := proposal.changes_maths and abs(trial.readings.loss or 0) >= _HUGE:
            remarks.append(f"But it leaves a loss of {number(trial.readings.loss)}.")
        return Verdict(proposal.fix(True, " ".join(filter(None, remarks))), weak=weak or rough)

    def _reward(self, proposal: Proposal, fixed: Readings) -> str | None:
        """How a bound pays the loss for invalid values, or for data on a pole; None if not."""
        milder = proposal.milder and self._run(proposal.milder.changes)
        if milder and (reward := effects.reward(fixed, milder.readings)):
            return reward
        before = self._run([]) if proposal.moves_data else None
        if before is None or before.readings.loss is None:
            return None
        falls = before.readings.loss == -math.inf
        if math.isnan(before.readings.loss) and proposal.farther:  # As −Inf + Inf is.
            farther = self._run(proposal.farther)
            falls = bool(farther and effects.reward(fixed, farther.readings))
        return _DATA_REWARDED if falls else None

    def _cancels(self, proposal: Proposal, fixed: Readings) -> bool:
        """Whether a larger shift gives the same results, for when float64 overflows as well."""
        farther = self._run(proposal.farther)
        return farther is not None and self._agrees(effects.effect_of(fixed, farther.readings))

    def _has_true_gradient(self) -> bool:
        """Whether float64 can judge a direction.

        At a degenerate matrix it too gives noise, and in a masked row it weighs what is masked.
        """
        kind = self._case.trouble and self._case.trouble.kind
        return kind not in (*DEGENERATE, "emptied-row")

    def _returned_scalars(self) -> set[str]:
        graph = self._trace.graph
        outputs = zip(graph.outputs, self._trace.titles, strict=False)
        return {title for id, title in outputs if not graph[id].shape}

    def _truth(self, proposal: Proposal) -> Readings | None:
        """The unchanged call in float64: all of a small one, or a large one's faulty lines."""
        case = self._case
        if case.origin.node.phase == "update" or proposal.keeps_loss:
            return None  # The loss and the gradients come before it, or are not changed.
        change = Recast("float64")
        if self.large:
            if not set(PRECISION).intersection(case.causes):
                return None  # It would fail in float64 just as it did.
            blamed = [clue for clue in case.clues if clue.causes]
            near = [each for clue in blamed for each in clue.ancestry()[:3]]
            sources = dict.fromkeys(clue.node.source for clue in (*blamed, *near))
            lines = tuple(each for each in sources if each and not (each.via or "")[:1].isupper())
            retyped = any(isinstance(each, Retyped) for each in proposal.changes)
            if not lines or not retyped or not (proposal.changes_maths or proposal.cancels_out):
                return None
            change = Recast("float64", lines[:_MOST_LINES])
        if change not in self._truths:
            wide = self._run([change])
            self._truths[change] = wide.readings if wide else None
        return self._truths[change]

    def _unchanged(self, proposal: Proposal) -> Readings | None:
        """The failing call itself. With no float64 run, a guard must keep what was finite there."""
        again = self._run([]) if proposal.only_bad_elements else None
        return again.readings if again else None

    def _keeps_its_claim(self, proposal: Proposal, effect: effects.Effect) -> bool:
        """Whether an edit that should keep the maths agrees with float64, up to rounding."""
        if proposal.changes_maths or not any(isinstance(c, Retyped) for c in proposal.changes):
            return True
        return self._agrees(effect, gradients=proposal.cancels_out or proposal.only_bad_elements)

    def _agrees(self, effect: effects.Effect, *, gradients: bool = True) -> bool:
        """Whether two runs differ by no more than rounding."""
        half = any(is_half(node.dtype) for node in self._trace.graph)
        errors = [effect.outputs if effect.loss is None else effect.loss]
        if gradients:
            errors.append(effect.gradients)
        return all(each is None or each <= (0.1 if half else 0.01) for each in errors)

    def _is_exact(self, proposal: Proposal, truth: Readings) -> bool:
        """Whether the edit keeps its claim in float64. A loss near 0 has no digits in less."""
        wide = None if self.large else self._run([*proposal.changes, Recast("float64")])
        if wide is None:
            return False
        effect = effects.effect_of(wide.readings, truth)
        return effect.whole and self._keeps_its_claim(proposal, effect)

    def remaining(self, proposal: Proposal, mended: Sequence[Case]) -> list[Case]:
        """The faults that a failed trial still has; none if one of `mended` is among them."""
        if (trial := self._unfinished.get(proposal.changes)) is None:
            return []
        try:
            trace = trial.trace()
            cases = find_faults(Evidence(trace), trace.graph.results)
        except Error:
            return []
        edited = [each.extent for each in proposal.changes if isinstance(each, Retyped)]
        places = {case.origin.node.source for case in mended}
        for case in cases:
            source = case.origin.node.source
            if source in places or (source and any(_holds(each, source) for each in edited)):
                return []
        return cases


def _holds(extent: Extent, source: Source) -> bool:
    """Whether a source is the new code at an extent, all of which has that one place."""
    first, start, _, end = extent
    return source.line == first and len(source.expression.encode()) == end - start
