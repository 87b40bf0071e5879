"""Build apexjit-doctor from apexjit's own sources: the parts that need no torch."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).parent
# An sdist carries copies of the sources; a checkout has them two folders up.
ROOT = HERE if (HERE / "src").is_dir() else HERE.parents[1]
PACKAGE = ROOT / "src/apexjit"


def version() -> str:
    return runpy.run_path(str(PACKAGE / "__init__.py"))["__version__"]


class DoctorSources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        commands = (file for file in (PACKAGE / "cli").glob("*.py") if file.stem != "demo")
        names = ("__init__.py", "__main__.py", "py.typed", "doctor", "toolkit")
        is_wheel = self.target_name == "wheel"
        base = PACKAGE.parent if is_wheel else ROOT
        for source in (*(PACKAGE / name for name in names), *commands):
            build_data["force_include"][str(source)] = str(source.relative_to(base))
        licence = {str(ROOT / "LICENSE"): "LICENSE"}
        build_data["extra_metadata" if is_wheel else "force_include"].update(licence)
