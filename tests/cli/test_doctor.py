"""`apexjit doctor` on the real environment that runs the tests."""

import json
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from apexjit.cli import main
from support.machines import apexjit_command


def doctor(*arguments):
    return CliRunner().invoke(main, ["doctor", *arguments])


def test_what_the_files_say_is_what_torch_says():
    facts = json.loads(doctor("--json", "--quick").stdout)["facts"]
    assert (facts["torch"], facts["torch_cuda"]) == (torch.__version__, torch.version.cuda)
    assert facts["cxx11_abi"] == torch.compiled_with_cxx11_abi()
    assert len(facts["gpus"]) == torch.cuda.device_count()


def test_a_working_environment_passes_and_is_named():
    result = doctor()
    assert result.exit_code == 0, result.stdout
    assert sys.executable in result.stdout


@pytest.mark.gpu
def test_our_kernels_run_on_the_gpu():
    assert "run, compiled by Triton" in doctor().stdout


def test_the_doctors_own_process_never_imports_torch():
    command = [sys.executable, "-X", "importtime", *apexjit_command("doctor", "--quick")[1:]]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "apexjit.doctor.rules" in names
    assert "torch" not in names


def test_a_wrong_interpreter_is_refused_in_one_line():
    result = doctor("--python", "/no/such/python")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
