"""Real torches, toolkits and compilers, downloaded from PyPI and conda-forge."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

import apexjit.doctor
from apexjit.cli import main
from apexjit.doctor.elf import read_module
from apexjit.doctor.live import compilers, toolkits

pytestmark = [pytest.mark.slow, pytest.mark.compiler, pytest.mark.timeout(900)]

SAMPLE = Path(apexjit.doctor.__file__).with_name("sample")
THEIR_PYTHON = ">=3.10,<3.15"  # those that the older torches here were built for
USE_SAMPLE = (
    "import torch, apexjit_sample as s; print(s.add_one(torch.ones(2)).tolist(), s.__file__)"
)


@contextmanager
def environment(folder, torch, *venv_options):
    uv = [sys.executable, "-m", "uv", "--quiet", "--no-cache"]
    try:
        subprocess.run([*uv, "venv", "-p", THEIR_PYTHON, *venv_options, folder], check=True)
        subprocess.run([*uv, "pip", "install", "-p", folder, torch], check=True)
        yield folder / "bin/python"
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # Some 6 GB.


@pytest.fixture(autouse=True)
def _no_toolkit_in_reach(tmp_path, monkeypatch):
    programs = tmp_path / "programs"
    programs.mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name != "nvcc":
            (programs / program.name).symlink_to(program)
    for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "CC", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("APEXJIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(toolkits, "DEFAULT_HOME", tmp_path / "none")
    monkeypatch.setattr(toolkits, "SYSTEM_PLACES", ())
    monkeypatch.setattr(compilers, "SYSTEM_PLACES", ())
    yield
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


def build_sample(python):
    """Return the command's JSON, and the megabytes that it announced for each download."""
    arguments = ["build", str(SAMPLE), "--python", str(python), "--arch", "8.0", "--json"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    values, _, module = subprocess.check_output([python, "-c", USE_SAMPLE], text=True).rpartition(
        " "
    )
    assert values == "[2.0, 2.0]"
    assert read_module(Path(module.strip())).archs == (80,)
    sizes = re.findall(r"Fetching (.+) from .* (\d+) MB", result.stderr)
    return json.loads(result.stdout), {title: int(size) for title, size in sizes}


def test_cuda_13_torch_in_a_uv_environment_then_cuda_12_torch_beside_that_toolkit(
    tmp_path, monkeypatch
):
    with environment(tmp_path / "cu130", "torch==2.11.0") as python:
        built, sizes = build_sample(python)
        assert built["toolkit"]["version"] == "13.0"
        assert list(sizes) == ["CUDA 13.0"]

    monkeypatch.setenv("CUDA_HOME", built["toolkit"]["home"])
    # The only compiler is one that no CUDA 12 accepts.
    for program in (tmp_path / "programs").glob("*++*"):
        program.unlink()
    too_new = tmp_path / "programs/c++"
    too_new.write_text('#!/bin/sh\necho "c++ (GCC) 15.2.0"\n')
    too_new.chmod(0o755)

    with environment(tmp_path / "cu128", "torch==2.9.1", "--seed") as python:
        plain = subprocess.run(
            [
                python,
                "-m",
                "pip",
                "install",
                "--no-build-isolation",
                shutil.copytree(SAMPLE, tmp_path / "s"),
            ],
            env={**os.environ, "CXX": "/usr/bin/g++"},
            capture_output=True,
            text=True,
        )
        assert plain.returncode != 0
        assert "mismatches the version" in plain.stderr

        built, sizes = build_sample(python)
        assert built["toolkit"]["version"] == "12.8"
        assert Path(built["env"]["CXX"]).is_relative_to(tmp_path / "cache")
        assert sizes["CUDA 12.8"] < 150
