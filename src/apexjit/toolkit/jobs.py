"""Choose how many compilers may run at once. ninja's own choice ignores memory and quotas."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from apexjit.doctor.live.programs import read

# One nvcc that reads torch's headers takes 2 to 3 GB, and template-heavy kernels take more.
_BYTES_PER_JOB = 4 << 30


@dataclass(frozen=True)
class Capacity:
    cores: int
    #: How many compilers fit into the free memory.
    compilers: int

    @property
    def jobs(self) -> int:
        return max(1, min(self.cores, self.compilers))

    def threads(self, archs: int) -> int:
        """How many architectures each nvcc may compile at once, with the memory that is left.

        Most extensions have one slow .cu file, which would otherwise leave the other cores idle.
        """
        return max(1, min(archs, self.cores, self.compilers // self.jobs))


def capacity(system: Path = Path("/")) -> Capacity:
    cores: list[float] = [len(os.sched_getaffinity(0))]
    stated = re.findall(r"^MemAvailable: *(\d+) kB", read(system / "proc/meminfo"), re.MULTILINE)
    memory = [int(kilobytes) << 10 for kilobytes in stated]
    for group in _control_groups(system):
        memory += _numbers(group, "memory.max", "memory.limit_in_bytes")
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores.append(quota / period)
    return Capacity(math.ceil(min(cores)), min(memory, default=0) // _BYTES_PER_JOB)


def _control_groups(system: Path) -> Iterator[Path]:
    """The groups through which a container or a Slurm job is limited, in both cgroup layouts."""
    for line in read(system / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            yield system / "sys/fs/cgroup" / controllers / each


def _numbers(group: Path, *files: str) -> list[int]:
    """Where there is no limit, a file says "max" or -1."""
    return [int(word) for file in files for word in read(group / file).split() if word.isdigit()]
