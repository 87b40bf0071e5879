import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from apexjit.toolkit.shell import SHELLS, Settings, login_shell

AWKWARD = "it's \"$HOME\" `id` (x) \\ \\' * ; é\n!"
DUMP = "import json, os; print(json.dumps(dict(os.environ)))"


def evaluated(shell, settings, tmp_path, **environ):
    program = shutil.which(shell) or pytest.skip(f"needs {shell}")
    (tmp_path / "settings").write_text(settings.script(shell), encoding="utf-8")
    load = "cat settings | source" if shell == "fish" else 'eval "$(cat settings)"'
    environ |= {"PATH": os.defpath, "HOME": str(tmp_path), "LANG": "C.UTF-8"}
    command = [program, "-c", f"{load}; {sys.executable} -c '{DUMP}'"]
    return json.loads(subprocess.check_output(command, cwd=tmp_path, env=environ))


@pytest.mark.parametrize("shell", SHELLS)
def test_any_text_reaches_the_environment_unchanged(shell, tmp_path):
    settings = Settings({"CUDA_HOME": AWKWARD}, {"PATH": [Path("/", AWKWARD)]})
    environ = evaluated(shell, settings, tmp_path)
    assert environ["CUDA_HOME"] == AWKWARD
    assert environ["PATH"].startswith(f"/{AWKWARD}:")
    assert "/usr/bin" in environ["PATH"].split(":")


@pytest.mark.parametrize("shell", SHELLS)
def test_an_unset_search_path_gains_no_empty_entry(shell, tmp_path):
    assert evaluated(shell, Settings({}, {"CPATH": [Path("/a")]}), tmp_path)["CPATH"] == "/a"


def test_resolving_moves_a_folder_to_the_front():
    settings = Settings({}, {"PATH": [Path("/cuda/bin")]})
    assert settings.resolved({"PATH": "/bin:/cuda/bin"}) == {"PATH": "/cuda/bin:/bin"}


@pytest.mark.parametrize(("login", "expected"), [("/bin/fish", "fish"), ("/bin/ksh", "bash")])
def test_the_login_shell_decides_the_syntax(monkeypatch, login, expected):
    monkeypatch.setenv("SHELL", login)
    assert login_shell() == expected
