import subprocess
import sys
import types
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.cuda import nvtx
from torch.utils.checkpoint import checkpoint

from apex import pyprof
from apexjit.ops import norm
from apexjit.profiling.markers import LIST_OPERATORS, mark_everything
from apexjit.runtime.walker import ListOp

SCRIPT = """
import sys, torch, apex
apex.pyprof.nvtx.init()
apex.pyprof.nvtx.init()
model, x = torch.nn.Linear(4, 2), torch.ones(3, 4)
with torch.profiler.profile(record_shapes=True) as profiler:
    torch.cuda.nvtx.range_push("layer:head")
    model(x)
    torch.cuda.nvtx.range_pop()
profiler.export_chrome_trace(sys.argv[1])
assert [event.name for event in profiler.events()].count("layer:head") == 1
"""


def only(records, op):
    return [record for record in records if record["op"] == [op]]


def test_a_script_and_both_commands(tmp_path):
    def python(*args, **options):
        return subprocess.check_output([sys.executable, *args], text=True, **options)

    trace = tmp_path / "trace.json.gz"
    assert "torch's profiler" in python("-c", SCRIPT, trace)
    lines = python("-m", "apex.pyprof.parse", trace)
    assert lines.count("in_features=4") == 1
    table = python("-m", "apex.pyprof.prof", "-c", "idx,layer,mod,op,flops", input=lines)
    assert table == "Idx Layer Module Op FLOPs\n1 head Linear addmm 48\n"


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_takes_its_layer_and_module_from_forward(parsed, real_device, reentrant):
    first, second = nn.Linear(8, 16, device=real_device), nn.Bilinear(16, 16, 4, device=real_device)
    model, x = nn.Sequential(first, nn.Tanh()), torch.ones(4, 8, device=real_device)

    def step():
        with nvtx.range("layer:body"), torch.profiler.record_function("layer:first"):
            leaf = x.detach().requires_grad_()
            y = (
                model(leaf)
                if reentrant is None
                else checkpoint(model, leaf, use_reentrant=reentrant)
            )
        with nvtx.range("layer:second"):
            y = second(y, y)
        with nvtx.range("layer:elsewhere"):
            y.sum().backward()

    records = parsed(step)
    forward, backward = only(records, "tanh")[0], only(records, "tanh_backward")[0]
    assert (forward["dir"], backward["dir"]) == ("fprop", "bprop")
    assert forward["layer"] == backward["layer"] == ["body", "first"]
    assert forward["mod"] == backward["mod"] == ["Tanh"]
    assert reentrant or forward["seqId"] == backward["seqId"] != []
    products = {(*r["layer"], *r["mod"]) for r in only(records, "mm") + only(records, "bmm")}
    assert products == {("body", "first", "Linear"), ("second", "Bilinear")}


def test_with_stack_gives_the_users_function(parsed):
    layer, x = nn.Linear(4, 4), torch.ones(2, 4)

    def step():
        layer(x)

    (record,) = only(parsed(step, with_stack=True), "addmm")
    assert record["trace"][-1].endswith(f"test_markers.py:{step.__code__.co_firstlineno}")
    assert record["mod"] == ["Linear"]


def test_names_that_would_break_the_profilers_json(parsed):
    class Odd(nn.ReLU):
        def extra_repr(self):
            return 'mode="a\\b"\n(é)'

    (record,) = only(parsed(nvtx.range('layer:"{{x}}"\tß%41')(lambda: Odd()(torch.eye(2)))), "relu")
    assert record["layer"] == ['"{x}"\tß%41']
    assert record["reprMarkers"] == [repr({"mod": "Odd", "strRepr": Odd().extra_repr()})]


def test_an_exception_leaves_no_range_open(parsed):
    layer, x = nn.Linear(3, 3), torch.ones(2, 4)
    owner = types.SimpleNamespace(run=layer)
    pyprof.nvtx.wrap(owner, "run")

    def step():
        with pytest.raises(RuntimeError), nvtx.range("layer:failed"):
            owner.run(x)
        x.neg()

    (record,) = only(parsed(step), "neg")
    assert (record["layer"], record["mod"]) == ([], ["aten"])


def test_wrap_keeps_each_kind_of_method_and_reads_no_value(parsed):
    class Tools:
        def method(self, x, scale):
            return x * scale

        @staticmethod
        def static(x, scale):
            return x * scale

        @classmethod
        def of_class(cls, x, scale):
            return x * scale

    names, x, scale = ["method", "static", "of_class"], torch.ones(3), torch.tensor(2.0)
    for name in names * 2:
        pyprof.nvtx.wrap(Tools, name)
    results = []
    records = parsed(lambda: results.extend(getattr(Tools(), n)(x, scale=scale) for n in names))
    assert torch.stack(results).eq(2).all()
    assert [r["op"][0] for r in records] == [op for name in names for op in (name, "mul")]
    assert {r["mod"][0] for r in records} == {"Tools"}
    assert "'shape': (3,), 'dtype': 'float32'" in records[0]["marker"][0]


def test_wrap_refuses_what_is_no_function():
    with pytest.raises(TypeError, match="pi is a float"):
        pyprof.nvtx.wrap(torch, "pi")


def test_marks_are_removed_by_whoever_made_them():
    def state():
        hooks = list(nn.modules.module._global_forward_pre_hooks.values())
        return norm.forward, ListOp._run, nvtx.range_push, hooks

    before = state()
    with mark_everything():
        marked = state()
        with mark_everything():
            assert state() == marked != before
        assert state() == marked
    assert state() == before


def test_every_list_operator_has_a_name():
    root = Path(norm.__file__).parent
    for path in root.rglob("[!_]*.py"):
        import_module(".".join(path.relative_to(root.parents[1]).with_suffix("").parts))
    modules = [module for name, module in sys.modules.items() if name.startswith("apexjit.")]
    found = {value for m in modules for value in vars(m).values() if isinstance(value, ListOp)}
    assert found == set(LIST_OPERATORS)
