"""Time random shapes, dtypes, layouts and interfaces against eager torch.

    python benchmarks/sweep.py [--seed N] [--cases N] [--only REGEX] [--device cpu] [--json FILE]

Each run takes a new seed unless one is given. `--only` matches a case's number and family, such
as `12 softmax`. A slow case calls for a better rule, never for an exception for its shape.
"""

import argparse
import json
import random
import re
import statistics
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from cases import FAMILIES, Draw, Layer, Step
from timing import in_turns
from workloads import BF16, FP16, FP32
from yardstick import copy_bytes_per_us

SLOWEST_ALLOWED = 1.1  # our time over torch's
FLOOR_GOAL = 0.8  # for the median case that is bound by bytes
BOUND_BY_BYTES_US = 200
# The largest input in elements, and the dtypes in their proportions.
LIMITS = {"cuda": (2**28, (BF16, FP16, FP32)), "cpu": (2**22, (BF16, FP32, FP32))}


def as_step(layer: Layer, draw: Draw) -> Step:
    backward = layer.differentiable and draw.chance("backward", 0.6)
    functions = [layer.ours, layer.theirs]
    if layer.differentiable and draw.chance("compiled", 0.1):
        torch.compiler.reset()
        compiled = [torch.compile(f, fullgraph=True, dynamic=False) for f in functions]
        functions = [compiled[0], layer.theirs, compiled[1]]
    x, leaves = layer.x, [layer.x, *layer.parameters]
    for leaf in leaves:
        leaf.requires_grad_(backward)
    grad = torch.randn_like(layer.theirs(x)) if backward else None

    def run(function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for leaf in leaves:
            leaf.grad = None
        function(x).backward(grad)

    rivals = [partial(run, f) if backward else partial(f, x) for f in functions]
    return Step(*rivals[:2], layer.passes[backward] * x.nbytes, *rivals[2:])


def measure(family: Callable, draw: Draw, device: torch.device, bandwidth: float | None) -> dict:
    with device:
        case = family(draw)
    step = as_step(case, draw) if isinstance(case, Layer) else case
    rivals = list(filter(None, [step.ours, step.theirs, step.theirs_compiled]))
    times = in_turns(rivals, device, turns=7, turn_seconds=0.005)
    keys = "ours_us", "torch_us", "compiled_torch_us"
    figures = {key: round(1e6 * seconds, 1) for key, seconds in zip(keys, times, strict=False)}
    return figures | {"floor_us": round(step.min_bytes / bandwidth, 1) if bandwidth else 0}


def share_of_floor(row: dict) -> float | None:
    return row["floor_us"] / row["ours_us"] if row["floor_us"] >= BOUND_BY_BYTES_US else None


def summary(rows: list[dict]) -> dict:
    speeds = [row["torch_us"] / row["ours_us"] for row in rows]
    shares = list(filter(None, map(share_of_floor, rows)))
    return {
        "cases": len(rows),
        "mean_speed": round(statistics.geometric_mean(speeds), 2),
        "slower": sum(speed < 1 / SLOWEST_ALLOWED for speed in speeds),
        "bound_by_bytes": len(shares),
        "median_share_of_floor": round(statistics.median(shares), 2) if shares else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--cases", type=int, default=150)
    parser.add_argument("--only", default="")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "apexjit is using slower")  # never time a fallback
    device = torch.device(args.device)
    name, bandwidth = copy_bytes_per_us() if device.type == "cuda" else ("CPU", None)
    print(f"{name}, seed {args.seed}\n{'ours, us':>10}{'x torch':>9}{'of floor':>9}")

    rows, failures = [], 0
    for number in range(args.cases):
        family = FAMILIES[number % len(FAMILIES)]
        if not re.search(args.only, title := f"{number} {family.__name__}"):
            continue
        draw = Draw(f"{args.seed}/{number}", *LIMITS[device.type])
        try:
            row = measure(family, draw, device, bandwidth)
        except Exception as error:
            print(f"{title}: {', '.join(draw.words)} failed: {error!r}")
            failures += 1
            continue
        rows.append({"case": f"{title}: {', '.join(draw.words)}", **row})
        share, speed = share_of_floor(row), row["torch_us"] / row["ours_us"]
        floor = f"{share:.0%}" if share else ""
        print(f"{row['ours_us']:10.0f}{speed:9.2f}{floor:>9}  {rows[-1]['case']}", flush=True)

    print(totals := summary(rows) | {"failed": failures})
    if args.json:
        setup = {"device": name, "torch": torch.__version__, "seed": args.seed}
        args.json.write_text(json.dumps({**setup, **totals, "rows": rows}, indent=1) + "\n")
    share = totals["median_share_of_floor"]
    sys.exit(bool(failures or totals["slower"] or (share and share < FLOOR_GOAL)))


if __name__ == "__main__":
    main()
