"""Times rivals in alternating turns, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch


def in_turns(
    rivals: Sequence[Callable[[], object]],
    device: torch.device,
    turns: int,
    turn_seconds: float = 0,
    host_only: bool = False,
) -> list[float]:
    """Each rival's median seconds a call. With `host_only`, the device is not waited for."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    def timed(run: Callable[[], object], calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if not host_only:
            wait()
        return (time.perf_counter() - start) / calls

    warm = [[timed(run, 1) for _ in range(4)][-1] for run in rivals]
    calls = [max(1, int(turn_seconds / seconds)) for seconds in warm]
    rounds = [list(map(timed, rivals, calls)) for _ in range(turns)]
    return [statistics.median(own) for own in zip(*rounds, strict=True)]
