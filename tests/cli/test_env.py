"""Choosing and fetching, on made-up machines."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.version import Version

from apexjit.doctor.live import interpreter
from apexjit.toolkit.choice import Chooser
from support.builds import NVCC, answer, publish, run
from support.machines import TOOLKIT_FILES, Machine, program, write


@pytest.fixture
def machine(tmp_path, monkeypatch, request):
    machine = Machine(tmp_path / getattr(request, "param", "machine"), monkeypatch)
    machine.torch("2.9.1+cu128", "12.8")
    machine.gcc("9.4.0")
    return machine


def causes(plan):
    return [each["cause"] for each in plan["warnings"]]


def advice(report):
    return " ".join(f"{fix['text']} {fix['command']}" for fix in report["findings"][0]["fixes"])


def cached(machine):
    return [each.name for each in (machine.root / "cache").glob("linux-*/*")]


def publish_cuda_13(machine, nvcc=None):
    files = {f"nvidia/cu13/{name}".replace("lib64", "lib"): "" for name in TOOLKIT_FILES}
    files["nvidia/cu13/lib/libcudart.so.13"] = files.pop("nvidia/cu13/lib/libcudart.so")
    files["nvidia/cu13/bin/nvcc"] = nvcc or NVCC.format("13.0")
    publish(machine, "cuda-toolkit", "13.0.2", files)
    publish(machine, "cuda-toolkit", "13.1.0")
    machine.torch("2.11.0+cu130", "13.0")
    machine.gcc("12.2.0")


def test_a_mistyped_path_entry_does_not_hide_the_matching_toolkit(machine):
    machine.torch("1.9.0+cu111", "11.1")
    old, matching = machine.toolkit("10.0"), machine.toolkit("11.1")
    machine.environ["PATH"] += f":{machine.local}/cuda-11./bin:{old}/bin"
    plan = answer(machine, "env")
    assert plan["toolkit"] == {"version": "11.1", "home": str(matching)}
    assert plan["env"]["PATH"].startswith(f"{matching}/bin:")
    assert plan["env"]["FORCE_CUDA"] == "1"


def test_of_two_minor_versions_the_exact_one_is_taken(machine):
    machine.torch("1.7.1+cu110", "11.0")
    exact = machine.toolkit("11.0")
    machine.environ["CUDA_HOME"] = str(machine.toolkit("11.1"))
    plan = answer(machine, "env")
    assert (plan["env"]["CUDA_HOME"], causes(plan)) == (str(exact), [])


def test_of_two_exact_toolkits_the_users_own_is_taken(machine):
    machine.toolkit("12.8")
    machine.environ["CUDA_HOME"] = str(machine.toolkit("12.8", machine.root / "own"))
    assert answer(machine, "env")["toolkit"]["home"] == machine.environ["CUDA_HOME"]


def test_the_nearest_minor_version_comes_with_a_warning(machine):
    machine.torch("2.7.1+cu126", "12.6")
    for version in ("12.1", "12.8", "12.4", "13.0"):
        machine.toolkit(version)
    result = run(machine, "env")
    assert "cuda-12.4" in result.stdout
    assert "warning: cuda-minor-mismatch" in result.stderr
    assert "apexjit env --install" in result.stderr or "`conda` extra" in result.stderr


@pytest.mark.parametrize(
    ("version", "words"),
    [("3.12.3", "torch 2.9 built for CUDA 13.0"), ("3.15.1", "but not for Python 3.15.1")],
)
def test_another_major_version_is_never_taken_and_a_torch_for_it_is_named(
    machine, monkeypatch, version, words
):
    machine.torch("2.0.1+cu117", "11.7")
    machine.toolkit("13.0")
    python = replace(machine.inspect(), version=Version(version))
    monkeypatch.setattr(interpreter, "inspect", lambda _: python)
    report = answer(machine, "env", "--install", "--allow-minor-mismatch", status=1)
    assert report["cause"] == "cuda-major-mismatch"
    assert words in advice(report)


def test_a_failure_gives_the_shell_nothing_to_evaluate(machine):
    result = run(machine, "env")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "nvcc-missing" in result.stderr


def test_torch_must_be_there_and_have_cuda(machine):
    machine.toolkit("12.8")
    machine.torch("2.9.1+cpu", None)
    assert answer(machine, "env", status=1)["cause"] == "cpu-only-torch"
    (machine.site / "torch/__init__.py").unlink()
    assert answer(machine, "env", status=1)["cause"] == "torch-missing"


def test_torchs_wheels_complete_a_partial_toolkit(machine):
    machine.toolkit("12.8", without=("cusparse.h", "libcudart.so"))
    header = write(machine.site / "nvidia/cusparse/include/cusparse.h")
    library = write(machine.site / "nvidia/cuda_runtime/lib/libcudart.so.12")
    write(machine.site / "nvidia/cu13/lib/libcudart.so.13")
    plan = answer(machine, "env")
    home = Path(plan["toolkit"]["home"])
    assert (home / "include/cusparse.h").resolve() == header
    assert (home / "lib64/libcudart.so").resolve() == library
    assert "release 12.8" in subprocess.check_output([home / "bin/nvcc", "-V"], text=True)
    assert causes(plan) == []


def test_a_toolkit_that_stays_partial_comes_last_and_with_a_warning(machine):
    machine.toolkit("12.8", without=("cusparse.h",))
    assert causes(answer(machine, "env")) == ["cuda-dev-files-missing"]
    machine.toolkit("12.6")
    assert answer(machine, "env")["toolkit"]["version"] == "12.6"


def test_a_toolkit_in_a_conda_environment_does_not_bring_its_python_along(machine):
    home = machine.toolkit("12.8")
    program(home / "bin/python", "exit 1")
    first = Path(answer(machine, "env")["env"]["PATH"].split(":")[0])
    assert [each.name for each in first.iterdir()] == ["nvcc"]


def test_nvcc_poses_as_torchs_version_only_while_that_is_asked_for(machine):
    nvcc = machine.toolkit("12.6", machine.root / "off/the/usual/path") / "bin/nvcc"
    machine.environ["CUDA_HOME"] = str(nvcc.parent.parent)
    posing = answer(machine, "env", "--allow-minor-mismatch")

    def says(argument):
        return subprocess.check_output([posing["env"]["CUDACXX"], argument], text=True)

    assert "release 12.8, V12.8.1" in says("--version")
    assert "release 12.6" in says("-c")
    machine.environ |= posing["env"]
    assert answer(machine, "env")["env"]["CUDACXX"] == str(nvcc)


@pytest.mark.parametrize("machine", ["a user's machine (2)"], indirect=True)
@pytest.mark.parametrize("without", [(), ("cusparse.h",)], ids=["installed", "linked"])
def test_programs_get_paths_that_need_no_quotes(machine, without):
    machine.toolkit("12.8", without=without)
    write(machine.site / "nvidia/cusparse/include/cusparse.h")
    settings = answer(machine, "env")["env"]
    # As torch writes them into its ninja files.
    script = "{CUDA_HOME}/bin/nvcc -V && {CC} && {CXX}".format_map(settings)
    assert "release 12.8" in subprocess.check_output(script, shell=True, text=True)
    machine.environ |= settings
    assert answer(machine, "env")["env"].items() <= settings.items()


@pytest.mark.parametrize("machine", ["a user's machine"], indirect=True)
def test_links_are_not_made_in_another_users_folder(machine, monkeypatch):
    machine.toolkit("12.8")
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    result = run(machine, "env")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "is another user's" in result.stderr


def test_a_toolkit_whose_path_nvcc_would_run_is_refused(machine):
    machine.environ["CUDA_HOME"] = str(machine.toolkit("12.8", machine.root / "$(date)"))
    result = run(machine, "env")
    assert result.exit_code == 2
    assert "interpret the $ in" in result.stderr


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")
def test_a_strangers_nvcc_beside_the_users_is_never_run(machine):
    machine.environ["CUDA_HOME"] = str(machine.toolkit("12.6", machine.root / "home/me"))
    planted = program(machine.root / "home/stranger/bin/nvcc", f": > {machine.root}/ran")
    os.chown(planted.parent.parent, 54321, -1)
    assert answer(machine, "env")["toolkit"]["version"] == "12.6"
    assert not (machine.root / "ran").exists()


def test_a_stray_pytorch_nvcc_is_replaced(machine):
    home = machine.toolkit("12.8")
    machine.environ["PYTORCH_NVCC"] = "/usr/local/cuda-11.8/bin/nvcc"
    assert answer(machine, "env")["env"]["PYTORCH_NVCC"] == f"{home}/bin/nvcc"


def test_the_compiler_must_suit_both_nvcc_and_torch(machine):
    table = "# exclusive\nCUDA_GCC_VERSIONS: VersionMap = {\n    '12.8': ((6, 0, 0), (14, 0)),\n}"
    machine.torch("2.11.0+cu128", "12.8", build_code=table)
    machine.toolkit("12.8")
    machine.gcc("15.1.0")
    for version in ("8", "14", "12"):
        machine.gcc(f"{version}.2.0", f"-{version}")
    settings = answer(machine, "env")["env"]
    assert (settings["CC"], settings["CXX"]) == (f"{machine.bin}/gcc-12", f"{machine.bin}/g++-12")


def test_the_users_compiler_is_kept(machine):
    machine.toolkit("12.8")
    machine.gcc("11.4.0", "-11")
    machine.environ["CC"] = "gcc-11"
    assert answer(machine, "env")["env"]["CXX"] == f"{machine.bin}/g++-11"


@pytest.mark.parametrize(("runtime", "fetched"), [(12, "gcc 12"), (15, "gcc 14"), (7, "gcc 9")])
def test_a_fetched_gcc_suits_the_libstdcxx_that_will_be_loaded(
    machine, monkeypatch, runtime, fetched
):
    pytest.importorskip("rattler")
    monkeypatch.setattr(Chooser, "_gcc_of_runtime", lambda self: runtime)
    machine.toolkit("12.8")
    machine.gcc("15.1.0")
    assert answer(machine, "env", status=1)["cause"] == "host-compiler-too-new"
    plan = answer(machine, "build", "ext", "--dry-run")
    assert plan["fetch"] == [{"what": fetched, "from": "conda-forge"}]


def test_a_glibc_that_clashes_with_the_toolkit_calls_for_condas_gcc(machine, monkeypatch):
    pytest.importorskip("rattler")
    python = replace(machine.inspect(), glibc=Version("2.41"))
    monkeypatch.setattr(interpreter, "inspect", lambda _: python)
    write(machine.toolkit("12.8") / "include/crt/math_functions.h", "double sinpi(double x);")
    assert causes(answer(machine, "env")) == ["glibc-header-clash"]
    assert "-conda-" in answer(machine, "build", "ext", "--dry-run")["env"]["CXX"]


@pytest.mark.parametrize(
    ("arguments", "variable", "gpu", "expected"),
    [
        (["--arch", "sm_80,9.0a+ptx", "--arch", "86"], "7.5", "8.9", "8.0;9.0a+PTX;8.6"),
        ([], "3.5 7.5;Ampere", "8.9", "7.5;Ampere"),
        ([], "native", "8.9", "8.9+PTX"),
        ([], "", "12.0", "9.0+PTX"),
        ([], "", None, "7.0;8.0;9.0+PTX"),
    ],
    ids=["option", "variable", "gpu", "gpu-newer-than-toolkit", "no-gpu"],
)
def test_architectures(machine, arguments, variable, gpu, expected):
    torch = machine.torch("2.4.1+cu121", "12.1")
    write(torch / "lib/libtorch_python.so", "\0sm_37 sm_70 sm_80 sm_90 sm_100 compute_100\0")
    machine.toolkit("12.1")
    machine.environ["TORCH_CUDA_ARCH_LIST"] = variable
    if gpu:
        machine.gpu(capability=gpu)
    assert answer(machine, "env", *arguments)["env"]["TORCH_CUDA_ARCH_LIST"] == expected


@pytest.mark.parametrize(
    ("arch", "cause"),
    [
        ("3.5", "arch-dropped-by-toolkit"),
        ("12.1", "toolkit-too-old-for-gpu"),
        ("10.0", "arch-unknown-to-torch"),
    ],
)
def test_an_architecture_that_cannot_be_built_is_refused_at_once(machine, arch, cause):
    machine.torch("2.9.1+cu128", "12.8", build_code="supported_arches = ['3.5', '8.0', '12.1']")
    machine.toolkit("12.8")
    report = answer(machine, "env", "--arch", arch, status=1)
    assert report["cause"] == cause
    assert "--arch takes 8.0." in advice(report)


def test_a_word_that_is_no_architecture_is_a_wrong_call(machine):
    result = run(machine, "env", "--arch", "h100")
    assert result.exit_code == 2
    assert "'h100' is no GPU architecture" in result.stderr


def test_the_users_job_count_is_the_limit(machine):
    machine.toolkit("12.8")
    machine.environ["MAX_JOBS"] = "3"
    settings = answer(machine, "env")["env"]
    assert (settings["MAX_JOBS"], "NVCC_PREPEND_FLAGS" in settings) == ("3", False)


def test_cuda_13_is_fetched_only_when_asked_for_and_only_once(machine):
    publish_cuda_13(machine)
    assert "apexjit env --install" in advice(answer(machine, "env", status=1))
    planned = answer(machine, "build", "ext", "--dry-run")
    assert not (machine.root / "cache").exists()

    assert "Fetching CUDA 13.0 from PyPI" in run(machine, "env", "--install").stderr
    plan = answer(machine, "env")
    assert plan["toolkit"] == planned["toolkit"]
    assert os.path.isfile(f"{plan['toolkit']['home']}/lib64/libcudart.so")
    assert cached(machine) == ["cuda-13.0"]


def test_a_failed_download_falls_back_on_another_minor_version(machine):
    machine.torch("2.11.0+cu130", "13.0")
    machine.toolkit("13.1")
    result = run(machine, "env", "--install")
    assert "cuda-13.1" in result.stdout
    assert "Fetching CUDA 13.0 from PyPI failed" in result.stderr
    assert cached(machine) == []


def test_a_fetched_toolkit_that_does_not_run_is_named(machine):
    publish_cuda_13(machine, nvcc="not a program")
    assert "cuda-13.0 does not run" in advice(answer(machine, "env", "--install", status=1))


def test_cuda_12_without_the_conda_extra_says_how_to_get_it(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    assert "pip install py-rattler" in advice(answer(machine, "env", "--install", status=1))
