"""What `explain` concludes from a log."""

# ruff: noqa: E501 (log lines are easier to read unbroken)

import json
import shlex
from pathlib import Path

import pytest

from apexjit.doctor.logs import explain

REPRODUCED = Path(__file__).with_name("reproduced")
LABELS = [json.loads(line) for line in (REPRODUCED / "labels.jsonl").read_text().splitlines()]

APEX_CHECK = (
    "RuntimeError: Cuda extensions are being compiled with a version of Cuda that does not match "
    "the version used to compile Pytorch binaries.  Pytorch binaries were compiled with Cuda {}.\n"
)
NVCC = "Cuda compilation tools, release {0}, V{0}.105\nfrom /opt/cuda-{0}/bin\n"
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n'
FAILED = "error: command 'gcc' failed with exit status 1\n"
HEALTHY_BUILD = """\
No CUDA runtime is found, using CUDA_HOME='/usr/local/cuda'
Warning: Torch did not find available GPUs on this system.
 If your intention is to cross-compile, this is not an error.
running build_ext
cpp_extension.py:388: UserWarning: The detected CUDA version (11.6) has a minor version mismatch \
with the version that was used to compile PyTorch (11.3). Most likely this shouldn't be a problem.
cpp_extension.py:476: UserWarning: Attempted to use ninja as the BuildExtension backend but we \
could not find ninja.. Falling back to using the slow distutils backend.
g++ -Werror=format-security -c csrc/ops.cpp -DTORCH_EXTENSION_NAME=ops
cc1plus: warning: command line option '-Wstrict-prototypes' is valid for C/ObjC but not for C++
csrc/ops.cu(12): warning #177-D: variable "error" was declared but never referenced
csrc/ops.cpp:8:3: warning: 'AT_CHECK' is deprecated [-Wdeprecated-declarations]
Successfully installed ops-1.0
"""


def causes_of(report, severity="error"):
    return [finding.cause for finding in report.findings if finding.severity == severity]


def commands_of(report):
    return [fix.command for finding in report.findings for fix in finding.fixes if fix.command]


@pytest.mark.parametrize("label", LABELS, ids=lambda label: label["log"])
def test_reproduced_failures(label):
    with (REPRODUCED / label["log"]).open("rb") as log:
        assert explain(log).cause in label["causes"]


@pytest.mark.parametrize(
    "log",
    [
        HEALTHY_BUILD,
        "Your compiler (g++ 4.8) may be ABI-incompatible with PyTorch!\nrunning install_lib",
        TRACEBACK + "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        TRACEBACK + "ModuleNotFoundError: No module named 'yaml'",
        TRACEBACK + "ImportError: libGL.so.1: cannot open shared object file: No such file",
        TRACEBACK + "FileNotFoundError: [Errno 2] No such file or directory: 'data/gcc.csv'",
        TRACEBACK + "RuntimeError: CUDA error: an illegal memory access was encountered",
        "Loading extension module fused_adam...\nEpoch 1: loss 2.3\nKilled",
        "W dso_loader.cc:64] Could not load dynamic library 'libcudart.so.11.0'; dlerror: "
        "libcudart.so.11.0: cannot open shared object file: No such file or directory",
        "image.py:13: UserWarning: Failed to load image Python extension: 'image.so: undefined "
        "symbol: _ZN3c104cuda20CUDACachingAllocator9allocatorE'\n" + TRACEBACK + "KeyError: 'lr'",
        "UserWarning: An issue occurred while importing 'torch-scatter'. Stacktrace: "
        "libcudart.so.11.0: cannot open shared object file\nEpoch: 1, Loss: 1.9",
        "/usr/bin/ld: cannot find -laio\ncollect2: error: ld returned 1 exit status\nstep=10 loss=2",
        "Installing build dependencies ... error\nERROR: No matching distribution found for numpy",
        "Successfully uninstalled apex-0.9.10.dev0",
        "/bin/sh: 1: nvcc: not found\nNVCC: Not Available\nEpoch [1][50/7330] loss: 1.99",
        "No module named 'fused_layer_norm_cuda'. Using torch's instead.\nstep 100 | loss 3.21",
        "Warning: possibly because apex was installed without --cuda_ext. Using Python fallback. "
        "Original ImportError was: ModuleNotFoundError(\"No module named 'amp_C'\")\n"
        + TRACEBACK
        + "KeyError: 'label'",
        "WARNING[XFORMERS]: xFormers was built for:\n PyTorch 2.1.0\nRunning on local URL: ...",
        TRACEBACK + "NameError: name 'use_cuda' is not defined",
        TRACEBACK + "KeyError: 'lr'\ntorch.distributed.errors.ChildFailedError: \ntrain.py FAILED",
    ],
)
def test_healthy_and_unrelated_logs_blame_nothing(log):
    assert explain(log).cause == "none"


@pytest.mark.parametrize(
    "log",
    [
        HEALTHY_BUILD.replace("Successfully installed ops-1.0", FAILED),
        "Successfully installed ninja-1.11\nrunning build_ext\nbuilding 'ops' extension",
        "ninja: build stopped: subcommand failed.",
        "ERROR: Failed building wheel for apex",
        'ops.cu(3): error: identifier "my_helper" is undefined',
        "ops.cpp:1:10: fatal error: my_header.h: No such file or directory",
        "ImportError: ops.so: undefined symbol: _Z11my_launcherPf",
        TRACEBACK,
        TRACEBACK + "torch.distributed.errors.ChildFailedError: \ntrain.py FAILED",
        TRACEBACK + "ImportError: The fast path needs our CUDA extension, see the README.",
        'ERROR: process "/bin/sh -c pip install ./apex" did not complete successfully: exit code: 1',
        "Error checking compiler version for cl: [WinError 2]\n"
        + "copying a file\n" * 50
        + "error: command 'cl.exe' failed with exit code 2",
    ],
)
def test_failures_without_a_known_cause_are_inconclusive(log):
    assert explain(log).cause == "inconclusive"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (NVCC.format("10.2") + APEX_CHECK.format("11.1"), "cuda-major-mismatch"),
        (NVCC.format("11.2") + APEX_CHECK.format("11.1"), "cuda-minor-mismatch"),
        (NVCC.format("8.0") + "nvcc fatal : Unsupported gpu architecture 'compute_70'", "toolkit-too-old-for-gpu"),
        (NVCC.format("13.0") + "nvcc fatal : Unsupported gpu architecture 'compute_70'", "arch-dropped-by-toolkit"),
        (NVCC.format("12.1") + "a.cu:1:1: fatal error: cuda_bf16.h: No such file", "cuda-dev-files-missing"),
        ("torch.__version__ = 1.4.0\nAttributeError: module 'torch.cuda' has no attribute 'amp'", "source-too-new-for-torch"),
        ("torch.__version__ = 1.4.0\na.cu:1:1: fatal error: ATen/CUDAGeneratorImpl.h: No such file", "source-too-new-for-torch"),
        ("torch.__version__ = 1.12.0\na.cu:1:1: fatal error: ATen/CUDAGeneratorImpl.h: No such file", "source-too-old-for-torch"),
        ("a.cu(1): error: namespace \"at\" has no member \"Float8_e4m3fn\"", "source-too-new-for-torch"),
        ("a.cpp(9): error C3861: 'AT_CHECK': identifier not found", "source-too-old-for-torch"),
        ("a.h:4:8: error: ‘uint32_t’ does not name a type", "missing-std-include"),  # noqa: RUF001
        ("a.h:4:8: error: 'uintptr_t' is not a member of 'std'", "missing-std-include"),
        ("a.c:1:1: schwerwiegender Fehler: Python.h: Datei oder Verzeichnis nicht gefunden", "python-headers-missing"),
        ("a.cu:1:10: fatal error: 'cutlass/numeric_types.h' file not found", "submodule-missing"),
        ("a.cu(1): catastrophic error: cannot open source file \"cuda_profiler_api.h\"\n1 error", "cuda-dev-files-missing"),
        ("a.cu(5): fatal error C1083: Cannot open include file: 'glm/glm.hpp': No such file", "submodule-missing"),
        ("/usr/include/stdlib.h(141): error: identifier \"_Float32\" is undefined", "glibc-header-clash"),
        ("unable to execute 'x86_64-linux-gnu-gcc': No such file or directory", "host-compiler-missing"),
        ("/bin/sh: 1: c++: not found", "host-compiler-missing"),
        ("unable to execute '/usr/local/cuda:/bin/nvcc': No such file or directory", "cuda-home-wrong"),
        (r"No such file or directory: 'C:\\Program Files\\CUDA\\v11.8\\bin\\bin\\nvcc'", "cuda-home-wrong"),
        ("ImportError: cannot import name 'nms_cuda' from 'det.ops.nms' (unknown location)", "extension-not-built"),
        ("NameError: name 'selective_scan_cuda' is not defined", "extension-not-built"),
        ("ImportError: ops.so: undefined symbol: cuTensorMapEncodeTiled", "driver-too-old"),
        ("ImportError: ops.so: undefined symbol: __libc_single_threaded", "glibc-or-glibcxx-too-old"),
        ("ImportError: ops.so: undefined symbol: at::cuda::getCurrentCUDAStream()", "built-for-other-torch"),
        ("a.cpp:3:1: error: 'sort' is not a member of 'std'", "missing-std-include"),
        ('a.cu(3): error: namespace "thrust" has no member "device"', "missing-std-include"),
        ("WARNING[XFORMERS]: xFormers was built for:\n PyTorch 2.1.0\nNotImplementedError: No operator found for `attention`\n"
         "xFormers wasn't build with CUDA support", "built-for-other-torch"),
        ("make: nvcc: Command not found", "nvcc-missing"),
        ("ImportError: cannot import name '_C' from 'ops' (/home/me/ops/ops/__init__.py)", "checkout-shadows-package"),
        ("ModuleNotFoundError: No module named 'mmcv._ext'", "extension-not-built"),
        ("WARNING Failed to import from vllm._C with ImportError('libcudart.so.12: cannot open shared object file')\n"
         "AttributeError: '_OpNamespace' '_C' object has no attribute 'rms_norm'", "missing-shared-library"),
    ],
)  # fmt: skip
def test_look_alikes(log, cause):
    assert explain(log).cause == cause


@pytest.mark.parametrize(
    ("consequence", "root", "cause"),
    [
        (
            "ImportError: /c/torch_extensions/py38_cu111/op/op.so: cannot open shared object file",
            "nvcc fatal   : Unsupported gpu architecture 'compute_86'",
            "toolkit-too-old-for-gpu",
        ),
        (
            "Warning: apex was installed without --cuda_ext --cpp_ext.",
            "Original ImportError was: ImportError('amp_C.so: undefined symbol: THPVariableClass')",
            "built-for-other-torch",
        ),
        (
            "C++17.h:27:2: error: #error You need C++17 to compile PyTorch",
            "C++17.h:16:2: error: #error You're trying to build PyTorch with a too old version of GCC.",
            "host-compiler-too-old",
        ),
    ],
)
def test_a_consequence_is_only_a_note_even_when_it_comes_first(consequence, root, cause):
    report = explain(f"{consequence}\n{root}")
    assert causes_of(report) == [cause]
    assert len(causes_of(report, "note")) == 1


def test_independent_problems_are_all_reported_in_order():
    report = explain(
        "a.c:1:1: fatal error: Python.h: No such file\n/usr/bin/ld: cannot find -lcudart"
    )
    assert causes_of(report) == ["python-headers-missing", "cuda-dev-files-missing"]


def test_evidence_quotes_the_lines_and_fixes_use_the_logs_own_values():
    report = explain("start\n" + NVCC.format("11.1") + "\n" + APEX_CHECK.format("11.0"))
    finding = report.findings[0]
    assert "nvcc is CUDA 11.1, but torch was built with CUDA 11.0" in finding.summary
    assert [evidence.line for evidence in finding.evidence] == [2, 5]
    assert finding.evidence[0].text == "Cuda compilation tools, release 11.1, V11.1.105"
    assert finding.fixes[0].command.startswith("export CUDA_HOME=/opt/cuda-11.0 ")
    assert any("apexjit removes the problem" in fix.text for fix in finding.fixes)


def test_each_error_is_judged_by_the_versions_stated_before_it():
    first = NVCC.format("10.1") + APEX_CHECK.format("11.1")
    report = explain(first + NVCC.format("11.2") + APEX_CHECK.format("11.3"))
    assert causes_of(report) == ["cuda-major-mismatch", "cuda-minor-mismatch"]
    assert (str(report.facts.nvcc), str(report.facts.torch_cuda)) == ("10.1", "11.1")


def test_typing_mistakes_are_pointed_out():
    report = explain(
        "$ export PATH=/opt/cuda-11./bin:$PATH\n"
        '$ pip install -v > --global-option="--cpp_ext" --global-option="--cuda_ext" ./\n'
        + NVCC.format("10.0")
        + APEX_CHECK.format("11.1")
    )
    _, typo, redirect = report.findings
    assert "/opt/cuda-11./bin is a typo for /opt/cuda-11.1/bin" in typo.summary
    assert "a file named --global-option=--cpp_ext" in redirect.summary


def test_a_continuation_prompt_is_no_stray_redirect():
    assert not explain('$ pip install -v \\\n> --global-option="--cpp_ext" ./').findings


def test_apexs_cublaslt_commit_is_suggested_only_for_apex():
    log = "torch.__version__ = 1.8.1+cu102\n" + NVCC.format("10.2")
    log += '{}/mlp.cu(194): error: identifier "cublasLtMatmulDescOpaque_t" is undefined'
    apex = explain(log.format("/src/apex"))
    assert "git checkout 00c1e56d" in commands_of(apex)
    assert any("is a supported pair" in fix.text for fix in apex.findings[0].fixes)
    assert "git checkout 00c1e56d" not in commands_of(explain(log.format("/src/other")))


def test_a_guess_is_worded_as_one_and_ranked_last():
    report = explain("ImportError: cannot import name 'amp'\nnvcc: command not found")
    assert causes_of(report) == ["nvcc-missing", "checkout-shadows-package"]
    assert ["guess" in finding.summary for finding in report.findings] == [False, True]


def test_paths_from_a_log_are_quoted_in_commands():
    report = explain("No such file or directory: '/opt/$(reboot)&cuda/bin/bin/nvcc'")
    assert shlex.split(commands_of(report)[0]) == ["export", "CUDA_HOME=/opt/$(reboot)&cuda"]
    assert "'/opt/$(reboot)&cuda'" in commands_of(report)[0]


@pytest.mark.parametrize(
    ("library", "deleted"),
    [
        ("/c/torch_extensions/py38_cu111/op/op.so", ["rm -r -- /c/torch_extensions/py38_cu111/op"]),
        ("/c/torch_extensions/py38_cu111/op.so", []),
        ("/c/torch_extensions/../../home/op.so", []),
    ],
)
def test_only_one_extensions_cache_folder_is_offered_for_deletion(library, deleted):
    assert (
        commands_of(explain(f"ImportError: {library}: cannot open shared object file")) == deleted
    )


def test_windows_logs_get_no_posix_commands():
    report = explain("C:\\Users\\me\\setup.py\nOSError: CUDA_HOME environment variable is not set")
    assert report.findings[0].fixes
    assert commands_of(report) == []


def test_suggested_torch_has_a_wheel_for_the_logs_python():
    log = "/env/lib/python3.8/x.py\ntorch.__version__ = 1.8.1+cu102\n"
    assert not any("torch==" in each for each in commands_of(explain(log + NVCC.format("13.0"))))
    assert any("torch==2.0.*" in each for each in commands_of(explain(log + NVCC.format("11.8"))))


@pytest.mark.parametrize("banner", ["", "torch.__version__  = 2.1.0+cu121\n"])
def test_an_unset_cuda_home_may_be_a_cpu_build_unless_the_log_shows_otherwise(banner):
    log = banner + "OSError: CUDA_HOME environment variable is not set."
    report = explain(log)
    assert report.cause == "nvcc-missing"
    assert ("CPU-only" in report.findings[0].fixes[0].text) == (not banner)
