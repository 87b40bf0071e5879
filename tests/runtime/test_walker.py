import gc
import threading
import weakref

import pytest
import torch

from apexjit.ops import lists
from apexjit.runtime import batches
from apexjit.runtime.operands import operands
from apexjit.runtime.plan import plan_for
from apexjit.runtime.tables import current_queue
from support.numerics import F16, F32


def test_a_tensor_changed_behind_the_same_object_is_noticed(device):
    source = torch.arange(16.0, device=device).view(4, 4)
    target = torch.zeros(4, 4, device=device)
    for changed in (target, target.t(), target.view(F16)[:, :4], torch.zeros_like(target)):
        target.data = changed.zero_()
        lists.scale([source], [target], 2)
        assert target.float().equal(source * 2)


def test_unequal_shapes_pair_up_by_place_in_memory(device):
    source, target = torch.arange(6.0, device=device), torch.zeros(3, 2, device=device).t()
    lists.scale([source], [target], 1)
    assert target.t().flatten().equal(source)


def test_a_tensor_listed_twice_is_updated_twice(device):
    tensor = torch.ones(8, device=device)
    lists.scale([tensor, tensor], [tensor, tensor], 3)
    assert tensor.tolist() == [9] * 8


@pytest.mark.parametrize(("whole_vectors", "expected"), [(64, [False]), (2**20, [True, False])])
def test_only_many_elements_get_a_vectorized_launch_of_their_own(whole_vectors, expected):
    tensors = [torch.empty(whole_vectors), torch.empty(7)]
    (group,) = plan_for(operands([tensors]), writes=()).groups
    launches = group.launches(current_queue(group.device), frozenset())
    assert [launch.vectorized for launch in launches] == expected
    assert sorted(p for launch in launches for p in launch.positions) == [0, 1]


def test_updates_are_invisible_to_autograd(device):
    parameter = torch.nn.Parameter(torch.ones(8, device=device))
    lists.scale([parameter], [parameter], 2)
    assert (parameter.tolist(), parameter._version, parameter.grad_fn) == ([2] * 8, 0, None)


def test_a_twin_takes_long_tensors_in_pieces(monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_FOR_A_THREAD", 4)
    memory = torch.arange(301.0)
    sources = [memory[1:].view(20, 15).t(), torch.ones(3), torch.ones(0), torch.full((999,), 2.0)]
    targets = [torch.nn.Parameter(torch.empty_like(source, dtype=F16)) for source in sources]
    lists.scale(sources, targets, 2)
    assert all(t.equal(2 * s) and not t._version for s, t in zip(sources, targets, strict=True))
    assert lists.squared_norms(sources).tolist() == [memory.square().sum(), 3, 0, 3996]
    assert lists.max_norms(sources).tolist() == [300, 1, 0, 2]


@pytest.mark.gpu
def test_lists_that_are_seen_once_hold_no_table_of_chunks():
    memory = torch.ones(2**27, dtype=F16, device="cuda")
    before = torch.cuda.memory_allocated()
    for shorter_by in range(8, 168, 8):
        lists.scale(tensors := [memory[:-shorter_by]], tensors, 1)
    assert torch.cuda.memory_allocated() - before < 100_000


def test_no_tensor_is_kept_alive(device):
    tensor = torch.ones(8, device=device)
    lists.scale([tensor], [tensor], 2)
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t[:3], "as many elements"),
        (lambda t: t.long(), "dtype torch.int64"),
        (lambda t: t.to_sparse(), "to_dense"),
        (lambda t: t[:1].expand(8), "expanded"),
        (lambda t: t.to("meta"), "share a device"),
        (lambda t: None, "NoneType"),
    ],
)
def test_a_bad_entry_is_refused_before_anything_is_written(device, spoil, message):
    sources = [torch.ones(8, dtype=dtype, device=device) for dtype in (F16, F32)]
    targets = [torch.zeros(8, device=device), spoil(torch.zeros(8, device=device))]
    with pytest.raises(RuntimeError, match=message):
        lists.scale(sources, targets, 2)
    assert not targets[0].any()


def test_bad_lists_and_scalars_are_refused(device):
    tensor = torch.ones(8, device=device)
    with pytest.raises(RuntimeError, match=r"lengths \[2, 1\]"):
        lists.scale([tensor, tensor], [tensor], 2)
    with pytest.raises(RuntimeError, match="one-element"):
        lists.scale([tensor], [tensor], tensor)


def test_inside_a_compiled_function(real_device):
    @torch.compile(backend="eager")
    def double_then_add(x):
        lists.scale([x], [x], 2)
        return x + 1

    assert double_then_add(torch.ones(3, device=real_device)).tolist() == [3] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("flag_device", ["cpu", "cuda"])
def test_one_list_may_span_devices(flag_device):
    tensors = [torch.full((4,), 2.0, device=device) for device in ("cuda", "cpu")]
    lists.scale(tensors, tensors, torch.tensor(1.5, device=flag_device))
    assert lists.norms(tensors)[1].tolist() == [6, 6]
    for tensor in tensors:
        tensor[0] = float("inf")
        lists.norms(tensors, found_inf=(flag := torch.zeros(1, device=flag_device)))
        assert flag.item() == 1
        tensor[0] = 0


@pytest.mark.gpu
def test_a_graph_replays_after_other_lists_have_come_and_gone():
    source, target = torch.ones(5000, device="cuda"), torch.zeros(5000, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.ones(1000, device="cuda")  # a temporary, whose memory the graph reuses
        lists.scale([source], [target], 2)
        total, _ = lists.norms([target])
    others = [torch.ones(8, device="cuda") for _ in range(5000)]
    for other in others:
        lists.scale([other], [other], 2)
    for value in (3, 4):
        source.fill_(value)
        graph.replay()
        assert total.item() == pytest.approx(2 * value * 5000**0.5)


@pytest.mark.gpu
def test_launches_follow_the_current_stream_from_any_thread_and_never_wait():
    tensor, stream = torch.zeros(4096, device="cuda"), torch.cuda.Stream()
    lists.scale([tensor], [tensor], 2)
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            lists.scale([tensor.fill_(1)], [tensor], 2)

    torch.cuda.set_sync_debug_mode("error")
    try:
        (thread := threading.Thread(target=work)).start()
        thread.join()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert tensor.eq(2).all()
