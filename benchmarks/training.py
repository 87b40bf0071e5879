"""What a whole training run costs on one GPU, beyond the yardstick's ordinary steps.

python benchmarks/training.py [captured] [lengths] [memory]
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
import torch.nn.functional as F
from timing import in_turns
from torch import nn
from workloads import Block

from apex import amp
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam
from apexjit.runtime import forced_backend

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def trainer(layers: int, width: int, vocabulary: int, capturable: bool = False):
    """The step of the yardstick's `train/gpt2-O2` rows, as a function of the tokens."""
    torch.manual_seed(0)
    with DEVICE:
        blocks = [Block(width, FusedLayerNorm) for _ in range(layers)]
        head = [FusedLayerNorm(width), nn.Linear(width, vocabulary, bias=False), nn.Flatten(0, 1)]
        model = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, *head)
    optimizer = FusedAdam(model.parameters(), lr=1e-5, capturable=capturable)
    model, optimizer = amp.initialize(model, optimizer, opt_level="O2", verbosity=0)

    def step(tokens):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens), tokens.roll(-1, 1).flatten())
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()
        return loss.detach()

    return amp.capture(step, optimizer) if capturable else step


def captured() -> None:
    for name, capturable in ("ordinary", False), ("captured", True):
        step = trainer(12, 768, 50304, capturable)
        step = partial(step, torch.randint(50304, (2, 512), device=DEVICE))
        loss = [step() for _ in range(50)][-1]
        (seconds,) = in_turns([step], DEVICE, turns=7, turn_seconds=0.05)
        print(f"{name} gpt2-O2-2x512: {1000 * seconds:.1f} ms, loss {loss:.4f} after 50 steps")


def lengths() -> None:
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, TRITON_CACHE_DIR=cache),
        forced_backend("triton"),
    ):
        step, compiled = trainer(2, 192, 1000), []
        for length in [64] * 20 + list(range(1, 1000, 20)):
            step(torch.randint(1000, (3, length), device=DEVICE))
            compiled.append(len(list(Path(cache).rglob("*.cubin"))))
    print(f"kernels compiled: {compiled[19]} at one length, {compiled[-1]} after 50 more")


def memory() -> None:
    step = trainer(1, 64, 100)
    batches = [torch.randint(100, (2, length), device=DEVICE) for length in range(8, 58)]
    done = 0
    for steps in 1000, 4000, 5000:
        with forced_backend("triton"):
            for i in range(steps):
                step(batches[i % len(batches)])
        done += steps
        host, device = psutil.Process().memory_info().rss, torch.cuda.memory_allocated()
        print(f"after {done} steps: host {host / 2**20:.1f} MB, device {device / 2**20:.3f} MB")


if __name__ == "__main__":
    checks = {check.__name__: check for check in (lengths, captured, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=list(checks))
    for name in parser.parse_args().checks:
        checks[name]()
