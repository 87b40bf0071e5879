import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from apex.parallel import multiproc  # which must launch nothing

ECHO = "import sys; print('got', *sys.argv[1:])"
# Rank 1 ends as told once rank 0 is asleep.
FAIL = """
import os, pathlib, sys, time
pid = pathlib.Path("pid")
if sys.argv[-1] == "0":
    pathlib.Path("new").write_text(str(os.getpid()))
    os.rename("new", pid)
    time.sleep(300)
while not pid.exists():
    time.sleep(0.01)
exec(sys.argv[1])
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        (["a b", "--world-size", "2"], "a b --world-size 2 --rank {}"),
        (["--rank", "7", "--world-size=2", "$x"], "--rank {} --world-size 2 $x"),
        (["--ranks=3"], "--ranks=3 --world-size 2 --rank {}"),
    ],
)
def test_each_worker_gets_its_rank_and_its_own_output(given, passed, capfd, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert multiproc.main(["-c", ECHO, *given]) == 0
    assert f"got {passed.format(0)}" in capfd.readouterr().out.splitlines()
    assert Path("GPU_1.log").read_text() == f"got {passed.format(1)}\n"
    assert os.listdir() == ["GPU_1.log"]


@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(3)", 3), ("os.kill(os.getpid(), 9)", 137)]
)
def test_a_failure_stops_the_others_and_is_passed_on(ending, status):
    assert multiproc.main(["-c", FAIL, ending, "--world-size", "2"]) == status
    assert not Path("/proc", Path("pid").read_text()).exists()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [([], "usage"), (["train.py"], "No GPU"), (["train.py", "--world-size"], "whole number")],
)
def test_bad_calls(arguments, complaint, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SystemExit, match=complaint):
        multiproc.main(arguments)


def test_ending_the_launcher_ends_its_workers():
    ending = "os.kill(os.getppid(), 15); time.sleep(300)"
    command = [sys.executable, "-m", multiproc.__name__, "-c", FAIL, ending, "--world-size", "2"]
    path = os.pathsep.join(sys.path)
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": path}).returncode == 143
    assert not Path("/proc", Path("pid").read_text()).exists()
