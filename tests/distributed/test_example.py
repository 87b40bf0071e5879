import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_distributed.py"


@pytest.mark.parametrize(
    "options", [[], pytest.param(["--shard-optimizer"], marks=pytest.mark.slow)]
)
def test_the_example_learns_under_torchrun(options):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environ.pop("TRITON_INTERPRET", None)
    command = [*torchrun, *loopback, EXAMPLE, "--steps=60", *options]
    done = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"accuracy ([\d.]+)%", done.stdout)[1]) > 80
