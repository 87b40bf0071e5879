import os

import pytest

from apexjit.toolkit.jobs import Capacity, capacity

GB = 1 << 30
SLURM = "sys/fs/cgroup/slurm/job"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, Capacity(64, 25)),
        (
            {
                "proc/self/cgroup": "0::/slurm/job/step",
                f"{SLURM}/memory.max": str(16 * GB),
                f"{SLURM}/step/memory.max": "max",
                f"{SLURM}/step/cpu.max": "max 100000",
            },
            Capacity(64, 4),
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}, Capacity(3, 25)),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/a\n3:memory:/docker/a",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": str(8 * GB),
            },
            Capacity(2, 2),
        ),
    ],
    ids=["unlimited", "slurm", "container", "container-cgroup-v1"],
)
def test_capacity_keeps_within_the_limits_of_a_job_or_container(
    monkeypatch, tmp_path, files, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    meminfo = f"MemTotal: {256 << 20} kB\nMemAvailable:   {100 << 20} kB"
    for name, text in {"proc/meminfo": meminfo, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert capacity(tmp_path) == expected


@pytest.mark.parametrize(
    ("cores", "compilers", "archs", "jobs", "threads"),
    [(64, 4, 7, 4, 1), (8, 32, 7, 8, 4), (8, 32, 1, 8, 1), (2, 32, 7, 2, 2), (8, 0, 7, 1, 1)],
)
def test_jobs_and_threads_together_fit_the_memory(cores, compilers, archs, jobs, threads):
    machine = Capacity(cores, compilers)
    assert (machine.jobs, machine.threads(archs)) == (jobs, threads)
