import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_distilgpt2.py"


@functools.cache
def losses(*options):
    command = [sys.executable, EXAMPLE, "--steps", "12", "--batch", "2", "--length", "48", *options]
    output = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout
    return [float(loss) for loss in re.findall(r"^step \d+ loss (\S+)", output, re.MULTILINE)]


@pytest.mark.slow
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_loss_follows_plain_torch(level):
    plain, untrained = losses("--plain"), losses("--plain", "--lr", "0")
    assert len(plain) == 12
    assert losses("--opt-level", level) == pytest.approx(plain, abs=0.05)
    assert sum(plain[-4:]) / 4 < sum(untrained[-4:]) / 4 - 0.15, "training must matter more"
