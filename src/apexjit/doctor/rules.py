"""What must agree with what. These rules read only facts, so logs and environments share them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from packaging.version import Version

from apexjit.doctor import causes, releases
from apexjit.doctor.facts import Facts
from apexjit.doctor.releases import Family
from apexjit.doctor.report import Evidence, Finding, Severity


@dataclass(frozen=True)
class Verdict:
    """A cause and the values for its wording, before it is given a severity and evidence."""

    cause: str
    values: Mapping[str, object] = field(default_factory=dict)
    guess: bool = False

    def finding(
        self,
        facts: Facts,
        severity: Severity = "error",
        evidence: Sequence[Evidence] = (),
        **context: object,
    ) -> Finding:
        values = {"summary": None, **context, **self.values}
        summary = values.pop("summary")
        worded = causes.finding(
            self.cause,
            facts,
            severity=severity,
            summary=str(summary) if summary else None,
            evidence=evidence,
            **values,
        )
        if not self.guess:
            return worded
        hedged = f"The evidence is not complete, so this is a guess. {worded.summary}"
        return Finding(self.cause, severity, hedged, worded.evidence, worded.fixes)


def toolkit_against_torch(facts: Facts) -> Verdict | None:
    if not facts.nvcc or not facts.torch_cuda or facts.nvcc == facts.torch_cuda:
        return None
    same_major = facts.nvcc.major == facts.torch_cuda.major
    return Verdict("cuda-minor-mismatch" if same_major else "cuda-major-mismatch")


def driver_against_torch(facts: Facts) -> Verdict | None:
    if not facts.driver_cuda or not facts.torch_cuda:
        return None
    # From CUDA 11 on, any driver of the same major version will do.
    needed = (
        facts.torch_cuda if facts.torch_cuda.major < 11 else Version(f"{facts.torch_cuda.major}")
    )
    return Verdict("driver-too-old") if facts.driver_cuda < needed else None


def compiler_against_range(family: Family, version: Version, accepted: range) -> Verdict | None:
    if version.major in accepted:
        return None
    if version.major < accepted.start:
        return compiler_too_old(family, version, accepted.start)
    return compiler_too_new(family, version, accepted.stop - 1)


def compiler_too_new(family: Family, version: Version | None, newest: int | None) -> Verdict:
    values = {"family": family, "compiler": version, "newest": newest}
    return Verdict("host-compiler-too-new", {**values, **_compiler_names(family, newest)})


def compiler_too_old(family: Family, version: Version | None, oldest: int | None) -> Verdict:
    values = {"family": family, "compiler": version, "oldest": oldest}
    return Verdict("host-compiler-too-old", {**values, **_compiler_names(family, oldest)})


def _compiler_names(family: Family, major: int | None) -> dict[str, object]:
    cxx = "g++" if family == "gcc" else "clang++"
    return {"cc": f"{family}-{major}", "cxx": f"{cxx}-{major}"} if major else {}


def arch_refused_by_nvcc(arch: int, nvcc: Version | None) -> Verdict:
    """Tell an architecture that is too new for a toolkit from one that it has dropped."""
    table = releases.architectures()
    support = table.get(arch)
    values: dict[str, object] = {"arch": releases.capability(arch)}
    # Without nvcc's version, go by age: toolkits that predate sm_70 have left use.
    if support and support.dropped and (nvcc is None or nvcc >= support.since):
        return Verdict("arch-dropped-by-toolkit", {**values, "dropped_in": support.dropped})
    if support is None and arch < max(table):
        return Verdict("arch-dropped-by-toolkit", values, guess=True)
    usable = releases.archs_of(nvcc) if nvcc else [each for each in table if each % 10 in (0, 5, 6)]
    values |= {"needed_cuda": support and support.since, "older_arch": older_arch(arch, usable)}
    if nvcc and support and nvcc >= support.since:
        # The nvcc that the log names knows this architecture, so the build ran another one.
        values |= {"nvcc": None, "older_arch": None}
    return Verdict("toolkit-too-old-for-gpu", values)


def older_arch(arch: int, usable: Sequence[int]) -> str | None:
    """The newest usable desktop architecture whose PTX this GPU can run."""
    older = [each for each in usable if each < arch and each not in (32, 53, 62, 72, 87, 88)]
    return releases.capability(max(older)) if older else None


def runs_on(gpu: int, archs: Sequence[int], ptx_archs: Sequence[int]) -> bool:
    """Machine code runs on later GPUs of its generation, and PTX on all later GPUs."""
    same_generation = (arch for arch in archs if arch // 10 == gpu // 10)
    return any(arch <= gpu for arch in (*same_generation, *ptx_archs))


def no_code_for(gpu: int, binary: str, archs: Sequence[int]) -> Verdict:
    built = ", ".join(map(releases.capability, sorted(set(archs))))
    values = {"binary": binary, "built_archs": built, "arch": releases.capability(gpu)}
    return Verdict("no-kernel-image", {**values, "torch_itself": binary == "torch"})


def missing_library(library: str, facts: Facts) -> Verdict:
    stem, _, version = library.partition(".so.")
    built = releases.parse(version) if stem == "libcudart" else None
    # From CUDA 11 on, one runtime library serves a whole major version.
    built_cuda = built and (built if built.major < 11 else built.major)
    same = built and facts.torch_cuda and built.major == facts.torch_cuda.major >= 11
    return Verdict(
        "missing-shared-library",
        {
            "library": library,
            "built_cuda": None if same or built == facts.torch_cuda else built_cuda,
            "torch_library": stem.startswith(("libc10", "libtorch", "libcaffe2", "libshm")),
            "driver_library": stem in ("libcuda", "libnvidia-ml"),
        },
    )


def runtime_too_old(needed: str, library: str | None) -> Verdict:
    is_glibc = needed.startswith("GLIBC_") or needed.endswith("glibc")
    values = {"needed": needed, "library": library, "cxx_runtime": not is_glibc}
    return Verdict("glibc-or-glibcxx-too-old", values)


def wrong_cuda_home(home: str) -> Verdict:
    """Say what is odd about a CUDA_HOME that has no bin/nvcc, and what was probably meant."""
    flaw = meant = None
    entries = [entry for entry in _path_entries(home) if entry]
    if entries != [home] and entries:
        flaw = "is written like a PATH; CUDA_HOME must be one folder"
        meant = next((entry for entry in reversed(entries) if "cuda" in entry.lower()), None)
    for ending in ("/bin/nvcc", "/bin", "/lib64", "/lib", "/include", "\\bin"):
        if (folder := (meant or home).rstrip("/")).endswith(ending):
            flaw = flaw or "lies inside a toolkit and is not its root"
            meant = folder.removesuffix(ending)
    return Verdict("cuda-home-wrong", {"bad_home": home, "flaw": flaw, "meant_home": meant or None})


def _path_entries(text: str) -> list[str]:
    return text.split(";" if "\\" in text or ";" in text or text[1:3] == ":/" else ":")


def disagreements(facts: Facts) -> Iterator[Verdict]:
    """Everything that the version numbers alone show to be wrong."""
    verdicts = [toolkit_against_torch(facts), driver_against_torch(facts)]
    if facts.gcc and facts.nvcc and (newest := releases.newest_compiler(facts.nvcc, "gcc")):
        oldest = releases.oldest_gcc(facts.torch) if facts.torch else 0
        verdicts.append(compiler_against_range("gcc", facts.gcc, range(oldest, newest + 1)))
    return filter(None, verdicts)
