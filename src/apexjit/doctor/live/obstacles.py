"""What stands in the way of building a CUDA extension, the most basic first."""

import os
import re
import sys
from collections.abc import Iterator

from apexjit.doctor import releases, rules
from apexjit.doctor.live import compilers
from apexjit.doctor.live.environment import Environment
from apexjit.doctor.live.programs import read, search_path
from apexjit.doctor.live.toolkits import Toolkit, clashes_with_glibc
from apexjit.doctor.live.torch_files import Torch
from apexjit.doctor.rules import Verdict


def obstacles(environment: Environment, torch: Torch) -> Iterator[Verdict]:
    toolkit = environment.toolkit
    if toolkit is None:
        yield _no_toolkit(environment)
    elif mismatch := rules.toolkit_against_torch(environment.facts()):
        yield mismatch
    yield from _host_compilers(environment, torch)
    if toolkit:
        yield from _toolkit_files(environment, toolkit)
    yield from _setuptools(environment, torch)
    yield from _architectures(environment, torch)
    if not os.path.isfile(environment.python.include / "Python.h"):
        yield Verdict("python-headers-missing", {"header": environment.python.include / "Python.h"})


def missing_path_entries(environment: Environment) -> Iterator[Verdict]:
    for entry in search_path(environment.environ):
        if re.search(r"(^|[/\\])cuda[^/\\]*([/\\]v?[\d.]+)?[/\\]bin$", str(entry), re.I) and (
            not os.path.isdir(entry)
        ):
            stub = str(entry.parent).rstrip(".")
            near = [each for each in environment.toolkits if str(each.home).startswith(stub)]
            wanted = environment.torch and environment.torch.cuda
            near.sort(key=lambda each: each.version != wanted)
            meant = near[0].home if near else None
            yield Verdict("path-entry-missing", {"entry": entry, "meant_home": meant})


def _setuptools(environment: Environment, torch: Torch) -> Iterator[Verdict]:
    python = environment.python
    build_code = read(torch.folder / "utils" / "cpp_extension.py")
    if "setuptools" not in python.modules and "setuptools" in build_code:
        yield Verdict("setuptools-missing", {"executable": python.executable})
    elif "from pkg_resources import packaging" in build_code:
        # The name went in setuptools 70 and came back in 71, until pkg_resources itself went.
        module = python.modules.get("pkg_resources")
        binding = r"^(import|from pkg_resources\S* import) packaging\b"
        if not (module and re.search(binding, read(module), re.MULTILINE)):
            yield Verdict("setuptools-too-new", {"setuptools_requirement": "setuptools<70"})


def _no_toolkit(environment: Environment) -> Verdict:
    pick = environment.pick
    if pick and pick.source in ("CUDA_HOME", "CUDA_PATH"):
        return rules.wrong_cuda_home(environment.environ[pick.source])
    if pick:
        summary = f"torch will take {pick.home} for the toolkit, but no working nvcc is in it."
        return Verdict("nvcc-missing", {"summary": summary})
    return Verdict("nvcc-missing")


def _host_compilers(environment: Environment, torch: Torch) -> Iterator[Verdict]:
    environ = environment.environ
    if sys.platform == "win32":
        if not compilers.locate("cl", environ):
            yield Verdict("msvc-missing")
        return
    used = {
        compilers.cxx_command(environ): environment.cxx,
        compilers.nvcc_host_command(environ): environment.nvcc_host,
    }
    for command, compiler in used.items():
        if not compilers.locate(command, environ):
            yield Verdict("host-compiler-missing", {"program": command})
        elif compiler and not compiler.compiles_cxx:
            yield Verdict("host-compiler-missing", {"program": f"cc1plus, {command}'s C++ part,"})
        elif compiler and (cuda := environment.toolkit or torch.cuda):
            accepted = compilers.accepted_majors(compiler.family, torch, cuda)
            if verdict := rules.compiler_against_range(compiler.family, compiler.version, accepted):
                yield _with_installed_compiler(verdict, environment, accepted)


def _with_installed_compiler(
    verdict: Verdict, environment: Environment, accepted: range
) -> Verdict:
    fitting = [
        each
        for each in environment.compilers
        if each.family == verdict.values["family"] and each.version.major in accepted
    ]
    if not fitting:
        return verdict
    best = max(fitting, key=lambda each: each.version)
    names = {"installed": best.version, "cc": best.c_compiler, "cxx": best.path}
    return Verdict(verdict.cause, {**verdict.values, **names})


def _toolkit_files(environment: Environment, toolkit: Toolkit) -> Iterator[Verdict]:
    if toolkit.missing:
        wanted = environment.torch and environment.torch.cuda
        whole = (
            each.home for each in environment.toolkits if each.complete and each.version == wanted
        )
        values = {"missing": ", ".join(toolkit.missing), "complete_home": next(whole, None)}
        yield Verdict("cuda-dev-files-missing", values)
    if toolkit.foreign_parts:
        parts = (f"{name} is {version}" for name, version in toolkit.foreign_parts.items())
        yield Verdict("toolkit-parts-mixed", {"parts": " and ".join(parts)})
    # conda's gcc brings a C library of its own.
    has_own_libc = environment.nvcc_host and "-conda" in environment.nvcc_host.path.name
    if not has_own_libc and clashes_with_glibc(toolkit, environment.python.glibc):
        yield Verdict("glibc-header-clash", {"file": "bits/mathcalls.h"})


def _architectures(environment: Environment, torch: Torch) -> Iterator[Verdict]:
    toolkit, gpus = environment.toolkit, environment.driver.gpus
    listed = environment.environ.get("TORCH_CUDA_ARCH_LIST", "").replace("native", "")
    if not listed and not gpus:
        yield Verdict("no-gpu-at-build")
    asked = [int(major + minor) for major, minor in re.findall(r"(\d{1,2})\.(\d)", listed)]
    # Left to itself, torch lowers a GPU that is newer than it to the newest that it knows.
    newest = max(torch.known_archs, default=1000)
    for arch in asked if listed else [min(gpu.arch, newest) for gpu in gpus if gpu.arch]:
        if listed and torch.known_archs and arch not in torch.known_archs:
            older = rules.older_arch(arch, torch.known_archs)
            values = {"arch": releases.capability(arch), "older_arch": older}
            yield Verdict("arch-unknown-to-torch", values)
        elif toolkit and toolkit.archs and arch not in toolkit.archs:
            yield rules.arch_refused_by_nvcc(arch, toolkit.version)
