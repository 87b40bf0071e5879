import copy
import gc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp
from support.numerics import BF16, F16, F32, F64
from support.precision import Sum, assert_same, backward, initialize, network, values


def product_dtype(device="cpu"):
    ones = torch.ones(2, 2, device=device)
    return (ones @ ones).dtype


def forked_loader(collate):
    return torch.utils.data.DataLoader(
        [0], num_workers=1, multiprocessing_context="fork", collate_fn=collate
    )


def test_casts_cover_the_process_but_not_backward_or_step(real_device):
    model, optimizer = initialize(Sum().to(real_device), "O1")
    seen = {"outside": product_dtype(real_device)}
    model.weight.register_hook(lambda _: seen.update(backward=product_dtype(real_device)))
    optimizer.register_step_pre_hook(lambda *_: seen.update(step=product_dtype(real_device)))
    backward(model(1), optimizer)
    optimizer.step()
    seen["after"] = product_dtype(real_device)
    assert seen == {"outside": F16, "backward": F32, "step": F32, "after": F16}


@pytest.mark.gpu
def test_the_cpu_is_left_alone_if_no_model_lives_there():
    initialize(Sum().cuda(), "O1")
    assert product_dtype("cpu") is F32


def test_a_model_casts_in_other_threads_and_inside_the_block(real_device):
    model, optimizer = initialize(nn.Linear(2, 2).to(real_device), "O1")
    x = torch.ones(1, 2, device=real_device)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(model, x).result().dtype is F16
        assert pool.submit(product_dtype, real_device).result() is F32
    with amp.scale_loss(model(x).sum(), optimizer):
        assert model(x).dtype is F16


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_data_loader_does_not_cast():
    gc.collect()  # other tests' CUDA garbage would abort the worker
    initialize(Sum(), "O1")
    assert list(forked_loader(lambda _: product_dtype())) == [F32]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_data_loader_does_not_free_a_discarded_runs_cuda_objects(real_device):
    def survives_collection(_):
        gc.collect()
        return readback() is not None

    gc.collect()
    gc.disable()
    try:
        model, optimizer = initialize(Sum().to(real_device))
        backward(model(0.25), optimizer)
        readback = weakref.ref(amp._amp_state.loss_scalers[0]._readback)
        amp._amp_state.reset()
        del model, optimizer
        assert list(forked_loader(survives_collection)) == [True]
    finally:
        gc.enable()
    assert not survives_collection(None)


def test_a_weight_used_twice_gets_both_gradients_and_is_never_stale(real_device):
    model, optimizer = initialize(nn.Linear(1, 1, bias=False).to(real_device), "O1", loss_scale=4)
    x = torch.ones(1, 1, device=real_device)
    for weight in 2, 3:
        model.weight.data.fill_(weight)
        assert model(model(x)) == weight**2
    backward(model(model(x)).sum(), optimizer)
    assert values([model.weight.grad]) == {6}


def test_float64_and_mixed_arithmetic_are_left_to_torch(real_device):
    initialize(Sum().to(real_device), "O1")
    wide, half = (torch.ones(2, 2, dtype=dtype, device=real_device) for dtype in (F64, F16))
    assert {(wide @ wide).dtype, wide.sum().dtype, wide.cpu().dtype, (wide + half).dtype} == {F64}
    alias = half
    half += wide.float()
    assert half is alias and values([half]) == {2}


def test_binary_cross_entropy_takes_float32_and_refuses_float16(real_device):
    p = torch.tensor([0.2, 0.7], device=real_device, requires_grad=True)
    target = torch.tensor([0.0, 1.0], device=real_device)
    expected = F.binary_cross_entropy(p, target, target + 1, reduction="sum")
    initialize(Sum().to(real_device), "O1")
    got = nn.BCELoss(target + 1, reduction="sum")(p, target)
    assert_same([got, torch.autograd.grad(got, p)], [expected, torch.autograd.grad(expected, p)])
    with pytest.raises(NotImplementedError, match="with_logits"):
        F.binary_cross_entropy(p.half(), target)
    with amp.disable_casts():
        assert F.binary_cross_entropy(p.half(), target.half()).dtype is F16
    amp.init(allow_banned=True)
    assert F.binary_cross_entropy(p.half(), target).dtype is F32


@pytest.mark.parametrize("level", [None, "O0", "O1", "O2"])
def test_disable_casts_nests_and_survives_exceptions(level):
    model = initialize(nn.Linear(2, 2), level)[0] if level else nn.Linear(2, 2)
    with pytest.raises(KeyError), amp.disable_casts():
        with amp.disable_casts():
            pass
        assert (product_dtype(), model(torch.ones(1, 2)).dtype) == (F32, F32)
        raise KeyError
    assert product_dtype() is (F16 if level == "O1" else F32)


def test_a_model_respects_the_scripts_own_autocast_block():
    model, _ = initialize(nn.Linear(2, 2), "O1")
    with torch.autocast("cpu", enabled=False):
        assert model(torch.ones(1, 2)).dtype is F32


def test_a_later_level_ends_the_casts_except_in_the_o1_model():
    first, _ = initialize(nn.Linear(2, 2), "O1")
    second, _ = initialize(nn.Linear(2, 2), "O0")
    x = torch.randn(9, 2)
    assert product_dtype() is F32
    assert_same(first(x), first(x).half().float())
    assert_same(second(x), F.linear(x, second.weight, second.bias))


def dtypes(first, others, *, last):
    return [tensor.dtype for tensor in (first, *others, last)]


@pytest.mark.parametrize("half", [F16, BF16])
def test_decorators_act_only_under_o1(real_device, half):
    wrappers = amp.half_function, amp.float_function, amp.promote_function
    to_half, to_float, promoted = (wrap(dtypes) for wrap in wrappers)
    low, full, wide, whole = (
        torch.ones(1, dtype=dtype, device=real_device) for dtype in (half, F32, F64, torch.int64)
    )
    assert to_half(full, [low], last=full) == [F32, half, F32]
    initialize(Sum().to(real_device), "O1", half_dtype=half)
    assert to_half(full, [wide, whole], last=full) == [half, F64, torch.int64, half]
    assert to_float(low, [low], last=low) == [F32] * 3
    assert promoted(low, [low], last=full) == [F32] * 3
    assert promoted(low, [low], last=low) == [half] * 3
    assert amp.float_function(torch.dot)(low, low).dtype is F32
    with amp.disable_casts():
        assert to_half(full, [], last=full) == [F32] * 2


def test_registration_waits_for_o1_and_then_applies_at_once():
    ops, original = types.SimpleNamespace(same=lambda x: x), torch.sigmoid
    amp.register_float_function(torch, "sigmoid")
    assert torch.sigmoid is original
    initialize(Sum(), "O1")
    assert torch.sigmoid(torch.ones(1).half()).dtype is F32
    amp.register_promote_function(ops, "same")
    amp.register_half_function(ops, "same")
    assert ops.same(torch.ones(1)).dtype is F16
    with pytest.raises(ValueError, match="torch has no function named 'sigmoidd'"):
        amp.register_float_function(torch, "sigmoidd")
    amp._amp_state.handle._deactivate()
    assert torch.sigmoid is original and product_dtype() is F32


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.torchscript
def test_a_registered_torch_function_can_still_be_scripted():
    def gate(x):
        return torch.sigmoid(x)

    amp.register_float_function(torch, "sigmoid")
    initialize(Sum(), "O1")
    assert torch.jit.script(gate)(torch.zeros(1)) == 0.5


def test_torchscript_forgets_a_withdrawn_wrapper():
    builtins = dict(torch.jit._builtins._get_builtin_table())
    amp.register_float_function(torch, "sigmoid")
    initialize(Sum(), "O1")
    amp._amp_state.reset()
    gc.collect()
    assert torch.jit._builtins._get_builtin_table().keys() <= builtins.keys()


def test_the_old_init_turns_casts_on_and_its_handle_cannot_scale():
    device, loss = "cuda" if torch.cuda.is_available() else "cpu", torch.ones(())
    idle = amp.init(enabled=False, verbose=False)
    with idle.scale_loss(loss, None) as scaled:
        assert scaled is loss and not idle.is_active() and product_dtype(device) is F32
    handle = amp.init()
    assert handle.is_active() and product_dtype(device) is F16
    with pytest.raises(RuntimeError, match=r"amp\.initialize"):
        handle.scale_loss(loss, None)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_repeats_the_forward_in_the_same_precision(real_device, level, reentrant):
    model, optimizer = initialize(network(real_device), level, loss_scale=64)
    square = amp.float_function(lambda y: y @ y.T)

    def block(x):
        y = model(x)
        with amp.disable_casts():
            z = model(x)
        return square(y).mean() + z.mean()

    x, grads = torch.randn(6, 8, device=real_device, requires_grad=True), []
    for run in block, lambda x: checkpoint(block, x, use_reentrant=reentrant):
        optimizer.zero_grad()
        backward(run(x), optimizer)
        grads.append([param.grad.clone() for param in amp.master_params(optimizer)])
    assert_same(*grads)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_gradient_penalty_through_batch_norm_follows_float32(real_device, level):
    def penalised(model):
        out = model(x).float().square().mean()
        (slope,) = torch.autograd.grad(out, x, create_graph=True)
        return out + slope.square().sum()

    plain, x = network(real_device), torch.randn(12, 8, device=real_device, requires_grad=True)
    model = copy.deepcopy(plain)
    penalised(plain).backward()
    model, optimizer = initialize(model, level, loss_scale=128)
    backward(penalised(model), optimizer)
    for got, want in zip(amp.master_params(optimizer), plain.parameters(), strict=True):
        torch.testing.assert_close(got.grad, want.grad, rtol=2e-2, atol=2e-3)


def test_decorators_and_disable_casts_hold_under_compile(real_device):
    square = amp.float_function(lambda y: y @ y)

    def run(x):
        with amp.disable_casts():
            plain = model(x)
        return plain, model(x), square(model(x))

    model, _ = initialize(nn.Linear(2, 2).to(real_device), "O1")
    x = torch.randn(2, 2, device=real_device)
    assert_same(torch.compile(run, backend="eager")(x), run(x))
    torch.compiler.reset()
