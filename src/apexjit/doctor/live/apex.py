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
        owner = "apexjit's, mixed with another" if _other_apexes(python) else "apexjit's"
    return f"{owner} ({imported.parent})"


def findings(python: Python, facts: Facts, working_folder: Path) -> Iterator[Finding]:
    imported, ours = python.modules.get("apex"), _our_folder(python)
    compiled = _compiled_modules(python)
    yield from _shadowing(python, facts, working_folder / "apex")
    if imported and _is_web_package(imported):
        evidence = [Evidence(None, f"{imported} imports the Pyramid web framework")]
        yield causes.finding("wrong-apex-package", facts, evidence=evidence)
    elif ours and imported and imported.parent != ours and not _other_apexes(python):
        yield causes.finding(
            "checkout-shadows-package", facts, package="apex", folder=imported.parent
        )
    elif ours and (others := [*_other_apexes(python), *compiled]):
        evidence = [Evidence(None, str(path)) for path in others]
        yield causes.finding(
            "apex-conflict", facts, evidence=evidence, executable=python.executable
        )
    elif imported and not ours and not compiled:
        yield causes.finding(
            "extension-not-built", facts, severity="warning", module="amp_C", apex=True
        )
    elif ours and not python.distributions("apex") and (client := _client_of_the_name(python)):
        yield causes.finding(
            "apex-name-missing", facts, severity="note", client=client, executable=python.executable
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


def _other_apexes(python: Python) -> list[Path]:
    """The metadata of each distribution called `apex`, but for ours, which holds the name alone."""
    found = (each.metadata for each in python.distributions("apex"))
    return [metadata for metadata in found if not metadata.stem.endswith("+apexjit")]


def _client_of_the_name(python: Python) -> str | None:
    """An installed library that looks for the distribution `apex`, and not just for the module."""
    transformers, lightning, utilities = map(
        python.version_of, ("transformers", "pytorch-lightning", "lightning-utilities")
    )
    if transformers and transformers.major == 4:
        return f"transformers {transformers}"
    # Later utilities fall back to the module.
    strict = utilities is not None and utilities.release < (0, 7, 1)
    if strict and lightning and lightning.release[:2] == (1, 9):
        return f"Lightning {lightning}"
    return None


def _is_web_package(init: Path) -> bool:
    return "pyramid" in read(init)


def _compiled_modules(python: Python) -> list[Path]:
    """NVIDIA's compiled modules, which Python prefers to our pure ones of the same names."""
    files = (file for folder in python.path for file in matching(folder, "*.so"))
    return [file for file in files if is_apex_module(file.name.partition(".")[0])]
