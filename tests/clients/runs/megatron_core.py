import copy
from functools import partial

import torch
from harness import DEVICE, WITH_APEX, main, weights

# isort: split
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig

LENGTH, VOCABULARY = 32, 64


def let_the_cpu_answer_to_cuda():
    """Megatron names the device "cuda" throughout. Both sides get these stand-ins in torch."""

    def on_cpu(factory):
        def make(*args, device=None, **options):
            return factory(*args, device="cpu" if device == "cuda" else device, **options)

        return make

    def type_name(tensor, *args, real=torch.Tensor.type):
        return real(tensor, *args) if args else real(tensor).replace("torch.", "torch.cuda.")

    torch.zeros, torch.ones, torch.tensor = map(on_cpu, (torch.zeros, torch.ones, torch.tensor))
    torch.Tensor.type = type_name
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.current_stream = torch.cpu.current_stream
    tensor_parallel.random.initialize_rng_tracker(inference_rng_tracker=True)


def build(half=False, optimizer="adam", final_norm=None, width=32, **options):
    torch.manual_seed(0)
    precision = {"bf16": half, "params_dtype": torch.bfloat16 if half else torch.float32}
    config = TransformerConfig(
        num_layers=1,
        hidden_size=width,
        ffn_hidden_size=64,
        num_attention_heads=4,
        kv_channels=8,
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        # Megatron refuses these without Apex.
        gradient_accumulation_fusion=WITH_APEX,
        masked_softmax_fusion=WITH_APEX,
        **precision,
        **options,
    )
    spec = get_gpt_layer_local_spec(normalization=config.normalization)
    if final_norm:
        spec = TransformerBlockSubmodules([spec] * config.num_layers, layer_norm=final_norm)
    model = GPTModel(config, spec, VOCABULARY, LENGTH, share_embeddings_and_output_weights=True)
    model.to(DEVICE)
    if half:
        model = Float16Module(config, model)
    buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    model = DistributedDataParallel(config, buffers, model)
    rate = {"adam": 3e-3, "sgd": 0.3}[optimizer] * 32 / width
    settings = OptimizerConfig(
        optimizer=optimizer, lr=rate, adam_eps=1e-6, clip_grad=0.5, **precision
    )
    return model, get_megatron_optimizer(settings, [model])


def steps(model, optimizer, count):
    tokens = torch.randint(VOCABULARY, (4, LENGTH), generator=torch.Generator().manual_seed(0))
    tokens, positions = tokens.to(DEVICE), torch.arange(LENGTH, device=DEVICE).expand_as(tokens)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)
    for _ in range(count):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = model(tokens, positions, future, labels=tokens.roll(-1, 1)).mean()
        loss.backward()
        model.finish_grad_sync()
        _, norm, _ = optimizer.step()
        yield loss.item(), float(norm)


def train(**options):
    model, optimizer = build(**options)
    initial = weights(model)
    history = [*steps(model, optimizer, 4)]
    model_state, optimizer_state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    history += steps(model, optimizer, 4)
    resumed, optimizer = build(**options)
    resumed.load_state_dict(model_state)
    optimizer.load_state_dict(optimizer_state)
    list(steps(resumed, optimizer, 4))
    return {
        "initial": initial,
        "final": weights(model),
        "resumed": weights(resumed),
        "losses and norms": torch.tensor(history),
    }


def refusal_of_rms_norm():
    try:
        build(normalization="RMSNorm")
    except AssertionError as error:
        return str(error)
    return None


backend = {"cpu": "gloo", "cuda": "nccl"}[DEVICE]
torch.distributed.init_process_group(
    backend, store=torch.distributed.HashStore(), rank=0, world_size=1
)
parallel_state.initialize_model_parallel()
if DEVICE == "cpu":
    let_the_cpu_answer_to_cuda()
else:
    tensor_parallel.model_parallel_cuda_manual_seed(0)
APEX_ONLY = {"persist_layer_norm": True, "memory_efficient_layer_norm": True} if WITH_APEX else {}
main(
    {
        "adam": train,
        "sgd": partial(train, optimizer="sgd"),
        "fast norm": partial(train, width=1024, **APEX_ONLY),
        "bfloat16": partial(train, half=True),
        "rms norm": partial(train, normalization="RMSNorm", final_norm=WrappedTorchNorm),
        "rms norm by default": refusal_of_rms_norm,
    }
)
torch.distributed.destroy_process_group()
