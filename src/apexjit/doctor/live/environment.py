"""Everything that can be learnt about an environment without importing torch."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from apexjit.doctor.facts import Facts
from apexjit.doctor.live import compilers
from apexjit.doctor.live.compilers import Compiler
from apexjit.doctor.live.driver import Driver, find_driver
from apexjit.doctor.live.interpreter import Python
from apexjit.doctor.live.programs import Environ
from apexjit.doctor.live.toolkits import Pick, Toolkit, find_toolkits, torch_pick
from apexjit.doctor.live.torch_files import Torch, find_torch


@dataclass(frozen=True)
class Environment:
    environ: Environ
    python: Python
    torch: Torch | None
    driver: Driver
    toolkits: list[Toolkit]
    pick: Pick | None
    compilers: list[Compiler]
    #: The compilers that a build would use for .cpp files, and as nvcc's host.
    cxx: Compiler | None
    nvcc_host: Compiler | None

    @property
    def toolkit(self) -> Toolkit | None:
        """The toolkit that torch will use, if its pick holds one."""
        picked = self.pick and os.path.realpath(self.pick.home)
        return next((each for each in self.toolkits if os.path.realpath(each.home) == picked), None)

    def facts(self) -> Facts:
        torch, toolkit, host = self.torch, self.toolkit, self.nvcc_host or self.cxx
        # Advice takes the first toolkit of a version, so the usable ones come first.
        toolkits = sorted(self.toolkits, key=lambda each: not each.complete)
        return Facts(
            python=self.python.version,
            torch=torch.version if torch else None,
            torch_cuda=torch.cuda if torch else None,
            cxx11_abi=torch.cxx11_abi if torch else None,
            nvcc=toolkit.version if toolkit else None,
            cuda_home=str(self.pick.home) if self.pick else None,
            gcc=host.version if host and host.family == "gcc" else None,
            clang=host.version if host and host.family == "clang" else None,
            driver=self.driver.version,
            driver_cuda=self.driver.cuda,
            gpus=list(self.driver.gpus),
            toolkits={str(each.home): each.version for each in toolkits},
        )


def survey(python: Python, environ: Environ = os.environ) -> Environment:
    with ThreadPoolExecutor() as pool:
        driver = pool.submit(find_driver, environ)
        toolkits = pool.submit(find_toolkits, python, environ)
        installed = pool.submit(compilers.find_compilers, environ)
        cxx, nvcc_host = (
            pool.submit(compilers.inspect_compiler, command, environ)
            for command in (compilers.cxx_command(environ), compilers.nvcc_host_command(environ))
        )
        return Environment(
            environ=environ,
            python=python,
            torch=find_torch(python),
            driver=driver.result(),
            toolkits=toolkits.result(),
            pick=torch_pick(environ),
            compilers=installed.result(),
            cxx=cxx.result(),
            nvcc_host=nvcc_host.result(),
        )
