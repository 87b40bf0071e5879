"""Training on many processes, over `torch.distributed`."""

from torch.distributed import ReduceOp

from apex.parallel import LARC
from apex.parallel._syncbn_setup import convert_syncbn_model, create_syncbn_process_group
from apex.parallel.distributed import DistributedDataParallel, Reducer
from apex.parallel.optimized_sync_batchnorm import SyncBatchNorm

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "ReduceOp",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
]
