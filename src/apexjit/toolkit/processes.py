"""Run the long programs of a build, with no time limit, and leave none behind."""

import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from apexjit.doctor.live.programs import Environ

_STANDARD_ERROR = 2


def without_credentials(text: str) -> str:
    """Logs get pasted into public threads, and a private index or repository has a token."""
    return re.sub(r"(https?://)[^/\s]+@", r"\1****@", text)


def run_visibly(command: Sequence[str], environ: Environ) -> bool:
    """Let the program draw its own progress bars, on standard error."""
    with _started(command, environ, _STANDARD_ERROR) as process:
        return process.wait() == 0


class Log:
    """A file that takes all that a build's programs print, as they print it."""

    def __init__(self, path: Path, on_line: Callable[[str], None]) -> None:
        self.path = path
        self._on_line = on_line

    def write(self, text: str) -> None:
        with self.path.open("ab") as file:
            file.write(os.fsencode(text + "\n"))

    def run(self, command: Sequence[str], environ: Environ) -> bool:
        self.write(f"$ {without_credentials(shlex.join(command))}")
        with (
            self.path.open("ab", buffering=0) as file,
            _started(command, {**environ, "PYTHONUNBUFFERED": "1"}, subprocess.PIPE) as process,
        ):
            for line in process.stdout or ():
                file.write(line)
                self._on_line(line.decode(errors="replace").rstrip())
            return process.wait() == 0


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ignore requests to stop, here and in the programs that are started meanwhile."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def _started(
    command: Sequence[str], environ: Environ, output: int
) -> Iterator["subprocess.Popen[bytes]"]:
    # On a terminal, git may have to ask for a password, and Ctrl-C reaches every process anyway.
    # Elsewhere a session of their own lets us end pip's compilers along with pip.
    detached = not (sys.stdin and sys.stdin.isatty())
    with subprocess.Popen(
        command,
        env=dict(environ),
        stdin=subprocess.DEVNULL if detached else None,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=detached,
    ) as process:
        try:
            yield process
        except BaseException:
            # As for Ctrl-C, which ninja passes on to its compilers.
            with suppress(ProcessLookupError):
                (os.killpg if detached else os.kill)(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=10)
            # A shell script's background jobs inherit an order to ignore Ctrl-C.
            if detached:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            raise
