"""Turn the choices into the settings of a build, and bring about what they need."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from apexjit.doctor import causes
from apexjit.doctor.facts import Facts
from apexjit.doctor.live.compilers import Compiler
from apexjit.doctor.live.environment import Environment
from apexjit.doctor.live.programs import Environ, matching
from apexjit.doctor.live.toolkits import Toolkit
from apexjit.doctor.live.torch_files import Torch
from apexjit.doctor.report import Finding, InputError
from apexjit.toolkit import archs, jobs, layout, paths
from apexjit.toolkit.choice import Chooser
from apexjit.toolkit.downloads import Download, Supply
from apexjit.toolkit.errors import Failure, FetchError
from apexjit.toolkit.installer import Installer
from apexjit.toolkit.layout import LinkFolder
from apexjit.toolkit.shell import Settings

_NVCC_READS_FLAGS = Version("11.5")


@dataclass(frozen=True)
class Request:
    archs: Sequence[str] = ()
    allow_minor_mismatch: bool = False
    #: This machine's GPUs say nothing about those of another.
    for_another_machine: bool = False


@dataclass(frozen=True)
class Plan:
    environment: Environment
    torch: Torch
    toolkit: Toolkit
    compiler: Compiler
    settings: Settings
    #: What must come into the cache before the settings work.
    downloads: Sequence[Download]
    links: Sequence[LinkFolder | paths.Aliases]
    warnings: Sequence[Finding]

    def facts(self) -> Facts:
        """What the doctor would find with these settings in force."""
        compiler, home = self.compiler, self.settings.values["CUDA_HOME"]
        facts = replace(self.environment, cxx=compiler, nvcc_host=compiler).facts()
        return replace(facts, nvcc=self.toolkit.version, cuda_home=home)

    def overview(self) -> list[tuple[str, str]]:
        compiler, values = self.compiler, self.settings.values
        listed = values["TORCH_CUDA_ARCH_LIST"]
        hint = " (fewer, with --arch, build faster)" if listed.count(";") > 2 else ""
        return [
            ("python", str(self.environment.python.executable)),
            ("torch", f"{self.torch.version}, built with CUDA {self.torch.cuda}"),
            ("toolkit", f"CUDA {self.toolkit.version} in {self.toolkit.home}"),
            ("compiler", f"{compiler.family} {compiler.version} at {compiler.path}"),
            ("archs", listed + hint),
            ("jobs", values["MAX_JOBS"]),
            *(("to fetch", f"{each.title} from {each.source}") for each in self.downloads),
        ]

    def as_json(self) -> dict[str, object]:
        return {
            "python": str(self.environment.python.executable),
            "toolkit": {
                "version": str(self.toolkit.version),
                "home": self.settings.values["CUDA_HOME"],
            },
            "env": self.settings.resolved(self.environment.environ),
            "fetch": [{"what": each.title, "from": each.source} for each in self.downloads],
            "warnings": [{"cause": each.cause, "summary": each.summary} for each in self.warnings],
        }


def make(environment: Environment, request: Request, supply: Supply) -> Plan:
    """Decide everything, and change nothing."""
    if sys.platform != "linux":
        raise InputError("`apexjit env` and `apexjit build` need Linux. On Windows, use WSL.")
    torch, python, environ = environment.torch, environment.python, environment.environ
    if torch is None:
        facts = environment.facts()
        raise Failure(causes.finding("torch-missing", facts, executable=python.executable))
    if torch.cuda is None:
        raise Failure(causes.finding("cpu-only-torch", environment.facts()))

    chooser = Chooser(environment, torch, torch.cuda, supply)
    toolkit = chooser.toolkit()
    mismatched = toolkit.version != torch.cuda
    poses_as = torch.cuda if mismatched and request.allow_minor_mismatch else None
    compiler = chooser.compiler(toolkit, poses_as)
    gpus = () if request.for_another_machine else environment.driver.gpus
    inherited = environ.get("TORCH_CUDA_ARCH_LIST", "")
    arch_list, left_out = archs.Range(torch, toolkit).choose(request.archs, inherited, gpus)

    paths.require_safe_for_nvcc(toolkit.home, torch.folder)
    aliases = paths.Aliases()
    home, programs, link_folders = _place(toolkit, environment, poses_as)
    home, compilers = aliases.of(home), aliases.of(compiler.path.parent)
    prepended = {"PATH": [aliases.of(programs.parent) / programs.name]}
    if "conda" in compiler.path.name and (headers := layout.multiarch_headers(python)):
        link_folders.append(headers)
        prepended["CPATH"] = [aliases.of(headers.folder)]
    values = {
        "CUDA_HOME": home,
        "CUDA_PATH": home,
        "CC": compilers / compiler.c_compiler.name,
        "CXX": compilers / compiler.path.name,
        # CMake's names for nvcc and its host compiler.
        "CUDACXX": home / "bin" / "nvcc",
        "CUDAHOSTCXX": compilers / compiler.path.name,
        "TORCH_CUDA_ARCH_LIST": ";".join(arch_list),
        "FORCE_CUDA": 1,
        **_parallelism(toolkit, len(arch_list), environ),
    }
    if _names_another_nvcc(environ, home):
        values["PYTORCH_NVCC"] = values["CUDACXX"]
    settings = Settings({name: str(value) for name, value in values.items()}, prepended)
    return Plan(
        environment,
        torch,
        toolkit,
        compiler,
        settings,
        chooser.downloads,
        [*link_folders, aliases],
        [*chooser.warnings, *left_out],
    )


def prepare(
    environment: Environment, request: Request, supply: Supply, installer: Installer
) -> Plan:
    """Return a plan whose settings work, after fetching what it takes.

    Each download is followed by a new plan, which reads the real toolkit's own limits, or falls
    back on what is installed if the download failed.
    """
    while (plan := make(environment, request, supply)).downloads:
        download = plan.downloads[0]
        try:
            if not download.entry.exists():
                download.fetch(installer)
            # Heard of again only if the next plan finds that it does not run.
            supply.failures[download] = f"what is in {download.entry} does not run; delete it"
        except FetchError as error:
            supply.failures[download] = str(error)
    for links in plan.links:
        links.create()
    return plan


def _place(
    toolkit: Toolkit, environment: Environment, poses_as: Version | None
) -> tuple[Path, Path, list[LinkFolder]]:
    """Return CUDA_HOME, the folder for PATH, and the link folders that those lie in."""
    home, python = toolkit.home.absolute(), environment.python
    gains_files = len(layout.still_missing(toolkit, python)) < len(toolkit.missing)
    relocated = poses_as or gains_files or not home.exists()
    # /usr/bin or a conda environment at the front of PATH would change which Python runs.
    if not relocated and not matching(home / "bin", "python*"):
        return home, home / "bin", []
    links = layout.cuda_home(toolkit, python, poses_as)
    return links.folder if relocated else home, links.folder / "bin", [links]


def _parallelism(toolkit: Toolkit, arch_count: int, environ: Environ) -> dict[str, object]:
    """A user who has set MAX_JOBS wants no more compilers than that."""
    if chosen := environ.get("MAX_JOBS"):
        return {"MAX_JOBS": chosen}
    capacity = jobs.capacity()
    values: dict[str, object] = {"MAX_JOBS": capacity.jobs}
    threads = capacity.threads(arch_count)
    if threads > 1 and toolkit.version >= _NVCC_READS_FLAGS:
        # First, so that a project's own --threads wins.
        flags = f"--threads={threads} {environ.get('NVCC_PREPEND_FLAGS', '')}"
        values["NVCC_PREPEND_FLAGS"] = flags.strip()
    return values


def _names_another_nvcc(environ: Environ, home: Path) -> bool:
    """PYTORCH_NVCC overrides CUDA_HOME. "sccache nvcc" may stay, as it goes through PATH."""
    paths = re.findall(r"\S*/nvcc\b", environ.get("PYTORCH_NVCC", ""))
    return any(not Path(path).is_relative_to(home) for path in paths)
