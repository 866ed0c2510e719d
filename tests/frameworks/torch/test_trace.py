"""The native trace of a PyTorch call: its values are PyTorch's, and its nodes are the user's."""

import copy
import ctypes
import gc
import math
import random
import signal
import time

import numpy as np
import pytest

import graphloupe as gl
from tests.frameworks.torch import test_card_kernels as card
from tests.frameworks.torch import test_ops
from tests.support.torch_calls import torch, training_step
from tests.support.torch_traces import assert_opens, assert_repeats, assert_traces, named, traced

nn, F = torch.nn, torch.nn.functional
on_the_cpu = card.on_the_cpu


def normal(*shape, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), **options)


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def network():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout())
    return nn.Sequential(block, nn.Linear(8, 3))


BATCH = normal(6, 4), torch.tensor([0, 1, 2, 0, 1, 2])


@pytest.mark.parametrize("name", [*test_ops.MATRIX, *test_ops.IMAGE])
def test_every_translated_op_repeats_and_opens(name):
    generator = torch.Generator().manual_seed(0)
    shapes = [(4, 6), (4, 6)] if name in test_ops.MATRIX else [(2, 4, 7, 6), (4, 2, 3, 3)]
    x, y = ((0.1 + 0.8 * torch.rand(each, generator=generator)).requires_grad_() for each in shapes)
    fn = test_ops.with_gradients({**test_ops.MATRIX, **test_ops.IMAGE}[name])
    assert assert_traces(fn, x, y)[1] <= {"empty", "new_empty", "empty_like"}


@pytest.mark.parametrize("seed", range(25))
def test_writes_through_any_view_are_seen_by_every_other(seed):
    def fn(x):
        choose, base = random.Random(seed), x * 2
        views = [test_ops.random_view(base, choose) for _ in range(4)]
        for at, view in enumerate(views):
            if all(view.stride()):
                view.mul_(at + 2) if at % 2 else view.fill_(-at)
        return [base, *(view + 0 for view in views)]

    assert assert_traces(fn, normal(4, 6, 6))[1] == set()


OPTIMIZERS = {
    "adam": lambda p: torch.optim.AdamW(p),
    "foreach": lambda p: torch.optim.Adam(p, foreach=True, amsgrad=True),
    "fused": lambda p: torch.optim.AdamW(p, fused=True),
    "momentum": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
}


@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_training_step_is_taken_back_and_its_updates_are_the_real_ones(kind, earlier):
    model = network()
    optimizer = OPTIMIZERS[kind](model.parameters())
    step = training_step(model, optimizer)
    for _ in range(earlier):
        step(*BATCH)

    def state():
        gradients = [each.grad for each in model.parameters()]
        moments = optimizer.state_dict()["state"]
        return copy.deepcopy([model.state_dict(), moments, gradients, torch.get_rng_state()])

    before = state()
    trace = traced(step, *BATCH)
    assert_repeats(trace)
    assert assert_opens(trace) == {"bernoulli"}
    assert_identical(state(), before)

    loss = step(*BATCH)
    results = dict(zip(trace.titles, map(trace.tensor, trace.graph.results), strict=True))
    assert_identical(results["value"], loss.detach())
    for name, tensor in model.state_dict().items():
        assert_identical(results[name], tensor)
    for name, parameter in model.named_parameters():
        for key, tensor in optimizer.state[parameter].items():
            assert_identical(results[f"{name}.{key}"], tensor)

    after = state()
    with trace.staged():
        assert_identical(trace.function(), loss)
    assert_identical(state(), after)


def test_a_node_has_its_op_line_module_phase_and_forward_op():
    model = network()
    trace = traced(
        training_step(torch.compile(model), torch.optim.Adam(model.parameters())), *BATCH
    )
    first, last = named(trace, "addmm")
    assert (first.scope, first.attrs["module"], first.attrs["module_type"]) == (
        "0/0",
        "0.0",
        "Linear",
    )
    assert (last.phase, last.source.expression) == ("forward", "model(x)")
    assert first.attrs["operands"] == ("self", "mat1", "mat2")
    assert [trace.graph[id].label for id in first.args] == ["0.0.bias", "x", "t"]
    products = named(trace, "mm")
    assert [(each.phase, each.gradient_of) for each in products] == [
        ("backward", id) for id in (last.id, last.id, first.id)
    ]
    assert (products[-1].scope, products[-1].source) == (first.scope, first.source)
    update = named(trace, "addcdiv")[0]
    assert (update.phase, update.scope) == ("update", "Adam/0/0/weight")
    calls = {call.path: call for call in trace.module_calls}
    assert calls["1"].outputs == [last.id] and calls["1"].inputs == calls["0"].outputs


def test_a_librarys_line_comes_with_the_users():
    transformers = pytest.importorskip("transformers")
    norm = transformers.models.llama.modeling_llama.LlamaRMSNorm(4)
    [node] = named(traced(lambda x: norm(x), normal(2, 4)), "rsqrt")
    assert node.source.file.endswith("modeling_llama.py") and "rsqrt" in node.source.expression
    assert node.source.caller.expression == "norm(x)"


def test_a_masks_infinity_is_harmless_beside_a_real_fault():
    def fn(x):
        return x.masked_fill(x > 1, -math.inf).softmax(0) + x.log()

    trace = traced(fn, torch.tensor([-1.0, 2.0]))
    health = {node.label: trace.health()[node.id] for node in trace.graph}
    assert [health[op] for op in ("masked_fill", "log", "add")] == ["harmless", "born", "inherited"]


def test_no_tensor_of_the_call_is_kept_and_values_keep_to_the_budget():
    def fn(x):
        for _ in range(30):
            x = x.sin()
        return x

    def held():
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        return len({each.data_ptr() for each in tensors if each.shape == x.shape})

    x = normal(50, 1001)
    trace = traced(fn, x, budget=3 * x.nbytes)
    assert held() == 2  # The argument, and our copy of it.
    ids = [node.id for node in named(trace, "sin")][::-1]
    trace.prefetch(ids)
    assert (held(), trace.runs) == (5, 1)
    assert trace.holds(ids[:3]) and not trace.holds(ids[:4])
    assert_identical(trace.tensor(ids[-1]), x.sin())
    assert (held(), trace.runs) == (5, 2)
    trace.release()
    assert held() == 2


def test_values_come_without_the_users_code_and_from_the_state_of_that_time():
    layer, calls = nn.Linear(3, 3), []

    def fn(x):
        calls.append(x)
        return F.dropout(layer(x))

    torch.manual_seed(0)
    x = normal(2, 3)
    trace, real = traced(fn, x), fn(x)
    x.zero_(), layer.reset_parameters()
    state = torch.get_rng_state()
    assert_identical(trace.tensor(trace.graph.outputs[0]), real.detach())
    assert len(calls) == 2 and torch.equal(state, torch.get_rng_state())


def test_a_large_weight_is_not_copied_and_so_is_refused_once_it_has_changed():
    layer = nn.Linear(200, 200)
    trace = traced(layer, normal(2, 200))
    [weight] = (node.id for node in trace.graph if node.name == "weight")
    assert trace.tensor(weight).data_ptr() == layer.weight.data_ptr()
    layer.weight.data.mul_(2)
    with pytest.raises(gl.UnavailableError, match="weight has changed since this call"):
        trace.value(trace.graph.outputs[0])


def test_an_op_runs_on_other_operands():
    a, b = normal(3, 3), normal(3, 2)
    trace = traced(lambda a, b: torch.linalg.solve(a.T, b), a, b)
    node = named(trace, "_linalg_solve_ex")[0]
    assert np.array_equal(trace.recomputed(node.id, {0: 2 * np.eye(3)}), b.numpy() / 2)
    with pytest.raises(gl.UnavailableError, match="cannot be run on other operands"):
        trace.recomputed(node.args[1], {})


def _complex(x):
    spectrum = torch.fft.rfft(x)
    spectrum.real.mul_(2)
    turned = (spectrum * spectrum.conj().roll(1, -1)).conj()
    out = torch.fft.irfft(turned) * turned.imag.sum() + spectrum.angle().sum()
    return out, turned.abs(), *torch.autograd.grad(out.square().sum(), x)


def _sparse(x):
    matrix = x.detach().relu().to_sparse()
    out = torch.sparse.mm(matrix * 2, x) + matrix.to_sparse_csr() @ x.detach()
    return out, *torch.autograd.grad(out.sin().sum(), x)


def _checkpointed(x, reentrant=False):
    def block(h):
        return F.dropout(h @ h).tanh()

    x = x.detach().requires_grad_()
    out = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=reentrant)
    out.sum().backward()
    return out, x.grad


def _autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        out = F.scaled_dot_product_attention(*[(x @ x)[None, None]] * 3, is_causal=True)
    return out, *torch.autograd.grad(out.float().sin().sum(), x)


def _buffers(x):
    out, scratch = torch.empty(4, 4), torch.empty(0)
    torch.mul(x.detach(), 2, out=scratch)
    out.zero_()
    for row in range(4):
        out[row] = scratch[row] + out[row - 1]
    bits = out.view(torch.int16)
    bits[:, ::2] &= 0x0F0F
    return out.t_().unsqueeze_(0) * 1, bits + 0, scratch.resize_(2, 2) + 0


def _transformed(x):
    return torch.vmap(torch.func.grad(lambda row: row.softmax(0).log().sum() * row[0]))(x)


def _inference(x):
    with torch.inference_mode():
        return F.layer_norm(F.linear(x, x), [4]).add_(1)[x > 0]


def _recurrent(x):
    torch.manual_seed(1)
    out = nn.LSTM(4, 3, 2, dropout=0.5).double()(x.double())[0]  # No kernel fuses float64.
    return out, *torch.autograd.grad(out.sum(), x)


def _second_order(x):
    [slope] = torch.autograd.grad(F.gelu(x @ x).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


def _reentrant(x):
    return _checkpointed(x, reentrant=True)


KINDS = [_complex, _sparse, _checkpointed, _reentrant, _autocast, _buffers, _transformed]


@pytest.mark.parametrize("fn", [*KINDS, _inference, _recurrent, _second_order])
def test_all_kinds_of_pytorch(fn):
    import torch.utils.checkpoint  # noqa: F401

    assert_traces(fn, normal(4, 4, requires_grad=True), tolerance=3e-2 if fn is _autocast else 1e-4)


@pytest.mark.parametrize("chance", [0.0, 0.3])
def test_a_cards_attention_repeats_its_dropout_and_opens(on_the_cpu, chance):
    args = card.normal(2, 3, 7, 4), card.normal(2, 3, 9, 4), card.normal(2, 3, 9, 8)[..., :4]
    assert assert_traces(card.with_gradients(card.cudnn(chance, True)), *args)[1] == set()


def test_a_cards_lstm_cell_and_dropout_repeat_and_open(on_the_cpu):
    def fn(gates, cell):
        hidden = torch.ops.aten._thnn_fused_lstm_cell(gates, gates.cos(), cell)[0]
        return torch.native_dropout(hidden, 0.5, True)[:1]

    trace, shut = assert_traces(card.with_gradients(fn), card.normal(2, 12), card.normal(2, 3))
    assert shut == {"native_dropout"}  # Its mask, which is a plain draw.
    assert trace.opened(named(trace, "native_dropout")[0].id) is not None


def test_a_huge_sparse_matrix_is_never_made_dense():
    size = 1 << 21
    edges = torch.sparse_coo_tensor(
        [[0, 5], [1, 7]], [2.0, -1.0], (size, size), check_invariants=True
    )
    trace = traced(lambda x: (edges.to_sparse_csr() @ x).sqrt(), torch.ones(size, 1))
    [matrix] = named(trace, "_to_sparse_csr")
    assert (trace.stats()[matrix.id].zeros, trace.stats()[matrix.id].min) == (size**2 - 2, -1)
    assert math.isnan(trace.value(trace.graph.outputs[0]).element((5, 0)))
    with pytest.raises(gl.UnavailableError, match="too large to look at"):
        trace.value(matrix.id)


def test_a_nested_tensor_and_a_copy_that_would_not_wait():
    def fn(x):
        x = x.to("cpu", copy=True, non_blocking=True)
        return torch.nested.nested_tensor([x, x[:1]]).relu().to_padded_tensor(0.0)

    trace = traced(fn, torch.tensor([3.0, -1.0]))
    assert trace.value(trace.graph.outputs[0]).numpy().tolist() == [[3, 0], [3, 0]]


@pytest.mark.skipif(
    not hasattr(torch.utils._python_dispatch.TorchDispatchMode, "supports_higher_order_operators"),
    reason="this PyTorch runs no higher-order op under a dispatch mode",
)
def test_an_op_that_runs_a_graph_of_its_own_is_one_node():
    def fn(x):
        return torch.cond(x.sum() > 0, torch.log, torch.sqrt, (x,))

    trace = traced(fn, torch.tensor([3.0, -1.0]))
    assert [node.label for node in trace.graph if trace.health()[node.id] == "born"] == ["cond"]


class LogInNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.log(x.detach().numpy()))

    @staticmethod
    def backward(ctx, gradient):
        [x] = ctx.saved_tensors
        out = torch.empty_like(gradient)
        spare = torch.empty_like(gradient)
        np.divide(gradient.numpy(), x.detach().numpy(), out=as_a_kernel_sees(out))
        del spare
        return out


def as_a_kernel_sees(tensor):
    memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    return np.ctypeslib.as_array(memory)


def test_what_a_custom_function_computes_out_of_sight_is_kept_with_its_operands():
    def fn(x):
        y = LogInNumPy.apply(x * 2) + 1
        return y, *torch.autograd.grad(y.sum(), x)

    trace, shut = assert_traces(fn, torch.tensor([1.0, -2.0], requires_grad=True))
    assert shut == {"LogInNumPy", "LogInNumPyBackward"}
    [born] = (node for node in trace.graph if trace.health()[node.id] == "born")
    assert (born.label, [trace.graph[id].label for id in born.args]) == ("LogInNumPy", ["mul"])
    [back] = named(trace, "LogInNumPyBackward")
    assert back.phase == "backward" and born.args[0] in back.args
    assert trace.value(back.id).numpy().tolist() == [0.5, -0.25]


@pytest.mark.parametrize("then", [torch.sin, lambda y: y])
def test_a_nan_written_through_numpy_is_not_missed_or_blamed_on_the_next_op(then):
    def fn(x):
        y = x * 2
        y.numpy()[0] = math.nan
        return then(y)

    trace = traced(fn, torch.ones(2))
    [born] = (node for node in trace.graph if trace.health()[node.id] == "born")
    assert born.label == "a write outside PyTorch"
    assert trace.value(trace.graph.outputs[0]).stats().nan == 1


def test_a_value_that_does_not_repeat_is_refused():
    def fn(x):
        y = x * 2
        y.numpy()[0] = 100
        return y.exp2()

    trace = traced(fn, torch.ones(2))
    with pytest.raises(gl.UnavailableError, match="exp2 had other values"):
        trace.value(trace.graph.outputs[0])


def test_memory_that_nothing_wrote_is_kept_as_it_was_read():
    trace = traced(lambda x: torch.empty(1000) * x, torch.ones(1))
    assert named(trace, "empty")[0].attrs["unwritten"]
    assert "mul reads memory that nothing has written" in trace.doubts()[0]
    assert_repeats(trace)


def test_tensors_from_outside_that_share_memory():
    flat = torch.arange(6.0)
    left, right = flat[:4], flat[2:]

    def fn(x):
        early = right * x
        left.add_(x)
        return early, right * 1, flat * 1

    assert_traces(fn, torch.tensor(2.0))
    assert flat.tolist() == [2, 3, 4, 5, 4, 5]  # The plain run's write, and no other.


class Troubled(nn.Module):
    """Its third op meets `trouble`, after a NaN and a write to its state."""

    def __init__(self, trouble):
        super().__init__()
        self.first, self.second, self.trouble = nn.Linear(2, 2), nn.Linear(2, 2), trouble
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count += 1
        h = self.first(x.log())
        self.trouble()
        return self.second(h)


def test_when_memory_runs_out_the_evidence_ends_there():
    model = Troubled(lambda: torch.ones(1 << 60, dtype=torch.uint8))
    trace = traced(model, -torch.ones(2))
    assert "ends at ones, in the forward pass, where memory ran out." in trace.cut_short
    assert [node.label for node in trace.graph if trace.health()[node.id] == "born"] == ["log"]
    assert model.count == 0


def test_when_time_is_up_the_evidence_ends_there(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    model = Troubled(lambda: clock.insert(0, 11.0))
    trace = traced(model, -torch.ones(1, 2), seconds=10)
    assert "addmm in first, in the forward pass, where time was up after 10 s" in trace.cut_short
    assert model.count == 0


def test_time_can_be_up_within_the_backward_pass(monkeypatch):
    clock, weight = [0.0], nn.Parameter(torch.ones(2))
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def fn():
        root = (weight - 1).sqrt()
        root.register_hook(lambda _: clock.insert(0, 11.0))
        root.sin().sum().backward()

    assert "in the backward pass, where time was up" in traced(fn, seconds=10).cut_short
    assert weight.grad is None


def test_ctrl_c_leaves_the_model_as_it_was_and_no_mode_or_hook_behind():
    from graphloupe.frameworks.torch import compat

    model = Troubled(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        traced(model, torch.ones(2))
    assert model.count == 0
    assert not compat.dispatch_modes() and not nn.modules.module._global_forward_hooks


def test_a_weight_that_only_its_optimizer_holds_is_named_by_the_way_to_it():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(2))], 0.1)
    optimizer.param_groups[0]["params"][0].grad = torch.ones(2)
    trace = traced(lambda: optimizer.step())
    assert trace.titles == ["optimizer.param_groups[0]['params'][0]"]


@pytest.fixture
def waits(monkeypatch):
    """Treat the CPU as a card. The list gains an item whenever a tensor's numbers are read."""
    from graphloupe.frameworks.torch.monitor import copies
    from graphloupe.frameworks.torch.trace import backlog

    found = []
    for module in (backlog, copies):
        monkeypatch.setattr(module, "runs_ahead", lambda _: True)
    for name in ("tolist", "item", "__float__", "__int__", "__bool__"):

        def read(tensor, real=getattr(torch.Tensor, name)):  # noqa: B008
            found.append(tensor.shape)
            return real(tensor)

        monkeypatch.setattr(torch.Tensor, name, read)
    return found


@pytest.mark.parametrize("bad", [False, True])
def test_on_a_card_no_op_is_waited_for_and_the_statistics_are_the_same(waits, bad):
    def fn(x):
        x = x.log() if bad else x
        for _ in range(100):
            x = (x.t() @ x).sin_().expand(2, 4, 4)[1].masked_fill(x > 0.5, 0.0)
        return x

    trace = traced(fn, normal(4, 4).abs() + torch.eye(4) * -bad * 9)
    assert len(trace.graph.nodes) > 500 and len(waits) < 12
    assert trace.stats()[trace.graph.outputs[0]].finite != bad
    assert_repeats(trace)


def test_on_a_card_a_step_is_diagnosed_and_a_kernel_out_of_sight_is_not_missed(waits):
    def fn(x):
        y = x * 2
        as_a_kernel_sees(y)[0] = math.nan
        return y.sin()

    trace = traced(fn, torch.ones(2))
    [born] = (node for node in trace.graph if trace.health()[node.id] == "born")
    assert born.label == "a write outside PyTorch"

    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), eps=0, foreach=True)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(gl.NonFiniteError) as caught:
        gl.watch(training_step(model, optimizer))(BATCH[0] * torch.arange(4), BATCH[1])
    assert caught.value.diagnosis.origin.phase == "update"
    assert caught.value.diagnosis.fixes[0].verified
    assert_identical(model.state_dict(), before)


def test_on_a_card_the_waits_of_a_traced_step_do_not_grow_with_its_weights(waits):
    def count(depth):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))
        step = training_step(model, torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=True))
        step(*BATCH), waits.clear()
        traced(step, *BATCH)
        return len(waits)

    assert count(2) == count(20) < 10


def test_on_a_card_a_bad_value_whose_memory_was_freed_is_not_read(waits):
    def fn(x):
        x.log().untyped_storage().resize_(0)
        return x + 1

    trace = traced(fn, -torch.ones(64))
    assert trace.stats()[named(trace, "log")[0].id].nan
