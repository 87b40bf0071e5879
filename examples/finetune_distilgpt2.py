"""Fine-tune distilgpt2 with amp and FusedAdam, as a script written for NVIDIA's Apex would.

    pip install transformers
    python examples/finetune_distilgpt2.py [TEXT_FILE] [--opt-level O2] [--plain]

Without a file it learns the Python language reference from the standard library. `--plain` trains
on the same batches in float32 with torch's AdamW, for comparison.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from apex import amp
from apex.optimizers import FusedAdam

MODEL = "distilbert/distilgpt2"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--opt-level", default="O2", choices=["O0", "O1", "O2", "O3"])
    parser.add_argument("--plain", action="store_true", help="use torch alone, in float32")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    return parser.parse_args()


def load_windows(path, length):
    """Every run of `length` + 1 tokens in the text."""
    try:
        text = path.read_text("utf-8-sig") if path else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from error
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    if len(tokens) <= length:
        raise SystemExit(f"The text has {len(tokens)} tokens; --length must be less than that.")
    return torch.tensor(tokens).unfold(0, length + 1, 1)


def main():
    args = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    windows = load_windows(args.text, args.length)
    # No dropout, so that runs in different precisions can be compared step by step.
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    model = model.to(device).train()

    if args.plain:
        optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.01)
    else:
        optimizer = FusedAdam(model.parameters(), lr=args.lr, weight_decay=0.01)
    model, optimizer = amp.initialize(
        model,
        optimizer,
        enabled=not args.plain,
        opt_level=args.opt_level,
        # A first scale of 65536 would spend the opening steps of so short a run on overflows.
        max_loss_scale=2.0**10,
        # The one line that NVIDIA's Apex lacks. Most CPUs are very slow in float16.
        half_dtype=torch.float16 if device == "cuda" else torch.bfloat16,
    )

    order = torch.Generator().manual_seed(0)
    for step in range(1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (args.batch,), generator=order)].to(device)
        logits = model(batch[:, :-1], use_cache=False).logits
        loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
