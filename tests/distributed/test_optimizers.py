"""Optimizers, clipping and amp under each kind of data parallelism equal one process."""

import tempfile
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import amp_C
from apex import amp, optimizers, parallel
from apex.contrib.clip_grad import clip_grad_norm_
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.parallel.LARC import LARC
from support.numerics import BF16, F16, F32
from support.ranks import KERNEL_PAIRS, NCCL, PAIRS, THREE, TWO, World, on_ranks, run
from support.replicas import (
    assert_near,
    assert_same_on_all_ranks,
    batches,
    gradients,
    loss_of,
    models,
)

# With so large an eps the update follows the gradient's size, so a wrong scale would show.
ADAM = {"lr": 0.02, "eps": 0.05, "weight_decay": 0.1}
OPTIMIZERS = {
    "adam": partial(optimizers.FusedAdam, **ADAM),
    "adam-masters": partial(
        optimizers.FusedAdam, **ADAM, capturable=True, master_weights=True, max_grad_norm=0.2
    ),
    "sgd": partial(optimizers.FusedSGD, lr=0.05, momentum=0.9),
    "lamb": partial(optimizers.FusedLAMB, **ADAM, max_grad_norm=0.2),
    "mixed-lamb": partial(optimizers.FusedMixedPrecisionLamb, **ADAM),
    "novograd": partial(optimizers.FusedNovoGrad, **ADAM),
    "novograd-max": partial(optimizers.FusedNovoGrad, **ADAM, norm_type=0),
    "adagrad": partial(optimizers.FusedAdagrad, **ADAM),
    "larc": lambda params: LARC(optimizers.FusedSGD(params, lr=0.1, weight_decay=0.1)),
}
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
each_dtype = pytest.mark.parametrize("dtype", [F32, BF16])


def train(model, optimizer, data, clip=0.5):
    norms = []
    for x in data:
        optimizer.zero_grad()
        loss_of(model(x)).backward()
        norms.append(clip_grad_norm_(model.parameters(), clip))
        optimizer.step()
    return norms


def fully_shard(model, rank, shape=None):
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh

    names = shape and ("replicate", "shard")
    mesh = init_device_mesh(rank.device.type, shape or (rank.size,), mesh_dim_names=names)
    if rank.device.type == "cpu" and torch.__version__ < "2.6":
        pytest.skip("FSDP2 needs a GPU in this torch")
    fully_shard(model.branches[1], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def joined(tensors):
    """Whole tensors, put together on the CPU: gloo cannot do that for DTensors on a GPU."""

    def join(tensor):
        pieces = [None] * tensor.device_mesh.size(-1)
        group = tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1)
        dist.all_gather_object(pieces, tensor.detach().to_local().cpu(), group)
        return torch.cat(pieces)

    return list(map(join, tensors))


def compare_training(rank, name, dtype, wrap, read=list, steps=3):
    model, whole = models(rank, dtype)
    model, data = wrap(model), batches(rank, steps)
    ours = train(model, OPTIMIZERS[name](model.parameters()), map(rank.share, data))
    theirs = train(whole, OPTIMIZERS[name](whole.parameters()), data)
    assert_near(ours, theirs, dtype)
    assert_near(read(model.parameters()), list(whole.parameters()))
    assert_same_on_all_ranks(rank, [*ours, *read(model.parameters())])


@on_ranks
@each_optimizer
@pytest.mark.parametrize(("dtype", "views"), [(F32, True), (BF16, False)])
def test_under_torchs_ddp(rank, name, dtype, views):
    wrap = partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=views)
    compare_training(rank, name, dtype, wrap)


@on_ranks
@each_optimizer
@each_dtype
def test_under_fsdp2(rank, name, dtype):
    compare_training(rank, name, dtype, partial(fully_shard, rank=rank), joined)


@on_ranks(worlds=KERNEL_PAIRS)
def test_under_fsdp2_on_the_kernels(rank):
    compare_training(rank, "lamb", F32, partial(fully_shard, rank=rank), joined, steps=1)


@on_ranks(worlds=[World(4)])
def test_replicas_of_a_shard_count_once_in_a_norm(rank):
    compare_training(rank, "lamb", F32, partial(fully_shard, rank=rank, shape=(2, 2)), joined)


@on_ranks(worlds=[TWO, *NCCL])
def test_lists_may_mix_sharded_replicated_and_plain_tensors(rank):
    from torch.distributed._tensor import DTensor, Replicate, Shard, distribute_tensor
    from torch.distributed._tensor.placement_types import Partial
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(rank.device.type, (rank.size,))
    wholes = list(torch.randn(4, 3, 5).to(rank.device))
    places = [Shard(0)], [Replicate()], [Shard(1)]
    tensors = [*map(distribute_tensor, wholes, [mesh] * 3, places), wholes[3]]
    flag = torch.zeros(1, dtype=torch.int32, device=rank.device)
    _, each = amp_C.multi_tensor_l2norm(0, flag, [tensors], True)
    assert_near([each], [torch.stack(wholes).norm(dim=(1, 2))])
    assert not flag
    if rank.index == 0:
        tensors[0].to_local()[0, 0] = torch.nan
    amp_C.multi_tensor_scale(0, flag, [tensors, tensors], 2)
    assert flag
    with pytest.raises(RuntimeError, match="sharded alike"):
        amp_C.multi_tensor_scale(0, flag, [tensors[:2], tensors[1::-1]], 2)
    with pytest.raises(RuntimeError, match="unfinished sum"):
        amp_C.multi_tensor_l2norm(0, flag, [[DTensor.from_local(wholes[0], mesh, [Partial()])]], 0)


@on_ranks(worlds=[TWO])
@pytest.mark.parametrize("name", ["adam", "adam-masters", "mixed-lamb"])
def test_an_overflow_in_one_shard_skips_the_step_on_all(rank, name):
    model, whole = models(rank)
    optimizer = OPTIMIZERS[name](fully_shard(model, rank).parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(loss_of(model(*batches(rank, 1)))).backward()
    if rank.index == 1:
        model.stem.bias.grad.to_local()[0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 4
    assert_near(joined(model.parameters()), list(whole.parameters()))


@pytest.mark.parametrize(
    ("name", "dtype", "option"),
    [
        *((name, F32, None) for name in ("sgd", "mixed-lamb", "novograd", "adagrad", "larc")),
        ("adam-masters", BF16, None),
        ("adam", F32, "flatten_optimizer_state_dict"),
        ("lamb", F32, "full_state_dict"),
    ],
)
def test_a_distributed_checkpoint_loads_at_another_world_size(name, dtype, option):
    def body(rank, folder, resuming):
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint import state_dict

        model, whole = models(rank, dtype)
        model, data = fully_shard(model, rank), batches(rank, 4)
        optimizer = OPTIMIZERS[name](model.parameters())
        options = state_dict.StateDictOptions(**{option: True} if option else {})
        if not resuming:
            train(model, optimizer, map(rank.share, data[:2]))
        parts = state_dict.get_state_dict(model, optimizer, options=options)
        state = dict(zip(("model_state_dict", "optim_state_dict"), parts, strict=True))
        if not resuming:
            checkpoint.save(state, checkpoint_id=folder)
            return
        checkpoint.load(state, checkpoint_id=folder)
        state_dict.set_state_dict(model, optimizer, **state, options=options)
        train(model, optimizer, map(rank.share, data[2:]))
        train(whole, OPTIMIZERS[name](whole.parameters()), data)
        assert_near(joined(model.parameters()), list(whole.parameters()))

    with tempfile.TemporaryDirectory() as folder:
        run(THREE, body, folder=folder, resuming=False)
        run(TWO, body, folder=folder, resuming=True)


@contextmanager
def allreduce_disabled(ddp):
    ddp.disable_allreduce()
    yield
    ddp.enable_allreduce()


def start_amp(rank, kind, level, half):
    """A model, its optimizer, and a maker of blocks in which gradients are not reduced."""
    torch.manual_seed(0)
    model = models(rank)[0]
    adam = DistributedFusedAdam if kind == "sharded" else optimizers.FusedAdam
    optimizer = adam(model.parameters(), **ADAM)
    options = {"half_dtype": half, "loss_scale": "dynamic", "max_loss_scale": 256, "verbosity": 0}
    amp.initialize(model, optimizer, opt_level=level, **options)
    if kind == "torch":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        return model, optimizer, model.no_sync
    if kind == "apex":
        model = parallel.DistributedDataParallel(model, 30, retain_allreduce_buffers=True)
        return model, optimizer, partial(allreduce_disabled, model)
    return model, optimizer, optimizer.no_sync if kind == "sharded" else nullcontext


@on_ranks
@pytest.mark.parametrize("kind", ["torch", "apex", "sharded"])
@pytest.mark.parametrize(("level", "half"), [("O0", F16), ("O1", F16), ("O2", F16), ("O2", BF16)])
def test_amp_with_accumulation_and_an_overflow_on_one_rank(rank, kind, level, half):
    data, results = batches(rank, 12), []
    for own_kind in kind, "alone":
        model, optimizer, unreduced = start_amp(rank, own_kind, level, half)
        for number, x in enumerate(data):
            step, turn = divmod(number, 3)
            with unreduced() if turn == step % 2 else nullcontext():
                loss = loss_of(model(x if own_kind == "alone" else rank.share(x)))
                overflows = number == 4 and (own_kind == "alone" or rank.index == 0)
                with amp.scale_loss(loss * torch.inf if overflows else loss, optimizer) as scaled:
                    scaled.backward()
            if turn == 2:
                optimizer.step()
                optimizer.zero_grad()
        results.append(list(model.parameters()))
        assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 128
        amp._amp_state.reset()
    assert_near(*results, F32 if level == "O0" else half)
    assert_same_on_all_ranks(rank, results[0])


@on_ranks(worlds=PAIRS)
def test_a_paused_wrapper_does_not_delay_another_optimizers_unscaling(rank):
    paused = parallel.DistributedDataParallel(models(rank)[0])
    paused.disable_allreduce()
    model, optimizer, _ = start_amp(rank, "alone", "O0", F16)
    with amp.scale_loss(model.head.bias.sum(), optimizer) as scaled:
        scaled.backward()
    assert gradients(model)[-1] == 1
