"""Findings, and the report that holds them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

from apexjit.doctor.facts import Facts

Severity = Literal["error", "warning", "note"]
_SEVERITIES = ("error", "warning", "note")


class InputError(Exception):
    """The user named something that cannot be examined. The message is one line."""


@dataclass(frozen=True)
class Evidence:
    #: Counted from 1 in the log; None for what was seen in an environment or a binary.
    line: int | None
    text: str


@dataclass(frozen=True)
class Fix:
    text: str
    command: str | None = None


@dataclass(frozen=True)
class Finding:
    cause: str
    severity: Severity
    summary: str
    evidence: Sequence[Evidence] = ()
    fixes: Sequence[Fix] = ()


@dataclass
class Report:
    facts: Facts
    #: Kept in order of severity, and within that in the order given.
    findings: Sequence[Finding]
    #: What was examined, as labelled lines for a person to read.
    overview: Sequence[tuple[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.findings = sorted(self.findings, key=lambda each: _SEVERITIES.index(each.severity))

    @property
    def cause(self) -> str:
        """The cause of the first error (which may be `inconclusive`), or `none`."""
        return next((each.cause for each in self.findings if each.severity == "error"), "none")

    @property
    def exit_status(self) -> int:
        return {"none": 0, "inconclusive": 3}.get(self.cause, 1)

    def as_json(self) -> dict[str, object]:
        return {
            "cause": self.cause,
            "facts": self.facts.as_json(),
            "findings": [asdict(finding) for finding in self.findings],
            "overview": [{"label": label, "text": text} for label, text in self.overview],
        }
