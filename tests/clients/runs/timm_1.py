from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
from harness import DEVICE, WITH_APEX, flat, main, weights

# isort: split
import timm.scheduler
from timm.optim import create_optimizer_v2
from timm.utils import ApexScaler

if WITH_APEX:
    from apex import amp

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 1, "num_heads": 2}
CONVNEXT = {"depths": (1, 1, 1, 1), "dims": (8, 16, 24, 32), "ls_init_value": 0.5}
MODELS = {
    "layernorm": ("vit_tiny_patch16_224", VIT | {"norm_layer": "layernorm"}),
    "rmsnorm": ("vit_tiny_patch16_224", VIT | {"norm_layer": "rmsnorm"}),
    "no affine": (
        "vit_tiny_patch16_224",
        VIT | {"norm_layer": partial(timm.layers.LayerNorm, affine=False)},
    ),
    "layernorm2d": ("convnext_atto", CONVNEXT),
    "rmsnorm2d": ("convnext_atto", CONVNEXT | {"norm_layer": "rmsnorm2d"}),
}


def make(kind):
    name, options = MODELS[kind]
    model = timm.create_model(name, num_classes=4, **options).to(DEVICE)
    images, labels = torch.randn(8, 3, 32, 32).to(DEVICE), torch.arange(8, device=DEVICE) % 4
    return model, lambda: torch.nn.functional.cross_entropy(model(images), labels)


def gradients(kind):
    model, loss_of_batch = make(kind)
    loss_of_batch().backward()
    return flat(parameter.grad for parameter in model.parameters())


def fused(model, name):
    """`fusedsgd` for `sgd`, and so on. Without apexjit, timm's optimizer of the plain name."""
    options = {"lr": 1e-2, "weight_decay": 0.05, "eps": 1e-4}
    if name == "novograd":  # The two have other defaults.
        options |= {"betas": (0.95, 0.98), "grad_averaging": False}
        options |= {"bias_correction": False, "reg_inside_moment": True} if WITH_APEX else {}
    # timm asserts that there is CUDA before it looks up one of Apex's classes.
    with mock.patch("torch.cuda.is_available", lambda: True) if DEVICE == "cpu" else nullcontext():
        return create_optimizer_v2(model, f"fused{name}" if WITH_APEX else name, **options)


def optimize(name):
    model, loss_of_batch = make("layernorm")
    initial, optimizer = weights(model), fused(model, name)
    schedule = timm.scheduler.CosineLRScheduler(optimizer, t_initial=6)
    for step in range(6):
        schedule.step(step)
        optimizer.zero_grad()
        loss_of_batch().backward()
        optimizer.step()
    return {"initial": initial, "final": weights(model)}


def scaled(level):
    """Two passes a step, clipped. Without apexjit, in float32."""
    model, loss_of_batch = make("layernorm")
    initial, optimizer = weights(model), fused(model, "sgd")
    scaler = timm.utils.NativeScaler(DEVICE)
    if WITH_APEX:
        amp.initialize(model, optimizer, opt_level=level)
        scaler = ApexScaler()
        scaler.load_state_dict({"loss_scaler0": {"loss_scale": 1024.0, "unskipped": 0}})
    for _ in range(4):
        optimizer.zero_grad()
        for last in (False, True):
            loss = loss_of_batch()
            scaler(loss, optimizer, clip_grad=1.0, parameters=model.parameters(), need_update=last)
    return {"initial": initial, "final": weights(model), "scaler": dict(scaler.state_dict())}


timm.layers.set_fast_norm(True)
main(
    {kind: partial(gradients, kind) for kind in MODELS}
    | {name: partial(optimize, name) for name in ("sgd", "adam", "adamw", "lamb", "novograd")}
    | {level: partial(scaled, level) for level in ("O1", "O2")}
)
