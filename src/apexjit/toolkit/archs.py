"""Choose the GPU architectures to compile for, as entries of TORCH_CUDA_ARCH_LIST."""

import mmap
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from apexjit.doctor import rules
from apexjit.doctor.facts import Facts, Gpu
from apexjit.doctor.live.toolkits import Toolkit
from apexjit.doctor.live.torch_files import Torch
from apexjit.doctor.releases import capability
from apexjit.doctor.report import Finding, Fix, InputError
from apexjit.toolkit.errors import Failure, advised

_WORD = re.compile(r"[^\s,;]+")
_ARCH = re.compile(r"(?:sm_?|compute_)?([1-9]\d?)\.?(\d)([af]?)(\+ptx)?", re.IGNORECASE)
# Code for these embedded chips runs on no other, whatever its number.
_TEGRA = frozenset({32, 53, 62, 72, 87, 88, 101, 110})


def parse(text: str) -> list[str]:
    """Read a list such as "8.6,sm_90a+PTX", and spell its entries as torch does."""
    entries = []
    for word in _WORD.findall(text) or [text]:
        match = _ARCH.fullmatch(word)
        if not match:
            raise InputError(f"{word!r} is no GPU architecture. Write it like 8.6 or 9.0a+PTX.")
        major, minor, variant, ptx = match.groups("")
        entries.append(f"{major}.{minor}{variant.lower()}{ptx.upper()}")
    return entries


@dataclass(frozen=True)
class Range:
    """The architectures that a torch and a toolkit can build for together."""

    torch: Torch
    toolkit: Toolkit

    @property
    def usable(self) -> list[int]:
        known = self.torch.known_archs or self.toolkit.archs
        return [arch for arch in self.toolkit.archs if arch in known]

    def choose(
        self, requested: Sequence[str], inherited: str, gpus: Sequence[Gpu]
    ) -> tuple[list[str], list[Finding]]:
        """Go by the request, else the user's variable, else the GPUs. Return warnings too."""
        for entry in requested:
            if _number(entry) not in self.usable:
                raise Failure(self._refusal(_number(entry)))
        if requested:
            return list(dict.fromkeys(requested)), []
        kept, warnings = self._usable_part("" if inherited == "native" else inherited)
        return kept or self._for_gpus(gpus), warnings

    def _usable_part(self, inherited: str) -> tuple[list[str], list[Finding]]:
        """Container images set the variable for their own toolkit, which may not be ours."""
        kept, warnings = [], []
        for word in _WORD.findall(inherited):
            if not _ARCH.fullmatch(word):
                kept.append(word)  # torch also takes names such as Ampere.
            elif _number(word) in self.usable:
                kept += parse(word)
            else:
                summary = f"Leaving out {word} of TORCH_CUDA_ARCH_LIST, as it cannot be built."
                warnings.append(Finding(self._refusal(_number(word)).cause, "warning", summary))
        return kept, warnings

    def _for_gpus(self, gpus: Sequence[Gpu]) -> list[str]:
        """For these GPUs, or with none for all that torch itself was built for."""
        general = [arch for arch in self.usable if arch not in _TEGRA]
        chosen = set()
        for arch in {gpu.arch for gpu in gpus if gpu.arch}:
            # A newer GPU runs the code of its own family's earlier chips, or compiles the PTX.
            runs = [arch] if arch in self.usable else [each for each in general if each < arch]
            if not runs:
                raise Failure(self._refusal(arch))
            chosen.add(max(runs))
        chosen = chosen or _built_into(self.torch).intersection(self.usable) or set(general)
        return [capability(arch) + "+PTX" * (arch == max(chosen)) for arch in sorted(chosen)]

    def _refusal(self, arch: int) -> Finding:
        if arch in self.toolkit.archs:
            verdict = rules.Verdict("arch-unknown-to-torch", {"arch": capability(arch)})
        else:
            verdict = rules.arch_refused_by_nvcc(arch, self.toolkit.version)
        finding = verdict.finding(Facts(torch=self.torch.version, nvcc=self.toolkit.version))
        choices = ", ".join(map(capability, self.usable))
        return advised(finding, Fix(f"With this torch and toolkit, --arch takes {choices}."))


def _number(entry: str) -> int:
    return int(re.sub(r"\D", "", entry))


def _built_into(torch: Torch) -> set[int]:
    """What `torch.cuda.get_arch_list()` would say, without the seconds that importing takes."""
    with (
        suppress(OSError, ValueError),
        (torch.folder / "lib" / "libtorch_python.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):
        if listing := re.search(rb"sm_\d+[af]?(?: (?:sm|compute)_\d+[af]?)+", library):
            return set(map(int, re.findall(rb"sm_(\d+)", listing[0])))
    return set()
