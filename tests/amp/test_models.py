import copy
import dataclasses
import inspect
import pickle
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch import nn

from apex import amp
from support.numerics import F16, F32, F64
from support.precision import assert_same, backward, initialize, network, train

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    tensor: torch.Tensor
    label: str = "x"


class Batch:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, dtype):
        return Batch(self.tensor.to(dtype))


class Attributes(dict):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.__dict__ = self


class Dotted(dict):
    __getattr__ = dict.get


class Echo(nn.Module):
    def forward(self, value, *, other=None):
        self.saw = value, other
        return value


CONTAINERS = {
    "list": (lambda t: [1, [t]], lambda c: c[1][0]),
    "namedtuple": (lambda t: Pair(t, 2), lambda c: c.first),
    "ordered": (lambda t: OrderedDict(a=t), lambda c: c["a"]),
    "default": (lambda t: defaultdict(list, a=t), lambda c: c["a"]),
    "attributes": (lambda t: Attributes(a=t), lambda c: c.a),
    "dotted": (lambda t: Dotted(a=t), lambda c: c.a),
    "user dict": (lambda t: UserDict(a=t), lambda c: c["a"]),
    "read-only": (lambda t: MappingProxyType({"a": t}), lambda c: c["a"]),
    "deque": (lambda t: deque([t], 3), lambda c: c[0]),
    "dataclass": (Record, lambda c: c.tensor),
    "own to": (Batch, lambda c: c.tensor),
    "torch result": (lambda t: t.max(0), lambda c: c.values),
    "packed": (lambda t: nn.utils.rnn.pack_sequence([t]), lambda c: c.data),
}


@pytest.mark.parametrize(("pack", "unpack"), CONTAINERS.values(), ids=CONTAINERS)
def test_forward_casts_inside_containers_and_keeps_their_types(pack, unpack):
    model = amp.initialize(Echo(), opt_level="O2")
    given = pack(torch.ones(2, dtype=F64))
    returned = model(given, other=given)
    for container, dtype in (given, F64), (model.saw[0], F16), (model.saw[1], F16), (returned, F32):
        assert type(container) is type(given)
        assert unpack(container).dtype is dtype


@pytest.mark.parametrize(
    "value", [range(3), "text", np.ones(2), torch.arange(2), iter([1]), {"cache": []}, Batch]
)
def test_forward_passes_other_values_through_as_they_are(value):
    assert amp.initialize(Echo(), opt_level="O2")(value) is value


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_outputs_take_the_dtype_asked_for_also_through_forward_itself(level):
    model = amp.initialize(network(), opt_level=level, cast_model_outputs=F64)
    assert model.forward(torch.ones(2, 8)).dtype is F64


def replica_of(model):
    replica = model._replicate_for_data_parallel()  # as `nn.parallel.replicate` makes them
    replica.weight, replica.bias = model.weight.detach().clone(), model.bias.detach().clone()
    return replica


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), replica_of]
)
def test_copies_run_their_own_weights(level, clone):
    model, _ = initialize(nn.Linear(8, 2), level)
    x = torch.ones(1, 8)
    twin, before = clone(model), model(x)
    twin.weight.data.zero_()
    assert_same(twin(x)[0], twin.bias.to(before.dtype))
    assert_same(model(x), before)


def test_a_deep_copy_saves_and_loads_without_touching_the_original():
    model, _ = initialize(network(), lr=0.1)
    twin, before = copy.deepcopy(model), model.state_dict()
    twin.load_state_dict(network().state_dict())
    assert twin.state_dict()["0.weight"].dtype is F32
    assert_same(model.state_dict(), before)


def test_forward_still_shows_its_signature():
    model = amp.initialize(Echo(), opt_level="O2")
    assert list(inspect.signature(model.forward).parameters) == ["value", "other"]


def test_a_second_call_replaces_the_casts_of_the_first():
    model = amp.initialize(Echo(), opt_level="O3")
    model = amp.initialize(model, opt_level="O0")
    assert_same(model(torch.tensor(0.1)), torch.tensor(0.1))


def test_every_state_dict_is_float32_and_other_entries_pass():
    class WithExtra(nn.Linear):
        def get_extra_state(self):
            return {"note": 1}

    model, _ = initialize(nn.Sequential(WithExtra(2, 2), nn.BatchNorm1d(2)), "O3")
    state = model.state_dict()
    assert state.pop("0._extra_state") == {"note": 1}
    assert {tensor.dtype for tensor in state.values()} == {F32, torch.int64}
    assert model[1].state_dict()["running_var"].dtype is F32
    assert model.state_dict(keep_vars=True)["0.weight"] is model[0].weight


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_train(real_device, level, kind):
    model, optimizer = initialize(kind(4, 8).to(real_device), level, loss_scale=8)
    before = model.weight_hh_l0.detach().clone()
    backward(model(torch.randn(5, 2, 4, device=real_device))[0].float().sum(), optimizer)
    optimizer.step()
    assert model.weight_hh_l0.isfinite().all() and not torch.equal(model.weight_hh_l0, before)


MIXED = {
    "addmv": lambda a, b: torch.addmv(b[0], a, b[1], alpha=2),
    "addr": lambda a, b: torch.addr(a, b[0], b[1]),
    "bilinear": lambda a, b: torch.bilinear(a, b, b.expand(2, 3, 3), None),
    "cross": lambda a, b: torch.cross(a, b, dim=1),
    "dot": lambda a, b: a[0].dot(b[0]),
    "einsum": lambda a, b: torch.einsum("ij,jk", a, b),
    "index_put": lambda a, b: a.index_put((torch.arange(2),), b[:2]),
    "multi_dot": lambda a, b: torch.linalg.multi_dot([a, b, b]),
    "mv": lambda a, b: a.mv(b[0]),
    "scatter_add": lambda a, b: a.scatter_add(0, torch.zeros_like(a).long(), b),
    "tensordot": lambda a, b: torch.tensordot(a, b),
    "vdot": lambda a, b: a[0].vdot(b[0]),
}


@pytest.mark.parametrize("name", MIXED)
def test_o1_lets_operators_mix_dtypes(real_device, name):
    a, b = (torch.randint(4, (3, 3), device=real_device).float().requires_grad_() for _ in range(2))
    expected = MIXED[name](a, b)
    initialize(network(real_device), "O1")
    got = MIXED[name](a.half(), b)
    assert torch.equal(got.float(), expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), b)[0] for y in (got, expected)))


def test_loading_by_assignment_keeps_the_models_dtype():
    model = amp.initialize(nn.Linear(4, 4), opt_level="O2", verbosity=0)
    saved = nn.Linear(4, 4).state_dict()
    model.load_state_dict(saved, assign=True)
    assert torch.equal(model.weight, saved["weight"].half())
    assert model(torch.ones(4)).isfinite().all() and saved["weight"].dtype is F32


@pytest.mark.parametrize("remembered", [False, True])
def test_loading_by_assignment_refuses_before_it_replaces_anything(remembered):
    def build():
        return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))

    model, _ = initialize(build(), "O2")
    params, saved = list(model.parameters()), build().state_dict()
    if remembered:
        build().load_state_dict(saved, assign=True)
    with pytest.raises(RuntimeError, match=r"assign=True would replace '1\.weight'"):
        model.load_state_dict(saved, assign=not remembered)
    model.load_state_dict(saved)
    assert list(map(id, model.parameters())) == list(map(id, params))
    assert torch.equal(model[2].weight, saved["2.weight"].half())


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_model_compiles_into_one_graph(real_device, level):
    model, optimizer = initialize(network(real_device), level, lr=0.1)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    train(compiled, optimizer, range(2))
    x = torch.randn(12, 8, device=real_device)
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-2, atol=1e-2)
    torch.compiler.reset()


def test_a_whole_step_may_be_compiled():
    original, results = network(), []
    for wrap in (lambda step: step), torch.compile(backend="eager"):
        # A power of two, since Dynamo rounds the product in SGD's fused multiply-add.
        model, optimizer = initialize(copy.deepcopy(original), lr=0.125, loss_scale=8)

        @wrap
        def step(x, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            backward(model(x).square().mean(), optimizer)
            optimizer.step()

        for _ in range(2):
            step(torch.eye(8))
        results.append(model.state_dict())
    assert_same(*results)
    torch.compiler.reset()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.torchscript
def test_torchscript_works_before_and_after(level):
    x = torch.ones(2, 8)
    scripted = amp.initialize(torch.jit.script(nn.Linear(8, 2)), opt_level=level)
    model = amp.initialize(nn.Linear(8, 2), opt_level=level)
    assert scripted(x).dtype is model(x).dtype
    assert_same(torch.jit.trace(model, x, check_trace=False)(x), model(x))
    if level == "O1":
        torch.testing.assert_close(torch.jit.script(model)(x).half(), model(x), rtol=0, atol=1e-2)
