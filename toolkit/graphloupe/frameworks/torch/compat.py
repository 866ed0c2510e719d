"""Every private name of PyTorch's that we use. A test for each fails when that name moves."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from operator import attrgetter
from types import FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.utils import _device, _python_dispatch

Function = TypeVar("Function", bound=Callable[..., Any])

_frames = torch._C._dynamo.eval_frame
OpOverload = torch._ops.OpOverload
without_autocast = torch._C._DisableAutocast
without_function_modes = torch._C.DisableTorchFunction
with_function_modes = torch._C._EnableTorchFunction
push_function_mode = torch._C._push_on_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack
function_mode_count = torch._C._len_torch_function_stack
DeviceMode = _device.DeviceContext
set_grad_enabled = torch._C._set_grad_enabled
"""Unlike `no_grad`, it runs no Python, in which a Ctrl-C could leave autograd off."""
inference_mode = torch._C._InferenceMode
"""A block that, for the same reason, begins and ends without Python."""
set_frame_compiler = _frames.set_eval_frame
without_dispatch_modes = _python_dispatch._disable_current_modes
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
dispatch_mode_count = torch._C._len_torch_dispatch_stack
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
running_autograd_node = torch._C._current_autograd_node
foreach_copy = torch._foreach_copy_
foreach_norm = torch._foreach_norm
upsample_exact = torch.ops.aten._upsample_nearest_exact1d
DATA_ATTRIBUTE = torch._C.TensorBase.data
weight_norm = torch._weight_norm
TRANSFORM_CACHE = ("_cache_size", "_cached_x_y")
TRANSFORM = torch.distributions.Transform.__call__.__code__
INVERT = torch.distributions.Transform._inv_call.__code__
"""The two methods of a transform that use its cache."""
AUTOCAST_OPTIONS = {"dtype": "fast_dtype", "enabled": "_enabled"}
_FUNCTIONAL_CALL = torch.nn.utils.stateless._functional_call.__code__
MODULE_CALL = torch.nn.Module._call_impl.__name__

schema: Callable[[Any], Any] = attrgetter("_schema")
overload_name: Callable[[Any], str] = attrgetter("_overloadname")
base_of: Callable[[Any], Any] = attrgetter("_base")
children_of: Callable[[Any], dict[str, Any]] = attrgetter("_modules")
own_tensors: Callable[[Any], tuple[dict[str, Any], ...]] = attrgetter("_parameters", "_buffers")
"""A module's own tables of parameters and of buffers."""


class DispatchMode(_python_dispatch.TorchDispatchMode):  # type: ignore[misc]
    """A mode that sees every op, higher-order ones included."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would load the compiler, which takes seconds.


def storage_id(tensor: Any) -> int:
    """The address of a tensor's storage object, which all of its views share."""
    return int(tensor.untyped_storage()._cdata)


def tensor_id(tensor: Any) -> int:
    """The address of the tensor itself, which outlasts any one Python object for it."""
    return int(tensor._cdata)


def local_part(value: Any) -> Any:
    """The part of a DTensor that this rank holds. Anything else is its own."""
    return getattr(value, "_local_tensor", value) if isinstance(value, torch.Tensor) else value


def version(tensor: Any) -> int:
    """How many writes to a tensor PyTorch has counted. It counts none in inference mode."""
    return -1 if tensor.is_inference() else int(tensor._version)


def is_lazy_zero(tensor: Any) -> bool:
    """Whether a tensor is all zeros, and has no memory for them."""
    return bool(tensor._is_zerotensor())


def inner_schedulers(scheduler: Any) -> list[Any]:
    """The schedulers that a chained or sequential one runs."""
    return list(getattr(scheduler, "_schedulers", ()))


def scaler_tensor(scaler: Any, name: str) -> Any:
    """A GradScaler's "scale" or "growth_tracker", or None before its first use."""
    return getattr(scaler, f"_{name}", None)


def scaler_stages(scaler: Any) -> dict[int, dict[str, Any]]:
    """What a GradScaler has done with each optimizer since its last `update()`."""
    return getattr(scaler, "_per_optimizer_states", {})


def takes_hooks(optimizer: Any) -> bool:
    """False for a wrapper that only passes its calls on, and never ran `Optimizer.__init__`."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def stored_values(tensor: Any) -> Any:
    """This process's shard of a DTensor, the values of a sparse tensor, or else the tensor."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        return tensor.detach().values()
    return tensor._values() if tensor.layout == torch.sparse_coo else tensor


def load_compiler() -> None:
    """Import what a custom op or an optimizer imports on first use, which breaks under a mode."""
    importlib.import_module("torch._dynamo")


def enters_compiled(code: Any) -> bool:
    """Whether this is the code of what `torch.compile` returns."""
    return bool(code.co_qualname.startswith("_TorchDynamoContext.__call__."))


def has_compiled() -> bool:
    """Whether `torch.compile` has made any graph in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and bool(utils.counters["stats"]["unique_graphs"])


def newest_node_number() -> int:
    """The number of this thread's latest autograd node, which is made just before its op runs."""
    return int(torch.autograd._get_sequence_nr()) - 1


def node_number(node: Any) -> int:
    """An autograd node's place in the order in which they were made."""
    return int(node._sequence_nr())


def decomposition(op: Any) -> Callable[..., Any] | None:
    """PyTorch's own way of writing an op in others, if it has one."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


@functools.cache
def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """The same op in plainer ones. Autograd runs these itself, but inference mode skips it."""
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    keys = torch._C.DispatchKey
    if op.namespace != "aten" or not torch._C._dispatch_has_kernel(op.name()):
        return None
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if has(keys.CompositeImplicitAutograd) and not has(keys.CPU) and not has(keys.CUDA):
        return functools.partial(op._op_dk, keys.CompositeImplicitAutograd)
    return None


def without_gradients(function: Function) -> Function:
    """Decorate as `torch.no_grad()` does, but so that no Ctrl-C can leave autograd off."""

    @functools.wraps(function)
    def wrapper(*args: Any, **named: Any) -> Any:
        had_gradients = torch.is_grad_enabled()
        try:
            set_grad_enabled(False)
            return function(*args, **named)
        finally:
            set_grad_enabled(had_gradients)

    return cast("Function", wrapper)


def never_compiled(function: Function) -> Function:
    """Keep `torch.compile` from compiling this function's own frame. Its callees are not spared."""
    if hasattr(_frames, "skip_code"):  # PyTorch 2.6
        _frames.skip_code(function.__code__)
    else:
        actions = _frames._FrameAction
        strategy = _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def compiled_module(module: Any) -> Any:
    """The module inside `torch.compile`'s wrapper; None if this is no such wrapper."""
    children = vars(module).get("_modules", ())
    return children["_orig_mod"] if "_orig_mod" in children else None  # noqa: SIM401


def is_compiled(target: Any) -> bool:
    """Whether calling this module or `autograd.Function` runs code from `torch.compile`."""
    if isinstance(target, type):
        return target.__module__.startswith("torch._functorch._aot_autograd")
    return compiled_module(target) is not None or target._compiled_call_impl is not None


def transforms_cache() -> bool:
    """Whether a transform has a cache without asking for one, as while that fix is tried."""
    return bool(torch.distributions.ExpTransform()._cache_size)


def is_default_device(mode: Any) -> bool:
    """Whether a function mode is that of `set_default_device`, and not of `with torch.device`."""
    return isinstance(mode, DeviceMode) and hasattr(mode, "old_device")


def is_from_compiler(thing: Any) -> bool:
    """Whether this is a module or a function that `torch.compile` has been applied to."""
    if issubclass(type(thing), torch.nn.Module):
        return is_compiled(thing)
    return type(thing) is type(version) and "_torchdynamo_orig_callable" in vars(thing)


class CompiledCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    named: dict[str, Any]
    compiled: Any
    """The function under `torch.compile`, with the user's options."""


def compiled_call() -> CompiledCall | None:
    """The innermost running call of a `torch.compile`d function."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
            variables = frame.f_locals
            if variables.get("callback") and {"self", "fn", "args", "kwargs"} <= set(variables):
                function, context = variables["fn"], variables["self"]
                compiled = functools.partial(_call_compiled, context, function)
                return CompiledCall(function, variables["args"], variables["kwargs"], compiled)
        frame = frame.f_back
    return None


def _call_compiled(context: Any, function: Any, /, *args: Any, **named: Any) -> Any:
    return context(function)(*args, **named)


def is_transforming() -> bool:
    """Whether code now runs only to be traced or transformed, as under `torch.export` or `vmap`."""
    tracing = torch.compiler.is_compiling() or torch._C._get_tracing_state() is not None
    return bool(tracing or torch._C._are_functorch_transforms_active())


def in_functional_call() -> bool:
    """Whether `torch.func.functional_call` is running a module on other weights than its own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _FUNCTIONAL_CALL:
        frame = frame.f_back
    return frame is not None


def default_store() -> Any:
    """The key-value store through which the ranks of `torch.distributed` found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def has_uneven_inputs(module: Any) -> bool:
    """Whether this is a DistributedDataParallel inside `Join`, whose ranks make unequal calls."""
    return bool(getattr(vars(module).get("_join_config"), "enable", False))


def sharded_dtype(module: Any) -> Any:
    """The dtype in which a module from `fully_shard` computes; None if that is its weights' own."""
    return module._get_fsdp_state()._mp_policy.param_dtype


def hook_tables(module: Any) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def runs_compiled(thing: Any) -> bool:
    """Whether `torch.compile` made a function or a module, or `module.compile()` was called."""
    if not issubclass(type(thing), torch.nn.Module):
        return type(thing) is FunctionType and "_torchdynamo_orig_callable" in vars(thing)
    own = vars(thing)
    return own.get("_compiled_call_impl") is not None or runs_compiled(own.get("forward"))


compiler_of: Callable[[Any], Any] = attrgetter("dynamo_ctx")
"""For a compiled module, what compiles another function with the same settings."""
