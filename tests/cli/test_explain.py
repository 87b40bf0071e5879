import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from apexjit.cli import main
from support.machines import apexjit_command

ERROR = "nvcc fatal   : Unsupported gpu architecture 'compute_86'"


def explain(*arguments, log=None):
    return CliRunner().invoke(main, ["explain", *map(str, arguments)], input=log)


@pytest.mark.parametrize(
    ("log", "cause", "status"),
    [
        ("Successfully installed ops-1.0", "none", 0),
        (ERROR, "toolkit-too-old-for-gpu", 1),
        ("ERROR: Failed building wheel for ops", "inconclusive", 3),
    ],
)
def test_exit_status_follows_the_cause(log, cause, status):
    result = explain("--json", log=log)
    assert (json.loads(result.stdout)["cause"], result.exit_code) == (cause, status)
    assert explain(log=log).exit_code == status


def test_json_report(tmp_path):
    (tmp_path / "build.log").write_text(f"torch.__version__ = 1.7.0+cu110\n{ERROR}", "utf-16")
    report = json.loads(explain("--json", tmp_path / "build.log").stdout)
    facts = {"torch": "1.7.0+cu110", "torch_cuda": "11.0", "nvcc": None, "gcc": None}
    assert report["facts"].items() >= facts.items()
    (finding,) = report["findings"]
    assert (finding["severity"], finding["evidence"]) == ("error", [{"line": 2, "text": ERROR}])
    assert finding["fixes"][1]["command"] == "export TORCH_CUDA_ARCH_LIST=8.0+PTX"


@pytest.mark.parametrize(
    "content", [None, b"", b"\x1f\x8b\x08" + bytes(range(32)), b"\x7fELF\x02\x01\x01cut short"]
)
def test_unreadable_input_is_refused_in_one_line(tmp_path, content):
    if content is not None:
        (tmp_path / "input").write_bytes(content)
    result = explain("--json", tmp_path / "input")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_a_logs_text_is_printed_as_text():
    output = explain(log=f"[bold red]{ERROR}[/] :smile: \x1b]0;title\x07\x9b2J \u202e").stdout
    assert f"1 | [bold red]{ERROR}[/] :smile: ?2J ?" in output
    assert "\x1b" not in output


def test_a_console_that_cannot_show_a_character_gets_the_report_anyway(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = subprocess.run(
        apexjit_command("explain"), input=f"路径 {ERROR}".encode(), capture_output=True
    )
    assert (result.stderr, result.returncode) == (b"", 1)
    assert f"?? {ERROR}".encode() in result.stdout


def test_explaining_a_log_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *apexjit_command("explain", "--json")[1:]]
    imports = subprocess.run(command, input=ERROR, capture_output=True, text=True).stderr
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "click" in names
    assert not names & {"torch", "apex", "rich", "elftools", "apexjit.runtime", "apexjit.toolkit"}
