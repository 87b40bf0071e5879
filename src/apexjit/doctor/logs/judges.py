"""Decide the cause where one message can have several. errors.toml names these functions."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from packaging.version import Version

from apexjit.doctor import releases, rules, symbols
from apexjit.doctor.facts import Facts
from apexjit.doctor.logs import names
from apexjit.doctor.releases import Family
from apexjit.doctor.rules import Verdict

Captures = Mapping[str, str]


def version_check(captures: Captures, facts: Facts) -> Verdict:
    """The check has failed, so the versions differ, even if the log does not show how."""
    unknown = Verdict("cuda-major-mismatch", {"nvcc": None}, guess=True)
    return rules.toolkit_against_torch(facts) or unknown


def no_toolkit(captures: Captures, facts: Facts) -> Verdict:
    # A CPU build ignores CUDA_HOME, and then complains that it is not set.
    return Verdict("cpu-only-torch" if _is_cpu_build(facts) else "nvcc-missing")


def nvcc_path(captures: Captures, facts: Facts) -> Verdict:
    home = re.sub(r"[/\\]*(bin[/\\]+)?$", "", captures.get("path", "").replace("\\\\", "\\"))
    return rules.wrong_cuda_home(home) if home not in ("", "None") else no_toolkit(captures, facts)


def path_entry(captures: Captures, facts: Facts) -> Verdict:
    stub = f"{captures['parent']}/cuda-{captures.get('stub', '')}"
    known = [*facts.toolkits, f"{captures['parent']}/cuda-{facts.torch_cuda}"]
    meant = next((home for home in known if home.startswith(stub) and home[-1].isdigit()), None)
    return Verdict("path-entry-missing", {"entry": f"{stub}/bin", "meant_home": meant})


def arch_unknown(captures: Captures, facts: Facts) -> Verdict:
    number = re.fullmatch(r"(\d{1,2})\.(\d)[af]?(\+PTX)?", captures.get("arch", ""))
    cuda = facts.torch_cuda or facts.nvcc
    usable = releases.archs_of(cuda) if cuda else (70, 75, 86, 90)
    older = number and rules.older_arch(int(number[1] + number[2]), usable)
    return Verdict("arch-unknown-to-torch", {"older_arch": older})


def arch_refused(captures: Captures, facts: Facts) -> Verdict:
    verdict = rules.arch_refused_by_nvcc(int(captures["sm"]), facts.nvcc)
    # A log from Python 3.6 or older was written years before CUDA 13 dropped anything.
    dated = not facts.nvcc and facts.python and facts.python < Version("3.7")
    if dated and verdict.values.get("dropped_in") == Version("13.0"):
        return Verdict("toolkit-too-old-for-gpu", verdict.values, guess=True)
    return verdict


def minimum_cuda(captures: Captures, facts: Facts) -> Verdict:
    return Verdict(
        "toolkit-too-old-for-gpu" if "arch" in captures else "toolkit-too-old-for-source"
    )


def cxx_standard_refused(captures: Captures, facts: Facts) -> Verdict:
    standard = captures["standard"]
    needed = {"14": "9.0", "17": "11.0", "20": "12.0"}.get(standard)
    return Verdict("toolkit-too-old-for-source", {"name": f"C++{standard}", "needed_cuda": needed})


def cxx_standard_needed(captures: Captures, facts: Facts) -> Verdict:
    """Either the flags ask for an older standard, or the compiler knows no newer one."""
    oldest = {"14": 5, "17": 7, "20": 10}.get(captures["standard"], 0)
    if facts.gcc and facts.gcc.major < oldest:
        return rules.compiler_too_old("gcc", facts.gcc, oldest)
    return Verdict("source-too-old-for-torch")


def ptx_version(captures: Captures, facts: Facts) -> Verdict:
    # The driver's own ptxas calls its input "application ptx input".
    at_run_time = re.search(r"application ptx input|\bjit\b", captures["lead"][-120:], re.I)
    return Verdict("driver-too-old" if at_run_time else "toolkit-parts-mixed")


def compiler_too_new(captures: Captures, facts: Facts) -> Verdict:
    family = _family(captures)
    newest = _number(captures, "newest")
    if refused := _number(captures, "refused"):
        newest = refused - 1
    headers_of = _number(captures, "headers_of") or _number(captures, "intrinsics_of")
    if not newest and facts.nvcc:
        # nvcc also trips over some compilers that it claims to accept.
        claimed = releases.newest_compiler(facts.nvcc, family)
        used = headers_of or (facts.gcc and facts.gcc.major)
        newest = claimed if claimed and not (used and used <= claimed) else None
    verdict = rules.compiler_too_new(family, _compiler(captures, facts), newest)
    if headers_of and not newest:
        older = rules.compiler_too_new(family, None, headers_of - 1)
        verdict = replace(older, values={**older.values, "newest": None})
    return replace(verdict, values={**verdict.values, "headers_of": headers_of})


def compiler_too_old(captures: Captures, facts: Facts) -> Verdict:
    for_standard = {"14": 5, "1y": 5, "17": 7, "1z": 7, "20": 10}.get(captures.get("standard", ""))
    stated = _number(captures, "oldest") or for_standard
    oldest = max(stated or 0, releases.oldest_gcc(facts.torch) if facts.torch else 0)
    return rules.compiler_too_old(_family(captures), _compiler(captures, facts), oldest or None)


def compiler_bounds(captures: Captures, facts: Facts) -> Verdict:
    too_new = captures["side"].lower() == "greater"
    return (compiler_too_new if too_new else compiler_too_old)(captures, facts)


def symbol(captures: Captures, facts: Facts) -> Verdict | None:
    binary = captures.get("binary")
    built_for = re.search(r"cpython-(3)(\d{1,2})\S* $", captures["lead"])
    python = built_for and Version(f"{built_for[1]}.{built_for[2]}")
    if facts.torch and not releases.has_wheel_for(facts.torch, python):
        # That torch cannot be the one that loads this module: the text tells of two machines.
        facts = Facts()
    verdict = symbols.undefined(captures["symbol"], facts)
    if verdict is None:
        if not binary:
            return None
        function = symbols.display_name(captures["symbol"])
        summary = f"{binary} needs {function}, which is not torch's. It is the module's own, "
        summary += "left out of its build, or from another version of a library that it links."
        return Verdict("inconclusive", {"summary": summary})
    context = {"apex": names.is_apex_module(binary)} if binary else {}
    return replace(verdict, values={"torch": facts.torch, **context, **verdict.values})


def library(captures: Captures, facts: Facts) -> Verdict:
    path = captures["library"]
    if "torch_extensions" in path or "_import_module_from_library" in captures["lead"]:
        return jit_cache(captures, facts)
    name = path.rpartition("/")[2]
    if re.match(r"lib(c10|torch)_cuda", name) and _is_cpu_build(facts):
        return Verdict("cpu-only-torch")
    return rules.missing_library(name, facts)


def jit_cache(captures: Captures, facts: Facts) -> Verdict:
    # The fix deletes this folder, so it must be one extension's, inside the cache.
    inside = r"(/[^:]*/torch_extensions/(?:py\w+/)?\w+)/[\w.]+"
    folder = re.fullmatch(inside, captures.get("library", ""))
    safe = folder and ".." not in folder[1] and not re.search(r"/py\d+_\w+$", folder[1])
    return Verdict("stale-jit-cache", {"folder": folder[1] if folder and safe else None})


def runtime_version(captures: Captures, facts: Facts) -> Verdict:
    needed = (captures["said"].split()[-1] + captures["rest"]).upper()
    return rules.runtime_too_old(needed, captures.get("library"))


def _is_cpu_build(facts: Facts) -> bool:
    return facts.torch is not None and facts.torch.local == "cpu"


def _number(captures: Captures, name: str) -> int | None:
    return int(captures[name]) if name in captures else None


def _family(captures: Captures) -> Family:
    named = captures.get("family", "") + captures.get("program", "")
    return "clang" if "clang" in named.lower() else "gcc"


def _compiler(captures: Captures, facts: Facts) -> Version | None:
    stated = releases.parse(captures.get("compiler"))
    return stated or (facts.gcc if _family(captures) == "gcc" else None)


JUDGES: dict[str, Callable[[Captures, Facts], Verdict | None]] = {
    judge.__name__: judge
    for judge in (
        *(version_check, no_toolkit, nvcc_path, path_entry, minimum_cuda, ptx_version),
        *(arch_unknown, arch_refused, cxx_standard_refused, cxx_standard_needed),
        *(compiler_too_new, compiler_too_old, compiler_bounds),
        *(symbol, library, jit_cache, runtime_version),
        *(names.header, names.cxx_name, names.python_module, names.python_name),
        names.unbound_name,
    )
}
