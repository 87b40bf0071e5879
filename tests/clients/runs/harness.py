"""Imported first by each script here. `python SCRIPT apex|plain cpu|cuda` writes outcomes.pt.

On the plain side, importing any module of apexjit fails as if it were not installed.
"""

import sys
import traceback
from importlib.util import find_spec
from pathlib import Path

import torch

WITH_APEX, DEVICE = sys.argv[1] == "apex", sys.argv[2]
EXTENSIONS = Path(__file__).parents[3] / "src/extensions"
OURS = {"apex", "apexjit", *(file.stem for file in EXTENSIONS.glob("*.py"))}
if not WITH_APEX:
    sys.modules.update(dict.fromkeys(OURS))

# timm and transformers import torchvision, whose wheels on PyPI load their operators only beside
# a CUDA build of torch. Its Python part imports without them once these two are declared.
if not torch.version.cuda and not find_spec("torchvision").origin.startswith(sys.prefix):
    for operator in ("nms", "qnms"):
        torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")

torch.backends.cudnn.allow_tf32 = False
torch.autograd.set_multithreading_enabled(False)  # so that a GPU's backward pass is traced too


def flat(tensors):
    return torch.cat([tensor.detach().flatten().float().cpu() for tensor in tensors])


def weights(model):
    """From the state dict, which at O2 holds the masters."""
    tensors = filter(torch.is_tensor, model.state_dict().values())
    return flat(filter(torch.is_floating_point, tensors))


def main(cases):
    torch.save({name: _outcome(case) for name, case in cases.items()}, "outcomes.pt")


def _outcome(case):
    """The case's result, and every function of ours that it called."""
    ran = set()

    def record(frame, event, argument):
        module = frame.f_globals.get("__name__") or ""
        if module.partition(".")[0] in OURS:
            ran.add(f"{module}.{frame.f_code.co_name}")

    torch.manual_seed(0)
    sys.settrace(record)
    try:
        return {"result": case(), "ran": list(ran)}
    except Exception:
        return {"failure": traceback.format_exc()}
    finally:
        sys.settrace(None)
        if amp := sys.modules.get("apex.amp"):
            amp._amp_state.reset()
