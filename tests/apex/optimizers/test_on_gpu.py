"""CUDA graphs, host syncs, memory and huge tensors."""

import copy
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD
from apexjit.runtime.kernel import Kernel
from support.numerics import BF16, F16, F32
from support.optimizers import (
    MAKERS,
    all_params,
    assert_same,
    give_grads,
    parameters,
    snapshot,
    train,
    values,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:GradScaler is going to stop passing itself"),
]

LEAN = {"state_dtype": BF16, "stochastic_rounding": True}
ALL = MAKERS | {
    "adam-lean": partial(FusedAdam, lr=0.05, capturable=True, max_grad_norm=1.0, **LEAN),
}


@contextmanager
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", ["adam-capturable", "adam-lean", "lamb-mixed", "sgd", "adagrad"])
def test_a_graph_replays_rightly_after_an_eager_step_with_other_gradients(name):
    graphed, eager = (train(ALL[name](parameters("cuda", BF16)), [0]) for _ in range(2))
    graphed.param_groups[0]["lr"] = 0.125  # which a capture has to make a tensor again
    eager.param_groups[0]["lr"] = torch.tensor(0.125, device="cuda") if eager.capturable else 0.125
    static = [param.grad for param in all_params(graphed)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for step in range(1, 6):
        if graphed.capturable:
            graphed.param_groups[0]["lr"].mul_(0.5)
            eager.param_groups[0]["lr"] *= 0.5
        if step % 2:
            torch._foreach_copy_(static, values(step, "cuda", BF16))
            graph.replay()
        else:
            train(graphed, [step])
        assert_same(snapshot(graphed), snapshot(train(eager, [step])))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("name", "steps", "message"), [("adam", 1, "capturable=True"), ("sgd", 0, "one step before")]
)
def test_a_capture_that_would_replay_wrongly_is_refused(name, steps, message):
    optimizer = train(ALL[name](params := parameters("cuda")), range(steps))
    give_grads(params, 0)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=message):
        optimizer.step()


@pytest.mark.parametrize("name", ALL)
def test_a_step_neither_waits_nor_compiles_nor_needs_a_large_temporary(name, monkeypatch):
    params = parameters("cuda", BF16, [(2048, 2048), (7,)])
    optimizer = train(ALL[name](params), range(2))
    if not optimizer.capturable:
        optimizer.param_groups[0] |= {"lr": 1, "step": 15}
    give_grads(params, 2)
    monkeypatch.setattr(Kernel, "load", lambda *_: pytest.fail("a kernel was compiled"))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with no_syncs():
        optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < params[0].nbytes / 100


@pytest.mark.parametrize("name", ["adam-capturable", "lamb-mixed"])
def test_a_grad_scaler_and_clipping_do_not_wait(name):
    optimizer, scaler = train(ALL[name](params := parameters("cuda")), [0]), torch.amp.GradScaler()
    scaler.scale(torch.ones((), device="cuda"))
    clip_grad_norm_(params, 1.0)
    with no_syncs():
        clip_grad_norm_(params, 0.5)
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.param_groups[0]["step"].item() == 2


@pytest.mark.parametrize("name", ALL)
def test_a_model_may_span_devices_or_move_after_its_optimizer_is_made(name):
    on_cpu = train(ALL[name](parameters("cpu")), range(2))
    optimizer = ALL[name](params := parameters("cpu"))
    for param in params[:2]:
        param.data = param.data.cuda()
    train(copied := copy.deepcopy(train(optimizer, [0])), [1])
    torch.testing.assert_close(
        [p.cpu() for p in all_params(copied)], all_params(on_cpu), rtol=1e-3, atol=1e-3
    )


def huge(dtype):
    param = torch.ones(2**31 + 4096, dtype=dtype, device="cuda")
    param.grad = torch.zeros_like(param)
    param.grad[-1] = 2
    return param


@pytest.mark.parametrize(
    ("make", "dtype", "last"),
    [
        (FusedAdam, F16, 0.75),
        (partial(FusedAdam, **LEAN), BF16, 0.75),
        (partial(FusedSGD, momentum=0.9), F16, 0.5),
        (FusedAdagrad, F16, 0.75),
        (partial(FusedNovoGrad, init_zero=True), F16, 0.75),
        (partial(FusedLAMB, weight_decay=0, use_nvlamb=True), F16, 1 - 0.25 * 2**15.5),
    ],
)
def test_a_step_over_two_billion_elements(make, dtype, last):
    make([param := huge(dtype)], lr=0.25).step()
    assert param[-1].item() == pytest.approx(last, rel=1e-2)
    assert [extreme.item() for extreme in param[:-1].aminmax()] == [1, 1]
    del param
    torch.cuda.empty_cache()


def test_clipping_over_two_billion_elements():
    param = huge(F32)
    assert clip_grad_norm_(param, 0.5).item() == 2
    assert param.grad[-1].item() == pytest.approx(0.5)
    del param
    torch.cuda.empty_cache()
