import re
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

from apexjit.cli import main
from apexjit.demo import text, training

STORY = "Zoë's [bold]cat\x1b[2J sat.\nIt purred."


def run(*arguments):
    return CliRunner().invoke(main, ["demo", *map(str, arguments)])


def test_it_learns_the_default_text_and_reports_how():
    result = run("--steps", 30)
    assert result.exit_code == 0, result.output
    first, last = map(
        float, re.search(r"Loss +(\S+) -> (\S+) after step 30", result.stdout).groups()
    )
    assert last < first - 1.5 and "Stopped" not in result.stdout
    assert re.search(r"Speed +[\d,]+ tokens a second", result.stdout)
    assert ("Triton kernels" if torch.cuda.is_available() else "torch operations") in result.stdout


def test_the_default_text_has_no_padding_or_rules_to_get_stuck_in():
    assert not re.search(r"   |---|===", text.python_reference())


def test_a_short_file_trains_and_its_name_stays_text(tmp_path):
    path = tmp_path / "[red]a\x1b[2J.txt"
    path.write_text(STORY, "utf-8")
    result = run(path, "--steps", 1)
    assert result.exit_code == 0, result.output
    assert "[red]a?[2J.txt" in result.stdout and "\x1b" not in result.stdout


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        ("Zoë sat".encode("cp1252"), "not UTF-8"),
        (b"a\0b\0", "null bytes"),
    ],
)
def test_an_unusable_file_gets_one_line(tmp_path, content, words):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    result = run(path)
    (line,) = result.output.splitlines()
    assert result.exit_code == 2 and words in line and "text.txt" in line


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    typed = STORY.replace(" ", "\N{NO-BREAK SPACE}").replace("\n", " \n") + "\n"
    (tmp_path / "text").write_text(typed, encoding, newline=newline)
    assert text.read(tmp_path / "text") == STORY


def test_a_cpu_that_is_slow_in_bfloat16_trains_in_float32_and_stops_in_time(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(training, "_product_seconds", {torch.bfloat16: 9, torch.float32: 1}.get)
    monkeypatch.setattr(training, "_SECONDS_BY_DEFAULT", 0)
    recipe = training.choose_recipe()
    assert (recipe.opt_level, recipe.dtype) == ("O0", torch.float32)
    reports = training.Training(STORY, replace(recipe, batch=1)).run(None)
    assert [report.step for report in reports] == [1, 10]


def test_a_run_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr(training, "_SECONDS_BY_DEFAULT", 0)
    assert re.search(r"after step 10\nStopped early.*--steps \d+", run().stdout)
