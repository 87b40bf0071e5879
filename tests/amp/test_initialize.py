import pytest
import torch
from torch import nn

from apex import amp
from apex.amp import _amp_state
from apex.fp16_utils import FP16_Optimizer
from support.numerics import BF16, F16, F32
from support.precision import INF, Sum, backward, gradients, initialize, network, scale, values


@pytest.mark.parametrize(
    ("level", "half", "weight", "norm", "output", "loss_scale"),
    [
        ("O0", F16, F32, F32, F32, 1),
        ("O1", F16, F32, F32, F16, 65536),
        ("O2", F16, F16, F32, F32, 65536),
        ("O3", F16, F16, F16, F32, 1),
        ("O1", BF16, F32, F32, BF16, 1),
        ("O2", BF16, BF16, F32, F32, 1),
        ("O3", BF16, BF16, BF16, F32, 1),
    ],
)
def test_each_level_sets_its_dtypes_and_scale(
    real_device, level, half, weight, norm, output, loss_scale
):
    model = network(real_device)
    params = list(model.parameters())
    model, _ = initialize(model, level, half_dtype=half)
    assert (model[0].weight.dtype, model[1].weight.dtype) == (weight, norm)
    assert model[1].running_mean.dtype is norm
    assert model(torch.randn(4, 8, device=real_device)).dtype is output
    assert scale() == loss_scale
    assert list(map(id, model.parameters())) == list(map(id, params))


def test_keywords_override_the_level_and_may_be_strings():
    model, _ = initialize(network(), "O3", keep_batchnorm_fp32="True", loss_scale="128.0")
    assert (model[0].weight.dtype, model[1].weight.dtype, scale()) == (F16, F32, 128)
    assert _amp_state.opt_properties.keep_batchnorm_fp32 is True
    assert _amp_state.opt_properties.options["opt_level"] == "O3"


def test_results_are_shaped_as_the_arguments():
    models = [Sum(), Sum()]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1) for model in models]
    returned = amp.initialize(models, optimizers, opt_level="O2", num_losses=3)
    assert returned[0] is models and returned[1] is optimizers
    assert len(_amp_state.loss_scalers) == 3
    model = Sum()
    assert amp.initialize(model, opt_level="O0") is model
    assert amp.initialize(model, [], opt_level="O3") == (model, [])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"opt_level": "02"}, RuntimeError, "'02'.*letter O"),
        ({"opt_level": "O1", "master_weights": False}, RuntimeError, "master_weights=False"),
        ({"opt_level": "O1", "keep_batchnorm_fp32": True}, RuntimeError, "keep_batchnorm_fp32"),
        ({"opt_level": "O1", "cast_model_type": F16}, RuntimeError, "cast_model_type"),
        ({"patch_torch_functions": True}, RuntimeError, "use 'O1'"),
        ({"keep_batchnorm_fp32": "yes"}, AssertionError, "'yes'"),
        ({"loss_scale": "Dynamic"}, ValueError, "'dynamic'.*'Dynamic'"),
        ({"loss_scale": 0}, ValueError, "above 0"),
        ({"half_dtype": F32}, ValueError, "torch.float32"),
        ({"cast_model_outputs": "half"}, TypeError, "'half'"),
        ({"num_losses": 0}, ValueError, "num_losses"),
        ({"min_loss_scale": 8, "max_loss_scale": 4}, ValueError, "max_loss_scale"),
    ],
)
def test_bad_options_are_named_before_anything_changes(options, error, words):
    model = Sum()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with pytest.raises(error, match=words):
        amp.initialize(model, optimizer, **{"opt_level": "O2", **options})
    assert model.weight.dtype is F32
    assert not hasattr(optimizer, "_amp_stash") and not hasattr(_amp_state, "opt_properties")


def test_unfit_models_and_optimizers_are_refused(monkeypatch):
    model, optimizer = initialize(Sum(), "O0")
    wrapped = FP16_Optimizer(torch.optim.SGD(Sum().parameters(), lr=1))
    for arguments, error, words in [
        (((model,),), TypeError, "a tuple"),
        ((model, [optimizer, "x"]), RuntimeError, "already passed"),
        ((model, ["x"]), TypeError, "a list of str"),
        ((model, wrapped), RuntimeError, "FP16_Optimizer"),
        ((nn.DataParallel(model),), RuntimeError, "DataParallel"),
        ((Sum().half(),), RuntimeError, "'weight' is already float16"),
    ]:
        with pytest.raises(error, match=words):
            amp.initialize(*arguments)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    with pytest.raises(RuntimeError, match="cuDNN"):
        amp.initialize(model)


def test_the_checks_can_be_waived(capsys):
    _amp_state.allow_incoming_model_not_fp32 = True
    initialize(Sum().half(), "O2")
    assert not capsys.readouterr().out
    _amp_state.hard_override = True
    initialize(Sum(), "O1", master_weights=False)
    assert capsys.readouterr().out.startswith("Warning: master_weights=False")


def test_disabled_amp_does_nothing():
    model, optimizer = initialize(Sum(), enabled=False)
    loss = model(1.0)
    with amp.scale_loss(loss, optimizer) as scaled, amp.disable_casts():
        assert scaled is loss
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 4.0, "unskipped": 0}})
    assert amp.state_dict() == {}
    assert model.weight.dtype is F32 and not hasattr(optimizer, "_amp_stash")


def test_a_second_call_leaves_the_first_optimizer_its_scaler():
    first, first_optimizer = initialize(Sum())
    backward(first(INF), first_optimizer)
    first_optimizer.step()
    first_optimizer.zero_grad()
    second, second_optimizer = initialize(Sum(), "O1", loss_scale=4)
    for model, optimizer, expected in (
        (first, first_optimizer, 32768),
        (second, second_optimizer, 4),
    ):
        with amp.scale_loss(model(0.25), optimizer) as scaled:
            assert scaled == model(0.25) * expected
            scaled.backward()
        assert gradients(optimizer) == {0.25}
    assert [entry["loss_scale"] for entry in amp.state_dict().values()] == [4, 32768]


def test_the_scalers_of_finished_runs_are_not_saved():
    runs = []
    for loss_scale in 2, 4, 8:
        model, optimizer = initialize(Sum(), loss_scale=loss_scale)
        backward(model(0.25), optimizer)
        runs.append(optimizer)
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 8, "unskipped": 1}}


def test_a_checkpoint_loaded_first_reaches_every_call_with_an_optimizer():
    saved = {f"loss_scaler{i}": {"loss_scale": 4.0 + 4 * i, "unskipped": i} for i in range(2)}
    amp.load_state_dict(saved)
    for _ in range(2):
        amp.initialize(Sum(), opt_level="O2")
    runs = [initialize(Sum()) for _ in range(2)]
    assert [run[1]._amp_stash.scalers[0].loss_scale() for run in runs] == [8, 4]
    assert amp.state_dict() == saved


def test_a_lazy_module_is_refused_before_it_is_cast():
    model = nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2))
    with pytest.raises(RuntimeError, match="Run the model once"):
        initialize(model)
    assert model[0].weight.dtype is F32


def test_a_later_call_for_a_model_alone_keeps_the_scalers():
    _, optimizer = initialize(Sum(), loss_scale=8)
    amp.initialize(Sum(), opt_level="O2")
    assert _amp_state.loss_scalers is optimizer._amp_stash.scalers


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_existing_optimizer_state_follows_its_parameter(level):
    model = Sum()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    model(1 / 3).backward()
    optimizer.step()
    amp.initialize(model, optimizer, opt_level=level)
    weight = next(amp.master_params(optimizer))
    momentum = optimizer.state[weight]["momentum_buffer"]
    assert len(optimizer.state) == 4
    assert values([momentum]) == values([torch.tensor(1 / 3).to(weight.dtype)])


def test_verbosity_controls_the_summary(capsys):
    initialize(Sum(), verbosity=1)
    assert "opt_level=O2" in capsys.readouterr().out
    initialize(Sum(), verbosity=0)
    assert not capsys.readouterr().out


def test_names_resolve_as_clients_spell_them():
    import apex.amp._amp_state
    from apex.amp._amp_state import _amp_state as state

    assert apex.amp._amp_state is state
    assert {"state_dict", "load_state_dict"} <= vars(amp).keys()
