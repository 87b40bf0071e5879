import warnings

import pytest
import torch

from apexjit.ops import lists
from apexjit.ops.norm import normalize
from apexjit.runtime import KernelError, backend, diagnose, forced_backend
from apexjit.runtime.backend import FallbackWarning, Route
from support.numerics import assert_matches

kernel = pytest.importorskip("apexjit.runtime.kernel")


def refuse(*args, **kwargs):
    raise OSError("the cache is read-only")


@pytest.fixture
def fresh(monkeypatch):
    """A process that has not looked at its GPU, launched a kernel or warned yet."""
    from apexjit.kernels import lists as list_kernels

    monkeypatch.setattr(backend, "_routes", {})
    monkeypatch.setattr(backend, "_warned", set())
    monkeypatch.setattr(list_kernels.scale, "_variants", {})
    monkeypatch.setattr(list_kernels.scale, "_refused", {})
    with forced_backend("auto"):
        yield


def doubled():
    tensor = torch.ones(8, device="cuda")
    lists.scale([tensor], [tensor], 2)
    return tensor.tolist()


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="'cuda'; use one of auto"), forced_backend("cuda"):
        pass


def test_a_refused_kernel_warns_once_and_lets_the_twin_run(fresh):
    with pytest.warns(FallbackWarning, match="no ptxas.*apexjit doctor") as caught:
        for _ in range(2):
            with backend.fallback:
                raise KernelError("no ptxas")
    assert len(caught) == 1
    with pytest.raises(KernelError, match="no ptxas"), forced_backend("triton"), backend.fallback:
        raise KernelError("no ptxas")
    with pytest.raises(ZeroDivisionError), backend.fallback:
        raise ZeroDivisionError


def test_an_old_gpu_is_named(fresh, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 1))
    report = diagnose(0)
    assert report["path"] == "torch"
    assert "compute capability 6.1" in report["reason"]


@pytest.mark.gpu
def test_kernels_launch_directly(fresh):
    assert backend.route(0) == Route("direct")


@pytest.mark.gpu
@pytest.mark.compiler
def test_tritons_own_launch_stands_in_for_ours(fresh, monkeypatch):
    monkeypatch.setattr(kernel, "compile_kernel", refuse)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        assert doubled() == [2] * 8
    assert diagnose(0)["path"] == "triton"


@pytest.mark.gpu
def test_the_twin_stands_in_for_both_launches(fresh, monkeypatch):
    monkeypatch.setattr(kernel, "compile_kernel", refuse)
    monkeypatch.setattr(kernel.Kernel, "launch_through_triton", refuse)
    with pytest.warns(FallbackWarning, match="read-only") as caught:
        assert doubled() == doubled() == [2] * 8
        x = torch.randn(3, 8, device="cuda", requires_grad=True)
        y = normalize(x, (8,), None, None, 1e-5, lean=True)
    assert len(caught) == 1
    assert_matches(y, torch.layer_norm(x.double(), (8,)))
    with pytest.raises(KernelError, match="read-only"), forced_backend("triton"):
        doubled()


@pytest.mark.gpu
def test_the_twin_stands_in_for_one_kernel(fresh, monkeypatch):
    assert backend.route(0).path == "direct"
    monkeypatch.setattr(kernel, "compile_kernel", refuse)
    with pytest.warns(FallbackWarning, match="kernel scale cannot be built"):
        assert doubled() == [2] * 8


@pytest.mark.gpu
def test_the_first_use_may_come_in_a_graph_capture(fresh):
    tensor = torch.ones(8, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        lists.scale([tensor], [tensor], 2)
    graph.replay()
    assert tensor.tolist() == [2] * 8


@pytest.mark.gpu
def test_new_row_counts_and_factors_compile_nothing(kernel_device, monkeypatch):
    def run(rows):
        x = torch.ones(rows, 96, device=kernel_device, requires_grad=True)
        normalize(x, (96,), x[0], None, 1 / rows).sum().backward()
        lists.scale([x.grad], [x.grad], rows)

    run(7)
    monkeypatch.setattr(kernel, "compile_kernel", refuse)
    for rows in 1, 2, 16, 1000, 70_000:
        run(rows)  # with kernels forced, a refusal raises
