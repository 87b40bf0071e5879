"""Runs real clients in child processes, with and without apexjit.

The clients are installed in a temporary folder. pip's own settings, such as PIP_NO_INDEX and
PIP_FIND_LINKS, say where they come from.
"""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


@dataclass
class Comparison:
    """A case's result without apexjit and with it, and the functions of ours that it called."""

    plain: object
    ours: object
    ran: set[str]

    def assert_close(self, share, key=None):
        ours, plain = (self.ours[key], self.plain[key]) if key else (self.ours, self.plain)
        assert (ours - plain).norm() < share * plain.norm()

    def assert_trained_alike(self, share):
        """The weights differ by less than this share of the distance that training moved them."""
        moved = self.plain["final"] - self.plain["initial"]
        assert (self.ours["final"] - self.plain["final"]).norm() < share * moved.norm()

    def assert_resumed_exactly(self):
        torch.testing.assert_close(self.ours["resumed"], self.ours["final"], rtol=0, atol=0)


def install(folder, *what):
    options = ["--quiet", "--no-deps", "--no-compile", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *what], check=True)
    return folder


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    pins = (HERE / "dependencies.txt").read_text().splitlines()[1:]
    absent = [pin for pin in pins if not list(metadata.distributions(name=pin.split("==")[0]))]
    return install(tmp_path_factory.mktemp("libraries"), "-r", HERE / "requirements.txt", *absent)


@pytest.fixture(scope="session")
def apex_name(tmp_path_factory):
    return install(tmp_path_factory.mktemp("name"), HERE.parents[1] / "packaging/apex")


@pytest.fixture(scope="session")
def environ_with(libraries):
    """`environ_with(*folders)` is the environment of a child that finds the clients and these."""

    def environ(*folders):
        inherited = filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep))
        path = map(os.path.abspath, [libraries, *folders, *inherited])
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(path),
            "OMP_NUM_THREADS": "1",
            "TOKENIZERS_PARALLELISM": "false",
            "TORCHDYNAMO_DISABLE": "1",  # Megatron would compile its own small functions
            "USE_TORCH": "1",  # and transformers would import other frameworks
            "USE_FLAX": "0",
        }

    return environ


@pytest.fixture(scope="session")
def outcomes(environ_with, apex_name, tmp_path_factory):
    """`outcomes(script, device)` runs both sides of a script, once in a session."""

    def run(script, device, side, folder):
        environ = environ_with(apex_name) if side == "apex" else environ_with()
        # Tensors this small would otherwise not reach every kernel.
        environ |= (
            {"APEXJIT_BACKEND": "triton"} if device == "cuda" else {"CUDA_VISIBLE_DEVICES": ""}
        )
        command = [sys.executable, HERE / "runs" / f"{script}.py", side, device]
        subprocess.run(command, check=True, cwd=folder, env=environ)
        return torch.load(folder / "outcomes.pt", weights_only=True)

    @functools.cache
    def both(script, device):
        folders = {side: tmp_path_factory.mktemp(side) for side in ("plain", "apex")}
        with ThreadPoolExecutor() as pool:
            return [pool.submit(run, script, device, *each) for each in folders.items()]

    return lambda script, device: [side.result() for side in both(script, device)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def compare(request, outcomes):
    """`compare(script, case)` on the CPU, then on the GPU, where a kernel must have run."""

    def comparison(script, case, kernels=True):
        plain, ours = (side[case] for side in outcomes(script, request.param))
        for outcome in (plain, ours):
            assert "failure" not in outcome, outcome["failure"]
        assert not plain["ran"]
        if kernels and request.param == "cuda":
            assert "apexjit.runtime.driver.launch" in ours["ran"]
        return Comparison(plain["result"], ours["result"], set(ours["ran"]))

    return comparison
