"""Import torch, use the GPU, and launch one of apexjit's kernels, reporting after each step."""

import faulthandler
import gc
import json
import os
import sys
import traceback
import warnings


def report(**results: object) -> None:
    print("\n@apexjit " + json.dumps(results), flush=True)


def main() -> None:
    import torch

    report(imported=True)
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    report(available=available, complaints=[str(each.message) for each in complaints])
    if not available:
        return
    devices = range(torch.cuda.device_count())
    report(
        gpus=[
            [torch.cuda.get_device_name(i), torch.cuda.get_device_capability(i)] for i in devices
        ],
        archs=getattr(torch.cuda, "get_arch_list", list)(),
    )
    torch.ones(1, device="cuda").add(1).item()
    report(launched=True)
    if "apexjit" in sys.argv:
        from apexjit.runtime import diagnose

        report(kernels=diagnose(0))


faulthandler.enable()
# Collecting garbage is a good part of what importing torch costs.
gc.disable()
try:
    main()
except BaseException:
    traceback.print_exc()
    sys.stderr.flush()
    os._exit(1)
# Taking torch down again would cost a tenth of the time.
os._exit(0)
