"""Building made-up projects with the real pip and uv, on made-up machines."""

import os
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest

from support.builds import answer, preinstall, project, publish, run
from support.machines import Machine, apexjit_command, write

pytestmark = pytest.mark.compiler

ON_CPU = "int kernel(void) { return 0; }"
WITH_GPU_CODE = 'const char code[16] __attribute__((section(".nv_fatbin"))) = {1};'
BUILT_FOR_OTHER_TORCH = (
    WITH_GPU_CODE + "void _ZN3c105ErrorC1Ev(void); void PyInit__C(void) { _ZN3c105ErrorC1Ev(); }"
)
MINOR_VERSION_CHECK = """
    import os, subprocess, torch.version
    nvcc = subprocess.check_output([os.environ["CUDA_HOME"] + "/bin/nvcc", "-V"], text=True)
    assert "release " + torch.version.cuda in nvcc
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path / "a user's machine", monkeypatch)
    machine.ready_to_build()
    for name, version in {
        "torch": "2.4.1",
        "setuptools": "80",
        "packaging": "25",
        "ninja": "1",
    }.items():
        preinstall(machine, name, version)
    return machine


@pytest.fixture
def with_uv(machine):
    (machine.bin / "uv").symlink_to(pytest.importorskip("uv").find_uv_bin())


def snapshot(folder):
    files = (each for each in folder.rglob("*") if "__pycache__" not in each.parts)
    return {each: each.read_bytes() for each in files if each.is_file()}


def refused(machine, *arguments):
    """The report of a build that must fail, and leave the environment as it was."""
    before = snapshot(machine.site)
    report = answer(machine, "build", *arguments, status=1)
    assert snapshot(machine.site) == before
    return report | {each["label"]: Path(each["text"]) for each in report["overview"]}


def test_a_folder_is_built_afresh_with_the_settings_and_stays_untouched(machine):
    hook = """
        import os, shutil, torch
        assert os.environ["FORCE_CUDA"] == "1" and os.environ["TORCH_CUDA_ARCH_LIST"] == "8.0+PTX"
        assert shutil.which("nvcc") == os.environ["CUDA_HOME"] + "/bin/nvcc"
        assert settings == {"flavour": "fast"} and not os.path.exists("build")
        open("payload/ext/__init__.py", "w").write("fresh = True")
        print("a line for the log")
    """
    folder = project(Path.cwd(), c_code=WITH_GPU_CODE, hook=hook)
    write(folder / "build/temp.linux-x86_64-cpython-311/stale.o")
    preinstall(machine, "ext", "1.0", {"ext/__init__.py": "fresh = False"})
    before = snapshot(folder)
    built = answer(machine, "build", ".", "--", "--config-settings", "flavour=fast", "-U")
    assert (built["name"], built["modules"]) == ("ext", ["ext/_C.so"])
    assert (machine.site / "ext/__init__.py").read_text() == "fresh = True"
    assert "a line for the log" in Path(built["log"]).read_text()
    assert snapshot(folder) == before


@pytest.mark.usefixtures("with_uv")
def test_a_requirement_is_compiled_with_the_build_tools_that_it_declares(machine):
    publish(machine, "generator", "1", {"generator.py": "import helper"}, ["helper", "torch>9"])
    publish(machine, "helper", "1", {"helper.py": ""})
    publish(machine, "ext", "1.0", {"ext/ready_made.py": ""})
    options = {"hook": "import generator", "build_requires": ["generator", "torch==1.0"]}
    project(machine.root / "ext-1.0", c_code=WITH_GPU_CODE, **options)
    shutil.make_archive(machine.root / "index/ext-1.0", "gztar", machine.root, "ext-1.0")
    answer(machine, "build", "ext==1.0")
    assert (machine.site / "ext/_C.so").exists()
    assert not (machine.site / "generator.py").exists()


@pytest.mark.usefixtures("with_uv")
def test_a_git_url_is_built_and_its_dependencies_installed_but_never_torch(machine):
    (machine.bin / "git").symlink_to(shutil.which("git") or pytest.skip("needs git"))
    publish(machine, "needed", "1", {"needed.py": ""})
    publish(machine, "torch", "1.0")
    requires = ["needed", "torch==1.0", "unwanted; extra == 'docs'", "older; python_version < '3'"]
    folder = project(machine.root / "repository", c_code=WITH_GPU_CODE, requires=requires)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "--force", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *arguments], check=True)
    answer(machine, "build", f"git+{folder.as_uri()}")
    assert (machine.site / "needed.py").exists()
    assert [each.name for each in machine.site.glob("torch-*")] == ["torch-2.4.1.dist-info"]


@pytest.mark.usefixtures("with_uv")
def test_a_dependency_that_would_replace_torch_stops_the_installation(machine):
    publish(machine, "vision", "1", requires=["torch==9"])
    publish(machine, "torch", "9")
    report = refused(machine, project(Path.cwd(), c_code=WITH_GPU_CODE, requires=["vision"]))
    assert "beside this torch" in report["findings"][0]["summary"]


@pytest.mark.usefixtures("with_uv")
def test_one_dependency_does_not_replace_another_with_a_version_that_does_not_suit(machine):
    preinstall(machine, "arrays", "1")
    publish(machine, "arrays", "2")
    publish(machine, "images", "1", requires=["arrays"])
    publish(machine, "images", "2", requires=["arrays>=2"])
    folder = project(Path.cwd(), c_code=WITH_GPU_CODE, requires=["arrays<2", "images"])
    answer(machine, "build", folder)
    assert (machine.site / "arrays-1.dist-info").exists()
    assert (machine.site / "images-1.dist-info").exists()


@pytest.mark.usefixtures("with_uv")
def test_triton_is_not_installed_over_the_one_that_torch_brought(machine):
    preinstall(machine, "pytorch-triton", "3.1", {"triton/__init__.py": "torchs = True"})
    publish(machine, "triton", "3.0", {"triton/__init__.py": ""})
    publish(machine, "kernels", "1", requires=["triton"])
    refused(machine, project(machine.root / "a", c_code=WITH_GPU_CODE, requires=["kernels"]))
    answer(machine, "build", project(machine.root / "b", c_code=WITH_GPU_CODE, requires=["triton"]))
    assert (machine.site / "triton/__init__.py").read_text() == "torchs = True"


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_dependencies_are_taken_back_if_the_wheel_does_not_go_in(machine, installer, request):
    if installer == "uv":
        request.getfixturevalue("with_uv")
    preinstall(machine, "arrays", "1", {"arrays.py": "old"})
    publish(machine, "arrays", "1", {"arrays.py": "old"})
    publish(machine, "arrays", "2", {"arrays.py": "new"})
    publish(machine, "images", "1", {"images.py": ""}, ["arrays>=2"])
    write(machine.site / "ext", "a file where the package's folder must go")
    before = sorted(machine.site.glob("[aijt]*"))
    folder = project(Path.cwd(), c_code=WITH_GPU_CODE, requires=["images"])
    report = answer(machine, "build", folder, status=1)
    assert report["findings"][0]["summary"] == "The wheel could not be installed."
    assert sorted(machine.site.glob("[aijt]*")) == before
    assert (machine.site / "arrays.py").read_text() == "old"


@pytest.mark.usefixtures("with_uv")
def test_the_users_constraints_hold_for_dependencies(machine):
    for version in "12":
        publish(machine, "images", version)
    limits = write(Path("limits.txt"), "images<2")
    folder = project(Path.cwd(), c_code=WITH_GPU_CODE, requires=["images"])
    answer(machine, "build", folder, "--", "-c", limits)
    assert (machine.site / "images-1.dist-info").exists()


def test_a_wheel_without_gpu_code_is_kept_and_not_installed(machine):
    report = refused(machine, project(Path.cwd(), c_code=ON_CPU))
    assert report["cause"] == "built-without-cuda"
    assert report["wheel, not installed"].is_file()


def test_a_module_that_does_not_import_is_explained_and_not_installed(machine):
    report = refused(machine, project(Path.cwd(), c_code=BUILT_FOR_OTHER_TORCH))
    assert report["cause"] == "built-for-other-torch"


def test_another_distributions_files_are_not_overwritten(machine):
    preinstall(machine, "other", "1", {"ext/__init__.py": "theirs"})
    report = refused(machine, project(Path.cwd(), c_code=WITH_GPU_CODE))
    (finding,) = report["findings"]
    assert finding["cause"] == "would-overwrite"
    assert "files of other" in finding["summary"]
    assert [each["text"] for each in finding["evidence"]] == [f"{machine.site}/ext/__init__.py"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("a.cpp:1:10: fatal error: THC/THC.h: No such file", "source-too-old-for-torch"),
        ("a.cpp:7:1: error: 'colour' was not declared in this scope", "build-failed"),
        ("FAILED: a.o\nwrap a.cu\n/bin/sh: 1: wrap: not found\nninja: stopped", "build-failed"),
    ],
)
def test_a_failed_build_is_explained_from_its_log(machine, message, cause):
    report = refused(machine, project(Path.cwd(), hook=f"raise SystemExit({message!r})"))
    assert report["cause"] == cause
    quoted = report["findings"][0]["evidence"][0]
    assert quoted["text"] in report["log"].read_text().split("\n")[quoted["line"] - 1]
    assert quoted["text"] in (message, "/bin/sh: 1: wrap: not found")


def test_a_wheel_for_another_machine_gets_past_a_minor_version_check(machine, tmp_path):
    machine.torch("2.9.1+cu128", "12.8")
    folder = project(Path.cwd(), c_code=WITH_GPU_CODE, hook=MINOR_VERSION_CHECK)
    options = ["--no-fetch", "--allow-minor-mismatch", "--wheel-dir", tmp_path / "wheels"]
    built = answer(machine, "build", folder, *options)
    assert os.listdir(tmp_path / "wheels") == ["ext-1.0-0_torch2.9.1_cu128-py3-none-any.whl"]
    assert {"7.5", "8.6"} < set(built["env"]["TORCH_CUDA_ARCH_LIST"].split(";"))
    assert not (machine.site / "ext").exists()


def test_a_dry_run_shows_the_command_and_changes_nothing(machine):
    plan = answer(machine, "build", "ext==1.0", "--dry-run", "--", "-i", "https://index.example")
    assert plan["toolkit"]["version"] == "12.1"
    assert {"--no-build-isolation", "--index-url=https://index.example"} < set(plan["command"])
    assert plan["command"][-1] == "ext==1.0"
    assert not (machine.root / "cache").exists()


def test_a_token_in_a_url_stays_out_of_the_log_and_the_output(machine):
    result = run(machine, "build", "git+https://user:s3cret@git.example/ext", "--verbose")
    (log,) = (machine.root / "cache").rglob("build.log")
    assert result.exit_code == 1
    assert "s3cret" not in result.output + log.read_text()


@pytest.mark.parametrize(
    "on_interrupt", [signal.SIG_DFL, pytest.param(signal.SIG_IGN, marks=pytest.mark.slow)]
)
def test_a_terminated_build_leaves_no_process_and_no_files(machine, on_interrupt):
    started, scratch = machine.root / "started", machine.root / "tmp"
    scratch.mkdir()
    hook = f"import os, time; os.symlink(str(os.getpid()), {str(started)!r}); time.sleep(60)"
    environ = {**machine.environ, "TMPDIR": str(scratch), "PIP_NO_INDEX": "1"}
    environ["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    command = apexjit_command("build", project(Path.cwd(), hook=hook), "--python", machine.python)
    inherit = partial(signal.signal, signal.SIGINT, on_interrupt)
    with subprocess.Popen(
        command, env=environ, stdin=subprocess.DEVNULL, preexec_fn=inherit
    ) as build:
        while not started.is_symlink() and build.poll() is None:
            time.sleep(0.05)
        build.terminate()
    assert build.returncode == 128 + signal.SIGTERM
    assert not Path(f"/proc/{started.readlink()}/cwd").exists()
    assert list(scratch.iterdir()) == []
