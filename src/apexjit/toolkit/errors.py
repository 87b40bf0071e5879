"""How this package gives up."""

from dataclasses import replace

from apexjit.doctor.facts import Facts
from apexjit.doctor.report import Finding, Fix


class Failure(Exception):
    """The work cannot go on. The findings say why, and the command line prints them as a report."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__(findings[0].summary)
        self.findings = findings
        #: Those of the build, where they differ from the environment's.
        self.facts: Facts | None = None
        #: Labelled paths that the user may want to open.
        self.overview: list[tuple[str, str]] = []

    @classmethod
    def of(cls, cause: str, summary: str, *fixes: Fix) -> "Failure":
        return cls(Finding(cause, "error", summary, fixes=fixes))


class FetchError(Exception):
    """A download did not succeed, and left nothing behind."""


def advised(finding: Finding, first: Fix | None = None) -> Finding:
    """One of the doctor's findings, led by our own advice and without its advice to call us."""
    fixes = [fix for fix in finding.fixes if fix.command != "apexjit build ."]
    return replace(finding, fixes=(first, *fixes) if first else tuple(fixes))
