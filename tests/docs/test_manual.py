"""Runs the manual's Python examples, and checks its table of modules."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def script_of(page):
    """A page's Python blocks as one script, with the page's line numbers."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


def modules_listed_as(status):
    table = (ROOT / "docs/compatibility.md").read_text(encoding="utf-8")
    cells = re.findall(rf"^\| (.+?) \| \[?{status}\b", table, re.MULTILINE)
    return re.findall(r"`(.+?)`", " ".join(cells))


# The examples of clients.md need the libraries that it is about.
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if page.name != "clients.md"]


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.stem)
def test_examples_run(page, tmp_path):
    script = script_of(page)
    (tmp_path / "page.py").write_text(script, encoding="utf-8")
    launcher = [*TORCHRUN, "--nproc-per-node=2"] if "init_process_group" in script else []
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TRITON_INTERPRET": "0"}
    command = [sys.executable, *launcher, "page.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_table_names_every_module_and_each_imports():
    provided = modules_listed_as("Provided")
    for name in provided:
        importlib.import_module(name)
    packages = [*ROOT.glob("src/apex/*/__init__.py"), *ROOT.glob("src/apex/contrib/*/__init__.py")]
    shipped = {".".join(file.parent.relative_to(ROOT / "src").parts) for file in packages}
    shipped |= {file.stem for file in ROOT.glob("src/extensions/*.py")}
    assert shipped - set(provided) == {"apex.contrib", "apex.transformer"}


@pytest.mark.parametrize("name", modules_listed_as("Absent"))
def test_an_absent_module_fails_on_import(name):
    with pytest.raises(ModuleNotFoundError, match=re.escape(name)):
        importlib.import_module(name)
