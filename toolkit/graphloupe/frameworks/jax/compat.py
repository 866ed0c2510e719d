"""All that we use of JAX beyond its public interface, and all that differs between releases."""

from __future__ import annotations

import math
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any

import jax
import jaxlib
import numpy as np
from jax._src import config, mesh, source_info_util
from jax._src.interpreters import partial_eval
from jax.extend import backend, core, mlir
from jax.extend.core.primitives import jit_p
from jaxlib import xla_client

from graphloupe.frameworks.common.retyping import replaced
from graphloupe.frameworks.common.slots import Slot

_OPTIONS = "compiler_options_kvs"
_FOR_EACH_RESULT = ("out_shardings", "out_layouts")
_staging = threading.RLock()

_CALLS = {
    "jit": ["jaxpr"],
    "pjit": ["jaxpr"],
    "remat2": ["jaxpr"],
    "checkpoint": ["jaxpr"],
    "composite": ["jaxpr"],
    "xla_metadata_call": ["jaxpr"],
    "eval_jaxpr": ["call_jaxpr", "jaxpr"],
    "call": ["call_jaxpr"],
    "closed_call": ["call_jaxpr"],
    "custom_jvp_call": ["call_jaxpr"],
    "custom_vjp_call": ["call_jaxpr"],
    "custom_vmap_call": ["call"],
    "remat_opt": ["fwd_jaxpr"],
}
"""The primitives that only call a jaxpr, and the names of the parameter that holds it."""


def called(equation: Any) -> Any | None:
    """The jaxpr that an equation stands for, if it does nothing but call one."""
    name, params = equation.primitive.name, equation.params
    if name == "call_hi_primitive":  # Such as `searchsorted`, which JAX expands as it compiles.
        expand = partial(equation.primitive.to_lojax, **params)
        return jax.make_jaxpr(expand)(*(atom.aval for atom in equation.invars))
    return next((params[key] for key in _CALLS.get(name, ()) if key in params), None)


def scan_operands(equation: Any, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A scan's operands as its constants, its first carry, and the sequences that it runs along."""
    params = equation.params
    if "num_carry" in params:  # Up to JAX 0.10.
        fixed, carried = params["num_consts"], params["num_carry"]
    else:
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    end = fixed + carried
    return list(operands[:fixed]), list(operands[fixed:end]), list(operands[end:])


def while_operands(
    equation: Any, operands: Sequence[Any]
) -> tuple[list[Any], list[Any], list[Any]]:
    """A while loop's operands as its test's constants, its body's, and its first carry."""
    asked = equation.params["cond_nconsts"]
    end = asked + equation.params["body_nconsts"]
    return list(operands[:asked]), list(operands[asked:end]), list(operands[end:])


def solver(equation: Any, operands: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The jaxpr that a `custom_linear_solve` runs, and those of its operands that it takes."""
    lengths = equation.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    own, right = operands[start : start + lengths.solve], operands[sum(lengths) :]
    return equation.params["jaxprs"].solve, [*own, *right]


def is_by_platform(equation: Any) -> bool:
    """Whether a `cond` is JAX's own choice between the code for several kinds of device."""
    return equation.params.get("branches_platforms") is not None


def opened(closed: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, closed or not, and the values of its `constvars`."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def only_has_effects(equation: Any) -> bool:
    """Whether an equation, such as `jax.debug.print`, makes no value and writes to no array."""
    arrays = (isinstance(atom.aval, jax.core.ShapedArray) for atom in equation.invars)
    return not equation.outvars and all(arrays)


def quietened(value: Any) -> Any:
    """A jaxpr, or any parameter of an equation, without the equations that only have effects."""
    if type(value) is tuple:
        return tuple(map(quietened, value))
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr) or not value.effects:
        return value
    if (inner := opened(value)[0]) is not value:
        return core.ClosedJaxpr(quietened(inner), value.consts)
    equations = [_quiet_equation(each) for each in value.eqns if not only_has_effects(each)]
    is_silent = not any(each.effects for each in equations)
    return value.replace(eqns=equations, effects=set() if is_silent else value.effects)


def _quiet_equation(equation: Any) -> Any:
    quiet = equation.replace(params={key: quietened(x) for key, x in equation.params.items()})
    inside = list(bodies(quiet))
    is_silent = inside and not any(each.effects for body in inside for each in body)
    return quiet.replace(effects=set()) if is_silent else quiet


def donated(equation: Any) -> list[Any]:
    """The operands that running an equation would delete."""
    given = zip(equation.invars, equation.params.get("donated_invars", ()), strict=False)
    return [atom for atom, is_donated in given if is_donated]


def without_donation(closed: Any, but: Collection[Any] = ()) -> Any:
    """A closed jaxpr that deletes no array, `but` those of these variables."""
    allowed, equations = set(map(id, but)), []
    for equation in closed.eqns:
        if taken := set(map(id, donated(equation))):
            flags = tuple(id(atom) in taken and id(atom) in allowed for atom in equation.invars)
            equation = equation.replace(params={**equation.params, "donated_invars": flags})
        equations.append(equation)
    return with_equations(closed, equations)


def with_equations(closed: Any, equations: Sequence[Any], **others: Any) -> Any:
    """A jaxpr, closed or not, with other equations, and any other parts."""
    jaxpr, constants = opened(closed)
    made = jaxpr.replace(eqns=list(equations), **others)
    return made if jaxpr is closed else core.ClosedJaxpr(made, constants)


def with_more_results(equation: Any, body: Any) -> Any:
    """A `jit` equation that calls another body, which has further results."""
    avals = body.out_avals[len(equation.outvars) :]
    [added] = jax.make_jaxpr(jax.jit(lambda *arrays: [-each for each in arrays]))(*avals).eqns
    lists = {key: equation.params[key] + added.params[key] for key in _FOR_EACH_RESULT}
    params = {**equation.params, **lists, "jaxpr": body}
    return equation.replace(outvars=[*equation.outvars, *added.outvars], params=params)


def jaxprs_in(equation: Any) -> Iterator[Any]:
    """The jaxprs among an equation's parameters, closed or not."""
    for value in equation.params.values():
        for each in value if isinstance(value, tuple) else (value,):
            if isinstance(each, core.Jaxpr | core.ClosedJaxpr):
                yield each


def bodies(equation: Any) -> Iterator[Sequence[Any]]:
    """The equations of each of those."""
    return (each.eqns for each in jaxprs_in(equation))


def nested(equations: Sequence[Any]) -> Iterator[Any]:
    """These equations, and all that lie inside them."""
    pending = list(equations)
    while pending:
        yield (equation := pending.pop())
        pending += [each for body in bodies(equation) for each in body]


def last_uses(jaxpr: Any) -> list[list[Any]]:
    """For each equation, the variables that nothing reads after it."""
    last = {}
    for position, equation in enumerate(jaxpr.eqns):
        for atom in (*equation.invars, *equation.outvars):
            if not isinstance(atom, core.Literal):
                last[atom] = position
    returned = {atom for atom in jaxpr.outvars if not isinstance(atom, core.Literal)}
    dying: list[list[Any]] = [[] for _ in jaxpr.eqns]
    for variable in last.keys() - returned:
        dying[last[variable]].append(variable)
    return dying


def bind(equation: Any, *operands: Any) -> list[Any]:
    """Apply an equation's primitive to other operands, and list its results."""
    with equation.ctx.manager:
        return bind_here(equation.primitive, equation.params, operands)


def bind_here(primitive: Any, params: Any, operands: Sequence[Any]) -> list[Any]:
    """As `bind`, under the mesh that is now in force."""
    params = primitive.get_bind_params(params)
    # Older releases give a pair, whose first part goes before the operands.
    functions, params = params if isinstance(params, tuple) else ((), params)
    results = primitive.bind(*functions, *operands, **params)
    return list(results) if primitive.multiple_results else [results]


def manual_axes(params: Mapping[str, Any]) -> frozenset[str]:
    """The axes of the mesh that a `shard_map` with these parameters maps over."""
    return frozenset(
        params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]
    )


EMPTY_MESHES = mesh.empty_concrete_mesh, mesh.EMPTY_ENV


def meshes_in_force() -> tuple[Any, Any]:
    """The mesh of `jax.set_mesh`, and what `with mesh` has set."""
    return mesh.get_concrete_mesh(), mesh.thread_resources.env


@contextmanager
def legacy_mesh(environment: Any) -> Iterator[None]:
    """Put back in force what `with mesh` had set. The user has had JAX's warning against it."""
    with ExitStack() as stack:
        if not environment.physical_mesh.empty:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                stack.enter_context(environment.physical_mesh)
        yield


def frames_of(equation: Any) -> list[tuple[CodeType, int]]:
    """The stack that traced an equation, innermost first, as code and instruction offsets."""
    traceback = equation.source_info.traceback
    return [] if traceback is None else list(zip(*traceback.raw_frames(), strict=True))


def traces_a_jit(code: CodeType) -> bool:
    """Whether a frame begins a jaxpr that `jit` caches. JAX 0.7 keeps the stack beyond it too."""
    return code.co_name == "_create_pjit_jaxpr"


def traced_together(first: Any, second: Any) -> bool:
    """Whether one call in the user's program made both equations."""
    return first.source_info.traceback is second.source_info.traceback


@contextmanager
def on_its_own_lines() -> Iterator[None]:
    """Give what is traced the lines that are running, and not those that it is a gradient of."""
    holder = source_info_util._source_info_context
    before = holder.context
    holder.context = source_info_util.SourceInfo(None, before.name_stack)
    try:
        yield
    finally:
        holder.context = before


def at_the_site_of(equation: Any) -> Any:
    """A context in which what is traced has an equation's lines and scopes."""
    info = equation.source_info
    names = source_info_util.current_name_stack() + info.name_stack
    return source_info_util.user_context(info.traceback, name_stack=names)


def names_of(equation: Any) -> list[tuple[str, bool]]:
    """An equation's name stack. Each name comes with whether it is a transform, such as "jvp"."""
    stack = equation.source_info.name_stack.stack
    return [(entry.name, type(entry).__name__ == "Transform") for entry in stack]


def file_of(jaxpr: Any) -> str | None:
    """The file that defines the function which a jaxpr was traced from."""
    return jaxpr.debug_info.func_filename


def returns_what_it_wraps(function: Any) -> bool:
    """Whether a wrapper, such as that of any library's `jit`, keeps the layout of the result."""
    maker = function.__code__.co_qualname if type(function) is FunctionType else ""
    name = maker.partition(".")[0] or type(function).__name__
    is_such = any(word in name.lower() for word in ("jit", "pmap", "shard_map"))
    return is_such and hasattr(function, "__wrapped__")


def is_value_and_grad(function: Any) -> bool:
    cells = function.__closure__ or () if type(function) is FunctionType else ()
    inner = (Slot.of("", cell, "cell_contents").value for cell in cells)
    return any(type(x) is FunctionType and x.__name__ == "value_and_grad_f" for x in inner)


def argument_names(jaxpr: Any) -> Sequence[str]:
    """The path of each input among its function's arguments, if JAX has kept that."""
    return jaxpr.debug_info.arg_names or ()


def within_scope(equation: Any, name: str) -> Any:
    """An equation with one more name on its name stack."""
    info = equation.source_info
    return equation.replace(source_info=info.replace(name_stack=info.name_stack.extend(name)))


def is_jit(equation: Any) -> bool:
    return equation.primitive is jit_p


def key_generator(dtype: Any) -> Any:
    """The generator of a random key's dtype, which has a `name` and a `key_shape`."""
    return dtype._impl


def trace_of(tracer: Any) -> object:
    """The transformation that a tracer belongs to."""
    return tracer._trace


def refill(array: Any, spare: Any) -> None:
    """Give an array that was donated, and so deleted, the contents of another."""
    if hasattr(array, "_base_array"):  # A random key wraps its data.
        array._base_array = spare._base_array
    elif spare.sharding == array.sharding:
        array._replace_with(spare)
    else:  # A copy may spell an equal sharding otherwise.
        array._replace_with(jax.device_put(spare, array.sharding))


def keeping_compiler_options(make_jaxpr: Callable[..., Any], *operands: Any) -> Any:
    """Trace a function that calls one jitted with `compiler_options`, which JAX would refuse."""
    rules, primitive = partial_eval.custom_staging_rules, jit_p
    options, thread = {}, threading.get_ident()

    def staged(*args: Any, **params: Any) -> Any:
        if threading.get_ident() == thread and params[_OPTIONS]:
            options[params["name"]], params[_OPTIONS] = params[_OPTIONS], ()
        return stage(*args, **params)

    with _staging:
        stage, rules[primitive] = rules[primitive], staged
        try:
            closed = make_jaxpr(*operands)
        finally:
            rules[primitive] = stage
    if not options:
        return closed
    equations = [
        each.replace(params={**each.params, _OPTIONS: options[each.params["name"]]})
        if each.primitive is primitive and each.params["name"] in options
        else each
        for each in closed.eqns
    ]
    return with_equations(closed, equations)


def compiler_options(equation: Any) -> dict[str, Any]:
    """What `jax.jit` was given as `compiler_options`."""
    return dict(equation.params.get(_OPTIONS, ()))


def leaving_the_cache_alone() -> Any:
    """A context in which nothing is written to JAX's persistent cache of compiled programs."""
    return config.persistent_cache_min_compile_time_secs(math.inf)


def compile_hlo(text: str, device: Any) -> Any:
    """An executable for a module in HLO text. Its `execute` takes a list of arrays."""
    parser = getattr(xla_client, "hlo", jaxlib._jax)  # It moved in JAX 0.10.
    module = parser.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    options = backend.get_compile_options(1, 1, np.array([[device.id]]))
    devices = xla_client.DeviceList((device,))
    return device.client.compile_and_load(mlir.hlo_to_stablehlo(module), devices, options)


def has_wide_types() -> bool:
    return bool(jax.config.jax_enable_x64)


def wide_types(enabled: bool) -> Any:
    """A context in which 64-bit types are on or off."""
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(enabled)


def mutable_variables() -> Any:
    """A context in which Flax NNX lets a trace assign to variables that were made outside it."""
    tracers = sys.modules.get("flax.nnx.tracers")
    return replaced(tracers.TraceState, "is_valid", lambda _: True) if tracers else nullcontext()


def tracing_afresh() -> Any:
    """A context in which jitted functions are traced anew. What JAX has cached stays cached."""
    return _cache_key()(object())


@cache
def _cache_key() -> Any:
    return jax.make_user_context()


@contextmanager
def observing_casts(observe: Callable[[Any], None]) -> Iterator[None]:
    """Call `observe` with each constant that tracing casts, before it is rounded.

    In a release that has moved the hook, it is never called.
    """
    rules = getattr(partial_eval, "const_fold_rules", {})
    primitive = jax.lax.convert_element_type_p
    if (fold := rules.get(primitive)) is None:
        yield
        return

    def observed(constants: Sequence[Any], *rest: Any) -> Any:
        observe(constants[0])
        return fold(constants, *rest)

    rules[primitive] = observed
    try:
        yield
    finally:
        rules[primitive] = fold
