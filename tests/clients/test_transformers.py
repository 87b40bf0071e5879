import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

NORM = "apex.normalization.fused_layer_norm.forward"
ADAM = "apex.optimizers.fused_adam.step"
AMP = {"apex.amp.frontend.initialize", "apex.amp.handle.scale_loss"}


@pytest.mark.parametrize("compare", ["cpu"], indirect=True)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_t5_small_generates_the_same_text(compare, dtype):
    run = compare("transformers_4", f"generate {dtype}")
    assert NORM in run.ran
    assert run.ours == run.plain
    assert run.ours[0] == "Das Haus ist wunderbar."


@pytest.mark.parametrize(("case", "share"), [("float16", 5e-3), ("traced", 1e-5)])
def test_t5_gives_the_same_logits(compare, case, share):
    run = compare("transformers_4", case)
    assert NORM in run.ran
    run.assert_close(share)


@pytest.mark.parametrize(
    ("case", "functions", "share"),
    [
        ("fused adam", {ADAM}, 1e-4),
        ("O1", AMP, 2e-2),
        ("O1 checkpointed", AMP, 2e-2),
        ("O2 fused adam", {ADAM, *AMP}, 2e-2),
    ],
)
def test_the_trainer_trains_and_resumes(compare, case, functions, share):
    run = compare("transformers_4", case)
    assert run.ran >= {NORM, *functions}
    run.assert_trained_alike(share)
    run.assert_close(share, "norms")
    run.assert_resumed_exactly()


@pytest.mark.parametrize("compare", ["cpu"], indirect=True)
def test_at_o2_the_trainer_skips_its_first_step_and_goes_on(compare):
    """The plain side drops that step's gradients.

    On a GPU nothing overflows: the Trainer adds accelerate's autocast, so the loss is float32.
    """
    run = compare("transformers_4", "O2")
    assert run.ran >= AMP
    assert run.ours["norms"].isfinite().tolist() == [False] + [True] * 7
    run.assert_trained_alike(2e-2)


def test_transformers_needs_the_name(environ_with, apex_name):
    ask = "from transformers.utils import is_apex_available as found; print(found())"
    answers = [
        subprocess.check_output([sys.executable, "-c", ask], env=environ, text=True).strip()
        for environ in (environ_with(), environ_with(apex_name))
    ]
    assert answers == ["False", "True"]
