import pytest

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("level", ["O1", "O2"])]

AMP = {
    "apex.amp.frontend.initialize",
    "apex.amp.frontend.state_dict",
    "apex.amp.handle.scale_loss",
}


def test_lightning_trains(compare, level):
    run = compare("trainers", f"lightning {level}")
    assert run.ran >= AMP
    run.assert_trained_alike(1e-2)


def test_mmengine_trains_and_resumes(compare, level):
    run = compare("trainers", f"mmengine {level}")
    assert run.ran >= {*AMP, "apex.amp.frontend.load_state_dict"}
    run.assert_trained_alike(1e-2)
    run.assert_resumed_exactly()
