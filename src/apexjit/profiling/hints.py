"""Names the part of Apex that would replace what a step spends its time on."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from apexjit.profiling.calls import Call, uses_tensor_cores

_WORTH_A_HINT = 0.02  # of the operators' time


class Hint(NamedTuple):
    slow: str
    replacement: str
    caveat: str = ""
    share: float = 0.0  # of the operators' time


# Patterns for "Module op". The first to match decides.
_HINTS = {
    r"apex\..*|.* (_fused_(adam|sgd|adagrad)\w*|multi_tensor_\w+)": None,
    r"\w*(RMSNorm|T5LayerNorm) .*|.* _fused_rms_norm\w*": Hint(
        "RMS norm", "apex.normalization.FusedRMSNorm"
    ),
    r"\w*LayerNorm .*|.* native_layer_norm\w*": Hint(
        "Layer norm", "apex.normalization.FusedLayerNorm", "for large inputs"
    ),
    r".* native_group_norm\w*": Hint("Group norm", "apex.contrib.group_norm.GroupNorm"),
    r"SyncBatchNorm .*": Hint("Batch norm", "apex.parallel.SyncBatchNorm"),
    r"Adam .*": Hint("Adam", "apex.optimizers.FusedAdam", "pass adam_w_mode=False"),
    r"AdamW .*": Hint("AdamW", "apex.optimizers.FusedAdam", "pass weight_decay"),
    r"SGD .*": Hint("SGD", "apex.optimizers.FusedSGD"),
    r"Adagrad .*": Hint("Adagrad", "apex.optimizers.FusedAdagrad"),
    r"(Lamb|LAMB) .*": Hint("LAMB", "apex.optimizers.FusedLAMB"),
    r".* (_log_softmax|nll_loss)\w*": Hint(
        "Cross-entropy", "apex.contrib.xentropy.SoftmaxCrossEntropyLoss", "pass padding_idx"
    ),
    r".* _softmax\w*": Hint("Softmax", "apex.transformer.functional.FusedScaleMaskSoftmax"),
    r".* gelu\w*": Hint("GELU", "apex.fused_dense.FusedDenseGeluDense", "the tanh form"),
    r" (_foreach_norm|linalg_vector_norm)": Hint(
        "Gradient norm", "apex.contrib.clip_grad.clip_grad_norm_"
    ),
}


def hints_for(calls: Sequence[Call]) -> list[Hint]:
    """The largest share first."""
    ours = set(_functions_of_apex(torch.autograd.Function))
    spent: Counter[Hint] = Counter()
    for call in calls:
        replaced = any(e.name.removesuffix("Backward") in ours for e in call.event.enclosing)
        if hint := _mixed_precision(call) or (None if replaced else _replacement(call)):
            spent[hint] += call.duration
    total = sum(call.duration for call in calls) or 1
    hints = [hint._replace(share=duration / total) for hint, duration in spent.most_common()]
    return [hint for hint in hints if hint.share >= _WORTH_A_HINT]


def _mixed_precision(call: Call) -> Hint | None:
    single = call.cost and call.cost.product_dtype is torch.float32
    if single and not any(k.is_operator or uses_tensor_cores(k) for k in call.kernels):
        return Hint("Float32 without tensor cores", "apex.amp")
    return None


def _replacement(call: Call) -> Hint | None:
    subject = f"{call.module} {call.name}"
    return next((hint for pattern, hint in _HINTS.items() if re.fullmatch(pattern, subject)), None)


def _functions_of_apex(base: type[object]) -> Iterator[str]:
    """Their names. They call torch's own operators where those are faster."""
    for kind in base.__subclasses__():
        if kind.__module__.startswith(("apex.", "apexjit.")):
            yield kind.__name__
            yield from _functions_of_apex(kind)
