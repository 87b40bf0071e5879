"""Turn a log's hits into a report: which are errors, which is first, and what follows from it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import BinaryIO

from apexjit.doctor import causes, releases, rules
from apexjit.doctor.facts import Facts
from apexjit.doctor.logs.judges import JUDGES
from apexjit.doctor.logs.scan import Hit, scan
from apexjit.doctor.logs.statements import Statements
from apexjit.doctor.logs.text import blocks
from apexjit.doctor.report import Evidence, Finding, Report, Severity
from apexjit.doctor.rules import Verdict

_MOST_QUOTES = 3
_WARNING_OR_ERROR = re.compile(
    r"(?P<harmless>dlerror:|failed to load image python extension)|(?P<warning>warning\b)"
    r"|traceback|error: |, line \d",
    re.IGNORECASE,
)


class _Weight(IntEnum):
    SURE = 1
    GUESS = 2
    #: A warning that is all there is to explain a failure.
    LAST_RESORT = 3
    WARNING = 4


@dataclass
class _Problem:
    verdict: Verdict
    weight: _Weight
    position: int
    evidence: list[Evidence]

    @property
    def cause(self) -> str:
        return self.verdict.cause


def explain(log: str | BinaryIO) -> Report:
    """Raises InputError for input that is empty, too long or not text."""
    return _Reading(scan(blocks(log))).report()


class _Reading:
    def __init__(self, hits: list[Hit]) -> None:
        self.hits = hits
        self.statements = Statements(hits)
        self.marks: dict[str, list[Hit]] = {}
        present = {hit.pattern.mark for hit in hits}
        for hit in hits:
            if hit.pattern.mark and present.isdisjoint(hit.pattern.without.split()):
                self.marks.setdefault(hit.pattern.mark, []).append(hit)

    def report(self) -> Report:
        problems = self._problems()
        errors = _errors_among(problems)
        end = self.hits[-1].position if self.hits else 0
        position = errors[0].position if errors else end
        facts = self.statements.facts_at(position)
        findings = [self._error(each, errors) for each in errors] or self._without_cause(facts)
        problems += (_Problem(v, _Weight.WARNING, position, []) for v in rules.disagreements(facts))
        for problem in problems:
            if problem.cause not in ("inconclusive", *(each.cause for each in findings)):
                findings.append(self._finding(problem, "warning"))
        return Report(facts, findings, _overview(facts))

    def _has(self, *marks: str) -> bool:
        return any(mark in self.marks for mark in marks)

    def _problems(self) -> list[_Problem]:
        """One for each cause, from its weightiest and earliest hit, in that order."""
        by_cause: dict[str, _Problem] = {}
        for problem in sorted(self._judged(), key=lambda each: (each.weight, each.position)):
            first = by_cause.setdefault(problem.cause, problem)
            if len(first.evidence) < _MOST_QUOTES and problem.evidence[0] not in first.evidence:
                first.evidence += problem.evidence
        return list(by_cause.values())

    def _judged(self) -> Iterator[_Problem]:
        for hit in self.hits:
            pattern = hit.pattern
            lacking = pattern.needs and not self._has(pattern.needs)
            if lacking or self._has(*pattern.without.split()):
                continue
            stated = {**pattern.values, **hit.captures}
            verdict = Verdict(pattern.cause) if pattern.cause else None
            if pattern.judge:
                captures = {**stated, "lead": hit.lead, "said": hit.said}
                verdict = JUDGES[pattern.judge](captures, self.statements.facts_at(hit.position))
            if verdict:
                # Facts are worded from their parsed form, not from the capture.
                wording = {name: stated[name] for name in stated.keys() - vars(Facts()).keys()}
                verdict = replace(verdict, values={**wording, **verdict.values})
                yield _Problem(verdict, self._weight(hit, verdict), hit.position, [hit.evidence])

    def _weight(self, hit: Hit, verdict: Verdict) -> _Weight:
        level = hit.pattern.level
        if level == "warning" or self._ran_regardless(hit, verdict):
            return _Weight.WARNING
        if level == "if-failed":
            failed = self._has("failure", "compile-error") or self._traceback_is_cut()
            return _Weight.LAST_RESORT if failed else _Weight.WARNING
        if level == "unless-warned":
            opener = [None, *_WARNING_OR_ERROR.finditer(hit.lead)][-1]
            if opener and opener["harmless"]:
                return _Weight.WARNING
            if opener and opener["warning"]:
                # The program caught the error. That matters only if it cannot do without.
                went_on = self._has("progress", "exception") and not self._has("operator-missing")
                return _Weight.WARNING if went_on else _Weight.GUESS
        return _Weight.GUESS if level == "guess" or verdict.guess else _Weight.SURE

    def _ran_regardless(self, hit: Hit, verdict: Verdict) -> bool:
        """Programs look for nvcc or an optional module as they start, and do without."""
        stage = causes.catalogue()[verdict.cause]["stage"]
        return (
            (stage == "setup" or verdict.cause == "extension-not-built")
            and not self._has("failure", "compile-error", "traceback", "exception")
            and any(
                each.last_position > hit.last_position for each in self.marks.get("progress", ())
            )
        )

    def _traceback_is_cut(self) -> bool:
        return self._has("traceback") and not self._has("exception")

    def _error(self, problem: _Problem, errors: list[_Problem]) -> Finding:
        """An error, or a mere note if it follows from another."""
        catalogue = causes.catalogue()
        explainers = catalogue[problem.cause].get("explained_by", ())
        for other in errors:
            by_stage = catalogue[other.cause]["stage"] in explainers
            if other.cause in explainers or (by_stage and other.weight <= problem.weight):
                finding = self._finding(problem, "note")
                summary = f"{finding.summary} This probably follows from {other.cause}."
                return replace(finding, summary=summary, fixes=())
        verdict = replace(problem.verdict, guess=problem.weight > _Weight.SURE)
        return self._finding(replace(problem, verdict=verdict), "error")

    def _finding(self, problem: _Problem, severity: Severity) -> Finding:
        facts = self.statements.facts_at(problem.position)
        rests_on = causes.catalogue()[problem.cause].get("rests_on", ())
        quotes = problem.evidence + self.statements.evidence_at(problem.position, *rests_on)
        evidence = sorted(dict.fromkeys(quotes), key=lambda each: each.line or 0)
        gpu = facts.gpus and facts.gpus[0].arch
        arch = releases.capability(gpu) if gpu else None
        return problem.verdict.finding(facts, severity, evidence, arch=arch, **self._context())

    def _context(self) -> dict[str, object]:
        return {name: self._has(name) for name in ("apex", "windows")}

    def _without_cause(self, facts: Facts) -> list[Finding]:
        """`inconclusive` if a build or a load went wrong, and at most a note otherwise."""

        def conclude(cause: str, mark: str, summary: str | None) -> list[Finding]:
            severity: Severity = "note" if cause == "none" else "error"
            evidence = [self.marks[mark][0].evidence]
            verdict = Verdict(cause, {"summary": summary})
            return [verdict.finding(facts, severity, evidence, **self._context())]

        unrelated = "This error is not about building or loading an extension."
        if self._has("compile-error"):
            summary = "The first compiler error matches no known cause; it may lie in the source."
            return conclude("inconclusive", "compile-error", summary)
        if self._has("unrelated"):
            return conclude("none", "unrelated", unrelated)
        if self._has("failure"):
            return conclude("inconclusive", "failure", None)
        if self._has("exception"):
            return conclude("none", "exception", unrelated)
        if self._traceback_is_cut():
            return conclude("inconclusive", "traceback", "The traceback stops before its error.")
        for mark in ("building", "opening"):
            if self._has(mark) and not self._ended_after(mark):
                summary = "The log shows a build starting, and stops before any error."
                return conclude("inconclusive", mark, summary)
        return []

    def _ended_after(self, mark: str) -> bool:
        # Opening lines also appear when an install is wrapped up, so their place says nothing.
        started = max(hit.last_position for hit in self.marks[mark]) if mark == "building" else 0
        endings = (*self.marks.get("finished", ()), *self.marks.get("progress", ()))
        return any(hit.last_position >= started for hit in endings)


def _errors_among(problems: list[_Problem]) -> list[_Problem]:
    """What to report as errors, the one to fix first at the front."""
    named = [each for each in problems if each.cause != "inconclusive"]
    errors = (
        [each for each in named if each.weight <= _Weight.GUESS]
        or [each for each in named if each.weight == _Weight.LAST_RESORT][:1]
        or [each for each in problems if each not in named and each.weight <= _Weight.GUESS]
    )
    present = {each.cause for each in errors}
    catalogue = causes.catalogue()
    return sorted(errors, key=lambda e: not present.isdisjoint(catalogue[e.cause].get("after", ())))


def _overview(facts: Facts) -> list[tuple[str, str]]:
    stated = {
        "Python": facts.python,
        "torch": facts.torch,
        "torch's CUDA": facts.torch_cuda,
        "nvcc": facts.nvcc,
        "gcc": facts.gcc,
        "driver": facts.driver,
    }
    versions = ", ".join(f"{name} {version}" for name, version in stated.items() if version)
    return [("In the log", versions)] if versions else []
