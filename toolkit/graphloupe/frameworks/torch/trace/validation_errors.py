"""A step that raises at a NaN, as `torch.distributions` does, or in place of one, as `cholesky`."""

from __future__ import annotations

import functools
import re
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from graphloupe.frameworks.torch import compat
from graphloupe.frameworks.torch.arrays import is_plain
from graphloupe.frameworks.torch.nests import signed
from graphloupe.ir.user_code import OURS

_ABOUT_VALUES = re.compile(r"\bnan\b|finite|between 0 and 1|invalid multinomial", re.IGNORECASE)


def nans_at(error: Exception) -> dict[str, Any]:
    """The tensors with a NaN among the variables of the function that raised, by name.

    An Inf is left out, since a mask holds one on purpose.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A recorded op raises from inside the recorder, which a native one does not.
    ours = [at for at, frame in enumerate(frames) if frame.f_code.co_name == "__torch_function__"]
    frames = [f for f in frames[: min(ours, default=None)] if not _is_machinery(f.f_code)]
    if not frames:
        return {}
    variables, owner = frames[-1].f_locals, frames[-1].f_code.co_qualname.rpartition(">.")[2]
    floats = {k: v for k, v in variables.items() if is_plain(v) and v.is_floating_point()}
    if owner == "Distribution.__init__" and "value" in floats:
        owner, floats = type(variables["self"]).__name__, {variables["param"]: floats["value"]}
    with torch.no_grad():
        return {f"{name} in {owner}": x for name, x in floats.items() if (x != x).any()}


def refused_nans(error: Exception, operands: Sequence[Any]) -> dict[str, Any]:
    """The operand with a NaN, of an op whose error is about its values, as `multinomial`'s is."""
    floats = (each for each in operands if is_plain(each) and each.is_floating_point())
    spoilt = (each for each in floats if _ABOUT_VALUES.search(str(error)) and each.isnan().any())
    return dict(zip(["the operand of the op that raised"], spoilt, strict=False))


def _is_machinery(code: Any) -> bool:
    return bool(code.co_filename.startswith(OURS) or code.co_name == "handle_torch_function")


class _RefusedResults(compat.DispatchMode):
    """Keeps the result that linear algebra raised in place of, with NaN or Inf in it."""

    def __init__(self) -> None:
        super().__init__()
        self.latest: dict[str, Any] = {}
        self._result: Any = None

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), options: Any = None) -> Any:
        if "linalg_check_errors" in op.name() and self._result is not None and args[0].any():
            # An inverse or a solution has divided by its zero pivot already. A factor is half done.
            if "cholesky" in args[1]:
                self._result.div_(args[0].eq(0)[..., None, None])
            self.latest = {f"the result of {args[1]}": self._result}
        result = op(*args, **options or {})
        if op.name().endswith("_ex"):
            self._result = result[0]
        return result


def until_it_raises(step: Callable[..., Any], error: type | None = None) -> Callable[..., Any]:
    """The step, with the NaNs at its error for results. An error with none stays an error.

    `error` is the type of what the call is known to raise.
    """

    @functools.wraps(signed(step), updated=())
    def stopping(*args: Any, **named: Any) -> Any:
        refused = _RefusedResults()
        try:
            with refused if error is torch.linalg.LinAlgError else nullcontext():
                return step(*args, **named)
        except Exception as raised:
            by_a_matrix = isinstance(raised, torch.linalg.LinAlgError)
            if nans := (by_a_matrix and refused.latest) or nans_at(raised):
                return nans
            raise

    return stopping
