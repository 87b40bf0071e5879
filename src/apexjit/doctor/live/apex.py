"""Find out whose `apex` an interpreter would import, and whether another one is in the way."""

import os
from collections.abc import Iterator
from pathlib import Path

from apexjit.doctor import causes
from apexjit.doctor.facts import Facts
from apexjit.doctor.live.interpreter import Python
from apexjit.doctor.live.programs import matching, read
from apexjit.doctor.logs.names import is_apex_module
from apexjit.doctor.report import Evidence, Finding


def has_apexjit(python: Python) -> bool:
    """True for the whole of apexjit, and false for the doctor alone."""
    package = python.modules.get("apexjit")
    return package is not None and os.path.isdir(package.parent / "runtime")


def describe(python: Python) -> str:
    imported = python.modules.get("apex")
    if imported is None:
        return "not installed"
    owner = "NVIDIA's"
    if _is_web_package(imported):
        owner = "an unrelated web package"
    elif imported.parent == _our_folder(python):
        owner = "apexjit's, mixed with another" if python.distributions("apex") else "apexjit's"
    return f"{owner} ({imported.parent})"


def findings(python: Python, facts: Facts, working_folder: Path) -> Iterator[Finding]:
    imported, ours = python.modules.get("apex"), _our_folder(python)
    compiled = _compiled_modules(python)
    yield from _shadowing(python, facts, working_folder / "apex")
    if imported and _is_web_package(imported):
        evidence = [Evidence(None, f"{imported} imports the Pyramid web framework")]
        yield causes.finding("wrong-apex-package", facts, evidence=evidence)
    elif ours and imported and imported.parent != ours and not python.distributions("apex"):
        yield causes.finding(
            "checkout-shadows-package", facts, package="apex", folder=imported.parent
        )
    elif ours and (others := [*(d.metadata for d in python.distributions("apex")), *compiled]):
        evidence = [Evidence(None, str(path)) for path in others]
        yield causes.finding(
            "apex-conflict", facts, evidence=evidence, executable=python.executable
        )
    elif imported and not ours and not compiled:
        yield causes.finding(
            "extension-not-built", facts, severity="warning", module="amp_C", apex=True
        )


def _shadowing(python: Python, facts: Facts, local: Path) -> Iterator[Finding]:
    """Scripts run in the working folder import from it first."""
    imported = python.modules.get("apex")
    if imported and os.path.realpath(imported.parent) == os.path.realpath(local):
        return
    if os.path.isfile(local / "__init__.py"):
        if imported:
            yield causes.finding("checkout-shadows-package", facts, package="apex", folder=local)
    # A clone's root has no __init__.py, so it only beats what is not found through sys.path.
    elif os.path.isfile(local / "apex" / "__init__.py") and not (
        imported and imported.parent.parent in python.path
    ):
        yield causes.finding(
            "checkout-shadows-package",
            facts,
            severity="error" if imported else "warning",
            evidence=[Evidence(None, str(local))],
            package="apex",
            empty="apex",
        )


def _our_folder(python: Python) -> Path | None:
    return python.modules["apexjit"].parents[1] / "apex" if has_apexjit(python) else None


def _is_web_package(init: Path) -> bool:
    return "pyramid" in read(init)


def _compiled_modules(python: Python) -> list[Path]:
    """NVIDIA's compiled modules, which Python prefers to our pure ones of the same names."""
    files = (file for folder in python.path for file in matching(folder, "*.so"))
    return [file for file in files if is_apex_module(file.name.partition(".")[0])]
