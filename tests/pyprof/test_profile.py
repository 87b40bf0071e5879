import pkgutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from apex import amp, pyprof
from apex.contrib.clip_grad import clip_grad_norm_
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.optimizers import FusedAdam
from apexjit.ops import norm
from apexjit.profiling import hints, limits
from apexjit.runtime import forced_backend


class LlamaRMSNorm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


@pytest.fixture
def every_hint(monkeypatch):
    """So that no test depends on how long an operator takes."""
    monkeypatch.setattr(hints, "_WORTH_A_HINT", 0)


def training_step(model, optimizer, loss, clip, device):
    x, labels = torch.randn(16, 32, device=device), torch.arange(16, device=device)

    def step():
        optimizer.zero_grad()
        loss(model(x), labels).sum().backward()
        clip(model.parameters(), 1.0)
        optimizer.step()

    return step


def named(report):
    return {hint.replacement.rpartition(".")[2] for hint in report.hints} - {"amp"}


def test_a_step_in_plain_torch(real_device, every_hint):
    model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), LlamaRMSNorm()).to(real_device)
    optimizer = torch.optim.AdamW(model.parameters())
    step = training_step(model, optimizer, F.cross_entropy, nn.utils.clip_grad_norm_, real_device)
    report = pyprof.profile(step)

    assert report.device == real_device
    rows = {(row.direction, row.module, row.op): row for row in report.rows}
    for key in ("fprop", "Linear", "addmm"), ("bprop", "Linear", "mm"):
        assert (rows[key].calls, rows[key].flops) == (1, 2 * 16 * 32 * 64)
        assert rows[key].of_limit > 0
    assert rows["bprop", "LayerNorm", "native_layer_norm_backward"].bound == "memory"
    seconds = [row.seconds for row in report.rows]
    assert seconds == sorted(seconds, reverse=True)
    layers = {"FusedLayerNorm", "FusedRMSNorm", "SoftmaxCrossEntropyLoss"}
    assert named(report) == {*layers, "FusedAdam", "clip_grad_norm_"}

    line = next(line for line in report.table(None).splitlines() if " addmm " in line)
    assert line.split()[2:8] == ["1", "fprop", "Linear", "addmm", "65.5k", "14.6k"]
    assert f"\n{len(report.rows) - 2} more take " in report.table(2)
    assert "apex.optimizers.FusedAdam" in str(report)


def test_the_same_step_in_apex_gets_no_hint(real_device, every_hint):
    model = nn.Sequential(nn.Linear(32, 64), FusedLayerNorm(64), FusedRMSNorm(64)).to(real_device)
    optimizer, loss = FusedAdam(model.parameters()), SoftmaxCrossEntropyLoss.apply
    report = pyprof.profile(training_step(model, optimizer, loss, clip_grad_norm_, real_device))
    assert named(report) == set()
    ours = {"multi_tensor_l2norm", "multi_tensor_adam"}
    assert ours <= {row.op for row in report.rows if row.bytes}


def test_every_hint_names_something_that_exists():
    for hint in filter(None, hints._HINTS.values()):
        assert callable(pkgutil.resolve_name(hint.replacement))


def test_training_goes_as_it_would_have(real_device):
    def train(run):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), FusedLayerNorm(8)).to(real_device)
        options = {"opt_level": "O1", "half_dtype": torch.bfloat16, "verbosity": 0}
        model, optimizer = amp.initialize(model, FusedAdam(model.parameters()), **options)

        def step():
            optimizer.zero_grad()
            loss = model(torch.randn(4, 8, device=real_device))[:, 0].sum()
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
            optimizer.step()

        run(step)
        step()
        amp._amp_state.reset()
        return list(model.parameters())

    limits.flops_per_second.cache_clear()
    profiled = train(lambda step: pyprof.profile(step, warmup=1))
    assert all(map(torch.equal, profiled, train(lambda step: [step() for _ in range(3)])))


def test_a_compiled_model_keeps_its_graphs():
    from torch._dynamo.testing import CompileCounter

    class Broken(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            torch._dynamo.graph_break()
            return x.relu()

    def compiled(run):
        torch._dynamo.reset()
        counter, x = CompileCounter(), torch.ones(2, 4)
        model = torch.compile(nn.Sequential(Broken(4, 8), Broken(8, 2)), backend=counter)
        run(lambda: model(x))
        return counter.frame_count, counter.op_count

    assert compiled(pyprof.profile) == compiled(lambda step: step()) > (1, 1)


def test_wrong_calls_leave_nothing_behind():
    original = norm.forward
    with pytest.raises(TypeError, match="Pass a function that takes one step, not a Tensor"):
        pyprof.profile(torch.ones(1))
    with pytest.raises(RuntimeError, match="The step ran no operator"):
        pyprof.profile(lambda: None)
    with pytest.raises(ZeroDivisionError):
        pyprof.profile(lambda counts=[0, 1]: 1 / counts.pop(), warmup=0)
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="already running"):
        pyprof.profile(lambda: torch.ones(1))
    assert norm.forward is original
    assert not torch.autograd._profiler_enabled()


@pytest.mark.gpu
def test_kernels_launched_through_the_driver_find_their_operators(parsed):
    model = nn.Sequential(nn.Linear(512, 512), FusedLayerNorm(512)).to("cuda", torch.bfloat16)
    optimizer, x = FusedAdam(model.parameters()), torch.randn(512, 512).to("cuda", torch.bfloat16)

    def step():
        with torch.cuda.nvtx.range("layer:block"):
            y = model(x)
        y.backward(x)
        optimizer.step()

    with forced_backend("triton"):
        step()  # so that the launches are replayed
        records = parsed(step)
    found = {(r["op"][0], r["kShortName"]): r for r in records}
    forward, backward = found["norm_forward", "_forward"], found["norm_backward", "_backward"]
    for record in forward, backward:
        assert (record["layer"], record["mod"]) == (["block"], ["apex.FusedLayerNorm"])
        assert min(record["kDuration"], *record["grid"], *record["block"]) > 0
    assert (forward["dir"], backward["dir"]) == ("fprop", "bprop")
    assert forward["seqId"] == backward["seqId"] != []
    assert found["multi_tensor_adam", "adam"]["mod"] == ["FusedAdam"]
    products = [r for r in records if r["op"] in (["addmm"], ["mm"])]
    assert sum(r["flops"] for r in products) == 2 * 2 * 512**3
    assert any(r["tc"] for r in products), [r["kLongName"] for r in products]


@pytest.mark.gpu
def test_a_cuda_graph_is_listed_by_kernel():
    x, graph = torch.ones(1024, device="cuda").neg_(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.neg_()
    report = pyprof.profile(graph.replay)
    assert report.device.type == "cuda"
    assert any("elementwise_kernel" in row.op and row.flops is None for row in report.rows)
