"""Choose a toolkit and a host compiler: among those installed, else among those to be fetched."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from apexjit.doctor import causes, releases, rules
from apexjit.doctor.facts import Facts
from apexjit.doctor.live.compilers import Compiler, accepted_majors, inspect_compiler
from apexjit.doctor.live.environment import Environment
from apexjit.doctor.live.programs import ask, read
from apexjit.doctor.live.toolkits import Toolkit, clashes_with_glibc, inspect_toolkit
from apexjit.doctor.live.torch_files import Torch
from apexjit.doctor.releases import Family
from apexjit.doctor.report import Finding, Fix
from apexjit.toolkit import downloads, layout
from apexjit.toolkit.downloads import Download, Supply
from apexjit.toolkit.errors import Failure, advised

# The newest gcc whose output a libstdc++ can run, by its last GLIBCXX_3.4.N symbol version.
_GCC_OF_GLIBCXX = {22: 6, 24: 7, 25: 8, 26: 9, 28: 10, 29: 11, 30: 12, 32: 13, 33: 14, 34: 15}
_MAP_LIBSTDCXX = "import ctypes; ctypes.CDLL('libstdc++.so.6'); print(*open('/proc/self/maps'))"


@dataclass
class Chooser:
    """Makes the choices for one plan, and notes the downloads and warnings that they call for."""

    environment: Environment
    torch: Torch
    cuda: Version
    supply: Supply
    downloads: list[Download] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)

    def toolkit(self) -> Toolkit:
        """Take torch's own version, installed or else fetched, before the nearest minor one."""
        installed = self._installed_toolkits()
        fitting = [each for each in installed if each.version.major == self.cuda.major]
        best = min(fitting, key=self._rank, default=None)
        if best and best.version == self.cuda and not self._flaw(best):
            return best
        download, obstacle = downloads.cuda(self.cuda), None
        if download is None:
            obstacle = Fix(f"apexjit can fetch CUDA 12 and later, but not CUDA {self.cuda}.")
        elif all(each.home != download.home for each in fitting):
            obstacle = self.supply.obstacle(download)
            if obstacle is None:
                self.downloads.append(download)
                archs = releases.archs_of(self.cuda)
                limits = releases.cuda_releases().get(self.cuda)
                newest = limits.newest_compiler if limits else {}
                return Toolkit(download.home, self.cuda, download.source, (), {}, archs, newest)
        if best is None:
            raise Failure(advised(self._no_toolkit(installed), obstacle))
        if best.version != self.cuda:
            summary = (
                f"Using CUDA {best.version}, as torch's own {self.cuda} is not available. torch "
                "allows that; if a project refuses it, add --allow-minor-mismatch."
            )
            self._warn("cuda-minor-mismatch", summary, obstacle)
        if flaw := self._flaw(best):
            self._warn(flaw.cause, flaw.summary, obstacle)
        return best

    def compiler(self, toolkit: Toolkit, poses_as: Version | None) -> Compiler:
        """Take an installed compiler that nvcc and torch accept, or else conda-forge's gcc."""

        def accepted(family: Family) -> range:
            # torch goes by the version that nvcc reports, nvcc by its real one.
            reported = replace(toolkit, version=poses_as or toolkit.version)
            return accepted_majors(family, self.torch, reported)

        runtime = self._gcc_of_runtime()
        fitting = [
            each
            for each in self.environment.compilers
            if each.version.major in accepted(each.family)
        ]
        best = min(fitting, key=lambda each: self._compiler_rank(each, runtime), default=None)
        glibc = self.environment.python.glibc
        headers = replace(toolkit, home=layout.headers_and_libraries(toolkit.home))
        if best and ("conda" in best.path.name or not clashes_with_glibc(headers, glibc)):
            return best
        # conda-forge's gcc brings the headers of an older glibc.
        majors = accepted("gcc")
        major = max(majors.start, min(runtime or majors.start, majors.stop - 1))
        download = downloads.gcc(major, glibc)
        if fetched := inspect_compiler(download.program, self.environment.environ):
            return fetched
        obstacle = self.supply.obstacle(download)
        if obstacle is None:
            self.downloads.append(download)
            return Compiler(download.program, "gcc", Version(str(major)))
        if best:
            summary = f"CUDA {toolkit.version}'s headers clash with those of glibc {glibc}."
            self._warn("glibc-header-clash", summary, obstacle)
            return best
        refused = next(iter(self.environment.compilers), None)
        verdict = refused and rules.compiler_against_range(
            refused.family, refused.version, accepted(refused.family)
        )
        verdict = verdict or rules.Verdict("host-compiler-missing")
        raise Failure(advised(verdict.finding(self._facts(toolkit)), obstacle))

    def _warn(self, cause: str, summary: str, fix: Fix | None) -> None:
        self.warnings.append(Finding(cause, "warning", summary, fixes=[fix] if fix else []))

    def _installed_toolkits(self) -> list[Toolkit]:
        # After `eval "$(apexjit env)"` our own link folder is found, maybe another Python's.
        found = self.environment.toolkits
        homes = [layout.origin(each.home) or each for each in found]
        homes += downloads.fetched_toolkits(self.cuda.major)
        toolkits = (
            inspect_toolkit(each, "apexjit", self.environment.environ)
            if isinstance(each, Path)
            else each
            for each in homes
        )
        return list(filter(None, toolkits))

    def _rank(self, toolkit: Toolkit) -> tuple[bool, int, Version]:
        """Of two minor versions equally near, the older asks nothing new of torch's runtime."""
        distance = abs(toolkit.version.minor - self.cuda.minor)
        return self._flaw(toolkit) is not None, distance, toolkit.version

    def _flaw(self, toolkit: Toolkit) -> Finding | None:
        """What is still wrong with a toolkit after torch has lent it what it can."""
        facts = self._facts(toolkit)
        if toolkit.foreign_parts:
            parts = ", ".join(f"{name} is {part}" for name, part in toolkit.foreign_parts.items())
            return causes.finding("toolkit-parts-mixed", facts, parts=parts)
        if missing := ", ".join(layout.still_missing(toolkit, self.environment.python)):
            return causes.finding("cuda-dev-files-missing", facts, missing=missing)
        return None

    def _no_toolkit(self, installed: list[Toolkit]) -> Finding:
        if not installed:
            return causes.finding("nvcc-missing", self.environment.facts())
        python = self.environment.python.version

        def torches(toolkit: Toolkit, python: Version | None) -> list[Version]:
            built = releases.torches_built_for(toolkit.version)
            return [torch for torch in built if releases.has_wheel_for(torch, python)]

        # The advice names a torch for this toolkit, so prefer one that has a torch.
        present = min(installed, key=lambda each: not torches(each, python))
        finding = causes.finding("cuda-major-mismatch", self._facts(present))
        if not torches(present, python) and (others := torches(present, None)):
            text = f"torch {others[0]} has a build for CUDA {present.version}, but not for Python"
            return replace(finding, fixes=[*finding.fixes, Fix(f"{text} {python}.")])
        return finding

    def _facts(self, toolkit: Toolkit) -> Facts:
        facts = self.environment.facts()
        return replace(facts, nvcc=toolkit.version, cuda_home=str(toolkit.home), toolkits={})

    def _compiler_rank(self, compiler: Compiler, runtime: int | None) -> tuple[bool, bool, bool]:
        """The user's own choice; then gcc, as torch was built with, and one that will load."""
        environ = self.environment.environ
        named = (("CXX", self.environment.cxx), ("CC", self.environment.nvcc_host))
        chosen = [(each.family, each.version) for name, each in named if each and environ.get(name)]
        return (
            (compiler.family, compiler.version) not in chosen,
            compiler.family != "gcc",
            compiler.version.major > (runtime or compiler.version.major),
        )

    def _gcc_of_runtime(self) -> int | None:
        """torch has loaded libstdc++ before the extension, so no rpath can bring a newer one."""
        python = self.environment.python.executable
        maps = ask([python, "-I", "-S", "-c", _MAP_LIBSTDCXX], self.environment.environ).output
        library = re.search(r"/.*libstdc\+\+.*", maps)
        versions = re.findall(r"GLIBCXX_3\.4\.(\d+)", read(Path(library[0])) if library else "")
        newest = max(map(int, versions), default=0)
        return max((gcc for n, gcc in _GCC_OF_GLIBCXX.items() if n <= newest), default=None)
