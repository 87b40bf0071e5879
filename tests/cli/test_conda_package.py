"""The conda recipe, and the commands without the two dependencies that conda-forge lacks."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import apexjit
from apexjit.doctor.data import tomllib

ROOT = Path(__file__).parents[2]
WITHOUT_THEM = """
import sys
sys.modules.update(ahocorasick_rs=None, pydemumble=None)
from apexjit.cli import main
main()
"""


def run_without_them(*arguments, log=""):
    command = [sys.executable, "-c", WITHOUT_THEM, *arguments]
    return subprocess.run(command, input=log, capture_output=True, text=True)


def test_the_recipe_follows_the_project():
    yaml = pytest.importorskip("yaml")
    recipe = yaml.safe_load((ROOT / "packaging/conda/recipe.yaml").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert recipe["package"]["version"] == apexjit.__version__
    assert f">={recipe['context']['python_min']}" == project["requires-python"]
    conda = {re.match(r"[\w-]+", each)[0] for each in recipe["requirements"]["run"]}
    pypi = {Requirement(each).name for each in project["dependencies"]}
    assert conda - pypi == {"python", "pytorch"}
    assert pypi - conda == {"torch", "ahocorasick-rs", "pydemumble"}


def test_every_command_loads_without_them():
    assert "explain" in run_without_them("--help").stdout
    assert "torch" in run_without_them("doctor", "--quick").stdout


def test_explain_says_how_to_install_them():
    done = run_without_them("explain", log="error: nvcc not found\n")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.endswith(" -m pip install ahocorasick_rs pydemumble\n")
