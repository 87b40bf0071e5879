"""Word a finding: fill the catalogue's summary and fixes with this case's versions and paths."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from apexjit.doctor import data, releases
from apexjit.doctor.facts import Facts
from apexjit.doctor.report import Evidence, Finding, Fix, Severity

Values = Mapping[str, object]

# The catalogue's other commands are for a POSIX shell.
_WORKS_ON_WINDOWS = re.compile(r"(pip|git|conda|apexjit) [^';]*|python -c \"[^\"]*\"")


def catalogue() -> dict[str, dict[str, Any]]:
    return data.load("causes")["cause"]


def finding(
    cause: str,
    facts: Facts,
    *,
    severity: Severity = "error",
    summary: str | None = None,
    evidence: Sequence[Evidence] = (),
    **values: object,
) -> Finding:
    """`values` add to what the facts give, or replace it; None counts as unknown."""
    entry = catalogue()[cause]
    merged = {**_values_from(facts), **values}
    known = {
        name: value for name, value in merged.items() if value is not None and value is not False
    }
    return Finding(
        cause=cause,
        severity=severity,
        summary=summary or _fill(entry.get("summary", ()), known) or entry["problem"],
        evidence=tuple(evidence),
        fixes=tuple(_fixes(entry.get("fix", ()), known)),
    )


def shared_fixes(group: str) -> list[dict[str, Any]]:
    return data.load("causes")["shared"][group]


def _fixes(rows: Sequence[dict[str, Any]], values: Values) -> Iterator[Fix]:
    for row in rows:
        if not values.keys() >= set(row.get("if", "").split()) or row.get("unless") in values:
            continue
        if "use" in row:
            yield from _fixes(shared_fixes(row["use"]), values)
        elif text := _fill(row["text"], values):
            quoted = {name: shlex.quote(str(value)) for name, value in values.items()}
            command = _fill(row.get("command", ()), quoted)
            if "windows" in values and not _WORKS_ON_WINDOWS.fullmatch(command or ""):
                command = None
            yield Fix(text, command)


def _fill(wordings: str | Sequence[str], values: Values) -> str | None:
    """The first wording whose values are all known."""
    for wording in [wordings] if isinstance(wordings, str) else wordings:
        if all(name in values for name in re.findall(r"\{(\w+)\}", wording)):
            return wording.format_map(values)
    return None


def _values_from(facts: Facts) -> Values:
    values: dict[str, object] = {
        "python": facts.python and releases.series(facts.python),
        "torch": facts.torch,
        "old_torch": facts.torch is not None and facts.torch.release < (2, 4),
        "torch_cuda": facts.torch_cuda,
        "nvcc": facts.nvcc,
        "cuda_home": facts.cuda_home,
        "driver_cuda": facts.driver_cuda,
        "arch_list": _example_arch_list(facts),
    }
    if cuda := facts.torch_cuda:
        homes = (home for home, version in facts.toolkits.items() if version == cuda)
        release = releases.cuda_releases().get(cuda)
        values |= {
            "matching_home": next(homes, None),
            "usual_home": _usual_home(facts),
            "driver_for_torch": release and release.driver,
            "toolkit_requirement": cuda.major >= 13
            and f"cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]=={cuda}.*",
        }
    built = releases.torches_built_for(facts.nvcc) if facts.nvcc else ()
    torches = [torch for torch in built if releases.has_wheel_for(torch, facts.python)]
    if facts.nvcc and torches:
        values["older_torch"] = torches[-1]
        # The nearest to the installed torch changes least. A downgrade gets no ready command.
        installed = releases.series(facts.torch) if facts.torch else torches[-1]
        if nearest := next((torch for torch in torches if torch >= installed), None):
            values |= {
                "torch_for_nvcc": nearest,
                "torch_requirement": f"torch=={nearest}.*",
                "nvcc_tag": f"cu{facts.nvcc.major}{facts.nvcc.minor}",
            }
    return values


def _usual_home(facts: Facts) -> str:
    """Where torch's CUDA would be installed: beside the toolkit in use, if that is so named."""
    parent = re.fullmatch(r"(/.*/cuda[-/])\d+\.\d+/?", facts.cuda_home or "")
    return f"{parent[1] if parent else '/usr/local/cuda-'}{facts.torch_cuda}"


def _example_arch_list(facts: Facts) -> str:
    cuda = facts.nvcc or facts.torch_cuda
    supported = releases.archs_of(cuda) if cuda else (75, 80, 86)
    common = [arch for arch in supported if arch in (75, 80, 86, 89, 90)]
    return ";".join(map(releases.capability, common or [70])) + "+PTX"
