"""Check a compiled module against an environment, as the loader and the driver would."""

import os
import re
import shutil
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from apexjit.doctor import elf, releases, rules, symbols
from apexjit.doctor.elf import Module
from apexjit.doctor.facts import Facts
from apexjit.doctor.live.environment import Environment
from apexjit.doctor.live.programs import ask, matching, search_path
from apexjit.doctor.report import Evidence, Finding, Report
from apexjit.doctor.rules import Verdict

_MOST_QUOTES = 3
_TORCH_LIBRARY = re.compile(r"lib(c10|torch|caffe2)")

Problem = tuple[Verdict, str]


@dataclass
class _Linking:
    """What the loader would make of a module's needs."""

    unresolved: set[str]
    missing_libraries: list[str] = field(default_factory=list)
    #: Each symbol version that is not there, and the library that lacks it.
    missing_versions: list[tuple[str, Path]] = field(default_factory=list)


def explain_module(path: Path, environment: Environment) -> Report:
    module = elf.read_module(path)
    facts = environment.facts()
    by_cause: dict[str, list[Problem]] = {}
    for problem in _problems(module, environment, facts):
        by_cause.setdefault(problem[0].cause, []).append(problem)
    findings = [_finding(problems, facts) for problems in by_cause.values()]
    if environment.torch and environment.torch.cuda and not module.has_gpu_code:
        summary = "The module holds no GPU code. If it should, its build saw no usable CUDA."
        findings.append(
            Verdict("built-without-cuda", {"summary": summary}).finding(facts, "warning")
        )
    return Report(facts, findings, _overview(module, environment))


def _finding(problems: list[Problem], facts: Facts) -> Finding:
    quotes = [text for _, text in problems]
    if len(quotes) > _MOST_QUOTES:
        quotes[_MOST_QUOTES:] = [f"and {len(quotes) - _MOST_QUOTES} more"]
    return problems[0][0].finding(facts, evidence=[Evidence(None, text) for text in quotes])


def _problems(module: Module, environment: Environment, facts: Facts) -> Iterator[Problem]:
    python = environment.python
    machine = elf.machine_of(python.executable) or module.machine
    if module.machine != machine:
        values = {"built_for": module.machine, "running": machine}
        yield Verdict("built-for-other-python", values), f"ELF machine: {module.machine}"
        return
    tag = re.search(r"\.cpython-(\d)(\d+)\w*-", module.path.name)
    if tag and not python.extension_suffix.startswith(tag[0]):
        values = {"built_for": f"Python {tag[1]}.{tag[2]}", "running": f"Python {python.version}"}
        yield Verdict("built-for-other-python", values), module.path.name
    if not environment.torch and any(map(_TORCH_LIBRARY.match, module.needed)):
        yield Verdict("torch-missing", {"executable": python.executable}), "the module links torch"
        return
    yield from _linking_problems(_link(module, environment, machine), environment, facts)
    for gpu in facts.gpus:
        built = module.archs + module.ptx_archs
        if gpu.arch and built and not rules.runs_on(gpu.arch, module.archs, module.ptx_archs):
            yield rules.no_code_for(gpu.arch, module.path.name, built), gpu.name


def _linking_problems(
    linking: _Linking, environment: Environment, facts: Facts
) -> Iterator[Problem]:
    cpu_only = environment.torch and not environment.torch.cuda
    # torch's own libraries first: what they lack explains the rest.
    for library in sorted(
        linking.missing_libraries, key=lambda name: not _TORCH_LIBRARY.match(name)
    ):
        needs_cuda_torch = cpu_only and re.match(r"lib(c10|torch)_cuda", library)
        verdict = (
            Verdict("cpu-only-torch") if needs_cuda_torch else rules.missing_library(library, facts)
        )
        yield verdict, f"{library}: not found"
    for version, path in linking.missing_versions:
        yield rules.runtime_too_old(version, str(path)), f"{path}: no {version}"
    judged = [(symbols.undefined(each, facts), each) for each in sorted(linking.unresolved)]
    # Rebuilding for the right torch also mends the ABI, so that comes first.
    judged.sort(key=lambda pair: not pair[0] or pair[0].cause != "built-for-other-torch")
    torch_is_whole = not any(map(_TORCH_LIBRARY.match, linking.missing_libraries))
    for known, symbol in judged:
        of_torch = known and known.cause in ("built-for-other-torch", "cxx11-abi-mismatch")
        # Any other symbol may be in a library that is missing.
        if not linking.missing_libraries or (of_torch and torch_is_whole):
            summary = f"No library that the module links defines {symbols.display_name(symbol)}."
            verdict = known or Verdict("inconclusive", {"summary": summary})
            yield verdict, f"undefined symbol: {symbol}"


def _link(module: Module, environment: Environment, machine: str) -> _Linking:
    """Walk the libraries breadth first, in a process that has already imported torch."""
    finder = _Finder(environment, machine)
    # The interpreter provides Python's own symbols, and the file name's tag vouches for them.
    linking = _Linking({each for each in module.undefined if not re.match(r"_?Py[A-Z_]", each)})
    queue = deque((name, module.search_path) for name in module.needed)
    queue.append(("libtorch_global_deps.so", ()))
    if environment.torch and environment.torch.version.release < (1, 5):
        queue.append(("libtorch_python.so", ()))  # It was loaded for every module to see.
    seen = set()
    while queue:
        name, folders = queue.popleft()
        direct = name in module.needed
        if name in seen or not (direct or linking.unresolved):
            continue
        seen.add(name)
        if path := finder.find(name, folders):
            library = elf.read_library(path, linking.unresolved)
            linking.unresolved -= library.provides
            lacking = set(module.needed_versions.get(name, ())) - library.versions
            if re.match(r"lib(c|m|stdc\+\+|gcc_s)\.so", name):
                linking.missing_versions += [(version, path) for version in sorted(lacking)]
            queue.extend((needed, library.search_path) for needed in library.needed)
        elif direct:
            linking.missing_libraries.append(name)
    return linking


class _Finder:
    def __init__(self, environment: Environment, machine: str) -> None:
        python, environ = environment.python, environment.environ
        self.machine = machine
        # What torch and conda's Python have loaded wins, wherever the module says to look.
        self.loaded = [python.prefix / "lib"] if (python.prefix / "conda-meta").is_dir() else []
        if torch := environment.torch:
            self.loaded += [torch.folder / "lib", *matching(torch.folder.parent, "nvidia/*/lib")]
        self.configured = search_path(environ, "LD_LIBRARY_PATH")
        ldconfig = shutil.which("ldconfig") or "/sbin/ldconfig"
        self.system = re.findall(
            r"^\s*(\S+) .*=> (.+)$", ask([ldconfig, "-p"], environ).output, re.M
        )

    def find(self, name: str, own_folders: tuple[Path, ...]) -> Path | None:
        system = [Path(path) for each, path in self.system if each == name]
        folders = [*self.loaded, *self.configured, *own_folders]
        if name == "libstdc++.so.6" and system:
            folders = [*self.loaded, *self.configured]  # torch has loaded one already.
        candidates = [*(folder / name for folder in folders), *system, Path("/usr/lib", name)]
        present = filter(os.path.isfile, candidates)
        return next((path for path in present if elf.machine_of(path) == self.machine), None)


def _overview(module: Module, environment: Environment) -> list[tuple[str, str]]:
    code = [releases.capability(arch) for arch in module.archs]
    code += [f"PTX for {releases.capability(arch)}" for arch in module.ptx_archs]
    torch, python = environment.torch, environment.python
    gpus = ", ".join(gpu.name for gpu in environment.driver.gpus)
    return [
        ("Module", str(module.path)),
        ("Links", ", ".join(module.needed) or "nothing"),
        ("GPU code", ", ".join(code) or "none"),
        ("Against", f"{python.executable}, {f'torch {torch.version}' if torch else 'no torch'}"),
        ("GPUs", gpus or "none visible, so architectures were not checked"),
    ]
