"""The apexjit-doctor distribution."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from apexjit.doctor.data import tomllib

ROOT = Path(__file__).parents[2]


def test_it_depends_on_what_apexjit_does_except_torch():
    whole, alone = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "packaging/doctor")
    )
    assert set(alone["dependencies"]) == set(whole["dependencies"]) - {"torch"}
    assert alone["optional-dependencies"]["conda"] == whole["optional-dependencies"]["conda"]


@pytest.mark.slow
def test_it_runs_isolated_against_another_environment(machine):
    machine.torch()
    uv = [sys.executable, "-m", "uv"]
    # Through the sdist, which is how an index would serve it.
    subprocess.run(
        [*uv, "build", ROOT / "packaging/doctor", "-o", machine.root / "dist"], check=True
    )
    (wheel,) = (machine.root / "dist").glob("*.whl")
    run = [*uv, "tool", "run", "--isolated", "--from", wheel]
    doctor = [*run, "apexjit", "doctor", "--json", "--python", machine.python]
    assert json.loads(subprocess.check_output(doctor))["facts"]["torch"] == "2.4.1+cu121"
    absent = "from importlib.util import find_spec as f; assert not (f('torch') or f('apex'))"
    subprocess.run([*run, "python", "-I", "-c", absent], check=True)
    assert "demo" not in subprocess.check_output([*run, "apexjit", "--help"], text=True)
