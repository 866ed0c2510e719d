"""The code that made a node, as a syntax tree: its operands, its statement and its function."""

from __future__ import annotations

import ast
import linecache
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from graphloupe.diagnose.wording.printing import atom
from graphloupe.record.edits import Retyped, extent_of
from graphloupe.record.source import Source

_NAMESPACE = re.compile(
    r"self|(gl|np|numpy|math|torch|th|F|nn|D|jax|jnp|jsp|lax|optax|pt|pm|linalg|special)(\.\w+)*"
)
_OPERATIONS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.AugAssign, ast.Subscript, ast.Compare)
_KEEPS_VALUES = ("detach", "to", "view", "reshape", "contiguous", "unsqueeze", "clone", "float")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)

Code = ast.expr | ast.stmt


@dataclass(frozen=True, eq=False)
class _File:
    lines: list[bytes]
    parents: Mapping[ast.AST, ast.AST]
    starts: Mapping[tuple[int, int], list[Code]]
    """The code that Python reports as starting at each line and column, the outermost first."""


@lru_cache(maxsize=16)
def _parsed(text: str) -> _File | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return None
    parents, starts = {}, dict[tuple[int, int], list[Code]]()
    for parent in ast.walk(tree):
        for child in ast.iter_child_nodes(parent):
            parents[child] = parent
            if isinstance(child, _OPERATIONS):
                for start in _starts(child):
                    starts.setdefault(start, []).append(child)
    return _File(text.encode().splitlines(), parents, starts)


def _starts(code: Code) -> Iterator[tuple[int, int]]:
    yield code.lineno, code.col_offset
    match code:  # A method on a later line than its owner is reported from its own name on.
        case ast.Call(ast.Attribute(attr=name, end_lineno=int(line), end_col_offset=int(end))):
            if line != code.lineno:
                yield line, end - len(name)


@dataclass(frozen=True, eq=False)
class Site:
    """One expression or statement in its file."""

    source: Source
    code: Code
    file: _File

    def at(self, code: Code) -> Site:
        """Other code of the same function."""
        return Site(self.source, code, self.file)

    @property
    def text(self) -> str:
        """The code as it was written, or on one line if it took several."""
        return self.text_of(self.code)

    def text_of(self, code: Code) -> str:
        if code.end_lineno != code.lineno:
            return ast.unparse(code)
        return self.file.lines[code.lineno - 1][code.col_offset : code.end_col_offset].decode()

    @property
    def line(self) -> Source:
        """This code's own line."""
        code, source = self.code, self.source
        raw = self.file.lines[code.lineno - 1]
        text = raw.decode().strip()
        start = len(raw[: code.col_offset].decode().lstrip())
        end = start + len(self.text) if code.end_lineno == code.lineno else len(text)
        return Source(
            source.file, code.lineno, text, (start, end), source.cell, None, source.caller
        )

    def retyped(self, text: str) -> Retyped:
        """The change that puts `text` in this code's place."""
        return Retyped(self.source, extent_of(self.code), text)

    def outward(self) -> Iterator[ast.AST]:
        """This code, and all that holds it, up to the module."""
        code: ast.AST | None = self.code
        while code is not None:
            yield code
            code = self.file.parents.get(code)

    @property
    def statement(self) -> ast.stmt:
        return next(each for each in self.outward() if isinstance(each, ast.stmt))

    @property
    def function(self) -> ast.AST:
        """The function whose variables this code reads, or else the module."""
        return next(each for each in self.outward() if isinstance(each, _FUNCTIONS))

    @property
    def owner(self) -> str:
        """The class or else the function that holds this code; "" at the top of a file."""
        named = [
            each for each in self.outward() if isinstance(each, ast.ClassDef | ast.FunctionDef)
        ]
        classes = [each for each in named if isinstance(each, ast.ClassDef)]
        return (classes or named)[0].name if named else ""

    @property
    def operands(self) -> list[ast.expr]:
        """An operator's operands, or a call's positional arguments, a method's tensor first."""
        match self.code:
            case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
                return [left, right]
            case ast.Call(ast.Attribute(owner), args) if not self._is_namespace(owner):
                return [owner, *args]
            case ast.Call(_, args):
                return list(args)
        return []

    def _is_namespace(self, code: ast.expr) -> bool:
        return _NAMESPACE.fullmatch(self.text_of(code)) is not None

    @property
    def keywords(self) -> dict[str, ast.expr]:
        given = self.code.keywords if isinstance(self.code, ast.Call) else []
        return {each.arg: each.value for each in given if each.arg is not None}

    @property
    def callee(self) -> str | None:
        """The last name of what a call calls: "log" for `torch.log(x)` and `x.log()`."""
        match self.code:
            case ast.Call(ast.Attribute(attr=name) | ast.Name(name)):
                return name
        return None

    def replacing(self, part: Code, text: str) -> str:
        """This code with `text` in place of one of its parts, in brackets where it needs them."""
        marked = self._marking(part, "__part__")
        parent = self.file.parents[part]
        is_argument = isinstance(parent, ast.Call) and part is not parent.func
        if is_argument or isinstance(parent, ast.keyword | ast.stmt):
            return marked.replace("__part__", text)
        if isinstance(parent, ast.BinOp | ast.Attribute):  # Its brackets, if any, are its own.
            marked = marked.replace("(__part__)", "__part__")
        return marked.replace("__part__", atom(text))

    def _marking(self, part: Code, mark: str) -> str:
        code = self.code
        lines = self.file.lines[code.lineno - 1 : code.end_lineno]

        def offset(line: int | None, column: int | None) -> int:
            assert line is not None and column is not None
            return sum(len(each) + 1 for each in lines[: line - code.lineno]) + column

        whole = b"\n".join(lines)
        before = whole[code.col_offset : offset(part.lineno, part.col_offset)]
        end = offset(code.end_lineno, code.end_col_offset)
        after = whole[offset(part.end_lineno, part.end_col_offset) : end]
        text = before.decode() + mark + after.decode()
        if "\n" not in text:
            return text
        return ast.unparse(ast.parse(f"({text})" if isinstance(code, ast.expr) else text))

    def with_keyword(self, name: str, value: str) -> str:
        """This call with a keyword argument set."""
        if name in self.keywords:
            return self.replacing(self.keywords[name], value)
        head = self.text.removesuffix(")").rstrip(", ")
        return f"{head}{'' if head.endswith('(') else ', '}{name}={value})"

    def assignments(self, name: str) -> list[ast.stmt]:
        """The statements of this function that bind a variable, in the order of their lines."""
        function = self.function
        stores = (
            self.at(each)
            for each in ast.walk(function)
            if isinstance(each, ast.Name) and each.id == name and isinstance(each.ctx, ast.Store)
        )
        own = [each.statement for each in stores if each.function is function]
        return sorted(own, key=lambda each: each.lineno)

    def readings(self) -> list[Site]:
        """Each place at which this function reads the same expression, this one among them."""
        alike = (each for each in ast.walk(self.function) if isinstance(each, type(self.code)))
        read = (each for each in alike if not isinstance(getattr(each, "ctx", None), ast.Store))
        return [self.at(each) for each in read if self.text_of(each) == self.text]

    @property
    def is_parameter(self) -> bool:
        """Whether this is a parameter of the function that holds it."""
        function = next(
            (each for each in self.outward() if isinstance(each, ast.FunctionDef)), None
        )
        parameters = [*function.args.args, *function.args.kwonlyargs] if function else []
        return any(each.arg == self.text for each in parameters)

    def can_read(self, text: str) -> bool:
        """Whether the function that holds this code knows every variable of some other code."""
        known = {
            getattr(each, "id", None) or getattr(each, "arg", None)
            for each in ast.walk(self.function)
        }
        try:
            names = {each.id for each in ast.walk(ast.parse(text)) if isinstance(each, ast.Name)}
        except SyntaxError:
            return False
        return all(name in known or _NAMESPACE.fullmatch(name) for name in names)

    def definition(self) -> Site | None:
        """For a variable, the expression that its latest plain assignment gave it."""
        if not isinstance(self.code, ast.Name):
            return None
        line = self.statement.lineno
        match [each for each in self.assignments(self.code.id) if each.lineno < line]:
            case [*_, ast.Assign([ast.Name()], value)]:
                return self.at(value)
        return None

    def method_behind(self) -> Site | None:
        """The call `self.method(…)` whose result this variable holds, moved or cast at most."""
        made = self.definition()
        while made is not None and made.callee in _KEEPS_VALUES and made.operands:
            made = made.at(made.operands[0]).definition()
        match made and made.code:
            case ast.Call(ast.Attribute(ast.Name("self"), method)):
                # An attribute that is called may be a layer, which has no method to override.
                methods = (each for each in self.file.parents if isinstance(each, ast.FunctionDef))
                return made if any(each.name == method for each in methods) else None
        return None


def site_of(source: Source | None) -> Site | None:
    """The code at a source. None if its columns are not known, or its file has changed since."""
    if source is None or source.span is None:
        return None
    file = _parsed("".join(linecache.getlines(source.file)))
    if file is None or not 0 < source.line <= len(file.lines):
        return None
    raw = file.lines[source.line - 1].decode()
    if raw.strip() != source.text:
        return None
    indent = len(raw) - len(raw.lstrip())
    start, end = (len(raw[: indent + column].encode()) for column in source.span)
    found = file.starts.get((source.line, start), [])
    exact = [each for each in found if (each.end_lineno, each.end_col_offset) == (source.line, end)]
    longer = [each for each in found if each.end_lineno != source.line]
    chosen = exact or (longer if source.span[1] == len(source.text) else [])
    return Site(source, chosen[-1], file) if chosen else None


def is_literal(code: ast.AST) -> bool:
    """Whether code reads no variable, as `1e-8` and `float("-inf")` do not."""
    names = {each.id for each in ast.walk(code) if isinstance(each, ast.Name)}
    numeric = isinstance(code, ast.Constant | ast.UnaryOp | ast.BinOp) and not names
    infinite = names <= {"float", "math", "np", "numpy", "torch", "jnp"} and is_infinity(code)
    return numeric or infinite


def is_variable(code: ast.AST) -> bool:
    """Whether code is a name, or an attribute of one."""
    return isinstance(code, ast.Name) or (
        isinstance(code, ast.Attribute) and is_variable(code.value)
    )


def is_infinity(code: ast.AST) -> bool:
    """Whether code spells an infinity."""
    spelling = r"-?(\w+\.(inf|NINF)|inf|float\('-?inf(inity)?'\))"
    return re.fullmatch(spelling, ast.unparse(code), re.IGNORECASE) is not None
