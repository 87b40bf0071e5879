"""Every way to train, and the second half of each run, for a new process to do.

python -m support.resuming FOLDER DEVICE
"""

import itertools
import sys
from functools import partial
from pathlib import Path

import torch

from apex import amp, fp16_utils, optimizers
from apex.contrib.optimizers import fp16_optimizer, fused_adam, fused_lamb
from support.numerics import BF16, F16, F32
from support.precision import INF, backward, network

OPTIMIZERS = {
    "FusedAdam": optimizers.FusedAdam,
    "FusedAdam-capturable": partial(optimizers.FusedAdam, capturable=True),
    "FusedAdam-masters": partial(optimizers.FusedAdam, capturable=True, master_weights=True),
    "FusedAdam-lean": partial(optimizers.FusedAdam, state_dtype=BF16, stochastic_rounding=True),
    "FusedSGD": partial(optimizers.FusedSGD, momentum=0.9, dampening=0.1),
    "FusedSGD-scaled": partial(optimizers.FusedSGD, momentum=0.9, materialize_master_grads=False),
    "FusedLAMB": optimizers.FusedLAMB,
    "FusedMixedPrecisionLamb": optimizers.FusedMixedPrecisionLamb,
    "FusedNovoGrad": optimizers.FusedNovoGrad,
    "FusedAdagrad": optimizers.FusedAdagrad,
    "older-FusedAdam": fused_adam.FusedAdam,
    "older-FusedLAMB": fused_lamb.FusedLAMB,
    "torch-AdamW": partial(torch.optim.AdamW, eps=1e-3),
    "torch-SGD": partial(torch.optim.SGD, momentum=0.9),
}
WRAPPERS = {"fp16_utils": fp16_utils.FP16_Optimizer, "contrib": fp16_optimizer.FP16_Optimizer}
SETUPS = [
    ("plain", F32),
    ("O0", F16),
    *itertools.product(["plain", "O1", "O2", "O3", *WRAPPERS], [F16, BF16]),
]
# Each dtype that an optimizer updates costs a GPU more compiles.
SETUPS_ON = {"cpu": SETUPS, "cuda": [("O1", F16), ("O2", F16), ("O3", BF16), ("fp16_utils", F16)]}
FIRST_HALF, SECOND_HALF = range(3), range(3, 6)


def cases(device):
    return {
        f"{name}-{setup}-{str(dtype).removeprefix('torch.')}": (device, name, setup, dtype)
        for name, (setup, dtype) in itertools.product(OPTIMIZERS, SETUPS_ON[device])
        # Stochastic rounding refuses to update float16 weights.
        if not (name == "FusedAdam-lean" and setup in ("plain", "O3") and dtype is F16)
    }


class Run:
    def __init__(self, device, name, setup, dtype):
        amp._amp_state.reset()
        self.device, self.setup, self.model = device, setup, network(device)
        self.input_dtype = F32 if setup.startswith("O") else dtype
        fp16_utils.convert_network(self.model, self.input_dtype)
        params = list(self.model.parameters())
        groups = [{"params": params[:3]}, {"params": params[3:], "weight_decay": 0.1}]
        self.optimizer = OPTIMIZERS[name](groups, lr=0.01)
        if setup in WRAPPERS:
            self.optimizer = WRAPPERS[setup](self.optimizer, dynamic_loss_scale=True, verbose=False)
        elif setup != "plain":
            amp.initialize(
                self.model, self.optimizer, opt_level=setup, half_dtype=dtype, verbosity=0
            )
            amp._amp_state.loss_scalers[0]._scale_seq_len = 2
        self.dynamic = setup in WRAPPERS or (setup in ("O1", "O2") and dtype is F16)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "amp": amp}

    def train(self, steps):
        for step in steps:
            batch = torch.randn(12, 8, generator=torch.Generator().manual_seed(step))
            loss = self.model(batch.to(self.device, self.input_dtype)).float().square().mean()
            loss = loss * (INF if self.dynamic and step in (1, 4) else 0.1)
            self.optimizer.zero_grad()
            if self.setup in WRAPPERS:
                self.optimizer.backward(loss)
            elif self.setup == "plain":
                loss.backward()
            else:
                backward(loss, self.optimizer)
            self.optimizer.step()

    def save(self, path):
        torch.save({name: part.state_dict() for name, part in self.parts.items()}, path)

    def load(self, path):
        for name, state in read(path).items():
            self.parts[name].load_state_dict(state)


def read(path):
    return torch.load(path, map_location="cpu", weights_only=True)


def resume_all(folder, device):
    torch.manual_seed(1)  # so that nothing but the checkpoint can give the same weights
    for case, arguments in cases(device).items():
        run = Run(*arguments)
        run.load(folder / f"{case}.half")
        run.train(SECOND_HALF)
        run.save(folder / f"{case}.resumed")


if __name__ == "__main__":
    torch.set_num_threads(1)
    resume_all(Path(sys.argv[1]), sys.argv[2])
