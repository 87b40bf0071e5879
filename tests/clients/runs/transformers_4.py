from functools import partial
from tempfile import mkdtemp

import torch
from harness import DEVICE, WITH_APEX, flat, main, weights

# isort: split
import transformers
from transformers import T5ForConditionalGeneration
from transformers.utils.fx import symbolic_trace

PROMPTS = [
    "translate English to German: The house is wonderful.",
    "translate English to French: Nothing has to be compiled before the first step.",
]
SIZES = {"vocab_size": 32, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 2, "num_layers": 1}
TOKENS = torch.randint(2, 10, (32, 8), generator=torch.Generator().manual_seed(0))


def generate(dtype):
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small", dtype=dtype)
    tokens = model.generate(**tokenizer(PROMPTS, padding=True, return_tensors="pt"), max_length=24)
    return tokenizer.batch_decode(tokens, skip_special_tokens=True)


def tiny_t5():
    torch.manual_seed(0)
    # Without ReLU's kink and with Adam's larger epsilon below, rounding errors stay small.
    options = {"feed_forward_proj": "gated-gelu", "dropout_rate": 0, "use_cache": False}
    config = transformers.T5Config(**SIZES, **options, decoder_start_token_id=0)
    return T5ForConditionalGeneration(config)


def logits(model):
    tokens = TOKENS.to(DEVICE)
    return flat([model.to(DEVICE)(input_ids=tokens, decoder_input_ids=tokens)["logits"]])


def loaded_in_float16():
    """Loading keeps some layers in float32, so the norms get mixed dtypes."""
    tiny_t5().save_pretrained("tiny")
    return logits(T5ForConditionalGeneration.from_pretrained("tiny", dtype=torch.float16))


def traced():
    return logits(symbolic_trace(tiny_t5().to(DEVICE), ["input_ids", "decoder_input_ids"]))


class LowerLossScale(transformers.TrainerCallback):
    """At O2 on a CPU, amp's first scale overflows a float16 loss, and the step is skipped."""

    def on_train_begin(self, *args, **kwargs):
        from apex import amp

        amp._amp_state.loss_scalers[0]._loss_scale = 1024.0


class SkipFirstStep(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        if state.global_step == 0:
            model.zero_grad()


def make_trainer(folder, level=None, optim="adamw_torch", callbacks=None, **options):
    """Without apexjit, the same run is in float32 with torch's AdamW."""
    if WITH_APEX and level:
        options |= {"fp16": True, "half_precision_backend": "apex", "fp16_opt_level": level}
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=DEVICE == "cpu",
        optim=optim if WITH_APEX else "adamw_torch",
        max_steps=8,
        learning_rate=3e-3,
        adam_epsilon=1e-4,
        weight_decay=0.1,
        logging_steps=1,
        save_steps=4,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    rows = [{"input_ids": row, "labels": row.flip(0)} for row in TOKENS]
    return transformers.Trainer(tiny_t5(), arguments, train_dataset=rows, callbacks=callbacks)


def train(**options):
    folder = mkdtemp(dir=".")
    trainer = make_trainer(folder, **options)
    trainer.train()
    resumed = make_trainer(folder, **options)
    resumed.train(f"{folder}/checkpoint-4")
    return {
        "initial": weights(tiny_t5()),
        "final": weights(trainer.model),
        "resumed": weights(resumed.model),
        "norms": torch.tensor([line["grad_norm"] for line in trainer.state.log_history[:-1]]),
    }


CASES = {
    "float16": loaded_in_float16,
    "traced": traced,
    "fused adam": partial(train, optim="adamw_apex_fused"),
    "O1": partial(train, level="O1"),
    "O1 checkpointed": partial(train, level="O1", gradient_checkpointing=True),
    "O2": partial(train, level="O2", callbacks=[] if WITH_APEX else [SkipFirstStep]),
    "O2 fused adam": partial(
        train, level="O2", optim="adamw_apex_fused", callbacks=[LowerLossScale] if WITH_APEX else []
    ),
}
if DEVICE == "cpu":
    CASES |= {f"generate {dtype}": partial(generate, dtype) for dtype in ("float32", "float16")}
main(CASES)
