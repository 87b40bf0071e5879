"""The pip and uv commands for a target environment. Those tools read the user's index settings."""

import argparse
import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from apexjit.doctor.live.interpreter import Python
from apexjit.doctor.live.programs import Environ
from apexjit.doctor.report import InputError

_OLDEST_FOR_OUR_PIP = Version("3.10")
# What decides which packages are had, and from where, in every step.
_INDEX_OPTIONS = (
    ("--index-url", "-i"),
    ("--extra-index-url",),
    ("--find-links", "-f"),
    ("--trusted-host",),
    ("--cert",),
    ("--client-cert",),
    ("--proxy",),
    ("--constraint", "-c"),
)
# uv takes these from HTTPS_PROXY and SSL_CLIENT_CERT only.
_UNKNOWN_TO_UV = ("--client-cert=", "--proxy=")
_INSTALL_FLAGS = ("--user", "--break-system-packages")
# Habits from `pip install` that `pip wheel` would refuse. A build always replaces the old one.
_IMPLIED_FLAGS = ("--force-reinstall", "--upgrade", "-U")


class Installer:
    """Sorts the user's pip arguments among the steps that they are meant for."""

    def __init__(self, python: Python, environ: Environ, pip_args: Sequence[str] = ()) -> None:
        self._python = python
        self._executable = os.fspath(python.executable)
        self._environ = environ
        self._uv = None if "pip" in python.modules else shutil.which("uv", path=environ.get("PATH"))
        given, self._build_args = _parse(pip_args)
        self.with_dependencies = not given["--no-deps"]
        self._install_args = [flag for flag in _INSTALL_FLAGS if given[flag]]
        self._index_args = ["--no-index"] if given["--no-index"] else []
        for name, *_ in _INDEX_OPTIONS:
            self._index_args += [f"{name}={value}" for value in given[name]]

    @property
    def build_tools(self) -> list[str]:
        """What `wheel` needs among the build tools. Our own pip cannot run on an old Python."""
        return ["pip"] if self._uv and self._python.version < _OLDEST_FOR_OUR_PIP else []

    def environ(self) -> dict[str, str]:
        environ = {**self._environ, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        # uv cannot save the wheel of a requirement, so pip does that with uv's index.
        if self._uv and (index := environ.get("UV_DEFAULT_INDEX") or environ.get("UV_INDEX_URL")):
            environ.setdefault("PIP_INDEX_URL", index)
        return environ

    def wheel(self, source: str, wheel_dir: Path) -> list[str]:
        """Compile `source` against the installed torch, never taking a ready-made wheel."""
        return [
            *self._pip(),
            *("wheel", "--verbose", "--no-build-isolation", "--no-deps", "--no-cache-dir"),
            *("--no-binary=:all:", "--no-clean", "--wheel-dir", str(wheel_dir)),
            *self._index_args,
            *self._build_args,
            source,
        ]

    def install(self, *arguments: str) -> list[str]:
        return [*self._install(), *self._install_args, *arguments]

    def uninstall(self, *names: str) -> list[str]:
        flags = [flag for flag in self._install_args if flag != "--user"]
        if self._uv:
            return [self._uv, "pip", "uninstall", "--python", self._executable, *flags, *names]
        return [*self._pip(), "uninstall", "--yes", *flags, *names]

    def install_aside(self, folder: Path, *requirements: str) -> list[str]:
        """Unpack wheels into `folder`, leaving the environment alone."""
        pip_only = ["--no-user", "--no-warn-conflicts", "--no-compile"]
        return [
            *self._install(),
            *([] if self._uv else pip_only),
            *("--no-cache-dir", "--only-binary=:all:", "--target", str(folder)),
            *requirements,
        ]

    def _install(self) -> list[str]:
        if self._uv:
            known = [each for each in self._index_args if not each.startswith(_UNKNOWN_TO_UV)]
            return [self._uv, "pip", "install", "--python", self._executable, *known]
        return [*self._pip(), "install", *self._index_args]

    def _pip(self) -> list[str]:
        python = self._executable
        if "pip" in self._python.modules or self.build_tools:
            return [python, "-m", "pip"]
        if importlib.util.find_spec("pip"):
            return [sys.executable, "-m", "pip", "--python", python]
        raise InputError(f"Neither {python} nor apexjit's own Python has pip. Install it in one.")


def _parse(pip_args: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Return what was given for each option that we act on, and the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for names in _INDEX_OPTIONS:
        parser.add_argument(*names, dest=names[0], action="append", default=[])
    for flag in ("--no-deps", "--no-index", *_INSTALL_FLAGS, *_IMPLIED_FLAGS):
        parser.add_argument(flag, dest=flag, action="store_true")
    try:
        given, others = parser.parse_known_args(pip_args)
    except argparse.ArgumentError as error:
        raise InputError(f"In the arguments for pip, {error}.") from error
    return vars(given), others
