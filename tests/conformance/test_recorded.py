"""Compares us with what NVIDIA's compiled Apex returned on an H100 (torch 2.11.0, CUDA 13.0).

The `resume/` scenarios continue from a checkpoint that it wrote after three steps, and expect the
result of its unbroken six-step run.
"""

import copy
from pathlib import Path

import pytest
import torch

from support import scenarios

RECORDING = torch.load(Path(__file__).with_name("recorded.pt"), weights_only=True)


def assert_agrees(got, want, tolerance, where):
    if isinstance(want, dict):
        for key in want.keys() - {"checkpoint"}:
            assert_agrees(got[key], want[key], tolerance, f"{where} {key}")
    elif isinstance(want, list):
        for i, pair in enumerate(zip(got, want, strict=True)):
            assert_agrees(*pair, tolerance, f"{where}[{i}]")
    elif isinstance(want, torch.Tensor):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), where
        miss = (got.detach().cpu().double() - want.double()).norm()
        assert miss <= tolerance * want.double().norm(), where
    else:
        assert not isinstance(got, torch.Tensor), where
        assert got == want, where


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_agrees_with_nvidia_apex(name, real_device, monkeypatch):
    monkeypatch.setattr(scenarios, "device", real_device)
    play, tolerance = scenarios.SCENARIOS[name]
    if name.startswith("resume/"):
        got = play(steps=range(3, 6), saved=copy.deepcopy(RECORDING[name]["checkpoint"]))
    else:
        got = play()
    assert_agrees(got, RECORDING[name], tolerance, name)
