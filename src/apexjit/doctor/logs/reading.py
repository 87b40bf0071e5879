"""Turn a log's hits into a report: which are errors, which comes first, and what follows from it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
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
    r"(?P<warning>warn(?:ing)?\b(?!\()|dlerror:|could not load dynamic library)"
    r"|original importerror|traceback|error: |, line \d",
    re.IGNORECASE,
)
#: The facts whose lines are quoted beside a cause's own.
_RESTS_ON = {
    "cuda-major-mismatch": ("nvcc", "torch_cuda"),
    "cuda-minor-mismatch": ("nvcc", "torch_cuda"),
    "toolkit-too-old-for-gpu": ("nvcc",),
    "toolkit-too-old-for-source": ("nvcc",),
    "host-compiler-too-new": ("nvcc", "gcc"),
    "host-compiler-too-old": ("gcc",),
    "driver-too-old": ("driver_cuda", "torch_cuda"),
}


@dataclass
class _Problem:
    verdict: Verdict
    level: str
    position: int
    evidence: list[Evidence] = field(default_factory=list)

    @property
    def rank(self) -> tuple[int, int]:
        levels = ("error", "guess", "if-failed", "warning")
        return levels.index(self.level), self.position


def explain(log: str | BinaryIO) -> Report:
    """Raises InputError for input that is empty, too long or not text."""
    return _Reading(scan(blocks(log))).report()


class _Reading:
    def __init__(self, hits: list[Hit]) -> None:
        self.hits = hits
        self.statements = Statements(hits)
        self.marks: dict[str, list[Hit]] = {}
        for hit in hits:
            if hit.pattern.mark:
                self.marks.setdefault(hit.pattern.mark, []).append(hit)

    def report(self) -> Report:
        problems = self._problems()
        errors = [each for each in problems if each.level in ("error", "guess")]
        # A message that names no cause gives way to any that does.
        errors = [each for each in errors if each.verdict.cause != "inconclusive"] or errors
        if not errors and self.marks.keys() & {"failure", "compile-error", "traceback"}:
            errors = [each for each in problems if each.level == "if-failed"][:1]
        position = errors[0].position if errors else self.hits[-1].position if self.hits else 0
        facts = self.statements.facts_at(position)
        findings = [self._error(problem, errors) for problem in errors] or self._without_cause(
            facts
        )
        warnings = [each for each in problems if each.level in ("if-failed", "warning")]
        warnings += (_Problem(each, "warning", position) for each in rules.disagreements(facts))
        for warning in warnings:
            if all(finding.cause != warning.verdict.cause for finding in findings):
                findings.append(self._finding(warning, "warning"))
        return Report(facts, findings, _overview(facts))

    def _problems(self) -> list[_Problem]:
        """One for each cause, from its strongest and earliest hit, best first."""
        by_cause: dict[str, _Problem] = {}
        for problem in sorted(self._judged(), key=lambda each: each.rank):
            first = by_cause.setdefault(problem.verdict.cause, problem)
            if len(first.evidence) < _MOST_QUOTES and problem.evidence[0] not in first.evidence:
                first.evidence += problem.evidence
        return list(by_cause.values())

    def _judged(self) -> Iterator[_Problem]:
        for hit in self.hits:
            pattern = hit.pattern
            if pattern.without in self.marks or (pattern.needs and pattern.needs not in self.marks):
                continue
            stated = {**pattern.values, **hit.captures}
            verdict = Verdict(pattern.cause) if pattern.cause else None
            if pattern.judge:
                facts = self.statements.facts_at(hit.position)
                verdict = JUDGES[pattern.judge](
                    {**stated, "lead": hit.lead, "said": hit.said}, facts
                )
            if verdict:
                level = _level(hit, verdict)
                # Facts are worded from their parsed form, not from the capture.
                wording = {name: stated[name] for name in stated.keys() - vars(Facts()).keys()}
                verdict = replace(verdict, values=wording | verdict.values)
                yield _Problem(verdict, level, hit.position, [hit.evidence])

    def _error(self, problem: _Problem, errors: list[_Problem]) -> Finding:
        """An error, or a mere note if it follows from another."""
        catalogue = causes.catalogue()
        explainers = catalogue[problem.verdict.cause].get("explained_by", ())
        for other in errors:
            cause = other.verdict.cause
            by_name = cause in explainers
            by_stage = catalogue[cause]["stage"] in explainers and other.level <= problem.level
            if by_name or by_stage:
                finding = self._finding(problem, "note")
                summary = f"{finding.summary} This probably follows from {cause}."
                return replace(finding, summary=summary, fixes=())
        guessed = replace(problem.verdict, guess=problem.level != "error")
        return self._finding(replace(problem, verdict=guessed), "error")

    def _finding(self, problem: _Problem, severity: Severity) -> Finding:
        facts = self.statements.facts_at(problem.position)
        verdict = problem.verdict
        cited = self.statements.evidence_at(problem.position, *_RESTS_ON.get(verdict.cause, ()))
        evidence = sorted(dict.fromkeys(problem.evidence + cited), key=lambda each: each.line or 0)
        if verdict.values.get("apex_cublaslt") and "apex" not in self.marks:
            verdict = replace(verdict, values={**verdict.values, "apex_cublaslt": False})
        gpu = facts.gpus and facts.gpus[0].arch
        arch = releases.capability(gpu) if gpu else None
        return verdict.finding(facts, severity, evidence, arch=arch, **self._context())

    def _context(self) -> dict[str, object]:
        return {name: name in self.marks for name in ("apex", "windows")}

    def _without_cause(self, facts: Facts) -> list[Finding]:
        """`inconclusive` if a build or a load went wrong, and at most a note otherwise."""
        if "compile-error" in self.marks:
            mark = "compile-error"
            summary = "The first compiler error matches no known cause; it may lie in the source."
        elif "failure" in self.marks:
            mark, summary = "failure", None
        elif "build" in self.marks and not self.marks.keys() & {"finished", "exception"}:
            mark, summary = "build", "The log shows a build starting, and stops before any error."
        elif "exception" in self.marks:
            evidence = [self.marks["exception"][0].evidence]
            summary = "This error is not about building or loading an extension."
            return [Finding("none", "note", summary, evidence)]
        else:
            return []
        verdict = Verdict("inconclusive", {"summary": summary})
        return [verdict.finding(facts, "error", [self.marks[mark][0].evidence], **self._context())]


def _level(hit: Hit, verdict: Verdict) -> str:
    level = hit.pattern.level
    if level == "unless-warned":
        openers = list(_WARNING_OR_ERROR.finditer(hit.lead))
        if openers and openers[-1]["warning"] and "original importerror" not in hit.lead.lower():
            return "warning"
        level = "error"
    return "guess" if level == "error" and verdict.guess else level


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
