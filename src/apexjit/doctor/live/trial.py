"""Try things for real, each in a child process: torch and one kernel, or a tiny extension."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from apexjit.doctor import causes, logs, rules
from apexjit.doctor.facts import Facts, Gpu
from apexjit.doctor.live import probes
from apexjit.doctor.live.apex import has_apexjit
from apexjit.doctor.live.environment import Environment
from apexjit.doctor.live.interpreter import Python
from apexjit.doctor.live.programs import Answer, Environ, ask
from apexjit.doctor.report import Evidence, Finding, InputError

SAMPLE = Path(__file__).parents[1] / "sample"
# Generous, because a first import from a network drive can take minutes.
_IMPORT_SECONDS, _BUILD_SECONDS = 180, 1200
_USE_SAMPLE = """
import torch, apexjit_sample
ones = torch.ones(3, device="cuda" if torch.cuda.is_available() else "cpu")
assert apexjit_sample.add_one(ones).tolist() == [2, 2, 2]
"""


@dataclass(frozen=True)
class Trial:
    """How far the child got: probes/first_kernel.py has the keys of `steps`."""

    steps: dict[str, Any]
    answer: Answer

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        listed = self.steps.get("gpus", ())
        return tuple(Gpu(name, 10 * major + minor) for name, (major, minor) in listed)

    def findings(self, environment: Environment) -> Iterator[Finding]:
        facts, steps = environment.facts(), self.steps
        if self.answer.status != 0 and "launched" in steps:
            reason = _last_line(self.answer)
            yield causes.finding("kernels-unavailable", facts, reason=reason)
        elif self.answer.status != 0:
            yield self._torch_failure(environment, facts)
        elif (
            not steps.get("available") and facts.torch_cuda and (facts.gpus or steps["complaints"])
        ):
            said = Answer(0, "\n".join(steps["complaints"]))
            # torch before 1.8 complains even on a machine that simply has no GPU.
            if facts.gpus or "no NVIDIA driver" not in said.output:
                summary = "torch cannot use the GPU: torch.cuda.is_available() is False."
                yield _explained(said, causes.finding("driver-broken", facts, summary=summary))
        elif (route := steps.get("kernels")) and route["path"] == "torch":
            chosen = environment.environ.get("APEXJIT_BACKEND") == "torch"
            yield causes.finding(
                "kernels-unavailable",
                facts,
                severity="note" if chosen else "warning",
                reason=route["reason"],
            )

    def _torch_failure(self, environment: Environment, facts: Facts) -> Finding:
        built = re.findall(r"(sm|compute)_(\d+)", " ".join(self.steps.get("archs", ())))
        archs = [int(arch) for kind, arch in built if kind == "sm"]
        ptx_archs = [int(arch) for kind, arch in built if kind == "compute"]
        gpu = self.gpus[0].arch if self.gpus else None
        if built and gpu and not rules.runs_on(gpu, archs, ptx_archs):
            return rules.no_code_for(gpu, "torch", archs).finding(facts)
        when = "on the GPU" if "imported" in self.steps else "on import"
        executable = environment.python.executable
        broken = causes.finding("torch-broken", facts, when=when, executable=executable)
        known = _explained(self.answer, broken)
        if known.cause == broken.cause:
            return known
        # The catalogue's advice to rebuild an extension does not fit torch itself.
        fixes = [fix for fix in known.fixes if "--no-build-isolation" not in (fix.command or "")]
        summary = f"{broken.summary} {known.summary}"
        return replace(known, summary=summary, fixes=(*fixes, *broken.fixes))


def try_torch(python: Python, environ: Environ) -> Trial:
    arguments = ["apexjit"] if has_apexjit(python) else []
    return Trial(
        *probes.run("first_kernel", python.executable, environ, *arguments, seconds=_IMPORT_SECONDS)
    )


def try_building(environment: Environment) -> Finding | None:
    """Compile, import and call the sample extension in a temporary folder. None if that works."""
    python = environment.python.executable
    with tempfile.TemporaryDirectory(prefix="apexjit-") as temporary:
        folder = Path(shutil.copytree(SAMPLE, Path(temporary, "sample")))
        for step in (["setup.py", "build_ext", "--inplace"], ["-c", _USE_SAMPLE]):
            answer = ask([python, "-B", *step], environment.environ, _BUILD_SECONDS, folder)
            if answer.status != 0:
                summary = (
                    "A tiny extension fails to build or load here, for no cause that is known."
                )
                unknown = Finding("inconclusive", "error", summary)
                return _explained(answer, unknown)
    return None


def _explained(answer: Answer, fallback: Finding) -> Finding:
    """The cause that a child's output shows, or else `fallback` with that output's gist."""
    evidence = [Evidence(None, _last_line(answer))] if answer.output or answer.status else []
    try:
        report = logs.explain(answer.output)
    except InputError:
        return replace(fallback, evidence=evidence)
    if report.cause == "none":
        return replace(fallback, evidence=evidence)
    found = report.findings[0]
    quotes = [Evidence(None, each.text) for each in found.evidence]
    if report.cause == "inconclusive":
        return replace(fallback, evidence=list(dict.fromkeys(quotes + evidence)))
    return replace(found, evidence=quotes)


def _last_line(answer: Answer) -> str:
    if answer.status is not None and answer.status < 0:
        return f"the process was ended by signal {-answer.status}"
    return answer.output.strip().rpartition("\n")[2][:400] or f"exit status {answer.status}"
