"""`SyncBatchNorm` in one process."""

import copy
import pickle

import pytest
import torch
from torch import nn

from apex.parallel import SyncBatchNorm, convert_syncbn_model, sync_batchnorm
from apex.parallel.optimized_sync_batchnorm_kernel import SyncBatchnormFunction
from support.channels import EPS, batch_norm_oracle, by_channel, check, leaves, parameters
from support.numerics import F32, F64, assert_matches


def assert_states_match(layer, reference):
    for (name, got), (key, want) in zip(
        layer.state_dict().items(), reference.state_dict().items(), strict=True
    ):
        assert name == key
        assert_matches(got, want, F32)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_trains_and_evaluates_as_torchs_does(device, options):
    layer = SyncBatchNorm(5, **options).to(device)
    reference = nn.BatchNorm1d(5, **options).to(device, F64)
    for training, shape in (True, (4, 5, 3)), (True, (6, 5)), (False, (4, 5, 3)), (False, (6, 5)):
        check(layer.train(training), reference.train(training), [torch.randn(shape).to(device) + 1])
    assert_states_match(layer, reference)
    for got, want in zip(layer.parameters(), reference.parameters(), strict=True):
        assert_matches(got.grad, want.grad)


@pytest.mark.parametrize("training", [True, False])
def test_channel_last_with_residual_and_relu(device, training):
    layer = SyncBatchNorm(5, channel_last=True, fuse_relu=True).to(device).train(training)
    reference = nn.BatchNorm2d(5).to(device, F64).train(training)
    x, z = torch.randn(2, 5, 3, 4, 4, device=device).movedim(1, -1)
    for tensors in [x.contiguous(), z], [x, z.contiguous()]:
        check(layer, lambda x, z: reference(x.movedim(-1, 1)).movedim(1, -1) + z, tensors, True)
    assert_states_match(layer, reference)


def test_the_plain_module_is_the_same_layer(real_device):
    layer, reference = sync_batchnorm.SyncBatchNorm(5), nn.BatchNorm1d(5, dtype=F64)
    check(layer.to(real_device), reference.to(real_device), [torch.randn(4, 5).to(real_device)])
    assert_states_match(layer, reference)


def test_a_rejected_input_leaves_the_state_alone():
    layer = SyncBatchNorm(5)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(torch.ones(1, 5))
    assert_states_match(layer, SyncBatchNorm(5))
    assert layer.eval()(torch.ones(1, 5)).shape == (1, 5)


def test_output_may_be_changed_in_place(device):
    layer, x = SyncBatchNorm(5, channel_last=True).to(device), torch.randn(6, 5, device=device)
    check(lambda x: layer(x).relu_(), lambda x: batch_norm_oracle(x, None, None, None), [x], True)


def test_function(device):
    x, z = torch.randn(4, 5, 3, 2, device=device).unbind(-1)
    mean, var = torch.zeros(2, 5, device=device)

    def function(x, z, weight, bias, *options):
        return SyncBatchnormFunction.apply(x, z, weight, bias, mean, var, EPS, *options)

    def frozen(x, z, weight, bias):
        return nn.functional.batch_norm(x, mean.double(), var.double(), weight, bias) + z

    tensors = [x, z, *parameters(5, device, F32)]
    check(function, batch_norm_oracle, tensors)
    check(lambda *tensors: function(*tensors, False, 0.5, None, False, True), frozen, tensors, True)
    assert_matches(var, by_channel(x).var(1))


def test_function_has_second_derivatives():
    def function(*tensors):
        return SyncBatchnormFunction.apply(*tensors, None, None, EPS)

    tensors = leaves([*torch.randn(3, 2, 2).unbind(-1), *parameters(2, "cpu", F32)], F64)
    assert torch.autograd.gradgradcheck(function, tensors)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_compiles_to_one_graph(real_device, momentum):
    layer = SyncBatchNorm(5, momentum=momentum, fuse_relu=True).to(real_device)
    reference = nn.BatchNorm1d(5, momentum=momentum).to(real_device, F64)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    check(compiled, lambda x, z: reference(x) + z, torch.randn(2, 4, 5, 3).to(real_device), True)
    assert_states_match(layer, reference)


@pytest.mark.gpu
@pytest.mark.parametrize("momentum", [0.1, None])
def test_replays_in_a_cuda_graph(kernel_device, momentum):
    layer = SyncBatchNorm(5, momentum=momentum).cuda()
    reference = nn.BatchNorm1d(5, momentum=momentum).to("cuda", F64)
    x, grad = leaves(torch.randn(2, 4, 5, 3, device="cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (dx,) = torch.autograd.grad(layer(x), x, grad)
    for _ in range(2):
        (wide,) = leaves([x.detach().normal_()], F64)
        graph.replay()
        assert_matches(dx, torch.autograd.grad(reference(wide), wide, grad.double())[0])
    assert_states_match(layer, reference)


def test_copies_and_pickles():
    layer = SyncBatchNorm(5, channel_last=True, fuse_relu=True)
    x = torch.randn(4, 3, 5)
    layer(x)
    for twin in copy.deepcopy(layer.eval()), pickle.loads(pickle.dumps(layer)):
        assert twin(x).equal(layer(x))
        assert twin.running_mean is not layer.running_mean


def test_conversion_keeps_parameters_buffers_and_flags():
    frozen = nn.BatchNorm2d(3, eps=0.5, momentum=None).requires_grad_(False).eval()
    bare = nn.BatchNorm2d(3, affine=False, track_running_stats=False)
    layers = frozen, nn.InstanceNorm2d(3), nn.Sequential(bare, nn.BatchNorm2d(3)), frozen
    model, x = nn.Sequential(*layers), torch.randn(4, 3, 2, 2)
    before, expected = model.state_dict(keep_vars=True), model(x)

    assert convert_syncbn_model(model) is model
    assert all(type(layer) is SyncBatchNorm for layer in (model[0], *model[2]))
    assert model[1] is layers[1]
    assert model[3] is model[0]
    assert (model[0].training, model[0].momentum, model[2][1].training) == (False, None, True)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    torch.testing.assert_close(model(x), expected)


def test_converting_again_keeps_the_fused_options():
    layer = convert_syncbn_model(SyncBatchNorm(3, channel_last=True, fuse_relu=True), "group")
    assert (layer.process_group, layer.channel_last, layer.fuse_relu) == ("group", True, True)
    assert convert_syncbn_model(nn.SyncBatchNorm(3), channel_last=True).channel_last


def test_conversion_names_what_it_cannot_keep():
    class BatchNormAct(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.warns(UserWarning, match="BatchNormAct has a `forward` of its own"):
        convert_syncbn_model(BatchNormAct(3))
    with pytest.raises(ValueError, match="Run the model once"):
        convert_syncbn_model(nn.LazyBatchNorm2d())


def test_function_compiles_to_one_graph(real_device):
    x = torch.randn(4, 5, 3, device=real_device)
    mean, var = (torch.zeros(5, device=real_device) for _ in range(2))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(x, weight, bias):
        return SyncBatchnormFunction.apply(x, None, weight, bias, mean, var, EPS)

    tensors = [x, *parameters(5, real_device, F32)]
    check(function, lambda x, weight, bias: batch_norm_oracle(x, None, weight, bias), tensors)
    assert_matches(var, by_channel(x).var(1))
