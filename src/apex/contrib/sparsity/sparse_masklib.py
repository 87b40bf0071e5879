from torch import Tensor

from apexjit.ops.sparsity import mask_for


def create_mask(tensor: Tensor, pattern: str = "m4n2_1d", density: float = 0.5) -> Tensor:
    """Ones where to keep a weight and zeros elsewhere, in its dtype. `density` has no effect.

    `m4n2_1d` keeps the two largest magnitudes of every four along dimension 1. `m4n2_2d_best` and
    `m4n2_2d_greedy` keep at most two in each row and column of every 4 by 4 block: those with the
    largest sum, or the largest first.
    """
    return mask_for(tensor, pattern).to(tensor.dtype)
