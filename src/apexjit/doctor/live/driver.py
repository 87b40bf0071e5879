"""Ask the NVIDIA driver for its version and its GPUs."""

import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from apexjit.doctor import releases
from apexjit.doctor.facts import Gpu
from apexjit.doctor.live import probes
from apexjit.doctor.live.programs import Environ, ask


@dataclass(frozen=True)
class Driver:
    version: str | None = None
    #: The newest CUDA that it supports.
    cuda: Version | None = None
    #: The GPUs that CUDA_VISIBLE_DEVICES leaves visible.
    gpus: tuple[Gpu, ...] = ()
    #: What nvidia-smi said, if it is installed but failed.
    failure: str | None = None


def find_driver(environ: Environ) -> Driver:
    smi = shutil.which("nvidia-smi", path=environ.get("PATH", ""))
    if smi is None:
        return Driver()
    # Drivers before 510 do not know compute_cap.
    for last_column in ("compute_cap", "count"):
        query = f"--query-gpu=index,uuid,name,driver_version,{last_column}"
        answer = ask([smi, query, "--format=csv,noheader"], environ)
        if last_column not in answer.output:
            break
    rows = re.findall(r"^(\d+), (\S+), (.+), (\d+(?:\.\d+)+), (.+)$", answer.output, re.MULTILINE)
    if not rows:
        return Driver(failure=answer.output.strip().partition("\n")[0] or "no output")
    version = rows[0][3]
    return Driver(
        version=version,
        cuda=cuda_of_library(environ) or releases.cuda_of_driver(Version(version)),
        gpus=tuple(
            Gpu(name, int(arch.replace(".", "")) if re.fullmatch(r"\d+\.\d", arch) else None)
            for index, uuid, name, _, arch in rows
            if _is_visible(index, uuid, environ)
        ),
    )


def cuda_of_library(environ: Environ) -> Version | None:
    """A forward-compatibility package lets an old driver run a newer CUDA; only libcuda knows."""
    stated, _ = probes.run("libcuda", Path(sys.executable), environ)
    return releases.parse(stated.get("cuda"))


def _is_visible(index: str, uuid: str, environ: Environ) -> bool:
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return True
    names = [name.strip() for name in environ["CUDA_VISIBLE_DEVICES"].split(",")]
    # A MIG slice does not say which card it belongs to.
    return any(
        name == index or name.startswith("MIG-") or (name.startswith("GPU-") and name in uuid)
        for name in names
    )
