"""The data files agree with one another, with their own examples, and with the manual."""

import re
import runpy
from pathlib import Path

import pytest
from packaging.version import Version

from apexjit.doctor import causes, data, releases
from apexjit.doctor.logs import explain
from apexjit.doctor.logs.judges import JUDGES
from apexjit.doctor.logs.scan import patterns, scan
from apexjit.doctor.logs.text import blocks

ROOT = Path(__file__).parents[2]
EXAMPLES = [
    pytest.param(pattern, cause, example, id=example[-60:])
    for pattern in patterns()
    for cause, example in pattern.examples or [[pattern.cause, pattern.example]]
]


@pytest.mark.parametrize(("pattern", "cause", "example"), EXAMPLES)
def test_every_pattern_matches_its_example_and_gives_its_cause(pattern, cause, example):
    assert any(hit.pattern is pattern for hit in scan(blocks(example)))
    if cause:
        report = explain(example)
        assert report.cause == ("none" if pattern.level == "warning" else cause)
        assert cause in [finding.cause for finding in report.findings]


def test_every_phrase_is_in_flat_form():
    for pattern in patterns():
        for phrase in pattern.says:
            assert not re.search(r"""['"`\t\n]|  """, phrase), phrase


def test_patterns_refer_only_to_what_exists():
    marks = {pattern.mark for pattern in patterns()}
    assert {pattern.judge for pattern in patterns()} == {*JUDGES, None}
    for pattern in patterns():
        assert pattern.source
        assert pattern.cause is None or pattern.cause in causes.catalogue()
        assert {pattern.needs, *pattern.without.split()} <= marks
    assert set(data.load("names")["header_cause"].values()) <= causes.catalogue().keys()


def test_every_cause_has_a_fix_and_a_symptom():
    shown = {example.values[1] for example in EXAMPLES}
    stages = {entry["stage"] for entry in causes.catalogue().values()}
    for cause, entry in causes.catalogue().items():
        assert cause == "none" or entry["fix"]
        assert cause in shown or entry["stage"] in ("environment", "verdict")
        related = {*entry.get("explained_by", ()), *entry.get("after", ())}
        assert related <= causes.catalogue().keys() | stages


def test_troubleshooting_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/troubleshooting.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"]()


@pytest.mark.parametrize(("torch", "runs"), [("2.14", False), ("2.15", True)])
def test_a_python_newer_than_the_table_is_offered_no_old_torch(torch, runs):
    assert releases.has_wheel_for(Version(torch), Version("3.99.1")) is runs


@pytest.mark.parametrize(
    ("python", "has", "lacks"), [("3.10", "2.14", "2.15"), ("3.15", "2.15", "2.14")]
)
def test_a_python_is_offered_only_torches_that_were_built_for_it(python, has, lacks):
    assert releases.has_wheel_for(Version(has), Version(python))
    assert not releases.has_wheel_for(Version(lacks), Version(python))
