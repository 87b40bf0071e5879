"""Judge a missing header, C++ name or Python name by whose it is, and when it came or went."""

import re
from collections.abc import Mapping

from packaging.version import Version

from apexjit.doctor import data, history, releases
from apexjit.doctor.facts import Facts
from apexjit.doctor.rules import Verdict

Captures = Mapping[str, str]

_TORCH_HEADER = re.compile(r"(ATen|c10d?|torch|TH|THC|THCUNN|caffe2)/.*")
_TORCH_SCOPE = re.compile(r"(at|c10|torch|caffe2)\b")
_TORCH_NAME = re.compile(r"(AT|TORCH|C10)_[A-Z_\d]+|TH[A-Z]\w+|TH_\w+")
_CUDA_NAME = re.compile(
    r"(cuda|cublas|cusparse|cusolver)[A-Z]\w+|CU(DA_[RC]|BLAS|BLASLT|SPARSE)_\w+"
)
_REMOVED_FROM_APEX = ("amp", "fp16_utils", "parallel", "DistributedDataParallel", "SyncBatchNorm")


def header(captures: Captures, facts: Facts) -> Verdict | None:
    name = captures["header"]
    if _TORCH_HEADER.fullmatch(name):
        if name.endswith("cuda_cmake_macros.h"):
            return Verdict("cpu-only-torch")
        # Not in any release that we know, or in all of them and so missing only before 1.0.
        unknown = Verdict("source-too-new-for-torch", {"name": name}, guess=True)
        return _torch_name(f"<{name}>", name, facts) or (None if facts.torch else unknown)
    if verdict := _cuda_name(name, facts):
        return verdict
    cause = _look_up("header_cause", name)
    multiarch = name.partition("/")[0] if "-linux-gnu/" in name else None
    return Verdict(cause, {"missing": name, "multiarch": multiarch}) if cause else None


def cxx_name(captures: Captures, facts: Facts) -> Verdict | None:
    qualified = "::".join(filter(None, (captures.get("scope"), captures["name"])))
    scope, _, name = qualified.rpartition("::")
    if _TORCH_SCOPE.match(scope) or (not scope and _TORCH_NAME.fullmatch(name)):
        verdict = _torch_name(name, qualified, facts)
        if verdict is None and name.startswith("TH"):
            return Verdict("source-too-old-for-torch", {"name": name}, guess=True)
        return verdict
    if scope == "thrust" and (thrust_header := _look_up("thrust_header", name)):
        return Verdict("missing-std-include", {"name": qualified, "header": thrust_header})
    if scope not in ("", "std"):
        return None
    place = re.search(r"(\S+?)(?:(?::\d+)+|\(\d+\)) ?: (?:error: )?[^/]{0,80}$", captures["lead"])
    file = place[1] if place else ""
    standard = scope and _look_up("std_added", name)
    if standard and "torch/include" in file.replace("\\", "/"):
        return Verdict("source-too-old-for-torch", {"name": None, "standard": standard}, guess=True)
    in_system_header = re.search(r"^/usr/include/|/c\+\+/|torch/include/", file)
    std_header = _look_up("std_header", name) or (scope and _look_up("std_only_header", name))
    if std_header and not in_system_header:
        values = {"name": qualified, "header": std_header, "file": file or None}
        return Verdict("missing-std-include", values)
    if _CUDA_NAME.fullmatch(name):
        return _cuda_name(name, facts) or Verdict("toolkit-too-old-for-source", guess=True)
    return _cuda_name(name, facts)


def python_module(captures: Captures, facts: Facts) -> Verdict | None:
    module = captures["module"]
    parts = module.split(".")
    if parts[0] == "torch":
        return _torch_name(module, module, facts) if parts[1:] else None
    if is_apex_module(module):
        return Verdict("extension-not-built", {"apex": True})
    if not re.search(r"Error: $", captures["lead"], re.IGNORECASE):
        return None  # A notice about an optional module.
    kind = _look_up("module_kind", module)
    if kind == "compiled":
        return Verdict("extension-not-built", {"apex": False})
    if module == "apex":
        return Verdict("apex-missing")
    if module == "apex.amp":
        return _amp_missing(None, facts)
    summary = f"Python finds no module {module}. If it is an extension's compiled module, its "
    summary += "build was skipped or failed; otherwise it is simply not installed."
    return None if kind else Verdict("inconclusive", {"summary": summary})


def python_name(captures: Captures, facts: Facts) -> Verdict | None:
    module, name, origin = captures.get("module", ""), captures["name"], captures.get("origin")
    package = module.partition(".")[0]
    if package == "torch":
        if name.startswith("_cuda_"):
            return Verdict("cpu-only-torch")
        return _torch_name(f"{module}.{name}", f"{module}.{name}", facts)
    compiled = _look_up("module_kind", name) == "compiled"
    sure = compiled or package == "apex"
    is_top_level = module == package and not _look_up("module_kind", package)
    # A clone hides a whole package. A folder inside one is just where the module would lie.
    if origin == "unknown location" and compiled and module != package:
        origin = None
    if origin == "unknown location" and (sure or is_top_level):
        values = {"package": package, "empty": package}
        return Verdict("checkout-shadows-package", values, guess=not sure)
    if compiled:
        if origin and not re.search(r"(site|dist)-packages|\.egg", origin):
            folder = re.sub(r"[/\\]_*init_*\.py$", "", origin)
            return Verdict("checkout-shadows-package", {"package": package, "folder": folder})
        return Verdict(
            "extension-not-built", {"module": f"{module}.{name}".lstrip("."), "apex": False}
        )
    if name == "amp" and module in ("apex", ""):
        return _amp_missing(origin, facts, in_import=captures["said"].lower().startswith("cannot"))
    if package == "apex" and name in _REMOVED_FROM_APEX:
        return Verdict("apex-amp-removed", guess=not origin)
    return None


def unbound_name(captures: Captures, facts: Facts) -> Verdict | None:
    """Projects catch the failed import of their compiled module, and trip over its name later."""
    module = captures["module"]
    apex = is_apex_module(module)
    compiled = apex or _look_up("module_kind", module) == "compiled"
    # use_cuda and its like are ordinary variables.
    if not compiled or re.match(r"(use|is|has|no|with|on|to|args|device)_", module):
        return None
    return Verdict("extension-not-built", {"apex": apex})


def is_apex_module(module: str) -> bool:
    return re.fullmatch(data.load("context")["macros"]["APEX_MODULE"], module) is not None


def _amp_missing(origin: str | None, facts: Facts, in_import: bool = False) -> Verdict:
    """An Apex without amp runs only on Pythons that print where a failed import looked."""
    if origin:
        return Verdict("apex-amp-removed")
    if in_import or (facts.python and facts.python < Version("3.8")):
        values = {"name": "apex.amp", "package": "apex"}
        return Verdict("checkout-shadows-package", values, guess=True)
    return Verdict("apex-amp-removed", guess=True)


def _torch_name(key: str, name: str, facts: Facts) -> Verdict | None:
    """Only a name's history tells source that is too old from source that is too new."""
    having = history.releases_with(key)
    if not having:
        return None
    known = history.known_series()
    if facts.torch:
        running = [min(releases.series(facts.torch), known[-1])]
    else:
        running = [each for each in known if releases.has_wheel_for(each, facts.python)]
    # If the torch that the log names has it, the build used another: fall back on them all.
    lacking = [each for each in running if each not in having]
    values: dict[str, object] = {"name": name} if lacking else {"name": name, "torch": None}
    guess = not lacking
    if max(lacking or [each for each in known if each not in having]) > max(having):
        values |= {"releases": history.describe(having), "last_release": max(having)}
        values["successor"] = _look_up("torch_successor", key.strip("<>"))
        return Verdict("source-too-old-for-torch", values, guess)
    return Verdict("source-too-new-for-torch", {**values, "first_release": min(having)}, guess)


def _cuda_name(name: str, facts: Facts) -> Verdict | None:
    if removed := _look_up("cuda_removed", name):
        return Verdict("toolkit-too-new-for-source", {"name": name, "dropped_in": removed})
    added = _look_up("cuda_added", name)
    if not added or (facts.nvcc and facts.nvcc >= Version(added)):
        return None
    values = {
        "name": name,
        "needed_cuda": added,
        "cublaslt": added == "11.0" and name.lower().startswith("cublas"),
        "supported_pair": facts.nvcc is not None and facts.nvcc == facts.torch_cuda,
    }
    return Verdict("toolkit-too-old-for-source", values)


def _look_up(table: str, name: str) -> str | None:
    rows = data.load("names")[table].items()
    return next((value for pattern, value in rows if re.fullmatch(pattern, name)), None)
