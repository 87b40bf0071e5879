"""Ask another program a question, with a time limit."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Environ = Mapping[str, str]


@dataclass(frozen=True)
class Answer:
    #: None if the program could not start or ran out of time; `output` then says which.
    status: int | None
    #: Standard output and standard error together.
    output: str


def ask(
    command: Sequence[str | Path], environ: Environ, seconds: float = 20, cwd: Path | None = None
) -> Answer:
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**environ, "LANGUAGE": "C"},
            cwd=cwd,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        return Answer(None, f"{command[0]} cannot be started: {error.strerror}")
    with process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            return Answer(None, f"{command[0]} gave no answer in {seconds:g} seconds")
        finally:
            if process.returncode is None:
                _end(process)
    return Answer(process.returncode, output)


def _end(process: "subprocess.Popen[str]") -> None:
    """End the program along with whatever it started, such as a wrapper's compiler."""
    if sys.platform == "win32":
        process.kill()
    else:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def search_path(environ: Environ, variable: str = "PATH") -> list[Path]:
    entries = environ.get(variable, "").split(os.pathsep)
    return [Path(entry) for entry in dict.fromkeys(entries) if entry]


def read(path: Path) -> str:
    """A file's text, or nothing if it cannot be read."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def matching(folder: Path, pattern: str) -> list[Path]:
    """Sorted matches of a glob; none where the folder cannot be read."""
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []
