"""A monitor makes a bad call again faithfully, whatever the loop does between its modules."""

import gc
import weakref

import pytest

import graphloupe as gl
from tests.support.torch_calls import torch

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("error::graphloupe.MonitorWarning")


def diagnosis_of(step):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    nn.init.constant_(net[0].bias, -9)
    x, y = torch.rand(5, 3), torch.ones(5, dtype=torch.long)
    with gl.monitor(), pytest.raises(gl.NonFiniteError) as caught:
        step(net, x, y).backward()
    assert caught.value.diagnosis is not None, str(caught.value)
    return caught.value.diagnosis


def target_network(net, x, y):
    with torch.no_grad():
        reward = y.float()
        reward = (reward - reward.mean()) / reward.std()  # origin
        target = reward + sum(net(x + shift)[:, 0] for shift in range(20))
    return F.mse_loss(net(x)[:, 0], target)


def many_layers(net, x, y):
    z = x / (y - 1)[:, None]  # origin
    for layer in [nn.Linear(3, 3) for _ in range(20)]:
        x = layer(x)
    return net(x + z).sum()


def other_weights(net, x, y):
    weights = dict(net.named_parameters())
    inner = F.cross_entropy(torch.func.functional_call(net, weights, x), y)
    slopes = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
    for name, slope in zip(weights, slopes, strict=True):
        weights[name] = weights[name] - slope / slope.abs().sum()  # origin
    return F.cross_entropy(torch.func.functional_call(net, weights, x), y)


def attack(net, x, y):
    for _ in range(3):
        x.requires_grad = True
        [slope] = torch.autograd.grad(F.cross_entropy(net(x), y), x)
        x = (x + slope / slope.abs().sum()).detach()  # origin
    return F.cross_entropy(net(x), y)


def jacobian(net, x, y):
    rows = torch.func.vmap(torch.func.jacrev(net))(x).abs().sum(-1)
    return (1 / rows).sum()  # origin


@pytest.mark.parametrize("step", [target_network, many_layers, other_weights, attack, jacobian])
def test_the_line_of_birth_is_found(step):
    diagnosis = diagnosis_of(step)
    assert diagnosis.source.text.endswith("# origin") and "division-by-zero" in diagnosis.causes


def test_a_forgotten_computation_is_not_passed_off_as_data():
    def step(net, x, y):
        target = x[:, :2] / (y - 1)[:, None]
        for _ in range(4):  # An evaluation pass.
            net(torch.rand(5, 3))
        return F.mse_loss(net(x), target)

    assert any("The evidence ends at target" in note for note in diagnosis_of(step).notes)


@pytest.mark.parametrize("earlier_leaves", [0, 100])
def test_a_gradient_penalty_is_diagnosed(earlier_leaves):
    def step(critic, real, y):
        for _ in range(earlier_leaves):
            (real + 1).requires_grad_()
        fake = torch.rand_like(real)
        distance = critic(fake).mean() - critic(real).mean()
        between = real.lerp(fake, torch.rand(5, 1)).requires_grad_()
        [slope] = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.square().sum(1).sqrt() - 1).square().mean()  # origin
        return distance + penalty

    diagnosis = diagnosis_of(step)
    assert diagnosis.source.text.endswith("# origin") and diagnosis.fixes[0].verified


class Tempered(nn.Module):
    temperature = 1.0

    def __init__(self, net):
        super().__init__()
        self.net, self.temperature, self.calls, self.sum = net, 1.0, 0, None

    def forward(self, x):
        self.calls += 1
        y = self.net(x) / self.temperature  # origin
        self.sum = y if self.sum is None else self.sum + y
        return self.sum


def switched_back(net, x, y):
    model = Tempered(net)
    model.temperature = 0.0
    cold = model(x)
    model.temperature = 1.0
    return cold.sum()


def with_state(net, x, y):
    model = Tempered(net)
    model.temperature = 0.0
    return sum(model(x).sum() for _ in range(3))


def evaluation_mode(net, x, y):
    model = nn.Sequential(net, nn.BatchNorm1d(2)).eval()
    model[1].running_var.fill_(-50)
    target = model(x)  # origin
    model.train()
    return F.mse_loss(model(x), target)


class Graph:
    def __init__(self, features, degree):
        self.features, self.degree = features, degree


class Mixing(nn.Module):
    def forward(self, graph):
        graph.features = graph.features / graph.degree  # origin
        return graph.features.sum()


def in_an_object(net, x, y):
    return Mixing()(Graph(net(x), (y - 1)[:, None]))


@pytest.mark.parametrize("step", [switched_back, with_state, evaluation_mode, in_an_object])
def test_a_module_is_called_again_as_it_was(step):
    assert diagnosis_of(step).source.text.endswith("# origin")


def test_a_repeat_leaves_the_settings_as_the_loop_left_them():
    model = Tempered(nn.Identity())
    weight = torch.ones(2, requires_grad=True)
    with gl.monitor(), pytest.raises(gl.NonFiniteError, match="temperature"):
        model.temperature = 0.0
        loss = model(weight).sum()
        model.temperature = 3.0
        loss.backward()
    assert (model.temperature, model.calls) == (3.0, 1)


def test_an_activation_in_a_closure_is_owned_up_to():
    class Solver(nn.Module):
        def forward(self, slope, y):
            return slope(y).sqrt().sum()

    net = nn.Linear(2, 2)
    with gl.monitor(), pytest.raises(gl.NonFiniteError) as caught:
        gain = net(torch.ones(2)).exp()
        Solver()(lambda y: gain * y, -torch.ones(2)).backward()
    assert caught.value.diagnosis is None
    assert "net.weight.grad" in str(caught.value) and "through a closure" in str(caught.value)


def test_an_object_that_is_unchanged_keeps_its_identity():
    first = Graph(torch.ones(1), "first")

    class Tasks(nn.Module):
        def forward(self, z, task):
            if task is first:
                return (z - 9).sqrt().sum()  # origin
            return (z - 9).log().sum()

    assert diagnosis_of(lambda net, x, y: Tasks()(net(x), first)).source.text.endswith("# origin")


def test_what_a_module_does_only_once_is_not_done_again():
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.is_centred, self.shift = None, False, nn.Parameter(torch.zeros(2))

        def forward(self, x):
            self.head = self.head or nn.Linear(2, 1)
            if not self.is_centred:
                self.shift.data.sub_(x)
                self.is_centred = True
            return self.head(x + self.shift)

    model = Lazy()
    with gl.monitor(), pytest.raises(gl.NonFiniteError):
        loss = (model(torch.ones(2)) - 9).log().sum()
        head = model.head
        loss.backward()
    assert model.head is head and model.shift.tolist() == [-1, -1]


class Remembering(nn.Linear):
    def forward(self, x, cache):
        cache.features = torch.cat([cache.features[-2:], x])
        cache.degree = super().forward(x).mean()
        return cache.degree


def entropies(net, cache):
    while True:
        x = torch.rand(2, 3)
        policy = torch.distributions.Normal(net(x, Graph(x, 1)), 1.0)
        entropy = policy.entropy().mean()
        (policy.log_prob(x).mean() + 0 * entropy.item()).backward()
        yield x


def decoding(net, cache):
    x = torch.ones(2, 3)
    while True:
        with torch.no_grad():
            x = x + net(x, cache)
        yield cache.features


def evaluating(net, cache):
    while True:
        net(x := torch.rand(2, 3), cache)
        cache.features = cache.features.detach()
        yield x


@pytest.mark.parametrize("loop", [entropies, decoding, evaluating])
def test_neither_batches_nor_caches_pile_up(loop):
    with gl.monitor():
        turns = loop(Remembering(3, 1), Graph(torch.ones(2, 3), 1))
        held = [weakref.ref(next(turns)) for _ in range(80)]
        gc.collect()
        assert sum(each() is not None for each in held) <= 8


def test_a_functions_own_copy_of_its_variables_is_left_alone():
    def train(rate=0.1):
        options = locals()
        torch.distributions.Normal(nn.Linear(1, 1)(torch.ones(1)), 1.0).cdf(
            torch.ones(1)
        ).backward()
        return options

    with gl.monitor():
        assert train() == {"rate": 0.1}


@pytest.mark.parametrize("change", [0, 5])
def test_a_repeat_with_another_loss_is_owned_up_to(change):
    def step(net, x, y):
        teacher = nn.Linear(3, 2).requires_grad_(False)
        loss = (net(x) * 0).sqrt().sum() + teacher(x).square().sum()
        teacher.bias += change
        return loss

    assert any("may not be the fault" in note for note in diagnosis_of(step).notes) == bool(change)
