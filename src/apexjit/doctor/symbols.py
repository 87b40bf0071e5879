"""Say whose an undefined symbol is, and what its absence means."""

import re
from collections.abc import Sequence

from packaging.version import Version

from apexjit.doctor import history, releases, rules
from apexjit.doctor.facts import Facts
from apexjit.doctor.history import Export
from apexjit.doctor.rules import Verdict

_LONGEST = 1000
_TORCH = re.compile(r"(at|c10d?|torch|caffe2)::|_*THC?[A-Z_a-z]|aoti_torch|torch_")
_TORCH_TYPE = re.compile(r"\b(at|c10|torch)::")
_CUDA = re.compile(r"_*(cuda|cublas|cusparse|cusolver|cufft|cudnn|cupti|nccl|nvJit|nvrtc)[A-Z]")
_NEW_STRING = "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char>>"
_OLD_STRING = _NEW_STRING.replace("__cxx11::", "")
#: The first series whose PyPI wheel uses the C++11 ABI.
_ABI_SWITCH = Version("2.7")


def demangle(symbol: str) -> str | None:
    """The C++ declaration, with std::string spelt alike for both ABIs."""
    import pydemumble  # Late, because the conda package comes without it.

    readable = pydemumble.demangle(symbol) if len(symbol) <= _LONGEST else ""
    readable = re.sub(r"> (?=>)", ">", readable).replace("[abi:cxx11]", "")
    return readable.replace(_NEW_STRING, "std::string").replace(_OLD_STRING, "std::string") or None


def display_name(symbol: str) -> str:
    """As much as can be read of a symbol, even one that is lower-cased or cut short."""
    _, names = _leading_name(symbol)
    return demangle(symbol) or (f"{'::'.join(names)}(...)" if names else symbol[:_LONGEST])


def undefined(symbol: str, facts: Facts) -> Verdict | None:
    """Why the loader cannot find this symbol; None if it is from no library that we know."""
    prefix, names = _leading_name(symbol)
    overloads = history.exports_starting(prefix if len(names) > 1 else f"{symbol}\t")
    matches = _matching_exports(symbol, overloads)
    if len(matches) == 1:
        symbol = matches[0].symbol
    function = display_name(symbol)
    owner = "::".join(names) or symbol
    if overloads or _TORCH.match(owner) or _TORCH_TYPE.search(function):
        return _torch_symbol(symbol, function, matches, overloads, facts)
    if _CUDA.match(symbol):
        return Verdict("cuda-libraries-mixed", {"function": function})
    if re.fullmatch(r"cu[A-Z]\w+", symbol):
        return Verdict("driver-too-old")
    if re.match(r"__(libc_|isoc\d\d_)", symbol):
        return rules.runtime_too_old(f"{function} from glibc", None)
    if re.match(r"_?Py[A-Z_]", symbol):
        return Verdict("built-for-other-python", {"function": function})
    if re.match(r"_Z(T[VTI])?(NK?)?S[ts]|__cxa_", symbol, re.IGNORECASE):
        return rules.runtime_too_old(f"{function} from libstdc++", None)
    return None


def _leading_name(symbol: str) -> tuple[str, list[str]]:
    """The part of a mangled name before the parameters, and the names in it.

    Names are prefixed with their length, so they survive what defeats a demangler.
    """
    opening = re.match(r"_Z(T[VI])?(NK?)?", symbol, re.IGNORECASE)
    if not opening:
        return symbol, []
    end, names = opening.end(), list[str]()
    while length := re.match(r"[1-9]\d{0,2}", symbol[end : end + 3]):
        start = end + length.end()
        end = start + int(length[0])
        names.append(symbol[start:end])
        if not opening[2]:
            break
    # A constructor or destructor has no name of its own.
    special = re.match(r"[CD](?=\d)", symbol[end:], re.IGNORECASE)
    return symbol[: end + bool(special)], names


def _matching_exports(symbol: str, overloads: Sequence[Export]) -> list[Export]:
    """The exports that this may be: as it stands, cut short, or run into the next word."""
    text = symbol.lower()
    exact = [each for each in overloads if each.symbol.lower() == text]
    completed = [each for each in overloads if each.symbol.lower().startswith(text)]
    if exact or completed or demangle(symbol):
        return exact or completed
    overrun = [each for each in overloads if text.startswith(each.symbol.lower())]
    return sorted(overrun, key=lambda each: len(each.symbol))[-1:]


def _torch_symbol(
    symbol: str, function: str, matches: list[Export], overloads: list[Export], facts: Facts
) -> Verdict:
    signatures = {demangle(each.symbol) for each in matches} or {function}
    # The same declaration under either ABI, and other declarations of the same name.
    same = [each for each in overloads if demangle(each.symbol) in signatures] or matches
    having = frozenset(release for each in same for release in each.releases)
    exporting = frozenset(release for each in matches for release in each.releases)
    running = _known_series(facts.torch)
    values: dict[str, object] = {
        "function": function,
        "owner": f" from {(same or overloads)[0].library}" if overloads else "",
        "releases": history.describe(exporting or having) or None,
    }
    abi = _string_abi(symbol, function, same)
    if abi is not None and _abi_is_to_blame(abi, having, exporting, running, facts):
        story = f" The wheels of torch {history.describe(exporting)} export this form."
        if not (running or facts.cxx11_abi is not None):
            story += " A different torch version is possible too."
        abis = {"module_abi": str(int(abi)), "torch_abi": str(int(not abi))}
        return Verdict("cxx11-abi-mismatch", {**values, **abis, "history": story * bool(exporting)})
    others = [each for each in overloads if each not in same]
    story = _history(having, _near_twins(symbol, others, having, running), running)
    return Verdict("built-for-other-torch", {**values, "history": story})


def _known_series(torch: Version | None) -> Version | None:
    series = torch and releases.series(torch)
    return series if series in history.known_series() else None


def _string_abi(symbol: str, function: str, same: list[Export]) -> bool | None:
    """Which std::string the function takes or returns, if any."""
    if "cxx11" in symbol.lower():
        return True
    # A returned string shows only in the new ABI's form of the name.
    has_string = "std::string" in function or any("cxx11" in each.symbol for each in same)
    return False if has_string else None


def _abi_is_to_blame(
    abi: bool,
    having: frozenset[Version],
    exporting: frozenset[Version],
    running: Version | None,
    facts: Facts,
) -> bool:
    if facts.cxx11_abi is not None:
        return facts.cxx11_abi != abi
    if running:
        return running in having
    # Either no wheel ever had this form, or the function outlived the change of ABI.
    return bool(having) and (not exporting or min(having) < _ABI_SWITCH <= max(having))


def _near_twins(
    symbol: str, others: list[Export], having: frozenset[Version], running: Version | None
) -> list[Export]:
    """The declarations that stand in its place: in the running torch, or just before and after."""
    known = history.known_series()
    if running:
        neighbours = [running]
    elif having:
        first, last = known.index(min(having)), known.index(max(having))
        neighbours = [*known[max(first - 1, 0) : first], *known[last + 1 : last + 2]]
    else:
        neighbours = known[-1:]
    twins = []
    for series in neighbours:
        candidates = [each for each in others if series in each.releases and series not in having]
        # What existed beside the symbol is an overload, not its replacement.
        candidates.sort(key=lambda each: (bool(each.releases & having), _distance(each, symbol)))
        twins += candidates[:1]
    return twins


def _distance(export: Export, symbol: str) -> int:
    return sum(a != b for a, b in zip(export.symbol, symbol, strict=False))


def _history(having: frozenset[Version], twins: list[Export], running: Version | None) -> str:
    story = ""
    if having == frozenset(history.known_series()):
        return " Every release exports it, so `import torch` first, and link the module to it."
    if having:
        lacking = f"; {running} does not" if running and running not in having else ""
        story = f" torch {history.describe(having)} exports it{lacking}."
    for twin in twins:
        story += f" torch {history.describe(twin.releases)} has {demangle(twin.symbol)} instead."
    return story
