import os
import subprocess
import sys

import pytest
import torch

from apex.amp.scaler import LossScaler
from support import resuming


def exact(value):
    """A form in which `==` compares every bit."""
    if isinstance(value, torch.Tensor):
        assert value.isfinite().all()
        return value.dtype, value.tolist()
    if isinstance(value, LossScaler):
        return value.__getstate__()
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    return [exact(item) for item in value] if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_run_resumes_bit_for_bit_in_a_new_process(tmp_path, device):
    cases = resuming.cases(device)
    for case, arguments in cases.items():
        run = resuming.Run(*arguments)
        run.train(resuming.FIRST_HALF)
        run.save(tmp_path / f"{case}.half")
        run.train(resuming.SECOND_HALF)
        run.save(tmp_path / f"{case}.unbroken")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, "-m", "support.resuming", tmp_path, device], check=True, env=environment
    )

    differing = []
    for case in cases:
        half, unbroken, resumed = (
            exact(resuming.read(tmp_path / f"{case}.{stage}"))
            for stage in ("half", "unbroken", "resumed")
        )
        assert unbroken["model"]["3.weight"] != half["model"]["3.weight"], f"{case} did not train"
        if resumed != unbroken:
            differing.append(case)
    assert not differing
