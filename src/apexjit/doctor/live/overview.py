"""What was found in an environment, as labelled lines."""

from collections import Counter
from collections.abc import Iterator

from apexjit.doctor import releases
from apexjit.doctor.live import apex
from apexjit.doctor.live.environment import Environment
from apexjit.doctor.live.toolkits import Toolkit
from apexjit.doctor.live.torch_files import Torch
from apexjit.doctor.live.trial import Trial

_WHY_PICKED = {
    "CUDA_HOME": "CUDA_HOME names it",
    "CUDA_PATH": "CUDA_PATH names it and CUDA_HOME is not set",
    "PATH": "its nvcc is the first on PATH and CUDA_HOME is not set",
    "default": "CUDA_HOME is not set and no nvcc is on PATH",
}


def lines(environment: Environment, trial: Trial | None) -> list[tuple[str, str]]:
    python, torch = environment.python, environment.torch
    return [
        ("Python", f"{python.version} ({python.executable})"),
        ("torch", _torch(torch) if torch else "not installed"),
        *_hardware(environment),
        *_toolkits(environment),
        *_compilers(environment),
        ("apex", apex.describe(python)),
        ("Kernels", _kernels(environment, trial)),
    ]


def suits_apexjit(environment: Environment) -> bool:
    torch, python = environment.torch, environment.python
    return bool(torch and torch.version.release >= (2, 4) and python.version.release >= (3, 10))


def _torch(torch: Torch) -> str:
    platform = (
        f"CUDA {torch.cuda}" if torch.cuda else f"ROCm {torch.hip}" if torch.hip else "CPU only"
    )
    abi = {True: ", C++11 ABI", False: ", pre-C++11 ABI", None: ""}[torch.cxx11_abi]
    return f"{torch.version}, {platform}{abi} ({torch.folder})"


def _hardware(environment: Environment) -> Iterator[tuple[str, str]]:
    driver = environment.driver
    if driver.version:
        yield "Driver", driver.version + (f", for CUDA up to {driver.cuda}" if driver.cuda else "")
    else:
        yield "Driver", "not working" if driver.failure else "nvidia-smi is not installed"
    for gpu, count in Counter(driver.gpus).items():
        capability = f", capability {releases.capability(gpu.arch)}" if gpu.arch else ""
        yield "GPUs", f"{count} x {gpu.name}{capability}"
    if not driver.gpus:
        yield "GPUs", "none visible"


def _toolkits(environment: Environment) -> Iterator[tuple[str, str]]:
    pick = environment.pick
    if pick:
        yield "Toolkit", f"torch picks {pick.home}, because {_WHY_PICKED[pick.source]}"
    else:
        yield "Toolkit", f"torch finds none: {_WHY_PICKED['default']}"
    for toolkit in environment.toolkits:
        source = "torch's pick" if toolkit is environment.toolkit else toolkit.source
        yield "Toolkit", f"{toolkit.version} in {toolkit.home} ({source}): {_state(toolkit)}"


def _state(toolkit: Toolkit) -> str:
    if toolkit.missing:
        return f"lacks {', '.join(toolkit.missing)}"
    return "mixes releases" if toolkit.foreign_parts else "complete"


def _compilers(environment: Environment) -> Iterator[tuple[str, str]]:
    for compiler in environment.compilers:
        role = ", used for C++ files" if compiler == environment.cxx else ""
        yield "Compiler", f"{compiler.family} {compiler.version} ({compiler.path}){role}"
    if host := environment.nvcc_host:
        yield "Compiler", f"{host.family} {host.version} ({host.path}), used by nvcc"
    elif not environment.compilers:
        yield "Compiler", "none found"


def _kernels(environment: Environment, trial: Trial | None) -> str:
    """Whether apexjit's kernels run, and where that was not tried, whether they should."""
    python, torch = environment.python, environment.torch
    if not torch or not suits_apexjit(environment):
        return "apexjit needs Python 3.10 and torch 2.4 or later"
    if route := trial and trial.steps.get("kernels"):
        because = f" ({route['reason']})" if route["reason"] else ""
        return {
            "direct": f"run, compiled by Triton {route['triton']} and launched directly",
            "triton": f"run, through Triton {route['triton']}'s slower launcher{because}",
            "torch": f"not used; apexjit runs on torch operations{because}",
        }[route["path"]]
    if not torch.cuda or not environment.driver.gpus:
        return "no usable NVIDIA GPU, so apexjit runs on torch operations"
    if "triton" not in python.modules:
        return "Triton is not installed, so apexjit runs on torch operations"
    if trial and "launched" not in trial.steps:
        return "not tried, because torch cannot use the GPU"
    reason = "apexjit is not installed there" if trial and not apex.has_apexjit(python) else None
    if trial and not reason:
        return "failed"
    return (
        f"not tried{f', because {reason}' if reason else ''}; torch, Triton and a GPU are present"
    )
