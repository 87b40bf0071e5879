import inspect
import itertools

import pytest
import torch
from torch import nn

from apex import amp
from apex.contrib.sparsity import ASP, create_mask
from apex.optimizers import FusedAdam
from support.numerics import BF16, F16, F32, F64


@pytest.fixture(autouse=True)
def _fresh_asp(monkeypatch):
    monkeypatch.setattr(ASP, "_parameters", None)
    monkeypatch.setattr(ASP, "_has_optimizer", False)


def masked(model):
    return {key.replace("_mma_mask", "") for key in model.state_dict() if key.endswith("mask")}


def blocks(matrix):
    return matrix.unfold(0, 4, 4).unfold(1, 4, 4).reshape(-1, 4, 4)


@pytest.mark.parametrize("dtype", [F32, F16, BF16, F64])
@pytest.mark.parametrize("shape", [(8,), (5,), (3, 10), (2, 8, 3), (2, 4, 3, 3), (2, 7, 2, 1, 3)])
def test_a_mask_keeps_the_two_largest_of_every_four(real_device, shape, dtype):
    tensor = (torch.randperm(torch.Size(shape).numel()) - 20.25).view(shape).to(real_device, dtype)
    mask, axis = create_mask(tensor), min(1, len(shape) - 1)
    assert (mask.shape, mask.dtype) == (shape, dtype)
    for values, kept in zip(tensor.split(4, axis), mask.split(4, axis), strict=True):
        threshold = values.abs().topk(min(2, values.size(axis)), axis).values.amin(axis, True)
        assert kept.bool().equal(values.abs() >= threshold)


def test_ties_keep_exactly_two():
    assert create_mask(torch.zeros(2, 6)).tolist() == [[1, 1, 0, 0, 1, 1]] * 2


def test_the_best_block_pattern_has_the_largest_sum_of_all(real_device):
    matrix = torch.randn(32, 32, device=real_device)
    every = torch.tensor(list(itertools.product([0.0, 1.0], repeat=16))).view(-1, 4, 4)
    allowed = every[(every.sum(1).amax(1) <= 2) & (every.sum(2).amax(1) <= 2)].to(real_device)
    best = torch.einsum("bij,pij->bp", blocks(matrix.abs()), allowed).argmax(1)
    assert blocks(create_mask(matrix, "m4n2_2d_best")).equal(allowed[best])


def test_the_greedy_block_pattern_takes_the_largest_first(real_device):
    matrix = torch.randn(8, 12, device=real_device)
    for block, kept in zip(
        *map(blocks, (matrix, create_mask(matrix, "m4n2_2d_greedy"))), strict=True
    ):
        wanted = torch.zeros_like(block)
        for place in block.abs().flatten().argsort(descending=True).tolist():
            row, column = divmod(place, 4)
            wanted[row, column] = wanted[row].sum() < 2 and wanted[:, column].sum() < 2
        assert kept.equal(wanted)


@pytest.mark.parametrize("pattern", ["m4n2_2d_best", "m4n2_2d_greedy"])
def test_block_patterns_pad_and_serve_each_place_of_a_kernel(pattern):
    weight = torch.randn(6, 7, 2, 3)
    assert create_mask(weight, pattern)[..., 1, 2].equal(create_mask(weight[..., 1, 2], pattern))


class Tall(nn.Linear):
    pass


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(8, 16))


def test_which_weights_get_masks():
    layers = {
        "subclass": Tall(16, 8),
        "volume": nn.Conv3d(16, 8, 1),
        "attention": nn.MultiheadAttention(16, 2),
        "custom": Custom(),
        "odd": nn.Linear(8, 8, dtype=BF16),
        "frozen": nn.Linear(16, 8).requires_grad_(False),
        "banned": nn.Linear(16, 8),
    }
    model, whitelist = nn.ModuleDict(layers), [nn.Linear, nn.Conv3d, nn.MultiheadAttention]
    generator = torch.get_rng_state()
    assert ASP.already_init_asp_model() is False
    options = {"disallowed_layer_names": ["banned"], "custom_layer_dict": {Custom: ["table"]}}
    ASP().init_model_for_pruning(model, verbosity=0, whitelist=whitelist, **options)
    assert ASP.already_init_asp_model() is True
    assert masked(model) == {
        *("subclass.__weight", "volume.__weight", "custom.__table"),
        *("attention.__in_proj_weight", "attention.out_proj.__weight"),
    }
    assert not ASP.is_sparsity_enabled()
    ASP.compute_sparse_masks()
    assert ASP.is_sparsity_enabled()
    assert len(whitelist) == 3
    assert torch.get_rng_state().equal(generator)


def test_allowed_names_and_a_calculator_of_ones_own():
    model = nn.Sequential(nn.Linear(16, 8), nn.Linear(16, 8))
    positive = model[1].weight.detach().relu()
    ASP.init_model_for_pruning(model, lambda weight: weight > 0, allowed_layer_names=["1"])
    ASP.compute_sparse_masks()
    assert masked(model) == {"1.__weight"}
    assert model[1].weight.equal(positive)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [FusedAdam, torch.optim.AdamW])
def test_training_keeps_pruned_weights_at_zero_after_a_move(real_device, make):
    model = nn.Linear(16, 8)
    optimizer = make(model.parameters(), lr=0.1)
    signature = inspect.signature(optimizer.step)
    assert ASP.prune_trained_model(model, optimizer) is None
    assert inspect.signature(optimizer.step) == signature
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    before = model.to(real_device, F64).weight.detach().clone()
    model(torch.randn(4, 16).to(before)).sum().backward()
    optimizer.step()
    scheduler.step()
    assert (model.weight != before).equal(before != 0)
    assert not model.weight.grad[before == 0].any()


def test_restoring_and_recomputing_from_a_checkpoint(real_device, monkeypatch):
    model, other = (nn.Linear(16, 8, device=real_device) for _ in range(2))
    dense = model.weight.detach().clone()
    ASP.init_model_for_pruning(model, allow_recompute_mask=True)
    ASP.compute_sparse_masks()
    assert model.state_dict()["__weight_mma_pruned_p"].is_cpu

    monkeypatch.setattr(ASP, "_parameters", None)
    ASP.init_model_for_pruning(other, allow_recompute_mask=True)
    other.load_state_dict(model.state_dict())
    assert ASP.is_sparsity_enabled()
    ASP.compute_sparse_masks()
    assert other.weight.equal(model.weight)
    ASP.restore_pruned_weights()
    assert other.weight.equal(dense)
    assert not ASP.is_sparsity_enabled()
    assert not other.state_dict()["__weight_mma_pruned_p"].any()


def test_misuse_is_explained():
    optimizer = FusedAdam((model := nn.Linear(16, 8)).parameters())
    with pytest.raises(AssertionError, match="init_model_for_pruning first"):
        ASP.init_optimizer_for_pruning(optimizer)
    with pytest.raises(AssertionError, match="custom_layer_dict"):
        ASP.init_model_for_pruning(model, whitelist=[Custom])
    with pytest.raises(ValueError, match="'m4n3'; use one of m4n2_1d"):
        ASP.init_model_for_pruning(model, "m4n3")
    ASP.prune_trained_model(model, optimizer)
    for call, message in [
        (lambda: ASP.init_model_for_pruning(model), "a model already"),
        (lambda: ASP.init_optimizer_for_pruning(optimizer), "an optimizer already"),
        (ASP.compute_sparse_masks, "allow_recompute_mask"),
        (ASP.restore_pruned_weights, "allow_recompute_mask"),
    ]:
        with pytest.raises(AssertionError, match=message):
            call()


@pytest.mark.parametrize("amp_first", [False, True])
def test_amps_masters_are_masked_too(real_device, amp_first):
    model = nn.Linear(16, 8, bias=False, device=real_device)
    optimizer = FusedAdam(model.parameters(), lr=0.1)
    calls = [
        lambda: ASP.prune_trained_model(model, optimizer),
        lambda: amp.initialize(model, optimizer, opt_level="O2", loss_scale=4.0),
    ]
    for call in reversed(calls) if amp_first else calls:
        call()
    kept = model.weight != 0
    for _ in range(2):
        optimizer.zero_grad()
        with amp.scale_loss(model(torch.randn(4, 16).to(real_device)).sum(), optimizer) as loss:
            loss.backward()
        optimizer.step()
    (master,) = amp.master_params(optimizer)
    for tensor in model.weight, master, optimizer.state[master]["exp_avg"]:
        assert (tensor != 0).equal(kept)
    assert not master.equal(master.half().float())
