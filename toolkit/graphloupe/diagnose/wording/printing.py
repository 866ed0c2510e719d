"""Print a fix's expression as code for the user's own framework."""

from __future__ import annotations

import ast
import math

from graphloupe.record.edits import Apply, Expression, Named, Replaced

_MODULES = {"torch": "torch", "jax": "jnp", "pytensor": "pt"}
_OPERATORS = {"add": "+", "subtract": "-", "not_equal": "!="}
_JAX_NN = ("softplus", "log_sigmoid", "sigmoid", "logsumexp", "softmax", "log_softmax")
_SPECIAL = ("erfc", "log_ndtr", "i0e")
_FORMS = {
    "torch": {
        "maximum": "torch.clamp_min({})",
        "minimum": "torch.clamp_max({})",
        "max": "torch.amax({})",
        "clip": "torch.clamp({})",
        "var": "torch.var({}, correction=0)",
        "stop_gradient": "{}.detach()",
        "softplus": "F.softplus({})",
        "log_sigmoid": "F.logsigmoid({})",
        **{name: f"torch.special.{name}({{}})" for name in _SPECIAL},
    },
    "jax": {
        "stop_gradient": "jax.lax.stop_gradient({})",
        "logcumsumexp": "jax.lax.cumlogsumexp({})",
        **{name: f"jax.scipy.special.{name}({{}})" for name in _SPECIAL},
        **{name: f"jax.nn.{name}({{}})" for name in _JAX_NN},
    },
    "pytensor": {"isfinite": "abs({}) < np.inf"},
}
"""The functions that a framework does not call by NumPy's name, with {} for the arguments."""
_KEYWORDS = {"torch": {"axis": "dim", "keepdims": "keepdim"}}


def code(expression: Expression, dialect: str, x: str = "x") -> str:
    """The expression as it is typed, with `x` for the value that it replaces.

    >>> code(apply("maximum", X, 1), "torch", "count")
    'torch.clamp_min(count, 1)'
    """
    match expression:
        case Replaced():
            return x
        case Named(_, text):
            return text.replace("{x}", atom(x))
        case Apply("negative", [operand]):
            return f"-{code(operand, dialect, x)}"
        case Apply(function, args) if function in _OPERATORS:
            operands = [_as_term(code(arg, dialect, x)) for arg in args]
            return f" {_OPERATORS[function]} ".join(operands)
        case Apply(function, args, options):
            keywords = _KEYWORDS.get(dialect, {})
            parts = [code(arg, dialect, x) for arg in args]
            parts += [f"{keywords.get(key, key)}={value!r}" for key, value in options.items()]
            usual = f"{_MODULES.get(dialect, 'gl')}.{function}({{}})"
            return _FORMS.get(dialect, {}).get(function, usual).format(", ".join(parts))
    return typed(expression)


def _as_term(text: str) -> str:
    """Code that can stand beside + or -."""
    try:
        tree = ast.parse(text, mode="eval").body
    except SyntaxError:
        return text
    return f"({text})" if isinstance(tree, ast.IfExp | ast.Compare | ast.BoolOp) else text


def atom(text: str) -> str:
    """Code, in brackets if it needs them to stand as an operand or before a dot."""
    try:
        tree = ast.parse(text, mode="eval").body
    except SyntaxError:
        return text
    whole = isinstance(tree, ast.Name | ast.Call | ast.Attribute | ast.Subscript | ast.Constant)
    return text if whole else f"({text})"


def cast_to(dtype: str, dialect: str) -> str:
    """The method call that casts a tensor, with anything that it needs first."""
    if dialect == "torch":
        return {"float32": ".float()", "float64": ".double()"}[dtype]
    if (dialect, dtype) == ("jax", "float64"):
        return '.astype("float64"), after jax.config.update("jax_enable_x64", True)'
    return f'.astype("{dtype}")'


def typed(value: float) -> str:
    """A number as it is typed: 1e-4, not 0.0001 or 1e-04."""
    if not math.isfinite(value):
        return str(float(value))
    if value == 0 or 0.01 <= abs(value) < 1000:
        return f"{value:.15g}"
    mantissa, exponent = f"{value:.6e}".split("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
