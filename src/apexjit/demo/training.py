"""The training loop, and the choice of a size and precision that suit this machine."""

import math
import time
import timeit
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from apex import amp
from apex.optimizers import FusedAdam
from apexjit.demo.model import Transformer
from apexjit.runtime import diagnose

_SECONDS_BY_DEFAULT = 15  # a slow machine stops early, unless it was asked for a number of steps
_STEPS_BETWEEN_REPORTS = 10  # reading the loss makes the host wait for the GPU


@dataclass(frozen=True)
class Recipe:
    device: str
    opt_level: str
    dtype: torch.dtype
    width: int
    layers: int
    context: int
    batch: int
    steps: int
    learning_rate: float


@dataclass(frozen=True)
class Progress:
    step: int
    loss: float  # the mean since the previous report
    tokens_per_second: float  # after the first step, which compiles kernels


_ON_GPU = Recipe("cuda", "O2", torch.float16, 384, 6, 256, 32, steps=800, learning_rate=1e-3)
_ON_CPU = Recipe("cpu", "O2", torch.bfloat16, 96, 2, 48, 16, steps=300, learning_rate=5e-3)


def choose_recipe() -> Recipe:
    if torch.cuda.is_available():
        return _ON_GPU
    # Without instructions for it, a CPU is many times slower in bfloat16 than in float32.
    if _product_seconds(torch.bfloat16) > 1.5 * _product_seconds(torch.float32):
        return replace(_ON_CPU, opt_level="O0", dtype=torch.float32)
    return _ON_CPU


class Training:
    def __init__(self, text: str, recipe: Recipe) -> None:
        torch.manual_seed(0)
        self.recipe = recipe
        data = bytearray(f"{text}\n".encode())
        data *= math.ceil(2 * recipe.context / len(data))  # a short text must fill a window
        tokens = torch.frombuffer(data, dtype=torch.uint8).to(recipe.device)
        self._windows = tokens.unfold(0, recipe.context + 1, 1)

        model = Transformer(recipe.width, recipe.layers, recipe.context).to(recipe.device)
        optimizer = FusedAdam(model.parameters(), lr=recipe.learning_rate, betas=(0.9, 0.95))
        half = torch.bfloat16 if recipe.dtype is torch.bfloat16 else torch.float16
        self.model, self.optimizer = amp.initialize(
            model, optimizer, opt_level=recipe.opt_level, half_dtype=half, verbosity=0
        )

    @property
    def parameters(self) -> int:
        return sum(param.numel() for param in self.model.parameters())

    def run(self, steps: int | None) -> Iterator[Progress]:
        """Train, and report after the first step, after the last, and now and then between."""
        seconds = math.inf if steps else _SECONDS_BY_DEFAULT
        steps = steps or self.recipe.steps
        schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / 20, 1 - 0.9 * step / steps)
        )
        tokens = self.recipe.batch * self.recipe.context
        losses, start = [], time.perf_counter()
        for step in range(1, steps + 1):
            losses.append(self._step())
            schedule.step()
            if step in (1, steps) or step % _STEPS_BETWEEN_REPORTS == 0:
                loss, losses = torch.stack(losses).mean().item(), []
                elapsed = time.perf_counter() - start
                yield Progress(step, loss, max(step - 1, 1) * tokens / elapsed)
                if step == 1:
                    start = time.perf_counter()
                elif elapsed > seconds:
                    return

    @torch.no_grad()
    def sample(self, length: int) -> str:
        """What the model writes after the opening of the text."""
        context = self.recipe.context
        tokens = self._windows[:1, :context].long()
        for _ in range(length):
            logits = self.model(tokens[:, -context:])[:, -1]
            tokens = torch.cat([tokens, (logits / 0.6).softmax(-1).multinomial(1)], 1)
        return bytes(tokens[0, context:].tolist()).decode(errors="ignore")

    def describe_device(self) -> str:
        return torch.cuda.get_device_name() if self.recipe.device == "cuda" else "CPU"

    def describe_path(self) -> str:
        """Whether kernels or torch operations do the work."""
        if self.recipe.device != "cuda":
            return "torch operations (there is no CUDA GPU)"
        route = diagnose(torch.cuda.current_device())
        if route["path"] == "torch":
            return f"torch operations ({route['reason']})"
        launcher = "apexjit's launcher" if route["path"] == "direct" else "Triton's launcher"
        return f"Triton kernels, through {launcher}"

    def _step(self) -> Tensor:
        starts = torch.randint(len(self._windows), (self.recipe.batch,), device=self.recipe.device)
        batch = self._windows[starts].long()
        loss = F.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        self.optimizer.zero_grad()
        with amp.scale_loss(loss, self.optimizer) as scaled_loss:
            scaled_loss.backward()
        torch.nn.utils.clip_grad_norm_(amp.master_params(self.optimizer), 1.0)
        self.optimizer.step()
        return loss.detach()


def _product_seconds(dtype: torch.dtype) -> float:
    matrix = torch.ones(256, 256, dtype=dtype)
    return min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=5))
