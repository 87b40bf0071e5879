"""Trains a small convolutional network on many processes, with amp and synchronised batch norm.

    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py
    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py --shard-optimizer

Each process takes a GPU if there are enough, and otherwise all run on the CPU. The task is to tell
which way the stripes in a noisy picture run, so there is nothing to download.
"""

import argparse
import math
import os

import torch
import torch.distributed as dist

# If an optimizer is the first to import this, torch keeps gloo's threads, and may abort at exit.
import torch.distributed.nn
from torch import nn

from apex import amp
from apex.contrib.clip_grad import clip_grad_norm_
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.optimizers import FusedAdam
from apex.parallel import DistributedDataParallel, convert_syncbn_model

DIRECTIONS = 8
SIDE = 16


def join_process_group() -> torch.device:
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl")
    return device


def stripes(count: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(DIRECTIONS, (count,), device=device)
    angles = labels.view(-1, 1, 1, 1) * math.pi / DIRECTIONS
    steps = torch.arange(SIDE, device=device)
    across = angles.cos() * steps + angles.sin() * steps[:, None]
    waves = torch.sin(across + 2 * math.pi * torch.rand_like(angles))
    return waves + torch.randn_like(waves), labels


def network() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 5, 2, 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, DIRECTIONS)
    return nn.Sequential(*stage(1, 16), *stage(16, 32), *head)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=32, help="for each process")
    parser.add_argument("--opt-level", default="O2", choices=["O0", "O1", "O2"])
    parser.add_argument("--shard-optimizer", action="store_true", help="use DistributedFusedAdam")
    args = parser.parse_args()

    device = join_process_group()
    torch.manual_seed(dist.get_rank())  # each rank draws its own data; weights come from rank 0
    model = convert_syncbn_model(network()).to(device)
    adam = DistributedFusedAdam if args.shard_optimizer else FusedAdam
    optimizer = adam(model.parameters(), lr=0.01)
    model, optimizer = amp.initialize(model, optimizer, opt_level=args.opt_level, verbosity=0)
    if not args.shard_optimizer:  # DistributedFusedAdam reduces the gradients itself
        model = DistributedDataParallel(model)

    for step in range(1, args.steps + 1):
        pictures, labels = stripes(args.batch, device)
        loss = nn.functional.cross_entropy(model(pictures), labels)
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        if args.shard_optimizer:
            optimizer.clip_grad_norm(1.0)
        else:
            clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()
        if step % 20 == 0 and dist.get_rank() == 0:
            print(f"step {step:4}  loss {loss.item():.3f}")

    pictures, labels = stripes(500, device)
    with torch.no_grad():
        accuracy = (model.eval()(pictures).argmax(1) == labels).float().mean()
    dist.all_reduce(accuracy)
    if dist.get_rank() == 0:
        print(f"accuracy {accuracy.item() / dist.get_world_size():.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
