"""What a fix does to the loss and the gradients, against the unchanged program in float64."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from graphloupe.record.notation import Array, number
from graphloupe.record.trace import Readings

_NOTICEABLE = 0.1
"""A gradient counts if it is this share of its tensor's largest. The rest may be rounding."""
NEAR_ZERO = 1e-6
_FAINT_TENSOR = 1e-3
"""A tensor of gradients that is truly 0 holds only noise, far below the largest of the others."""


class Effect(NamedTuple):
    """Relative errors, over the elements that are finite in float64. None where none is."""

    loss: float | None
    gradients: float | None
    outputs: float | None
    turned: str | None
    """The name of a gradient that points the other way with the fix."""
    whole: bool
    """Whether float64 was finite throughout, so that the errors are those of the whole call."""
    gaps: Mapping[str, float]
    """The largest absolute errors, by what a sentence calls the values."""

    def __str__(self) -> str:
        errors = {"the loss": self.loss, "the gradients": self.gradients}
        if self.loss is None and self.gradients is None:
            errors = {"the results": self.outputs}
        known = {name: error for name, error in errors.items() if error is not None}
        parts = [f"{name} by {_amount(error, self.gaps[name])}" for name, error in known.items()]
        return f"Against float64, it moves {' and '.join(parts)}." if parts and self.whole else ""


def effect_of(fixed: Readings, truth: Readings) -> Effect:
    """Compare a fixed call with the original one in float64."""
    sides = {
        "the loss": (_loss(fixed), _loss(truth)),
        "the gradients": (fixed.gradients, truth.gradients),
        "the results": (fixed.outputs, truth.outputs),
    }
    loss, gradients, outputs = (_error(*each) for each in sides.values())
    gaps = {name: _gap(*each) for name, each in sides.items()}
    arrays = (*truth.gradients.values(), *truth.outputs.values(), np.array(truth.loss or 0))
    whole = all(np.isfinite(each).all() for each in arrays)
    # A loss that is not finite in float64 too has no true gradient, whatever autograd makes of it.
    turned = _turned(fixed.gradients, truth.gradients) if math.isfinite(truth.loss or 0) else None
    return Effect(loss, gradients, outputs, turned, whole, gaps)


def _loss(readings: Readings) -> dict[str, Array]:
    return {} if readings.loss is None else {"": np.array([readings.loss])}


def _gap(fixed: Mapping[str, Array], truth: Mapping[str, Array]) -> float:
    gaps = (float(np.abs(new - true).max()) for new, true in _pairs(fixed, truth).values())
    return max(gaps, default=0.0)


def _pairs(
    fixed: Mapping[str, Array], truth: Mapping[str, Array]
) -> dict[str, tuple[Array, Array]]:
    pairs = {}
    for name, true in truth.items():
        known = np.isfinite(true)
        if name in fixed and fixed[name].shape == true.shape and known.any():
            pairs[name] = fixed[name][known], true[known]
    return pairs


def _error(fixed: Mapping[str, Array], truth: Mapping[str, Array]) -> float | None:
    if not (pairs := _pairs(fixed, truth).values()):
        return None
    new, true = (np.concatenate(side) for side in zip(*pairs, strict=True))
    scale = max(np.abs(true).max(), np.abs(new).max())
    if scale == 0 or not math.isfinite(scale):
        return 0.0 if scale == 0 else None
    size = np.linalg.norm(true / scale) or np.linalg.norm(new / scale)
    return float(np.linalg.norm((new - true) / scale) / size)


def _turned(fixed: Mapping[str, Array], truth: Mapping[str, Array]) -> str | None:
    pairs = _pairs(fixed, truth)
    peaks = {name: np.abs(true).max() for name, (_, true) in pairs.items()}
    for name, (new, true) in pairs.items():
        if peaks[name] > _FAINT_TENSOR * max(peaks.values()):
            counts = np.abs(true) >= _NOTICEABLE * peaks[name]
            if (new[counts] / true[counts] <= -_NOTICEABLE).any():
                return name
    return None


def largest_gradient(readings: Readings) -> float:
    """The largest finite magnitude among the gradients that were read."""
    finite = (each[np.isfinite(each)] for each in readings.gradients.values())
    return max((float(np.abs(each).max(initial=0)) for each in finite), default=0.0)


def reward(fixed: Readings, milder: Readings) -> str | None:
    """Say that a bound rewards the invalid values at it; None if it does not.

    It does if the loss is lower the nearer the bound lies to the pole. With no loss to go by, a
    result that follows the bound is no answer either.
    """
    if fixed.loss is not None and milder.loss is not None:
        if fixed.loss >= milder.loss:
            return None
        return f"it rewards the invalid values: they bring the loss down to {number(fixed.loss)}"
    if (_error(fixed.outputs, milder.outputs) or 0) > 0.01:
        return "the invalid values would get a result that the bound alone decides"
    return None


def _amount(error: float, gap: float) -> str:
    """A relative error; or the absolute one, where values near 0 make the other mean nothing."""
    if error >= 0.1 and gap < NEAR_ZERO:
        return f"{number(gap, 2)} (near 0)"
    return "under 0.01%" if error < 1e-4 else f"{number(100 * error, 2)}%"
