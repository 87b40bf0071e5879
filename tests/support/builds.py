"""Made-up projects and package indexes, and the `env` and `build` commands on a made-up machine."""

import json
import os
import subprocess
import zipfile
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

from apexjit.cli import main
from support.machines import Machine, write

NVCC = "#!/bin/sh\necho 'Cuda compilation tools, release {0}, V{0}.1'\n"

# Packs the folder `payload`, after running `hook.py` where a real backend would run setup.py.
BACKEND = """
    import os, pathlib, runpy, shutil

    def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
        runpy.run_path("hook.py", {"settings": config_settings})
        wheel = os.path.join(wheel_directory, "ext-1.0-py3-none-any.whl")
        os.rename(shutil.make_archive(wheel, "zip", "payload"), wheel)
        return os.path.basename(wheel)

    def prepare_metadata_for_build_wheel(metadata_directory, config_settings=None):
        name = "ext-1.0.dist-info"
        shutil.copytree(f"payload/{name}", os.path.join(metadata_directory, name))
        return name
"""


def run(machine: Machine, *arguments):
    environ = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": index_of(machine).as_uri(),
        "UV_OFFLINE": "1",
        "UV_FIND_LINKS": index_of(machine).as_uri(),
        "APEXJIT_CONDA_CHANNEL": index_of(machine).as_uri(),
        "APEXJIT_CACHE_DIR": str(machine.root / "cache"),
        **machine.environ,
    }
    command, *rest = map(str, arguments)
    with mock.patch.dict(os.environ, environ, clear=True):
        arguments = [command, "--python", str(machine.python), *rest]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)


def answer(machine: Machine, command, *arguments, status=0):
    result = run(machine, command, "--json", *arguments)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def index_of(machine: Machine) -> Path:
    (machine.root / "index").mkdir(exist_ok=True)
    return machine.root / "index"


def metadata(name, version, files=(), requires=()) -> dict[str, str]:
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    entries = {
        f"{info}/METADATA": "\n".join([*lines, *(f"Requires-Dist: {each}" for each in requires)]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = "".join(f"{file},,\n" for file in [*files, *entries, f"{info}/RECORD"])
    return {**entries, f"{info}/RECORD": record}


def preinstall(machine: Machine, name, version, files=None) -> None:
    for path, text in {**(files or {}), **metadata(name, version, files or ())}.items():
        write(machine.site / path, text)


def publish(machine: Machine, name, version, files=None, requires=()) -> Path:
    """Put a wheel on the machine's package index."""
    wheel = index_of(machine) / f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
    contents = {**(files or {}), **metadata(name, version, files or (), requires)}
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in contents.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100755 << 16
            archive.writestr(entry, text)
    return wheel


def project(folder: Path, *, c_code=None, hook="", requires=(), build_requires=()) -> Path:
    """The project `ext`: a package, with a library compiled from `c_code` if that is given."""
    write(
        folder / "pyproject.toml",
        f"""
        [build-system]
        requires = {json.dumps(list(build_requires))}
        build-backend = "backend"
        backend-path = ["."]
        """,
    )
    write(folder / "backend.py", BACKEND)
    write(folder / "hook.py", hook)
    files = ["ext/__init__.py", *(["ext/_C.so"] if c_code else [])]
    for path, text in {files[0]: "", **metadata("ext", "1.0", files, requires)}.items():
        write(folder / "payload" / path, text)
    if c_code:
        compile_ = ["g++", "-shared", "-fPIC", "-xc", "-", "-o", folder / "payload/ext/_C.so"]
        subprocess.run(compile_, input=c_code, text=True, check=True)
    return folder
