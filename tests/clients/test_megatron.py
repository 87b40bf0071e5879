import pytest

pytestmark = pytest.mark.slow

ALWAYS = {
    "amp_C.multi_tensor_l2norm",
    "amp_C.multi_tensor_scale",
    "fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32",
}
NORM = "apex.normalization._functions.forward"
ADAM = "apex.optimizers.fused_adam.step"


@pytest.mark.parametrize(
    ("case", "functions", "share"),
    [
        ("adam", {NORM, ADAM}, 1e-3),
        ("sgd", {NORM, "apex.optimizers.fused_sgd.step"}, 1e-3),
        ("fast norm", {"apex.contrib.layer_norm.layer_norm.forward", ADAM}, 1e-3),
        ("bfloat16", {NORM, ADAM, "scaled_upper_triang_masked_softmax_cuda.forward"}, 5e-2),
        ("rms norm", {ADAM}, 1e-3),
    ],
)
def test_a_gpt_trains_and_resumes(compare, case, functions, share):
    run = compare("megatron_core", case)
    assert run.ran >= ALWAYS | functions
    run.assert_trained_alike(share)
    run.assert_close(share / 10, "losses and norms")
    run.assert_resumed_exactly()


def test_megatron_refuses_its_default_final_rms_norm_beside_any_apex(compare):
    """The case "rms norm" above is the way round."""
    run = compare("megatron_core", "rms norm by default", kernels=False)
    assert run.plain is None
    assert "(RMSNorm) is not supported in FusedLayerNorm" in run.ours
