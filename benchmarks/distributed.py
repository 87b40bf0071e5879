"""Times data-parallel training against torch's own, in alternating turns of one run.

    python benchmarks/distributed.py                                  # one rank
    torchrun --standalone --nproc-per-node 2 benchmarks/distributed.py

It uses NCCL if every rank can have a GPU, and otherwise gloo on the CPU.
"""

import argparse
import copy
import os
import re

import torch
import torch.distributed as dist
from timing import in_turns
from torch import nn
from torch.distributed._tensor import DTensor, Shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer

import apex.parallel
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.optimizers import FusedAdam


def join_group():
    size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    on_gpus = torch.cuda.device_count() >= size
    if on_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if on_gpus else "gloo", **alone)
    return torch.device("cuda" if on_gpus else "cpu")


def models(device):
    """One that the host limits, and one that the device does."""
    layers = (layer for _ in range(100) for layer in (nn.Linear(64, 64), nn.ReLU()))
    yield "200 small parameters", nn.Sequential(*layers).to(device), torch.randn(32, 64)
    width, depth, batch = (1024, 8, (8, 256)) if device.type == "cuda" else (256, 4, (2, 64))
    with device:
        blocks = [nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0) for _ in range(depth)]
    model = nn.Sequential(*blocks)
    millions = sum(param.numel() for param in model.parameters()) / 1e6
    yield f"{millions:.0f}M transformer", model, torch.randn(*batch, width)


def training_step(model, optimizer, x):
    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()

    return step


def data_parallel(model, x):
    """The wrappers alone differ."""
    wrappers = apex.parallel.DistributedDataParallel, nn.parallel.DistributedDataParallel
    for wrapped in (wrap(copy.deepcopy(model)) for wrap in wrappers):
        yield training_step(wrapped, torch.optim.SGD(wrapped.parameters(), 1e-3, foreach=True), x)


def sharded_adam(model, x):
    ours, theirs = copy.deepcopy(model), nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    yield training_step(ours, DistributedFusedAdam(ours.parameters()), x)
    zero = ZeroRedundancyOptimizer(theirs.parameters(), torch.optim.AdamW, fused=True)
    yield training_step(theirs, zero, x)


def adam_on_dtensors(device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))

    def sharded(i):
        return DTensor.from_local(torch.randn(8 + i % 5, 64, device=device), mesh, [Shard(0)])

    for make in FusedAdam, lambda params: torch.optim.AdamW(params, fused=True):
        params = [nn.Parameter(sharded(i)) for i in range(1000)]
        for i, param in enumerate(params):
            param.grad = sharded(i)
        yield make(params).step


def report(name, ours, theirs):
    if dist.get_rank() == 0:
        print(f"{name:62}{1e3 * ours:9.2f}{1e3 * theirs:9.2f}{ours / theirs:8.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--only", default="", help="a regular expression over the rows' names")
    args = parser.parse_args()
    device = join_group()
    if dist.get_rank() == 0:
        where = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
        print(f"{where}, world size {dist.get_world_size()}, torch {torch.__version__}")
        print(f"{'milliseconds':62}{'ours':>9}{'torch':>9}{'ratio':>8}")
    if re.search(args.only, row := "FusedAdam / fused AdamW, host time, 1,000 DTensors"):
        report(row, *in_turns(list(adam_on_dtensors(device)), device, args.turns, host_only=True))
    for name, model, x in models(device):
        for rivals, steps in ("DDP / DDP", data_parallel), ("sharded Adam / ZeRO", sharded_adam):
            if re.search(args.only, row := f"{rivals}, one step, {name}"):
                report(row, *in_turns(list(steps(model, x.to(device))), device, args.turns))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
