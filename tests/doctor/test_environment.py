"""`doctor` on made-up machines."""

import os
import sys

import pytest
from packaging.version import Version

from apexjit.doctor.live import interpreter, programs, toolkits
from apexjit.doctor.report import InputError
from support.machines import program, write

GPU_TORCH = """
class cuda:
    is_available = staticmethod(lambda: True)
    device_count = staticmethod(lambda: 1)
    get_device_name = staticmethod(lambda index: "RTX 5090")
    get_device_capability = staticmethod(lambda index: (12, 0))
    get_arch_list = staticmethod(lambda: ["sm_80", "sm_90"])

class ones:
    def __init__(self, *args, **options): {launch}
    add = item = lambda self, *args: self
"""


def found(report):
    return {finding.cause: finding.severity for finding in report.findings}


def first_command(report, cause):
    return next(each for each in report.findings if each.cause == cause).fixes[0].command


def test_a_sound_machine_has_no_findings(machine):
    machine.ready_to_build()
    report = machine.check(build=True)
    assert found(report) == {}
    stated = report.facts.as_json()
    assert [stated[name] for name in ("torch", "torch_cuda", "nvcc", "gcc", "driver_cuda")] == [
        *("2.4.1+cu121", "12.1", "12.1", "11.4.0", "12.4")
    ]


def test_torch_picks_cuda_home_then_cuda_path_then_path_then_the_default(machine):
    default = machine.toolkit("11.0", machine.local / "cuda")
    assert machine.survey().toolkit.home == default
    on_path = machine.toolkit("11.1")
    machine.environ["PATH"] = str(on_path / "bin")
    assert machine.survey().toolkit.home == on_path
    for variable, version in (("CUDA_PATH", "11.2"), ("CUDA_HOME", "11.3")):
        machine.environ[variable] = str(machine.toolkit(version))
        environment = machine.survey()
        assert (environment.pick.source, str(environment.toolkit.version)) == (variable, version)


def test_toolkits_are_found_everywhere_and_once(machine):
    root = machine.root
    machine.environ["CUDA_HOME"] = str(machine.toolkit("11.0", root / "apps/cuda/11.0"))
    machine.environ["CONDA_PREFIX"] = str(root / "conda/envs/active")
    machine.toolkit("11.1", root / "apps/cuda/11.1")
    (machine.local / "cuda").symlink_to(machine.toolkit("11.2"))
    machine.toolkit("12.1", root / "conda/envs/other")
    write(root / "home/.conda/environments.txt", str(machine.toolkit("12.2", root / "elsewhere")))
    machine.toolkit("13.0", machine.site / "nvidia/cu13")
    versions = sorted(str(each.version) for each in machine.survey().toolkits)
    assert versions == ["11.0", "11.1", "11.2", "12.1", "12.2", "13.0"]


@pytest.mark.parametrize(
    ("picked", "cause"), [("11.8", "cuda-major-mismatch"), ("12.4", "cuda-minor-mismatch")]
)
def test_a_mismatch_is_an_error_only_for_building(machine, picked, cause):
    machine.ready_to_build()
    matching = machine.environ["CUDA_HOME"]
    machine.environ["CUDA_HOME"] = str(machine.toolkit(picked))
    assert found(machine.check()) == {cause: "warning"}
    report = machine.check(build=True)
    assert report.cause == cause
    assert first_command(report, cause).startswith(f"export CUDA_HOME={matching} ")


def test_a_mistyped_path_entry_is_traced_to_its_toolkit(machine):
    machine.torch("1.9.0+cu111", "11.1")
    meant, old = machine.toolkit("11.1"), machine.toolkit("10.0")
    machine.environ["PATH"] = f"{machine.local}/cuda-11./bin:{old}/bin"
    report = machine.check(build=True)
    assert report.cause == "cuda-major-mismatch"
    assert first_command(report, "path-entry-missing").startswith(f"export CUDA_HOME={meant} ")


@pytest.mark.parametrize("template", ["{}/bin", ":{}", "{}:", "{}/bin/nvcc"])
def test_a_wrong_cuda_home_is_corrected(machine, template):
    machine.ready_to_build()
    home = machine.environ["CUDA_HOME"]
    machine.environ["CUDA_HOME"] = template.format(home)
    assert first_command(machine.check(build=True), "cuda-home-wrong") == f"export CUDA_HOME={home}"


def test_a_wrapper_on_path_makes_torch_pick_a_partial_toolkit(machine):
    machine.ready_to_build()
    home = machine.environ.pop("CUDA_HOME")
    program(machine.bin / "nvcc", f'exec {home}/bin/nvcc "$@"')
    report = machine.check(build=True)
    assert first_command(report, "cuda-dev-files-missing") == f"export CUDA_HOME={home}"


def remove(machine, *names):
    for name in names:
        (machine.root / name).unlink()


OBSTACLES = {
    "nvcc-missing": lambda m: m.environ.pop("CUDA_HOME"),
    "cpu-only-torch": lambda m: m.torch("2.4.1+cpu", None),
    "cuda-dev-files-missing": lambda m: remove(m, "usr/local/cuda-12.1/include/cusparse.h"),
    "toolkit-parts-mixed": lambda m: program(m.local / "cuda-12.1/bin/ptxas", "echo release 12.4"),
    "host-compiler-too-new": lambda m: m.gcc("13.2.0"),
    "host-compiler-too-old": lambda m: m.gcc("7.5.0"),
    "host-compiler-missing": lambda m: m.environ.update(CXX="g++-99"),
    "no-gpu-at-build": lambda m: m.environ.update(CUDA_VISIBLE_DEVICES=""),
    "toolkit-too-old-for-gpu": lambda m: m.gpu("RTX 5090", "12.0"),
    "arch-dropped-by-toolkit": lambda m: m.environ.update(TORCH_CUDA_ARCH_LIST="3.7;8.0"),
    "arch-unknown-to-torch": lambda m: (
        m.torch(build_code="supported_arches = ['7.5', '8.0']"),
        m.environ.update(TORCH_CUDA_ARCH_LIST="9.0"),
    ),
    "setuptools-missing": lambda m: m.torch(build_code="import setuptools"),
    "setuptools-too-new": lambda m: m.torch(build_code="from pkg_resources import packaging"),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_each_obstacle_to_building(machine, cause):
    machine.ready_to_build()
    OBSTACLES[cause](machine)
    assert found(machine.check(build=True)) == {cause: "error"}
    assert found(machine.check()) == {cause: "warning"}


def test_a_setuptools_that_still_binds_packaging_is_not_blamed(machine):
    machine.ready_to_build()
    machine.torch(build_code="from pkg_resources import packaging")
    write(machine.site / "pkg_resources/__init__.py", "import packaging.markers")
    assert found(machine.check()) == {}


def test_the_stricter_of_torchs_and_nvccs_compiler_limits_counts(machine):
    machine.ready_to_build()
    machine.gcc("13.2.0")
    machine.gcc("12.3.0", "-12")
    write(machine.local / "cuda-12.1/include/crt/host_config.h", "#if __GNUC__ > 13")
    assert found(machine.check()) == {}
    table = "# exclusive\nCUDA_GCC_VERSIONS: VersionMap = {\n    '12.1': ((6, 0, 0), (13, 0)),\n}"
    machine.torch(build_code=table)
    command = first_command(machine.check(), "host-compiler-too-new")
    assert command == f"export CC={machine.bin}/gcc-12 CXX={machine.bin}/g++-12"


def test_the_toolkits_own_header_tells_whether_it_clashes_with_glibc(machine):
    machine.ready_to_build()
    toolkit = machine.survey().toolkit
    header = write(toolkit.home / "include/crt/math_functions.h", "double  sinpi(double x);")
    assert toolkits.clashes_with_glibc(toolkit, Version("2.41"))
    assert not toolkits.clashes_with_glibc(toolkit, Version("2.39"))
    write(header, "double  sinpi(double x) noexcept(true);")
    assert not toolkits.clashes_with_glibc(toolkit, Version("2.41"))


def test_a_gcc_without_its_cxx_part_is_noticed(machine):
    machine.ready_to_build()
    script = 'if [ "$1" = --version ]; then echo "gcc (GCC) 11.4.0"; else echo cc1plus; exit 1; fi'
    program(machine.bin / "gcc", script)
    assert machine.check(build=True).cause == "host-compiler-missing"


@pytest.mark.parametrize(
    ("version", "cause"), [("470.57.02", "driver-too-old"), ("525.60.13", "none")]
)
def test_a_driver_needs_only_torchs_major_version(machine, version, cause):
    machine.ready_to_build()
    machine.gpu(driver_version=version)
    assert machine.check().cause == cause


def test_a_driver_that_needs_a_reboot(machine):
    machine.ready_to_build()
    program(machine.bin / "nvidia-smi", "echo 'NVML: Driver/library version mismatch'; exit 18")
    assert machine.check().cause == "driver-broken"


@pytest.mark.parametrize(
    ("code", "cause", "quote"),
    [
        ("import ctypes; ctypes.string_at(0)", "torch-broken", "signal 11"),
        ("raise ValueError('bad install')", "torch-broken", "ValueError: bad install"),
        (
            "import ctypes; ctypes.CDLL('libcudnn.so.99')",
            "missing-shared-library",
            "libcudnn.so.99",
        ),
    ],
)
def test_a_torch_that_crashes_on_import_is_still_examined(machine, code, cause, quote):
    machine.torch(code=code)
    assert machine.check().cause == "none"
    report = machine.check(quick=False)
    assert (report.cause, report.facts.torch) == (cause, Version("2.4.1+cu121"))
    assert quote in report.findings[0].evidence[-1].text


def test_a_torch_that_cannot_see_the_gpu(machine):
    machine.ready_to_build()
    assert machine.check(quick=False).cause == "driver-broken"


def test_a_torch_without_code_for_the_gpu(machine):
    machine.torch(code=GPU_TORCH.format(launch="raise RuntimeError('CUDA error')"))
    summary = machine.check(quick=False).findings[0].summary
    assert summary == "torch holds code for 8.0, 9.0, and none of it runs on this GPU (12.0)."


@pytest.mark.parametrize(
    ("route", "words", "severity"),
    [
        (None, "apexjit is not installed there", None),
        ({"path": "direct", "reason": None, "triton": "3.6.0"}, "launched directly", None),
        ({"path": "torch", "reason": "no ptxas", "triton": "3.6.0"}, "no ptxas", "warning"),
    ],
)
def test_whether_our_kernels_run(machine, route, words, severity):
    machine.torch(code=GPU_TORCH.format(launch="pass"))
    write(machine.site / "triton/__init__.py")
    if route:
        machine.apexjit(route)
    report = machine.check(quick=False)
    assert words in dict(report.overview)["Kernels"]
    assert found(report).get("kernels-unavailable") == severity


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("{site}/apex/__init__.py", "from pyramid.session import x", "wrong-apex-package"),
        ("{site}/apex-0.1.dist-info/RECORD", "", "apex-conflict"),
        ("{site}/amp_C.cpython-311-x86_64-linux-gnu.so", "", "apex-conflict"),
        ("{root}/project/apex/__init__.py", "", "checkout-shadows-package"),
        ("{root}/extra/apex/__init__.py", "", "checkout-shadows-package"),
        # The root of a clone is no package, so an installed one still wins.
        ("{root}/project/apex/apex/__init__.py", "", "none"),
    ],
)
def test_another_apex_in_the_way(machine, file, text, cause):
    machine.ready_to_build()
    machine.apexjit()
    machine.environ["PYTHONPATH"] = str(machine.root / "extra")
    write(machine.root / file.format(site=machine.site, root=machine.root), text)
    assert machine.check().cause == cause


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        ("transformers-4.57.6", {"apex-name-missing": "note"}),
        ("transformers-5.0.0", {}),
        ("pytorch_lightning-1.9.5 lightning_utilities-0.6.0.post0", {"apex-name-missing": "note"}),
        ("pytorch_lightning-1.9.5 lightning_utilities-0.15.3", {}),
        ("transformers-4.57.6 apex-0.1+apexjit", {}),
        ("transformers-4.57.6 apex-0.1", {"apex-conflict": "error"}),
        ("apex-0.1+apexjit apex-0.1", {"apex-conflict": "error"}),
    ],
)
def test_the_distribution_name_apex(machine, installed, expected):
    machine.ready_to_build()
    machine.apexjit()
    for distribution in installed.split():
        write(machine.site / f"{distribution}.dist-info/RECORD")
    report = machine.check()
    assert {cause: level for cause, level in found(report).items() if "apex" in cause} == expected
    assert ("mixed" in str(report.overview)) == ("apex-conflict" in expected)


def test_a_failed_trial_build_is_explained(machine):
    machine.ready_to_build()
    machine.torch(code=GPU_TORCH.format(launch="pass"))
    machine.environ["TORCH_CUDA_ARCH_LIST"] = "8.0"
    write(machine.site / "setuptools.py", "raise OSError(28, 'No space left on device')")
    assert machine.check(quick=False, build=True).cause == "disk-full"


def test_examining_changes_nothing_and_runs_nothing_from_the_working_folder(machine):
    machine.ready_to_build()
    write(machine.root / "project/json.py", "open('ran', 'w')")
    before = sorted(machine.root.rglob("*"))
    machine.check(quick=False)
    assert sorted(machine.root.rglob("*")) == before


def test_without_torch_of_our_own_the_active_environment_is_examined(machine, monkeypatch):
    assert str(interpreter.inspect().executable) == sys.executable
    monkeypatch.setattr(interpreter.importlib.util, "find_spec", lambda name: None)
    assert interpreter.inspect(None, {"VIRTUAL_ENV": str(machine.prefix)}).prefix == machine.prefix
    path = os.pathsep.join([os.path.dirname(sys.executable), str(machine.prefix / "bin")])
    assert interpreter.inspect(None, {"PATH": path}).prefix == machine.prefix


def test_what_is_no_python_is_refused(machine):
    with pytest.raises(InputError, match="no Python at"):
        interpreter.inspect(machine.root / "nowhere")
    with pytest.raises(InputError, match="not a working Python"):
        interpreter.inspect(program(machine.bin / "python", "echo hello"))


def test_a_program_that_hangs_is_ended():
    answer = programs.ask(["/bin/sh", "-c", "sleep 60 & wait"], os.environ, seconds=0.1)
    assert (answer.status, answer.output) == (None, "/bin/sh gave no answer in 0.1 seconds")
