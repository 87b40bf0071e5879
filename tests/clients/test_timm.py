import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["layernorm", "no affine", "layernorm2d", "rmsnorm", "rmsnorm2d"])
def test_fast_norm_gives_the_same_gradients(compare, kind):
    run = compare("timm_1", kind)
    norm = "rms" if "rms" in kind else "layer"
    assert f"apex.normalization.fused_layer_norm.fused_{norm}_norm_affine" in run.ran
    run.assert_close(1e-4)


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "lamb", "novograd"])
def test_a_fused_optimizer_trains_as_timms_own_does(compare, name):
    run = compare("timm_1", name)
    module = f"apex.optimizers.fused_{name.removesuffix('w')}"
    assert run.ran >= {f"{module}.__init__", "apexjit.optim.base._step"}
    run.assert_trained_alike(1e-3)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_apex_scaler_trains_and_keeps_its_state(compare, level):
    run = compare("timm_1", level)
    assert "apex.amp.handle.scale_loss" in run.ran
    run.assert_trained_alike(2e-2)
    assert run.ours["scaler"] == {"loss_scaler0": {"loss_scale": 1024.0, "unskipped": 8}}
