"""Stable forms for a native call, found in the user's own text and written with their variables."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from graphloupe.diagnose.causes.case import Case
from graphloupe.diagnose.fixes.editing import Proposal, is_native, rewritten, users
from graphloupe.diagnose.fixes.syntax import Site, is_literal, site_of
from graphloupe.diagnose.wording.printing import atom, code
from graphloupe.ir.user_code import is_installed
from graphloupe.record.diagnosis import Cause
from graphloupe.record.edits import Named, apply
from graphloupe.record.notation import listed

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_SYNONYMS = {"expit": "sigmoid", "neg": "negative", "pow": "**", "power": "**"}
_SELECTIONS = ("diag", "diagonal", "gather", "view", "reshape", "flatten", "squeeze", "unsqueeze")
_MOST_LINES = 8
_DEEPEST = 8
_LARGEST_EPSILON = 1e-5


class Form(NamedTuple):
    """An expression with its variables looked through, and `x.f(…)` read as `f(x, …)`."""

    op: str
    args: tuple[Form, ...]
    site: Site
    options: tuple[str, ...] = ()
    """The text of a call's other arguments, such as an axis."""


def stable_text(case: Case) -> Iterator[Proposal]:
    """Write the formulas on the fault's path in forms that neither overflow nor cancel."""
    if not is_native(case):
        return
    if case.causes == [Cause.DOMAIN]:
        return  # The formula has no value there, so a form that gives one is another formula.
    sources = filter(None, (clue.node.source for clue in case.clues if clue.causes))
    blamed = {(source.file, source.line) for source in sources}
    found: dict[ast.AST, tuple[Site, str]] = {}
    for statement in _statements(case):
        matches = list(_matches(statement, case))
        if any(blamed.intersection(_lines(form)) for form, _ in matches):
            found |= {form.site.code: (form.site, text) for form, text in matches}
    if not found:
        return
    by_line: dict[int, list[tuple[Site, str]]] = {}
    for site, text in found.values():
        by_line.setdefault(site.statement.lineno, []).append((site, text))
    sentences = []
    for edits in by_line.values():
        swaps = listed([f"{text} in place of {site.text}" for site, text in edits])
        sentences.append(rewritten(case, edits[0][0], f"write {swaps}"))
    changes = tuple(site.retyped(text) for site, text in found.values())
    first, _ = next(iter(found.values()))
    yield Proposal(
        " ".join(sentences),
        users(first.line),
        changes=changes,
        in_a_copy=any(is_installed(change.source.file) for change in changes),
        warning=_repeated_call(found.values()),
    )


def _repeated_call(edits: Iterable[tuple[Site, str]]) -> str:
    """A warning for new text that calls the user's model or function a second time."""
    for site, text in edits:
        for each in ast.walk(ast.parse(text)):
            match each:
                case ast.Call(ast.Name() | ast.Attribute(ast.Name("self"))):
                    if (call := ast.unparse(each)) not in ast.unparse(site.code):
                        return f"Keep {call} in a variable, so that it is computed only once."
    return ""


def _lines(form: Form) -> Iterator[tuple[str, int]]:
    for line in range(form.site.code.lineno, (form.site.code.end_lineno or 0) + 1):
        yield form.site.source.file, line
    for arg in form.args:
        yield from _lines(arg)


def _statements(case: Case) -> list[Site]:
    """The statements that the path passes through, from the origin outward."""
    clues = [*case.origin.ancestry(), *case.clues]
    sources = list(dict.fromkeys(clue.node.source for clue in clues))[: _MOST_LINES * 4]
    sites = filter(None, map(site_of, sources))
    return list({site.statement: site.at(site.statement) for site in sites}.values())[:_MOST_LINES]


def _matches(site: Site, case: Case) -> Iterator[tuple[Form, str]]:
    """The outermost parts of some code that have a stable form, each with it."""
    if isinstance(site.code, ast.Call | ast.BinOp):
        form = _form(site, _DEEPEST)
        if Cause.OVERFLOW in case.origin.causes:
            form = _without_epsilon(form)
        try:
            text = _Writer(site, case.dialect).stable(form)
        except _ReassignedError:
            text = None
        if text is not None:
            parent = site.file.parents[site.code]
            bare = isinstance(parent, ast.stmt | ast.Call | ast.keyword)
            yield form, text if bare else atom(text)
            return
    for child in ast.iter_child_nodes(site.code):
        child = child.value if isinstance(child, ast.keyword) else child
        if isinstance(child, ast.expr):
            yield from _matches(site.at(child), case)


def _without_epsilon(form: Form) -> Form:
    """Read log(sum(x) + 1e-8) as log(sum(x)), whose stable form needs no epsilon."""
    match form:
        case Form("log", [Form("+", [Form("sum" | "mean") as total, added])]):
            match added.site.code:
                case ast.Constant(float(size)) if size <= _LARGEST_EPSILON:
                    return form._replace(args=(total,))
    return form


def _form(site: Site, depth: int) -> Form:
    def inner(parts: list[ast.expr]) -> tuple[Form, ...]:
        return tuple(_form(site.at(part), depth - 1) for part in parts)

    match site.code if depth else None:
        case ast.Constant(1 | 2 as value):
            return Form("1" if value == 1 else "2", (), site)
        case ast.Name() if made := site.definition():
            return _form(made, depth - 1)._replace(site=site)
        case ast.UnaryOp(ast.USub(), operand):
            return Form("negative", inner([operand]), site)
        case ast.Subscript(value, index):
            return Form("[]", inner([value]), site, (site.text_of(index),))
        case ast.BinOp(_, operator) if type(operator) in _OPERATORS:
            return _plainer(Form(_OPERATORS[type(operator)], inner(site.operands), site))
        case ast.Call() if site.callee and site.operands:
            op = _SYNONYMS.get(site.callee, site.callee)
            if op == "**":
                return _plainer(Form(op, inner(site.operands), site))
            first, *rest = site.operands
            named = [f"{key}={site.text_of(value)}" for key, value in site.keywords.items()]
            return _plainer(Form(op, inner([first]), site, (*map(site.text_of, rest), *named)))
    return Form("", (), site)


def _plainer(form: Form) -> Form:
    """One spelling for what can be written in several ways."""
    match form:
        case Form("+", [x, Form("1") as one]):
            return form._replace(args=(one, x))
        case Form("**", [x, Form("2")]):
            return form._replace(op="square", args=(x,))
        case Form("*", [x, y]) if _same(x, y):
            return form._replace(op="square", args=(x,))
        case Form("log1p", [Form("negative", [x])], site):
            return form._replace(op="log", args=(Form("-", (Form("1", (), site), x), site),))
        case Form("log1p", [x], site):
            return form._replace(op="log", args=(Form("+", (Form("1", (), site), x), site),))
        case Form("/", [Form("1"), Form("+", [Form("1"), Form("exp", [Form("negative", [x])])])]):
            return form._replace(op="logistic", args=(x,))
        case Form("/", [Form("exp", [x]), Form("+", [Form("1"), Form("exp", [y])])]) if _same(x, y):
            return form._replace(op="logistic", args=(x,))
        case Form("/", [Form("*", factors), below]):
            for scale, above in (factors, factors[::-1]):
                if (part := _plainer(form._replace(args=(above, below)))).op == "logistic":
                    return form._replace(op="scaled logistic", args=(scale, *part.args))
    return form


def _same(a: Form, b: Form) -> bool:
    return (
        a.site.text == b.site.text and _is_current(a.site, b.site) and _is_current(b.site, a.site)
    )


def _is_current(part: Site, reader: Site) -> bool:
    """Whether some code means at a later statement what it meant at its own."""
    lines = range(part.statement.lineno, reader.statement.lineno)
    names = {each.id for each in ast.walk(part.code) if isinstance(each, ast.Name)}
    return not any(each.lineno in lines for name in names for each in part.assignments(name))


class _ReassignedError(Exception):
    """A stable form needs a variable that has since been given another value."""


class _Writer:
    """Writes stable forms to stand at one place."""

    def __init__(self, place: Site, dialect: str) -> None:
        self._place, self._dialect = place, dialect

    def _text(self, form: Form | str) -> str:
        if isinstance(form, str):
            return form
        if not _is_current(form.site, self._place):
            raise _ReassignedError
        return form.site.text

    def _term(self, form: Form | str) -> str:
        return atom(self._text(form))

    def _call(self, function: str, *args: Form | str) -> str:
        return code(apply(function, *(Named(None, self._text(arg)) for arg in args)), self._dialect)

    def _logsumexp(self, x: str, options: tuple[str, ...]) -> str:
        if not options and self._dialect == "torch":
            return self._call("logsumexp", f"{self._term(x)}.flatten()", "0")
        return self._call("logsumexp", x, *options)

    def stable(self, form: Form) -> str | None:
        """The stable form of a whole expression, if it has one."""
        match form:
            case Form("log", [x]):
                return self._logarithm(x)
            case Form("logistic", [x]):
                return self._call("sigmoid", x)
            case Form("scaled logistic", [scale, x]):
                return f"{self._term(scale)} * {self._call('sigmoid', x)}"
            case Form("/", [Form("exp", [x]), Form("exp", [y])]):
                return self._call("exp", f"{self._text(x)} - {self._term(y)}")
            case Form("binary_cross_entropy", [Form("sigmoid", [x])], _, options):
                return f"F.binary_cross_entropy_with_logits({', '.join([self._text(x), *options])})"
            case Form(
                "/",
                [
                    Form("-", [Form("exp", [x]), Form("exp", [Form("negative", [y])])]),
                    Form("+", [Form("exp", [z]), Form("exp", [Form("negative")])]),
                ],
            ) if _same(x, y) and _same(x, z):
                return self._call("tanh", x)
            case Form(
                "-",
                [
                    Form("mean", [Form("square", [x])], _, options),
                    Form("square", [Form("mean", [y])]),
                ],
            ) if _same(x, y):
                return self._call("var", x, *options)
        return None

    def _log_of_product(self, op: str, factors: tuple[Form, ...]) -> str | None:
        """The sum or the difference of two logarithms, if one of them has a stable form."""
        logs = [self._logarithm(each) for each in factors]
        if not any(logs) or any(is_literal(each.site.code) for each in factors):
            return None
        left, right = (
            log or self._call("log", each) for log, each in zip(logs, factors, strict=True)
        )
        return f"{left} + {right}" if op == "*" else f"{left} - {atom(right)}"

    def _logarithm(self, argument: Form) -> str | None:
        """The logarithm of an expression, computed without the expression itself."""
        match argument:
            case Form("sigmoid" | "logistic", [x]):
                return self._call("log_sigmoid", x)
            case Form("-", [Form("1"), Form("sigmoid" | "logistic", [x])]):
                return self._call("log_sigmoid", f"-{self._term(x)}")
            case Form("softmax", [x], _, options):
                return self._call("log_softmax", x, *options)
            case Form("+", [Form("1"), Form("exp", [x])]):
                return self._call("softplus", x)
            case Form("+", [Form("exp", [x]), Form("exp", [y])]):
                return self._call("logaddexp", x, y)
            case Form("-", [Form("1"), Form("exp", [x])]):
                return self._call("log", f"-{self._call('expm1', x)}")
            case Form("-", [Form("exp", [x]), Form("1")]):
                rest = self._call("log", f"-{self._call('expm1', f'-{self._term(x)}')}")
                return f"{self._term(x)} + {rest}"
            case Form("exp", [x]):
                return self._text(x)
            case Form("sum", [x], _, options) if terms := self._logarithm(x):
                return self._logsumexp(terms, options)
            case Form("cumsum", [x], _, options) if terms := self._logarithm(x):
                return self._call("logcumsumexp", terms, *options)
            case Form("mean", [x], _, options) if terms := self._logarithm(x):
                count = f"{self._call('ones_like', terms)}.sum({', '.join(options)})"
                return f"{self._logsumexp(terms, options)} - {self._call('log', count)}"
            case Form("*" | "/" as op, factors):
                return self._log_of_product(op, factors)
            case Form("[]", [x], _, [index]) if whole := self._logarithm(x):
                return f"{atom(whole)}[{index}]"
            case Form(op, [x], _, options) if op in _SELECTIONS and (whole := self._logarithm(x)):
                return f"{atom(whole)}.{op}({', '.join(options)})"
            case Form("prod", [x], _, options):
                return f"{self._call('log', x)}.sum({', '.join(options)})"
            case Form("det", [x]):
                return f"{self._call('linalg.slogdet', x)}[1]"
            case Form("ndtr", [x]):
                return self._call("log_ndtr", x)
            case Form("cdf", [Form("Normal", [loc], _, [scale])], _, [x]) if "=" not in scale + x:
                standard = f"({x} - {self._term(loc)}) / {atom(scale)}"
                is_standard = (loc.site.text, scale) in (("0", "1"), ("0.0", "1.0"), ("0.", "1."))
                return self._call("log_ndtr", x if is_standard else standard)
            case Form("i0", [x]):
                return f"{self._call('log', self._call('i0e', x))} + {self._call('abs', x)}"
            case Form("cosh", [x]):
                return f"{self._call('logaddexp', x, f'-{self._term(x)}')} - 0.693147181"
            case Form("-", [Form("1"), Form("square", [Form("tanh", [x])])]):
                softplus = self._call("softplus", f"-2 * {self._term(x)}")
                return f"2 * (0.693147181 - {self._term(x)} - {softplus})"
        return None
