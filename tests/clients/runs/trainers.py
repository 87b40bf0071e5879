"""mmengine and Lightning 1.9 on one small model. Without apexjit they train in float32."""

import os
from functools import partial
from tempfile import mkdtemp

import torch
from harness import DEVICE, WITH_APEX, main, weights

# isort: split
import mmengine.model
import mmengine.runner
import pytorch_lightning as lightning
from torch import nn

# mmengine cannot otherwise load its own checkpoints on torch 2.6 and later.
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"

SGD = {"lr": 0.1, "momentum": 0.9}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))


def batches():
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    rows = [{"x": x, "y": x[:1] * 0.25} for x in inputs]
    return torch.utils.data.DataLoader(rows, batch_size=16)


def loss_of(net, x, y):
    # Small enough not to overflow at amp's first loss scale, which would skip a step.
    return nn.functional.mse_loss(net(x).float(), y.float()) / 4


class ForMMEngine(mmengine.model.BaseModel):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, y, mode):
        return {"loss": loss_of(self.net, x, y)}


class ForLightning(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return loss_of(self, **batch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), **SGD)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


def with_mmengine(level):
    wrapper = {"type": "ApexOptimWrapper", "opt_level": level} if WITH_APEX else {}
    wrapper |= {"accumulative_counts": 2, "clip_grad": {"max_norm": 0.1}}
    folder = mkdtemp(dir=".")

    def fit(**options):
        runner = mmengine.runner.Runner(
            ForMMEngine(),
            folder,
            train_dataloader=batches(),
            train_cfg={"by_epoch": True, "max_epochs": 4},
            optim_wrapper=wrapper | {"optimizer": {"type": "SGD", **SGD}},
            param_scheduler={"type": "StepLR", "step_size": 1, "gamma": 0.8},
            log_level="WARNING",
            **options,
        )
        return weights(runner.train().net)

    return {
        "initial": weights(network()),
        "final": fit(),
        "resumed": fit(resume=True, load_from=f"{folder}/epoch_2.pth"),
    }


def with_lightning(level):
    model, precision = ForLightning(), {}
    if WITH_APEX and DEVICE == "cuda":
        precision = {"precision": 16, "amp_backend": "apex", "amp_level": level}
    elif WITH_APEX:  # On a CPU, Lightning refuses those but takes the plugin that they stand for.
        precision = {"plugins": [lightning.plugins.ApexMixedPrecisionPlugin(level)]}
    lightning.Trainer(
        **precision,
        accelerator=DEVICE,
        devices=1,
        max_epochs=4,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, batches())
    return {"initial": weights(network()), "final": weights(model.net)}


main(
    {
        f"{name} {level}": partial(client, level)
        for name, client in {"mmengine": with_mmengine, "lightning": with_lightning}.items()
        for level in ("O1", "O2")
    }
)
