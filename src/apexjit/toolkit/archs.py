"""Choose the GPU architectures to compile for, as entries of TORCH_CUDA_ARCH_LIST."""

import logging
import mmap
import re
from collections.abc import Sequence
from contextlib import suppress

from apexjit.doctor import rules
from apexjit.doctor.facts import Facts, Gpu
from apexjit.doctor.live.toolkits import Toolkit
from apexjit.doctor.live.torch_files import Torch
from apexjit.doctor.releases import capability
from apexjit.doctor.report import Fix, InputError
from apexjit.toolkit.errors import Failure, advised

_ARCH = re.compile(r"(?:sm_?|compute_)?([1-9]\d?)\.?(\d)([af]?)(\+ptx)?", re.IGNORECASE)
# Code for these embedded chips runs on no other, whatever its number.
_TEGRA = frozenset({32, 53, 62, 72, 87, 88, 101, 110})
_logger = logging.getLogger(__name__)


def parse(text: str) -> list[str]:
    """Read a list such as "8.6,sm_90a+PTX", and spell its entries as torch does."""
    entries = []
    for word in re.findall(r"[^\s,;]+", text) or [text]:
        match = _ARCH.fullmatch(word)
        if not match:
            raise InputError(f"{word!r} is no GPU architecture. Write it like 8.6 or 9.0a+PTX.")
        major, minor, variant, ptx = match.groups("")
        entries.append(f"{major}.{minor}{variant.lower()}{ptx.upper()}")
    return entries


def choose(
    requested: Sequence[str], inherited: str, gpus: Sequence[Gpu], torch: Torch, toolkit: Toolkit
) -> list[str]:
    """Take the first that names any: the request, the user's variable, the GPUs, torch's own."""
    usable = [arch for arch in toolkit.archs if arch in (torch.known_archs or toolkit.archs)]
    if requested:
        for entry in requested:
            if _number(entry) not in usable:
                raise _unusable(_number(entry), usable, torch, toolkit)
        return list(dict.fromkeys(requested))
    if kept := _usable_part(inherited, usable):
        return kept
    general = [arch for arch in usable if arch not in _TEGRA]
    chosen = set()
    for arch in {gpu.arch for gpu in gpus if gpu.arch}:
        # A newer GPU runs the code of its own family's earlier chips, or else compiles the PTX.
        older = [each for each in general if each <= arch]
        if arch not in usable and not older:
            raise _unusable(arch, usable, torch, toolkit)
        chosen.add(arch if arch in usable else max(older))
    if not chosen:
        chosen = _built_into(torch).intersection(usable) or set(general)
        _logger.info("With no GPU to go by, taking every architecture. --arch makes builds faster.")
    return [capability(arch) + ("+PTX" if arch == max(chosen) else "") for arch in sorted(chosen)]


def _usable_part(inherited: str, usable: Sequence[int]) -> list[str]:
    """Container images set the variable for their own toolkit, which may not be ours."""
    kept = []
    for word in re.findall(r"[^\s,;]+", "" if inherited == "native" else inherited):
        if not _ARCH.fullmatch(word):
            kept.append(word)  # torch also takes names such as Ampere.
        elif _number(word) in usable:
            kept += parse(word)
        else:
            _logger.warning("Leaving out %s of TORCH_CUDA_ARCH_LIST: it cannot be built.", word)
    return kept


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


def _unusable(arch: int, usable: Sequence[int], torch: Torch, toolkit: Toolkit) -> Failure:
    if arch in toolkit.archs:
        verdict = rules.Verdict("arch-unknown-to-torch", {"arch": capability(arch)})
    else:
        verdict = rules.arch_refused_by_nvcc(arch, toolkit.version)
    finding = verdict.finding(Facts(torch=torch.version, nvcc=toolkit.version))
    choices = Fix(
        f"With this torch and toolkit, --arch takes {', '.join(map(capability, usable))}."
    )
    return Failure(advised(finding, choices))
