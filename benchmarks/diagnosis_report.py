"""The targets for diagnosing a real model, and the lines that both frameworks' benchmarks print."""

from __future__ import annotations

from typing import NamedTuple

MOST_STEPS, MOST_MEMORY, MOST_FOR_DEPTH = 10, 1.3, 13
SHALLOW, DEEP = 4, 40


class Row(NamedTuple):
    step: float
    diagnosis: float
    """Both in seconds."""
    healthy_bytes: int
    bytes: int
    right: bool
    text: str
    compile: float | None = None
    """The seconds that the step takes to compile, if it is compiled."""


def print_row(title: str, row: Row, *, show: bool) -> None:
    compiling = "" if row.compile is None else f", and {row.compile:.1f} s to compile"
    print(
        f"{title}: a step takes {row.step:.2f} s and {row.healthy_bytes / 2**30:.2f} GiB"
        f"{compiling}; diagnosis {row.diagnosis:.2f} s, "
        f"{row.diagnosis / row.step:.1f} steps (target {MOST_STEPS}), "
        f"memory {row.bytes / row.healthy_bytes:.2f}× (target {MOST_MEMORY}×), "
        f"{'right' if row.right else 'WRONG'}",
        flush=True,
    )
    if show or not row.right:
        print(row.text)


def print_depth(fault: str, shallow: Row, deep: Row) -> None:
    print(
        f"depth {fault}: {shallow.diagnosis:.2f} s at {SHALLOW} layers, {deep.diagnosis:.2f} s "
        f"at {DEEP}; {deep.diagnosis / shallow.diagnosis:.1f}× (target "
        f"{MOST_FOR_DEPTH}×), {'right' if shallow.right and deep.right else 'WRONG'}"
    )
