"""usage: python -m apex.parallel.multiproc SCRIPT [ARGUMENTS] [--world-size N]

Starts the script once for each GPU, or N times, with `--world-size N --rank I` among its
arguments. Rank 0 keeps standard output, and rank I writes it to GPU_I.log. If a worker fails, the
others are stopped and its exit status is ours.
"""

import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, nullcontext

import torch

_SECONDS_TO_STOP = 10


def _value_of(option: str, arguments: Sequence[str]) -> str | None:
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=True):
        name, equals, value = argument.partition("=")
        if name == option:
            return value if equals else following
    return None


def _with_option(option: str, value: int, arguments: Sequence[str]) -> list[str]:
    for i, argument in enumerate(arguments):
        name, equals, _ = argument.partition("=")
        if name == option:
            return [*arguments[:i], option, str(value), *arguments[i + (1 if equals else 2) :]]
    return [*arguments, option, str(value)]


def _world_size(arguments: Sequence[str]) -> int:
    given = _value_of("--world-size", arguments)
    if given is None:
        return torch.cuda.device_count() or sys.exit("No GPU is visible. Pass --world-size N.")
    if not given.isdecimal() or int(given) < 1:
        sys.exit(f"--world-size must be a positive whole number, not {given!r}.")
    return int(given)


def _stop(workers: Sequence[subprocess.Popen[bytes]]) -> None:
    for worker in workers:
        worker.terminate()
    for worker in workers:
        try:
            worker.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            worker.kill()


def main(arguments: Sequence[str]) -> int:
    if not arguments:
        sys.exit(__doc__)
    size = _world_size(arguments)
    arguments = _with_option("--world-size", size, arguments)
    workers: list[subprocess.Popen[bytes]] = []
    with ThreadPoolExecutor(size) as waiters, ExitStack() as cleanup:
        cleanup.callback(_stop, workers)
        for rank in range(size):
            own = _with_option("--rank", rank, arguments)
            print(own, flush=True)
            with open(f"GPU_{rank}.log", "w") if rank else nullcontext() as log:
                workers.append(subprocess.Popen([sys.executable, *own], stdout=log))
        ranks = {waiters.submit(worker.wait): rank for rank, worker in enumerate(workers)}
        for finished in as_completed(ranks):
            if status := finished.result():
                print(f"Rank {ranks[finished]} exited with status {status}.", file=sys.stderr)
                return status if status > 0 else 128 - status
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
