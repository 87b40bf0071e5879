"""Build a wheel with a plan's settings, check it, and only then install or deliver it."""

import logging
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from packaging.utils import canonicalize_name

from apexjit.doctor import logs
from apexjit.doctor.report import Evidence, Finding, Fix, InputError
from apexjit.toolkit import cache, paths, requirements, source, undo, wheels
from apexjit.toolkit.errors import Failure, advised
from apexjit.toolkit.installer import Installer
from apexjit.toolkit.plan import Plan
from apexjit.toolkit.processes import Log, uninterrupted, without_credentials
from apexjit.toolkit.shell import Settings
from apexjit.toolkit.source import Source

_LOAD_PROBE = Path(__file__).with_name("load_probe.py")
_NINJA_STEP = re.compile(r"\s*(\[\d+/\d+\]) .* -c (?:.*/)?(\S+\.c(?:u|c|pp|xx)?)'? ")
_NOT_TRIED = "Could not try all of"
_LINES_QUOTED = 12
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    name: str
    version: str
    #: The compiled files that were imported, relative to site-packages.
    modules: list[str]
    #: Where the wheel was put, if it was not installed.
    wheel: Path | None
    log: Path

    def summary(self) -> str:
        if self.wheel:
            return str(self.wheel)
        return f"Installed {self.name} {self.version}, with GPU code in it."

    def as_json(self) -> dict[str, object]:
        paths = {"wheel": self.wheel and str(self.wheel), "log": str(self.log)}
        return {"cause": "none", **vars(self), **paths}


def new_log(origin: Source) -> Log:
    return Log(cache.new_build_log(origin.label), _relay)


def _relay(line: str) -> None:
    if step := _NINJA_STEP.match(line):
        _logger.info("%s %s", *step.groups())
    elif line.startswith(_NOT_TRIED):
        _logger.warning("%s", line)
    _logger.debug("%s", line)


@dataclass(frozen=True)
class Build:
    plan: Plan
    installer: Installer
    log: Log

    def run(self, origin: Source, wheel_dir: Path | None = None) -> Outcome:
        """Install what `origin` builds, or with `wheel_dir` put its wheel there."""
        if wheel_dir:
            wheel_dir.mkdir(parents=True, exist_ok=True)
        self.log.write(f"{self._heading}\n{self.plan.settings.script('bash')}")
        kept = self.log.path.parent
        try:
            with tempfile.TemporaryDirectory("", "apexjit-", paths.temporary_folder()) as scratch:
                wheel = Path(shutil.move(self._compile(origin, Path(scratch)), kept))
            # Not under /tmp, where many clusters forbid loading code.
            with tempfile.TemporaryDirectory(dir=kept) as scratch:
                outcome = self._accept(wheel, origin, wheel_dir, Path(scratch))
        except Failure as failure:
            # A wheel that was refused stays, as it may have taken an hour to build.
            failure.overview += [("wheel, not installed", str(each)) for each in kept.glob("*.whl")]
            failure.overview.append(("log", str(self.log.path)))
            failure.facts = self.plan.facts()
            raise
        wheel.unlink()
        return outcome

    @property
    def _heading(self) -> str:
        """The log's first line, from which `explain` learns the torch."""
        return f"torch.__version__ = {self.plan.torch.version}"

    def _compile(self, origin: Source, scratch: Path) -> Path:
        projects = [source.clean_copy(origin.folder, scratch)] if origin.folder else []
        target = str(projects[0]) if projects else origin.text
        command = self.installer.wheel(target, scratch / "dist")
        pip_scratch = scratch / "tmp"
        pip_scratch.mkdir()
        python, tried, start = self.plan.environment.python, None, 0
        while (tools := self._lacking_tools(projects)) != tried:
            folder = requirements.build_tools(python, tools, self.installer) if tools else None
            _logger.info("Building; the log is %s", self.log.path)
            tried, start = tools, self.log.path.stat().st_size
            if self.log.run(command, {**self._environ(folder), "TMPDIR": str(pip_scratch)}):
                return _only_wheel(scratch / "dist")
            # What an sdist or a repository declares is known only now that pip has unpacked it.
            projects += [*pip_scratch.glob("pip-req-build-*"), *pip_scratch.glob("pip-wheel-*/*")]
        raise self._explained("The build failed.", start)

    def _accept(
        self, wheel: Path, origin: Source, wheel_dir: Path | None, scratch: Path
    ) -> Outcome:
        contents = wheels.unpack(wheel, scratch / "unpacked")
        self._check_gpu_code(contents)
        self._check_import(contents)
        delivered = None
        if wheel_dir:
            delivered = _deliver(wheel, wheel_dir / wheels.labelled_name(wheel, self.plan.torch))
        else:
            self._check_overwrites(contents)
            self._install(wheel, contents, origin.extras, scratch)
        metadata = contents.distribution
        return Outcome(metadata.name, metadata.version, contents.modules, delivered, self.log.path)

    def _lacking_tools(self, projects: Sequence[Path]) -> list[str]:
        python, torch = self.plan.environment.python, self.plan.torch
        lacking = requirements.for_building(python, torch, self._environ(), projects)
        return [*self.installer.build_tools, *lacking]

    def _environ(self, tools: Path | None = None) -> dict[str, str]:
        environ = self.installer.environ()
        # The environment need not be active, and its own ninja and cmake must be found.
        scripts = Settings({}, {"PATH": [self.plan.environment.python.scripts]})
        aside = Settings({}, {"PATH": [tools / "bin"], "PYTHONPATH": [tools]} if tools else {})
        for settings in (scripts, aside, self.plan.settings):
            environ |= settings.resolved(environ)
        return environ

    def _check_gpu_code(self, contents: wheels.Contents) -> None:
        compiled = contents.compiled
        if any(each.has_gpu_code for each in compiled):
            return
        found = "none of its compiled modules holds GPU code" if compiled else "it compiled nothing"
        raise Failure.of(
            "built-without-cuda",
            f"{contents.distribution.name} built, but {found}, although FORCE_CUDA=1 was set and "
            "nvcc was on PATH.",
            Fix(
                "See what its setup.py asks for. Some want a visible GPU, and some a switch: set "
                "a variable before the command, or give pip's --config-settings after `--`."
            ),
            Fix("If it is meant to have no kernels of its own, install the kept wheel with pip."),
        )

    def _check_import(self, contents: wheels.Contents) -> None:
        modules = contents.modules
        _logger.info("Importing %s", ", ".join(modules))
        python = self.plan.environment.python.executable
        command = list(map(str, (python, "-u", "-B", _LOAD_PROBE, contents.folder, *modules)))
        # Without the build's settings, as it will be imported from now on.
        self._must(command, "The extension built, but does not import.")

    def _check_overwrites(self, contents: wheels.Contents) -> None:
        python = self.plan.environment.python
        findings = [
            Finding(
                "would-overwrite",
                "error",
                f"Installing {contents.distribution.name} would overwrite files of {owner}.",
                [Evidence(None, str(file)) for file in files[:_LINES_QUOTED]],
                [Fix(f"Uninstall {owner} first, or name another environment with --python.")],
            )
            for owner, files in contents.overwrites(python).items()
        ]
        if findings:
            raise Failure(*findings)

    def _install(
        self, wheel: Path, contents: wheels.Contents, extras: Sequence[str], scratch: Path
    ) -> None:
        python, metadata = self.plan.environment.python, contents.distribution
        if canonicalize_name(metadata.name) in ("torch", "triton"):
            summary = f"This is {metadata.name} itself, which apexjit never changes."
            raise Failure.of("would-overwrite", summary)
        declared = metadata.requires if self.installer.with_dependencies else None
        needs = requirements.for_running(declared or (), extras, python)
        with undo.on_failure(needs, python, self.installer, self.log):
            if needs:
                self._install_dependencies(needs, scratch)
            command = self.installer.install("--no-deps", "--force-reinstall", str(wheel))
            # Stopped halfway, pip would leave neither the old version nor the new.
            with uninterrupted():
                self._must(command, "The wheel could not be installed.")

    def _install_dependencies(self, needs: list[str], scratch: Path) -> None:
        _logger.info("Installing its dependencies: %s", without_credentials(", ".join(needs)))
        pins = scratch / "torch-stays.txt"
        pins.write_text(requirements.torch_pins(self.plan.environment.python), encoding="utf-8")
        self._must(
            self.installer.install(f"--constraint={pins}", *needs),
            "Its dependencies could not be installed beside this torch. "
            "`-- --no-deps` leaves them out.",
        )

    def _must(self, command: Sequence[str], summary: str) -> None:
        start = self.log.path.stat().st_size
        if not self.log.run(command, self.installer.environ()):
            raise self._explained(summary, start)

    def _explained(self, summary: str, start: int) -> Failure:
        """Explain the step that failed, whose output begins `start` bytes into the log."""
        whole = self.log.path.read_bytes()
        # Earlier steps are blanked out rather than cut, so that line numbers stay true.
        text = "\n" * whole.count(b"\n", 0, start) + whole[start:].decode(errors="replace")
        report = logs.explain(self._heading + text)
        if report.cause not in ("none", "inconclusive"):
            return Failure(*map(advised, report.findings))
        return Failure(Finding("build-failed", "error", summary, _telling_lines(text)))


def _telling_lines(text: str) -> list[Evidence]:
    """The compiler's errors; else what a failed ninja step printed; else any errors, or the end."""
    numbered = enumerate(map(str.strip, text.split("\n")), 1)
    lines = [Evidence(number, line) for number, line in numbered if line]

    def matching(pattern: str) -> list[Evidence]:
        return [each for each in lines if re.search(pattern, each.text)]

    # ninja prints the step's target and its command, and then its output.
    failed = [lines.index(each) + 2 for each in matching(r"^FAILED: ")[:1]]
    output = (each for start in failed for each in lines[start:])
    of_step = list(takewhile(lambda each: not re.match(r"ninja: |\[\d+/", each.text), output))
    of_compiler = matching(r"[\d)]: (fatal |catastrophic )?error")
    found = of_compiler or of_step or matching(r"(?<! as )(error|Error|ERROR): ")
    return found[:_LINES_QUOTED] or lines[-_LINES_QUOTED:]


def _only_wheel(folder: Path) -> Path:
    built = list(folder.glob("*.whl"))
    if len(built) != 1:
        raise InputError(f"pip made {len(built)} wheels, not one. Give one source at a time.")
    return built[0]


def _deliver(wheel: Path, destination: Path) -> Path:
    with tempfile.TemporaryDirectory(dir=destination.parent) as partial:
        return Path(shutil.copy(wheel, partial)).replace(destination)
