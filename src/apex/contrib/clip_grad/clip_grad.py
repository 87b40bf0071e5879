from collections.abc import Iterable

import torch
from torch import Tensor

from apexjit.optim.clipping import clip_by_total_norm


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, with the L2 norm accumulated in float32 or wider.

    Returns the norm from before clipping. Only `error_if_nonfinite` waits for the GPU.
    """
    if isinstance(parameters, Tensor):
        parameters = [parameters]
    if float(norm_type) != 2:
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)
    return clip_by_total_norm(parameters, max_norm, error_if_nonfinite)
