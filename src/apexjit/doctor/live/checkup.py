"""`apexjit doctor`: survey an environment, try it, and report."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from apexjit.doctor import causes, rules
from apexjit.doctor.live import apex, overview
from apexjit.doctor.live.environment import Environment, survey
from apexjit.doctor.live.interpreter import Python
from apexjit.doctor.live.obstacles import missing_path_entries, obstacles
from apexjit.doctor.live.programs import Environ
from apexjit.doctor.live.torch_files import Torch
from apexjit.doctor.live.trial import Trial, try_building, try_torch
from apexjit.doctor.report import Evidence, Finding, Report, Severity
from apexjit.doctor.rules import Verdict


def check(
    python: Python,
    environ: Environ = os.environ,
    *,
    quick: bool = False,
    build: bool = False,
    progress: Callable[[str], None] = lambda message: None,
) -> Report:
    """`quick` starts no child that imports torch. `build` makes every obstacle an error."""
    with ThreadPoolExecutor(1) as pool:
        wanted = not quick and "torch" in python.modules
        trying = pool.submit(try_torch, python, environ) if wanted else None
        environment = survey(python, environ)
        trial = trying.result() if trying else None
    if trial and trial.gpus:
        # torch knows best, and also answers where nvidia-smi is absent or too old.
        environment = replace(environment, driver=replace(environment.driver, gpus=trial.gpus))
    by_cause: dict[str, Finding] = {}
    for finding in _findings(environment, trial, build):
        by_cause.setdefault(finding.cause, finding)
    lines = overview.lines(environment, trial)
    report = Report(environment.facts(), list(by_cause.values()), lines)
    if not build or quick or report.cause != "none":
        return report
    progress("Nothing is in the way. Compiling a tiny extension, which takes about a minute.")
    failure = try_building(environment)
    outcome = "a tiny CUDA extension " + ("failed" if failure else "compiled, loaded and ran")
    findings = [*report.findings, *filter(None, [failure])]
    return Report(report.facts, findings, [*lines, ("Build", outcome)])


def _findings(environment: Environment, trial: Trial | None, build: bool) -> Iterator[Finding]:
    facts, torch, python = environment.facts(), environment.torch, environment.python
    if torch:
        yield from _running(environment, torch, trial)
        yield from _building(environment, torch, "error" if build else "warning")
    elif trial and trial.answer.status != 0:
        yield from trial.findings(environment)
    else:
        yield causes.finding("torch-missing", facts, executable=python.executable)
    yield from apex.findings(python, facts, Path.cwd())
    for verdict in missing_path_entries(environment):
        yield verdict.finding(facts, "warning")


def _running(environment: Environment, torch: Torch, trial: Trial | None) -> Iterator[Finding]:
    """What stops torch or apexjit from working."""
    facts, driver = environment.facts(), environment.driver
    works = trial is not None and "launched" in trial.steps
    if not works and (old_driver := rules.driver_against_torch(facts)):
        yield old_driver.finding(facts)
    elif not works and driver.failure and torch.cuda:
        # nvidia-smi also fails on a login node, where no GPU is expected.
        severity: Severity = "error" if "mismatch" in driver.failure else "warning"
        evidence = [Evidence(None, f"nvidia-smi: {driver.failure}")]
        yield causes.finding("driver-broken", facts, severity=severity, evidence=evidence)
    if trial:
        explained = not works and (rules.driver_against_torch(facts) or driver.failure)
        found = trial.findings(environment)
        yield from (each for each in found if not (explained and each.cause == "driver-broken"))
    if not overview.suits_apexjit(environment):
        severity = "error" if apex.has_apexjit(environment.python) else "note"
        yield causes.finding("torch-too-old-for-apexjit", facts, severity=severity)


def _building(environment: Environment, torch: Torch, severity: Severity) -> Iterator[Finding]:
    facts = environment.facts()
    if torch.cuda:
        yield from (each.finding(facts, severity) for each in obstacles(environment, torch))
        return
    # A CPU build on a machine without a GPU is what its owner wanted.
    if severity == "warning" and not facts.gpus:
        severity = "note"
    summary = f"torch {torch.version} is a ROCm build, so it builds no CUDA extensions."
    values: dict[str, object] = {"summary": summary if torch.hip else None}
    yield Verdict("cpu-only-torch", values).finding(facts, severity)
