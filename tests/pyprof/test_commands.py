"""`parse` and `prof` on a GPU trace that is written here, laid out as Kineto writes one."""

import ast
import csv
import gzip
import json
import sqlite3
from contextlib import closing

import pytest
import torch
from click.testing import CliRunner

from apex.pyprof.parse.parse import main as parse
from apex.pyprof.prof.prof import main as prof
from apexjit.profiling import limits
from apexjit.profiling.calls import calls_in
from apexjit.profiling.columns import COLUMNS
from apexjit.profiling.hints import hints_for
from apexjit.profiling.rows import rows_of
from apexjit.profiling.trace import read_trace

MAIN, AUTOGRAD = 100, 101
GEMM = "sm90_xmma_gemm_f16f16_f16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1_kernel"
PLAIN_GEMM = "sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize128x128x8_ffma_aligna4_kernel"
POINTWISE = (
    "void at::native::(anonymous namespace)::vectorized_elementwise_kernel<4, at::native::"
    "gelu(at::TensorIteratorBase&)::{lambda()#1}, std::array<char*, 2ul> >(int, std::array<char*>)"
)


def span(category, name, start, duration, tid=MAIN, **args):
    place = {"pid": MAIN, "tid": tid, "ts": start, "dur": duration}
    return {"ph": "X", "cat": category, "name": name, **place, "args": args}


def operator(name, start, duration, *shapes, dtype="c10::Half", tid=MAIN, sequence=None):
    args = {"External id": start, "Input Dims": shapes, "Input type": [dtype] * len(shapes)}
    args |= {"Sequence number": sequence} if sequence else {}
    return span("cpu_op", name, start, duration, tid, **args)


def kernel(name, correlation, duration, external=None, category="kernel"):
    args = {"device": 1, "stream": 7, "correlation": correlation}
    args |= {"grid": [4, 2, 1], "block": [128, 1, 1]} if category == "kernel" else {}
    args |= {"External id": external} if external else {}
    return span(category, name, 1000 + 10 * correlation, duration, 7, **args) | {"pid": 1}


def arrow(end, start, tid):
    return {"ph": end, "id": 1, "pid": MAIN, "tid": tid, "ts": start, "cat": "fwdbwd"}


def gpu_trace(layer="first"):
    node = "autograd::engine::evaluate_function: AddmmBackward0"
    events = [
        {"ph": "M", "name": "process_name", "pid": MAIN, "tid": 0, "args": {"name": "python"}},
        span("user_annotation", f"layer:{layer}", 1, 50),
        span("user_annotation", "nn.Module: Linear(bias=True)", 2, 40),
        operator("aten::linear", 3, 30, [8, 16], [32, 16], [32], sequence=5),
        operator("aten::addmm", 10, 20, [32], [8, 16], [16, 32], sequence=5),
        arrow("s", 10, MAIN),
        span("cuda_runtime", "cudaLaunchKernelExC", 12, 1, correlation=2),
        kernel("Memset (Device)", 1, 0.5, external=10, category="gpu_memset"),
        kernel(GEMM, 2, 4.001, external=10),
        span("gpu_user_annotation", f"layer:{layer}", 1010, 15, 7) | {"pid": 1},
        operator("aten::gelu", 60, 5, [8, 32]),
        kernel(POINTWISE, 3, 2, external=60),
        operator(node, 100, 30, tid=AUTOGRAD, sequence=5),
        operator("AddmmBackward0", 101, 20, tid=AUTOGRAD, sequence=5),
        arrow("f", 101, AUTOGRAD),
        operator("aten::mm", 102, 5, [8, 32], [32, 16], dtype="float", tid=AUTOGRAD),
        kernel(PLAIN_GEMM, 4, 8, external=102),
        # Launched through the driver, in no operator, with an id that happens to be an operator's.
        span("user_annotation", "Optimizer.step#FusedAdam.step", 200, 50),
        span("cuda_driver", "cuLaunchKernelEx", 210, 1, correlation=10),
        kernel("adam", 10, 3, external=10),
        kernel("launched_before_the_trace", 11, 1),
    ]
    return json.dumps({"schemaVersion": 1, "traceEvents": events[::-1]}, indent=1)


@pytest.fixture
def run(tmp_path):
    def run(command, data, *options):
        path = tmp_path / "input"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return CliRunner().invoke(command, [str(path), *options], catch_exceptions=False)

    return run


def test_parse_prints_apexs_keys(run):
    records = list(map(ast.literal_eval, run(parse, gpu_trace()).stdout.splitlines()))
    shapes = (32,), (8, 16), (16, 32)
    args = [{"name": "", "type": "tensor", "shape": s, "dtype": "float16"} for s in shapes]
    assert records[1] == {
        "kShortName": GEMM,
        "kLongName": GEMM,
        "kDuration": 4001,
        "layer": ["first"],
        "trace": [],
        "reprMarkers": ["{'mod': 'Linear', 'strRepr': 'bias=True'}"],
        "marker": [repr({"mod": "aten", "op": "addmm", "args": args})],
        "seqMarker": ["aten::addmm, seq = 5"],
        "seqId": [5],
        "altSeqId": [],
        "mod": ["Linear"],
        "op": ["addmm"],
        "subSeqId": 1,
        "dir": "fprop",
        "tid": MAIN,
        "device": 1,
        "stream": 7,
        "grid": (4, 2, 1),
        "block": (128, 1, 1),
        "tc": 1,
        "flops": 2 * 8 * 16 * 32,
        "bytes": 2 * (32 + 8 * 16 + 16 * 32 + 8 * 32),
    }


def test_each_kernel_goes_to_its_operator(run):
    lines = run(parse, gpu_trace()).stdout
    columns = "idx,seq,tid,layer,dir,sub,mod,op,sil,tc,flops"
    assert CliRunner().invoke(prof, ["-c", columns], input=lines).stdout.splitlines() == [
        "Idx SeqId TId Layer Direction Sub Module Op Sil(ns) TC FLOPs",
        "1 5 100 first fprop 0 Linear addmm 500 - 0",
        "2 5 100 first fprop 1 Linear addmm 4001 1 8192",
        "3 - 100 - fprop 0 aten gelu 2000 - 256",
        "4 5 101 first bprop 0 Linear mm 8000 0 8192",
        "5 - 100 - fprop 0 FusedAdam adam 3000 - 0",
        "6 - - - fprop 0 - launched_before_the_trace 1000 - 0",
    ]


def test_the_default_columns(run):
    lines = run(prof, gpu_trace()).stdout.splitlines()
    assert lines[0] == "Idx Direction Sub Module Op Kernel Params Sil(ns)"
    assert lines[3] == "3 fprop 0 aten gelu vectorized_elementwise_kernel float16[8,32] 2000"
    assert {len(line.split()) for line in lines} == {8}


def test_csv_with_every_column(run):
    text = run(prof, gpu_trace(), "--csv", "-c", ",".join(COLUMNS)).stdout
    assert text.startswith(
        '"Idx","SeqId","AltSeqId","TId","Layer","Trace","Direction","Sub","Module","Op","Kernel",'
        '"Params","Sil(ns)","TC","Device","Stream","Grid","Block","FLOPs","Bytes"\n'
    )
    memset, product, *_ = csv.DictReader(text.splitlines())
    assert (memset["Kernel"], memset["Grid"]) == ("Memset (Device)", "-")
    assert (product["Grid"], product["Block"], product["Device"]) == ("4,2,1", "128,1,1", "1")


def test_a_width_cuts_text_and_no_number(run):
    lines = run(prof, gpu_trace(), "-w", "80").stdout.splitlines()
    assert set(map(len, lines)) == {80}
    assert [line.split()[-1] for line in lines[1:4]] == ["500", "4001", "2000"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-c", "idx,time"], "No column is named 'time'. Use idx, seq,"),
        (["--csv", "-w", "80"], "not both"),
        (["-w", "20"], "-w 20 is too narrow: these columns need a width of 68"),
    ],
)
def test_wrong_options(run, options, message):
    result = run(prof, gpu_trace(), *options)
    assert result.exit_code == 2
    assert message in result.output


def test_files_as_shells_and_editors_save_them(run):
    lines = run(parse, gpu_trace()).stdout
    expected = run(prof, lines).stdout
    for text in gpu_trace(), lines:
        windows = f"\n{text}\n".replace("\n", "\r\n")
        for data in gzip.compress(text.encode()), *map(windows.encode, ["utf-8-sig", "utf-16"]):
            assert run(prof, data).stdout == expected


def test_names_stay_text(run):
    trace = gpu_trace(layer="=1+1 \x1b[2Jé")
    assert run(prof, run(parse, trace).stdout, "-c", "layer").stdout.split()[1] == r"=1+1_\x1b[2Jé"
    assert run(prof, trace, "--csv", "-c", "layer").stdout.split("\n")[1].startswith("\"'=1+1")


def test_input_is_never_run(run, tmp_path):
    witness = tmp_path / "ran"
    code = f"open({str(witness)!r}, 'w')"
    record = ast.literal_eval(run(parse, gpu_trace()).stdout.splitlines()[0])
    assert run(prof, f"{{'kDuration': {code}}}").exit_code == 2
    assert run(prof, repr(record | {"marker": [code]})).exit_code == 0
    inputs = {"Input Dims": [[]], "Input type": ["Scalar"], "Concrete Inputs": [code]}
    events = [span("user_annotation", code, 0, 9), span("cpu_op", f"aten::{code}", 1, 1, **inputs)]
    assert run(prof, json.dumps({"traceEvents": events})).exit_code == 0
    assert not witness.exists()


def refusal(result):
    assert result.exit_code == 2
    (line,) = result.output.splitlines()
    return line


@pytest.mark.parametrize("command", [parse, prof], ids=["parse", "prof"])
def test_wrong_inputs_get_one_line(run, tmp_path, command):
    with closing(sqlite3.connect(tmp_path / "net.sql")) as database:
        database.execute("CREATE TABLE CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL (start INT)")
    for data, message in [
        ((tmp_path / "net.sql").read_bytes(), "is an SQLite file, such as nvprof and nsys write."),
        (b"", "is empty"),
        (bytes(range(255, -1, -1)), "is not a trace"),
        ("[1, 2]", "is not a trace"),
        ("[" * 100_000, "is not a trace"),
        (gpu_trace()[:500], "It was cut short"),
        (gzip.compress(gpu_trace().encode())[:100], "cannot be read"),
        ('{"traceEvents": []}', "holds no operator and no kernel"),
        ('{"traceEvents": [{"ph": "X"}]}', "has events unlike those of torch's profiler"),
        ('{"traceEvents": 3}', "has events unlike those of torch's profiler"),
    ]:
        assert message in refusal(run(command, data))
    for path in tmp_path, tmp_path / "absent":
        assert f"{str(path)!r} cannot be read" in refusal(CliRunner().invoke(command, [str(path)]))


def test_damaged_lines_are_named(run):
    lines = run(parse, gpu_trace()).stdout
    assert "at line 6" in refusal(run(prof, lines[:-20]))
    assert "number 1 (KeyError('dir'))" in refusal(run(prof, lines.replace("'dir'", "'rid'")))


def test_a_trace_without_shapes_says_so(record):
    path = record(lambda: torch.eye(3) @ torch.eye(3), record_shapes=False)
    output = CliRunner().invoke(prof, [path, "-c", "op,params,flops"]).output
    assert "mm - 0" in output.splitlines()
    assert "The trace has no shapes" in output


def test_rows_and_hints_of_a_gpu_trace(monkeypatch):
    rates = {torch.float16: 1e10, torch.float32: 2e9}
    monkeypatch.setattr(limits, "flops_per_second", lambda device, dtype: rates[dtype])
    monkeypatch.setattr(limits, "bytes_per_second", {torch.device("cuda", 1): 1e9}.get)
    calls = calls_in(read_trace(gpu_trace()))
    assert [(row.op, row.of_limit, row.bound) for row in rows_of(calls)[:3]] == [
        ("mm", pytest.approx(8192 / 2e9 / 8e-6), "compute"),
        ("addmm", pytest.approx(1856 / 1e9 / 4.501e-6), "memory"),
        ("adam", None, None),
    ]
    assert [(hint.replacement, hint.share) for hint in hints_for(calls)] == [
        ("apex.amp", pytest.approx(8 / 18.501)),
        ("apex.fused_dense.FusedDenseGeluDense", pytest.approx(2 / 18.501)),
    ]
    # The same product in TF32.
    calls = calls_in(read_trace(gpu_trace().replace(PLAIN_GEMM, "cutlass_80_tensorop_s1688gemm")))
    assert rows_of(calls)[0].bound == "memory"
    assert "apex.amp" not in [hint.replacement for hint in hints_for(calls)]
