"""The names that Python code uses and assigns to, and NumPy's names for others' functions."""

from __future__ import annotations

import dis
import functools
import itertools
from types import CodeType
from typing import Any

from graphloupe.ir.user_code import is_installed

_ASSIGNMENTS = frozenset(
    f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "GLOBAL", "DEREF")
)
_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")
_AFTER_A_KEY = ("STORE_SUBSCR", "DELETE_SUBSCR", "COPY")
"""What follows the key in `a[key] = b`, in `del a[key]` and in `a[key] += b`."""

NUMPY_NAMES = {
    "mul": "multiply",
    "sub": "subtract",
    "div": "divide",
    "true_divide": "divide",
    "pow": "power",
    "neg": "negative",
    "abs": "absolute",
    "amax": "max",
    "amin": "min",
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
}
"""From a function's name in both PyTorch and JAX to NumPy's, by which a diagnosis knows it."""


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[str, ...]:
    """The global and attribute names that some code uses, its inner functions included."""
    codes = [code]
    for each in codes:
        codes += [inner for inner in each.co_consts if isinstance(inner, CodeType)]
    return tuple(dict.fromkeys(name for each in codes for name in each.co_names))


@functools.lru_cache(maxsize=1024)
def carried_in(code: CodeType) -> frozenset[str]:
    """The attributes that some code reads before it assigns to them, as a running mean's does."""
    read, assigned = set[str](), set[str]()
    for each in dis.get_instructions(code):
        if each.opname == "LOAD_ATTR" and each.argval not in assigned:
            read.add(each.argval)
        elif each.opname == "STORE_ATTR":
            assigned.add(each.argval)
    return frozenset(read & assigned)


def calls_locals(code: CodeType) -> bool:
    """Whether some code uses Python's `locals` by that name."""
    steps = dis.get_instructions(code) if "locals" in code.co_names else ()
    return any((each.opname, each.argval) == ("LOAD_GLOBAL", "locals") for each in steps)


@functools.lru_cache(maxsize=8192)
def assigned_in(code: CodeType) -> frozenset[Any]:
    """The variables, attributes and literal keys that the user's code assigns to."""
    if is_installed(code.co_filename):
        return frozenset()
    steps = list(dis.get_instructions(code))
    names = {each.argval for each in steps if each.opname in _ASSIGNMENTS}
    for each, following in itertools.pairwise(steps):
        is_key = each.opname in _LITERALS and following.opname in _AFTER_A_KEY
        if is_key and type(each.argval) in (str, int):
            names.add(each.argval)
    return frozenset(names)
