"""Replays on the CPU, where a stand-in for a loaded kernel copies bytes."""

import ctypes

import pytest
import torch

from apexjit.runtime import driver, replay


class Copy:
    layout = "PPq"

    def direct_stream(self):
        return 0 if driver._staging.log is None else None

    def send(self, stream, grid, values):
        ctypes.memmove(*values)

    def launch(self, grid, values):
        self.send(0, grid, values)
        if driver._staging.log is not None:
            driver._staging.log.append((self, grid, values))


def copy_into(target, source):
    Copy().launch((1,), [target.data_ptr(), source.data_ptr(), source.nbytes])
    return target, None


@pytest.fixture(autouse=True)
def _cpu_as_gpu(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: -1, raising=False)
    monkeypatch.setattr(replay._guards, "_empty_strided_cuda", replay._guards._empty_strided_cpu)


def counted(body):
    calls = []

    @replay.replayed
    def function(*args):
        calls.append(args)
        return body(*args)

    return function, calls


def test_python_stops_running_once_a_call_has_been_recorded():
    clone, calls = counted(lambda x, _: copy_into(torch.empty_like(x), x.contiguous()))
    inputs = [torch.randn(4, 4) for _ in range(5)]
    results = [clone(x, "option") for x in inputs]
    assert all(
        y.equal(x) and absent is None for x, (y, absent) in zip(inputs, results, strict=True)
    )
    assert len(calls) == 2


def test_misaligned_inputs_get_a_recording_of_their_own():
    clone, calls = counted(lambda x: copy_into(torch.empty_like(x), x))
    for offset in [0, 1] * 4:
        x = torch.randn(17)[offset:][:16]
        assert clone(x)[0].equal(x)
    assert len(calls) == 4


def test_scratch_tensors_do_not_overlap():
    def swap(x, y):
        first, second = (copy_into(torch.empty_like(t), t)[0] for t in (x, y))
        return tuple(copy_into(torch.empty_like(t), t)[0] for t in (second, first))

    function, calls = counted(swap)
    for _ in range(4):
        x, y = torch.randn(129), torch.randn(3, 200)
        assert all(map(torch.equal, function(x, y), (y, x)))
    assert len(calls) == 2


def test_a_recording_includes_that_of_a_function_that_it_calls():
    inner, _ = counted(lambda x: copy_into(torch.empty_like(x), x))
    outer, calls = counted(lambda x: copy_into(torch.empty_like(x), inner(x)[0]))
    for _ in range(4):
        assert outer(x := torch.randn(8))[0].equal(x)
    assert len(calls) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y, n: (x, y[:2], n),
        lambda x, y, n: (x, y.double(), n),
        lambda x, y, n: (x, y.t(), n),
        lambda x, y, n: (x, torch.ones(17)[1:].view(4, 4), n),
        lambda x, y, n: (x, None, n),
        lambda x, y, n: (x, x, n),
        lambda x, y, n: (x, y, n + 1),
        lambda x, y, n: (x, y, float(n)),
    ],
)
def test_any_other_call_runs_the_function(change):
    clone, calls = counted(lambda x, y, n: copy_into(torch.empty_like(x), x))
    arguments = torch.ones(4, 4), torch.ones(4, 4), 1
    for _ in range(3):
        clone(*arguments)
    clone(*change(*arguments))
    assert len(calls) == 3


@pytest.mark.parametrize(
    "body",
    [
        lambda x: copy_into(x.new_empty(4, 4), x.t().contiguous()),
        lambda x: copy_into(x.new_empty(5, 4).zero_(), x),
        lambda x: copy_into(x.new_empty(4), x[1]),
        lambda x: (copy_into(torch.empty_like(x), x)[0].view(-1),),
        lambda x: copy_into(x.new_empty(4, 4), x.add_(x.sum().item())),
    ],
)
def test_a_call_that_does_more_than_allocate_and_launch_is_never_replayed(body):
    function, calls = counted(body)
    for _ in range(4):
        x = torch.randn(4, 4)
        assert function(x.clone())[0].equal(body(x)[0])
    assert len(calls) == 4


def test_a_call_that_also_launches_through_triton_is_never_replayed():
    pytest.importorskip("triton")
    from apexjit.runtime.kernel import Kernel

    kernel = Kernel.__new__(Kernel)
    kernel._jit = {(1,): lambda y, **options: ctypes.memset(y.data_ptr(), 0, 4)}

    def body(x):
        y, _ = copy_into(torch.empty_like(x), x)
        kernel.launch_through_triton((1,), [y], {})
        return (y,)

    function, _ = counted(body)
    assert [function(torch.ones(2))[0].tolist() for _ in range(4)] == [[0, 1]] * 4
