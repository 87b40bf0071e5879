"""Fill in the facts from what a log states. A pasted thread may state several of each."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from apexjit.doctor import releases
from apexjit.doctor.facts import Facts, Gpu
from apexjit.doctor.logs.scan import Hit
from apexjit.doctor.report import Evidence


def _cuda(text: str) -> Version:
    """From "11.1.105", from a wheel's "111" or from the driver's "11010"."""
    if "." in text:
        return releases.series(Version(text))
    digits = text[:-1] if len(text) > 3 else text
    return Version("{}.{}".format(*divmod(int(digits), 100 if len(text) > 3 else 10)))


_READERS: dict[str, Callable[[str], object]] = {
    "python": releases.parse,
    "torch": releases.parse,
    "torch_cuda": _cuda,
    "cxx11_abi": lambda text: text.lower() == "true",
    "nvcc": _cuda,
    "cuda_home": str,
    "gcc": releases.parse,
    "driver": str,
    "driver_cuda": _cuda,
}


@dataclass(frozen=True)
class _Statement:
    value: Any
    hit: Hit


class Statements:
    def __init__(self, hits: Sequence[Hit]) -> None:
        self._by_fact: dict[str, list[_Statement]] = defaultdict(list)
        self._toolkits: dict[str, Version] = {}
        self._gpus: list[Gpu] = []
        for hit in hits:
            stated = _with_implied(hit.captures)
            for name in stated.keys() & _READERS.keys():
                self._by_fact[name].append(_Statement(_READERS[name](stated[name]), hit))
            if version := stated.get("toolkit"):
                self._toolkits[f"{stated['parent']}/cuda-{version}"] = Version(version)
            if arch := stated.get("gpu"):
                self._gpus.append(Gpu(f"sm_{arch}", int(arch)))

    def facts_at(self, position: int) -> Facts:
        chosen = {name: self._best(name, position) for name in self._by_fact}
        values = {name: statement.value for name, statement in chosen.items()}
        return Facts(**values, toolkits=self._toolkits, gpus=self._gpus)

    def evidence_at(self, position: int, *names: str) -> list[Evidence]:
        return [self._best(name, position).hit.evidence for name in names if name in self._by_fact]

    def _best(self, name: str, position: int) -> _Statement:
        """Of the most trusted statements, the last before this place, or else the first after."""
        trust = max(each.hit.pattern.trust for each in self._by_fact[name])
        trusted = [each for each in self._by_fact[name] if each.hit.pattern.trust == trust]
        earlier = [each for each in trusted if each.hit.position <= position]
        return earlier[-1] if earlier else trusted[0]


def _with_implied(captures: dict[str, str]) -> dict[str, str]:
    implied = {}
    if build := captures.get("torch", "").lower().partition("+cu")[2]:
        implied["torch_cuda"] = build
    if "compiler" in captures and "clang" not in captures["program"]:
        implied["gcc"] = captures["compiler"]
    return implied | captures
