"""Each private name of PyTorch's that we use still does what we use it for."""

import re
from pathlib import Path

from tests.support.frameworks import framework

torch = framework("torch")
aten = torch.ops.aten

from graphloupe.frameworks.torch import compat  # noqa: E402


def test_no_other_file_imports_a_private_module():
    for file in Path(compat.__file__).parent.rglob("*.py"):
        private = re.findall(r"^\s*(?:from|import) torch[\w.]*\._\w+", file.read_text(), re.M)
        assert file.name == "compat.py" or not private, file


def test_ops():
    assert isinstance(aten.add_.Tensor, compat.OpOverload)
    assert compat.schema(aten.add_.Tensor).name == "aten::add_"
    assert compat.overload_name(aten.add_.Tensor) == "Tensor"
    x = torch.tensor([[1.0, 2.0]])
    assert torch.allclose(compat.decomposition(aten.silu.default)(x), x * x.sigmoid())
    assert compat.composite_kernel(aten.linear.default)(x, x).item() == 5
    assert compat.composite_kernel(aten.mm.default) is None


def test_tensors():
    x = torch.ones(4)
    assert compat.base_of(x[1:]) is x
    assert compat.storage_id(x[1:]) == compat.storage_id(x) != compat.storage_id(x.clone())
    assert (compat.version(x), compat.version(x.add_(1))) == (0, 1)
    assert compat.is_lazy_zero(aten._efficientzerotensor([2])) and not compat.is_lazy_zero(x)
    assert torch.vmap(lambda row: row * compat.is_transformed(row))(x).all()
    assert compat.DATA_ATTRIBUTE.__name__ == "data"
    compat.foreach_copy([x], [torch.full([4], -3.0)])
    assert compat.foreach_norm([x], float("inf")) == (3,)


def test_autograd_switches():
    x = torch.ones(2, requires_grad=True)
    assert not compat.without_gradients(x.neg)().requires_grad and x.neg().requires_grad
    with compat.inference_mode(True):
        assert x.neg().is_inference()
    with compat.inference_mode(False):
        compat.set_grad_enabled(False)
    assert x.neg().requires_grad


def test_transforms():
    assert not compat.transforms_cache()
    assert compat.TRANSFORM.co_varnames[:2] == ("self", "x")
    assert compat.INVERT.co_varnames[:2] == ("self", "y")


def test_a_functional_call_is_seen_from_inside():
    seen, module = [], torch.nn.Identity()
    module.register_forward_hook(lambda *_: seen.append(compat.in_functional_call()))
    module(torch.ones(1))
    torch.func.functional_call(module, {}, torch.ones(1))
    assert seen == [False, True]


def test_modes():
    class Counting(compat.DispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), options=None):
            self.count += 1
            return op(*args, **options or {})

    x = torch.ones(2, 2)
    with Counting() as mode, compat.without_function_modes():
        assert compat.dispatch_modes() == [mode]
        x.neg()
        with compat.without_dispatch_modes():
            x.neg()
    assert mode.count == 1
    with torch.autocast("cpu"), compat.without_autocast():
        assert (x @ x).dtype == torch.float32


def test_autograd_nodes():
    y, running = torch.ones((), requires_grad=True).exp(), []
    number = compat.newest_node_number()
    y.register_hook(lambda _: running.append(compat.node_number(compat.running_autograd_node())))
    y.backward()
    assert running == [number] and compat.running_autograd_node() is None


def test_modules_schedulers_and_scalers():
    layer = torch.nn.BatchNorm1d(2)
    parameters, buffers = compat.own_tensors(layer)
    assert parameters["weight"] is layer.weight and buffers["running_var"] is layer.running_var
    inner = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(layer.parameters()), 1)
    assert compat.inner_schedulers(torch.optim.lr_scheduler.ChainedScheduler([inner])) == [inner]
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(torch.ones(()))
    assert [compat.scaler_tensor(scaler, key) for key in ("scale", "growth_tracker")] == [8, 0]


def test_what_has_been_compiled():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert compat.has_compiled()


def test_the_identity_and_the_stored_values_of_odd_tensors():
    x = torch.eye(3)
    assert compat.tensor_id(x) == compat.tensor_id(x) != compat.tensor_id(x.detach())
    assert compat.local_part(x) is x
    for sparse in (x.to_sparse(), x.to_sparse_csr()):
        assert compat.stored_values(sparse).tolist() == [1, 1, 1]


def test_the_stack_of_function_modes():
    with torch.device("cpu"):
        assert compat.function_mode_count() == 1
        mode = compat.pop_function_mode()
        compat.push_function_mode(mode)
        assert isinstance(mode, compat.DeviceMode)
        with compat.without_function_modes(), compat.with_function_modes():
            assert torch.overrides.has_torch_function([torch.ones(1)])


def test_compiled_code_is_recognised(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    seen = []

    def backend(graph, _inputs):
        return lambda *args: (seen.append(compat.compiled_call()), graph(*args))[1]

    def double(x):
        return 2 * x

    layer, x = torch.nn.Linear(1, 1), torch.ones(1)
    compiled, wrapped = torch.compile(double, backend=backend), torch.compile(layer)
    compiled(x)
    assert seen[0].function is double and seen[0].args[0] is x and seen[0].compiled(x) == 2
    assert compat.compiled_module(wrapped) is layer and compat.compiled_call() is None
    assert [*map(compat.is_from_compiler, (compiled, wrapped, double, layer))] == [1, 1, 0, 0]
    assert torch.vmap(lambda row: row * compat.is_transforming())(x).all()
    assert compat.set_frame_compiler(None) is None
