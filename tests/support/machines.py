"""Made-up machines: folders that look like torch, toolkits, compilers and a driver."""

import sys
import sysconfig
import tempfile
import textwrap
import venv
from dataclasses import replace
from pathlib import Path

from apexjit.doctor.live import compilers, driver, interpreter, toolkits
from apexjit.doctor.live.checkup import check
from apexjit.doctor.live.environment import survey

TOOLKIT_FILES = (
    "include/cuda_runtime_api.h",
    "include/crt/host_config.h",
    "include/cublas_v2.h",
    "include/cusparse.h",
    "include/cusolverDn.h",
    "include/nv/target",
    "lib64/libcudart.so",
)


def write(path: Path, text: str = "") -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def program(path: Path, script: str) -> Path:
    write(path, f"#!/bin/sh\n{script}\n").chmod(0o755)
    return path


class Machine:
    """An empty virtual environment on a system that has only what a test puts there."""

    def __init__(self, root: Path, monkeypatch) -> None:
        self.root = root
        self.prefix = root / "env"
        venv.create(self.prefix, symlinks=True)
        self.python = self.prefix / "bin/python"
        self.site = self.prefix / f"lib/python{sysconfig.get_python_version()}/site-packages"
        write(root / "include/Python.h")
        self.bin = root / "bin"
        self.local = root / "usr/local"
        self.environ = {"PATH": str(self.bin), "HOME": str(root / "home")}
        monkeypatch.setattr(toolkits, "DEFAULT_HOME", self.local / "cuda")
        monkeypatch.setattr(toolkits, "SYSTEM_PLACES", ((self.local, "cuda*"),))
        monkeypatch.setattr(toolkits, "SYSTEM_PREFIXES", ())
        monkeypatch.setattr(compilers, "SYSTEM_PLACES", ())
        monkeypatch.setattr(driver, "cuda_of_library", lambda environ: None)
        monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=root.parent))
        monkeypatch.chdir(write(root / "project/README").parent)

    def torch(self, version="2.4.1+cu121", cuda="12.1", code=None, build_code="") -> Path:
        if code is None:
            code = "class cuda:\n    is_available = staticmethod(lambda: False)"
        write(self.site / "torch/__init__.py", code)
        write(self.site / "torch/version.py", f"__version__ = {version!r}\ncuda = {cuda!r}\n")
        write(self.site / "torch/utils/cpp_extension.py", build_code)
        return self.site / "torch"

    def apexjit(self, route: dict | None = None) -> None:
        write(self.site / "apex/__init__.py")
        write(self.site / "apexjit/__init__.py")
        write(self.site / "apexjit/runtime/__init__.py", f"diagnose = lambda device: {route!r}")

    def toolkit(self, version: str, home: Path | None = None, without=()) -> Path:
        home = home or self.local / f"cuda-{version}"
        program(
            home / "bin/nvcc", f"echo 'Cuda compilation tools, release {version}, V{version}.1'"
        )
        for name in TOOLKIT_FILES:
            if Path(name).name not in without:
                write(home / name)
        return home

    def gcc(self, version: str, suffix: str = "") -> None:
        for name in ("gcc", "g++") if suffix else ("gcc", "g++", "c++"):
            program(self.bin / f"{name}{suffix}", f"echo '{name} (Debian 1.2.3-4) {version}'")

    def gpu(self, name="NVIDIA A100", capability="8.0", driver_version="550.54.15") -> None:
        program(
            self.bin / "nvidia-smi", f"echo '0, GPU-1a, {name}, {driver_version}, {capability}'"
        )

    def ready_to_build(self) -> None:
        self.torch()
        self.gcc("11.4.0")
        self.gpu()
        self.environ["CUDA_HOME"] = str(self.toolkit("12.1"))

    def inspect(self):
        python = interpreter.inspect(self.python, self.environ)
        # The headers belong to the real installation, which may not have them.
        return replace(python, include=self.root / "include")

    def survey(self):
        return survey(self.inspect(), self.environ)

    def check(self, quick=True, build=False):
        return check(self.inspect(), self.environ, quick=quick, build=build)


def apexjit_command(*arguments) -> list[str]:
    return [sys.executable, "-m", "apexjit", *map(str, arguments)]
