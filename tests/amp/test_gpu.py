import copy
import warnings
from functools import partial

import pytest
import torch

from apex import amp
from apex.optimizers import FusedAdam
from support.precision import INF, Sum, assert_same, backward, initialize, network, scale

CAPTURABLE = partial(FusedAdam, capturable=True)


def step(model, optimizer, batch, blow_up=1.0, **options):
    optimizer.zero_grad()
    loss = model(batch).float().square().mean()
    backward(loss * blow_up, optimizer, **options)
    torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
    optimizer.step()
    return loss


@pytest.mark.gpu
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    ("optimizer", "loss_scale", "waits"),
    [(FusedAdam, "dynamic", 1), (FusedAdam, 128, 0), (CAPTURABLE, "dynamic", 0)],
)
def test_a_step_waits_for_the_gpu_at_most_once(monkeypatch, level, optimizer, loss_scale, waits):
    model, optimizer = initialize(network("cuda"), level, optimizer, 0.01, loss_scale=loss_scale)
    batch, events = torch.randn(12, 8, device="cuda"), []
    for _ in range(3):
        step(model, optimizer, batch)
    wait = torch.cuda.Event.synchronize  # which torch's debug mode does not see
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda e: events.append(wait(e)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    try:
        backward(model(batch).float().mean(), optimizer, delay_unscale=True)
        backward(model(batch).float().mean(), optimizer)
        assert not events
        optimizer.step()
        step(model, optimizer, batch, INF)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(events) == 2 * waits


@pytest.mark.gpu
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_captured_step_equals_an_ordinary_one(level):
    original, results, calls = network("cuda"), [], []
    for captured in False, True:
        model, optimizer = initialize(copy.deepcopy(original), level, CAPTURABLE, lr=0.01)
        amp._amp_state.loss_scalers[0]._scale_seq_len = 4

        def run(batch, blow_up, model=model, optimizer=optimizer):
            calls.append(None)
            return step(model, optimizer, batch, blow_up)

        run = amp.capture(run, optimizer, warmup=2) if captured else run
        calls.clear()
        torch.manual_seed(1)
        trace = []
        for i in range(20):
            optimizer.param_groups[0]["lr"] = 0.01 / (1 + i)
            if i == 9:
                model[0].weight.data.mul_(0.5)
            if i == 13:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            batch = torch.randn(5 if i == 7 else 12, 8, device="cuda")
            loss = run(batch, blow_up=torch.tensor(INF if i in (5, 6) else 1.0, device="cuda"))
            trace.append((loss.detach(), scale()))
        results.append((trace, model.state_dict(), optimizer.state_dict()["state"]))
    assert_same(*results)
    assert len(calls) <= 9, "two recordings with their warm-ups, and the short batch"


def test_a_recording_tells_apart_arguments_in_another_order_and_refuses_arrays():
    _, optimizer = initialize(Sum(), optimizer=CAPTURABLE)
    conditions, x = amp.capture(print, optimizer)._conditions, torch.ones(2)
    assert conditions([{"a": x, "b": x}]) == conditions([{"a": x + 1, "b": x}])
    assert conditions([{"a": x, "b": x}]) != conditions([{"b": x, "a": x}])
    with pytest.raises(TypeError, match=r"ndarray.*as_tensor"):
        conditions([x.numpy()])


def test_capture_refuses_an_optimizer_that_needs_the_host():
    _, optimizer = initialize(Sum(), optimizer=FusedAdam)
    with pytest.raises(RuntimeError, match="capturable=True"):
        amp.capture(print, optimizer)


def test_capture_runs_a_cpu_step_as_it_is():
    model, optimizer = initialize(network(), optimizer=CAPTURABLE, lr=0.01, loss_scale=8)
    run, batch = amp.capture(partial(step, model, optimizer), optimizer), torch.randn(12, 8)
    losses = [run(batch).item() for _ in range(6)]
    assert losses == sorted(set(losses), reverse=True)
