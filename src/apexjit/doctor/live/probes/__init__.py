"""Scripts that run in the examined interpreter: Python 3.6 syntax, standard library only.

Each prints its result as one line of JSON after a marker, since start-up hooks and torch
itself may print anything.
"""

import json
from pathlib import Path
from typing import Any

from apexjit.doctor.live.programs import Answer, Environ, ask

_MARKER = "@apexjit "
# With -c the working directory comes first on sys.path, and its files must not be imported.
_PRELUDE = "import sys; sys.path[:] = filter(None, sys.path)\n"


def run(
    name: str, python: Path, environ: Environ, *arguments: str, seconds: float = 20
) -> tuple[dict[str, Any], Answer]:
    """Run one probe. Its results are merged, so one that crashes keeps what it had said."""
    source = Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
    answer = ask([python, "-B", "-c", _PRELUDE + source, *arguments], environ, seconds)
    results: dict[str, Any] = {}
    other_lines = []
    for line in answer.output.split("\n"):
        if line.startswith(_MARKER):
            results |= json.loads(line.removeprefix(_MARKER))
        else:
            other_lines.append(line)
    return results, Answer(answer.status, "\n".join(other_lines).strip())
