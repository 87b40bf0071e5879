"""A log gives the same answer however it was captured, and no input crashes the reader."""

import io
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apexjit.doctor.logs import explain, text
from apexjit.doctor.logs.scan import patterns
from apexjit.doctor.report import InputError

LOGS = sorted(Path(__file__).with_name("reproduced").glob("*.log"))
EXAMPLES = [
    example
    for pattern in patterns()
    for _, example in pattern.examples or [[None, pattern.example]]
]
ERROR = "nvcc fatal   : Unsupported gpu architecture 'compute_86'"


def each_line(template):
    return lambda log: "".join(template.format(line) for line in log.splitlines()).encode()


def boxed(log):
    lines = (
        textwrap.wrap(line, 60, break_long_words=False, break_on_hyphens=False)
        for line in log.splitlines()
    )
    return "".join(f"  │ {part}\n" for line in lines for part in line).encode()


FORMS = {
    "crlf": each_line("{}\r\n"),
    "cr": each_line("{}\r"),
    "powershell": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda log: log.encode("ascii", "ignore").decode().encode("utf-16-le"),
    "cp1252": lambda log: log.replace("'", "\u2019").encode("cp1252", "replace"),
    "colour": lambda log: log.replace("error", "\x1b[01;31m\x1b[Kerror\x1b[m\x1b[K").encode(),
    "colour, escapes lost": lambda log: log.replace("error", "[01;31m[Kerror[m[K").encode(),
    "github actions": each_line("2025-01-02T03:04:05.6789012Z {}\n"),
    "buildkit": each_line("#12 34.56 {}\n"),
    "compose": each_line("trainer-1  | {}\n"),
    "torchrun": each_line("[rank0]: {}\n"),
    "vllm": each_line("(Worker pid=7) ERROR 01-05 12:12:01 [core.py:842] {}\n"),
    "markdown quote": lambda log: each_line("> {}\n")(log.replace("_", "\\_")),
    "markdown fence": lambda log: f"It fails:\n```\n{log}\n```\nAny ideas?".encode(),
    "wrapped in a box": boxed,
    "line breaks lost": each_line("{} "),
}


def answer(report):
    return report.cause, [(each.cause, each.severity, each.summary) for each in report.findings]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_answer_of_the_clean_log(form):
    for log in (*(file.read_text() for file in LOGS), *EXAMPLES):
        assert answer(explain(io.BytesIO(form(log)))) == answer(explain(log)), log[:200]


@pytest.mark.parametrize("log", LOGS, ids=lambda log: log.name)
def test_lines_run_together_without_a_space_keep_their_cause(log):
    assert explain(log.read_text().replace("\n", "")).cause == explain(log.read_text()).cause


def test_a_version_that_wraps_to_the_start_of_a_line_is_no_timestamp():
    log = "1.181 RuntimeError: It is only supported on CUDA\n11.6 and above."
    assert "CUDA 11.6 or later" in explain(log).findings[0].summary


@pytest.mark.parametrize("separator", ["\n", " "])
@pytest.mark.parametrize("shift", range(0, 60, 7))
def test_an_error_is_found_across_the_edge_of_a_block(monkeypatch, separator, shift):
    monkeypatch.setattr(text, "_BLOCK", 1000)
    noise = ["compiling one more file"] * 80
    log = separator.join(["x" * shift, *noise, ERROR, *noise])
    (evidence,) = explain(log).findings[0].evidence
    assert evidence.line == (82 if separator == "\n" else 1)
    assert "Unsupported" in evidence.text
    assert len(evidence.text) < 500


def test_an_error_is_found_in_the_middle_of_megabytes_of_warnings():
    noise = "".join(
        f"k{i}.cu({i}): warning: variable \u2018error\u2019 is unused\n" for i in range(40_000)
    )
    report = explain(io.BytesIO(f"{noise}{ERROR}\n{noise}".encode()))
    assert [(each.line, each.text) for each in report.findings[0].evidence] == [(40_001, ERROR)]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "empty"), (b" \n\n", "empty"), (bytes(range(256)) * 9, "neither text nor")],
)
def test_what_is_no_log_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        explain(io.BytesIO(content))


def test_input_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(text, "LIMIT", 1 << 20)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        explain(io.BytesIO(b"line\n" * 300_000))


def survives(log):
    try:
        report = explain(log)
    except InputError:
        return True
    return report.exit_status in (0, 1, 3) and all(each.summary for each in report.findings)


@given(st.binary())
def test_no_bytes_crash_it(content):
    assert survives(io.BytesIO(content))


@st.composite
def damaged_examples(draw):
    """Real messages, spliced and overwritten, since random text would match no pattern."""
    log = "\n".join(draw(st.lists(st.sampled_from(EXAMPLES), min_size=1, max_size=4)))
    for _ in range(draw(st.integers(0, 4))):
        start = draw(st.integers(0, len(log)))
        patch = draw(st.text(max_size=3) | st.text("0123456789.:/{} ", max_size=6))
        log = log[:start] + patch + log[start + draw(st.integers(0, 8)) :]
    return draw(st.sampled_from([str, str.lower, str.upper]))(log)


@settings(max_examples=600)
@given(damaged_examples())
def test_no_damaged_message_crashes_it(log):
    assert survives(log)
